"""Running classes that were written for TRL's `environment_factory`.

Such a class has `reset`, which receives the row, and may have `get_reward`. Its other public methods are tools. As in
TRL, an instance is built once and reset for many episodes, because it may hold a connection and has no way to close it.
"""

import asyncio
import inspect
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from copy import deepcopy
from functools import cached_property, partial, wraps
from operator import methodcaller
from typing import Any, TypeVar

from covey.data.images.parts import is_image, map_images, words_in
from covey.envs.adapter import Adapter, EnvOptions, MakeEnv, Rewards, Schemas
from covey.envs.executor import EnvThread
from covey.envs.tools import Tool, ToolEnv
from covey.errors import InputError, RunError, describe_unknown, short_repr
from covey.rewards.config import RewardConfig
from covey.rewards.results import Fault
from covey.types import FinishedEnvironment, Message, Problem, Row, Step
from covey.utils import aio, plugins
from covey.utils.output import user_code

T = TypeVar("T")
Factory = Callable[[], Any]

_HOOKS = ("reset", "get_reward")


class TrlAdapter(Adapter):
    """Supplies the instances of one factory, or of several that each row chooses among by its `environment`."""

    takes_tools = True
    lives_until_graded = True

    def __init__(self, factories: Factory | Mapping[str, Factory]) -> None:
        self._by_row = isinstance(factories, Mapping)
        named = factories if isinstance(factories, Mapping) else {"": factories}
        self._pools = {name: _Pool(factory) for name, factory in named.items()}

    def rows(self, split: str) -> Sequence[Row] | None:
        return None if self._by_row else super().rows(split)

    def schemas(self, row: Row) -> Schemas:
        return self._pool(row).described[0]

    def rewards(self, chosen: Rewards | None) -> Rewards:
        # A function can reach the instances only from this process. One with a timeout has asked for a worker.
        rewards = tuple(
            each if each.is_built_in or each.timeout else each.model_copy(update={"in_process": True})
            for each in chosen or ()
        )
        has_own = any(pool.described[1] for pool in self._pools.values())
        if has_own and all(each.name != "get-reward" for each in rewards):
            rewards += (RewardConfig.read("get-reward"),)
        return rewards

    def open(self, first: Problem, options: EnvOptions) -> MakeEnv:
        methods = {schema["function"]["name"] for pool in self._pools.values() for schema in pool.described[0]}
        if shared := methods & {tool.name for tool in options.tools}:
            raise InputError(f"task.tools: {min(shared)!r} is also a method of the environment; rename one")

        def make(problem: Problem, seed: int) -> TrlEnvironment:
            row = {"prompt": problem.prompt, **problem.columns}
            pool = self._pool(row)
            if self._by_row:
                del row["environment"]
            return TrlEnvironment(problem, seed, pool, row, options)

        return make

    def _pool(self, row: Row) -> "_Pool":
        name = row.get("environment") if self._by_row else ""
        if not isinstance(name, str):
            raise InputError(f"the column 'environment' should name one of {', '.join(self._pools)}")
        if name not in self._pools:
            raise InputError(describe_unknown("environment", name, self._pools))
        return self._pools[name]


class _Instance:
    """An object of the user's class, with a thread of its own, since SQLite and browsers keep to the thread that
    opened them."""

    def __init__(self) -> None:
        self.object: Any = None
        self.tools: list[Tool] = []
        self._thread = EnvThread(lambda _: None)
        weakref.finalize(self, self._thread.finish)

    def build(self, factory: Factory) -> None:
        self.object = factory()
        if not callable(getattr(self.object, "reset", None)):
            raise InputError(f"{plugins.short_name(factory)} gave {short_repr(self.object)}, which has no reset method")
        # The class is searched, because searching the object would evaluate its properties.
        names = [name for name, _ in inspect.getmembers(type(self.object), inspect.isfunction)]
        self.tools = [_tool(self.object, name) for name in names if name not in _HOOKS and not name.startswith("_")]

    async def call(self, function: Callable[[], T]) -> T:
        """Call a function in the instance's thread. Cancelling, as a timeout does, interrupts it."""
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()
        self._thread.submit(partial(_settle, result, function))
        try:
            return await asyncio.wrap_future(result)
        except asyncio.CancelledError:
            self._thread.abandon()
            raise


