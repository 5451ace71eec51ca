"""Capture functions as CUDA graphs, and replay them."""

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


class GraphCache:
    """One CUDA graph per key. All graphs share a memory pool, so a result is valid only until the next call."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Any]] = {}
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def run_function(self, key: Hashable, function: Callable[[], Result]) -> Result:
        """Execute `function` once. For one `key`, it must launch the same kernels on the same tensors."""
        if self.device.type != "cuda":
            return function()
        if key in self._graphs:
            graph, result = self._graphs[key]
            graph.replay()
            return result
        main_stream, stream = torch.cuda.current_stream(), _get_capture_stream(self.device)
        stream.wait_stream(main_stream)
        try:
            with torch.cuda.stream(stream):
                result = function()  # this also loads and compiles kernels, which a capture must not do
                self._graphs[key] = self._capture_graph(function)
        finally:
            main_stream.wait_stream(stream)
        return result

    def _capture_graph(self, function: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
        graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[torch.cuda.current_device()]
        generator_state = generator.clone_state()
        # Other threads pin memory and write checkpoints during the capture.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            with _forbid_synchronization():
                result = function()
            graph.capture_end()
        except BaseException:
            with suppress(RuntimeError):
                graph.capture_end()
            generator.graphsafe_set_state(generator_state)  # an aborted capture leaves the state marked as capturing
            raise
        return graph, result


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    """Raise on a device synchronization before it invalidates the capture, which would leak allocator state."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream per device and process, since the allocator and cuBLAS retain memory for each stream."""
    return torch.cuda.Stream(device)
