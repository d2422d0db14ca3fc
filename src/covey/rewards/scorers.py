"""The rewards loaded in one process, which is a worker or, for those that need none, the trainer."""

from collections.abc import Awaitable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from covey import plugins
from covey.errors import InputError
from covey.redaction import remember_secrets
from covey.rewards.config import VERL_FUNCTION, RewardConfig
from covey.rewards.functions import RewardContext, RewardNeeds, UserFunction
from covey.rewards.results import Fault, RewardScores, as_reward
from covey.types import Response

if TYPE_CHECKING:
    import asyncio

LOAD_SECONDS = 300.0
"""The limit on starting a worker, and on each import in it."""


@dataclass(frozen=True, eq=False)
class RewardCall:
    """A method to call on one of the grader's scorers, and the seconds that it may take in a worker."""

    scorer: int
    method: Literal["load", "describe", "score", "fault_in"]
    arguments: tuple[Any, ...]
    limit: float = LOAD_SECONDS


class BuiltIn:
    def __init__(self, config: RewardConfig) -> None:
        self._label = config.label
        self._reward = config.built_in()
        self._reward.prepare()
        self.fault_in = self._reward.fault_in

    def describe(self) -> RewardNeeds:
        return RewardNeeds(token_ids=self._reward.needs_token_ids)

    def score(self, responses: Sequence[Response], context: RewardContext) -> RewardScores:
        (response,) = responses
        return RewardScores([{self._label: as_reward(self._reward.score(response))}], [{}])


class LoadedRewards:
    def __init__(self) -> None:
        self._loaded: dict[int, BuiltIn | UserFunction] = {}
        self._loop: asyncio.AbstractEventLoop | None = None

    def load(self, index: int, config: RewardConfig) -> Fault | None:
        remember_secrets({"kwargs": config.kwargs or {}})  # an exception may quote one
        try:
            scorer = BuiltIn(config) if config.is_built_in else UserFunction(config, _find(config), self._wait_for)
        except InputError as error:
            return Fault("error", " ".join(str(error).split()))
        except Exception as error:
            return Fault.of(error)
        self._loaded[index] = scorer
        return None

    def answer(self, call: RewardCall) -> Any:
        """The call's result, or a `Fault` if it raised."""
        try:
            return getattr(self._loaded[call.scorer], call.method)(*call.arguments)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # also sys.exit(), and the timeouts that some libraries raise
            return Fault.of(error)

    def close(self) -> None:
        if self._loop is not None:
            self._loop.close()
            self._loop = None

    def _wait_for(self, awaitable: Awaitable[Any]) -> Any:
        import asyncio

        # One loop for every call, because a user's client stays bound to the first that it meets.
        self._loop = self._loop or asyncio.new_event_loop()
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:  # a notebook's loop is running in this thread, and loops do not nest
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(self._loop.run_until_complete, awaitable).result()
        return self._loop.run_until_complete(awaitable)


def _find(config: RewardConfig) -> Any:
    return plugins.load(config.name, default=VERL_FUNCTION) if isinstance(config.name, str) else config.name
