import threading
from queue import SimpleQueue

import openai
import pytest

from covey.serving.protocol import Reply
from covey.serving.server import Server


class Caller:
    """A key, its handler and its clients. Calls get a numbered reply at once, unless `held` is set."""

    def __init__(self, server, http, **options):
        self.calls, self.arrivals, self.held = [], SimpleQueue(), False
        self.message, self.partial, self.finish_reason = None, {}, "stop"
        self.endpoint = server.open_key(self.handle, "policy", **options)
        self._http = http
        self.openai = openai.OpenAI(base_url=server.base_url, api_key=self.endpoint.api_key, http_client=http)

    def handle(self, call):
        self.calls.append(call)
        self.arrivals.put(call)
        call.show(self.partial)
        if not self.held:
            self.answer(call)

    def answer(self, call):
        message = {"role": "assistant", **(self.message or {"content": f"reply {self.calls.index(call)}"})}
        usage = {"prompt_tokens": 7, "completion_tokens": 3}
        call.answer(Reply(message=message, finish_reason=self.finish_reason, settings={"temperature": 0.7}, **usage))

    def next_call(self):
        return self.arrivals.get(timeout=30)

    def post(self, route, body, headers=(), **options):
        headers = {"authorization": f"Bearer {self.endpoint.api_key}", **dict(headers)}
        given = {"content": body} if isinstance(body, bytes) else {"json": body}
        return self._http.post(f"{self.endpoint.base_url}/{route}", headers=headers, **given, **options)

    def later(self, *arguments):
        """Post in another thread. Returns a function that waits for the response."""
        responses = SimpleQueue()
        threading.Thread(target=lambda: responses.put(self.post(*arguments)), daemon=True).start()
        return lambda: responses.get(timeout=30)


@pytest.fixture(scope="package")
def warned():
    return []


@pytest.fixture(scope="package")
def server(warned):
    with Server(origins=["http://localhost:3000"], warn=warned.append) as server:
        yield server


@pytest.fixture(scope="package")
def http():
    with openai.DefaultHttpxClient(trust_env=False, timeout=30) as client:
        yield client


@pytest.fixture
def new_caller(server, http):
    return lambda **options: Caller(server, http, **options)


@pytest.fixture
def caller(new_caller):
    return new_caller()
