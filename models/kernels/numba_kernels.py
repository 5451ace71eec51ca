"""Numba kernels for the CPU, where PyTorch's kernels spend most of their time on padding and random numbers.

Each is compiled at its first use on a machine, and cached.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic
from torch import Tensor

from chronorec.events.jagged import Floats, Ints

_ROW_STRIDE = 16_411  # of the dropout counters: a prime above the maximum model.max_length

# Allow reassociation and fused operations, but still propagate NaN and infinity.
_jit = numba.njit(cache=True, nogil=True, fastmath={"reassoc", "contract", "arcp", "nsz"}, error_model="numpy")


def _convert_to_array(values: Tensor) -> np.ndarray:
    return values.detach().contiguous().numpy()


def _flatten_to_array(values: Tensor) -> np.ndarray:
    return _convert_to_array(values).ravel()


@_jit
def _compute_dropout(x: Floats, row_ids: Ints, key: int, probability: float) -> Floats:
    out, threshold, scale = np.empty_like(x), np.uint32(probability * 2**32), np.float32(1 / (1 - probability))
    salt = np.uint32(key >> 32)
    for row in range(len(x)):
        offset = np.uint32(key + row_ids[row] * _ROW_STRIDE)
        for column in range(x.shape[1]):
            bits = np.uint32(np.uint32(np.uint32(column) + offset) * np.uint32(0x9E3779B1)) ^ salt
            bits = np.uint32(np.uint32(bits ^ np.uint32(bits >> 16)) * np.uint32(0x85EBCA6B))
            bits = np.uint32(np.uint32(bits ^ np.uint32(bits >> 13)) * np.uint32(0xC2B2AE35))
            out[row, column] = x[row, column] * (scale if bits >= threshold else np.float32(0))
    return out


def _apply_dropout(x: Tensor, key: Tensor, row_ids: Tensor | None, probability: float) -> Tensor:
    ids = np.zeros(1, dtype=np.int64) if row_ids is None else _flatten_to_array(row_ids)
    dropped = _compute_dropout(_convert_to_array(x.float()).reshape(len(ids), -1), ids, int(key), probability)
    return torch.from_numpy(dropped.reshape(x.shape)).to(x.dtype)


# Registered as an operator, so that it can be traced with `key` as an input.
torch.library.define("chronorec::apply_dropout", "(Tensor x, Tensor key, Tensor? row_ids, float probability) -> Tensor")
torch.library.impl("chronorec::apply_dropout", "cpu", _apply_dropout)
torch.library.register_fake("chronorec::apply_dropout", lambda x, *_: x.new_empty(x.shape))


class HashedDropout(torch.autograd.Function):
    """Dropout whose mask is a hash of `key` and the element index. The backward pass recomputes the mask."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, key: Tensor, row_ids: Tensor | None, probability: float) -> Tensor:
        ctx.mask = key, row_ids, probability
        return torch.ops.chronorec.apply_dropout(x, *ctx.mask)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return torch.ops.chronorec.apply_dropout(gradient, *ctx.mask), None, None, None


def _get_vector_pointer(context: Any, builder: Any, array_type: Any, array: Any, start: Any, width: int) -> Any:
    """Return a pointer to `array[start : start + width]` as one LLVM vector."""
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [start]), ir.VectorType(ir.FloatType(), width).as_pointer())


