"""The process group of one job, and its host-side collectives."""

import atexit
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar
from unittest.mock import patch

import numpy as np
import safetensors.numpy
import torch
import torch.distributed as dist

from chronorec.embeddings.distributed.devices import check_gpu_usable, get_local_device
from chronorec.embeddings.distributed.messages import decode_message, encode_message
from chronorec.embeddings.distributed.network import LOOPBACK, find_interface, select_gloo_interface
from chronorec.events.errors import OperationalError, UserError, translate_resource_errors
from chronorec.events.jagged import Array

T = TypeVar("T")

DEFAULT_TIMEOUT_SECONDS = 600  # of a collective
LONG_TIMEOUT_SECONDS = 7 * 86_400  # for unbounded work on one rank; a rank's exit still ends the wait immediately


def is_under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


class StopRequested(Exception):
    """The stop event is set on some rank. All ranks raise this in the same collective."""


@dataclass(frozen=True)
class DistributedContext:
    """The rank, world size and device of a process. The defaults describe a single CPU process.

    Every method is a collective: all ranks must call it, in the same order.
    """

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    group: dist.ProcessGroup | None = None
    stop_event: threading.Event | None = None  # once it is set on any rank, `reduce_any` raises `StopRequested`

    @classmethod
    def join_job(cls, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS) -> "DistributedContext":
        """Join the job that torchrun started, or return a single-process context. `timeout_seconds` limits waits."""
        check_gpu_usable()
        if (device := get_local_device()).type == "cuda":
            torch.cuda.set_device(device)
        if not is_under_torchrun():
            return cls(device=device)
        if not dist.is_initialized():
            threading.Thread(target=_watch_launcher, args=[os.getppid()], daemon=True).start()
            timeout = timedelta(seconds=timeout_seconds)
            store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
            store.set_timeout(timeout)
            prefix_store = dist.PrefixStore(_exchange_key_prefix(store, rank, world_size, timeout_seconds), store)
            select_gloo_interface(prefix_store, rank, world_size)
            dist.init_process_group(
                _select_backend(device), store=prefix_store, rank=rank, world_size=world_size, timeout=timeout
            )
            atexit.register(_destroy_process_group)
        return cls(dist.get_rank(), dist.get_world_size(), device)

    def ensure_process_group(self) -> None:
        """Initialize the default process group if there is none. TorchRec needs one even for a single process."""
        if not dist.is_initialized():
            # Set only for this call: a multi-node job that this process launches later must not inherit it.
            with patch.dict(os.environ, GLOO_SOCKET_IFNAME=find_interface(LOOPBACK)):
                dist.init_process_group(_select_backend(self.device), store=dist.HashStore(), rank=0, world_size=1)

    def create_process_group(self, timeout_seconds: float) -> "DistributedContext":
        """Return a context with a separate Gloo process group, for a background thread."""
        if self.size == 1:
            return self
        return replace(self, group=dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_seconds)))

    def sum_array(self, values: Array) -> Array:
        """Replace `values` with their sums over all ranks."""
        if self.size > 1:
            dist.all_reduce(torch.from_numpy(values), group=self.group)
        return values

    def sum_tensor(self, values: torch.Tensor) -> torch.Tensor:
        """Sum `values` over all ranks in place, on the device and without synchronizing with the host."""
        if self.size > 1:
            dist.all_reduce(values, group=self.group)
        return values

    def reduce_any(self, flag: bool) -> bool:
        flag_count, stop_count = self.sum_array(
            np.array([flag, bool(self.stop_event and self.stop_event.is_set())], dtype=np.int64)
        )
        if stop_count:
            raise StopRequested
        return bool(flag_count)

    def wait_for_all(self) -> None:
        self.sum_array(np.zeros(1))

    def gather_values(self, value: T, value_type: Any) -> list[T]:
        """Return every rank's `value`, serialized as JSON of `value_type`."""
        if self.size == 1:
            return [value]
        messages = enumerate(self._gather_bytes(encode_message(value, value_type)))
        return [value if rank == self.rank else decode_message(data, value_type) for rank, data in messages]

    def gather_arrays(self, **arrays: np.ndarray) -> list[dict[str, np.ndarray]]:
        """Return every rank's `arrays`, whose shapes may differ between ranks."""
        if self.size == 1:
            return [arrays]
        data = safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
        return list(map(safetensors.numpy.load, self._gather_bytes(data)))

    def concatenate_arrays(self, values: np.ndarray) -> np.ndarray:
        return np.concatenate([arrays["values"] for arrays in self.gather_arrays(values=values)])

    def _gather_bytes(self, data: bytes) -> list[bytes]:
        sizes = self.sum_array(len(data) * (np.arange(self.size) == self.rank))
        buffers = np.zeros((self.size + 1, sizes.max()), dtype=np.uint8)
        buffers[-1, : len(data)] = np.frombuffer(data, np.uint8)
        *incoming, outgoing = torch.from_numpy(buffers)
        dist.all_gather(incoming, outgoing, group=self.group)
        return [buffers[rank, :size].tobytes() for rank, size in enumerate(sizes)]

    def exchange_arrays(self, outgoing: list[Array]) -> list[Array]:
        """Send `outgoing[r]` to rank r. Each received array has the shape of `outgoing[self.rank]`."""
        if self.size == 1:
            return outgoing
        local_array = outgoing[self.rank]
        incoming = np.empty((self.size, *local_array.shape), dtype=local_array.dtype)
        dist.all_to_all_single(
            torch.from_numpy(incoming.reshape(-1)),
            torch.from_numpy(np.concatenate([array.reshape(-1) for array in outgoing])),
            [local_array.size] * self.size,
            [array.size for array in outgoing],
            group=self.group,
        )
        return list(incoming)

    def run_on_all_ranks(self, function: Callable[[], T], result_type: Any = None) -> list[T]:
        """Call `function` on every rank. On all ranks, return all results or raise the lowest rank's error."""
        result: Any
        try:
            with translate_resource_errors():
                result = function()
        except (UserError, OperationalError) as error:
            result = error
        results = self.gather_values(result, result_type)
        for result in results:
            if isinstance(result, UserError | OperationalError):
                raise result
        return results

    def run_on_rank_zero(self, function: Callable[[], T], result_type: Any = None) -> T:
        """Call `function` on rank 0. On all ranks, return its result or raise its error."""
        no_op: Callable[[], Any] = type(None)
        return self.run_on_all_ranks(no_op if self.rank else function, result_type and result_type | None)[0]

    def iterate_in_lockstep(self, elements: Iterable[T], placeholder: T) -> Iterator[T]:
        """Yield this rank's `elements`, then `placeholder` until every rank has exhausted its own."""
        for element in elements:
            self.reduce_any(True)
            yield element
        while self.reduce_any(False):
            yield placeholder


