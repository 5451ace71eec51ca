"""Layers shared by several towers. They operate on the unpadded tokens of a jagged batch."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from chronorec.embeddings.tables import gather_rows
from chronorec.events.batch import Histories
from chronorec.models.attention import LengthGroups, build_causal_mask
from chronorec.models.hashing import draw_key
from chronorec.models.kernels.onednn_matmul import Linear

SCORE_BOUND = 30.0  # exp(score) neither overflows nor underflows for |score| <= SCORE_BOUND

GRUInput = TypeVar("GRUInput", Tensor, PackedSequence)


class Dropout(nn.Dropout):
    """Dropout that, on the CPU, derives its mask from a hashed key instead of per-element Bernoulli samples."""

    def forward(self, x: Tensor) -> Tensor:
        return self.drop_rows([x])[0]

    def drop_rows(self, groups: Sequence[Tensor], row_ids: Sequence[Tensor] = ()) -> list[Tensor]:
        """Apply dropout to each of `groups`. With `row_ids`, a row's mask depends on its id and not on padding."""
        if not (self.training and self.p and groups[0].is_cpu and groups[0].dtype != torch.float64):
            return [F.dropout(x, self.p, self.training) for x in groups]
        from chronorec.models.kernels.numba_kernels import HashedDropout  # lazy: serving must not import Numba

        key = draw_key(groups[0].device)
        return [HashedDropout.apply(x, key, ids, self.p) for x, ids in zip_longest(groups, row_ids)]


class GRU(nn.GRU):
    def __init__(self, dim: int) -> None:
        super().__init__(dim, dim, batch_first=True)

    def compute_states(self, inputs: GRUInput) -> GRUInput:
        """Return the hidden states, in fp32 on a GPU: autocast would run cuDNN in fp16, which needs loss scaling."""
        with torch.autocast("cuda", enabled=False):
            return self(inputs)[0]


def history_sums(values: Tensor, histories: Histories) -> Tensor:
    """Sum `values` over the tokens of each history: [T, ...] -> [B, ...]."""
    return values.new_zeros(len(histories), *values.shape[1:]).index_add(0, histories.owners, values)


def compute_history_means(values: Tensor, histories: Histories) -> Tensor:
    """Average `values` over the tokens of each history: [T, d] -> [B, d]."""
    return history_sums(values, histories) / histories.lengths[:, None]


def compute_history_maxima(scores: Tensor, histories: Histories) -> Tensor:
    """Return each history's maximum score, [T, K] -> [B, K], detached: it only stabilises a softmax."""
    return torch.segment_reduce(scores.detach(), "max", offsets=histories.offsets, unsafe=True)


def history_softmax(scores: Tensor, histories: Histories) -> Tensor:
    """Return the softmax of [T, K] `scores` over the tokens of each history."""
    weights = (scores - gather_rows(compute_history_maxima(scores, histories), histories.owners)).exp()
    return weights / gather_rows(history_sums(weights, histories), histories.owners)


def compute_running_means(scores: Tensor, values: Tensor, groups: LengthGroups) -> Tensor:
    """Return the softmax(scores)-weighted mean of `values` over each history prefix: [T, K], [T, d] -> [T, K, d]."""
    # Clamping stabilises the softmax without subtracting a maximum, which would depend on later tokens.
    weights = scores.clamp(-SCORE_BOUND, SCORE_BOUND).exp()
    means = [
        (weight[..., None] * value[:, :, None]).cumsum(1) / weight.cumsum(1)[..., None]
        for weight, value in zip(groups.pad(weights), groups.pad(values), strict=True)
    ]
    return groups.unpad(means)


def compute_moving_averages(values: Tensor, decay_rates: Tensor, histories: Histories) -> Tensor:
    """Return the exponential moving averages of each history prefix: [T, d], [T, K] -> [T, K, d].

    Each token multiplies the weights of all earlier tokens by exp(-decay_rates).
    """
    is_cpu_training = decay_rates.requires_grad and values.is_cpu and values.dtype == decay_rates.dtype == torch.float32
    if is_cpu_training and not histories.padded_length:
        from chronorec.models.kernels.numba_kernels import MovingAverages

        return MovingAverages.apply(values, (-decay_rates).exp(), histories.host_offsets)
    groups, means = LengthGroups(histories), []
    for group_rates, group in zip(groups.pad(decay_rates), groups.pad(values), strict=True):
        length, log_weights = group.shape[1], group_rates.cumsum(1).mT[:, None]
        weights = log_weights.masked_fill(build_causal_mask(length, values.device)[:, None], -torch.inf).softmax(3)
        means.append((weights.flatten(1, 2) @ group).unflatten(1, (length, -1)))
    return groups.unpad(means)


def compute_running_sums(values: Tensor, groups: LengthGroups) -> Tensor:
    return groups.unpad([group.cumsum(1) for group in groups.pad(values)])


def create_position_table(length: int, dim: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(length, dim))


def build_feedforward(
    dim: int, hidden_dim: int, dropout: float, activation: type[nn.Module] = nn.ReLU
) -> nn.Sequential:
    return nn.Sequential(Linear(dim, hidden_dim), activation(), Linear(hidden_dim, dim), Dropout(dropout))


def build_interest_scorer(dim: int, interest_count: int) -> nn.Sequential:
    """Build an MLP, [T, d] -> [T, K], that scores tokens per interest. An output bias would cancel in the softmax."""
    return nn.Sequential(Linear(dim, 4 * dim), nn.Tanh(), Linear(4 * dim, interest_count, bias=False))
