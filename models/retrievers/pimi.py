"""PIMI (Chen et al., IJCAI 2021): multiple interests from day intervals and a star graph over the history."""

from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from chronorec.embeddings.slots import compute_local_days
from chronorec.embeddings.tables import Table, Vectors, gather_rows
from chronorec.events.batch import Histories
from chronorec.models.base import AttentionConfig, Catalogue, Length, Proportion, Retriever
from chronorec.models.kernels.onednn_matmul import Linear
from chronorec.models.layers import (
    Dropout,
    build_interest_scorer,
    compute_history_maxima,
    compute_history_means,
    create_position_table,
    history_softmax,
    history_sums,
)


class PIMIConfig(AttentionConfig):
    max_length: Length = 20
    layers: NonNegativeInt = 1
    heads: PositiveInt = 4
    dropout: Proportion = 0.1
    interests: PositiveInt = 4
    max_days: int = Field(64, gt=0, le=4096)  # the paper's p: longer intervals are clamped to it
    # The paper pools the graph's outputs into interests; the authors' code pools the item embeddings.
    pooling: Literal["graph", "items"] = "items"
    positions: bool = True  # the authors' code adds them
    periodicity: bool = True
    centre: bool = True


def count_day_distances(days: Tensor, histories: Histories, max_days: int) -> Tensor:
    """Return [T, p + 1] counts of the events in each token's history that are 0, 1, ... p or more days from it."""
    # Concatenate all histories on one day axis, with gaps clamped to p days and p days between histories.
    day_gaps = days.diff(prepend=days[:1]).clamp(-max_days, max_days)
    day_indexes = day_gaps.where(histories.positions > 0, max_days).cumsum(0)
    day_indexes = day_indexes - day_indexes.min() + max_days - 1
    day_count = ((len(days) + 1) * max_days if histories.padded_length else int(day_indexes.max())) + max_days
    histogram = torch.zeros(day_count, device=days.device).index_add_(
        0, day_indexes, torch.ones_like(days, dtype=torch.float)
    )
    if histories.padded_length:  # gathering would copy the unfolded histogram, which is long with static shapes
        window_counts = histogram[day_indexes[:, None] + torch.arange(1 - max_days, max_days, device=days.device)]
    else:
        window_counts = gather_rows(histogram.unfold(0, 2 * max_days - 1, 1), day_indexes - (max_days - 1))
    near_counts = window_counts[:, max_days - 1 :] + F.pad(window_counts[:, : max_days - 1].flip(1), (1, 0))
    return torch.cat([near_counts, histories.lengths[histories.owners, None] - near_counts.sum(1, keepdim=True)], 1)


class Periodicity(nn.Module):
    """Attention over the intervals to all other events. Equal intervals have equal weights, so counts suffice."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.score = Linear(dim, 1, bias=False)

    def forward(self, counts: Tensor, intervals: Tensor) -> Tensor:
        scores = self.score(intervals)
        weights = (scores - scores.max().detach()).clamp(min=-40).exp()
        counts = counts.to(weights.dtype)
        return (counts @ (weights * intervals)) / (counts @ weights)


class StarLayer(nn.Module):
    """Each event attends to its predecessor, the centre, itself and its input. The centre attends to all nodes."""

    def __init__(self, config: PIMIConfig, is_last: bool) -> None:
        super().__init__()
        self.has_centre = config.centre
        self.moves_centre = config.centre and not is_last  # the last layer's centre is unused
        self.heads = config.heads
        self.scale = (config.dim // config.heads) ** -0.5
        self.query = Linear(config.dim, config.dim)
        # A bias on keys cancels in the softmax.
        self.key = Linear(config.dim, config.dim, bias=False)
        self.value = Linear(config.dim, config.dim)
        self.output = Linear(config.dim, config.dim)
        self.dropout = Dropout(config.dropout)

    def forward(self, states: Tensor, centre: Tensor, inputs: Tensor, histories: Histories) -> tuple[Tensor, Tensor]:
        states = self._update_events(states, centre, inputs, histories)
        return states, self._update_centre(states, centre, histories) if self.moves_centre else centre

    def _update_events(self, states: Tensor, centre: Tensor, inputs: Tensor, histories: Histories) -> Tensor:
        tokens = torch.arange(len(states), device=states.device)
        # Project each node once, then gather four per event. The last node is the zero predecessor of first events.
        nodes = torch.cat([states, inputs, centre, states.new_zeros(1, states.shape[1])])
        predecessors = (tokens - 1).where(histories.positions > 0, len(nodes) - 1)
        centre_indexes = [2 * len(states) + histories.owners] if self.has_centre else []
        neighbours = torch.stack([predecessors, *centre_indexes, tokens, len(states) + tokens])
        keys, values = (
            self._split_heads(gather_rows(project(nodes), neighbours)) for project in (self.key, self.value)
        )
        scores = (self._split_heads(self.query(states)) * keys).sum(-1) * self.scale
        weights = self.dropout(scores.softmax(0).transpose(0, 1)).transpose(0, 1)  # token-major, so fillers are last
        return self.output((weights[..., None] * values).sum(0).flatten(1)).relu()

    def _update_centre(self, states: Tensor, centre: Tensor, histories: Histories) -> Tensor:
        query = self._split_heads(self.query(centre)) * self.scale
        centre_scores = (query * self._split_heads(self.key(centre))).sum(-1)
        event_scores = (gather_rows(query, histories.owners) * self._split_heads(self.key(states))).sum(-1)
        max_scores = compute_history_maxima(event_scores, histories).maximum(centre_scores.detach())
        centre_weights, event_weights = (
            (centre_scores - max_scores).exp(),
            (event_scores - gather_rows(max_scores, histories.owners)).exp(),
        )
        total = centre_weights + history_sums(event_weights, histories)
        pooled = self.dropout(centre_weights)[..., None] * self._split_heads(self.value(centre)) + history_sums(
            self.dropout(event_weights)[..., None] * self._split_heads(self.value(states)), histories
        )
        return self.output((pooled / total[..., None]).flatten(1)).relu()

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1))


class PIMI(Retriever[PIMIConfig]):
    """Multiple interests from day intervals and a star graph."""

    config_class = PIMIConfig
    static_shapes = True
    defaults: ClassVar = {"train.patience": 2}

    def __init__(self, config: PIMIConfig, catalogue: Catalogue) -> None:
        super().__init__(config, catalogue)
        self.positions = create_position_table(config.max_length, config.dim) if config.positions else None
        self.periodicity = Periodicity(config.dim) if config.periodicity else None
        self.layers = nn.ModuleList(StarLayer(config, depth == config.layers - 1) for depth in range(config.layers))
        self.interests = build_interest_scorer(config.dim, config.interests)

    def tables(self) -> dict[str, Table]:
        intervals = {"interval": Table(self.config.max_days + 1, whole=True)} if self.periodicity else {}
        return super().tables() | intervals

    def queries(self, histories: Histories, vectors: Vectors) -> Tensor:
        items = vectors("item", histories.items)
        states = inputs = items if self.positions is None else items + gather_rows(self.positions, histories.ages)
        if self.periodicity:
            days = compute_local_days(histories.times, self.catalogue.timezone)
            counts = count_day_distances(days, histories, self.config.max_days)
            states = inputs + self.periodicity(counts, vectors.whole("interval"))
        centre = compute_history_means(states, histories)
        for layer in self.layers:
            states, centre = layer(states, centre, inputs, histories)
        weights = history_softmax(self.interests(states), histories)
        pooled = states if self.config.pooling == "graph" else items
        return history_sums(weights[:, :, None] * pooled[:, None], histories)
