"""Measure the tables of docs/gpu.md. Workers start and compile concurrently, and are then timed one at a time."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
from harness import BENCHMARKS_DIRECTORY, CHRONOREC, Result, export_events, get_rival_python

import chronorec
from chronorec.models.registry import MODELS

RELEASE_COMMIT = "a6e67a7"
REPLAY_STEPS = 160
H100_BF16_FLOPS = 989e12  # dense, by NVIDIA's data sheet; the H200's is the same
LOGS = {"beauty": "amazon/beauty.csv.gz", "movielens": "movielens-1m/ratings.parquet"}
MAIN_MODELS = ["chrono", "pimi", "surge", "tiseqrec", "timelyrec", "ticoserec"]
COMPILE_SETTINGS = {"train.compile": True}
ROWS = ["replay", "models", "large", "search", "epoch"]
STEP_KINDS = {"static": "train.static_shapes=true", "dynamic": "train.static_shapes=false train.precision=fp32"}


def configure_sasrec(
    dim: int, max_length: int, batch_size: int, negative_count: int, **model_overrides: int
) -> dict[str, object]:
    model_settings = {"name": "sasrec", "dim": dim, "max_length": max_length, "layers": 2, "heads": 2, "dropout": 0.2}
    settings = {
        f"model.{key}": value for key, value in (model_settings | {"feedforward": dim} | model_overrides).items()
    }
    return settings | {"train.batch_size": batch_size, "loss.negatives": negative_count}


REPLAY_COMPARISON_SETTINGS = {
    "beauty": configure_sasrec(64, 50, 256, 128),
    "movielens": configure_sasrec(128, 200, 128, 1024),
}
LARGE_SETTINGS = configure_sasrec(256, 200, 512, 4096, layers=4, heads=4, feedforward=1024)
# For each target: the blocks' matrices, causal attention over a full window, and the logits. Backward costs double.
LARGE_FLOPS_PER_TARGET = 3 * 2 * (4 * (4 * 256**2 + 2 * 256 * 1024) + 4 * 2 * 100 * 256 + 4096 * 256)


class Benchmark:
    def __init__(self, options: argparse.Namespace, stack: ExitStack) -> None:
        self.options, self.stack = options, stack
        self.workers: dict[str, subprocess.Popen[str]] = {}
        self.results: dict[str, Result] = {}

    def start_worker(self, name: str, *command: object, **environment: str) -> None:
        Path(name).mkdir()
        worker = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.stack.enter_context(Path(name, "stderr").open("w")),  # noqa: SIM115
            text=True,
            cwd=name,
            env=os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "3"} | environment,
        )
        self.workers[name] = self.stack.enter_context(worker)
        self.stack.callback(worker.kill)

    def start_training_worker(self, name: str, dataset: str, settings: Mapping[str, object]) -> None:
        self.start_worker(
            name, sys.executable, BENCHMARKS_DIRECTORY / "gpu_worker.py", "steps", f"../{dataset}", json.dumps(settings)
        )

    def start_workers(self) -> None:
        options, rows = self.options, self.options.rows
        for name, log in LOGS.items():
            chronorec.prepare(options.data / log, name, split="leave-one-out")
        if "large" in rows:  # every window is full, and every item is equally likely
            events = np.arange(options.items * 2 // 401 * 401)
            items = np.random.default_rng(0).permutation(events % options.items)
            log = pa.table({"user_id": events // 401, "item_id": items, "timestamp": events})
            chronorec.prepare(log, "large", split="none")
            self.start_training_worker("large compiled", "large", LARGE_SETTINGS | COMPILE_SETTINGS)
            self.start_training_worker("large captured", "large", LARGE_SETTINGS)
        for name, settings in REPLAY_COMPARISON_SETTINGS.items() if "replay" in rows else ():
            self.start_training_worker(f"{name} compiled", name, settings | COMPILE_SETTINGS)
            self.start_training_worker(f"{name} captured", name, settings)
            replay_settings = settings | {
                "items": export_events(name, f"{name}.csv"),
                "train.max_steps": REPLAY_STEPS,
                "gpu": True,
            }
            script = BENCHMARKS_DIRECTORY / "rivals/replay_side.py"
            self.start_worker(
                f"{name} replay", get_rival_python("replay"), script, f"../{name}.csv", json.dumps(replay_settings)
            )
        for model in options.models if "models" in rows else ():
            settings = {"model.name": model}
            self.start_training_worker(f"{model} captured", "beauty", settings)
            if model in MAIN_MODELS:
                self.start_training_worker(f"{model} compiled", "beauty", settings | COMPILE_SETTINGS)
                command = (
                    sys.executable,
                    BENCHMARKS_DIRECTORY / "rivals/release_side.py",
                    "../beauty",
                    json.dumps(settings),
                )
                self.start_worker(f"{model} release", *command, PYTHONPATH=self.get_release_path())
        if "search" in rows:
            self.start_worker(
                "search", sys.executable, BENCHMARKS_DIRECTORY / "gpu_worker.py", "search", options.items * 17 // 20
            )

    def get_release_path(self) -> str:
        source = self.options.release or Path("release").resolve()
        if not source.exists():
            source.mkdir()
            archive = subprocess.run(
                ["git", "-C", BENCHMARKS_DIRECTORY.parent, "archive", RELEASE_COMMIT], check=True, capture_output=True
            )
            subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
        return os.pathsep.join(filter(None, [str(source / "src"), os.environ.get("PYTHONPATH")]))

    def wait_until_ready(self) -> None:
        for worker in self.workers.values():
            assert worker.stdout
            next((line for line in worker.stdout if line == "ready\n"), None)

    def measure_workers(self) -> None:
        for name, worker in self.workers.items():
            assert worker.stdin and worker.stdout
            if worker.poll() is None:
                print(file=worker.stdin, flush=True)
            if line := next((line for line in worker.stdout if line.startswith("{")), None):
                self.results[name] = json.loads(line)
            if not line or self.results[name].get("static_shapes") is False:
                print(f"{name}: {Path(name, 'stderr').read_text()[-1500:]}", file=sys.stderr, flush=True)

    def prepare_epoch(self) -> None:
        event_count = self.options.events
        size_options = [f"--events={event_count}", f"--users={event_count // 100}", f"--items={event_count // 25}"]
        run_command("synth", "--out=log.parquet", *size_options)
        run_command("prepare", "log.parquet", "--out=shop")

    def measure_epoch(self) -> None:
        self.results["epoch"] = run_command("train", "shop", "--out=run", "--set=train.max_epochs=1")
        self.results["evaluate"] = run_command("evaluate", "run")

    def format_value(
        self, name: str, key: str = "targets_per_second", format_spec: str = ",.0f", unit: float = 1
    ) -> str:
        return format(self.results[name][key] / unit, format_spec) if name in self.results else ""

    def format_rates(self, name: str, rival: str) -> str:
        """Format the rival's rate, then the rate, ratio and GPU busy share of the captured and compiled steps."""
        rival_rate = self.results.get(f"{name} {rival}", {}).get("targets_per_second")
        cells = [self.format_value(f"{name} {rival}")]
        for worker_name in (f"{name} captured", f"{name} compiled"):
            ratio = self.format_value(worker_name, format_spec=".1f", unit=rival_rate) if rival_rate else ""
            cells += [self.format_value(worker_name), ratio, self.format_value(worker_name, "busy_share", ".0%")]
        return " | ".join(cells)

    def print_tables(self) -> None:
        rows = self.options.rows
        for row, rival, names in (("replay", "replay", LOGS), ("models", "release", self.options.models)):
            if row in rows:
                print(f"| Work | {rival} | Captured | Ratio | Busy | Compiled | Ratio | Busy |")
                print(*(f"| {name} | {self.format_rates(name, rival)} |" for name in names), sep="\n")
        for worker_name in ("large captured", "large compiled") if "large" in rows else ():
            peak_share = self.format_value(
                worker_name, format_spec=".1%", unit=H100_BF16_FLOPS / LARGE_FLOPS_PER_TARGET
            )
            print(f"{worker_name}: {self.format_value(worker_name)} targets/s, {peak_share} of an H100's bf16 peak")
        if "search" in rows:
            print(f"search: {self.format_value('search', 'queries_per_second')} queries/s")
        if "epoch" in rows:
            trained, evaluated = self.results["epoch"], self.results["evaluate"]
            case_count, ndcg = evaluated["cases"], evaluated["metrics"]["ndcg@10"]
            print(f"epoch: {trained['wall']:.1f} s, {trained['seconds']:.1f} of them in steps")
            print(f"evaluate: {evaluated['wall']:.1f} s for {case_count:,} cases, with ndcg@10 {ndcg:.3f}")


