"""Matrix multiplication through oneDNN on AMD processors, where PyTorch's default, MKL, does not use AVX-512.

oneDNN compiles a kernel per shape, and the token count of a jagged batch changes at every step, so rows are padded.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_CPU_CAPABILITIES = torch.cpu.get_capabilities()
_ONEDNN_IS_FASTER = "AMD" in _CPU_CAPABILITIES.get("cpu_name", "") and _CPU_CAPABILITIES.get("avx512_f", False)
_MIN_ROWS, _MIN_COLUMNS = 512, 32  # below these sizes, padding costs more than oneDNN saves


def multiply_matrices(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `left @ right.T + bias`, without a gradient. Use it only for recurring shapes."""
    if _should_use_onednn(left):
        return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return F.linear(left, right, bias)


def pad_rows(x: Tensor, fill_value: float = 0) -> Tensor:
    """Append rows of `fill_value` to `x`, rounding its row count up to one of at most 16 sizes per power of two."""
    stride = 1 << max(len(x).bit_length() - 5, 5)
    return torch.cat([x, x.new_full((-len(x) % stride, *x.shape[1:]), fill_value)])


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        is_large = min(self.weight.shape) >= _MIN_COLUMNS and x.numel() >= _MIN_ROWS * self.in_features
        if not (self.training and _should_use_onednn(x) and is_large) or torch.is_autocast_enabled("cpu"):
            return super().forward(x)
        return PaddedLinear.apply(x.flatten(0, -2), self.weight, self.bias).unflatten(0, x.shape[:-1])


class PaddedLinear(torch.autograd.Function):
    """A linear map, [T, d] -> [T, d'], that pads its input with zero rows internally, so that shapes recur."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(padded := pad_rows(x), weight)
        return multiply_matrices(padded, weight, bias)[: len(x)]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        (x, weight), grad_out = ctx.saved_tensors, pad_rows(gradient)
        # oneDNN copies a transposed left operand, so the narrower matrix is the left operand.
        grad_weight = (
            multiply_matrices(x.T, grad_out.T).T
            if x.shape[1] < grad_out.shape[1]
            else multiply_matrices(grad_out.T, x.T)
        )
        grad_bias = gradient.sum(0) if ctx.needs_input_grad[2] else None
        return multiply_matrices(grad_out, weight.T)[: len(gradient)], grad_weight, grad_bias


def _should_use_onednn(x: Tensor) -> bool:
    return _ONEDNN_IS_FASTER and x.is_cpu and x.dtype == torch.float32 and bool(torch.backends.mkldnn.enabled)
