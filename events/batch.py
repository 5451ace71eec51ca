"""Jagged batches: the tokens of all histories concatenated, without padding."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from chronorec.events.caching import CachedProperty, Value
from chronorec.events.jagged import Ints, Requests, compute_offsets, concatenate_ranges


class TraceableProperty(CachedProperty[Value]):
    """A cached property that `torch.compile` can trace. Compiled code skips the cache and relies on CSE."""

    def _should_store(self) -> bool:
        return not torch.compiler.is_compiling()


@dataclass(frozen=True)
class Histories:
    """Model inputs: B histories with T tokens in total, and Q prediction requests."""

    users: Tensor  # [B] -1 for a user that is not in the dataset
    offsets: Tensor  # [B + 1] index of each history's first token, followed by T
    items: Tensor  # [T]
    times: Tensor  # [T] nanoseconds since the Unix epoch
    asked: Tensor  # [Q] index of the last token visible to each request
    request_times: Tensor  # [Q] timestamp of each request
    # With static shapes, padding histories follow the real ones and do not contribute to the loss.
    is_real: Tensor | None = None  # [B]
    padded_length: int | None = None  # upper bound on `lengths`, constant across steps

    @classmethod
    def from_arrays(cls, users: Ints, lengths: Ints, items: Ints, times: Ints, request_times: Ints) -> Self:
        """Build histories from arrays. `request_times` has either one entry per token or one per history."""
        offsets = compute_offsets(lengths)
        request_token_indexes = np.arange(len(items)) if len(request_times) == len(items) else offsets[1:] - 1
        tensors: Any = map(torch.from_numpy, (users, offsets, items, times, request_token_indexes, request_times))
        return cls(*tensors)

    @classmethod
    def from_requests(cls, requests: Requests, max_length: int) -> Self:
        """Build histories from the last `max_length` events before each request."""
        events, ends = requests.events, requests.ends
        starts = np.maximum(requests.starts, ends - max_length)
        event_indexes = concatenate_ranges(starts, ends)
        return cls.from_arrays(
            requests.users, ends - starts, events.items[event_indexes], events.times[event_indexes], requests.times
        )

    @classmethod
    def create_placeholder(cls) -> Self:
        """Return a one-event history, so that a rank without data can still join collectives."""
        zero = np.zeros(1, dtype=np.int64)
        return cls.from_arrays(zero, zero + 1, zero, zero, zero)

    def __len__(self) -> int:
        return len(self.users)

    def hide_request_times(self) -> Self:
        """Return a copy in which each request time is the timestamp of the request's last event."""
        return replace(self, request_times=self.times[self.asked])

    def sum_real(self, values: Tensor) -> Tensor:
        """Sum `values` [B] over the non-padding histories."""
        return _sum_masked(values, self.is_real)

    @TraceableProperty
    def host_offsets(self) -> Ints:
        """`offsets` on the host. The first access synchronizes a GPU; training overlaps it with the previous step."""
        return self.offsets.cpu().numpy()

    @TraceableProperty
    def lengths(self) -> Tensor:
        return self.offsets.diff()

    @TraceableProperty
    def owners(self) -> Tensor:
        """[T] index of the history that contains each token."""
        if self.padded_length:  # one kernel, which `torch.compile` can also fuse
            return (
                torch.bucketize(torch.arange(len(self.items), device=self.items.device), self.offsets, right=True) - 1
            )
        return torch.repeat_interleave(self.lengths, output_size=len(self.items))

    @TraceableProperty
    def positions(self) -> Tensor:
        """[T] 0-based index of each token within its history."""
        return torch.arange(len(self.items), device=self.items.device) - self.offsets[self.owners]

    @TraceableProperty
    def ages(self) -> Tensor:
        """[T] 0-based index of each token, counted from the end of its history."""
        return (self.lengths - 1)[self.owners] - self.positions

    @TraceableProperty
    def is_real_request(self) -> Tensor | None:
        """[Q] `is_real` for each request."""
        return None if self.is_real is None else self.is_real[self.owners[self.asked]]


@dataclass(frozen=True)
class Batch:
    """Histories, and the target item of each request."""

    histories: Histories
    targets: Tensor  # [Q]
    # With time negatives: the same users at a sampled inactive time, and a [B] mask of the users that have one.
    idle: Histories | None = None
    has_idle: Tensor | None = None

    @classmethod
    def create_placeholder(cls) -> Self:
        return cls(Histories.create_placeholder(), torch.zeros(1, dtype=torch.int64))

    def sum_real(self, values: Tensor) -> Tensor:
        """Sum `values` [Q] over the non-padding targets."""
        return _sum_masked(values, self.histories.is_real_request)


def _sum_masked(values: Tensor, mask: Tensor | None) -> Tensor:
    return (values if mask is None else values.where(mask, 0)).sum()
