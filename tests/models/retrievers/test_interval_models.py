"""TiSASRec, TiSeqRec and HSTU."""

import math
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from chronorec.events.jagged import DAY, SECOND
from chronorec.models.modules.interval_attention import compute_interval_bins
from support import compute_scores, create_dataset, create_histories, create_untrained_model, generate_sequences
from support.models.reference_layers import assert_equal_outputs_and_gradients, iterate_histories

HISTORIES = create_histories([*generate_sequences([1, 12, 2, 7, 5]), [(3, 1_700_000_000)] * 3], every_token=True)


def compute_reference_bins(times, scale, last_bin):
    times = times.tolist()

    def compute_bin(i, j):
        interval = abs(times[i] - times[j])
        if scale == "log":
            return int(2 * math.log2(1 + interval / SECOND))
        return interval // min((b - a for a, b in pairwise(times[: i + 1]) if b > a), default=1)

    return torch.tensor([[min(compute_bin(i, j), last_bin) for j in range(len(times))] for i in range(len(times))])


def compute_reference_interval_attention(attention, queries, X, RK, RV, PK, PV):
    """Compute interval attention one query at a time. `RK` and `RV` are [n, n, d]."""
    rows = []
    for i, query in enumerate(queries):
        keys, values = (attention.key(X) + RK[i] + PK)[: i + 1], (attention.value(X) + RV[i] + PV)[: i + 1]
        heads = zip(*(part.chunk(attention.heads, -1) for part in (query, keys, values)), strict=True)
        rows.append(torch.cat([(k @ q / len(q) ** 0.5).softmax(0) @ v for q, k, v in heads]))
    return torch.stack(rows)


def compute_reference_gate(gate, X):
    rows = []
    for i, newest in enumerate(X):
        aL = (gate.importance(X[: i + 1]) / X.shape[1] ** 0.5).softmax(0).T[0] @ X[: i + 1]
        if gate.consistency == "product":
            aC = newest * X[:i].mean(0) if i else 0
        else:
            aC = (newest - X[: i + 1].mean(0)).abs()
        rows.append(gate.mix(aC + aL).softmax(0))
    return torch.stack(rows)


def compute_reference_tower(model, tables, items, times):
    config, n = model.config, len(items)
    r = compute_reference_bins(times, config.intervals, config.max_interval)
    shared = tables["interval_key"][r], tables["interval_value"][r], model.position_keys[:n], model.position_values[:n]

    def compute_local(branch):
        return compute_reference_interval_attention(branch.attention, branch.query(X), X, *shared)

    def compute_global(branch):
        return compute_reference_interval_attention(branch.attention, [branch.query] * n, X, *shared)

    X, branches = config.dim**0.5 * tables["item"][items], getattr(config, "branches", "local")
    for block in model.blocks:
        preference = block.preference
        if branches == "both":
            g = compute_reference_gate(preference.gate, X) if config.gate else torch.full((n, 2), 0.5)
            z = g[:, :1] * compute_local(preference.local) + g[:, 1:] * compute_global(preference.overall)
        else:
            z = compute_local(preference) if branches == "local" else compute_global(preference)
        X = X + z
        X = X + block.feedforward(block.norm(X))
    return model.norm(X)[:, None]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("tisasrec", {}),
        ("tisasrec", {"intervals": "personal", "max_interval": 9, "heads": 2}),
        ("tiseqrec", {}),
        ("tiseqrec", {"intervals": "personal", "consistency": "absdiff", "heads": 4}),
        ("tiseqrec", {"gate": False}),
        ("tiseqrec", {"branches": "global"}),
        ("tiseqrec", {"branches": "local", "max_interval": 0}),
    ],
)
def test_interval_tower_matches_reference(name, settings):
    model, _ = create_untrained_model(name, **settings)
    assert_equal_outputs_and_gradients(
        model,
        lambda vectors: model.queries(HISTORIES, vectors),
        lambda tables: torch.cat(
            [compute_reference_tower(model, tables, *history) for history in iterate_histories(HISTORIES)]
        ),
    )


def compute_reference_hstu(model, tables, items, times):
    config, n = model.config, len(items)
    r, distance = (
        compute_reference_bins(times, "log", config.max_interval),
        (torch.arange(n)[:, None] - torch.arange(n)).abs(),
    )
    X = config.dim**0.5 * tables["item"][items] + model.positions[:n]
    for block in model.blocks:
        U, *qkv = block.project(X).chunk(4, 1)
        bias = block.distance_bias[distance] + block.interval_bias[r]
        heads = zip(*(part.chunk(config.heads, 1) for part in qkv), strict=True)
        attended = torch.cat([F.silu(q @ k.T + bias).tril() / config.max_length @ v for q, k, v in heads], 1)
        X = X + block.mix(U * block.norm(attended))
    return F.normalize(X)[:, None] / config.temperature


def test_hstu_matches_reference():
    model, _ = create_untrained_model("hstu")
    assert_equal_outputs_and_gradients(
        model,
        lambda vectors: model.queries(HISTORIES, vectors),
        lambda tables: torch.cat(
            [compute_reference_hstu(model, tables, *history) for history in iterate_histories(HISTORIES)]
        ),
    )


@pytest.mark.parametrize("units_per_second", [1, 1000])
def test_personal_bins_of_day_gaps_are_independent_of_timestamp_unit(tmp_path, units_per_second):
    rows = [("u", day, (1_700_000_000 + day * 86_400) * units_per_second) for day in (0, 2, 6)]
    dataset = create_dataset(rows, tmp_path, split="none")
    bins = compute_interval_bins(torch.tensor(dataset.read_history("u").times)[None], "personal", SECOND, 256)[0]
    assert (bins[1, 0], bins[2, 1], dataset.manifest.shortest_gap) == (1, 2, 2 * DAY)


def test_personal_bins_give_finite_scores_when_all_times_are_equal():
    model, tables = create_untrained_model("tisasrec", intervals="personal")
    assert compute_scores(model, tables, create_histories([[(1, 5), (2, 5), (3, 5)]])).isfinite().all()