def compare_accuracy(data_directory: Path, seed_count: int) -> None:
    """Print the test NDCG@10 of `run` with static and dynamic steps. The runs are concurrent, so they are not timed."""

    def run_job(log: str, kind: str, seed: int) -> float:
        settings = (f"--set={setting}" for setting in [*STEP_KINDS[kind].split(), f"seed={seed}"])
        result = run_command(
            "run", str(data_directory / LOGS[log]), f"--out={log}-{kind}-{seed}", *settings, OMP_NUM_THREADS="1"
        )
        assert result["trained"]["static_shapes"] == (kind == "static")
        return result["metrics"]["ndcg@10"]

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = {
            key: [pool.submit(run_job, *key, seed) for seed in range(seed_count)] for key in product(LOGS, STEP_KINDS)
        }
        for (log, kind), futures in jobs.items():
            scores = [future.result() for future in futures]
            print(
                f"{log}, {kind}: {np.mean(scores):.5f}, the mean of", *(f"{score:.5f}" for score in scores), flush=True
            )


def run_command(*arguments: str, **environment: str) -> Result:
    start_time = time.perf_counter()
    process = subprocess.run(
        [*CHRONOREC, *arguments, "--json"], capture_output=True, text=True, env=os.environ | environment
    )
    if process.returncode:
        sys.exit(process.stderr)
    return json.loads(process.stdout) | {"wall": time.perf_counter() - start_time}


