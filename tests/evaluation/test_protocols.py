import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import chronorec
from chronorec import UserError
from chronorec.embeddings.backends.local import LocalTables
from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.embeddings.index import NO_ITEM
from chronorec.evaluation.cases import load_held_out_cases
from chronorec.evaluation.evaluator import EvaluationSpec, score_model
from chronorec.evaluation.metrics import compute_auc_terms, compute_category_diversity
from chronorec.evaluation.protocols import PROTOCOLS
from chronorec.events.dataset.reader import Dataset
from chronorec.events.dataset.split import SplitPartition
from chronorec.models.base import Catalogue, ModelConfig
from chronorec.models.baselines.popularity import Popularity, PopularityAndRecency
from chronorec.serving.inference.policy import RankingPolicy
from support import CPU, LOCAL_SETTINGS, create_dataset

NO_TABLES = LocalTables({}, {}, CPU)


def fit_baseline(dataset, model_class=Popularity):
    model = model_class(ModelConfig(), Catalogue.from_dataset(dataset))
    model.fit(dataset)
    return model


def evaluate_model(model, dataset, protocol_name, seen="drop"):
    protocol = PROTOCOLS[protocol_name]
    spec = EvaluationSpec(
        dataset, SplitPartition.TEST, protocol, RankingPolicy(seen=seen), protocol.cutoffs, 10**6, is_detailed=False
    )
    return score_model(model, NO_TABLES, spec, DistributedContext())


def sample_candidates(dataset, protocol_name, seen, ranks=None):
    protocol = PROTOCOLS[protocol_name]
    evaluator = protocol.evaluator_class(
        fit_baseline(dataset), NO_TABLES, dataset, RankingPolicy(seen=seen), [10], DistributedContext()
    )
    (cases,) = load_held_out_cases(
        dataset, SplitPartition.TEST, protocol.select_cases, 1.0, ranks or DistributedContext()
    )
    return evaluator.sample_candidates(cases)


def test_comirec_predicts_the_last_fifth_of_held_out_users(tmp_path):
    dataset = create_dataset(
        [(user, n, n) for user in range(60) for n in range(2 + user % 11)], tmp_path, split="users"
    )
    (cases,) = load_held_out_cases(
        dataset, SplitPartition.TEST, PROTOCOLS["comirec"].select_cases, 1.0, DistributedContext()
    )
    ids, requests = dataset.read_user_ids().to_pylist(), cases.requests
    assert len(set(requests.users)) == len(requests) > 2
    for case, user in enumerate(requests.users):
        length = 2 + int(ids[user]) % 11
        history = requests.events.items[requests.starts[case] : requests.ends[case]].tolist()
        assert history == list(range(int(0.8 * length)))
        assert cases.target_items[cases.target_cases == case].tolist() == list(range(len(history), length))


def test_sampled_negatives_are_distinct_unseen_uniform_and_rank_independent(shop):
    dataset = Dataset(shop)
    requests, candidates = sample_candidates(dataset, "sampled", "drop")
    assert candidates.shape[1] == 101 and all(len(set(row)) == 101 for row in candidates.tolist())
    assert not requests.mark_seen_items(candidates[:, 1:]).any() and dataset.item_counts[candidates[:, 1:]].all()
    assert dataset.item_counts[candidates[:, 1:]].mean() == pytest.approx(
        dataset.item_counts[dataset.trained_items].mean(), rel=0.2
    )
    _, rank_candidates = sample_candidates(dataset, "sampled", "drop", DistributedContext(rank=1, size=3))
    assert set() < set(map(tuple, rank_candidates.tolist())) < set(map(tuple, candidates.tolist()))


def test_surge_negatives_follow_popularity_and_include_seen_items(shop):
    dataset = Dataset(shop)
    requests, candidates = sample_candidates(dataset, "surge", "keep")
    assert candidates.shape[1] == 100 and requests.mark_seen_items(candidates[:, 1:]).any()
    assert dataset.item_counts[candidates[:, 1:]].mean() > 1.5 * dataset.item_counts[dataset.trained_items].mean()


