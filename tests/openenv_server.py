"""A mock of an OpenEnv server, on loopback."""

import json
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

from websockets import ConnectionClosed
from websockets.sync.server import serve

METADATA = {"metadata": {"type": "object", "title": "Metadata"}}


def observation(reward=None, done=False, **fields):
    return {"type": "observation", "data": {"observation": {"metadata": {}, **fields}, "reward": reward, "done": done}}


def error(code, message="no", **more):
    return {"type": "error", "data": {"code": code, "message": message, **more}}


@contextmanager
def openenv_server(environment, sessions=1):
    """Serves an `environment()` per connection. If it raises `ConnectionError`, the server hangs up."""
    seen = SimpleNamespace(open=0, most_open=0, resets=[], actions=[])
    lock = threading.Lock()

    def schema(connection, request):
        if request.path != "/ws":
            found = request.path == "/schema"
            return connection.respond(200 if found else 404, json.dumps({"action": environment.action}))
        return None

    def handle(socket):
        with lock:
            if seen.open == sessions:
                socket.send(json.dumps(error("CAPACITY_REACHED", max_sessions=sessions)))
                return
            seen.open += 1
        try:
            with suppress(ConnectionClosed, ConnectionError):
                converse(socket, environment())
        finally:
            with lock:
                seen.open -= 1

    def converse(socket, world):
        while (message := json.loads(socket.recv()))["type"] != "close":
            answer = error("UNKNOWN_TYPE")
            if message["type"] == "reset":
                seen.resets.append(message["data"])
                answer = world.reset(**message["data"])
            elif message["type"] == "step":
                seen.actions.append(message["data"])
                seen.most_open = max(seen.most_open, seen.open)
                answer = world.step(message["data"])
            socket.send(json.dumps(answer))

    with serve(handle, "127.0.0.1", 0, process_request=schema, close_timeout=0.1) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        seen.name = f"openenv:http://127.0.0.1:{server.socket.getsockname()[1]}"
        yield seen
