"""Imported by each Python client first. From then on, its process can reach only loopback."""

import sys

attempts = []


def _refuse_other_hosts(event, arguments):
    address = {"socket.connect": arguments[-1:], "socket.getaddrinfo": [arguments]}.get(event, [None])[0]
    if isinstance(address, tuple) and address[0] not in ("127.0.0.1", b"127.0.0.1"):
        attempts.append(address[0])
        raise PermissionError(f"{address[0]} is not loopback")


def graded(answer, length):
    """Return a reward that varies, unless something tried to reach another host."""
    assert not attempts, attempts
    return len(answer or "") + length


sys.addaudithook(_refuse_other_hosts)
