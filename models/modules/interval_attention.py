"""Attention conditioned on the time interval between each pair of events, as in TiSASRec and TiSeqRec."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from chronorec.events.jagged import SECOND
from chronorec.models.attention import LengthGroups, build_causal_mask, split_heads
from chronorec.models.kernels.onednn_matmul import Linear
from chronorec.models.layers import Dropout

IntervalScale = Literal["log", "personal"]


def compute_log_bins(intervals: Tensor, unit: int, last_bin: int) -> Tensor:
    """Bin `intervals` logarithmically, with two bins per doubling. `unit` is clamped to at least one second."""
    return (intervals.double() / max(unit, SECOND) + 1).square_().log2_().long().clamp_(max=last_bin)


def compute_interval_bins(times: Tensor, scale: IntervalScale, unit: int, last_bin: int) -> Tensor:
    """Bin the interval from each event to each earlier event: [histories, n] -> [histories, n, n].

    With `scale="personal"`, the unit is the shortest gap in the history prefix. The shortest gap in the entire window
    would leak information from later events.
    """
    intervals = (times[:, :, None] - times[:, None, :]).clamp_(min=0)
    if scale == "log":
        return compute_log_bins(intervals, unit, last_bin)
    gaps = times.diff(prepend=times[:, :1])
    units = gaps.where(gaps > 0, torch.iinfo(gaps.dtype).max).cummin(1).values
    return (intervals // units[:, :, None]).clamp_(max=last_bin)


class IntervalAttentionContext(NamedTuple):
    """Inputs shared by all interval attention layers in one forward pass."""

    groups: LengthGroups
    bins: list[Tensor]  # [histories, heads, n, n] for each group
    row_ids: list[Tensor]  # [histories, heads, n] the dropout id of each (token, head)
    position_keys: Tensor  # [T, d]
    position_values: Tensor
    interval_keys: Tensor  # [bins, d]
    interval_values: Tensor


class IntervalAttention(nn.Module):
    """softmax_j <q_i, k_j + RK[r_ij] + PK_j> of (v_j + RV[r_ij] + PV_j), over j <= i, with no n x n x d tensor."""

    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.key = Linear(dim, dim, bias=False)
        self.value = Linear(dim, dim, bias=False)
        self.dropout = Dropout(dropout)

    def forward(self, queries: Tensor, x: Tensor, context: IntervalAttentionContext) -> Tensor:
        groups, heads = context.groups, self.heads
        queries = queries * (x.shape[1] // heads) ** -0.5
        keys, values = self.key(x) + context.position_keys, self.value(x) + context.position_values
        interval_keys, interval_values = (
            table.unflatten(1, (heads, -1)).transpose(0, 1)
            for table in (context.interval_keys, context.interval_values)
        )
        probabilities = []
        for bins, *group in zip(context.bins, groups.pad(queries), groups.pad(keys), strict=True):
            query, key = (split_heads(part, heads) for part in group)
            # Compute one product per (query, bin). Below, weights are summed per bin before the value product.
            bin_scores = torch.einsum("bhic,hrc->bhir", query, interval_keys)
            scores = query @ key.mT + bin_scores.gather(3, bins)
            probabilities.append(scores.masked_fill(build_causal_mask(bins.shape[-1], x.device), -torch.inf).softmax(3))
        attended, dropped = [], self.dropout.drop_rows(probabilities, context.row_ids)
        for bins, weights, value in zip(context.bins, dropped, groups.pad(values), strict=True):
            bin_weights = weights.new_zeros(*bins.shape[:3], interval_values.shape[1]).scatter_add(3, bins, weights)
            outputs = weights @ split_heads(value, heads) + torch.einsum("bhir,hrc->bhic", bin_weights, interval_values)
            attended.append(outputs.transpose(1, 2))
        return groups.unpad(attended).flatten(1)
