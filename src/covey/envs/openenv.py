"""Playing in an OpenEnv server, over its WebSocket protocol. Each episode is one session.

A server takes either actions of its own, which the model writes as JSON, or calls of MCP tools.
"""

import json
import time
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

import httpx

from covey.envs.adapter import Adapter, EnvOptions, MakeEnv, Rewards, Schemas
from covey.envs.base import Environment
from covey.envs.tools import ToolEnv, as_result
from covey.errors import InputError, RunError, describe_unknown, short_repr
from covey.rewards.config import RewardConfig
from covey.types import Problem, Row, Step

MAX_MESSAGE_BYTES = 4 * 2**20
DEFAULT_SESSIONS = 32
"""The most sessions per process, unless `rollout.max_environments` is set."""

_DESCRIBE_SECONDS = 60.0
_RETRY_SECONDS = 0.05
_MAX_OBJECTS_TRIED = 100
_MCP_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")
_HOW_TO_ALLOW_MORE = (
    "pass max_concurrent_envs to the server's create_app, and set SUPPORTS_CONCURRENT_SESSIONS = True in its "
    "environment's class"
)


class _ServerFull(RunError):
    def __init__(self, url: str, sessions: int) -> None:
        super().__init__(
            f"the OpenEnv server at {url} has no free session, of the {sessions} that it allows; close its other "
            f"clients, or {_HOW_TO_ALLOW_MORE}"
        )
        self.sessions = sessions


class _Unreachable(RunError):
    """The server does not accept a connection, or has dropped it."""


class _InvalidAction(RunError):
    """The server refuses a message because it does not fit its schema."""


class _Session:
    """One connection, for which the server keeps one environment. `timeout` is in seconds per request."""

    def __init__(self, url: str, timeout: float) -> None:
        from websockets import WebSocketException
        from websockets.sync.client import connect

        self._url, self._timeout, self._stack = url, timeout, ExitStack()
        try:
            # No pings are sent, since a server that is busy with a step may not answer them.
            connection = connect(
                f"ws{url.removeprefix('http')}/ws",
                proxy=None if _is_loopback(url) else True,
                open_timeout=timeout,
                ping_interval=None,
                close_timeout=1,
                max_size=MAX_MESSAGE_BYTES,
            )
            self._socket = self._stack.enter_context(connection)
        except (OSError, WebSocketException) as error:
            raise _Unreachable(f"cannot connect to the OpenEnv server at {url}: {error}") from None
        self._exchange({"type": "ping"})  # a server that has a free session answers that it knows no such message

    @classmethod
    def wait_for(cls, url: str, timeout: float) -> "_Session":
        """Open a session, trying again while the server is full or restarting."""
        deadline = time.monotonic() + 0.8 * timeout  # so that the cause is told before the episode's own limit passes
        pause = _RETRY_SECONDS
        while True:
            try:
                return cls(url, timeout)
            except (_ServerFull, _Unreachable):
                if time.monotonic() + pause > deadline:
                    raise
            time.sleep(pause)
            pause = min(2 * pause, 1.0)

    def request(self, kind: str, data: Mapping[str, Any]) -> dict[str, Any]:
        """Send a `reset` or a `step`, and return the result's `observation`, `reward` and `done`."""
        is_error, result = self._exchange({"type": kind, "data": data})
        if is_error and result.get("code") == "VALIDATION_ERROR":
            causes = (f"{'.'.join(map(str, e.get('loc', ())))}: {e.get('msg')}" for e in result.get("errors") or ())
            raise _InvalidAction("; ".join(causes) or str(result.get("message")))
        if is_error:
            raise RunError(f"the OpenEnv server's {kind} failed: {result.get('message')}")
        if not isinstance(result.get("observation"), dict):
            raise RunError(f"the OpenEnv server's {kind} gave no observation, but {short_repr(result)}")
        return result

    def close(self) -> None:
        """End the session, and wait until the server hangs up, which it does once the session's place is free."""
        from websockets import ConnectionClosed

        with self._stack, suppress(ConnectionClosed, TimeoutError):
            self._socket.send('{"type": "close"}')
            self._socket.recv(self._timeout / 2)

    def _exchange(self, message: Mapping[str, Any]) -> tuple[bool, dict[str, Any]]:
        """Return whether the answer to a message is an error, and its data. Any other failure ends the session."""
        from websockets import ConnectionClosed

        with ExitStack() as on_failure:
            on_failure.push(self._stack)
            try:
                with suppress(ConnectionClosed):  # a server may have said why before it hung up
                    self._socket.send(json.dumps(message, default=str))
                answer = json.loads(self._socket.recv(self._timeout))
                is_error, data = answer["type"] == "error", dict(answer["data"])
            except TimeoutError:
                raise RunError(f"the OpenEnv server at {self._url} did not answer in {self._timeout:g} s") from None
            except ConnectionClosed as error:
                if error.sent is not None and error.sent.code == 1009:
                    raise RunError(f"the OpenEnv server sent over {MAX_MESSAGE_BYTES:,} bytes, the limit") from None
                raise _Unreachable(f"the OpenEnv server at {self._url} dropped the connection: {error}") from None
            except (ValueError, LookupError, TypeError, RecursionError):
                raise RunError(f"the server at {self._url} does not speak OpenEnv's protocol") from None
            if is_error and data.get("code") == "CAPACITY_REACHED":
                raise _ServerFull(self._url, int(data.get("max_sessions") or 1))
            if is_error and data.get("code") in ("FACTORY_ERROR", "SESSION_ERROR"):
                raise RunError(f"the OpenEnv server at {self._url} ended the session: {data.get('message')}")
            on_failure.pop_all()
        return is_error, data


