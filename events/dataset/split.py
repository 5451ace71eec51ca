"""Assign events to the train, validation and test partitions. A split is a view: stored events never change."""

import re
from enum import IntEnum
from typing import Literal, get_args

import numpy as np
import numpy.typing as npt

from chronorec.events.errors import UserError, create_unknown_name_error
from chronorec.events.jagged import DAY, HOUR, SECOND, Events, Mask, hash_to_uniform
from chronorec.events.storage.records import Record

SplitKind = Literal["time", "leave-one-out", "users", "none"]
PartitionArray = npt.NDArray[np.int8]

_DURATION_UNITS = {"s": SECOND, "m": 60 * SECOND, "h": HOUR, "d": DAY, "w": 7 * DAY}
_NUMBER_PATTERN = r"(\d*\.?\d+(?:e-\d+)?)"
_USER_SEED = 0x5E11  # not the run's seed: every run on a dataset holds out the same users


class SplitPartition(IntEnum):
    COPY = -2
    FILTERED = -1
    TRAIN = 0
    VALIDATION = 1
    TEST = 2


def parse_duration(text: str) -> int | None:
    """Parse a duration such as 90s, 2h or 7d into nanoseconds. Return None if `text` is not a duration."""
    match = re.fullmatch(rf"{_NUMBER_PATTERN} *([smhdw])", text.strip().lower())
    return int(float(match[1]) * _DURATION_UNITS[match[2]]) if match else None


class HoldoutSize(Record):
    """The size of a held-out partition: a share, or a duration in nanoseconds."""

    share: float = 0.0
    duration: int | None = None

    @classmethod
    def parse(cls, size: float | str, option: str) -> "HoldoutSize":
        if (duration := parse_duration(str(size))) is not None:
            return cls(duration=duration)
        match = re.fullmatch(rf"{_NUMBER_PATTERN} *(%?)", str(size).strip().lower())
        if match and (share := float(match[1]) / (100 if match[2] else 1)) < 1:
            return cls(share=share)
        raise UserError(f"{option} ('{size}') must be a share below 1, such as 0.1, or a duration such as 7d.")


class Split(Record):
    kind: SplitKind
    min_events: int
    validation: HoldoutSize
    test: HoldoutSize
    # For the time split, the start time of each held-out partition.
    validation_from: int = 0
    test_from: int = 0
    # Leakage guards for splits that can separate simultaneous events. Both are false in the first release's datasets.
    hides_copies: bool = False  # excludes duplicates of an event with the same user, item and time
    shuffles_ties: bool = False  # the log had simultaneous events sorted by item id

    @property
    def can_split_ties(self) -> bool:
        return self.kind in ("leave-one-out", "users")

    def apply_options(
        self, kind: str | None, min_events: int | None, validation: float | str | None, test: float | str | None
    ) -> "Split":
        """Return a validated copy of this split, with each argument that is not None applied."""
        if kind and kind not in get_args(SplitKind):
            raise create_unknown_name_error("split", kind, get_args(SplitKind))
        if min_events is not None and min_events < 1:
            raise UserError(f"--min-events ({min_events}) must be at least 1.")
        size_options = {"validation": validation, "test": test}
        sizes = {name: HoldoutSize.parse(size, f"--{name}") for name, size in size_options.items() if size is not None}
        split = self.model_copy(
            update={"kind": kind or self.kind, "min_events": min_events or self.min_events, **sizes}
        )
        if split.validation.share + split.test.share >= 1:
            raise UserError(
                f"--validation ({split.validation.share}) and --test ({split.test.share}) leave no training events. "
                "Their sum must be below 1."
            )
        if split.kind != "time" and (split.validation.duration, split.test.duration) != (None, None):
            raise UserError(f"A duration for --validation or --test needs --split time, not --split {split.kind}.")
        return split

    def mark_filterable_events(self, events: Events) -> Mask:
        """Return the mask of events that `min_events` counts and may filter out.

        The papers' splits filter the entire log first. The time split must not depend on held-out events.
        """
        if self.kind == "time":
            return events.times < self.validation_from
        return np.ones(len(events), dtype=bool)

    def mark_retained_events(self, events: Events, common_items: Mask) -> Mask:
        """Return the mask of filterable events of `common_items` whose user has at least `min_events` such events."""
        is_counted = self.mark_filterable_events(events) & common_items[events.items]
        if self.hides_copies:
            is_counted &= ~events.mark_duplicates()
        return is_counted & (events.broadcast_to_events(events.count_by_user(is_counted)) >= self.min_events)

    def assign_partitions(self, events: Events, common_items: Mask) -> PartitionArray:
        """Return the `SplitPartition` of each event."""
        if self.hides_copies and (is_copy := events.mark_duplicates()).any():
            partitions = np.full(len(events), SplitPartition.COPY, dtype=np.int8)
            partitions[~is_copy] = self.assign_partitions(events[~is_copy], common_items)
            return partitions
        if self.min_events == 1:
            return self._split_events(events)
        is_retained = self.mark_retained_events(events, common_items) | ~self.mark_filterable_events(events)
        partitions = np.full(len(events), SplitPartition.FILTERED, dtype=np.int8)
        partitions[is_retained] = self._split_events(events[is_retained])
        return partitions

    def _split_events(self, events: Events) -> PartitionArray:
        if self.kind == "time":
            is_held_out, is_test = events.times >= self.validation_from, events.times >= self.test_from
        elif self.kind == "users":
            user_hashes = hash_to_uniform(events.users, _USER_SEED)
            is_held_out, is_test = user_hashes < self.test.share + self.validation.share, user_hashes < self.test.share
        elif self.kind == "leave-one-out":
            distance_from_end = events.broadcast_to_events(events.offsets[1:]) - np.arange(len(events))
            has_min_length = events.broadcast_to_events(events.lengths) >= 3
            is_held_out, is_test = has_min_length & (distance_from_end <= 2), has_min_length & (distance_from_end == 1)
        else:
            is_held_out = is_test = np.zeros(len(events), dtype=bool)
        return is_held_out.astype(np.int8) + is_test


DEFAULT_SPLIT = Split(kind="time", min_events=1, validation=HoldoutSize(share=0.1), test=HoldoutSize(share=0.1))
