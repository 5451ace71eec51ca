import math

import pytest
import torch
import torch.nn.functional as F

from chronorec.events.batch import Batch
from support import create_histories, create_untrained_model, generate_sequences
from support.models.reference_layers import (
    assert_equal_outputs_and_gradients,
    compute_reference_augru,
    compute_reference_pair_score,
    iterate_histories,
)

# Items are distinct, because duplicates tie in top-k pooling and the equations do not specify tie-breaking.
HISTORIES = create_histories(
    [[(7 * n + m, time) for n, (_, time) in enumerate(s)] for m, s in enumerate(generate_sequences([1, 7, 2, 6, 4]))]
)
CANDIDATES = torch.arange(15).view(5, 3)


def compute_reference_scores(scorer, nodes, queries):
    if scorer is None:
        return torch.zeros(len(nodes))
    return compute_reference_pair_score(scorer.pair, scorer.key(nodes), queries)


def compute_reference_surge(model, X, q):
    """Return the logit and the regularisation loss for one history and one candidate."""
    config, m = model.config, len(X)
    Sim = sum(F.cosine_similarity((w * X)[:, None], (w * X)[None], dim=2) for w in model.metric) / config.heads
    threshold = Sim.flatten().sort(descending=True).values[math.ceil(config.edge_share * m * m) - 1]
    Adj = ((Sim >= threshold - 1e-12) | torch.eye(m, dtype=torch.bool)).double()
    b, Y = compute_reference_scores(model.query_score, X, q), X
    if config.fusion:
        a = compute_reference_scores(model.cluster_score, X, torch.stack([X[row > 0].mean(0) for row in Adj]))
        e = (a + b + Sim * config.learn_metric).masked_fill(Adj == 0, -math.inf).softmax(1)
        Y = F.leaky_relu(model.aggregate(e @ X) + X, 0.2)
    penalty = 0
    if config.pooling == "assign":
        g, S, c = b.double().softmax(0), model.assign(Adj @ Y).softmax(1), config.clusters
        hg, hs = g @ Y, compute_reference_augru(model.evolution, S.T @ Y, S.T @ g, "published")
        positions, cluster_positions = torch.arange(1, m + 1).double(), torch.arange(1, c + 1).double()
        penalty = (
            (Adj - S @ S.T).norm() / m
            - (S * S.log()).sum(1).mean()
            + (positions @ S / S.sum(0) / m - cluster_positions / c).norm()
        )
    else:
        An = Adj / (Adj.sum(1)[:, None] * Adj.sum(1)).sqrt()
        f = (
            compute_reference_scores(model.cluster_score, Y, An @ An @ Y).softmax(0)
            + compute_reference_scores(model.query_score, Y, q).softmax(0)
        ).softmax(0)
        top_indexes = f.topk(min(config.clusters, m)).indices.sort().values
        hg = f[top_indexes] @ Y[top_indexes]
        hs = compute_reference_augru(
            model.evolution,
            Y[top_indexes],
            compute_reference_scores(model.step_score, Y[top_indexes], q).softmax(0),
            "code",
        )
    return model.head(torch.cat([hs, q, hg, hg * q] if config.readout else [hs, q])[None])[0], penalty


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"learn_metric": False, "heads": 1, "edge_share": 0.3},
        {"pooling": "topk", "clusters": 3},
        {"pooling": "topk", "clusters": 3, "fusion": False},
        {"fusion": False, "readout": False},
        {"cluster_aware": False},
        {"query_aware": False},
    ],
)
def test_surge_scores_and_regularizers_match_reference(settings):
    model, _ = create_untrained_model("surge", regularisation=0.5, **settings)
    model.categories.copy_(torch.arange(50) % 4)

    def compute_actual(vectors):
        scores, penalty = model.training_scores(Batch(HISTORIES, CANDIDATES[:, 0]), CANDIDATES, vectors)
        return torch.cat([scores.flatten(), penalty[None]])

    def compute_expected(tables):
        E = tables["item"] + tables["category"][torch.arange(50) % 4]
        pairs = [
            compute_reference_surge(model, E[items], E[candidate])
            for (items, _), candidates in zip(iterate_histories(HISTORIES), CANDIDATES, strict=True)
            for candidate in candidates
        ]
        return torch.stack(
            [*(logit for logit, _ in pairs), torch.as_tensor(0.5 * sum(penalty for _, penalty in pairs) / 3)]
        )

    assert_equal_outputs_and_gradients(model, compute_actual, compute_expected)


def test_graph_is_built_once_for_all_candidates(monkeypatch):
    model, tables = create_untrained_model("surge")
    shapes, build_graph = [], model._build_graph
    monkeypatch.setattr(model, "_build_graph", lambda x, is_real: shapes.append(x.shape) or build_graph(x, is_real))
    histories, candidates = create_histories(generate_sequences([9])), torch.arange(40)[None]
    model.scores(
        histories, candidates, tables.lookup_rows([*model.history_rows(histories), *model.item_rows(candidates)])
    )
    assert shapes == [(1, 9, 16)]
