"""A reward worker's own side: read a chunk of calls, and send back each result as soon as it is known."""

import contextlib
import faulthandler
import os
import pickle
import socket
import sys
from typing import Any

from covey.rewards.results import Fault
from covey.rewards.scorers import LoadedRewards, RewardCall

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
