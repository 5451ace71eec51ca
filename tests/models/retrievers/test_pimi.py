from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import chronorec
from chronorec.models.retrievers.pimi import count_day_distances
from support import (
    LOCAL_SETTINGS,
    compute_scores_with_gradients,
    create_dataset,
    create_histories,
    create_untrained_model,
    generate_sequences,
)
from support.memory import AllocationCounter
from support.models.reference_layers import assert_equal_outputs_and_gradients, iterate_histories

TIMEZONE = "Asia/Shanghai"


def compute_reference_star_attention(layer, query, nodes):
    """Apply multi-head attention from one [d] `query` to [m, d] `nodes`, then ReLU."""
    queries, keys, values = (
        x.chunk(layer.heads, -1) for x in (layer.query(query), layer.key(nodes), layer.value(nodes))
    )
    heads = [(k @ q / len(q) ** 0.5).softmax(0) @ v for q, k, v in zip(queries, keys, values, strict=True)]
    return layer.output(torch.cat(heads)).relu()


def compute_reference_pimi(model, tables, items, times):
    config, n = model.config, len(items)
    X = tables["item"][items]
    X0 = X + model.positions[:n].flip(0) if config.positions else X
    day = torch.tensor([datetime.fromtimestamp(t // 10**9, ZoneInfo(TIMEZONE)).toordinal() for t in times.tolist()])
    H = X0
    if config.periodicity:
        R = tables["interval"][(day[:, None] - day).abs().clamp(max=config.max_days)]  # [n, n, d]
        H = X0 + (model.periodicity.score(R).softmax(1) * R).sum(1)
    c = H.mean(0)
    for layer in model.layers:
        predecessors, centre = [torch.zeros_like(c), *H[:-1]], [c] * config.centre
        H = torch.stack(
            [
                compute_reference_star_attention(layer, H[a], torch.stack([predecessors[a], *centre, H[a], X0[a]]))
                for a in range(n)
            ]
        )
        c = compute_reference_star_attention(layer, c, torch.cat([c[None], H]))
    return model.interests(H).softmax(0).T @ (H if config.pooling == "graph" else X)


@pytest.mark.parametrize(
    "settings",
    [
        {"layers": 3, "pooling": "graph", "positions": False, "max_days": 7},
        {"layers": 2, "pooling": "items", "positions": True, "max_days": 64},
        {"layers": 0, "max_days": 1},
        {"layers": 2, "periodicity": False},
        {"layers": 2, "centre": False},
    ],
)
def test_pimi_matches_reference(settings):
    model, _ = create_untrained_model("pimi", TIMEZONE, **settings)
    histories = create_histories([*generate_sequences([1, 12, 2, 7]), [(3, 1_700_000_000)] * 4])
    assert_equal_outputs_and_gradients(
        model,
        lambda vectors: model.queries(histories, vectors),
        lambda tables: torch.stack(
            [compute_reference_pimi(model, tables, *history) for history in iterate_histories(histories)]
        ),
    )


@given(
    st.lists(st.lists(st.integers(0, 40), min_size=1, max_size=15), min_size=1, max_size=5),
    st.integers(1, 12),
)
def test_count_day_distances_matches_pairwise_count(days, max_days):
    days = [sorted(history) for history in days]
    histories = create_histories([[(0, 0)] * len(history) for history in days])
    expected = [
        [sum(min(abs(day - other), max_days) == distance for other in history) for distance in range(max_days + 1)]
        for history in days
        for day in history
    ]
    flat_days = torch.tensor([day for history in days for day in history])
    assert count_day_distances(flat_days, histories, max_days).tolist() == expected


def test_memory_grows_linearly_with_the_length():
    def count_allocated_elements(length):
        model, tables = create_untrained_model("pimi", max_length=length, layers=3)
        with AllocationCounter() as allocations:
            compute_scores_with_gradients(
                model.train(), tables, create_histories(generate_sequences([length] * 2))
            ).sum().backward()
        return allocations.total_elements

    assert 3.5 < count_allocated_elements(1000) / count_allocated_elements(250) < 4.05


def test_training_reduces_loss_with_max_length_1000(tmp_path):
    dataset = create_dataset([("u", n % 40, 3600 * n) for n in range(3000)], tmp_path / "data", split="none")
    settings = LOCAL_SETTINGS | {"model.max_length": 1000, "train.batch_size": 4}
    first_result, later_result = (
        chronorec.train(
            dataset.directory, tmp_path / "run", model="pimi", settings=settings | {"train.max_steps": step_count}
        )
        for step_count in (1, 20)
    )
    assert later_result.loss < first_result.loss
