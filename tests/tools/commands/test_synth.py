import pandas as pd
import pytest

import chronorec
from chronorec.events import synthetic


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    result = chronorec.synth(tmp_path_factory.mktemp("synth") / "log.parquet", events=60_000, users=1000, items=2000)
    log = pd.read_parquet(result.log)
    return log.assign(datetime=pd.to_datetime(log["timestamp"], unit="s"))


@pytest.mark.parametrize("name", ["log.csv", "log.csv.gz", "log.parquet"])
def test_chunks_sum_to_requested_counts(tmp_path, monkeypatch, name):
    monkeypatch.setattr(synthetic, "_CHUNK_EVENT_COUNT", 700)
    prepared = chronorec.prepare(
        chronorec.synth(tmp_path / name, events=5003, users=97, items=31).log, tmp_path / "data"
    )
    assert (prepared.events, prepared.users, prepared.items) == (5003, 97, 31)


def test_seed_determines_log(tmp_path):
    logs = [chronorec.synth(tmp_path / f"{n}.csv", 500, seed=seed).log.read_text() for n, seed in enumerate([1, 1, 2])]
    assert logs[0] == logs[1] != logs[2]


def test_item_popularity_has_long_tail(log):
    counts = log["item_id"].value_counts()
    assert counts[:200].sum() > 0.4 * len(log) and (counts <= 10).sum() > 500


def test_users_have_few_categories_and_preferred_hour(log):
    assert log.groupby("user_id")["category"].nunique().max() <= 4
    assert log["datetime"].dt.hour.groupby(log["user_id"]).std().mean() < 1.5 < log["datetime"].dt.hour.std()


def test_weekends_use_separate_interest(log):
    is_weekend = log["datetime"].dt.day_of_week >= 5
    category_counts = [log[mask].groupby("user_id")["category"].nunique().mean() for mask in (is_weekend, ~is_weekend)]
    assert category_counts[0] < 1.5 < category_counts[1]


def test_repeat_gaps_match_periods(log):
    days = (log["timestamp"] // 86_400).groupby([log["user_id"], log["item_id"]]).diff()
    assert set(days[days > 0].value_counts().index[:3]) == {7, 14, 28}
