"""Aggregate a metric by slice of cases, to show where a model does and does not outperform popularity."""

import numpy as np

from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.embeddings.index import NO_ITEM
from chronorec.events.dataset.reader import Dataset
from chronorec.events.jagged import DAY, HOUR, Doubles, Ints, Requests, compute_run_stds
from chronorec.events.storage.records import Record

_RECENT_GAP_COUNT = 20
# The lower bound of each slice, for each feature.
_LOWER_BOUNDS: dict[str, dict[str, float]] = {
    "history length": {"1-2": 1, "3-5": 3, "6-20": 6, "21-100": 21, "over 100": 101},
    "training events of the target": {"0": 0, "1-9": 1, "10-99": 10, "100-999": 100, "1,000 or more": 1000},
    "time since the last event": {
        "under an hour": 0,
        "under a day": HOUR,
        "under a week": DAY,
        "under 30 days": 7 * DAY,
        "longer": 30 * DAY,
    },
    # Coefficient of variation (standard deviation / mean) of the latest gaps. It is 1 for a Poisson process.
    "interval uniformity": {"too few gaps": -1, "even": 0, "irregular": 0.75, "bursty": 1.5},
}


class Slice(Record):
    cases: int
    mean: float


Slices = dict[str, dict[str, Slice]]


class SliceAggregator:
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.totals = {
            feature_name: np.zeros((2, len(lower_bounds))) for feature_name, lower_bounds in _LOWER_BOUNDS.items()
        }

    def add_cases(self, requests: Requests, targets: Ints, values: Doubles) -> None:
        features = [
            requests.ends - requests.starts,
            self.dataset.item_counts[targets] * (targets != NO_ITEM),
            requests.times - requests.events.times[requests.ends - 1],
            _compute_gap_variation(requests),
        ]
        for (feature_name, lower_bounds), feature_values in zip(_LOWER_BOUNDS.items(), features, strict=True):
            slice_indices = np.searchsorted(list(lower_bounds.values()), feature_values, "right") - 1
            self.totals[feature_name] += [
                np.bincount(slice_indices, weights, len(lower_bounds)) for weights in (None, values)
            ]

    def compute_means(self, ranks: DistributedContext) -> Slices:
        """Return the case count and the mean of each non-empty slice. Collective: every rank must call it."""
        means = {
            feature_name: {
                label: Slice(cases=int(case_count), mean=total / case_count)
                for label, case_count, total in zip(_LOWER_BOUNDS[feature_name], *ranks.sum_array(totals), strict=True)
                if case_count
            }
            for feature_name, totals in self.totals.items()
        }
        return {feature_name: slices for feature_name, slices in means.items() if slices}


def _compute_gap_variation(requests: Requests) -> Doubles:
    """Return the coefficient of variation of each history's latest gaps, or -1 where it is undefined."""
    times = requests.events.times
    starts = np.maximum(requests.starts, requests.ends - 1 - _RECENT_GAP_COUNT)
    gap_counts, time_spans = requests.ends - 1 - starts, times[requests.ends - 1] - times[starts]
    gap_stds = compute_run_stds(np.diff(times).astype(float), starts, gap_counts)
    return np.where((gap_counts > 1) & (time_spans > 0), gap_stds * gap_counts / np.maximum(time_spans, 1), -1)
