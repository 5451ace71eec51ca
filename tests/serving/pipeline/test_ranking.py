import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import chronorec
from chronorec import UserError
from chronorec.serving.inference import scoring
from chronorec.serving.inference.policy import RankingPolicy
from support import LOCAL_SETTINGS, cli

SHORT_TRAINING = LOCAL_SETTINGS | {"train.max_steps": 30, "train.validate": False, "model.dim": 16}


@pytest.fixture(scope="module")
def history(shop_log):
    return pd.read_csv(shop_log, dtype={"user_id": str, "item_id": str}).query("user_id in ['1', '2']")


@pytest.fixture(scope="module")
def bundles(shop_log, tmp_path_factory):
    """A retriever bundle and a ranker bundle. The ranker's dataset has fewer items and different item rows."""
    directory = tmp_path_factory.mktemp("bundles")
    chronorec.run(shop_log, directory / "retriever", settings=SHORT_TRAINING, category="category")
    chronorec.run(shop_log, directory / "ranker", model="din", settings=SHORT_TRAINING, where="item_id % 3 > 0")
    return directory / "retriever/bundle", directory / "ranker/bundle"


def test_ranker_scores_small_catalogue_exhaustively(bundles, history, monkeypatch):
    ranker = chronorec.load(bundles[1])
    full_ranking = ranker.recommend(history, top=1000, seen="keep")
    assert full_ranking.groupby("user_id")["score"].is_monotonic_decreasing.all()
    assert full_ranking.groupby("user_id")["item_id"].nunique().min() > 190
    unseen = full_ranking.merge(history, how="left_anti", on=["user_id", "item_id"])
    monkeypatch.setattr(scoring, "_RANKING_BATCH_SIZE", 32)
    top_items = ranker.recommend(history, top=5, seen="drop")
    assert top_items["item_id"].tolist() == unseen.groupby("user_id").head(5)["item_id"].tolist()


def test_ranker_requires_retriever_for_large_catalogue(bundles, shop_log, monkeypatch, capsys):
    monkeypatch.setattr(scoring, "MAX_RANKED_CATALOGUE", 100)
    exit_code, stdout, stderr = cli(capsys, "recommend", bundles[1], "--history", shop_log)
    assert (exit_code, stdout) == (2, "") and "Pair it with a retriever" in stderr and "--rerank" in stderr
    assert cli(capsys, "recommend", bundles[0], "--history", shop_log, "--rerank", bundles[1])[0] == 0


def test_reranking_sorts_retrieved_items_by_ranker_score(bundles, history):
    retriever, ranker = map(chronorec.load, bundles)
    retrieved = retriever.recommend(history, top=100)[["user_id", "item_id"]]
    expected = ranker.recommend(history, top=1000, seen="keep").merge(retrieved)
    reranked = retriever.recommend(history, top=100, rerank=ranker)
    assert reranked.dropna()["item_id"].tolist() == expected["item_id"].tolist()
    assert reranked.dropna()["score"].tolist() == pytest.approx(expected["score"].tolist(), abs=1e-4)
    assert sorted(reranked["item_id"]) == sorted(retrieved["item_id"]) and reranked["score"].isna().any()


@given(st.integers(1, 8), st.floats(0.01, 3), st.integers(0, 99))
def test_diversity_matches_comirec_greedy_selection(top, penalty, seed):
    rng = np.random.default_rng(seed)
    scores, categories = -np.sort(-rng.standard_normal(4 * top)), rng.integers(4, size=4 * top)
    selected = []
    while len(selected) < top:
        same_category_counts = [sum(categories[other] == category > 0 for other in selected) for category in categories]
        selected.append(
            max(
                set(range(4 * top)) - set(selected),
                key=lambda item: scores[item] - penalty * same_category_counts[item],
            )
        )
    policy = RankingPolicy(seen="keep", diversity=penalty)
    _, items = policy.select_items(lambda *_: (scores[None], np.arange(4 * top)[None]), None, top, categories)
    assert items.tolist() == [selected]


def test_diversity_increases_category_diversity_and_requires_categories(bundles, history):
    run = bundles[0].parent / "run"
    baseline, diverse = (chronorec.evaluate(run, diversity=penalty).metrics for penalty in (0, 5))
    assert diverse["diversity@10"] > baseline["diversity@10"] + 0.05
    retriever = chronorec.load(bundles[0])
    assert not retriever.recommend(history, diversity=5).equals(retriever.recommend(history))
    with pytest.raises(UserError, match="--category"):
        chronorec.load(bundles[1]).recommend(history, diversity=1)


def test_diversity_applies_to_popularity_fallback(bundles, shop_log):
    category_by_item = pd.read_csv(shop_log, dtype=str).groupby("item_id")["category"].first()
    unknown_history = [{"user_id": "new", "item_id": "unknown", "timestamp": 1_700_000_000}]
    baseline, diverse = (
        chronorec.load(bundles[0]).recommend(unknown_history, diversity=penalty)["item_id"].to_pylist()
        for penalty in (0, 5)
    )
    assert diverse[0] == baseline[0] and len(set(diverse)) == 10
    assert category_by_item[diverse].nunique() > category_by_item[baseline].nunique()
