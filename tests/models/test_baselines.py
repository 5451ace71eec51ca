import pytest
import torch

from support import create_histories, create_untrained_model, generate_sequences
from support.models.reference_layers import (
    assert_equal_outputs_and_gradients,
    compute_reference_augru,
    compute_reference_pair_score,
    iterate_histories,
)

HISTORIES = create_histories(generate_sequences([1, 12, 2, 7]))
CANDIDATES = torch.arange(8).view(4, 2)


def compute_reference_routing(votes, logits):
    """Run three routing iterations on [n, K, d] `votes` and [n, K] `logits`."""
    for is_last in (False, False, True):
        v = (logits.softmax(1)[..., None] * (votes if is_last else votes.detach())).sum(0)
        M = v * v.norm(dim=1, keepdim=True) / (1 + v.square().sum(1, keepdim=True))
        logits = logits + (votes * M).sum(2).detach()
    return M


REFERENCE_RETRIEVERS = {
    "youtube-dnn": lambda model, X: model.project(X.mean(0))[None],
    "gru4rec": lambda model, X: model.gru(X)[1],
    "comirec-sa": lambda model, X: model.interests(X + model.positions[: len(X)]).softmax(0).T @ X,
    "mind": lambda model, X: compute_reference_routing(
        model.vote(X)[:, None].expand(-1, 4, -1), model.starts[: len(X)].flip(0)
    ),
    "comirec-dr": lambda model, X: compute_reference_routing(
        torch.stack([(x @ W).view(4, -1) for x, W in zip(X, model.vote, strict=False)]), X.new_zeros(len(X), 4)
    ),
}


@pytest.mark.parametrize("name", REFERENCE_RETRIEVERS)
def test_retriever_matches_reference(name):
    model, _ = create_untrained_model(name)
    assert_equal_outputs_and_gradients(
        model,
        lambda vectors: model.queries(HISTORIES, vectors),
        lambda tables: torch.stack(
            [REFERENCE_RETRIEVERS[name](model, tables["item"][items]) for items, _ in iterate_histories(HISTORIES)]
        ),
    )


@pytest.mark.parametrize("name", ["din", "dien"])
def test_ranker_matches_reference(name):
    model, _ = create_untrained_model(name)

    def compute_logit(X, q):
        X = model.gru(X)[0] if name == "dien" else X
        a = compute_reference_pair_score(model.relevance, X, q).softmax(0)
        user = compute_reference_augru(model.evolution, X, a, "published") if name == "dien" else a @ X
        return model.head(torch.cat([user, q, user * q])[None])[0]

    def compute_expected(tables):
        E, cases = tables["item"] + tables["category"][0], zip(iterate_histories(HISTORIES), CANDIDATES, strict=True)
        return torch.stack(
            [compute_logit(E[items], E[item]) for (items, _), candidates in cases for item in candidates]
        )

    assert_equal_outputs_and_gradients(
        model, lambda vectors: model.scores(HISTORIES, CANDIDATES, vectors).flatten(), compute_expected
    )
