"""Chrono, the default retriever: time-decayed moving averages of the history.

The query has learnt weights for repeats, popularity and trend. docs/results.md has the ablations.
"""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from chronorec.embeddings.slots import compute_gaps
from chronorec.embeddings.tables import Rows, Table, Vectors, gather_rows
from chronorec.events.batch import Batch, Histories
from chronorec.events.dataset.reader import Dataset
from chronorec.events.jagged import mark_run_starts
from chronorec.models.base import Catalogue, LogTraits, ModelConfig, Proportion, Retriever
from chronorec.models.hashing import draw_uniform
from chronorec.models.kernels.onednn_matmul import Linear
from chronorec.models.layers import Dropout, build_feedforward, compute_moving_averages, create_position_table
from chronorec.models.modules.interval_attention import compute_log_bins
from chronorec.models.modules.popularity_features import PopularityFeatures, sample_training_events

_BIN_COUNT = 64
_SMALL_CATALOGUE_SIZE, _LARGE_CATALOGUE_SIZE = 100_000, 1_000_000
_MIN_BASKET_SIZE = 3  # mean events per timestamp at which a log is treated as basket data
_INPUT_WEIGHT = 0.3  # of an item's input embedding, which is added to its normalised output embedding
_INITIAL_FEATURE_WEIGHTS = (0.5, 0.7, 0.2)  # popularity, trend, repeats
_REPEAT_SCALE = 10


class ChronoConfig(ModelConfig):
    dropout: Proportion = 0.4
    feedforward: PositiveInt = 64
    memories: NonNegativeInt = 2
    own_inputs: bool = True
    gaps: bool = True
    request_time: bool = True
    periods: int = Field(0, ge=0, le=1024, multiple_of=4)
    popularity: bool = True
    trend: bool = True
    trend_span: float = Field(0.03, gt=0, le=1)
    repeats: bool = False
    shuffle: bool = False


class GatedMovingAverages(nn.Module):
    """Moving averages of the history, with a learnt decay rate per time-gap bin."""

    def __init__(self, average_count: int, dim: int) -> None:
        super().__init__()
        self.forgetting = nn.Parameter(torch.linspace(0, -2.5, average_count).repeat(_BIN_COUNT, 1) / 4)
        self.weights = nn.Parameter(torch.ones(average_count, dim))

    def forward(self, x: Tensor, gap_bins: Tensor, histories: Histories) -> Tensor:
        decay_rates = gather_rows(F.softplus(4 * self.forgetting), gap_bins)
        return (compute_moving_averages(x, decay_rates, histories) * self.weights).sum(1)


