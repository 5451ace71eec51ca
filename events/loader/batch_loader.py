"""Load training batches.

An epoch concatenates the windows of its shuffled row groups and splits that sequence into equal contiguous stripes.
Each batch takes the next few windows of every stripe, and ranks take equal slices of the batch, in stripe order.
So batch s depends only on the dataset, the seed and s, and a rank reads only the stripes in its slice.
Steps are loaded in chunks, which keeps the host's work per step small.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import count, dropwhile
from typing import NamedTuple

import numpy as np
import torch

from chronorec.events.batch import Batch, Histories
from chronorec.events.dataset.reader import Dataset
from chronorec.events.jagged import Events, Ints, Mask, Requests, compute_offsets, concatenate_ranges, mark_run_starts
from chronorec.events.loader.chunks import Chunk, ChunkWindows
from chronorec.events.loader.time_negatives import sample_time_negatives
from chronorec.events.storage.thread_pool import map_concurrently

_WINDOWS_PER_STRIPE = 16
_MAX_STRIPES = 256
_MAX_CHUNK_STEPS, _MAX_CHUNK_TOKENS = 64, 2**20
_MAX_CACHED_EVENTS = 2**22  # a dataset up to this size is read once, and not in every epoch


@dataclass(frozen=True)
class WindowSpec:
    """How histories are split into windows. Every event but a user's first is a target once per epoch."""

    max_length: int
    causal: bool  # whether every token of a window predicts its successor, or only the last
    time_negatives: bool = False  # whether each window is paired with one that ends at a time without events
    since: int = 0  # windows whose last target is before this time are skipped, as in a warm start on new events

    def compute_bounds(self, events: Events) -> tuple[Ints, Ints]:
        """Return the start and end index of each window's inputs. The last target is the event at the end index."""
        first_indexes, last_indexes = events.offsets[:-1], events.offsets[1:] - 1
        stride = self.max_length if self.causal else 1
        window_counts = -((first_indexes - last_indexes) // stride)
        # Windows are aligned to the end of the history, so the short window has the oldest events.
        ends = np.repeat(last_indexes, window_counts) - stride * concatenate_ranges(
            np.zeros_like(window_counts), window_counts
        )
        starts, is_recent = (
            np.maximum(np.repeat(first_indexes, window_counts), ends - self.max_length),
            events.times[ends] >= self.since,
        )
        return starts[is_recent], ends[is_recent]


class _LoadedRowGroup(NamedTuple):
    """A row group's training events, and its windows in the epoch's shuffled order."""

    events: Events
    starts: Ints
    ends: Ints
    idle: Requests | None
    has_idle: Mask | None


def count_windows(dataset: Dataset, window_spec: WindowSpec, rank: int = 0, world_size: int = 1) -> Ints:
    """Return the window count of each of this rank's row groups, and 0 for the others. Sum the result over ranks."""
    counts = np.zeros(len(dataset.groups), dtype=np.int64)
    group_indexes = range(rank, len(counts), world_size)
    counts[group_indexes] = list(
        dataset.map_groups(
            lambda group_index: len(window_spec.compute_bounds(dataset.read_training_events(group_index))[0]),
            group_indexes,
        )
    )
    return counts


class BatchLoader:
    def __init__(
        self, dataset: Dataset, window_spec: WindowSpec, window_counts: Ints, batch_size: int, seed: int
    ) -> None:
        self.dataset = dataset
        self.window_spec = window_spec
        self.batch_size = batch_size
        self.seed = seed
        self.window_count = int(window_counts.sum())
        self.steps_per_epoch = -(-self.window_count // batch_size)
        # Row groups without windows are skipped, so that held-out users do not affect the shuffle.
        self._group_indexes = np.flatnonzero(window_counts)
        self._window_counts = window_counts[self._group_indexes]
        self._stripe_count = min(max(batch_size // _WINDOWS_PER_STRIPE, 1), _MAX_STRIPES)
        is_small = dataset.manifest.counts.events <= _MAX_CACHED_EVENTS
        self._read_events = cache(dataset.read_training_events) if is_small else dataset.read_training_events

    def get_rank_batch_size(self, world_size: int) -> int:
        """Return the maximum number of windows per rank in one step."""
        return -(-min(self.batch_size, self.window_count) // world_size)

    def get_chunk_steps(self, world_size: int) -> int:
        max_tokens = self.get_rank_batch_size(world_size) * self.window_spec.max_length
        return min(max(_MAX_CHUNK_TOKENS // max_tokens, 1), _MAX_CHUNK_STEPS)

    def load_chunks(
        self,
        first_step: int = 0,
        rank: int = 0,
        world_size: int = 1,
        transform: Callable[[Chunk], Chunk] = lambda chunk: chunk,
        thread_count: int = 1,
    ) -> Generator[Chunk, None, None]:
        """Yield this rank's slices of the global batches indefinitely, from the chunk that contains `first_step`.

        Background threads prefetch and `transform` the chunks. Chunk boundaries do not depend on `first_step`.
        """
        chunk_steps, epoch_steps = self.get_chunk_steps(world_size), self.steps_per_epoch
        step_ranges = (
            range(start, min(start + chunk_steps, (epoch + 1) * epoch_steps))
            for epoch in count(first_step // epoch_steps)
            for start in range(epoch * epoch_steps, (epoch + 1) * epoch_steps, chunk_steps)
        )
        # The cache holds one row group per stripe, and two for a few stripes.
        load_group = lru_cache(self._stripe_count * 5 // (4 * world_size) + 4 * thread_count)(self._load_group)
        return map_concurrently(
            lambda steps: transform(self._build_chunk(steps, rank, world_size, load_group)),
            dropwhile(lambda steps: steps.stop <= first_step, step_ranges),
            thread_count,
            max_pending=thread_count,
        )

    def _build_chunk(
        self, steps: range, rank: int, world_size: int, load_group: Callable[[int, int], _LoadedRowGroup]
    ) -> Chunk:
        epoch, causal = steps.start // self.steps_per_epoch, self.window_spec.causal
        stripe_starts = compute_offsets(
            (self.window_count - np.arange(self._stripe_count) + self._stripe_count - 1) // self._stripe_count
        )
        rank_slices = []
        for step in steps:
            start = step % self.steps_per_epoch * self.batch_size
            epoch_positions = np.arange(start, min(start + self.batch_size, self.window_count))
            batch_indexes = np.sort(
                stripe_starts[epoch_positions % self._stripe_count] + epoch_positions // self._stripe_count
            )
            rank_slices.append(
                batch_indexes[len(batch_indexes) * rank // world_size : len(batch_indexes) * (rank + 1) // world_size]
            )
        step_offsets = compute_offsets(np.array([len(indexes) for indexes in rank_slices]))
        # A chunk is never empty, since padding windows copy its first window. Window 0 then belongs to no step.
        indexes, order = np.unique(np.concatenate(rank_slices) if step_offsets[-1] else [0], return_inverse=True)

        group_order = np.random.default_rng([self.seed, epoch]).permutation(len(self._group_indexes))
        group_starts = compute_offsets(self._window_counts[group_order])
        group_positions = np.searchsorted(group_starts, indexes, side="right") - 1
        run_starts = np.flatnonzero(mark_run_starts(group_positions))
        group_columns = [
            self._gather_columns(load_group(group_order[position], epoch), window_indexes)
            for position, window_indexes in zip(
                group_positions[run_starts],
                np.split(indexes - group_starts[group_positions], run_starts[1:]),
                strict=True,
            )
        ]
        columns = [np.concatenate(column) for column in zip(*group_columns, strict=True)]
        return Chunk(steps.start, ChunkWindows(_assemble_batch(columns), torch.from_numpy(order), causal), step_offsets)

    def _load_group(self, group_index: int, epoch: int) -> _LoadedRowGroup:
        events = self._read_events(self._group_indexes[group_index])
        starts, ends = self.window_spec.compute_bounds(events)
        rng = np.random.default_rng([self.seed, epoch, group_index + 1])  # 0 would repeat the epoch's own seed
        permutation = rng.permutation(len(starts))
        starts, ends = starts[permutation], ends[permutation]
        if not self.window_spec.time_negatives:
            return _LoadedRowGroup(events, starts, ends, None, None)
        # Sample only times before the target: the history at a later time would contain the target.
        history_starts = events.broadcast_to_events(events.offsets[:-1])[ends]
        uniform_samples, is_daily = rng.random((len(ends), 1)), self.dataset.manifest.is_daily
        idle_times, idle_ends, has_idle = sample_time_negatives(
            events, ends, events.times[history_starts], events.times[ends], uniform_samples, is_daily
        )
        idle = Requests(
            events, events.users[ends], history_starts, np.where(has_idle, idle_ends[:, 0], ends), idle_times[:, 0]
        )
        return _LoadedRowGroup(events, starts, ends, idle, has_idle)

    def _gather_columns(self, group: _LoadedRowGroup, window_indexes: Ints) -> list[np.ndarray]:
        events, ends = group.events, group.ends[window_indexes]

        def gather_inputs(starts: Ints, ends: Ints) -> list[Ints]:
            token_indexes = concatenate_ranges(starts, ends)
            return [events.users[starts], ends - starts, events.items[token_indexes], events.times[token_indexes]]

        target_indexes = (
            concatenate_ranges(group.starts[window_indexes] + 1, ends + 1) if self.window_spec.causal else ends
        )
        columns = [
            events.items[target_indexes],
            *gather_inputs(group.starts[window_indexes], ends),
            events.times[target_indexes],
        ]
        if group.idle is None or group.has_idle is None:
            return columns
        idle = group.idle[window_indexes]
        idle_starts = np.maximum(idle.starts, idle.ends - self.window_spec.max_length)
        return [*columns, *gather_inputs(idle_starts, idle.ends), idle.times, group.has_idle[window_indexes]]


def _assemble_batch(columns: list[np.ndarray]) -> Batch:
    targets, histories, idle = torch.from_numpy(columns[0]), Histories.from_arrays(*columns[1:6]), columns[6:]
    if not idle:
        return Batch(histories, targets)
    return Batch(histories, targets, Histories.from_arrays(*idle[:-1]), torch.from_numpy(idle[-1]))
