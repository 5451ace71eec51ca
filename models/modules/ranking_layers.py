"""Layers shared by rankers. Tensors are [histories, length, candidates, d], with size 1 on broadcast axes."""

from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from chronorec.models.base import Dim, Length, ModelConfig
from chronorec.models.kernels.onednn_matmul import Linear


class RankerConfig(ModelConfig):
    dim: Dim = 32
    max_length: Length = 20


class PairScorer(nn.Module):
    """A two-layer MLP on [x ; q ; x * q]. The first layer projects x and q before they are broadcast.

    DIN's fourth input, x - q, is redundant for a linear layer, and an output bias would cancel in a softmax.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.own, self.query, self.product = (
            Linear(dim, dim),
            Linear(dim, dim, bias=False),
            Linear(dim, dim, bias=False),
        )
        self.score = nn.Sequential(nn.LeakyReLU(0.2), Linear(dim, 1, bias=False))

    def forward(self, x: Tensor, query: Tensor) -> Tensor:
        return self.score(self.product(x * query) + self.own(x) + self.query(query)).squeeze(-1)


def compute_masked_softmax(scores: Tensor, is_real: Tensor) -> Tensor:
    """Return the softmax of [histories, length, candidates] `scores` over the tokens where `is_real` is true.

    `is_real` is [histories, length, candidates or 1].
    """
    return scores.masked_fill(~is_real, -torch.inf).softmax(1)


def build_prediction_head(input_dim: int) -> nn.Sequential:
    """Build the output MLP. Layer norm replaces the papers' batch norm, so that scores are independent of the batch."""
    hidden = [
        (Linear(in_features, out_features), nn.LayerNorm(out_features), nn.ReLU())
        for in_features, out_features in pairwise((input_dim, 100, 64))
    ]
    return nn.Sequential(*(layer for layers in hidden for layer in layers), Linear(64, 1), nn.Flatten(-2))


class AUGRU(nn.Module):
    """A GRU whose update gate u is scaled by an attention score a.

    With `form="published"`, the proposed state has weight a u, so a = 0 leaves the state unchanged. With
    `form="code"`, as in SURGE's code, the previous state has weight (1 - a) u, so a = 0 is an ordinary GRU step.
    """

    def __init__(self, dim: int, form: Literal["published", "code"]) -> None:
        super().__init__()
        self.form = form
        self.input = Linear(dim, 3 * dim)
        self.gates, self.proposal = Linear(dim, 2 * dim, bias=False), Linear(dim, dim, bias=False)

    def forward(self, x: Tensor, attention: Tensor, is_real: Tensor | None = None) -> Tensor:
        """Return the final state: [B, n, C or 1, d], [B, n, C] -> [B, C, d].

        With `form="code"`, padded inputs require `is_real`.
        """
        batch_sizes = [len(x)] * x.shape[1]
        return self.run_packed(
            _flatten_time_major(x),
            _flatten_time_major(attention),
            batch_sizes,
            None if is_real is None else _flatten_time_major(is_real),
        )

    def run_packed(self, x: Tensor, attention: Tensor, batch_sizes: list[int], is_real: Tensor | None = None) -> Tensor:
        """Run `forward` on time-major packed tokens. Step t has the first (longest) `batch_sizes[t]` histories."""
        dim = x.shape[-1]
        gate_inputs, proposal_inputs = (part.split(batch_sizes) for part in self.input(x).split([2 * dim, dim], -1))
        bases, slope = None, attention[..., None]
        if self.form == "code":
            base = torch.ones_like(slope) if is_real is None else is_real[..., None].to(slope.dtype)
            bases, slope = base.split(batch_sizes), (slope - 1) * base
        state, final_states = proposal_inputs[0].new_zeros(batch_sizes[0], attention.shape[1], dim), []
        for step, scale in enumerate(slope.split(batch_sizes)):
            if len(scale) < len(state):
                state, final_state = state.split([len(scale), len(state) - len(scale)])
                final_states.append(final_state)
            reset, update = (gate_inputs[step] + self.gates(state)).sigmoid().chunk(2, -1)
            proposal = (proposal_inputs[step] + self.proposal(reset * state)).tanh()
            proposal_weight = scale * update if bases is None else bases[step] + scale * update
            state = state + proposal_weight * (proposal - state)
        return torch.cat([state, *reversed(final_states)])


def _flatten_time_major(values: Tensor) -> Tensor:
    return values.transpose(0, 1).flatten(0, 1)
