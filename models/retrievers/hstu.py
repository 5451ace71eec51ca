"""HSTU (Zhai et al., ICML 2024): gated, pointwise attention with biases for relative position and time.

The authors' code measures intervals up to the next event, which requires a request time. This implementation measures
them up to the current event, so it requires none.
"""

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from chronorec.embeddings.tables import Vectors, gather_rows
from chronorec.events.batch import Histories
from chronorec.models.attention import LengthGroups, build_causal_mask, split_heads
from chronorec.models.base import AttentionConfig, Catalogue, Proportion, Retriever
from chronorec.models.kernels.onednn_matmul import Linear
from chronorec.models.layers import Dropout, create_position_table
from chronorec.models.modules.interval_attention import compute_interval_bins


class HSTUConfig(AttentionConfig):
    max_interval: int = Field(63, ge=0, le=4096)  # the last logarithmic bin; 0 puts all intervals in one bin
    dropout: Proportion = 0.3
    temperature: PositiveFloat = 0.1


class HSTUBlock(nn.Module):
    def __init__(self, config: HSTUConfig) -> None:
        super().__init__()
        dim = config.dim
        self.heads, self.max_length = config.heads, config.max_length
        self.project = nn.Sequential(
            nn.LayerNorm(dim, elementwise_affine=False), Linear(dim, 4 * dim, bias=False), nn.SiLU()
        )
        self.distance_bias = nn.Parameter(0.02 * torch.randn(config.max_length))
        self.interval_bias = nn.Parameter(0.02 * torch.randn(config.max_interval + 1))
        self.norm = nn.LayerNorm(dim, eps=1e-6, elementwise_affine=False)
        self.mix = nn.Sequential(Dropout(config.dropout), Linear(dim, dim))

    def forward(self, x: Tensor, groups: LengthGroups, group_bins: list[Tensor]) -> Tensor:
        gate, qkv = self.project(x).tensor_split([x.shape[1]], 1)
        attended = []
        for group, bins in zip(groups.pad(qkv), group_bins, strict=True):
            query, key, value = (split_heads(part, self.heads) for part in group.chunk(3, 2))
            positions = torch.arange(group.shape[1], device=x.device)
            bias = gather_rows(self.distance_bias, (positions[:, None] - positions).clamp(min=0)) + gather_rows(
                self.interval_bias, bins
            )
            weights = F.silu(query @ key.mT + bias[:, None]).masked_fill(build_causal_mask(len(positions), x.device), 0)
            attended.append((weights @ value).transpose(1, 2))
        return x + self.mix(gate * self.norm(groups.unpad(attended).flatten(1) / self.max_length))


class HSTU(Retriever[HSTUConfig]):
    """Gated pointwise attention with relative time, and cosine scores."""

    config_class = HSTUConfig
    static_shapes = True
    causal = True

    def __init__(self, config: HSTUConfig, catalogue: Catalogue) -> None:
        super().__init__(config, catalogue)
        self.positions = create_position_table(config.max_length, config.dim)
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(HSTUBlock(config) for _ in range(config.layers))

    def queries(self, histories: Histories, vectors: Vectors) -> Tensor:
        config, groups = self.config, LengthGroups(histories)
        unit = self.catalogue.shortest_gap
        bins = [compute_interval_bins(times, "log", unit, config.max_interval) for times in groups.pad(histories.times)]
        x = self.dropout(
            config.dim**0.5 * vectors("item", histories.items) + gather_rows(self.positions, histories.positions)
        )
        for block in self.blocks:
            x = block(x, groups, bins)
        return F.normalize(gather_rows(x, histories.asked), dim=1)[:, None] / config.temperature

    def item_vectors(self, items: Tensor, vectors: Vectors) -> Tensor:
        return F.normalize(vectors("item", items), dim=-1)
