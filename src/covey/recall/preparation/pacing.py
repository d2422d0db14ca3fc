"""When the next request may go to an endpoint."""

import math
import random
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime

FIRST_BACK_OFF = 1.0
LONGEST_BACK_OFF = 60.0


class Pacer:
    """Shared by all the workers: when the server tells one of them to wait, they all do."""

    def __init__(self, requests_per_minute: float | None) -> None:
        self._interval = 60 / requests_per_minute if requests_per_minute else 0.0
        self._next = 0.0
        self._lock = threading.Lock()

    def take_turn(self, stop: threading.Event) -> bool:
        """Wait until a request may go. False if told to stop first."""
        while not stop.is_set():
            with self._lock:
                now = time.monotonic()
                if (wait := self._next - now) <= 0:
                    self._next = now + self._interval
                    return True
            stop.wait(wait)
        return False

    def hold(self, seconds: float) -> None:
        with self._lock:
            self._next = max(self._next, time.monotonic() + seconds)


def back_off(attempt: int) -> float:
    """Doubles with each attempt. The jitter keeps workers that failed together from coming back together."""
    return min(FIRST_BACK_OFF * 2**attempt, LONGEST_BACK_OFF) * random.SystemRandom().uniform(0.75, 1.25)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a server asks for, which it may give as a number or a date."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * unit):
                return max(seconds, 0.0)
    with suppress(KeyError, ValueError, OverflowError):
        date = parsedate_to_datetime(headers["retry-after"])
        return max(date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time(), 0.0)
    return None