@dataclass(frozen=True)
class _Description:
    """What a server lets the model do."""

    action: dict[str, Any]
    """The JSON schema of its actions, if it has no tools."""
    tools: Schemas


class OpenEnvAdapter(Adapter):
    """Supplies sessions with the server at `url`."""

    def __init__(self, url: str) -> None:
        scheme, _, address = url.strip().rstrip("/").removesuffix("/ws").rpartition("://")
        self._url = f"{'https' if scheme in ('https', 'wss') else 'http'}://{address}"
        parts = urlsplit(self._url)
        if scheme not in ("", "http", "https", "ws", "wss") or not parts.hostname or parts.query or parts.fragment:
            raise InputError(f"should be like openenv:http://localhost:8000, not {f'openenv:{url}'!r}")

    def describe(self) -> None:
        _ = self._description

    def schemas(self, row: Row) -> Schemas:
        return self._description.tools

    def rewards(self, chosen: Rewards | None) -> Rewards:
        return chosen or (RewardConfig.read("environment"), RewardConfig.read({"name": "invalid", "weight": -0.1}))

    def open(self, first: Problem, options: EnvOptions) -> MakeEnv:
        connect = partial(_Session.wait_for, self._url, options.timeout)
        if self.max_open is None:
            with suppress(RunError), closing(connect()) as session:  # the run's own check reports a failing reset
                if len({_shown(session.request("reset", _reset_arguments(first))) for _ in range(3)}) > 1:
                    options.warn(
                        "the OpenEnv server starts differently from the same seed, so a group's episodes differ by "
                        "luck as well as by skill; make its reset use `seed`"
                    )
            self.max_open = self._count_sessions(options)
        if self._description.tools:
            return partial(ToolSession, connect=connect, options=options)
        return partial(ActionSession, connect=connect, schema=self._description.action)

    @cached_property
    def _description(self) -> _Description:
        if find_spec("websockets") is None:
            raise InputError("task.environment: OpenEnv needs one more package: pip install websockets")
        action = self._action_schema()
        fields = {name: field for name, field in action.get("properties", {}).items() if name != "metadata"}
        own = _Description(action | {"properties": fields}, ())
        if action.get("title") not in _MCP_ACTIONS and "tool_name" not in fields:
            return own
        try:
            with closing(_Session.wait_for(self._url, _DESCRIBE_SECONDS)) as session:
                listed = session.request("step", {"type": "list_tools"})["observation"].get("tools")
        except _InvalidAction:  # it has an action of its own that looks like MCP's
            return own
        except RunError as error:
            raise InputError(f"task.environment: {error}") from None
        if not listed:
            raise InputError(f"task.environment: the OpenEnv server at {self._url} has neither actions nor tools")
        functions = (
            {"name": tool["name"], "description": tool.get("description") or "", "parameters": tool["input_schema"]}
            for tool in listed
        )
        return _Description({}, [{"type": "function", "function": function} for function in functions])

    def _action_schema(self) -> dict[str, Any]:
        url, content = f"{self._url}/schema", b""
        try:
            with httpx.stream("GET", url, timeout=_DESCRIBE_SECONDS, trust_env=not _is_loopback(url)) as response:
                for chunk in response.raise_for_status().iter_bytes():
                    if len(content := content + chunk) > MAX_MESSAGE_BYTES:
                        raise ValueError(f"it sent over {MAX_MESSAGE_BYTES:,} bytes, the limit")
            return dict(json.loads(content)["action"])
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError, RecursionError) as error:
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise InputError(
                f"task.environment: no OpenEnv server answers at {url} ({cause}); start it, or check the address"
            ) from None

    def _count_sessions(self, options: EnvOptions) -> int:
        """Return how many sessions this process may open. A server tells its limit only when that is reached."""
        wanted, processes = options.max_open or DEFAULT_SESSIONS, options.processes
        allowed = wanted * processes
        with ExitStack() as sessions, ThreadPoolExecutor(8) as threads:
            attempts = [threads.submit(_Session, self._url, options.timeout) for _ in range(allowed)]
            for attempt in attempts:
                if isinstance(error := attempt.exception(), _ServerFull):
                    allowed = min(allowed, error.sessions)
                elif error is None:
                    sessions.callback(attempt.result().close)
        if allowed < processes:
            raise InputError(
                f"task.environment: the OpenEnv server allows {allowed} at once, and each of {processes} processes "
                f"needs a session; {_HOW_TO_ALLOW_MORE}"
            )
        if allowed == 1 and wanted > 1:
            options.warn(
                f"the OpenEnv server allows one session, so episodes run one by one; to go faster, {_HOW_TO_ALLOW_MORE}"
            )
        return allowed // processes


