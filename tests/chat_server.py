"""A mock of an OpenAI-compatible endpoint, on loopback."""

import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

THOUGHT = "The request falls under this, so I go ahead."


def completion(text, finish_reason="stop"):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    return 200, {}, {"choices": [choice]}


def failure(status, message="no", headers=None):
    return status, headers or {}, {"error": {"message": message}}


def stand_in(request):
    """No teacher at all: it cites the rule that shares the most words with the step."""
    question = request.body["messages"][0]["content"]
    rules = re.findall(r"^\[(\S+)\] (.*)", question.partition("</rules>")[0], re.MULTILINE)
    step = set(re.findall("[a-z]{4,}", question.partition("<next_step>")[2].partition("</next_step>")[0].lower()))
    name, _ = max(rules, key=lambda rule: len(step & set(re.findall("[a-z]{4,}", rule[1].lower()))))
    return completion(f"Rules: {name}\nThought: {THOUGHT}")


def in_turn(*responses):
    """One response for each request. The last is repeated."""

    def respond(request):
        response = responses[min(request.number, len(responses) - 1)]
        return response(request) if callable(response) else response

    return respond


@contextmanager
def serving(respond=stand_in):
    """`respond` gives a status, headers and a body: JSON, bytes, or an iterator of bytes. None drops the connection."""
    state = SimpleNamespace(requests=[], respond=respond)
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            if body is None and int(self.headers.get("Content-Length", 0)):  # the client hung up before the body
                return
            request = SimpleNamespace(path=self.path, headers=self.headers, body=body, time=time.monotonic())
            with lock:
                request.number = len(state.requests)
                state.requests.append(request)
            if (response := state.respond(request)) is not None:
                with suppress(OSError):
                    self.send(*response)

        do_GET = do_POST

        def send(self, status, headers, body):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            body = json.dumps(body).encode() if isinstance(body, dict) else body
            for chunk in [body] if isinstance(body, bytes) else body:
                self.wfile.write(chunk)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        state.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield state
        finally:
            server.shutdown()