# Numba does not vectorise short loops, which makes them five times slower, so these intrinsics emit vector code.
@intrinsic(prefer_literal=True)
def _compute_dot(typing_context: Any, x: Any, i: Any, y: Any, j: Any, width: Any) -> Any:
    """Return x[i : i + width] @ y[j : j + width]."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left, right = (
            builder.load(_get_vector_pointer(context, builder, array_type, array, start, width.literal_value), align=4)
            for array_type, array, start in ((x, *arguments[:2]), (y, *arguments[2:4]))
        )
        function_type = ir.FunctionType(ir.FloatType(), [ir.FloatType(), left.type])
        reduce_add = get_or_insert_function(
            builder.module, function_type, f"llvm.vector.reduce.fadd.v{width.literal_value}f32"
        )
        return builder.call(reduce_add, [ir.FloatType()(-0.0), builder.fmul(left, right)], fastmath=("reassoc",))

    return numba.float32(x, numba.intp, y, numba.intp, width), generate_code


@intrinsic(prefer_literal=True)
def _add_scaled(typing_context: Any, x: Any, i: Any, factor: Any, y: Any, j: Any, width: Any) -> Any:
    """Compute x[i : i + width] += factor * y[j : j + width]."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        destination = _get_vector_pointer(context, builder, x, arguments[0], arguments[1], width.literal_value)
        addend = builder.load(
            _get_vector_pointer(context, builder, y, arguments[3], arguments[4], width.literal_value), align=4
        )
        factor_in_lane_zero = builder.insert_element(addend, arguments[2], ir.IntType(32)(0))
        factors = builder.shuffle_vector(
            factor_in_lane_zero, factor_in_lane_zero, ir.VectorType(ir.IntType(32), width.literal_value)(None)
        )
        builder.store(
            builder.fadd(builder.load(destination, align=4), builder.fmul(factors, addend)), destination, align=4
        )

    return numba.void(x, numba.intp, numba.float32, y, numba.intp, width), generate_code


@cache
def _build_attention_kernels(heads: int, width: int) -> tuple[Callable[..., Any], ...]:
    """Return the score, output and gradient kernels.

    All arrays are flat. A token's query, key and value are contiguous, as are each query's attention weights.
    """
    dim, scale = heads * width, np.float32(width**-0.5)

    @_jit
    def compute_scores(qkv: Floats, offsets: Ints, scores: Floats) -> None:
        row_start = 0
        for history in range(len(offsets) - 1):
            start = offsets[history]
            for head in range(0, dim, width):
                for i in range(start, offsets[history + 1]):
                    row, row_max = scores[row_start : row_start + i + 1 - start], np.float32(-3e38)
                    for j in range(len(row)):
                        row[j] = logit = _compute_dot(
                            qkv, 3 * i * dim + head, qkv, (3 * (start + j) + 1) * dim + head, width
                        )
                        row_max = max(row_max, logit)
                    for j in range(len(row)):
                        row[j] = max((row[j] - row_max) * scale, np.float32(-60))  # denormal weights are very slow
                    row_start += len(row)

    @_jit
    def compute_outputs(qkv: Floats, offsets: Ints, weights: Floats, out: Floats) -> None:
        """Normalise `weights` in place, and add the weighted values to `out`."""
        row_start = 0
        for history in range(len(offsets) - 1):
            start = offsets[history]
            for head in range(0, dim, width):
                for i in range(start, offsets[history + 1]):
                    row, total = weights[row_start : row_start + i + 1 - start], np.float32(0)
                    for j in range(len(row)):
                        total += row[j]
                    for j in range(len(row)):
                        row[j] = weight = row[j] * (np.float32(1) / total)
                        _add_scaled(out, i * dim + head, weight, qkv, (3 * (start + j) + 2) * dim + head, width)
                    row_start += len(row)

    @_jit
    def compute_gradients(
        qkv: Floats, offsets: Ints, weights: Floats, out: Floats, grad_out: Floats, grad_qkv: Floats
    ) -> None:
        row_start = 0
        for history in range(len(offsets) - 1):
            start = offsets[history]
            for head in range(0, dim, width):
                for i in range(start, offsets[history + 1]):
                    query_start, out_start, row = (
                        3 * i * dim + head,
                        i * dim + head,
                        weights[row_start : row_start + i + 1 - start],
                    )
                    mean = _compute_dot(grad_out, out_start, out, out_start, width)
                    for j in range(len(row)):
                        key_start, weight = (3 * (start + j) + 1) * dim + head, row[j]
                        grad_score = (
                            weight * (_compute_dot(grad_out, out_start, qkv, key_start + dim, width) - mean) * scale
                        )
                        _add_scaled(grad_qkv, key_start + dim, weight, grad_out, out_start, width)
                        _add_scaled(grad_qkv, key_start, grad_score, qkv, query_start, width)
                        _add_scaled(grad_qkv, query_start, grad_score, qkv, key_start, width)
                    row_start += len(row)

    return compute_scores, compute_outputs, compute_gradients


