import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from unittest import mock

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import chronorec
from chronorec import UserError
from chronorec.events.schema import ReadOptions
from chronorec.serving.inference import history_reader
from chronorec.serving.inference.retrieval import Retrieval
from support import LOCAL_SETTINGS, SMALL_SETTINGS, cli, cli_json, create_log

SHORT_TRAINING = SMALL_SETTINGS | {"train.max_steps": 40, "train.validate": False}
NOW = 1_720_000_000


@pytest.fixture(scope="module")
def log(shop_log):
    return pd.read_csv(shop_log, dtype={"user_id": str, "item_id": str})


@pytest.fixture(scope="module")
def directory(shop, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    for model in ("comirec-sa", "timelyrec"):
        chronorec.train(shop, directory / f"{model}-run", model=model, settings=SHORT_TRAINING | {"loss.negatives": 8})
        chronorec.export(directory / f"{model}-run", directory / model)
    return directory


@pytest.fixture(scope="module")
def retriever(directory):
    return chronorec.load(directory / "comirec-sa")


event_strategy = st.tuples(st.sampled_from(["a", "007", " b"]), st.integers(0, 330), st.integers(NOW - 9, NOW + 2))


@given(st.lists(event_strategy, min_size=1, max_size=30), st.sampled_from([None, NOW]))
def test_fast_path_matches_duckdb_reader(retriever, rows, at):
    history = create_log(rows)
    assert retriever._reader._read_fast_path(history, at)
    assert retriever.recommend(history, at=at).equals(retriever.recommend(history, at=at, time="timestamp"))


def read_times(times, at=None, **options):
    """Return the event times and the request time that a reader in Europe/Paris parses from one user's history."""
    reader = history_reader.HistoryReader(ReadOptions(), "Europe/Paris", NOW * 10**9)
    history = [{"item_id": "1", "timestamp": time} for time in times]
    (batch,) = reader.read_requests(history, at, ReadOptions(**options), Counter())
    return batch.requests.events.times.tolist(), int(batch.requests.times[0])


@pytest.mark.parametrize(
    ("time", "nanoseconds"),
    [
        (NOW * 10**3 + 5, 5_000_000),
        (NOW * 10**6 + 5, 5000),
        (NOW * 10**9 + 5, 5),
        (str(NOW * 10**3 + 5), 5_000_000),
        (NOW + 0.25, 250_000_000),
        ("2024-07-03T09:46:40.000000005Z", 5),
        ("2024-07-03 11:46:40", 0),
        (datetime.fromtimestamp(NOW, UTC), 0),
    ],
)
def test_regular_times_are_read_exactly_without_opening_a_database(monkeypatch, time, nanoseconds):
    instant = NOW * 10**9 + nanoseconds
    assert read_times([time], at=time, columns={"time": "timestamp"}) == ([instant], instant)  # the DuckDB reader
    monkeypatch.setattr(history_reader, "connect_duckdb", mock.Mock(side_effect=AssertionError))
    assert read_times([time, time], at=time) == ([instant, instant], instant)
    assert read_times([], at=time) == ([], instant)


@pytest.mark.parametrize("irregular_time", [NOW, "noon", "2024-07-03\n2024-07-04", "it's", "2024-13-45", "nan"])
def test_irregular_times_fall_back_to_duckdb_reader(irregular_time):
    for times in ([NOW * 1000, irregular_time], ["2024-07-03", irregular_time], [irregular_time, "2024-07-03"]):
        with pytest.raises(UserError, match="times"):
            read_times(times)


def test_allow_list_indexing_does_not_block_concurrent_requests(retriever, monkeypatch):
    history, build_from_model = [{"item_id": "1", "timestamp": NOW}], Retrieval.build_from_model
    barrier = threading.Barrier(2, timeout=30)

    def build_after_barrier(*arguments):
        barrier.wait()
        return build_from_model(*arguments)

    monkeypatch.setattr(Retrieval, "build_from_model", build_after_barrier)
    with ThreadPoolExecutor(2) as pool:
        recommendations = pool.map(lambda item: retriever.recommend(history, allow=[item])["item_id"].to_pylist(), "23")
        assert list(recommendations) == [["2"], ["3"]]


@pytest.mark.parametrize(
    "command", ["recommend comirec-sa", "explain comirec-sa --user=2", "when timelyrec --user=2 --item=1"]
)
def test_memory_option_limits_history_database(directory, shop_log, capsys, monkeypatch, command):
    name, bundle, *options = command.split()
    monkeypatch.setattr(history_reader, "connect_duckdb", connect := mock.Mock(wraps=history_reader.connect_duckdb))
    assert cli(capsys, name, directory / bundle, "--history", shop_log, *options, "--memory=2GB")[0] == 0
    assert connect.call_args.args[2] == "2GB"


def test_recommendations_are_independent_of_batch_size(retriever, log, monkeypatch):
    shuffled = log.sample(frac=1, random_state=0)
    expected = retriever.recommend(shuffled, top=3)
    monkeypatch.setattr(history_reader, "EVENTS_PER_BATCH", 100)
    actual = retriever.recommend(shuffled, top=3)
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4)
    assert expected["user_id"].unique().tolist() == shuffled["user_id"].unique().tolist()


