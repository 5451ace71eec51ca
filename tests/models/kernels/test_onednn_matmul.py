import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from chronorec.models.kernels.onednn_matmul import Linear, PaddedLinear, multiply_matrices

WIDTHS = st.sampled_from([1, 32, 100, 192])


def assert_matches_linear(layer, x, *parameters):
    actual, expected = layer(x), F.linear(x.double(), *(parameter.double() for parameter in parameters))
    torch.testing.assert_close(actual, expected.float(), atol=1e-4, rtol=1e-4)
    grad_output = torch.randn_like(actual)
    gradients = (torch.autograd.grad(output, (x, *parameters), grad_output) for output in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


@given(st.integers(1, 2000), WIDTHS, WIDTHS, st.booleans())
def test_padding_changes_neither_outputs_nor_gradients(row_count, in_features, out_features, has_bias):
    torch.manual_seed(row_count)
    layer, x = Linear(in_features, out_features, has_bias), torch.randn(row_count, in_features, requires_grad=True)
    assert_matches_linear(lambda x: PaddedLinear.apply(x, layer.weight, layer.bias), x, *layer.parameters())


@pytest.mark.parametrize("shape", [(64,), (0, 64), (3, 64), (1001, 64), (7, 99, 64)])
def test_linear_accepts_any_leading_shape(shape):
    torch.manual_seed(0)
    layer = Linear(64, 96)
    assert_matches_linear(layer, torch.randn(shape, requires_grad=True), *layer.parameters())


def test_multiply_matrices_accepts_transposed_operands():
    left, right = torch.randn(2, 300, 64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(multiply_matrices(left.T, right.T), left.T @ right, atol=1e-3, rtol=1e-4)
