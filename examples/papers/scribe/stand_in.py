"""A script that stands in for SCRIBE's judge, behind an OpenAI-compatible endpoint on loopback.

It is not a language model. It applies the two rubrics of skills.json to three-digit sums by fixed rules, and returns
the library unchanged when it is asked to rewrite it.
"""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def reply_to(question):
    if question.startswith("Split a response"):
        pieces = json.loads(re.search(r"^\[.*\]$", question, re.MULTILINE)[0])
        skills = ("add-columns" if piece.startswith("<think>") else "state-answer" for piece in pieces)
        return "\n".join(f"{number}-{number}: {skill}" for number, skill in enumerate(skills, 1))
    if question.startswith("This JSON object"):
        return question.splitlines()[1]
    if not (tag := re.search(r"Score-(\w+): N", question)):
        return "Ready."
    problem, *earlier, span = re.split(rf"^\[{tag[1]} .*\]$", question, flags=re.MULTILINE)[1:-1]
    grade = grade_working(problem, span) if "column by column" in question else grade_answer("".join(earlier), span)
    return f"Score-{tag[1]}: {grade}"


def column_sums(working):
    return list(map(int, re.findall(r"=(\d\d)", working) or re.findall(r"\d\d", working)))


def grade_working(problem, span):
    left, right = map(int, re.findall(r"\d+", problem)[:2])
    right_sums = [(left % (10 * unit) + right % (10 * unit)) // unit for unit in (1, 10, 100)]
    return sum(given == wanted for given, wanted in zip(column_sums(span), right_sums, strict=False))


def grade_answer(working, span):
    if not (sums := column_sums(working)):
        return int(any(map(str.isdigit, span)))
    follows = str(sums[-1]) + "".join(str(each % 10) for each in reversed(sums[:-1]))
    return 3 * (re.findall(r"\d+", span) == [follows])


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        message = {"role": "assistant", "content": reply_to(request["messages"][0]["content"])}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def serving():
    """Serve during a `with` block, which gets the URL."""
    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