@pytest.mark.parametrize("name", ["comirec-sa", "timelyrec"])
def test_allow_and_block_lists_filter_the_full_ranking(directory, log, name):
    recommender = chronorec.load(directory / name)
    history = pd.concat(
        [log[log["user_id"] == "1"], pd.DataFrame([{"user_id": "new", "item_id": "?", "timestamp": NOW}])]
    )
    full_ranking = recommender.recommend(history, top=400, at=NOW, seen="drop")
    even_ids, multiples_of_three = [str(n) for n in range(0, 400, 2)], list(range(0, 400, 3))
    for allow, block in ((even_ids, None), (None, multiples_of_three), (even_ids, multiples_of_three)):
        ids = full_ranking["item_id"]
        expected = full_ranking[ids.isin(allow or ids) & ~ids.isin(map(str, block or []))].groupby("user_id").head(7)
        actual = recommender.recommend(history, top=7, at=NOW, seen="drop", allow=allow, block=block)
        assert actual["item_id"].tolist() == expected["item_id"].tolist() and len(actual) == 14
    with pytest.raises(UserError, match="No allowed item"):
        recommender.recommend(history, allow=["?"])


@pytest.mark.parametrize(
    "text",
    ["1\n2\n", "\ufeffitem_id\r\n1\r\n\r\n 2 \r\n", '"1"\n"2"', "name;Item ID\nsoap;1\nsalt;2\n", "1\n2\nunknown\n"],
)
def test_allow_list_file_is_read_in_common_formats(directory, shop_log, tmp_path, capsys, text):
    (tmp_path / "items.csv").write_text(text)
    arguments = ["recommend", directory / "comirec-sa", "--history", shop_log, "--seen=keep"]
    allowed = cli_json(capsys, *arguments, "--allow", tmp_path / "items.csv")["recommendations"]
    assert {row["item_id"] for row in allowed} == {"1", "2"}


def test_empty_history_gets_recently_popular_items(tmp_path, capsys):
    rows = [(n, "classic", NOW + n) for n in range(60)] + [(n, "novelty", NOW + 100 + n) for n in range(20)]
    chronorec.run(create_log(rows), tmp_path / "out", model="popularity", split="none")
    for text, user in (("", "anonymous"), ("ada,,\n", "ada")):
        (tmp_path / "history.csv").write_text("user_id,item_id,timestamp\n" + text)
        _, stdout, stderr = cli(capsys, "recommend", tmp_path / "out/bundle", "--history", tmp_path / "history.csv")
        assert stdout.splitlines()[1:] == [f"{user},1,novelty,", f"{user},2,classic,"] and "popular" in stderr
    assert chronorec.load(tmp_path / "out/bundle").recommend([])["item_id"] == pa.chunked_array(
        [["novelty", "classic"]]
    )