class Chrono(Retriever[ChronoConfig]):
    """Time-decayed moving averages, with learnt weights for repeats and trends."""

    config_class = ChronoConfig
    static_shapes = True
    causal = True
    uses_request_time = True
    defaults: ClassVar = {
        "loss.negatives": 2048,
        "tables.learning_rate": 0.05,
        "tables.weight_decay": 0.4,
        "train.average": True,
    }
    longest_wait: Tensor

    @classmethod
    def suited_to(cls, log: LogTraits) -> dict[str, Any]:
        # Leave-one-out predicts one event of a basket, in source order.
        settings = {
            "model.dim": 128 if log.items <= _SMALL_CATALOGUE_SIZE else 64,
            "model.max_length": 200 if log.basket_size >= _MIN_BASKET_SIZE else 50,
            "model.repeats": log.has_repeats,
            "model.shuffle": log.looks_ahead,
            "model.periods": 0 if log.looks_ahead else 64,
        }
        # Each of these options requires a copy of the item table, or a pass over it.
        low_memory_settings = {"model.own_inputs": False, "train.average": False, "tables.weight_decay": 0}
        return settings | (low_memory_settings if log.items > _LARGE_CATALOGUE_SIZE else {})

    def __init__(self, config: ChronoConfig, catalogue: Catalogue) -> None:
        super().__init__(config, catalogue)
        dim, self.uses_request_time = config.dim, config.request_time
        self.trends = PopularityFeatures(catalogue.items, config.trend_span)
        self.register_buffer("longest_wait", torch.tensor([_BIN_COUNT - 1]))
        self.positions = create_position_table(config.max_length, dim)
        self.dropout = Dropout(config.dropout)
        self.memories = GatedMovingAverages(config.memories, dim) if config.memories else None
        self.habits = GatedMovingAverages(2, dim) if config.repeats else None
        self.head = nn.Sequential(nn.LayerNorm(dim), build_feedforward(dim, config.feedforward, config.dropout))
        self.norm = nn.LayerNorm(dim)
        self.pulls = Linear(dim, len(_INITIAL_FEATURE_WEIGHTS))
        nn.init.zeros_(self.pulls.weight)
        self.pulls.bias.data.copy_(5 * torch.tensor(_INITIAL_FEATURE_WEIGHTS))

    def tables(self) -> dict[str, Table]:
        config = self.config
        row_counts = {
            "gap": _BIN_COUNT * config.gaps,
            "wait": _BIN_COUNT * config.request_time,
            "period": config.periods * 5 // 4,
        }
        input_tables = {"input": Table(self.catalogue.items, std=0.002)} if config.own_inputs else {}
        return (
            super().tables()
            | input_tables
            | {name: Table(row_count, whole=True) for name, row_count in row_counts.items() if row_count}
        )

    def fit(self, dataset: Dataset) -> None:
        self.trends.fit(dataset)
        events = sample_training_events(dataset)
        gaps = np.diff(events.times)[~mark_run_starts(events.users)[1:]]
        # A request may be years after the log ends. Cap its delay, because rarely trained bins only add noise.
        self.longest_wait.copy_(self._compute_bins(torch.tensor([np.quantile(gaps, 0.99) if len(gaps) else 0])))

    def compilable(self) -> list[nn.Module]:
        return [self.head]

    def augment(self, batch: Batch) -> Batch:
        """Shuffle the items within each basket: events with equal timestamps are unordered."""
        if not self.config.shuffle:
            return batch
        histories = batch.histories
        basket_ids = ((compute_gaps(histories) > 0) | (histories.positions == 0)).cumsum(0)
        items = histories.items[(basket_ids + draw_uniform(basket_ids)).argsort()]
        return Batch(replace(histories, items=items), items.roll(-1).where(histories.ages > 0, batch.targets))

    def history_rows(self, histories: Histories) -> Rows:
        return [("item", histories.items), *[("input", histories.items)] * self.config.own_inputs]

    def item_vectors(self, items: Tensor, vectors: Vectors) -> Tensor:
        """Return item vectors whose last two columns are popularity and trend, so an index needs only `dim` columns."""
        return torch.cat([vectors("item", items)[..., :-2], self.trends.compute_features(items)], -1)

    def as_targets(self, item_vectors: Tensor, batch: Batch) -> Tensor:
        """Exclude each target's event from its item's trend, which contains no future event at inference."""
        return torch.cat(
            [item_vectors[:, :-2], self.trends.compute_features(batch.targets, batch.histories.request_times)], 1
        )

    def queries(self, histories: Histories, vectors: Vectors) -> Tensor:
        config = self.config
        items = F.normalize(vectors("item", histories.items), dim=1)
        gap_bins = self._compute_bins(compute_gaps(histories) * config.gaps)
        x = self._embed_inputs(items, gap_bins, histories, vectors)
        x = gather_rows(x + self.memories(x, gap_bins, histories) if self.memories else x, histories.asked)
        if config.request_time:
            x = x + self._embed_request_delays(histories, vectors)
        if config.periods:
            x = x + self._embed_periods(histories, vectors)
        x = self.norm(x + self.head(x))
        popularity_weight, trend_weight, repeat_weight = (self.pulls(x) / 5).split(1, 1)
        if self.habits:  # detached: this path bypasses dropout, so it would memorise item pairs
            repeat_averages = gather_rows(self.habits(items.detach(), gap_bins, histories), histories.asked)
            x = x + _REPEAT_SCALE * repeat_weight * F.normalize(repeat_averages, dim=1)
        # The trend is measured at the end of training, so it is down-weighted for earlier requests.
        trend_weight = trend_weight * self.trends.compute_recency_weights(histories.request_times)[:, None]
        return torch.cat([x[:, :-2], popularity_weight * config.popularity, trend_weight * config.trend], 1)[:, None]

    def _embed_inputs(self, items: Tensor, gap_bins: Tensor, histories: Histories, vectors: Vectors) -> Tensor:
        config = self.config
        x = items.add(vectors("input", histories.items), alpha=_INPUT_WEIGHT) if config.own_inputs else items
        x = gather_rows(self.positions, histories.positions).add(x, alpha=config.dim**0.5)
        return self.dropout(x.add(gather_rows(vectors.whole("gap"), gap_bins), alpha=0.5) if config.gaps else x)

    def _embed_request_delays(self, histories: Histories, vectors: Vectors) -> Tensor:
        """Return the [Q, d] embedding of the delay from the last event to each request."""
        delay_bins = self._compute_bins(histories.request_times - histories.times[histories.asked])
        return gather_rows(vectors.whole("wait"), delay_bins.minimum(self.longest_wait))

    def _embed_periods(self, histories: Histories, vectors: Vectors) -> Tensor:
        """Return the [Q, d] embedding of the log period of each request, or of its last event if its time is hidden."""
        period_count = self.config.periods
        period_indexes = (
            (self.trends.compute_time_quantiles(histories.request_times) * period_count)
            .long()
            .clamp(max=period_count - 1)
        )
        return 2 * gather_rows(
            vectors.whole("period"), torch.stack([period_indexes, period_count + period_indexes // 4])
        ).sum(0)

    def _compute_bins(self, intervals: Tensor) -> Tensor:
        return compute_log_bins(intervals.clamp(min=0), self.catalogue.shortest_gap, _BIN_COUNT - 1)
