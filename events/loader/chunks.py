"""A chunk holds the windows of several consecutive steps. Each step assembles its batch from it, on any device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from chronorec.events.batch import Batch, Histories
from chronorec.events.jagged import Ints, compute_offsets

_MIN_CAPACITY_STRIDE = 256
_CAPACITY_BITS = 4  # significant bits of a token capacity, which gives 8 capacities for each doubling


class StepShapes(NamedTuple):
    """The sizes of a step's tensors. Token counts are ignored for kinds of history that the step does not have."""

    window_count: int
    token_count: int
    idle_token_count: int
    view_token_count: int

    def pad_to_capacity(self, window_count: int, max_length: int) -> "StepShapes":
        """Return static shapes for at least `window_count` windows. A padding window has 1 to `max_length` tokens."""
        padding_count = window_count - self.window_count
        token_counts, copy_counts = self[1:], (1, 1, 2)
        strides = [
            max(1 << max(count.bit_length() - _CAPACITY_BITS, 0), _MIN_CAPACITY_STRIDE) if max_length > 1 else 1
            for count in token_counts
        ]
        # Enough extra padding windows to hold one full stride of tokens.
        extra_count = -(-(max(strides) - 1) // max(max_length - 1, 1))
        capacities = (
            -(-(count + copy_count * (padding_count + extra_count)) // stride) * stride
            for count, copy_count, stride in zip(token_counts, copy_counts, strides, strict=True)
        )
        return StepShapes(window_count + extra_count, *capacities)

    def create_indexes(self, device: torch.device) -> tuple[Tensor, ...]:
        """Return `arange` of each size. Compiled code reads its sizes from these tensors, so they stay symbolic."""
        return tuple(torch.arange(size, device=device) for size in self)


@dataclass(frozen=True)
class ChunkWindows:
    """The tensors of a chunk."""

    batch: Batch  # all windows, by row group
    order: Tensor  # the index in `batch` of each window, in training order
    causal: bool
    views: Histories | None = None  # the contrastive views of window i are histories 2i and 2i + 1

    def assemble_batch(
        self, start: Tensor | int, count: Tensor | int, indexes: Sequence[Tensor], padded_length: int | None = None
    ) -> tuple[Batch, Histories | None]:
        """Return the batch and the views of `order[start : start + count]`, in the shapes of `indexes`.

        If `padded_length` is set, padding windows fill the remaining capacity.
        """
        window_indexes, token_indexes, idle_indexes, view_indexes = indexes
        source, is_real = self.batch, window_indexes < count
        windows = self.order[(start + window_indexes) * is_real]
        histories, requests = _gather_histories(
            source.histories, windows, is_real, token_indexes, self.causal, padded_length
        )
        idle = has_idle = views = None
        if source.idle is not None and source.has_idle is not None:
            idle, _ = _gather_histories(source.idle, windows, is_real, idle_indexes, False, padded_length)
            has_idle = source.has_idle[windows]
        if self.views is not None:
            pairs, is_real = torch.stack([2 * windows, 2 * windows + 1], 1), torch.stack([is_real, is_real], 1)
            views, _ = _gather_histories(
                self.views, pairs.flatten(), is_real.flatten(), view_indexes, True, padded_length
            )
        return Batch(histories, source.targets[requests], idle, has_idle), views


def _gather_histories(
    source: Histories, windows: Tensor, is_real: Tensor, indexes: Tensor, causal: bool, padded_length: int | None
) -> tuple[Histories, Tensor]:
    """Return the histories `windows` of `source`, and the indexes of their requests in `source`.

    A padding window repeats one event.
    """
    starts = source.offsets[windows]
    ends = ((source.offsets[windows + 1] - starts) * is_real).cumsum(0)
    if padded_length:  # padding windows share the remaining tokens equally
        padding_counts = (~is_real).cumsum(0)
        ends = ends + (len(indexes) - ends[-1]) * padding_counts // padding_counts[-1].clamp(min=1)
    offsets = F.pad(ends, (1, 0))
    owners = torch.searchsorted(ends, indexes, right=True)
    tokens = starts[owners] + (indexes - offsets[owners]) * is_real[owners]
    requests = tokens if causal else windows
    histories = Histories(
        source.users[windows],
        offsets,
        source.items[tokens],
        source.times[tokens],
        indexes if causal else ends - 1,
        source.request_times[requests],
        is_real if padded_length else None,
        padded_length,
    )
    return histories, requests


@dataclass(frozen=True)
class Chunk:
    first_step: int
    windows: ChunkWindows
    step_offsets: Ints  # [steps + 1] into `windows.order`

    @property
    def steps(self) -> range:
        return range(self.first_step, self.first_step + len(self.step_offsets) - 1)

    def measure_shapes(self) -> list[StepShapes]:
        """Return the unpadded shapes of each step."""
        windows, order = self.windows, self.windows.order.numpy()

        def count_tokens(histories: Histories | None, copy_count: int = 1) -> Ints:
            if histories is None:
                return np.zeros(len(self.steps), dtype=np.int64)
            lengths = np.diff(histories.host_offsets[::copy_count])[order]
            return np.diff(compute_offsets(lengths)[self.step_offsets])

        token_counts = count_tokens(windows.batch.histories), count_tokens(windows.batch.idle)
        sizes = np.column_stack([np.diff(self.step_offsets), *token_counts, count_tokens(windows.views, 2)])
        return [StepShapes(*row) for row in sizes.tolist()]
