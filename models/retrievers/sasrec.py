"""SASRec (Kang and McAuley, ICDM 2018): causal self-attention over the history."""

from typing import Literal

from pydantic import PositiveInt
from torch import Tensor, nn

from chronorec.embeddings.tables import Vectors, gather_rows
from chronorec.events.batch import Histories
from chronorec.models.attention import CausalAttention
from chronorec.models.base import AttentionConfig, Catalogue, Retriever
from chronorec.models.kernels.onednn_matmul import Linear
from chronorec.models.layers import Dropout, build_feedforward, create_position_table


class SASRecConfig(AttentionConfig):
    feedforward: PositiveInt = 64
    norm: Literal["pre", "post"] = "pre"  # "post", with GELU, is the encoder of CoSeRec's and TiCoSeRec's code


class SASRecBlock(nn.Module):
    def __init__(self, config: SASRecConfig) -> None:
        super().__init__()
        dim = config.dim
        self.heads, self.norms_first = config.heads, config.norm == "pre"
        self.attention_norm, self.feedforward_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.project = Linear(dim, 3 * dim)
        self.mix = nn.Sequential(Linear(dim, dim), Dropout(config.dropout))
        self.feedforward = build_feedforward(
            dim, config.feedforward, config.dropout, nn.ReLU if self.norms_first else nn.GELU
        )

    def forward(self, x: Tensor, attention: CausalAttention, output_indexes: Tensor | None = None) -> Tensor:
        """Return the states of all tokens, or only of those at `output_indexes`."""
        attended = attention(self.project(self.attention_norm(x) if self.norms_first else x))
        x = (
            x + self.mix(attended)
            if output_indexes is None
            else gather_rows(x, output_indexes) + self.mix(gather_rows(attended, output_indexes))
        )
        if self.norms_first:
            return x + self.feedforward(self.feedforward_norm(x))
        x = self.attention_norm(x)
        return self.feedforward_norm(x + self.feedforward(x))


class SASRec(Retriever[SASRecConfig]):
    """Causal self-attention over the event sequence."""

    config_class = SASRecConfig
    static_shapes = True
    causal = True

    def __init__(self, config: SASRecConfig, catalogue: Catalogue) -> None:
        super().__init__(config, catalogue)
        self.positions = create_position_table(config.max_length, config.dim)
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(SASRecBlock(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.dim)

    def compilable(self) -> list[nn.Module]:
        return list(self.blocks)

    def queries(self, histories: Histories, vectors: Vectors) -> Tensor:
        items, positions = vectors("item", histories.items), gather_rows(self.positions, histories.positions)
        norms_first = self.config.norm == "pre"
        x = self.dropout(
            positions.add(items, alpha=self.config.dim**0.5) if norms_first else self.norm(items + positions)
        )
        attention = CausalAttention(histories, self.config.heads, self.config.max_length)
        output_indexes = None if len(histories.asked) == len(x) else histories.asked
        for block in self.blocks:
            x = block(x, attention, output_indexes if block is self.blocks[-1] else None)
        return (self.norm(x) if norms_first else x)[:, None]
