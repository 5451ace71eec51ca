"""TiSeqRec: TiSASRec with an additional global branch, mixed with the local branch by a consistency gate.

It is reconstructed from the paper's prose: no code was found, and most of the equations are unavailable.
"""

from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from chronorec.events.batch import Histories
from chronorec.models.kernels.onednn_matmul import Linear
from chronorec.models.layers import compute_running_means, compute_running_sums
from chronorec.models.modules.interval_attention import IntervalAttention, IntervalAttentionContext
from chronorec.models.retrievers.tisasrec import LocalPreference, TiSASRec, TiSASRecConfig


class TiSeqRecConfig(TiSASRecConfig):
    branches: Literal["both", "local", "global"] = "both"
    gate: bool = True  # if false, each branch has weight 0.5
    consistency: Literal["product", "absdiff"] = "product"  # "absdiff" is the form in CAR's code


class GlobalPreference(nn.Module):
    """Interval attention with one learnt vector as the query."""

    def __init__(self, config: TiSeqRecConfig) -> None:
        super().__init__()
        self.query = nn.Parameter(0.02 * torch.randn(config.dim))
        self.attention = IntervalAttention(config.dim, config.heads, config.dropout)

    def forward(self, x: Tensor, histories: Histories, context: IntervalAttentionContext) -> Tensor:
        return self.attention(self.query.expand_as(x), x, context)


class ConsistencyGate(nn.Module):
    """Computes [T, 2] branch weights from a summary of each prefix and the latest item's consistency with it."""

    def __init__(self, config: TiSeqRecConfig) -> None:
        super().__init__()
        self.consistency = config.consistency
        self.importance = Linear(config.dim, 1, bias=False)  # <h, x WK> is linear in x
        self.mix = Linear(config.dim, 2, bias=False)

    def forward(self, x: Tensor, histories: Histories, context: IntervalAttentionContext) -> Tensor:
        summary = compute_running_means(self.importance(x) * x.shape[1] ** -0.5, x, context.groups).squeeze(1)
        sums, earlier_counts = compute_running_sums(x, context.groups), histories.positions[:, None]
        if self.consistency == "product":
            consistency = x * (sums - x) / earlier_counts.clamp(min=1)
        else:
            consistency = (x - sums / (earlier_counts + 1)).abs()
        return self.mix(consistency + summary).softmax(1)


class GatedPreference(nn.Module):
    def __init__(self, config: TiSeqRecConfig) -> None:
        super().__init__()
        self.local, self.overall = LocalPreference(config), GlobalPreference(config)
        self.gate = ConsistencyGate(config) if config.gate else None

    def forward(self, x: Tensor, histories: Histories, context: IntervalAttentionContext) -> Tensor:
        local_output, global_output = self.local(x, histories, context), self.overall(x, histories, context)
        local_weight = self.gate(x, histories, context)[:, :1] if self.gate else 0.5
        return global_output + local_weight * (local_output - global_output)


class TiSeqRec(TiSASRec):
    """Global and local interval attention, mixed by a consistency gate."""

    config: TiSeqRecConfig
    config_class = TiSeqRecConfig
    static_shapes = True
    defaults: ClassVar = {"augment.swap": 0.01}

    def build_preference_layer(self) -> nn.Module:
        layer_classes = {"both": GatedPreference, "local": LocalPreference, "global": GlobalPreference}
        return layer_classes[self.config.branches](self.config)
