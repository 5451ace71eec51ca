"""Events of many users, stored as flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from chronorec.events.caching import CachedProperty

if TYPE_CHECKING:
    from torch import Tensor

Ints = npt.NDArray[np.int64]
Mask = npt.NDArray[np.bool_]
Doubles = npt.NDArray[np.float64]
Floats = npt.NDArray[np.float32]
Ids = TypeVar("Ids", Ints, "Tensor")
Array = TypeVar("Array", bound=npt.NDArray[Any])

SECOND = 10**9  # timestamps are int64 nanoseconds since the Unix epoch
HOUR = 3600 * SECOND
DAY = 24 * HOUR

NO_USER = -1
EMPTY_INTS: Ints = np.empty(0, dtype=np.int64)


def compute_offsets(lengths: Ints) -> Ints:
    """Return the start offset of each concatenated segment, followed by the total length."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def concatenate_ranges(starts: Ints, ends: Ints) -> Ints:
    """Return the concatenated indexes of the ranges [starts[i], ends[i])."""
    lengths = ends - starts
    offsets = compute_offsets(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def mark_run_starts(values: npt.NDArray[np.generic]) -> Mask:
    """Return a mask that is true at index 0 and wherever a value differs from the previous one."""
    is_run_start = np.ones(len(values), dtype=bool)
    is_run_start[1:] = values[1:] != values[:-1]
    return is_run_start


def encode_pairs(first: Ids, second: Ids) -> Ids:
    """Pack each pair of dense 32-bit ids into one sortable int64."""
    return (first << 32) | second


def compute_run_stds(gaps: Doubles, starts: Ints, counts: Ints) -> Doubles:
    """Return the standard deviation of each `gaps[starts[i] : starts[i] + counts[i]]`, or 0 for an empty run."""
    run_indexes = np.repeat(np.arange(len(starts)), counts)
    values, sizes = gaps[concatenate_ranges(starts, starts + counts)], np.maximum(counts, 1)
    deviations = values - (np.bincount(run_indexes, values, len(starts)) / sizes)[run_indexes]
    # Rounding to float32 makes equal standard deviations compare equal, regardless of summation order.
    return np.sqrt(np.bincount(run_indexes, deviations**2, len(starts)) / sizes).astype(np.float32).astype(float)


def encode_descending(scores: Floats) -> Ints:
    """Map `scores` to integers in [0, 2^32) in reverse order, for use in a composite sort key."""
    bits = (scores + np.float32(0)).view(np.int32).astype(np.int64)  # adding zero turns -0 into 0
    return np.where(bits < 0, bits + 2**32, 2**31 - 1 - bits)


def hash_to_uniform(ids: Ints, seed: int) -> npt.NDArray[np.float64]:
    """Hash each id to a float in [0, 1) that depends only on the id and `seed`."""
    hashes = ids.astype(np.uint64) + np.random.SeedSequence(seed).generate_state(1, np.uint64)
    for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        hashes *= np.uint64(multiplier)
        hashes ^= hashes >> np.uint64(31)
    return (hashes >> np.uint64(11)) / 2.0**53


@dataclass(frozen=True)
class Events:
    """Complete histories, concatenated. Each is sorted by time, then by source order."""

    users: Ints
    items: Ints
    times: Ints

    @classmethod
    def from_arrow(cls, table: pa.Table) -> Self:
        return cls(*(table[name].to_numpy().astype(np.int64) for name in ("user", "item", "time")))

    @classmethod
    def concatenate(cls, event_sets: Sequence["Events"]) -> Self:
        """Concatenate `event_sets`, whose users must be disjoint."""
        columns = zip(*((events.users, events.items, events.times) for events in event_sets), strict=True)
        return cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Mask | Ints | slice) -> Self:
        return type(self)(self.users[index], self.items[index], self.times[index])

    @CachedProperty
    def offsets(self) -> Ints:
        """The index of each user's first event, followed by the event count."""
        return np.append(np.flatnonzero(mark_run_starts(self.users)), len(self))

    @property
    def lengths(self) -> Ints:
        return np.diff(self.offsets)

    def broadcast_to_events(self, user_values: Array) -> Array:
        """Repeat each user's value once per event of that user."""
        return cast(Array, user_values.repeat(self.lengths))

    def count_by_user(self, mask: Mask) -> Ints:
        return np.diff(compute_offsets(mask.astype(np.int64))[self.offsets])

    def mark_duplicates(self) -> Mask:
        """Return a mask of the events that have the same user, time and item as an earlier event."""
        is_tied = ~(mark_run_starts(self.users) | mark_run_starts(self.times))
        tied_indexes = np.flatnonzero(is_tied | np.roll(is_tied, -1))
        keys = encode_pairs(np.cumsum(~is_tied[tied_indexes], dtype=np.int64), self.items[tied_indexes])
        order, is_duplicate = np.argsort(keys, kind="stable"), np.zeros(len(self), dtype=bool)
        is_duplicate[tied_indexes[order]] = ~mark_run_starts(keys[order])
        return is_duplicate

    def compute_gap_stds(self) -> Doubles:
        """Return the standard deviation of each user's inter-event gaps. Equal timestamps count once."""
        distinct_events = self[mark_run_starts(self.users) | mark_run_starts(self.times)]
        return compute_run_stds(
            np.diff(distinct_events.times).astype(float), distinct_events.offsets[:-1], distinct_events.lengths - 1
        )

    @CachedProperty
    def first_occurrences(self) -> tuple[Ints, Ints]:
        """The sorted (user, item) keys, and the index of each key's first event."""
        return np.unique(encode_pairs(self.users, self.items), return_index=True)


@dataclass(frozen=True)
class Requests:
    """Recommendation requests. Request i has the time `times[i]` and the history `events[starts[i]:ends[i]]`.

    Requests of one user share that user's events, so additional requests copy no events.
    """

    events: Events
    users: Ints  # user indexes in the dataset, or `NO_USER`
    starts: Ints
    ends: Ints
    times: Ints

    @classmethod
    def create_empty(cls) -> Self:
        return cls(Events(EMPTY_INTS, EMPTY_INTS, EMPTY_INTS), EMPTY_INTS, EMPTY_INTS, EMPTY_INTS, EMPTY_INTS)

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: Mask | Ints | slice) -> Self:
        return type(self)(self.events, self.users[index], self.starts[index], self.ends[index], self.times[index])

    @property
    def owners(self) -> Ints:
        """Each request's user index in `events`. In serving, it differs from the user's index in the dataset."""
        return self.events.users[self.starts]

    def mark_seen_items(self, items: Ints) -> Mask:
        """Return whether each of `items[i, :]` occurs in the history of request i."""
        keys, first_event_indexes = self.events.first_occurrences
        query_keys = encode_pairs(self.owners[:, None], items)
        key_indexes = np.searchsorted(keys, query_keys).clip(max=len(keys) - 1)
        return (keys[key_indexes] == query_keys) & (first_event_indexes[key_indexes] < self.ends[:, None])
