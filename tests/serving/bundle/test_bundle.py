import errno
import os
import shutil
import stat
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from mlflow import MlflowClient

import chronorec
from chronorec import UserError
from chronorec.events.dataset.reader import Dataset
from support import SMALL_SETTINGS, create_log, snapshot

SHORT_TRAINING = SMALL_SETTINGS | {"train.max_steps": 40, "train.validate": False}


@pytest.fixture(scope="module")
def log(shop_log):
    return pd.read_csv(shop_log, dtype={"user_id": str, "item_id": str})


@pytest.fixture(scope="module")
def trained_directory(shop, tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    chronorec.train(shop, directory / "run", settings=SHORT_TRAINING)
    chronorec.export(directory / "run", directory / "bundle")
    return directory


@pytest.mark.parametrize(("model", "seen"), [("sasrec", "drop"), ("pimi", "keep"), ("popularity", "drop")])
def test_bundle_recommendations_reproduce_evaluation_metrics(log, tmp_path, model, seen):
    log = log.groupby("user_id").filter(lambda events: len(events) >= 3)
    result = chronorec.run(
        log,
        tmp_path / "out",
        model=model,
        settings=SHORT_TRAINING,
        split="leave-one-out",
        seen=seen,
        shards=3,
        final_fit=False,
    )
    shutil.move(result.exported.bundle, tmp_path / "bundle")
    shutil.rmtree(tmp_path / "out")
    last_events = log.groupby("user_id").tail(1)
    recommendations = chronorec.load(tmp_path / "bundle").recommend(log.drop(last_events.index), top=50)
    ranks = last_events.merge(recommendations)["rank"]
    assert result.metrics["hr@10"] == pytest.approx((ranks <= 10).sum() / len(last_events))
    assert result.metrics["mrr@50"] == pytest.approx((1 / ranks).sum() / len(last_events))
    assert result.metrics["coverage@50"] == recommendations["item_id"].nunique() / result.exported.items
    assert result.exported.index_recall == 1


def test_custom_model_with_all_hooks_is_exported_and_uses_request_time(log, shop, tmp_path):
    chronorec.train(shop, tmp_path / "run", model="support.models.hooked:Hooked", settings=SHORT_TRAINING)
    recommender = chronorec.load(chronorec.export(tmp_path / "run", tmp_path / "bundle").bundle)
    assert recommender.bundle.model.categories.tolist() == Dataset(shop).read_item_categories().tolist()
    history = log[log["user_id"] == "1"]
    morning, evening = (recommender.recommend(history, at=f"2024-07-01 {hour}:00") for hour in (9, 20))
    assert not morning["score"].equals(evening["score"])
    assert morning.equals(recommender.recommend(history, at=1_719_824_400))


def test_ids_zero_and_minus_one_are_trained_and_only_known_ids_are_returned(tmp_path):
    cycle = ["0", "-1", "007", "7"]
    rows = [(user, cycle[(user + step) % 4], step) for user in range(8) for step in range(6)]
    result = chronorec.run(create_log(rows), tmp_path, settings=SHORT_TRAINING | {"train.max_steps": 100}, split="none")
    recommendations = (
        chronorec.load(result.exported.bundle)
        .recommend(create_log([(item, item, 0) for item in cycle]), top=9)
        .to_pandas()
    )
    assert all(sorted(items) == sorted(cycle) for _, items in recommendations.groupby("user_id")["item_id"])
    assert recommendations[recommendations["rank"] == 1]["item_id"].tolist() == [*cycle[1:], cycle[0]]


def test_recommendations_ignore_row_order_unknown_items_and_future_events(log, trained_directory):
    recommender, history = (
        chronorec.load(trained_directory / "bundle"),
        log[log["user_id"] == "2"].drop_duplicates("timestamp"),
    )
    ignored_events = pd.DataFrame(
        {"user_id": "2", "item_id": ["never sold", "1"], "timestamp": [1_710_000_000, 1_750_000_000]}
    )
    shuffled = pd.concat([history, ignored_events]).sample(frac=1, random_state=0)
    assert recommender.recommend(shuffled, at="2025-01-01").equals(recommender.recommend(history))


def test_user_without_known_items_gets_popular_items_with_null_scores(trained_directory, shop):
    dataset = Dataset(shop)
    history = create_log([("new", "never sold", 1_710_000_000), ("old", "1", 1_710_000_000)])
    fallback_row, _, personalized_row, _ = (
        chronorec.load(trained_directory / "bundle").recommend(history, top=2).to_pylist()
    )
    most_popular_item = dataset.read_item_ids()[int(dataset.read_recent_counts().argmax())].as_py()
    assert fallback_row == {"user_id": "new", "rank": 1, "item_id": most_popular_item, "score": None}
    assert personalized_row["user_id"] == "old" and personalized_row["score"] is not None
    assert len(chronorec.load(trained_directory / "bundle").recommend(history[:1], top=2)) == 2


def test_history_is_read_with_read_options_of_training_log(tmp_path):
    rows = [f"{n % 3};{n % 5};{10 + n:02}/03/2024 10:00;{'buy' if n % 7 else 'view'}" for n in range(20)]
    (tmp_path / "log.csv").write_text("\n".join(["who;what;when;kind", *rows]))
    options = {"user": "who", "item": "what", "time": "when", "where": "kind = 'buy'"}
    result = chronorec.run(tmp_path / "log.csv", tmp_path / "out", model="popularity", **options)
    (tmp_path / "history.csv").write_text("who;what;when;kind\na;1;01/04/2024;buy\nb;1;02/04/2024;view\n")
    (tmp_path / "plain.csv").write_text("user_id,item_id,timestamp\nc,1,1711929600\n")
    histories = [tmp_path / "history.csv", tmp_path / "plain.csv"]
    recommendations = chronorec.load(result.exported.bundle).recommend(histories, top=1, at="2024-04-01")
    assert recommendations["user_id"].to_pylist() == ["a", "b", "c"]
    assert recommendations["score"].is_null().to_pylist() == [False, True, False]  # no row of b is selected


@pytest.mark.parametrize("table_type", [pa.table, pl.DataFrame, pd.DataFrame])
def test_result_has_same_table_type_as_history(trained_directory, table_type):
    history = table_type({"user_id": [5], "item_id": [1], "timestamp": [1_710_000_000]})
    recommendations = chronorec.load(trained_directory / "bundle").recommend(history, top=3)
    assert type(recommendations) is type(history) and recommendations.shape == (3, 4)


def test_bundle_has_no_pickles_and_modified_file_is_rejected(trained_directory, shop, tmp_path):
    files = [path for path in (trained_directory / "bundle").rglob("*.*") if path.suffix != ".json"]
    assert {path.suffix for path in files} == {".safetensors", ".parquet", ".faiss"}
    assert {path.suffix for path in shop.rglob("*.*")} == {".json", ".parquet"}
    for index, path in enumerate(files):
        bundle_copy = shutil.copytree(trained_directory / "bundle", tmp_path / str(index))
        (bundle_copy / path.relative_to(trained_directory / "bundle")).write_bytes(path.read_bytes()[:-1] + b"?")
        with pytest.raises(UserError, match=path.name):
            chronorec.load(bundle_copy)


def test_export_replaces_only_bundle_of_same_run(trained_directory, shop, tmp_path):
    chronorec.train(shop, tmp_path / "run", model="popularity")
    original_files = snapshot(trained_directory / "bundle")
    with pytest.raises(UserError, match="another run"):
        chronorec.export(tmp_path / "run", trained_directory / "bundle")
    assert snapshot(trained_directory / "bundle") == original_files
    for shards in (1, 1, 2):
        exported = chronorec.export(tmp_path / "run", tmp_path / "bundle", shards=shards)
    assert {path.name for path in (tmp_path / "bundle").iterdir()} == {"manifest.json", exported.fingerprint}
    assert len(chronorec.load(tmp_path / "bundle").bundle.retrieval.index.shards) == 2


def test_bundle_and_registered_model_respect_umask(trained_directory, tmp_path):
    original_umask = os.umask(0o007)
    try:
        chronorec.export(trained_directory / "run", tmp_path / "bundle")
        chronorec.promote(trained_directory / "run", "group-readable", force=True)
    finally:
        os.umask(original_umask)
    model = MlflowClient().get_model_version("group-readable", "1").source.removeprefix("file://")
    for directory in (tmp_path / "bundle", Path(model)):
        modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in directory.rglob("*")}
        assert modes == {(True, 0o770), (False, 0o660)}


def test_unreadable_bundle_file_error_suggests_chmod(trained_directory, monkeypatch):
    read_bytes = Path.read_bytes

    def deny_safetensors(path):  # file modes do not restrict root, who may be running the tests
        if path.suffix == ".safetensors":
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", deny_safetensors)
    with pytest.raises(UserError, match=rf"tower.safetensors is not readable by uid {os.getuid()}.*chmod -R"):
        chronorec.load(trained_directory / "bundle")
