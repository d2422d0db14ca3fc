"""Loads and calls rewards inside one process, which is a worker or the training process itself."""

import contextlib
import pickle
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from covey.errors import InputError
from covey.redaction import remember_secrets
from covey.rewards.config import VERL_FUNCTION, RewardConfig
from covey.rewards.functions import RewardContext, RewardNeeds, UserFunction
from covey.rewards.results import Fault, RewardScores, as_reward
from covey.types import Response
from covey.utils import plugins
from covey.utils.workers import MessageChannel

LOAD_SECONDS = 300.0
"""The time limit on starting a worker, and on loading each reward in it."""

in_worker = False
"""Whether this process is a reward worker."""


@dataclass(frozen=True, eq=False)
class RewardCall:
    """A call of one method of a reward."""

    reward_index: int
    method: Literal["load", "describe", "score", "validate_problem", "close"]
    arguments: tuple[Any, ...]
    timeout: float = LOAD_SECONDS
    """The seconds that the call may take in a worker."""


class RewardRunner:
    """Holds the rewards that are loaded in this process, and turns their exceptions into `Fault`s."""

    def __init__(self) -> None:
        self._rewards: dict[int, Any] = {}

    def load(self, index: int, config: RewardConfig) -> Fault | None:
        """Import a reward and store it under `index`. Return a `Fault` if that fails."""
        remember_secrets({"kwargs": config.kwargs or {}})  # an exception may quote one
        try:
            self._rewards[index] = _load_reward(config)
        except InputError as error:
            return Fault("error", " ".join(str(error).split()))
        except Exception as error:
            return Fault.of(error)
        return None

    def add(self, index: int, reward: Any) -> None:
        """Store what a `ModelReward` has loaded."""
        self._rewards[index] = reward

    def run(self, call: RewardCall) -> Any:
        """Return the call's result, or a `Fault` if it raised."""
        try:
            return getattr(self._rewards[call.reward_index], call.method)(*call.arguments)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # also sys.exit(), and the timeouts that some libraries raise
            return Fault.of(error)


def serve(channel: MessageChannel) -> None:
    """Run a worker's main loop: receive a list of calls, acknowledge it, and send one result per call."""
    global in_worker
    in_worker = True
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # when memory runs out, Linux kills a worker and not the trainer
    runner = RewardRunner()
    while True:
        calls = channel.receive()
        channel.send(None)  # starts the first call's timeout
        for call in calls:
            channel.send(_load_pickled(runner, call) if call.method == "load" else runner.run(call))


class _BuiltIn:
    """Gives a built-in `Reward` the interface of `UserFunction`."""

    def __init__(self, config: RewardConfig) -> None:
        self._label = config.label
        self._reward = config.built_in()
        self._reward.prepare()
        self.validate_problem = self._reward.validate_problem

    def describe(self) -> RewardNeeds:
        return RewardNeeds(token_ids=self._reward.needs_token_ids)

    def score(self, responses: Sequence[Response], context: RewardContext) -> RewardScores:
        (response,) = responses
        return RewardScores([{self._label: as_reward(self._reward.score(response))}], [{}])


def _load_reward(config: RewardConfig) -> _BuiltIn | UserFunction:
    if config.is_built_in:
        return _BuiltIn(config)
    function = plugins.load(config.name, default=VERL_FUNCTION) if isinstance(config.name, str) else config.name
    return UserFunction(config, function, _wait_for)


def _load_pickled(runner: RewardRunner, call: RewardCall) -> Fault | None:
    try:
        config = pickle.loads(*call.arguments)
    except Exception as error:
        return Fault("error", f"cannot be unpickled in a worker ({error!r:.200}); set in_process = true")
    return runner.load(call.reward_index, config)


def _wait_for(awaitable: Awaitable[Any]) -> Any:
    """Run an async reward on this process's one event loop, and return its result."""
    from covey.utils import aio  # asyncio is slow to import, and few rewards need it

    # A worker keeps to its main thread, where a reward may use signals for its own timeouts.
    return aio.run_in_this_thread(awaitable) if in_worker else aio.run(awaitable)
