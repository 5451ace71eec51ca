"""A Triton kernel for the update of a local table: one launch, and no atomic operation."""

import triton
import triton.language as tl
from torch import Tensor

from chronorec.embeddings.tables import ADAGRAD_EPSILON

_EPSILON = tl.constexpr(ADAGRAD_EPSILON)
_TILE_ELEMENTS = 2048


@triton.jit(do_not_specialize=["count"])
def _update_rows(  # type: ignore[no-untyped-def]
    weights, sums, ids, gradients, is_halted, learning_rate, count,
    DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    if tl.load(is_halted) != 0:
        return
    indexes, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    in_bounds = (indexes[:, None] < count) & (columns < DIM)
    gradient = tl.load(gradients + indexes[:, None] * DIM + columns, in_bounds, 0.0)
    is_active = tl.max((gradient != 0).to(tl.int32), 1) > 0
    rows = tl.load(ids + indexes, is_active, 0)
    if sums is not None:
        new_sums = tl.load(sums + rows, is_active, 1.0) + tl.sum(gradient * gradient, 1) / DIM
        tl.debug_barrier()  # several warps may read a row's sum, and one of them overwrites it
        tl.store(sums + rows, new_sums, is_active)
        gradient = gradient / (tl.sqrt(new_sums) + _EPSILON)[:, None]
    addresses, is_written = weights + rows[:, None] * DIM + columns, is_active[:, None] & in_bounds
    tl.store(addresses, tl.load(addresses, is_written) - learning_rate * gradient, is_written)


def update_rows(
    weights: Tensor, sums: Tensor | None, ids: Tensor, gradient: Tensor, learning_rate: float, is_halted: Tensor
) -> None:
    """Apply row-wise Adagrad, or SGD if `sums` is None. Of equal `ids`, at most one may have a nonzero gradient."""
    count, dim = gradient.shape
    width = triton.next_power_of_2(dim)
    tile_rows = _TILE_ELEMENTS // width
    _update_rows[(triton.cdiv(count, tile_rows),)](
        weights, sums, ids, gradient.contiguous(), is_halted, learning_rate, count, DIM=dim, WIDTH=width, ROWS=tile_rows
    )
