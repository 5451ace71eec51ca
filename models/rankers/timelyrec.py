"""TimelyRec (Cho et al., WWW 2021): scores (user, item, time) from periodic calendar patterns and recent events."""

from dataclasses import replace
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from chronorec.embeddings.slots import SLOT_COUNTS, calendar_slots
from chronorec.embeddings.tables import Rows, Table, Vectors, gather_rows
from chronorec.events.batch import Batch, Histories
from chronorec.events.dataset.reader import Dataset
from chronorec.events.jagged import HOUR, NO_USER
from chronorec.models.base import Catalogue, Proportion, Ranker
from chronorec.models.hashing import draw_uniform
from chronorec.models.kernels.onednn_matmul import Linear
from chronorec.models.layers import Dropout, history_sums
from chronorec.models.modules.ranking_layers import RankerConfig

_HIDDEN_DIM = 128


class TimelyRecConfig(RankerConfig):
    recent: PositiveInt = 5  # the paper's l: the number of latest events used, strictly before the request
    dropout: Proportion = 0.1
    unknown_users: Proportion = 0.1  # the fraction of training examples that use the unknown-user row
    calendar: list[Literal["month", "weekday", "day", "hour"]] = ["month", "weekday", "day", "hour"]  # noqa: RUF012
    personalise: bool = True
    gradual: bool = True  # attention over widening windows of slots
    time_attention: bool = True
    time_encoding: NonNegativeFloat = 0.1  # initial alpha; the authors' 1 dominates newly initialised item vectors


class CalendarSlotEncoder(nn.Module):
    """One aspect of the multi-aspect time encoder: a slot embedding smoothed over neighbouring slots."""

    windows: Tensor

    def __init__(self, config: TimelyRecConfig, slot_count: int) -> None:
        super().__init__()
        self.taste = Linear(config.dim, config.dim, bias=False) if config.personalise else None
        radii = torch.arange(max(round(0.2 * slot_count), 1) + 1 if config.gradual else 1)[:, None]
        distances = (torch.arange(slot_count)[:, None] - torch.arange(slot_count)).abs()
        in_window = torch.minimum(distances, slot_count - distances)[:, None] <= radii
        self.register_buffer("windows", in_window, persistent=False)  # [slots, radii, slots]

    def forward(self, users: Tensor, owners: Tensor, slots: Tensor, table: Tensor) -> Tensor:
        # Personalisation is an elementwise product, so the window means are computed once, on the table.
        means = gather_rows(self.windows.to(table.dtype) @ table / self.windows.sum(2, keepdim=True), slots)
        if self.taste:
            means = means * gather_rows(self.taste(users), owners)[:, None]
        weights = ((means[:, :1] * means).sum(2) * table.shape[1] ** -0.5).softmax(1)
        return (weights[..., None] * means).sum(1)


def encode_times(times: Tensor, dim: int) -> Tensor:
    """Return sinusoidal encodings of `times` in hours, in float64: float32 resolves Unix time only to minutes."""
    frequencies = 10_000 ** -(torch.arange(0, dim, 2, dtype=torch.float64, device=times.device) / dim)
    angles = times.double()[:, None] / HOUR * frequencies
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)