def _select_backend(device: torch.device) -> str:
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def _exchange_key_prefix(store: dist.Store, rank: int, world_size: int, timeout_seconds: float) -> str:
    """Return a unique key prefix shared by all ranks. The store outlives a restart, so it may hold stale keys."""
    local_token = uuid.uuid4().hex
    if rank == 0:
        store.set("start", local_token)
        for peer_token in [store.get(f"{local_token}/here/{peer_rank}").decode() for peer_rank in range(1, world_size)]:
            store.set(f"{peer_token}/go", local_token)
        return local_token
    deadline = time.monotonic() + timeout_seconds
    while not store.check([f"{local_token}/go"]):
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"The other ranks did not join within the timeout ({timeout_seconds:g} seconds).")
        store.set(f"{store.get('start').decode()}/here/{rank}", local_token)
        time.sleep(0.05)
    return store.get(f"{local_token}/go").decode()


def _destroy_process_group() -> None:
    """Destroy the process group. Gloo aborts a process that exits while its threads are running."""
    if dist.is_initialized():
        dist.destroy_process_group()


def _watch_launcher(launcher_pid: int) -> None:
    """Exit when the launcher exits. torchrun starts each worker in its own session, so workers outlive a killed job."""
    while os.getppid() == launcher_pid:
        time.sleep(0.2)
    os._exit(1)
