"""Baselines without trained parameters."""

import torch
from torch import Tensor

from chronorec.embeddings.tables import Rows, Table, Vectors
from chronorec.events.batch import Histories
from chronorec.events.dataset.reader import Dataset
from chronorec.events.jagged import HOUR
from chronorec.models.base import Catalogue, ModelConfig, Retriever


class Popularity(Retriever[ModelConfig]):
    """Ranks items by their number of training events, for every user."""

    label = "popularity"
    counts: Tensor

    def __init__(self, config: ModelConfig, catalogue: Catalogue) -> None:
        super().__init__(config, catalogue)
        self.register_buffer("counts", torch.zeros(catalogue.items))

    def tables(self) -> dict[str, Table]:
        return {}

    def fit(self, dataset: Dataset) -> None:
        self.counts.copy_(torch.tensor(dataset.item_counts))

    def queries(self, histories: Histories, vectors: Vectors) -> Tensor:
        return self.counts.new_ones(len(histories.asked), 1, 1)

    def item_rows(self, items: Tensor) -> Rows:
        return []

    def item_vectors(self, items: Tensor, vectors: Vectors) -> Tensor:
        return self.counts[items, None]


class PopularityAndRecency(Popularity):
    """Scores log(1 + item's event count) - log(1 + hours since the user's last event), to model only burstiness."""

    label = "popularity+recency"
    uses_request_time = True

    def queries(self, histories: Histories, vectors: Vectors) -> Tensor:
        hours = (histories.request_times - histories.times[histories.asked]) / HOUR
        return torch.stack([torch.ones_like(hours), -hours.log1p()], 1)[:, None]

    def item_vectors(self, items: Tensor, vectors: Vectors) -> Tensor:
        counts = self.counts[items]
        return torch.stack([counts.log1p(), torch.ones_like(counts)], -1)
