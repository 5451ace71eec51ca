"""Compare an optimised tower with a direct implementation of its equations, one history at a time."""

import torch

from chronorec.embeddings.tables import Vectors


def assert_equal_outputs_and_gradients(model, compute_actual, compute_expected):
    """Assert that `compute_actual(vectors)` equals `compute_expected(tables)` on the same random float64 tables."""
    torch.manual_seed(1)
    model.double()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in parameters:  # initial values such as zero biases would hide errors
        parameter.data += 0.1 * torch.randn_like(parameter)
    tables = {
        name: torch.randn(table.rows, model.config.dim, dtype=torch.float64, requires_grad=True)
        for name, table in model.tables().items()
    }
    actual = compute_actual(Vectors({name: torch.arange(len(table)) for name, table in tables.items()}, tables))
    expected = compute_expected(tables)
    torch.testing.assert_close(actual, expected)
    leaves, grad_output = [*tables.values(), *parameters], torch.randn_like(actual)
    torch.testing.assert_close(
        torch.autograd.grad(actual, leaves, grad_output), torch.autograd.grad(expected, leaves, grad_output)
    )


def iterate_histories(histories):
    lengths = histories.lengths.tolist()
    return zip(histories.items.split(lengths), histories.times.split(lengths), strict=True)


def compute_reference_attention(block, X):
    causal_mask = torch.ones(len(X), len(X), dtype=torch.bool).triu(1)
    heads = zip(*(part.chunk(block.heads, 1) for part in block.project(X).chunk(3, 1)), strict=True)
    attended = [(q @ k.T / q.shape[1] ** 0.5).masked_fill(causal_mask, -torch.inf).softmax(1) @ v for q, k, v in heads]
    return block.mix(torch.cat(attended, 1))


def compute_reference_pair_score(scorer, x, query):
    first_layer = torch.cat([scorer.own.weight, scorer.query.weight, scorer.product.weight], 1)
    return scorer.score(torch.cat([x, query.expand_as(x), x * query], 1) @ first_layer.T + scorer.own.bias)[:, 0]


def compute_reference_augru(cell, inputs, attention, form):
    h = inputs.new_zeros(inputs.shape[1])
    for x, a in zip(inputs, attention, strict=True):
        (xr, xu, xh), (hr, hu) = cell.input(x).chunk(3), cell.gates(h).chunk(2)
        r, u = (xr + hr).sigmoid(), (xu + hu).sigmoid()
        proposal = (xh + cell.proposal(r * h)).tanh()
        if form == "published":
            h = (1 - a * u) * h + a * u * proposal
        else:
            h = (1 - a) * u * h + (1 - (1 - a) * u) * proposal
    return h
