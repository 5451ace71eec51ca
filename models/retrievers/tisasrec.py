"""TiSASRec (Li et al., WSDM 2020): self-attention with learnt keys and values for positions and intervals."""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from chronorec.embeddings.tables import Table, Vectors, gather_rows
from chronorec.events.batch import Histories
from chronorec.models.attention import LengthGroups
from chronorec.models.base import AttentionConfig, Catalogue, Retriever
from chronorec.models.kernels.onednn_matmul import Linear
from chronorec.models.layers import Dropout, build_feedforward, create_position_table
from chronorec.models.modules.interval_attention import (
    IntervalAttention,
    IntervalAttentionContext,
    IntervalScale,
    compute_interval_bins,
)

_INTERVAL_TABLES = ("interval_key", "interval_value")


class TiSASRecConfig(AttentionConfig):
    heads: PositiveInt = 1
    feedforward: PositiveInt = 64
    intervals: IntervalScale = "log"
    max_interval: int = Field(63, ge=0, le=4096)  # the paper's k, the last bin; 0 puts all intervals in one bin


class LocalPreference(nn.Module):
    """Interval attention with the current item as the query."""

    def __init__(self, config: TiSASRecConfig) -> None:
        super().__init__()
        self.query = nn.Sequential(nn.LayerNorm(config.dim), Linear(config.dim, config.dim, bias=False))
        self.attention = IntervalAttention(config.dim, config.heads, config.dropout)

    def forward(self, x: Tensor, histories: Histories, context: IntervalAttentionContext) -> Tensor:
        return self.attention(self.query(x), x, context)


class TiSASRecBlock(nn.Module):
    def __init__(self, config: TiSASRecConfig, preference: nn.Module) -> None:
        super().__init__()
        self.preference = preference
        self.dropout = Dropout(config.dropout)
        self.norm = nn.LayerNorm(config.dim)
        self.feedforward = build_feedforward(config.dim, config.feedforward, config.dropout)

    def forward(self, x: Tensor, histories: Histories, context: IntervalAttentionContext) -> Tensor:
        x = x + self.dropout(self.preference(x, histories, context))
        return x + self.feedforward(self.norm(x))


class TiSASRec(Retriever[TiSASRecConfig]):
    """Causal self-attention with embeddings of pairwise time intervals."""

    config_class = TiSASRecConfig
    static_shapes = True
    causal = True

    def __init__(self, config: TiSASRecConfig, catalogue: Catalogue) -> None:
        super().__init__(config, catalogue)
        self.position_keys = create_position_table(config.max_length, config.dim)
        self.position_values = create_position_table(config.max_length, config.dim)
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(TiSASRecBlock(config, self.build_preference_layer()) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.dim)

    def build_preference_layer(self) -> nn.Module:
        """Build the attention sublayer of one block."""
        return LocalPreference(self.config)

    def tables(self) -> dict[str, Table]:
        return super().tables() | dict.fromkeys(_INTERVAL_TABLES, Table(self.config.max_interval + 1, whole=True))

    def queries(self, histories: Histories, vectors: Vectors) -> Tensor:
        config, groups = self.config, LengthGroups(histories)
        unit, heads = self.catalogue.shortest_gap, config.heads
        bins = [
            compute_interval_bins(times, config.intervals, unit, config.max_interval)
            for times in groups.pad(histories.times)
        ]
        row_ids = torch.arange(len(histories.items) * heads, device=histories.items.device).view(-1, heads)
        context = IntervalAttentionContext(
            groups,
            [group[:, None].expand(-1, heads, -1, -1) for group in bins],
            [group.mT for group in groups.pad(row_ids)],
            *(gather_rows(table, histories.positions) for table in (self.position_keys, self.position_values)),
            *map(vectors.whole, _INTERVAL_TABLES),
        )
        x = self.dropout(config.dim**0.5 * vectors("item", histories.items))
        for block in self.blocks:
            x = block(x, histories, context)
        return self.norm(gather_rows(x, histories.asked))[:, None]
