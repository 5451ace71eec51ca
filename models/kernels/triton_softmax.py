"""Triton kernels for the sampled softmax on a GPU. Logits are held only in registers, one tile at a time.

Inside the kernels, logits are in base 2.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

_LOG2_E = tl.constexpr(math.log2(math.e))
_MIN_PROGRAMS = 512  # a pool has few tiles, so its gradient is also partitioned over the queries
_LARGE_SHARED_MEMORY = 160 * 1024


@triton.jit
def _locate_rows(matrix, rows, row_count, DIM: tl.constexpr, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return the addresses of `rows` in a [row_count, DIM] `matrix`, and the mask of those in bounds."""
    columns = tl.arange(0, WIDTH)[None, :]
    return matrix + rows[:, None].to(tl.int64) * DIM + columns, (rows[:, None] < row_count) & (columns < DIM)


@triton.jit(do_not_specialize=["query_count", "pool_size"])
def _reduce_over_negatives(  # type: ignore[no-untyped-def]
    queries, negatives, bias, targets, pool, positives, margins, log_norms, grad_queries, query_count, pool_size,
    DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK_OUTER: tl.constexpr, BLOCK_INNER: tl.constexpr,
):  # fmt: skip
    """Store each query's margin, log softmax denominator and gradient."""
    rows = tl.program_id(0) * BLOCK_OUTER + tl.arange(0, BLOCK_OUTER)
    addresses, in_bounds = _locate_rows(queries, rows, query_count, DIM, WIDTH)
    query_tile, target_ids = (
        tl.load(addresses, in_bounds, 0.0),
        tl.load(targets + rows, rows < query_count, -1).to(tl.int32),
    )
    row_max, total = tl.full([BLOCK_OUTER], -1e30, tl.float32), tl.zeros([BLOCK_OUTER], tl.float32)
    accumulator = tl.zeros([BLOCK_OUTER, WIDTH], tl.float32)
    for start in range(0, pool_size, BLOCK_INNER):
        columns = start + tl.arange(0, BLOCK_INNER)
        pool_addresses, in_pool = _locate_rows(negatives, columns, pool_size, DIM, WIDTH)
        tile, ids = tl.load(pool_addresses, in_pool, 0.0), tl.load(pool + columns, columns < pool_size, -1).to(tl.int32)
        logits = tl.dot(query_tile, tl.trans(tile)) + tl.load(bias + columns, columns < pool_size, -1e30)[None, :]
        logits = tl.where(ids[None, :] != target_ids[:, None], logits * _LOG2_E, -1e30)
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        weights, decay = tl.exp2(logits - new_max[:, None]), tl.exp2(row_max - new_max)
        total, row_max = total * decay + tl.sum(weights, 1), new_max
        accumulator = tl.dot(weights.to(tile.dtype), tile, accumulator * decay[:, None])
    positive = tl.load(positives + rows, rows < query_count, 0.0) * _LOG2_E
    new_max = tl.maximum(row_max, positive)
    log_norm = new_max + tl.log2(total * tl.exp2(row_max - new_max) + tl.exp2(positive - new_max))
    tl.store(margins + rows, (row_max + tl.log2(total) - positive) / _LOG2_E, rows < query_count)
    tl.store(log_norms + rows, log_norm, rows < query_count)
    outputs, _ = _locate_rows(grad_queries, rows, query_count, DIM, WIDTH)
    tl.store(outputs, accumulator * tl.exp2(row_max - log_norm)[:, None], in_bounds)


