"""Sends full weights from memory to a vLLM server, over NCCL or CUDA IPC, and checks that they arrive.

The ranks gather each version into rank 0's host memory once. Sending it, retrying, and writing it to files for a server
that has restarted then need no other rank, so none of them can leave a rank waiting in a collective.
"""

import asyncio
import base64
import pickle
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from covey.engine.vllm import api
from covey.engine.vllm.connection import Connection, TransientServerError
from covey.engine.vllm.weights import NamedWeights

Value = TypeVar("Value")

BUCKET_BYTES = 2**29  # the most on the device at once, unless a single weight is larger


class HostWeights:
    """The newest full weights in host memory, by their names in the checkpoint."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        """The GPU through which they are sent."""
        self.tensors: dict[str, Tensor] = {}
        self.sending = asyncio.Lock()
        """Held during a transfer, because NCCL communicators that share a GPU must not run at the same time."""

    def take(self, weights: NamedWeights) -> None:
        """Copy a new version into the previous one's buffers."""
        for name, weight in weights:
            if name not in self.tensors:
                self.tensors[name] = torch.empty(weight.shape, dtype=weight.dtype)
            self.tensors[name].copy_(weight)

    def buckets(self) -> Iterator[dict[str, Tensor]]:
        bucket: dict[str, Tensor] = {}
        size = 0
        for name, weight in self.tensors.items():
            if bucket and size + weight.nbytes > BUCKET_BYTES:
                yield bucket
                bucket, size = {}, 0
            bucket[name] = weight
            size += weight.nbytes
        yield bucket


class Channel(Protocol):
    """Moves tensors to one server, by one of vLLM's weight transfer backends."""

    async def open(self) -> None: ...
    async def send(self, bucket: dict[str, Tensor]) -> None: ...
    def close(self) -> None: ...


class NcclChannel:
    """Broadcasts to all of a server's workers. It uses vLLM's NCCL bindings, so vLLM must be installed here too."""

    def __init__(self, connection: Connection, device: torch.device) -> None:
        self._connection, self._device = connection, device
        self._communicator: Any = None

    async def open(self) -> None:
        size = 1 + await self._connection.request(api.WORLD_SIZE, api.read_world_size)
        unique_id, join = await _in_thread(_nccl_rendezvous)  # first, since a server that was asked waits for ever

        def connect() -> None:
            self._communicator = join(unique_id, 0, size, self._device)

        await _both(self._connection.request(api.open_nccl(unique_id, size)), connect)

    async def send(self, bucket: dict[str, Tensor]) -> None:
        communicator = self._communicator

        def broadcast() -> None:
            # On a stream of its own, so that a broadcast that nobody receives does not block training.
            with torch.Stream(self._device) as stream:
                for weight in bucket.values():
                    communicator.broadcast(weight.to(self._device), src=0, stream=stream)
                stream.synchronize()

        await _both(self._connection.request(api.send_weights(bucket)), broadcast)

    def close(self) -> None:
        if self._communicator is not None:
            self._communicator.destroy()  # it aborts a broadcast in progress


class IpcChannel:
    """Lends device memory to a server on the same GPU, which copies from it."""

    def __init__(self, connection: Connection, device: torch.device) -> None:
        self._connection, self._device = connection, device

    async def open(self) -> None:
        await self._connection.request(api.OPEN_IPC)

    async def send(self, bucket: dict[str, Tensor]) -> None:
        lent = await _in_thread(lambda: [weight.to(self._device) for weight in bucket.values()])
        handles = base64.b64encode(pickle.dumps(list(map(_ipc_handle, lent)))).decode()
        await self._connection.request(api.send_weights(bucket, ipc_handles_pickled=handles))

    def close(self) -> None:
        """Do nothing: memory is lent only for the length of a request."""


CHANNELS: dict[str, Callable[[Connection, torch.device], Channel]] = {"nccl": NcclChannel, "ipc": IpcChannel}


def why_no_transfer(settings: api.ServerSettings, device: torch.device) -> str | None:
    """Return the reason that a server's weights have to go through files, or None."""
    if settings.version < api.CHECKED_TRANSFER:
        return "it is older than vLLM {}.{}".format(*api.CHECKED_TRANSFER)
    if settings.transfer not in CHANNELS:
        return f"it was not started with {api.NCCL_FLAG}"
    return None if _can_send_from(device) else "this process has no GPU to send from"


class Transfer:
    """The transfers to one server. `open` comes first, and `close` follows any error."""

    def __init__(self, connection: Connection, backend: str, weights: HostWeights) -> None:
        self._request, self._weights = connection.request, weights
        self._channel = CHANNELS[backend](connection, weights.device)

    async def open(self) -> None:
        async with self._weights.sending:
            await self._channel.open()

    async def send(self) -> None:
        async with self._weights.sending:
            await self._request(api.START_UPDATE)
            try:
                for bucket in self._weights.buckets():
                    await self._channel.send(bucket)
            except Exception:
                self.close()
                with suppress(TransientServerError):  # vLLM may have ended the update itself
                    await self._request(api.FINISH_UPDATE)
                raise
            await self._request(api.FINISH_UPDATE)

    def close(self) -> None:
        self._channel.close()


def _can_send_from(device: torch.device) -> bool:
    return device.type == "cuda"


def _nccl_rendezvous() -> tuple[bytes, Callable[[bytes, int, int, torch.device], Any]]:
    """Return a new NCCL group's id, and the function that joins it, given the id, rank, size and device."""
    from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary
    from vllm.distributed.weight_transfer.nccl_common import uid_init_process_group

    return bytes(NCCLLibrary().ncclGetUniqueId().internal), uid_init_process_group


def _ipc_handle(weight: Tensor) -> dict[str, Sequence[Any]]:
    """Return the arguments that rebuild a tensor in another process, under the UUID of its GPU."""
    from torch.multiprocessing.reductions import reduce_tensor

    return {str(torch.cuda.get_device_properties(weight.device).uuid): reduce_tensor(weight)[1]}


async def _both(request: Awaitable[Any], collective: Callable[[], None]) -> None:
    """Run our half of a collective while the server runs its half. If either fails, stop waiting for the other."""
    halves = [asyncio.ensure_future(request), asyncio.ensure_future(_in_thread(collective))]
    try:
        await asyncio.gather(*halves)
    finally:
        for half in halves:
            half.cancel()


async def _in_thread(work: Callable[[], Value]) -> Value:
    """Run `work` in a daemon thread. An executor's thread that is stuck in NCCL would keep the process from exiting."""
    future: Future[Value] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="covey-transfer", daemon=True).start()
    return await asyncio.wrap_future(future)
