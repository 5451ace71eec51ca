"""A small model that overrides the fit, lookup, tower and item representation hooks."""

from dataclasses import replace

import torch

from chronorec.embeddings.slots import SLOT_COUNTS, calendar_slots, compute_gaps
from chronorec.embeddings.tables import Table
from chronorec.events.jagged import HOUR
from chronorec.models.base import ModelConfig, Retriever


class HookedConfig(ModelConfig):
    penalty: float = 0.01
    blank_every: int = 3


class Hooked(Retriever[HookedConfig]):
    config_class = HookedConfig
    causal = True
    uses_request_time = True

    def __init__(self, config, catalogue):
        super().__init__(config, catalogue)
        self.mix = torch.nn.Linear(config.dim, config.dim)
        self.register_buffer("categories", torch.zeros(catalogue.items, dtype=torch.int64))

    def tables(self):
        return super().tables() | {
            "category": Table(self.catalogue.categories),
            "blank": Table(2),  # only `augment` produces ids that use row 1
            "pause": Table(2, whole=True),
            "hour": Table(SLOT_COUNTS["hour"], whole=True),
        }

    def fit(self, dataset):
        self.categories.copy_(torch.tensor(dataset.read_item_categories()))

    def augment(self, batch):
        histories = batch.histories
        blanked = histories.items.where(histories.positions % self.config.blank_every != 2, -1)
        return replace(batch, histories=replace(histories, items=blanked))

    def history_rows(self, histories):
        return [*self.item_rows(histories.items.clamp(min=0)), ("blank", (histories.items < 0).long())]

    def queries(self, histories, vectors):
        is_blank = histories.items < 0
        tokens = self.item_vectors(histories.items.clamp(min=0), vectors) * ~is_blank[:, None]
        tokens = tokens + vectors("blank", is_blank.long()) + vectors("pause", (compute_gaps(histories) > HOUR).long())
        hours = calendar_slots(histories.request_times, self.catalogue.timezone).hour
        return self.mix(tokens[histories.asked] + vectors("hour", hours))[:, None]

    def training_queries(self, batch, vectors):
        queries = self.queries(batch.histories, vectors)
        return queries, self.config.penalty * queries.square().sum()

    def item_rows(self, items):
        return [("item", items), ("category", self.categories[items])]

    def item_vectors(self, items, vectors):
        return vectors("item", items) + vectors("category", self.categories[items])
