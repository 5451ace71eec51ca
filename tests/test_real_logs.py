"""Default settings on public logs, which docs/development.md lists."""

import os
from pathlib import Path

import pytest

import chronorec

pytestmark = pytest.mark.slow
DATA_DIRECTORY = Path(os.environ.get("CHRONOREC_DATA", "data")).resolve()


def require_log(name):
    if not (DATA_DIRECTORY / name).exists():
        pytest.skip(f"{DATA_DIRECTORY / name} does not exist; set CHRONOREC_DATA")
    return DATA_DIRECTORY / name


def run_on_log(name, output_directory, **options):
    return chronorec.run(require_log(name), output_directory, final_fit=False, **options)


@pytest.mark.parametrize(
    ("name", "options", "rows", "dropped"),
    [
        ("amazon/sports.csv.gz", {}, 296_337, {}),
        ("movielens-small/ratings.csv", {"items": DATA_DIRECTORY / "movielens-small/movies.csv"}, 100_836, {}),
        ("online-retail/online-retail.csv.gz", {}, 541_909, {"no user": 135_080}),
        ("taobao/UserBehavior.csv.gz", {"format": "taobao"}, 84_476, {"incomplete line": 1}),
        ("diginetica/train-item-views.csv", {"user": "session_id"}, 12_391, {}),
    ],
)
def test_prepare_counts_rows_of_public_logs(tmp_path, name, options, rows, dropped):
    prepared = chronorec.prepare(require_log(name), tmp_path, **options)
    assert (prepared.rows_read, prepared.dropped) == (rows, dropped)


def test_sasrec_reaches_expected_ndcg_on_beauty(tmp_path):
    result = run_on_log("amazon/beauty.csv.gz", tmp_path, model="sasrec", split="leave-one-out")
    assert (result.evaluated.users, result.evaluated.seen) == (22_363, "drop")
    assert result.metrics["ndcg@10"] >= 0.050


def test_default_model_reaches_expected_ndcg_on_beauty(tmp_path):
    result = run_on_log("amazon/beauty.csv.gz", tmp_path, split="leave-one-out", settings={"train.max_epochs": 8})
    assert result.trained.model == "chrono" and result.metrics["ndcg@10"] >= 0.062


def test_static_step_matches_dynamic_step_ndcg_on_beauty(tmp_path):
    static, dynamic = (
        run_on_log(
            "amazon/beauty.csv.gz",
            tmp_path / str(is_static),
            settings={"train.static_shapes": is_static, "train.max_epochs": 3},
        )
        for is_static in (True, False)
    )
    assert static.trained.static_shapes and static.metrics["ndcg@10"] == pytest.approx(
        dynamic.metrics["ndcg@10"], rel=0.02
    )


def test_pimi_beats_popularity_on_beauty(tmp_path):
    result = run_on_log("amazon/beauty.csv.gz", tmp_path, model="pimi", split="leave-one-out")
    assert result.metrics["ndcg@10"] >= 3 * result.baseline["ndcg@10"]


@pytest.mark.parametrize(
    ("name", "seen"), [("movielens-small/ratings.csv", "drop"), ("online-retail/online-retail.csv.gz", "keep")]
)
def test_default_model_beats_popularity_under_time_split(tmp_path, name, seen):
    result = run_on_log(name, tmp_path)
    assert result.evaluated.seen == seen and result.metrics["ndcg@10"] > result.baseline["ndcg@10"]
