"""Intervals and calendar slots, computed from a batch's raw times on the device that holds them."""

from bisect import bisect_left
from collections.abc import Callable
from datetime import datetime
from functools import cache
from typing import NamedTuple, TypeVar
from zoneinfo import ZoneInfo

import torch
from torch import Tensor

from chronorec.events.batch import Histories
from chronorec.events.jagged import DAY, HOUR, SECOND

_LAST_TRANSITION_YEAR = 2100

Constant = TypeVar("Constant")


class Slots(NamedTuple):
    """Zero-based calendar fields. Weeks begin on Monday."""

    month: Tensor
    weekday: Tensor
    day: Tensor
    hour: Tensor


SLOT_COUNTS = {"month": 12, "weekday": 7, "day": 31, "hour": 24}


def compute_gaps(histories: Histories) -> Tensor:
    """Return [T] the time since the previous token, and 0 for the first token of each history."""
    return histories.times.diff(prepend=histories.times[:1]) * (histories.positions > 0)


def compute_local_days(times: Tensor, timezone: str) -> Tensor:
    """Return the calendar day of each time in `timezone`, as days since 1970-01-01."""
    return _convert_to_local_times(times, timezone) // DAY


def calendar_slots(times: Tensor, timezone: str) -> Slots:
    local_times = _convert_to_local_times(times, timezone)
    days = local_times // DAY
    month_starts = _compute_month_starts(times.device)
    month_indexes = torch.searchsorted(month_starts, days, right=True) - 1
    return Slots(month_indexes % 12, (days + 3) % 7, days - month_starts[month_indexes], local_times % DAY // HOUR)


def _convert_to_local_times(times: Tensor, timezone: str) -> Tensor:
    if timezone == "UTC":
        return times
    transitions, offsets = _compute_offset_transitions(timezone, times.device)
    return times + offsets[torch.searchsorted(transitions, times.contiguous(), right=True)]


def _cache_constant(function: Callable[..., Constant]) -> Callable[..., Constant]:
    """Apply `functools.cache`, and make `torch.compile` call `function` instead of tracing it."""
    cached = cache(function)

    def get_constant(*arguments: object) -> Constant:
        return cached(*arguments)

    # `torch.compiler.assume_constant_result` sets this too, but imports Dynamo, which takes a second.
    get_constant._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return get_constant


@_cache_constant
def _compute_offset_transitions(timezone: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the times at which the zone's UTC offset changes, and the offsets before, between and after them."""
    zone = ZoneInfo(timezone)

    def get_offset(second: int) -> int:
        utc_offset = datetime.fromtimestamp(second, zone).utcoffset()
        return int(utc_offset.total_seconds()) if utc_offset else 0

    day_seconds = DAY // SECOND
    transitions, offsets = [], [get_offset(0)]
    for start in range(0, (_LAST_TRANSITION_YEAR - 1969) * 366 * day_seconds, day_seconds):
        if (next_offset := get_offset(start + day_seconds)) != offsets[-1]:
            transitions.append(
                start
                + bisect_left(
                    range(start, start + day_seconds), True, key=lambda second: get_offset(second) == next_offset
                )
            )
            offsets.append(next_offset)
    return (
        torch.tensor(transitions, dtype=torch.int64, device=device) * SECOND,
        torch.tensor(offsets, device=device) * SECOND,
    )


@_cache_constant
def _compute_month_starts(device: torch.device) -> Tensor:
    """Return the first day of every month from January 1969 to the end of the int64 nanosecond range."""
    epoch = datetime(1970, 1, 1)
    starts = [(datetime(year, month, 1) - epoch).days for year in range(1969, 2263) for month in range(1, 13)]
    return torch.tensor(starts, device=device)