class _InSession(Environment):
    """Holds an episode's session."""

    _connect: Callable[[], _Session]
    _session: _Session | None = None

    def reset(self) -> str | None:
        self._session = self._connect()
        result = self._session.request("reset", _reset_arguments(self.problem))
        if result.get("done"):
            raise RunError(f"the OpenEnv server's episode is over as soon as it is reset: {_shown(result)[:200]}")
        return _shown(result) or None

    def close(self) -> None:
        if self._session is not None:
            self._session.close()

    def _act(self, action: Mapping[str, Any]) -> dict[str, Any]:
        assert self._session is not None
        return self._session.request("step", action)


class ActionSession(_InSession):
    """An episode in which each reply is one action. It ends when the server says so."""

    def __init__(self, problem: Problem, seed: int, connect: Callable[[], _Session], schema: Mapping[str, Any]) -> None:
        super().__init__(problem, seed)
        self._connect, self._schema = connect, schema

    def reset(self) -> str:
        return "\n\n".join(filter(None, (_instruction(self._schema), super().reset())))

    def step(self, reply: str) -> Step:
        if (action := read_action(self.message.get("content") or "", self._schema)) is None:
            return Step("Invalid action. Reply with a JSON object.", invalid=True)
        try:
            result = self._act(action)
        except _InvalidAction as error:
            return Step(as_result(f"Invalid action. {error}"), invalid=True)
        return Step(_shown(result) or "{}", reward=result.get("reward") or 0.0, done=bool(result.get("done")))


