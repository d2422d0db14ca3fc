"""Downloads the images that rows give by URL, if `task.fetch_images` allows it."""

import functools
import hashlib
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import httpx

from covey.data.images import check_bytes
from covey.errors import InputError

SECONDS = 30.0
"""The time limit per image, from the first request to the last byte."""
_REDIRECTS = 5


def download_image(url: str) -> str:
    """Download an image once per process, and return the path of its temporary copy."""
    path = os.path.join(_folder().name, hashlib.sha256(ascii(url).encode()).hexdigest())
    if not os.path.exists(path):
        data = _in_time(url)
        with open(path, "wb") as file:
            file.write(data)
    return path


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="covey-images-")


def _in_time(url: str) -> bytes:
    """Download within `SECONDS` in total. httpx times only single reads, so a slow server would never time out."""
    pool = ThreadPoolExecutor(1)
    try:
        with httpx.Client(timeout=SECONDS, headers={"Accept-Encoding": "identity"}) as client:
            return pool.submit(_download, client, url).result(SECONDS)
    except (TimeoutError, httpx.TimeoutException):
        raise InputError(f"was not fetched within {SECONDS:g} seconds") from None
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise InputError(f"cannot be fetched: {error}") from None
    finally:
        pool.shutdown(wait=False)


def _download(client: httpx.Client, url: str) -> bytes:
    """Download within the size limit. Redirects are followed here, as httpx reads their bodies without a limit."""
    for _ in range(_REDIRECTS + 1):
        with client.stream("GET", url) as response:
            if response.next_request is not None:
                url = str(response.next_request.url)
                continue
            if not response.is_success:
                raise InputError(f"cannot be fetched: the server returned HTTP {response.status_code}")
            data = bytearray()
            for chunk in response.iter_raw():
                data += chunk
                check_bytes(len(data))
            return bytes(data)
    raise InputError(f"cannot be fetched: it redirects more than {_REDIRECTS} times")
