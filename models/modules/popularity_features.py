"""Item popularity and trend features. Time is measured as a quantile of the training events' timestamps."""

import numpy as np
import torch
from torch import Tensor, nn

from chronorec.events.dataset.reader import Dataset
from chronorec.events.jagged import Events, Floats, Ints

_QUANTILE_COUNT = 1024
_MAX_SAMPLED_GROUPS = 64
_PRIOR_EVENTS = 2  # a pseudo-count that shrinks the trend of rare items towards 0


class PopularityFeatures(nn.Module):
    ticks: Tensor  # quantiles of the training events' times
    counts: Tensor
    recent_counts: Tensor  # recency-weighted event counts, scaled to the same sum as `counts`
    scale: Tensor
    means: Tensor  # of the two features, over trained items

    def __init__(self, item_count: int, span: float) -> None:
        """Create empty buffers. Recency weights decay by a factor of e per `span` of time quantile."""
        super().__init__()
        self.span = span
        self.register_buffer("ticks", torch.zeros(_QUANTILE_COUNT, dtype=torch.int64))
        self.register_buffer("counts", torch.zeros(item_count))
        self.register_buffer("recent_counts", torch.zeros(item_count))
        self.register_buffer("scale", torch.ones(1))
        self.register_buffer("means", torch.zeros(2))

    def fit(self, dataset: Dataset) -> None:
        ticks = np.quantile(
            sample_training_events(dataset).times, np.arange(1, _QUANTILE_COUNT + 1) / _QUANTILE_COUNT, method="lower"
        )
        self.ticks.copy_(torch.from_numpy(ticks))

        def compute_event_weights(group: int) -> tuple[Ints, Floats]:
            events = dataset.read_training_events(group)
            return events.items, self.compute_recency_weights(
                torch.tensor(events.times, device=self.ticks.device)
            ).cpu().numpy()

        recent_counts = np.zeros(len(dataset.item_counts), dtype=np.float32)
        for items, weights in dataset.map_groups(compute_event_weights):
            np.add.at(recent_counts, items, weights)
        self.counts.copy_(torch.tensor(dataset.item_counts))
        self.scale.fill_(dataset.item_counts.sum() / recent_counts.sum(dtype=float))
        self.recent_counts.copy_(torch.from_numpy(recent_counts)).mul_(self.scale)
        self.means += self.compute_features(self.counts.nonzero()[:, 0]).mean(0)

    def compute_time_quantiles(self, times: Tensor) -> Tensor:
        """Return the quantile of each time in [0, 1]. Times after the end of training map to 1."""
        return torch.searchsorted(self.ticks, times.contiguous(), right=True) / _QUANTILE_COUNT

    def compute_recency_weights(self, times: Tensor) -> Tensor:
        return ((self.compute_time_quantiles(times) - 1) / self.span).exp()

    def compute_features(self, items: Tensor, excluded_times: Tensor | None = None) -> Tensor:
        """Return [..., 2] features: log(1 + event count), and the trend, log(recent count / total count).

        With `excluded_times`, each item's event at that time is excluded from its trend. Centring the features
        changes no ranking, and helps an approximate index to separate the items.
        """
        recent_counts, counts = self.recent_counts[items], self.counts[items]
        popularity = counts.log1p()
        if excluded_times is not None:
            recent_counts, counts = (
                (recent_counts - self.scale * self.compute_recency_weights(excluded_times)).clamp(min=0),
                (counts - 1).clamp(min=0),
            )
        return (
            torch.stack([popularity, ((recent_counts + _PRIOR_EVENTS) / (counts + _PRIOR_EVENTS)).log()], -1)
            - self.means
        )


def sample_training_events(dataset: Dataset) -> Events:
    """Return the training events of a random sample of row groups, large enough to estimate quantiles."""
    order, groups = np.random.default_rng(0).permutation(len(dataset.groups)), []
    for events in filter(len, map(dataset.read_training_events, order)):
        groups.append(events)
        if len(groups) == _MAX_SAMPLED_GROUPS:
            break
    return Events.concatenate(groups)
