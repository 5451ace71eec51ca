"""Smoke tests: each benchmark script runs on a small input."""

import gzip
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

pytestmark = pytest.mark.slow


def run_benchmark(script, *arguments):
    """Run `script`, and return the first word of each unindented output line."""
    command = [sys.executable, Path(__file__).parents[1] / "benchmarks" / script, *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return [line.split()[0] for line in process.stdout.splitlines() if not line.startswith(" ")]


@pytest.mark.parametrize("row", ["sasrec", "hstu", "dien"])  # one for each rival
def test_compare_rivals_prints_the_requested_row(shop_log, row):
    options = ["--rounds=1", "--effort=0.01", "--rows", row]
    assert run_benchmark("compare_rivals.py", shop_log, shop_log, *options) == ["|", "|"]


def test_towers_prints_one_row_per_model(shop_log):
    options = ["--rounds=1", "--seconds=0.01", "--batch-size=8", "--models", "surge", "ticoserec"]
    assert run_benchmark("towers.py", shop_log, *options) == ["Matrix", "|", "|", "|"]


def test_gpu_benchmark_prints_the_requested_rows(shop_log, tmp_path):
    (tmp_path / "amazon").mkdir()
    (tmp_path / "amazon/beauty.csv.gz").write_bytes(gzip.compress(Path(shop_log).read_bytes()))
    (tmp_path / "movielens-1m").mkdir()
    pd.read_csv(shop_log).to_parquet(tmp_path / "movielens-1m/ratings.parquet")
    options = ["--rows", "models", "search", "epoch", "--models=chrono", "--items=2000", "--events=20000"]
    first_words = run_benchmark("gpu.py", tmp_path, *options, "--release", Path(__file__).parents[1])
    assert first_words == ["|", "|", "search:", "epoch:", "evaluate:"]


def test_reproduce_runs_each_experiment_once(shop_log, tmp_path):
    for name in ("beauty", "beauty-ticoserec"):
        (tmp_path / "amazon").mkdir(exist_ok=True)
        (tmp_path / "amazon" / f"{name}.csv.gz").write_bytes(gzip.compress(Path(shop_log).read_bytes()))
    options = [tmp_path, "--work", tmp_path / "work", "--steps=2", "--workers=1", "--studies", "uniformity", "pimi"]
    assert run_benchmark("reproduce.py", *options) == ["uniformity"] * 3 + ["pimi"] * 7
    assert run_benchmark("reproduce.py", *options) == []


def test_scale_runs_every_stage(tmp_path):
    stages = ["synth", "merely-sort", "prepare", "train", "evaluate", "export"]
    assert run_benchmark("scale.py", tmp_path, "--events=20000") == stages


def test_warm_start_prints_both_runs(shop_log):
    assert run_benchmark("warm_start.py", shop_log) == ["scratch", "warm"]


def test_rank_memory_measures_training_and_export():
    assert run_benchmark("rank_memory.py", "--items=2000", "--dim=16", "--ranks", "2") == ["The", "2", "export"]


def test_serving_load_runs_through_a_model_reload():
    assert run_benchmark("serving_load.py", "--items=2000", "--steps=5", "--seconds=0.2")[-1] == "Across"
