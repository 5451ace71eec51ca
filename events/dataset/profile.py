"""Descriptive statistics of a dataset's histories, computed one row group at a time."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chronorec.events.dataset.reader import Dataset
from chronorec.events.dataset.split import SplitPartition
from chronorec.events.jagged import DAY, HOUR, SECOND, mark_run_starts
from chronorec.events.storage.records import Record

_GAP_BOUNDS = {
    "0": 0,
    "1 minute": 60 * SECOND,
    "1 hour": HOUR,
    "1 day": DAY,
    "1 week": 7 * DAY,
    "30 days": 30 * DAY,
    "1 year": 365 * DAY,
}
_QUANTILES = {"min": 0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}


class DatasetProfile(Record):
    history_lengths: dict[str, int]
    gap_shares: dict[str, float]  # of the gaps between a user's consecutive events, by upper bound
    tie_share: float
    hour_shares: list[float]
    weekday_shares: list[float]  # index 0 is Monday
    month_shares: list[float]
    # TiCoSeRec's statistics: the standard deviation of each user's gaps, with equal times counted once,
    # and the shares of users, and of their events, for which it is below the mean.
    gap_spread_days: dict[str, float]
    uniform_user_share: float
    uniform_event_share: float


def compute_profile(dataset: Dataset) -> DatasetProfile:
    gap_counts = np.zeros(len(_GAP_BOUNDS) + 1)
    calendar_counts = {pc.hour: np.zeros(24), pc.day_of_week: np.zeros(7), pc.month: np.zeros(13)}
    group_lengths, group_gap_stds = [], []
    for group_index in range(len(dataset.groups)):
        events, partitions = dataset.read_group(group_index)
        events = events[partitions != SplitPartition.FILTERED]
        gaps = np.diff(events.times)[~mark_run_starts(events.users)[1:]]
        gap_counts += np.bincount(np.searchsorted(list(_GAP_BOUNDS.values()), gaps), minlength=len(gap_counts))
        local_times = pc.local_timestamp(pa.array(events.times, pa.timestamp("ns", dataset.manifest.timezone)))
        for extract_field, counts in calendar_counts.items():
            counts += np.bincount(extract_field(local_times).to_numpy(), minlength=len(counts))
        group_lengths.append(events.lengths)
        group_gap_stds.append(events.compute_gap_stds() / DAY)
    lengths, gap_stds = np.concatenate(group_lengths), np.concatenate(group_gap_stds)
    gap_shares, is_uniform = gap_counts / max(gap_counts.sum(), 1), gap_stds < gap_stds.mean()
    hours, weekdays, months = ((counts / counts.sum()).tolist() for counts in calendar_counts.values())
    return DatasetProfile(
        history_lengths={name: int(np.quantile(lengths, share, method="lower")) for name, share in _QUANTILES.items()},
        gap_shares=dict(zip([*_GAP_BOUNDS, "longer"], gap_shares, strict=True)),
        tie_share=gap_shares[0],
        hour_shares=hours,
        weekday_shares=weekdays,
        month_shares=months[1:],
        gap_spread_days={name: float(np.quantile(gap_stds, share)) for name, share in _QUANTILES.items()},
        uniform_user_share=float(is_uniform.mean()),
        uniform_event_share=float(lengths[is_uniform].sum() / lengths.sum()),
    )
