"""Measure each stage's time and peak memory on a synthetic log shaped like Taobao's. See docs/performance.md."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

CHRONOREC = [sys.executable, "-m", "chronorec"]
# Validation is disabled and few users are evaluated, since exact search of millions of items is slow on a CPU.
SETTINGS = ["train.max_epochs=1", "train.validate=false", "evaluation.max_events=3000"]
SMALL_SASREC = ["model.name=sasrec", "model.layers=1", "model.dropout=0", "loss.negatives=128"]
SORT_ONLY_SCRIPT = """
import duckdb
duckdb.sql('''SET memory_limit = '4GB'; SET enable_progress_bar = false;
    COPY (FROM 'log.csv' ORDER BY user_id, timestamp) TO 'sorted.parquet' ''')
print('{}')
"""


def measure_stage(stage: str, command: list[str], directory: Path) -> dict[str, Any]:
    """Run `command`, print its wall time and the peak memory of its largest process, and return its JSON output."""
    start_time = time.perf_counter()
    job = subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, env=os.environ | {"MLFLOW_TRACKING_URI": ""})
    assert job.stdout
    stdout = job.stdout.read()
    _, status, usage = os.wait4(job.pid, 0)
    if status:
        sys.exit(f"{stage} failed")
    print(f"{stage:12}{time.perf_counter() - start_time:8.1f} s{usage.ru_maxrss / 2**20:7.2f} GiB", flush=True)
    return json.loads(stdout)


def main() -> None:
    stages = ["synth", "merely-sort", "prepare", "train", "evaluate", "export"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="an empty directory with 150 bytes free per event")
    parser.add_argument("--events", type=int, default=100_000_000)
    parser.add_argument("--stages", nargs="+", choices=stages, default=stages)
    parser.add_argument("--categories", action="store_true", help="also read the category column")
    parser.add_argument("--steps", type=int, help="train for fewer steps than an epoch has")
    parser.add_argument("--model", help="train this model with its defaults, instead of a one-block sasrec")
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    size_options = [f"--events={options.events}", f"--users={options.events // 100}", f"--items={options.events // 25}"]
    settings = SETTINGS + [f"train.max_steps={options.steps}"] * bool(options.steps)
    settings += [f"model.name={options.model}"] if options.model else SMALL_SASREC
    arguments = {
        "synth": ["--out=log.csv", *size_options],
        "prepare": ["log.csv", "--out=dataset", *["--category=category"] * options.categories],
        "train": ["dataset", "--out=run", "--nproc=2", *(f"--set={setting}" for setting in settings)],
        "evaluate": ["run", "--nproc=2"],
        "export": ["run", "--out=bundle"],
    }
    reported_keys = ["users", "items", "targets", "targets_per_second", "input_wait_share", "cases", "index_recall"]
    reported_keys += ["metrics", "baseline"]
    for stage in options.stages:
        command = (
            [*CHRONOREC, stage, *arguments[stage], "--json"]
            if stage in arguments
            else [sys.executable, "-c", SORT_ONLY_SCRIPT]
        )
        result = measure_stage(stage, command, options.directory)
        reported_values = {
            key: result[key]["ndcg@10"] if isinstance(result[key], dict) else result[key]
            for key in reported_keys
            if key in result
        }
        print(" " * 12, ", ".join(f"{key} {round(value, 4):,}" for key, value in reported_values.items()), flush=True)


if __name__ == "__main__":
    main()