def main() -> None:
    def resolve_path(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=resolve_path, help="the directory of public logs")
    parser.add_argument("--rows", nargs="+", choices=[*ROWS, "accuracy"], default=ROWS)
    parser.add_argument("--models", nargs="+", default=[name for name in MODELS if name != "popularity"])
    parser.add_argument(
        "--items", type=int, default=4_000_000, help="item count of the large model; the search uses 85%%"
    )
    parser.add_argument("--events", type=int, default=100_000_000, help="event count of the epoch row")
    parser.add_argument("--seeds", type=int, default=3, help="seed count of the accuracy row")
    parser.add_argument(
        "--release", type=resolve_path, help=f"a checkout of {RELEASE_COMMIT}; default: from git history"
    )
    parser.add_argument("--details", type=resolve_path, help="a JSON file for all results, with the slowest kernels")
    options = parser.parse_args()
    os.environ.update(MLFLOW_TRACKING_URI="", CHRONOREC_LOCAL_TRACKING="off")
    with tempfile.TemporaryDirectory() as directory, chdir(directory), ExitStack() as stack:
        benchmark = Benchmark(options, stack)
        with ThreadPoolExecutor(1) as pool:
            epoch_data_future = pool.submit(benchmark.prepare_epoch if "epoch" in options.rows else bool)
            benchmark.start_workers()
            benchmark.wait_until_ready()
            epoch_data_future.result()
        benchmark.measure_workers()
        if "epoch" in options.rows:
            benchmark.measure_epoch()
        if options.details:
            options.details.write_text(json.dumps(benchmark.results, indent=1))
        benchmark.print_tables()
        if "accuracy" in options.rows:
            compare_accuracy(options.data, options.seeds)
        sys.exit(any(name not in benchmark.results for name in benchmark.workers))


if __name__ == "__main__":
    main()