@triton.jit(do_not_specialize=["query_count", "pool_size", "tile_count"])
def _reduce_over_queries(  # type: ignore[no-untyped-def]
    queries, negatives, bias, targets, pool, log_norms, sums, query_count, pool_size, tile_count,
    DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK_OUTER: tl.constexpr, BLOCK_INNER: tl.constexpr,
):  # fmt: skip
    """For each negative, sum `tile_count` tiles of queries, weighted by their probabilities of that negative."""
    columns, partition = tl.program_id(0) * BLOCK_OUTER + tl.arange(0, BLOCK_OUTER), tl.program_id(1)
    pool_addresses, in_pool = _locate_rows(negatives, columns, pool_size, DIM, WIDTH)
    tile, ids = tl.load(pool_addresses, in_pool, 0.0), tl.load(pool + columns, columns < pool_size, -1).to(tl.int32)
    bias_tile, accumulator = (
        tl.load(bias + columns, columns < pool_size, -1e30),
        tl.zeros([BLOCK_OUTER, WIDTH], tl.float32),
    )
    for index in range(tile_count):
        rows = (partition * tile_count + index) * BLOCK_INNER + tl.arange(0, BLOCK_INNER)
        addresses, in_bounds = _locate_rows(queries, rows, query_count, DIM, WIDTH)
        query_tile, target_ids = (
            tl.load(addresses, in_bounds, 0.0),
            tl.load(targets + rows, rows < query_count, -1).to(tl.int32),
        )
        logits = (tl.dot(tile, tl.trans(query_tile)) + bias_tile[:, None]) * _LOG2_E
        weights = tl.exp2(logits - tl.load(log_norms + rows, rows < query_count, 1e30)[None, :])
        accumulator = tl.dot(
            tl.where(ids[:, None] != target_ids[None, :], weights, 0.0).to(tile.dtype), query_tile, accumulator
        )
    outputs, _ = _locate_rows(sums + partition.to(tl.int64) * pool_size * DIM, columns, pool_size, DIM, WIDTH)
    tl.store(outputs, accumulator, in_pool)


def choose_tiles(dim: int, shared_memory: int) -> dict[str, int]:
    """Return both kernels' launch options for a GPU with `shared_memory` bytes per multiprocessor."""
    width = max(triton.next_power_of_2(dim), 16)
    block_outer, block_inner, warp_count = 64, 64, 4
    if width > 128:
        block_outer, block_inner, warp_count = (128, 64, 8) if shared_memory >= _LARGE_SHARED_MEMORY else (64, 32, 8)
    return {
        "DIM": dim,
        "WIDTH": width,
        "BLOCK_OUTER": block_outer,
        "BLOCK_INNER": block_inner,
        "num_warps": warp_count,
        "num_stages": 2,
    }


def compute_fused_margins(
    positives: Tensor, queries: Tensor, negatives: Tensor, bias: Tensor, targets: Tensor, pool: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the same values as `compute_chunked_margins`. Products use the vectors' dtype, and sums use fp32."""
    (query_count, dim), pool_size, device = queries.shape, len(negatives), queries.device
    shared_memory = torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor if queries.is_cuda else 0
    inputs = [values.contiguous() for values in (queries, negatives, bias, targets, pool)]
    launch_options = choose_tiles(dim, shared_memory)
    margins, log_norms, grad_queries = (
        positives.new_empty(shape) for shape in (query_count, query_count, (query_count, dim))
    )
    _reduce_over_negatives[(triton.cdiv(query_count, launch_options["BLOCK_OUTER"]),)](
        *inputs, positives.contiguous(), margins, log_norms, grad_queries, query_count, pool_size, **launch_options
    )
    pool_tile_count, query_tile_count = (
        triton.cdiv(pool_size, launch_options["BLOCK_OUTER"]),
        triton.cdiv(query_count, launch_options["BLOCK_INNER"]),
    )
    tile_count = triton.cdiv(query_tile_count, triton.cdiv(_MIN_PROGRAMS, pool_tile_count))
    sums = positives.new_empty(triton.cdiv(query_tile_count, tile_count), pool_size, dim)
    _reduce_over_queries[pool_tile_count, len(sums)](
        *inputs, log_norms, sums, query_count, pool_size, tile_count, **launch_options
    )
    return margins, grad_queries, sums.sum(0)
