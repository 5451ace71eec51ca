import math

import pytest

import chronorec
from chronorec import UserError
from support import create_log

# Popularity ranks A, B, C, D.
TRAINING_ROWS = [(f"t{n}", item, n) for item, count in zip("ABCD", (5, 4, 3, 2), strict=True) for n in range(count)]
TEST_TIME = 1000


def train_and_evaluate(directory, rows, settings=None, **options):
    chronorec.prepare(create_log(TRAINING_ROWS + rows), directory / "data", validation=0, test="100s")
    chronorec.train(
        directory / "data",
        directory / "run",
        model="popularity",
        settings={"evaluation.cutoffs": [2]} | (settings or {}),
    )
    return chronorec.evaluate(directory / "run", **options)


def test_repeated_targets_count_once(tmp_path):
    scores = train_and_evaluate(tmp_path, [("t4", "B", TEST_TIME), ("t4", "B", TEST_TIME)], seen="keep")
    assert (scores.cases, scores.metrics["recall@2"], scores.metrics["mrr@2"]) == (1, 1, 0.5)
    assert scores.baseline == scores.metrics


def test_repeat_is_a_miss_when_seen_items_are_dropped_and_rule_is_reported(tmp_path):
    dropped = train_and_evaluate(tmp_path, [("t4", "A", TEST_TIME)])
    kept = chronorec.evaluate(tmp_path / "run", seen="keep")
    assert (dropped.seen, dropped.metrics["hr@2"], dropped.baseline["hr@2"]) == ("drop", 0, 0)
    assert (kept.seen, kept.metrics["hr@2"], kept.baseline["hr@2"]) == ("keep", 1, 1)


def test_each_timestamp_is_a_case_with_all_earlier_events_as_history(tmp_path):
    rows = [
        ("new", "A", TEST_TIME),
        ("new", "C", TEST_TIME + 1),
        ("new", "never trained", TEST_TIME + 1),
        ("new", "D", TEST_TIME + 2),
    ]
    scores = train_and_evaluate(tmp_path, rows)
    # The first case has no history. The second is recommended B and C, and the third B and D.
    assert (scores.users, scores.cases) == (1, 2)
    assert (scores.no_history_share, scores.untrained_target_share) == pytest.approx((1 / 3, 1 / 3))
    rank_two_discount = 1 / math.log2(3)
    ndcg = (rank_two_discount / (1 + rank_two_discount) + rank_two_discount) / 2
    assert scores.metrics == pytest.approx(
        {"hr@2": 1, "recall@2": 0.75, "mrr@2": 0.5, "ndcg@2": ndcg, "coverage@2": 0.75}
    )


def test_short_lists_are_counted(tmp_path):
    scores = train_and_evaluate(tmp_path, [("t2", "D", TEST_TIME), ("t4", "D", TEST_TIME)])
    assert (scores.short_lists, scores.metrics["hr@2"]) == (1, 0.5)


def test_partition_without_scorable_cases_raises(tmp_path):
    with pytest.raises(UserError, match="no case with a known history"):
        train_and_evaluate(tmp_path, [("new", "A", TEST_TIME)])


def test_user_sample_of_large_partition_is_independent_of_seed(shop, tmp_path):
    for seed in (0, 1):
        chronorec.train(
            shop,
            tmp_path / str(seed),
            model="popularity",
            settings={"evaluation.max_events": 300, "seed": seed},
        )
    first, second = (chronorec.evaluate(tmp_path / str(seed)) for seed in (0, 1))
    assert first.sampled_user_share == 0.25 and 200 < first.cases < 400
    assert (first.users, first.metrics) == (second.users, second.metrics)