def test_small_catalogue_yields_fewer_negatives_and_untrained_target_is_a_miss(tmp_path):
    rows = [("a", item, n) for n, item in enumerate("xyzxw")] + [("b", item, n) for n, item in enumerate("xyx")]
    dataset = create_dataset(rows, tmp_path, split="leave-one-out")
    _, candidates = sample_candidates(dataset, "sampled", "keep")
    assert sorted((candidates != NO_ITEM).sum(1)) == [3, 3]
    scores = evaluate_model(fit_baseline(dataset), dataset, "sampled", "keep")
    assert (scores.metrics["hr@10"], scores.short_lists, scores.untrained_target_share) == (0.5, 2, 0.5)


@pytest.mark.parametrize("protocol_name", ["sampled", "surge", "timely-timing"])
def test_constant_model_has_zero_hit_rate_and_nan_scores_raise(shop, protocol_name):
    dataset = Dataset(shop)
    model = fit_baseline(dataset)
    model.counts.fill_(1)
    metrics = evaluate_model(model, dataset, protocol_name).metrics
    assert metrics["hr@10"] == 0 and metrics.get("auc", 0) <= 0.5 and metrics.get("gauc", 0) <= 0.5
    model.counts.fill_(torch.nan)
    with pytest.raises(FloatingPointError):
        evaluate_model(model, dataset, protocol_name)


@given(st.lists(st.tuples(st.integers(0, 2), st.lists(st.integers(-2, 2), min_size=4, max_size=4)), min_size=1))
def test_auc_matches_pairwise_count(rows):
    users, scores = np.array([user for user, _ in rows]), np.array([row for _, row in rows], dtype=np.float32)
    terms = compute_auc_terms(scores, users)
    for user in set(users):
        positives, negatives = scores[users == user, :1], scores[users == user, 1:].ravel()
        expected = ((positives > negatives) + 0.5 * (positives == negatives)).mean()
        assert terms[users == user].mean() == pytest.approx(expected)


def test_recency_baseline_predicts_times_within_bursts_but_not_burst_starts(shop):
    dataset = Dataset(shop)
    recency = evaluate_model(fit_baseline(dataset, PopularityAndRecency), dataset, "timely-timing").metrics
    assert recency["hr@10"] > 2 * recency["opening/hr@10"]
    # A time-independent model gives the target the same score at all 100 negative times.
    assert evaluate_model(fit_baseline(dataset), dataset, "timely-timing").metrics["hr@10"] == 0


def test_diversity_is_fraction_of_pairs_with_different_categories():
    categories = np.array([[1, 1, 2, 2], [0, 0, 3, 3], [5, 5, 5, 5]])
    is_valid = np.array([[True] * 4, [True] * 4, [True, True, False, False]])
    assert compute_category_diversity(categories, is_valid) == pytest.approx([4 / 6, 5 / 6, 0])


def test_rankers_and_retrievers_are_evaluated_on_the_same_cases(shop, tmp_path):
    for model in ("din", "sasrec"):
        chronorec.train(shop, tmp_path / model, model=model, settings=LOCAL_SETTINGS | {"train.max_steps": 5})
    for protocol, baseline in (("surge", "popularity"), ("timely-item", "popularity+recency")):
        din, sasrec = (chronorec.evaluate(tmp_path / model, protocol=protocol) for model in ("din", "sasrec"))
        assert (din.protocol, din.baseline_name, din.baseline) == (protocol, baseline, sasrec.baseline)
        assert din.metrics.keys() == sasrec.metrics.keys() and din.cases == sasrec.cases
    assert chronorec.evaluate(tmp_path / "din").protocol == "sampled"
    with pytest.raises(UserError, match="--protocol sampled"):
        chronorec.evaluate(tmp_path / "din", protocol="full")
    with pytest.raises(UserError, match="--split users"):
        chronorec.evaluate(tmp_path / "sasrec", protocol="comirec")
