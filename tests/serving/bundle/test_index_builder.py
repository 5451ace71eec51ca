import faiss
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import chronorec
from chronorec import UserError
from chronorec.embeddings.backends.checkpoint import CheckpointTables
from chronorec.serving.bundle import index_builder, writer
from support import SMALL_SETTINGS


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    result = chronorec.synth(tmp_path_factory.mktemp("wide") / "log.csv", events=60_000, users=1500, items=20_000)
    return pd.read_csv(result.log, dtype={"user_id": str, "item_id": str})


@pytest.fixture(scope="module")
def run(log, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wide")
    chronorec.prepare(log, directory / "dataset", split="none")
    return chronorec.train(
        directory / "dataset", directory / "run", settings=SMALL_SETTINGS | {"train.max_steps": 60}
    ).run


@pytest.fixture(scope="module")
def exact_export(run, tmp_path_factory):
    return chronorec.export(run, tmp_path_factory.mktemp("exact"))


@pytest.mark.parametrize(("index", "shards"), [(None, 1), ("IVF32,Flat", 3), ("IVF32_HNSW8,Flat", 1), ("HNSW64", 2)])
def test_approximate_index_is_tuned_to_target_recall(log, run, exact_export, tmp_path, monkeypatch, index, shards):
    monkeypatch.setattr(index_builder, "MAX_EXACT_ITEMS", 5000)
    exported = chronorec.export(run, tmp_path, index=index, shards=shards)
    assert exact_export.index == "Flat" != exported.index and exported.search_effort and exported.index_recall >= 0.95
    expected, actual = (
        chronorec.load(export_result.bundle).recommend(log, top=50, seen="keep")
        for export_result in (exact_export, exported)
    )
    assert len(expected.merge(actual, on=["user_id", "item_id"])) / len(expected) == pytest.approx(
        exported.index_recall, abs=0.02
    )


@pytest.mark.parametrize("factory", ["IVF64,Flat", "IVF64,SQ8"])
def test_high_norm_vectors_are_found_by_scanning_small_fraction_of_index(factory):
    rng = np.random.default_rng(0)
    vectors, queries = (rng.standard_normal((rows, 16), dtype=np.float32) for rows in (20_000, 100))
    vectors[1000:] *= 0.1
    built_shard = index_builder.build_shard(factory, np.arange(len(vectors)), vectors)
    shard = index_builder.set_search_parameters(
        faiss.deserialize_index(faiss.serialize_index(built_shard)), "nprobe=16"
    )
    faiss.cvar.indexIVF_stats.reset()
    best_items = shard.search(queries, 1)[1][:, 0]
    assert (best_items == (queries @ vectors.T).argmax(1)).mean() > 0.9
    assert faiss.cvar.indexIVF_stats.ndis < 0.1 * len(queries) * len(vectors)


def test_list_is_complete_when_probed_clusters_have_too_few_items(log, run, tmp_path):
    recommender = chronorec.load(chronorec.export(run, tmp_path, index="IVF64,Flat").bundle)
    index_builder.set_search_parameters(recommender.bundle.retrieval.index.shards[0], "nprobe=1")
    recommendations = recommender.recommend(log[log["user_id"] == "1"], top=3000)
    assert recommendations["item_id"].nunique() == 3000 and recommendations["score"].is_monotonic_decreasing


@pytest.mark.parametrize("index", ["PQ8x4,RFlat", "IVF16,PQ8x4,Refine(SQ8)"])
def test_refine_factor_is_tuned_and_applied_on_load(log, run, exact_export, tmp_path, index):
    exported, history = chronorec.export(run, tmp_path, index=index), log[log["user_id"].astype(int) <= 300]
    settings = dict(setting.split("=") for setting in exported.search_effort.split(","))
    assert 1 < int(settings["k_factor_rf"]) < 64 and exported.index_recall >= 0.95
    expected, actual = (
        chronorec.load(export_result.bundle).recommend(history, top=50, seen="keep")
        for export_result in (exact_export, exported)
    )
    assert len(expected.merge(actual, on=["user_id", "item_id"])) / len(expected) >= 0.95


def test_index_below_target_recall_reports_measured_recall(run, tmp_path):
    assert 0 < chronorec.export(run, tmp_path, index="PQ2x4").index_recall < 0.95


@pytest.mark.parametrize(
    ("index", "message"), [("IVF-lots", "not a valid Faiss factory"), ("IVF99999,Flat", "cannot be built")]
)
def test_invalid_index_is_rejected_without_writing_output(run, tmp_path, index, message):
    with pytest.raises(UserError, match=message):
        chronorec.export(run, tmp_path / "bundle", index=index)
    assert not (tmp_path / "bundle").exists()


def test_parquet_vectors_reproduce_scores(log, exact_export):
    items = pq.read_table(exact_export.bundle / exact_export.fingerprint / "items-00000.parquet")
    vectors = dict(zip(items["id"].to_pylist(), items["vector"].to_pylist(), strict=True))
    recommendations = chronorec.load(exact_export.bundle).recommend(log[log["user_id"] == "1"], top=100)
    item_vectors = np.array([vectors[id] for id in recommendations["item_id"]])
    query = np.linalg.lstsq(item_vectors, recommendations["score"], rcond=None)[0]  # 100 scores, and only 16 unknowns
    np.testing.assert_allclose(item_vectors @ query, recommendations["score"], atol=1e-4)


def test_export_reads_tables_in_chunks(run, exact_export, tmp_path, monkeypatch):
    sizes, read_rows = [], CheckpointTables.read_rows
    monkeypatch.setattr(
        CheckpointTables, "read_rows", lambda self, table, ids: (sizes.append(len(ids)), read_rows(self, table, ids))[1]
    )
    monkeypatch.setattr(writer, "TABLE_FILE_ROWS", 1000)
    chronorec.export(run, tmp_path, shards=4)
    assert max(sizes) <= exact_export.items // 3