class _Pool:
    """The idle instances of one factory."""

    def __init__(self, factory: Factory) -> None:
        self._factory = factory
        self.idle: list[_Instance] = []

    async def take(self) -> _Instance:
        if self.idle:  # only the event loop takes, so no other can come between
            return self.idle.pop()
        instance = _Instance()
        await instance.call(partial(instance.build, self._factory))
        return instance

    @cached_property
    def described(self) -> tuple[Schemas, bool]:
        """The schemas of the first instance's tools, and whether it has `get_reward`."""
        try:
            with user_code():
                instance = aio.run(self.take())
        except InputError as error:
            raise InputError(f"task.environment: {error}") from None
        except Exception as error:
            name = plugins.short_name(self._factory)
            raise InputError(f"task.environment: {name}() {Fault.of(error).summary}") from error
        self.idle.append(instance)
        return [tool.schema for tool in instance.tools], hasattr(instance.object, "get_reward")


class TrlEnvironment(ToolEnv):
    """Borrows an instance for one episode. It goes back to its pool once no reward can read it any more."""

    def __init__(self, problem: Problem, seed: int, pool: _Pool, row: Row, options: EnvOptions) -> None:
        super().__init__(problem, seed, options.tools, options.max_calls, options.watchdog)
        self._pool, self._row = pool, row
        self._instance: _Instance | None = None
        self._has_played = False

    async def reset(self) -> list[Message] | None:
        self._instance = instance = await self._pool.take()
        self._tools |= {tool.name: tool for tool in instance.tools}
        observation = await instance.call(partial(_reset, instance.object, self._row))
        if not isinstance(observation, str | list | None):
            raise TypeError(f"reset returned {short_repr(observation)}, not text, content blocks or None")
        text = _text_of(observation, "reset") if isinstance(observation, list) else observation
        return [{"role": "user", "content": text, "continues": True}] if text else None

    def step(self, reply: str) -> Awaitable[Step]:  # type: ignore[override]
        assert self._instance is not None
        self._has_played = True
        return self._instance.call(partial(super().step, reply))

    async def close(self) -> None:
        if (instance := self._instance) is None:
            return
        get_reward = getattr(instance.object, "get_reward", None) if self._has_played else None
        reward = None if get_reward is None else await instance.call(get_reward)
        self._finished = FinishedEnvironment(instance.object, reward, lambda: release())
        # An episode that is never graded, such as a cancelled one, gives its instance back when it is dropped.
        release = weakref.finalize(self._finished, self._pool.idle.append, instance)


def _reset(instance: Any, row: Row) -> Any:
    """Call `reset` with a copy of the columns that it takes."""
    parameters = inspect.signature(instance.reset).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    taken = {name: value for name, value in row.items() if takes_all or name in parameters}
    return instance.reset(**map_images(deepcopy(taken), methodcaller("open")))


def _tool(instance: Any, name: str) -> Tool:
    method = getattr(instance, name)

    @wraps(method)
    def tool(**arguments: Any) -> Any:
        result = _awaited(method(**arguments))
        is_blocks = isinstance(result, list) and all(map(_is_block, result))
        return _text_of(result, name) if is_blocks and result else result

    tool.__name__ = name
    return Tool(tool)


def _is_block(part: Any) -> bool:
    return is_image(part) or (isinstance(part, Mapping) and part.get("type") == "text" and "text" in part)


def _text_of(blocks: list[Any], method: str) -> str:
    if any(map(is_image, blocks)):
        raise RunError(f"{method} returned an image, and Covey shows a model only the images in its row")
    return words_in(blocks)


def _awaited(result: Any) -> Any:
    return aio.run(result) if inspect.isawaitable(result) else result


def _settle(result: Future[Any], function: Callable[[], Any]) -> None:
    try:
        result.set_result(_awaited(function()))
    except BaseException as error:  # also sys.exit()
        result.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))
