"""Telling a command's results from what users' code prints, so that only the results reach stdout.

`contextlib.redirect_stdout` cannot do this while several threads run, because it changes the whole process's stream.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_IN_USER_CODE = ContextVar("in_user_code", default=False)


@contextmanager
def user_code() -> Iterator[None]:
    """Mark a block in which this thread calls rewards or environments."""
    token = _IN_USER_CODE.set(True)
    try:
        yield
    finally:
        _IN_USER_CODE.reset(token)


def is_result() -> bool:
    """Return whether text printed now is a command's result: it comes from the main thread, outside `user_code`."""
    return threading.current_thread() is threading.main_thread() and not _IN_USER_CODE.get()
