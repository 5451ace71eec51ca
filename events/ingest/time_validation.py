"""Validate a log's timestamps against each other, the system clock and the stored dataset."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from chronorec.events.errors import UserError
from chronorec.events.jagged import DAY, SECOND

MAX_INVALID_FRACTION = 0.001  # of a file's rows; a higher fraction indicates wrong read options
MAX_FUTURE_FRACTION = 0.1  # of a log's events; up to this fraction is attributed to wrong client clocks
YEAR_1990 = 631_152_000 * SECOND
PERIOD = 30 * DAY  # the bucket width of the validation
# A Unix time that is read in too fine a unit, or a spreadsheet's day number read as seconds, falls before this.
EPOCH_END = 39 * PERIOD
_YEAR_1980 = 122 * PERIOD
_MIN_REJECTED_GAP = 13 * PERIOD
_MAX_TIME = 2**63 - 1


@dataclass(frozen=True)
class TimeContext:
    """Reference times from outside the log, in nanoseconds."""

    last_time: int = 0  # of the dataset being appended to, or of the model's training dataset
    span: int | None = None  # of the dataset being appended to
    request_time: int = 0

    def get_horizon(self) -> int:
        """Return the time after which events count as future. It is unbounded if `last_time` is itself future."""
        horizon = max(time.time_ns(), self.request_time) + 2 * DAY
        return _MAX_TIME if self.last_time > horizon else horizon


class TimeGroup(NamedTuple):
    """The events of one source in one period. Events at time 0 are in period -1."""

    source: int
    period: int
    is_future: bool
    event_count: int
    first_position: int


def find_valid_range(
    groups: Sequence[TimeGroup], context: TimeContext, horizon: int, describe_group: Callable[[TimeGroup], str]
) -> tuple[int, int]:
    """Return the minimum and maximum valid time. Raise `UserError` if too many events are outside that range."""
    min_time = EPOCH_END if _has_epoch_outliers(groups, context, describe_group) else 0
    future_groups, event_count = (
        [group for group in groups if group.is_future],
        sum(group.event_count for group in groups),
    )
    future_fraction = sum(group.event_count for group in future_groups) / max(event_count, 1)
    is_future_dated = future_fraction >= 1 - MAX_FUTURE_FRACTION and context.span is None
    if future_fraction > MAX_FUTURE_FRACTION and not is_future_dated:
        raise UserError(
            f"{future_fraction:.0%} of the events are in the future, first: {describe_group(future_groups[0])}. "
            "Correct their times or --time-format, or exclude them with --where."
        )
    if context.span is not None:
        _check_gaps([group for group in groups if not group.is_future], context.last_time, context.span, describe_group)
    return min_time, _MAX_TIME if is_future_dated else horizon


def _has_epoch_outliers(
    groups: Sequence[TimeGroup], context: TimeContext, describe_group: Callable[[TimeGroup], str]
) -> bool:
    """Return whether times near the Unix epoch are outliers among real dates. False for a counter from 0."""
    period_starts = [group.period * PERIOD for group in groups if not group.is_future]
    if max([context.last_time, *period_starts]) < YEAR_1990 or any(
        EPOCH_END <= start < _YEAR_1980 for start in period_starts
    ):
        return False
    for source in {group.source for group in groups}:
        source_groups = [group for group in groups if group.source == source]
        outlier_groups = [
            group for group in source_groups if 0 <= group.period * PERIOD < EPOCH_END
        ]  # 0 only means "unknown"
        if (outlier_count := sum(group.event_count for group in outlier_groups)) > MAX_INVALID_FRACTION * sum(
            group.event_count for group in source_groups
        ):
            raise UserError(
                f"{outlier_count:,} times fall in the early 1970s, decades before the other events, first: "
                f"{describe_group(outlier_groups[0])}. "
                "Write all times of a file in one unit, and specify it with --time-format."
            )
    return True


def _check_gaps(
    groups: Sequence[TimeGroup], last_time: int, span: int, describe_group: Callable[[TimeGroup], str]
) -> None:
    """Reject an append with a time gap above `max(span, _MIN_REJECTED_GAP)`: split boundaries never move back."""
    later_groups = {group.period: group for group in reversed(groups) if group.period > last_time // PERIOD}
    for previous_period, period in pairwise([last_time // PERIOD, *sorted(later_groups)]):
        if (gap := (period - previous_period) * PERIOD) > max(span, _MIN_REJECTED_GAP):
            raise UserError(
                f"Some events come about {gap // DAY:,} days after all earlier ones of the dataset, first: "
                f"{describe_group(later_groups[period])}. Correct their times or exclude them with --where. "
                "If they are correct, prepare all logs together into a new --out."
            )
