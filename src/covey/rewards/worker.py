"""Loading and calling rewards in one process, which is a worker or the trainer itself."""

import contextlib
import faulthandler
import os
import pickle
import socket
import sys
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

    def load(self, index: int, config: RewardConfig) -> Fault | None:
        remember_secrets({"kwargs": config.kwargs or {}})  # an exception may quote one
        try:
            scorer = BuiltIn(config) if config.is_built_in else UserFunction(config, _find(config), _wait_for)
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


def _wait_for(awaitable: Awaitable[Any]) -> Any:
    from covey.utils import aio  # asyncio is slow to import, and few rewards need it

    # A worker keeps to its main thread, where a reward may use signals for its own timeouts.
    return aio.run_in_this_thread(awaitable) if is_serving else aio.run(awaitable)


def _find(config: RewardConfig) -> Any:
    return plugins.load(config.name, default=VERL_FUNCTION) if isinstance(config.name, str) else config.name


is_serving = False
"""Whether this process is a worker."""


def send(channel: socket.socket, message: bytes) -> None:
    channel.sendall(len(message).to_bytes(8) + message)


def receive(channel: socket.socket) -> bytearray:
    return _read(channel, int.from_bytes(_read(channel, 8)))


def serve(descriptor: int) -> None:
    global is_serving
    is_serving = True
    del sys.argv[1:]  # a user's file may parse them
    os.set_inheritable(descriptor, False)
    faulthandler.enable()  # a segfault prints the line that caused it
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # when memory runs out, Linux kills a worker and not the trainer
    channel, scorers = socket.socket(fileno=descriptor), LoadedRewards()
    channel.setblocking(True)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            calls = pickle.loads(receive(channel))
            send(channel, pickle.dumps(None))  # the first call's clock starts now
            for call in calls:
                result = _load(scorers, call) if call.method == "load" else scorers.answer(call)
                send(channel, pickle.dumps(result))


def _load(scorers: LoadedRewards, call: RewardCall) -> Any:
    try:
        config = pickle.loads(*call.arguments)
    except Exception as error:
        return Fault("error", f"cannot be rebuilt in a worker ({error!r:.200}); set in_process = true")
    return scorers.load(call.scorer, config)


def _read(channel: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        part = channel.recv(min(size - len(data), 1 << 20))
        if not part:
            raise EOFError
        data += part
    return data
