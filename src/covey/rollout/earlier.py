"""An earlier checkpoint of the policy, which a rollout part can sample from."""

from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

from covey.engine.protocol import Engine

if TYPE_CHECKING:
    from torch import Tensor

    from covey.model.policy import Policy


class EarlierPolicy:
    """An engine with a copy of the trained weights, which catches up with the policy once it is `every` steps behind.

    The weights are also kept on the CPU for checkpoints. Those tensors never change, so a `state` need not copy them.
    """

    def __init__(self, engine: Engine, every: int) -> None:
        self.engine, self._every = engine, every
        self._weights: Mapping[str, Tensor] = {}

    def follow(self, policy: "Policy", version: int) -> None:
        """Take the policy's weights, which have taken `version` steps, if that is due. Every rank must call this."""
        if not self._weights or version >= self.engine.version + self._every:
            self._load(version, ((name, weight.to("cpu", copy=True)) for name, weight in policy.whole_weights()))

    def state(self) -> dict[str, Any]:
        return {"earlier_step": self.engine.version, "tensors": self._weights} if self._weights else {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state`. One that has no earlier weights makes the next `follow` take the policy's."""
        self._weights = {}
        if state.get("tensors"):
            self._load(state["earlier_step"], state["tensors"].items())

    def _load(self, version: int, weights: Iterable[tuple[str, "Tensor"]]) -> None:
        self._weights = held = dict(weights)
        self.engine.update_weights(version, cast("Policy", SimpleNamespace(whole_weights=held.items)))
