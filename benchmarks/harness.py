"""Run implementations alternately, each in a separate process and environment, and compare their medians."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import csv

from chronorec.events.dataset.reader import Dataset
from chronorec.events.jagged import Events

BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent
CHRONOREC = [sys.executable, "-m", "chronorec"]
RIVAL_REQUIREMENTS = {
    "replay": "replay-rec[torch]==0.22.0",
    "rectools": "rectools[torch]==0.19.0",
    "rechub": "torch-rechub==0.9.0",
}
# Every process gets one thread, and an allocator that retains freed pages, which favours the rivals' large temporaries.
ENVIRONMENT = {
    **dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "POLARS_MAX_THREADS", "ARROW_IO_THREADS"], "1"),
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
    "CUDA_VISIBLE_DEVICES": "",
    "MLFLOW_TRACKING_URI": "",
    "CHRONOREC_LOCAL_TRACKING": "off",
    "TQDM_DISABLE": "1",
}
# A child inherits its parent's peak RSS, so a small intermediate process launches and measures the command.
_MEASURE_SCRIPT = """
import json, resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
print(json.dumps({"wall": time.perf_counter() - started, "peak": peak}))
"""

Result = dict[str, Any]


def run_measured(*command: object) -> Result:
    """Run `command`. Return its last output line, if that is JSON, with `wall` (seconds) and `peak` (GiB) added."""
    wrapped_command = [sys.executable, "-Sc", _MEASURE_SCRIPT, *map(str, command)]
    process = subprocess.run(wrapped_command, capture_output=True, text=True, env=os.environ | ENVIRONMENT)
    if process.returncode:
        sys.exit(process.stderr)
    *_, last_line, measurement_line = ["", *process.stdout.splitlines()]
    return (json.loads(last_line) if last_line.startswith("{") else {}) | json.loads(measurement_line)


def get_rival_python(name: str) -> Path:
    """Return the interpreter of the rival's environment, which has older libraries and is installed on first use.

    CHRONOREC_RIVAL_PYTHON overrides it.
    """
    if override := os.environ.get("CHRONOREC_RIVAL_PYTHON"):
        return Path(override)
    environment_directory = BENCHMARKS_DIRECTORY / ".rivals" / name
    if not (environment_directory / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", environment_directory], check=True)
        subprocess.run(
            [environment_directory / "bin/pip", "install", "--quiet", "torch==2.13.0", RIVAL_REQUIREMENTS[name]],
            check=True,
            stdout=sys.stderr,
        )
        (environment_directory / "installed").touch()
    return environment_directory / "bin/python"


def run_rival(name: str, events_path: str, settings: Mapping[str, object]) -> Result:
    return run_measured(
        get_rival_python(name), BENCHMARKS_DIRECTORY / f"rivals/{name}_side.py", events_path, json.dumps(settings)
    )


def export_events(dataset_path: str, csv_path: str) -> int:
    """Write a dataset's events to `csv_path` for a rival, and return the item count."""
    dataset = Dataset(dataset_path)
    events = Events.concatenate(list(dataset.groups))
    csv.write_csv(pa.table({"user": events.users, "item": events.items, "time": events.times}), csv_path)
    return dataset.manifest.item_rows


def run_alternating(round_count: int, *runners: Callable[[], Result]) -> list[list[Result]]:
    """Call the `runners` in turn, `round_count` times, and return one list of results per runner."""
    return [
        list(results) for results in zip(*([runner() for runner in runners] for _ in range(round_count)), strict=True)
    ]


def compute_median(results: list[Result], key: str) -> float:
    return statistics.median(result[key] for result in results)


def format_figure(results: list[Result], key: str) -> str:
    values = [result[key] for result in results]
    median, minimum, maximum = (
        f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        for value in (compute_median(results, key), min(values), max(values))
    )
    return f"{median} ({minimum} to {maximum})" if len(values) > 1 else median


def print_row(
    workload: str, rival: str, key: str, results: list[Result], rival_results: list[Result], higher_is_better: bool
) -> None:
    """Print a row of docs/performance.md. The ratio is above 1 where Chronorec is faster."""
    ratio = (compute_median(results, key) / compute_median(rival_results, key)) ** (1 if higher_is_better else -1)
    peaks = " / ".join(f"{compute_median(runs, 'peak'):.1f}" for runs in (results, rival_results) if "peak" in runs[0])
    figures = f"{format_figure(results, key)} | {format_figure(rival_results, key)}"
    print(f"| {workload} | {rival} | {figures} | {ratio:.2f} | {peaks} |", flush=True)
