import numpy as np
import pytest
import pytrec_eval
from hypothesis import given
from hypothesis import strategies as st

from chronorec.evaluation.metrics import compute_bootstrap_intervals, compute_list_metrics

case_strategy = st.tuples(st.permutations(range(30)), st.sets(st.integers(0, 40), min_size=1, max_size=25))


@given(st.lists(case_strategy, min_size=1, max_size=8), st.integers(1, 30))
def test_metrics_match_trec_eval(cases, k):
    hits = np.array([[item in targets for item in ranking] for ranking, targets in cases])
    actual = compute_list_metrics(hits, np.array([len(targets) for _, targets in cases]), [k])
    trec_names = {"hr": f"success_{k}", "ndcg": f"ndcg_cut_{k}", "recall": f"recall_{k}", "mrr": "recip_rank"}
    relevance = {str(n): dict.fromkeys(map(str, targets), 1) for n, (_, targets) in enumerate(cases)}
    rankings = {
        str(n): {str(item): -position for position, item in enumerate(ranking[:k])}
        for n, (ranking, _) in enumerate(cases)
    }
    expected = pytrec_eval.RelevanceEvaluator(relevance, set(trec_names.values())).evaluate(rankings)
    for name, trec_name in trec_names.items():
        assert actual[f"{name}@{k}"] == pytest.approx([expected[case][trec_name] for case in relevance])


def test_ndcg_is_normalized_by_all_targets_and_discounted_by_rank():
    hits = np.zeros((2, 10), dtype=bool)
    hits[0, 0] = hits[1, 2] = True
    assert compute_list_metrics(hits, np.array([5, 1]), [10])["ndcg@10"] == pytest.approx([0.339, 0.5], abs=1e-3)


def test_bootstrap_resamples_users_not_cases():
    hits = (np.arange(400) % 2.0)[:, None]
    single_case_intervals = compute_bootstrap_intervals(hits, np.ones(400))
    assert single_case_intervals[0] == pytest.approx([0.451, 0.549], abs=0.01)
    assert compute_bootstrap_intervals(50 * hits, np.full(400, 50.0)) == pytest.approx(single_case_intervals)
