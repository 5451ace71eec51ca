import torch
from hypothesis import given
from hypothesis import strategies as st

from chronorec.models.attention import CausalAttention
from support import create_histories, create_untrained_model, generate_sequences
from support.models.reference_layers import (
    assert_equal_outputs_and_gradients,
    compute_reference_attention,
    iterate_histories,
)


def compute_reference_sasrec(model, tables, items):
    n, d = len(items), model.config.dim
    X = d**0.5 * tables["item"][items] + model.positions[:n]
    for block in model.blocks:
        X = X + compute_reference_attention(block, block.attention_norm(X))
        X = X + block.feedforward(block.feedforward_norm(X))
    return model.norm(X)[:, None]


def test_sasrec_matches_reference():
    model, _ = create_untrained_model("sasrec", max_length=40)
    histories = create_histories(generate_sequences([5, 1, 40, 2, 7, 17, 33]), every_token=True)
    assert_equal_outputs_and_gradients(
        model,
        lambda vectors: model.queries(histories, vectors),
        lambda tables: torch.cat(
            [compute_reference_sasrec(model, tables, items) for items, _ in iterate_histories(histories)]
        ),
    )


@given(
    st.lists(st.integers(1, 40), min_size=2, max_size=6), st.sampled_from([(1, 4), (2, 32)]), st.sampled_from([1, 30])
)
def test_attention_kernel_matches_pytorch(lengths, shape, scale):
    torch.manual_seed(sum(lengths))
    (heads, width), histories = shape, create_histories(generate_sequences(lengths))
    qkv = torch.randn(sum(lengths), 3, heads * width)
    qkv = (qkv * torch.tensor([[scale], [1], [1]])).flatten(1).requires_grad_()
    actual, expected = (CausalAttention(histories, heads, max(lengths))(inputs) for inputs in (qkv, qkv.double()))
    assert "JaggedAttention" in actual.grad_fn.next_functions[0][0].name()
    torch.testing.assert_close(actual, expected.float(), atol=1e-4, rtol=1e-4)
    grad_output = torch.randn_like(actual)
    gradients = (torch.autograd.grad(output, qkv, grad_output) for output in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4 * scale, rtol=1e-4)
