"""The kinds of part. A part is a small class whose fields are its settings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import PositiveInt, PrivateAttr

from covey.algorithm.inputs import Batch, Lists, Pool, Tokens
from covey.algorithm.statistics import to_go
from covey.types import Episode, Group
from covey.utils.settings import Section

if TYPE_CHECKING:
    from torch import Tensor

Aggregation = Literal["token-mean", "sequence-mean", "sequence-sum", "constant-length"]


class Part(Section):
    needs: ClassVar[tuple[str, ...]] = ()
    """The optional inputs that it reads, such as "ref_logprobs" or "values". Each is computed only if asked for."""

    name: str = ""
    _state: dict[str, Any] = PrivateAttr(default_factory=dict)

    @property
    def state(self) -> dict[str, Any]:
        """Numbers, tensors, lists and dicts to keep from step to step. Saved in every checkpoint."""
        return self._state

    def inputs(self) -> tuple[str, ...]:
        """`needs`, for a part whose settings decide them."""
        return self.needs


class Shaping(Part):
    """Returns one more reward, [G, K], which the estimator sees with weight 1."""

    def __call__(self, batch: Batch) -> Tensor:
        raise NotImplementedError


class Advantage(Part):
    """Returns an advantage for each response, [G, K], or for each token, [G, K, T]."""

    per_token: ClassVar[bool] = False
    per_reward: ClassVar[bool] = False
    """True if it tells the rewards apart, so that a group has a signal whenever any one of them varies."""

    def compares_within_group(self) -> bool:
        return False

    def returns(self, batch: Batch) -> Tensor:
        """[G, K, T]: the observed return from each token on, by which a critic is judged. By default the total."""
        return to_go(batch.token_rewards(), 1.0)

    def value_targets(self, batch: Batch) -> Tensor:
        """[G, K, T]: what a critic is trained towards. Here the batch's values have no noise."""
        return self.returns(batch)

    def __call__(self, batch: Batch) -> Tensor:
        raise NotImplementedError


class Weights(Part):
    """Returns a factor for each token's advantage, [G, K, T]."""

    def __call__(self, batch: Batch) -> Tensor:
        raise NotImplementedError


class Objective(Part):
    """Returns each token's loss, [N, T]."""

    silent_at_zero: ClassVar[bool] = False
    """True if a response whose advantages are all 0 has no gradient, so that it can be skipped."""

    aggregation: Aggregation = "token-mean"
    """How the tokens' losses are averaged over an update."""

    def __call__(self, tokens: Tokens) -> Tensor:
        raise NotImplementedError


class ListwiseObjective(Objective):
    """An objective that weighs each response by the current scores of its whole group."""

    def response_weights(self, lists: Lists) -> Tensor:
        """[G, K]. Recomputed at every update, and passed to the token loss as the advantages."""
        raise NotImplementedError


class Filter(Part):
    """Says whether a group is trained on. Dropped groups are replaced, in at most `max_rounds` rounds of sampling."""

    max_rounds: PositiveInt = 10
    """Rounds of sampling in a step, which then trains on what it has."""

    def __call__(self, group: Group) -> bool:
        raise NotImplementedError


class Curriculum(Part):
    """Returns the places in `pool.problems` of the `pool.wanted` problems to sample next.

    Each training source is asked for its own share. Every process asks, so any chance must come from `pool.random`.
    """

    def __call__(self, pool: Pool) -> Sequence[int]:
        raise NotImplementedError

    def observe(self, place: int, group: Group) -> None:
        """Told each group as it was sampled, before any edit or filter."""


class EpisodeEdit(Part):
    """Returns the episode to train on. Turns may be dropped, or given another `text`; ids are then made anew."""

    def __call__(self, episode: Episode) -> Episode:
        raise NotImplementedError


class GroupEdit(Part):
    """Returns the K episodes to train on. If it `needs` a "demonstration", the group holds one where it can."""

    def __call__(self, group: Group) -> Sequence[Episode]:
        raise NotImplementedError