class ToolSession(_InSession, ToolEnv):
    """An episode that calls the server's tools. It also ends at the first reply that calls none."""

    def __init__(self, problem: Problem, seed: int, connect: Callable[[], _Session], options: EnvOptions) -> None:
        super().__init__(problem, seed, (), options.max_calls)
        self._connect = connect
        self._names = [schema["function"]["name"] for schema in problem.tools or ()]
        self._reward, self._done = 0.0, False

    def step(self, reply: str) -> Step:
        self._reward = 0.0
        step = super().step(reply)
        return replace(step, reward=self._reward, done=step.done or self._done)

    def _run(self, name: str, arguments: Mapping[str, Any]) -> tuple[str, bool]:
        if name not in self._names:
            return f"Error: {describe_unknown('tool', name[:100], self._names)}", False
        if self._done:
            return "Error: the episode is over", True
        try:
            result = self._act({"type": "call_tool", "tool_name": name, "arguments": arguments})
        except _InvalidAction as error:
            return as_result(f"Error: {error}"), False
        self._reward += result.get("reward") or 0.0
        self._done = bool(result.get("done"))
        failure, value = map(result["observation"].get, ("error", "result"))
        if isinstance(failure, dict):
            is_valid = failure.get("error_type") not in ("invalid_args", "tool_not_found")
            return as_result(f"Error: {failure.get('message')}"), is_valid
        if isinstance(value, dict) and isinstance(blocks := value.get("content"), list):
            return as_result("\n".join(block.get("text", f"[{block.get('type')}]") for block in blocks)), True
        return as_result(_shown(result) if value is None else value), True


def read_action(text: str, schema: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the action in a reply, or None if it has none.

    That is its last JSON object with any of the schema's fields. If one field is enough, it may also be that value.
    """
    fields, decoder = schema["properties"], json.JSONDecoder()
    action, start = None, text.find("{")
    for _ in range(_MAX_OBJECTS_TRIED):
        if start < 0:
            break
        try:
            found, end = decoder.raw_decode(text, start)
            action = found if found.keys() & fields or not (found or schema.get("required")) else action
        except (ValueError, RecursionError):
            end = start + 1
        start = text.find("{", end)
    needed = schema.get("required") or list(fields)
    if action is not None or len(needed) != 1 or not text.strip():
        return action
    if (kind := fields.get(needed[0], {}).get("type")) == "string":
        return {needed[0]: text.strip()}
    try:
        return {needed[0]: json.loads(text)}
    except (ValueError, RecursionError):
        return None if kind else {needed[0]: text.strip()}  # such as a member of an enumeration


def _reset_arguments(problem: Problem) -> dict[str, Any]:
    """Return the row's columns, with a seed that is the same for all the episodes of a problem."""
    columns = {name: value for name, value in problem.columns.items() if name != "prompt" and value is not None}
    return {"seed": zlib.crc32(problem.id.encode()) >> 1, **columns}


def _shown(result: Mapping[str, Any]) -> str:
    """Return an observation as text. Its metadata may hold the answer, so it is shown only if there is nothing else."""
    fields = dict(result["observation"])
    metadata = fields.pop("metadata", None) or result.get("metadata") or {}
    fields = {name: value for name, value in (fields or metadata).items() if value is not None}
    if len(fields) == 1 and isinstance(text := next(iter(fields.values())), str):
        return text
    return _as_json(fields) if fields else ""


def _instruction(schema: Mapping[str, Any]) -> str:
    """Describe the action in a list, since a small model that is shown a JSON schema tends to reply with one."""
    lines = ["Reply with one action, as a JSON object with these fields:"]
    for name, field in schema["properties"].items():
        rules = {key: value for key, value in field.items() if key not in ("title", "type", "description")}
        notes = (field.get("type"), name not in schema.get("required", ()) and "optional", rules and _as_json(rules))
        lines.append(f"- {name} ({', '.join(map(str, filter(None, notes))) or 'any'}) {field.get('description', '')}")
    lines += [f"Definitions: {_as_json(schema['$defs'])}"] if "$defs" in schema else []
    return "\n".join(map(str.rstrip, [*lines, schema.get("description", "")])).rstrip()


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")