class JaggedAttention(torch.autograd.Function):
    """Causal attention without padding: [T, 3, heads, width] -> [T, heads, width]."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, offsets: Ints, pair_count: int) -> Tensor:
        compute_scores, compute_outputs, _ = _build_attention_kernels(*qkv.shape[2:])
        inputs, weights, out = (
            _flatten_to_array(qkv),
            qkv.new_empty(pair_count * qkv.shape[2]),
            qkv.new_zeros(qkv[:, 0].shape),
        )
        compute_scores(inputs, offsets, weights.numpy())
        # The exponential is taken between the two kernels, because PyTorch's is vectorised.
        compute_outputs(inputs, offsets, weights.exp_().numpy(), _flatten_to_array(out))
        ctx.offsets = offsets
        ctx.save_for_backward(qkv, weights, out)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        qkv, weights, out = ctx.saved_tensors
        grad_qkv, compute_gradients = qkv.new_zeros(qkv.shape), _build_attention_kernels(*qkv.shape[2:])[2]
        compute_gradients(
            _flatten_to_array(qkv), ctx.offsets, *map(_flatten_to_array, (weights, out, gradient, grad_qkv))
        )
        return grad_qkv, None, None


@_jit
def _compute_moving_averages(x: Floats, decay: Floats, offsets: Ints, means: Floats, totals: Floats) -> None:
    for history in range(len(offsets) - 1):
        for t in range(offsets[history], offsets[history + 1]):
            for k in range(decay.shape[1]):
                is_first = t == offsets[history]
                totals[t, k] = 1 if is_first else 1 + decay[t, k] * totals[t - 1, k]
                mean, previous_mean, weight = (
                    means[t, k],
                    x[t] if is_first else means[t - 1, k],
                    np.float32(1) / totals[t, k],
                )
                for i in range(len(mean)):
                    mean[i] = previous_mean[i] + weight * (x[t, i] - previous_mean[i])


@_jit
def _compute_moving_average_gradients(
    x: Floats, decay: Floats, offsets: Ints, means: Floats, totals: Floats, grad_means: Floats
) -> tuple[Floats, Floats]:
    grad_x, grad_decay, grad_mean = np.zeros_like(x), np.zeros_like(decay), np.empty_like(x[0])
    for history in range(len(offsets) - 1):
        for k in range(decay.shape[1]):
            grad_mean[:], grad_total = 0, np.float32(0)
            for t in range(offsets[history + 1] - 1, offsets[history] - 1, -1):
                is_first, weight, grad_weight = t == offsets[history], np.float32(1) / totals[t, k], np.float32(0)
                previous_mean, grad_output = x[t] if is_first else means[t - 1, k], grad_means[t, k]
                for i in range(len(grad_mean)):
                    grad_sum = grad_mean[i] + grad_output[i]
                    grad_weight += grad_sum * (x[t, i] - previous_mean[i])
                    grad_x[t, i] += weight * grad_sum
                    grad_mean[i] = grad_sum - weight * grad_sum
                if not is_first:
                    grad_total -= weight * weight * grad_weight
                    grad_decay[t, k] = grad_total * totals[t - 1, k]
                    grad_total *= decay[t, k]
    return grad_x, grad_decay


class MovingAverages(torch.autograd.Function):
    """[T, d], [T, K] -> [T, K, d] in one scan. A token has weight 1 and multiplies earlier weights by `decay`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, decay: Tensor, offsets: Ints) -> Tensor:
        means, totals = x.new_empty(*decay.shape, x.shape[1]), decay.new_empty(decay.shape)
        _compute_moving_averages(_convert_to_array(x), _convert_to_array(decay), offsets, means.numpy(), totals.numpy())
        ctx.offsets = offsets
        ctx.save_for_backward(x, decay, means, totals)
        return means

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, decay, means, totals = map(_convert_to_array, ctx.saved_tensors)
        grad_x, grad_decay = _compute_moving_average_gradients(
            x, decay, ctx.offsets, means, totals, _convert_to_array(gradient)
        )
        return torch.from_numpy(grad_x), torch.from_numpy(grad_decay), None
