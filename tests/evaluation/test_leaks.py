"""Data leakage tests: on a random log, no split, protocol or warm start may score above chance."""

from unittest import mock

import numpy as np
import pytest

import chronorec
from chronorec import UserError
from chronorec.evaluation.bundle_adapter import detect_data_leakage
from chronorec.events.dataset.reader import Dataset
from chronorec.events.dataset.split import Split, SplitPartition
from chronorec.trainer.run.directory import Run
from chronorec.trainer.run_export import build_measured_bundle
from support import LOCAL_SETTINGS, create_log

ITEM_COUNT, START_TIME = 300, 1_700_000_000
# Enough steps to memorize a small log.
SETTINGS = LOCAL_SETTINGS | {
    "model.dim": 32,
    "model.max_length": 12,
    "model.dropout": 0,
    "loss.negatives": 128,
    "train.max_steps": 120,
    "train.batch_size": 128,
    "train.validate": False,
    "train.final_epochs": 20,
    "evaluation.seen": "keep",
}
SORTED_KINDS = ["sorted", "reversed as text"]
CANDIDATE_COUNTS = {"full": ITEM_COUNT, "sampled": 101, "surge": 100, "timely-item": 101}


def create_random_rows(kind, first_day=0, seed=0):
    """Return three random baskets for each of 300 users. Sorted baskets are large, so an item predicts the next."""
    rng, rows, basket_size = np.random.default_rng(seed), [], 30 if kind in SORTED_KINDS else 4
    for user in range(300):
        for minute in rng.choice(60 * 1440, 3, replace=False):
            items = rng.choice(ITEM_COUNT, basket_size, replace=False)
            items = {"sorted": np.sort(items), "reversed as text": sorted(items, key=str)[::-1]}.get(kind, items)
            rows += [(user, int(item), START_TIME + first_day * 86_400 + 60 * int(minute)) for item in items]
    return {"doubled rows": [row for row in rows for _ in range(2)], "doubled file": rows * 2}.get(kind, rows)


def assert_at_chance(run, split):
    for protocol, candidate_count in CANDIDATE_COUNTS.items():
        scores = chronorec.evaluate(run, protocol=protocol)
        # A basket has several targets, so the full protocol uses recall: the fraction of targets in the top 10.
        actual, chance = scores.metrics["recall@10" if protocol == "full" else "hr@10"], 10 / candidate_count
        assert actual < chance + 3.5 * (chance / scores.cases) ** 0.5, protocol
    if split == "users":
        scores = chronorec.evaluate(run, protocol="comirec")
        assert scores.intervals["recall@20"][0] < 20 / ITEM_COUNT + 0.005


def prepare_dataset(rows, output_directory, split):
    sizes = {"test": 0.4} if split == "users" else {}
    return chronorec.prepare(create_log(rows), output_directory, split=split, **sizes).dataset


@pytest.mark.parametrize("split", ["time", "leave-one-out", "users"])
@pytest.mark.parametrize("kind", ["doubled rows", "doubled file", *SORTED_KINDS])
def test_duplicates_and_sorted_baskets_do_not_leak_targets(tmp_path, split, kind):
    dataset = prepare_dataset(create_random_rows(kind), tmp_path / "data", split)
    assert_at_chance(chronorec.train(dataset, tmp_path / "run", model="sasrec", settings=SETTINGS).run, split)


@pytest.mark.parametrize("split", ["time", "leave-one-out", "users"])
def test_warm_start_is_never_evaluated_on_its_training_events(tmp_path, split):
    def train_warm_start(name, source):
        return chronorec.train(dataset, tmp_path / name, warm_start=source, settings={"train.max_steps": 1}).run

    rows = create_random_rows("plain")
    dataset = prepare_dataset(rows, tmp_path / "data", split)
    run = chronorec.train(dataset, tmp_path / "run", model="sasrec", settings=SETTINGS, final_fit=True).run
    assert_at_chance(run, split)
    from_final = train_warm_start("from-final", run / "final")
    for leaky_run in (from_final, train_warm_start("from-that", from_final)):
        with pytest.raises(UserError, match="may have learnt"):
            chronorec.evaluate(leaky_run)
    # Append few events, so that the test partition would still consist mostly of old ones.
    chronorec.prepare(create_log(create_random_rows("plain", 61, seed=1)[:1200]), dataset, append=True)
    for name, source in {"next": run, "next-from-final": run / "final", "grandchild": from_final}.items():
        assert_at_chance(train_warm_start(name, source), split)


def test_leave_one_out_warm_start_skips_events_that_append_moved_out_of_training(tmp_path):
    rng = np.random.default_rng(0)
    pairs = [(user, int(item), START_TIME + n) for user in range(300) for n, item in enumerate(rng.choice(300, 2), 1)]
    dataset = prepare_dataset(pairs, tmp_path / "data", "leave-one-out")
    run = chronorec.train(dataset, tmp_path / "run", model="sasrec", settings=SETTINGS).run
    chronorec.prepare(create_log([(user, 0, START_TIME) for user in range(200)]), dataset, append=True)
    with pytest.raises(UserError, match="may have learnt"):
        chronorec.evaluate(chronorec.train(dataset, tmp_path / "warm", warm_start=run).run)


@pytest.mark.parametrize(("kind", "split"), [("plain", "leave-one-out"), ("sorted", "time")])
def test_other_timestamp_ties_keep_source_order(tmp_path, kind, split):
    rows = create_random_rows(kind)
    expected = [str(item) for _, item, _ in sorted((row for row in rows if row[0] == 0), key=lambda row: row[2])]
    assert chronorec.inspect(prepare_dataset(rows, tmp_path, split), "0").items == expected


def test_duplicate_event_is_not_counted_as_repeat(tmp_path):
    rows = [("u", "a", 1), ("u", "a", 1), ("u", "b", 1), ("u", "a", 1), ("u", "a", 2), ("u", "a", 2), ("v", "a", 2)]
    assert Dataset(prepare_dataset(rows, tmp_path, "none")).manifest.counts.train_repeats == 1


def test_legacy_dataset_skips_targets_duplicated_in_history(tmp_path):
    rows = [
        *create_random_rows("doubled rows"),
        *((user + 300, item, time) for user, item, time in create_random_rows("plain")),
    ]
    with mock.patch.object(Split, "can_split_ties", False):
        dataset = prepare_dataset(rows, tmp_path / "data", "leave-one-out")
    assert chronorec.evaluate(chronorec.train(dataset, tmp_path / "run", model="popularity").run).cases == 300


def test_leakage_is_detected_in_bundle_warm_started_from_final_fit(tmp_path):
    dataset = prepare_dataset(create_random_rows("plain"), tmp_path / "data", "time")
    run = chronorec.train(dataset, tmp_path / "run", settings=SETTINGS | {"train.max_steps": 1}, final_fit=True).run
    warm_run = chronorec.train(
        dataset, tmp_path / "warm", warm_start=run / "final", settings={"train.max_steps": 1}
    ).run
    clean_manifest, leaky_manifest = (
        build_measured_bundle(Run.open(run_directory)).manifest for run_directory in (run, warm_run)
    )
    assert detect_data_leakage(clean_manifest, Dataset(dataset), SplitPartition.TEST, 0) is None
    assert "has seen events" in detect_data_leakage(leaky_manifest, Dataset(dataset), SplitPartition.TEST, 0)
