"""Training in an environment of the `verifiers` library, which calls the model itself and so runs as an agent.

`VerifiersAdapter` lists the environment's tasks as rows, and `solve` plays one in the agents' process. By default
verifiers runs its programs and its judges in Prime Intellect's cloud. Here nothing leaves the machine unless the
user's own settings ask for it.
"""

import asyncio
import inspect
import json
import os
import shutil
import sysconfig
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from itertools import count, islice
from typing import Any, ClassVar
from urllib.parse import urlsplit

from pydantic import BaseModel, ValidationError

from covey.envs.adapter import Adapter, split_range
from covey.errors import InputError, RunError
from covey.rewards.results import Fault
from covey.types import UNTRAINED, Endpoint, Problem, Row
from covey.utils.output import user_code
from covey.utils.settings import describe

MAX_TASKS = 1_000_000
"""The most tasks that are read from a task set that ends."""

_SETTINGS = "task.environment_settings"
_NO_SERVER = "covey-calls-no-cloud://set-the-judges-base-url"  # no HTTP client knows this scheme, so none connects
_EPISODES_PER_SERVING = 256  # verifiers keeps a client for every key until it stops serving
_key_numbers = count()
_seat: ContextVar[dict[str, Any]] = ContextVar("seat")


class VerifiersAdapter(Adapter):
    """Supplies the tasks of the installed environment `id`. `settings` is what verifiers calls the `[env]` table."""

    agent = f"{__name__}:solve"

    def __init__(self, id: str, settings: Mapping[str, Any]) -> None:
        if not id:
            raise InputError("should name an installed environment, as in verifiers:kuhn-poker")
        self._id, self._settings = id, settings

    def rows(self, split: str) -> Sequence[Row] | None:
        """Return a row per task. A task set has no splits, so an endless one is divided by position."""
        environment, settings = self._loaded
        tasks = environment.taskset
        if tasks.bounded and split != "train":
            return None
        wanted = range(MAX_TASKS + 1) if tasks.bounded else split_range(split)
        distinct: dict[str, Row] = {}  # so that no copy of a held-out task is trained on
        try:
            with user_code():
                for task in islice(tasks, wanted.start, wanted.stop):
                    data = task.data.model_dump(mode="json")
                    distinct.setdefault(json.dumps(data | {"idx": None}), {"task": data, "settings": settings})
        except Exception as error:
            raise InputError(f"task.environment: loading the tasks of {self._id} {Fault.of(error).summary}") from error
        if len(distinct) > MAX_TASKS:
            raise InputError(f"task.environment: {self._id} has more than {MAX_TASKS:,} tasks, the limit")
        return list(distinct.values())

    @cached_property
    def _loaded(self) -> tuple[Any, str]:
        """The environment, and its settings as JSON, with every seat placed on this machine."""
        if find_spec("verifiers") is None:
            raise InputError("task.environment: needs more packages: pip install 'verifiers>=0.4,<0.5' uv")
        vf = _import_verifiers()
        given = deepcopy(dict(self._settings))
        given["taskset"] = {**given.get("taskset", {}), "id": self._id}
        try:
            with user_code():
                settings = _with_local_seats(vf.load_environment(vf.resolve_env_config(deepcopy(given))), given)
                environment = vf.load_environment(vf.resolve_env_config(deepcopy(settings)))
        except InputError:
            raise
        except ValidationError as error:
            raise InputError(describe(error, _SETTINGS)) from None
        except Exception as error:
            raise InputError(f"task.environment: {self._id} cannot be loaded: {error}") from error
        _refuse_cloud(environment.config, given, _SETTINGS)
        self.notes = [
            f"{self._id}'s {name!r} has no shell, since it runs outside a container. To give it one, set "
            f'{_SETTINGS}.{name}.runtime.type = "docker".'
            for name in environment.config.agent_harnesses()
            if "harness" in settings[name] and "harness" not in given.get(name, {})
        ]
        return environment, json.dumps(settings, default=str)


def _import_verifiers() -> Any:
    # A judge that an environment builds in its own code takes its address from this variable.
    os.environ.setdefault("PRIME_INFERENCE_URL", _NO_SERVER)
    import verifiers.v1

    return verifiers.v1