class TimelyRec(Ranker[TimelyRecConfig]):
    """Per-user calendar patterns, and recent events weighted by time similarity."""

    config_class = TimelyRecConfig
    static_shapes = True
    uses_request_time = True
    defaults: ClassVar = {**Ranker.defaults, "loss.time_negatives": True, "tables.learning_rate": 0.3}
    is_trained: Tensor

    def __init__(self, config: TimelyRecConfig, catalogue: Catalogue) -> None:
        super().__init__(config, catalogue)
        dim = config.dim
        aspects = [name for name in config.calendar if not (name == "hour" and catalogue.is_daily)]
        # Added to every user's row, so that patterns common to all users are learnt once.
        self.everyone = nn.Parameter(torch.ones(dim))
        self.aspects = nn.ModuleDict({name: CalendarSlotEncoder(config, SLOT_COUNTS[name]) for name in aspects})
        self.aspect_query = Linear(dim, dim, bias=False) if aspects else None
        self.alpha = nn.Parameter(torch.tensor([config.time_encoding]), requires_grad=config.time_encoding > 0)
        # The MLP's first layer is split in two, because only the item input differs between candidates.
        self.from_context, self.from_item = Linear(3 * dim, _HIDDEN_DIM), Linear(dim, _HIDDEN_DIM, bias=False)
        hidden = [
            (nn.ReLU(), Dropout(config.dropout), Linear(_HIDDEN_DIM, width)) for width in (_HIDDEN_DIM, _HIDDEN_DIM, 1)
        ]
        self.head = nn.Sequential(*(layer for layers in hidden for layer in layers))
        self.register_buffer("is_trained", torch.zeros(catalogue.users + 1, dtype=torch.bool))

    def tables(self) -> dict[str, Table]:
        slots = {name: Table(SLOT_COUNTS[name], whole=True) for name in self.aspects}
        return super().tables() | {"user": Table(self.catalogue.users + 1)} | slots

    def fit(self, dataset: Dataset) -> None:
        for events in dataset.all_training_events():
            self.is_trained[torch.from_numpy(events.users[events.offsets[:-1][events.lengths > 1]]) + 1] = True

    def augment(self, batch: Batch) -> Batch:
        users = batch.histories.users
        users = users.masked_fill(draw_uniform(users) < self.config.unknown_users, NO_USER)
        idle_histories = None if batch.idle is None else replace(batch.idle, users=users)
        return replace(batch, histories=replace(batch.histories, users=users), idle=idle_histories)

    def history_rows(self, histories: Histories) -> Rows:
        return [("item", histories.items[self._select_recent(histories)[0]]), ("user", self._get_user_rows(histories))]

    def scores(self, histories: Histories, candidates: Tensor, vectors: Vectors) -> Tensor:
        users = self.everyone + vectors("user", self._get_user_rows(histories))
        recent_tokens, is_recent = self._select_recent(histories)
        owners, split_sizes = histories.owners[recent_tokens], [len(histories), len(recent_tokens)]
        times = torch.cat([histories.request_times, histories.times[recent_tokens]])
        history_indexes = torch.arange(len(histories), device=users.device)
        request_patterns, event_patterns = self._encode_periodic_patterns(
            users, torch.cat([history_indexes, owners]), times, vectors
        ).split(split_sizes)
        request_encodings, event_encodings = (self.alpha * encode_times(times, self.config.dim).to(users.dtype)).split(
            split_sizes
        )
        events = vectors("item", histories.items[recent_tokens]) + event_encodings
        if self.config.time_attention:
            events = (
                events * (1 + F.cosine_similarity(gather_rows(request_patterns, owners), event_patterns))[:, None] / 2
            )
        history = torch.zeros_like(users).index_add(0, owners, events.to(users.dtype) * is_recent[:, None])
        context = self.from_context(torch.cat([users, request_patterns, history], 1)) + self.from_item(
            request_encodings
        )
        return self.head(context[:, None] + self.from_item(vectors("item", candidates))).squeeze(2)

    def _encode_periodic_patterns(self, users: Tensor, owners: Tensor, times: Tensor, vectors: Vectors) -> Tensor:
        """Return the [times, d] representation T(u, t): the sum of each time's aspects, gated per user."""
        encoded = users.new_zeros(len(times), users.shape[1])
        if self.aspect_query:
            slots, query = calendar_slots(times, self.catalogue.timezone), gather_rows(self.aspect_query(users), owners)
            for name, encoder in self.aspects.items():
                aspect = encoder(users, owners, getattr(slots, name), vectors.whole(name))
                encoded = encoded + (query * aspect).sum(1, keepdim=True).sigmoid() * aspect
        return encoded

    def _get_user_rows(self, histories: Histories) -> Tensor:
        """Return each history's row in the user table. Users without a training example share row 0."""
        rows = histories.users + 1
        return rows * self.is_trained[rows]

    def _select_recent(self, histories: Histories) -> tuple[Tensor, Tensor]:
        """Return the indexes of the latest tokens before each request, and their validity mask.

        The mask is all true unless shapes are static.
        """
        earlier_counts = history_sums((histories.times < histories.request_times[histories.owners]).long(), histories)
        positions = earlier_counts[:, None] + torch.arange(-self.config.recent, 0, device=earlier_counts.device)
        tokens, is_recent = (histories.offsets[:-1, None] + positions.clamp(min=0)).flatten(), positions.flatten() >= 0
        return (tokens, is_recent) if histories.padded_length else (tokens[is_recent], is_recent[is_recent])
