"""Loss functions: per target with per-target negatives, and summed over targets with a shared negative pool."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chronorec.models.kernels.onednn_matmul import multiply_matrices, pad_rows

MASKED_LOGIT = -1e30  # finite, so that a pool containing only the target gives a loss of 0 rather than NaN
_CPU_LOGITS_PER_CHUNK, _GPU_LOGITS_PER_CHUNK = 2**20, 2**27
_MAX_FUSED_DIM = 256  # the accumulators of a wider tile do not fit in registers
_LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class NegativeSamples:
    items: Tensor  # [N] a pool shared by the batch, or [Q, N] per-target negatives
    corrections: Tensor  # same shape as `items`: log(sampled count / expected count)
    target_corrections: Tensor  # [Q] -log(expected count)
    is_distinct: bool = True  # whether the pool is sorted and has no duplicates


def select_nearest_interest(queries: Tensor, target_vectors: Tensor) -> Tensor:
    """Select the nonzero query with the highest target score: [Q, K, d] -> [Q, d]. The argmax has no gradient."""
    if queries.shape[1] == 1:
        return queries.squeeze(1)
    with torch.no_grad():
        scores = (queries * target_vectors[:, None]).sum(2).masked_fill_(queries.abs().amax(2) == 0, -torch.inf)
        best_indexes = scores.argmax(1) + torch.arange(0, scores.numel(), scores.shape[1], device=scores.device)
    return queries.flatten(0, 1).index_select(0, best_indexes)


def compute_binary_loss(scores: Tensor, negative_mask: Tensor) -> Tensor:
    """Return the binary cross-entropy of [Q, 1 + N] `scores`, target first, where [Q, N] `negative_mask` is true."""
    return F.softplus(-scores[:, 0]) + (F.softplus(scores[:, 1:]) * negative_mask).sum(1)


def compute_listwise_softmax(scores: Tensor, negative_mask: Tensor) -> Tensor:
    """Return the softmax cross-entropy of [Q, 1 + N] `scores`, target first, where [Q, N] `negative_mask` is true."""
    return -scores.masked_fill(~F.pad(negative_mask, (1, 0), value=True), -torch.inf).log_softmax(1)[:, 0]


def compute_sampled_softmax(
    queries: Tensor,
    targets: Tensor,
    target_vectors: Tensor,
    negatives: NegativeSamples,
    negative_vectors: Tensor,
    is_real: Tensor | None = None,
    allow_fused: bool = False,
) -> Tensor:
    """Return the softmax cross-entropy against a shared pool, summed where `is_real`.

    Each query's target is masked out of the pool.
    """
    positives = (queries * target_vectors).sum(1) + negatives.target_corrections
    if is_real is not None:  # a target of probability 1 has no loss and no gradient
        positives = positives.where(is_real, -MASKED_LOGIT)
    is_fused = (
        allow_fused and queries.is_cuda and torch.is_autocast_enabled("cuda") and queries.shape[1] <= _MAX_FUSED_DIM
    )
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        pool = negatives.corrections.to(queries.dtype), targets, negatives.items, negatives.is_distinct
        return _SoftmaxLoss.apply(positives, queries, negative_vectors, *pool, is_fused)


class _SoftmaxLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass, so that the full logit matrix is never materialised."""

    @staticmethod
    def forward(
        ctx: Any,
        positives: Tensor,
        queries: Tensor,
        negatives: Tensor,
        bias: Tensor,
        targets: Tensor,
        pool: Tensor,
        is_distinct: bool,
        is_fused: bool,
    ) -> Tensor:
        if is_fused:
            queries, negatives = queries.bfloat16(), negatives.bfloat16()
        compute = _margins_operator if torch.compiler.is_compiling() else _compute_margins
        margins, *gradients = compute(positives, queries, negatives, bias, targets, pool, is_distinct)
        ctx.save_for_backward(-margins.sigmoid(), *gradients)
        return F.softplus(margins).sum()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * saved for saved in ctx.saved_tensors), None, None, None, None, None


def _compute_margins(
    positives: Tensor,
    queries: Tensor,
    negatives: Tensor,
    bias: Tensor,
    targets: Tensor,
    pool: Tensor,
    is_distinct: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    if queries.is_cuda and queries.dtype == torch.bfloat16:
        from chronorec.models.kernels.triton_softmax import compute_fused_margins

        return compute_fused_margins(positives, queries, negatives, bias, targets, pool)
    return compute_chunked_margins(positives, queries, negatives, bias, targets, pool, is_distinct)


# An opaque operator for `torch.compile`, because its chunks and launch grids depend on the input sizes.
_margins_operator = torch.library.custom_op("chronorec::compute_margins", _compute_margins, mutates_args=())


@_margins_operator.register_fake
def _allocate_margins(positives: Tensor, queries: Tensor, negatives: Tensor, *_: object) -> tuple[Tensor, ...]:
    return tuple(positives.new_empty(values.shape) for values in (positives, queries, negatives))


def compute_chunked_margins(
    positives: Tensor,
    queries: Tensor,
    negatives: Tensor,
    bias: Tensor,
    targets: Tensor,
    pool: Tensor,
    is_distinct: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each query's margin, and the gradients of the loss with respect to `queries` and `negatives`.

    A margin is log(sum of the negatives' weights / the positive's weight). `targets` and `pool` are the item ids of
    the positives and the negatives.
    """
    query_count, pool_size, targets = len(queries), len(negatives), pad_rows(targets, -1)
    # In a distinct pool, masking one column per row avoids a pass over the logits.
    columns = torch.searchsorted(pool, targets).clamp(max=pool_size - 1)[:, None]
    masks = (pool[columns] == targets[:, None]).to(queries.dtype) * MASKED_LOGIT
    # Logits are in base 2, because PyTorch's exp2 is four times as fast as its exp.
    negatives, bias = pad_rows(negatives), pad_rows(bias * _LOG2_E, MASKED_LOGIT)
    queries, positives = pad_rows(queries), pad_rows(positives, -MASKED_LOGIT)
    base2_negatives, transposed_negatives = negatives * _LOG2_E, negatives.T.contiguous()
    chunk_size = max((_CPU_LOGITS_PER_CHUNK if queries.is_cpu else _GPU_LOGITS_PER_CHUNK) // len(negatives), 256)
    margins = torch.empty_like(positives)
    grad_queries, grad_negatives = torch.empty_like(queries), torch.zeros_like(transposed_negatives)
    for start in range(0, len(queries), chunk_size):
        chunk = slice(start, start + chunk_size)
        logits = multiply_matrices(queries[chunk], base2_negatives, bias)
        if is_distinct:
            logits.scatter_add_(1, columns[chunk], masks[chunk])
        else:
            logits[:, :pool_size].masked_fill_(targets[chunk, None] == pool, MASKED_LOGIT)
        row_maxima = logits.amax(1)
        weights = logits.sub_(row_maxima[:, None]).exp2_()
        totals = weights.sum(1)
        margins[chunk] = totals.log() + row_maxima / _LOG2_E - positives[chunk]
        # Scaling the [chunk, d] factors instead of the weights avoids another pass over the logits.
        scales = (margins[chunk].sigmoid() / totals)[:, None]
        torch.mul(multiply_matrices(weights, transposed_negatives), scales, out=grad_queries[chunk])
        grad_negatives += multiply_matrices((queries[chunk] * scales).T, weights.T)
    return margins[:query_count], grad_queries[:query_count], grad_negatives.T[:pool_size].contiguous()