def test_interests_partition_history_and_cover_recommendations(directory, retriever, log, shop_log, capsys):
    explanation = cli_json(capsys, "explain", directory / "comirec-sa", "--history", shop_log, "--user=2", "--top=5")
    assert explanation == json.loads(retriever.explain(log, 2).model_dump_json()) and len(explanation["interests"]) == 4
    history = log[log["user_id"] == "2"]
    assigned_items = [item["item_id"] for interest in explanation["interests"] for item in interest["history"]]
    assert len(assigned_items) == len(set(assigned_items)) > 1 and set(assigned_items) <= set(history["item_id"])
    retrieved = {item["item_id"] for interest in explanation["interests"] for item in interest["retrieves"]}
    assert set(retriever.recommend(history, top=5)["item_id"]) <= retrieved


def test_best_times_are_ranked_by_item_score(directory, log, shop_log, capsys):
    arguments = ["when", directory / "timelyrec", "--history", shop_log, "--user=2", "--item=1", f"--at={NOW}"]
    scored_times = cli_json(capsys, *arguments, "--days=1", "--top=99")["moments"]
    assert sorted(scored_time["timestamp"] for scored_time in scored_times) == [
        (NOW // 3600 + n) * 3600 for n in range(1, 25)
    ]
    ranker, history = chronorec.load(directory / "timelyrec"), log[(log["user_id"] == "2") & (log["timestamp"] <= NOW)]
    for scored_time in (scored_times[0], scored_times[-1]):
        (score,) = ranker.recommend(history, at=scored_time["timestamp"], allow=[1], seen="keep")["score"]
        assert score == pytest.approx(scored_time["score"], abs=1e-4)
    assert (
        scored_times[0]["score"] > scored_times[-1]["score"]
        and scored_times[0]["weekday"] in cli(capsys, *arguments, "--days=1")[1]
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("when comirec-sa --user=2 --item=1", "timelyrec"),
        ("when timelyrec --user=2 --item=01", "does not know the item"),
        ("explain timelyrec --user=2", "ranker"),
        ("explain comirec-sa", "several users"),
        ("explain comirec-sa --user=nobody", "no user 'nobody'"),
    ],
)
def test_invalid_explain_or_when_request_is_rejected(directory, shop_log, capsys, command, message):
    name, bundle, *options = command.split()
    exit_code, _, stderr = cli(capsys, name, directory / bundle, "--history", shop_log, *options)
    assert exit_code == 2 and message in stderr


def test_rerank_evaluation_matches_served_recommendations(log, tmp_path):
    log = log.groupby("user_id").filter(lambda events: len(events) >= 3)
    settings, options = (
        LOCAL_SETTINGS | {"train.max_steps": 20, "train.validate": False},
        {"split": "leave-one-out", "seen": "drop"},
    )
    for model in ("sasrec", "din"):
        chronorec.run(log, tmp_path / model, model=model, settings=settings, final_fit=model == "din", **options)
    with pytest.raises(UserError, match="cannot be scored fairly"):
        chronorec.evaluate(tmp_path / "sasrec/run", rerank=tmp_path / "din/bundle")  # trained on the test events
    scores = chronorec.evaluate(tmp_path / "sasrec/run", rerank=tmp_path / "din/run")
    measured_result = chronorec.train(tmp_path / "din/dataset", tmp_path / "again", model="din", settings=settings)
    ranker, last_events = (
        chronorec.load(chronorec.export(measured_result.run, tmp_path / "ranker").bundle),
        log.groupby("user_id").tail(1),
    )
    recommendations = chronorec.load(tmp_path / "sasrec/bundle").recommend(
        log.drop(last_events.index), top=50, rerank=ranker
    )
    assert scores.model == "sasrec+din"
    assert scores.metrics["mrr@50"] == pytest.approx(
        (1 / last_events.merge(recommendations)["rank"]).sum() / len(last_events)
    )