def _with_local_seats(environment: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings with a local runtime for each seat that the user has not placed.

    A seat runs as a plain process only if nothing that the model writes would be executed there.
    """
    from verifiers.v1.configs.agent import agent_config_fields
    from verifiers.v1.runtimes import runtime_is_local
    from verifiers.v1.utils.loaders import harness_class

    settings, harnesses = dict(given), environment.config.agent_harnesses()
    for name, seat in agent_config_fields(environment.config).items():
        own, where = dict(given.get(name, {})), f"{_SETTINGS}.{name}"
        if seat.client is None and seat.model not in (None, UNTRAINED):
            raise InputError(
                f"{where}: asks for the model {seat.model!r}; give its server as client.base_url and "
                f'client.api_key_var, or set model = "{UNTRAINED}" to have the policy play this seat'
            )
        has_default_shell = seat.harness is None and harnesses[name].id == "bash"
        if "type" not in own.get("runtime", {}) and not runtime_is_local(seat.runtime):
            runs_code = not has_default_shell and harness_class(harnesses[name].id).EXECUTES_CODE
            kind = "docker" if runs_code or _tasks_use_runtime(environment) else "subprocess"
            if kind == "docker" and shutil.which("docker") is None:
                raise InputError(
                    f"{where}: this environment may run what the model writes, so it needs Docker, which is not "
                    'installed; to run it with no sandbox, set runtime.type = "subprocess" here'
                )
            own["runtime"] = {**own.get("runtime", {}), "type": kind}
        if has_default_shell and own.get("runtime", {}).get("type", seat.runtime.type) == "subprocess":
            own["harness"] = {"id": "null"}  # the same loop without the shell
        settings[name] = own
    return settings


def _tasks_use_runtime(environment: Any) -> bool:
    """Whether the task set's tasks, or those that the environment makes up, need a container or run programs."""
    from verifiers.v1 import Task

    def subclasses(base: Any) -> Iterator[Any]:
        return (each for child in base.__subclasses__() for each in (child, *subclasses(child)))

    def package(kind: type) -> str:
        return kind.__module__.rpartition(".")[0] or kind.__module__

    first = next(iter(environment.taskset), None)
    made_up = (kind for kind in subclasses(Task) if package(kind) == package(type(environment)))
    kinds: list[Any] = [k for k in (*type(first).__mro__, *made_up) if issubclass(k, Task) and k is not Task]
    methods = [method for kind in kinds for method in vars(kind).values() if inspect.isfunction(method)]
    methods += [hook for role in ("reward", "metric") for hook in first.hooks(role)] if first else []
    needs_container = any(kind.NEEDS_CONTAINER for kind in kinds) or bool(first and first.data.image)
    return needs_container or any("runtime" in inspect.signature(method).parameters for method in methods)


def _refuse_cloud(config: Any, given: Any, where: str) -> None:
    """Raise `InputError` if a part of the config uses a remote runtime or Prime's models, and the user did not ask."""
    from verifiers.v1 import runtimes
    from verifiers.v1.configs.client import PRIME_INFERENCE_HOST, BaseClientConfig

    if isinstance(config, list | tuple):
        config, given = dict(enumerate(config)), dict(enumerate(given)) if isinstance(given, list | tuple) else {}
    if not isinstance(config, BaseModel | dict):
        return
    given = given if isinstance(given, Mapping) else {}
    if isinstance(config, runtimes.PrimeConfig | runtimes.ModalConfig | runtimes.E2BConfig) and "type" not in given:
        raise InputError(f'{where}: would run in the cloud, on {config.type}; set its type, as to "docker"')
    if isinstance(config, BaseClientConfig) and "base_url" not in given:
        host = urlsplit(config.base_url).hostname or ""
        if config.base_url == _NO_SERVER or f".{host}".endswith(f".{PRIME_INFERENCE_HOST}"):
            raise InputError(f"{where}: would call a model in Prime's cloud; set its base_url, api_key_var and model")
    for key, value in dict(config).items():
        _refuse_cloud(value, given.get(key), f"{where}.{key}")


async def solve(problem: Problem, endpoint: Endpoint) -> dict[str, float | None]:
    """Play one task, and return the weighted rewards of the seat that is trained."""
    vf = await asyncio.to_thread(_import_verifiers)
    # verifiers reads a key from a variable, and keeps variables with such a name from its programs.
    variable = f"COVEY_API_KEY_{next(_key_numbers)}"
    context = vf.ModelContext(endpoint.model, vf.EvalClientConfig(base_url=endpoint.base_url, api_key_var=variable))
    _seat.set(seat := {"number": problem.columns["task"]["idx"], "client": context.client})
    os.environ[variable] = endpoint.api_key
    try:
        async with _Serving.of(problem.columns["settings"]).use() as environment:
            kind = type(environment.taskset).task_type()
            task = kind(kind.data_type().model_validate(problem.columns["task"]), environment.config.taskset.task)
            episode = await environment.run_episode(task, context)
    finally:
        del os.environ[variable]
    if not environment.complete(episode):
        errors = [*(error for trace in episode.traces for error in trace.errors), *episode.errors]
        raise RunError(f"{errors[0].type}: {errors[0].message}" if errors else "verifiers rejects the episode")
    return _mean_rewards([trace for trace in episode.traces if trace.agent.name == seat["name"] and trace.num_turns])


def _mean_rewards(traces: Sequence[Any]) -> dict[str, float | None]:
    """Average each reward over a seat's runs. A seat that never had to act gets none."""
    means: dict[str, Any] = defaultdict(float)
    for trace in traces:
        for name, reward in trace.rewards.items():
            if reward is not None:
                means[name] += reward.value / len(traces)
    return dict(means) or {"agent": 0.0 if traces else None}


def _choose_seat(agents: Mapping[str, Any]) -> None:
    """Train one of the policy's seats, since an episode has one reward. The seats take turns from task to task."""
    seat = _seat.get()
    policy = {name: agent for name, agent in agents.items() if agent.ctx.client == seat["client"]}
    trainable = [name for name, agent in policy.items() if agent.trainable and agent.ctx.model != UNTRAINED]
    if not trainable:
        raise RunError("the policy has no seat that can be trained")
    seat["name"] = trainable[seat["number"] % len(trainable)]
    for name, agent in policy.items():
        if name != seat["name"]:
            agent.ctx = replace(agent.ctx, model=UNTRAINED)


class _Serving:
    """An environment with its servers, which run from the start of its first episode to the end of its last."""

    _newest: ClassVar[dict[str, "_Serving"]] = {}

    def __init__(self, settings: str) -> None:
        self._settings, self._started, self._running = settings, 0, 0
        self._is_idle = asyncio.Event()
        self._environment: asyncio.Future[Any] = asyncio.Future()
        self._task = asyncio.create_task(self._serve())

    @classmethod
    def of(cls, settings: str) -> "_Serving":
        newest = cls._newest.get(settings)
        if newest is None or newest._is_idle.is_set() or newest._started >= _EPISODES_PER_SERVING:
            newest = cls._newest[settings] = cls(settings)
        return newest

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Any]:
        self._started, self._running = self._started + 1, self._running + 1
        try:
            yield await asyncio.shield(self._environment)
        finally:
            self._running -= 1
            if not self._running:
                self._is_idle.set()
                await asyncio.shield(self._task)

    async def _serve(self) -> None:
        async with AsyncExitStack() as stack:
            try:
                environment = await asyncio.to_thread(_load, self._settings)
                await stack.enter_async_context(environment.serving())
            except Exception as error:
                self._environment.set_exception(error)
                return
            self._environment.set_result(environment)
            await self._is_idle.wait()


def _load(settings: str) -> Any:
    """Load an environment that chooses its trained seat after its own `setup`, which says which seats can be."""
    # verifiers starts its programs with uv, and would download that if it were not on the PATH.
    if shutil.which("uv") is None:
        os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
    vf = _import_verifiers()
    environment = vf.load_environment(vf.resolve_env_config(json.loads(settings)))
    own_setup = environment.setup

    async def setup(agents: Any) -> None:
        await own_setup(agents)
        _choose_seat({name: getattr(agents, name) for name in environment.config.agent_harnesses()})

    environment.setup = setup
    return environment
