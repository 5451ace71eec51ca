"""Compare each pipeline stage with the fastest rival library for that stage. See docs/performance.md."""

import argparse
import sys
import tempfile
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from harness import CHRONOREC, Result, export_events, print_row, run_alternating, run_measured, run_rival

import chronorec

RATE_KEY = "targets_per_second"
COMMON_SETTINGS = {"model.dim": 64, "model.max_length": 50, "loss.negatives": 128, "train.batch_size": 256}
HSTU = COMMON_SETTINGS | {"model.name": "hstu", "model.layers": 2, "model.heads": 2, "model.dropout": 0.2}
SASREC = HSTU | {"model.name": "sasrec", "model.feedforward": 64}
TARGET_NDCG = 0.05
BEST_CHRONOREC_SETTINGS = {
    "model.name": "chrono",
    "model.dim": 64,
    "model.request_time": False,
}  # RePlay has no request time
BEST_REPLAY_SETTINGS = SASREC | {"loss.negatives": 1024, "model.dropout": 0.5, "train.learning_rate": 0.003}
BULK_RECOMMEND_SCRIPT = """
import json, time, chronorec
recommender = chronorec.load("bundle")
started = time.perf_counter()
recommender.recommend("short.csv", user="user", item="item", time="time", seen="drop")
print(json.dumps({"ranking": time.perf_counter() - started}))
"""


class ComparisonSuite:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.round_count, self.prepare_dataset = options, options.rounds, cache(self._prepare_dataset)

    def _prepare_dataset(self, name: str) -> int:
        """Prepare the log `name`, export the same events for the rivals, and return the item count."""
        if name == "wide":  # histories as short as Beauty's; every item occurs
            items = np.random.default_rng(0).permutation(
                np.resize(np.arange(self.options.items), self.options.items * 3 // 2)
            )
            log = pa.table(
                {"user_id": np.arange(len(items)) // 9, "item_id": items, "timestamp": np.arange(len(items))}
            )
        else:
            log = getattr(self.options, name)
        return export_events(str(chronorec.prepare(log, name, split="leave-one-out").dataset), f"{name}.csv")

    def scale_steps(self, step_count: int) -> dict[str, int]:
        return {"train.max_steps": max(round(step_count * self.options.effort), 3)}

    def train_chronorec(self, log: str, settings: Mapping[str, object], step_count: int, *options: str) -> Result:
        self.prepare_dataset(log)
        set_options = (
            f"--set={key}={value}"
            for key, value in ({"train.validate": False} | settings | self.scale_steps(step_count)).items()
        )
        return run_measured(*CHRONOREC, "train", log, f"--out=run-{uuid.uuid4().hex}", "--json", *set_options, *options)

    def train_rival(self, rival: str, log: str, settings: Mapping[str, object], step_count: int) -> Result:
        return run_rival(
            rival, f"{log}.csv", {"items": self.prepare_dataset(log), **settings, **self.scale_steps(step_count)}
        )

    def compare_training(
        self, workload: str, rival: str, log: str, settings: Mapping[str, object], step_counts: tuple[int, int]
    ) -> None:
        runners = (
            partial(self.train_chronorec, log, settings, step_counts[0]),
            partial(self.train_rival, rival, log, settings, step_counts[1]),
        )
        print_row(
            f"{workload}, targets/s",
            rival,
            RATE_KEY,
            *run_alternating(self.round_count, *runners),
            higher_is_better=True,
        )

    def compare_large_catalogue(self) -> None:
        runners = [partial(self.train_chronorec, log, SASREC, 200) for log in ("wide", "short")]
        large_results, small_results, replay_results = run_alternating(
            self.round_count, *runners, partial(self.train_rival, "replay", "wide", SASREC, 6)
        )
        workload = f"`sasrec`, {self.options.items:,} items, targets/s"
        print_row(workload, "replay", RATE_KEY, large_results, replay_results, higher_is_better=True)
        print_row(workload, "itself on short histories", RATE_KEY, large_results, small_results, higher_is_better=True)

    def compare_ranking(self) -> None:
        run = self.train_chronorec("short", SASREC, 200)["run"]
        run_measured(*CHRONOREC, "export", run, "--out=bundle")

        def run_evaluation() -> Result:
            result = run_measured(*CHRONOREC, "evaluate", run, "--json")
            return result | {"ranking": result["seconds"]}

        run_replay = partial(self.train_rival, "replay", "short", SASREC | {"rank": True}, 3)
        evaluate_results, bulk_results, replay_results = run_alternating(
            self.round_count,
            run_evaluation,
            partial(run_measured, sys.executable, "-c", BULK_RECOMMEND_SCRIPT),
            run_replay,
        )
        print_row(
            "Full-ranking evaluation, s", "replay", "ranking", evaluate_results, replay_results, higher_is_better=False
        )
        print_row("Bulk `recommend`, s", "replay", "ranking", bulk_results, replay_results, higher_is_better=False)

    def compare_two_ranks(self, window_count: int) -> None:
        self.prepare_dataset("short")
        job_settings, step_count = SASREC | {"train.batch_size": window_count}, 50_000 // window_count

        def run_independent_jobs() -> Result:
            with ThreadPoolExecutor(2) as pool:
                results = list(pool.map(lambda _: self.train_chronorec("short", job_settings, step_count), range(2)))
            return results[0] | {RATE_KEY: sum(result[RATE_KEY] for result in results)}

        run_distributed_job = partial(
            self.train_chronorec, "short", SASREC | {"train.batch_size": 2 * window_count}, step_count, "--nproc=2"
        )
        workload = f"2 ranks of {window_count:,} windows, targets/s"
        print_row(
            workload,
            "two jobs at once",
            RATE_KEY,
            *run_alternating(self.round_count, run_distributed_job, run_independent_jobs),
            higher_is_better=True,
        )

    def compare_startup(self) -> None:
        runners = (
            partial(run_measured, *CHRONOREC, "--help"),
            partial(run_measured, sys.executable, "-c", "import torch"),
        )
        print_row(
            "`--help`, s",
            "`import torch`",
            "wall",
            *run_alternating(self.round_count, *runners),
            higher_is_better=False,
        )

    def compare_time_to_accuracy(self) -> None:
        """Compare the training time up to the first epoch whose test NDCG@10 reaches the target, in one round."""
        self.prepare_dataset("short")
        target_ndcg, result = TARGET_NDCG * min(self.options.effort, 1), {"ndcg": -1.0}
        set_options = [
            f"--set={key}={value}" for key, value in (BEST_CHRONOREC_SETTINGS | {"train.validate": False}).items()
        ]
        for epoch_count in range(self.options.first_looks[0], 60):
            trained = run_measured(
                *CHRONOREC,
                "train",
                "short",
                "--out=best",
                "--json",
                *set_options,
                f"--set=train.max_epochs={epoch_count}",
            )
            ndcg = run_measured(*CHRONOREC, "evaluate", "best", "--json")["metrics"]["ndcg@10"]
            result = trained | {"ndcg": ndcg}
            if ndcg >= target_ndcg:
                break
        replay_result = self.train_rival(
            "replay",
            "short",
            BEST_REPLAY_SETTINGS | {"goal": target_ndcg, "first_look": self.options.first_looks[1]},
            5000,
        )
        workload = f"Training to NDCG@10 of {result['ndcg']:.4f} / {replay_result.get('ndcg', 0):.4f}, s"
        print(f"Epochs: {result['epochs']:.0f} / {replay_result.get('epochs')}", file=sys.stderr)
        print_row(workload, "replay", "seconds", [result], [replay_result], higher_is_better=False)

    def build_row_runners(self) -> dict[str, Callable[[], None]]:
        def create_rechub_runner(model: str, **settings: object) -> Callable[[], None]:
            model_settings = COMMON_SETTINGS | {"model.name": model} | settings
            return partial(self.compare_training, f"`{model}`", "rechub", "short", model_settings, (200, 20))

        long_settings = SASREC | {"model.max_length": 200, "train.batch_size": 32}
        return {
            "sasrec": partial(self.compare_training, "`sasrec`, short histories", "replay", "short", SASREC, (200, 40)),
            "long": partial(
                self.compare_training, "`sasrec`, long histories", "replay", "long", long_settings, (80, 20)
            ),
            "wide": self.compare_large_catalogue,
            "hstu": partial(self.compare_training, "`hstu`", "rectools", "short", HSTU, (100, 4)),
            **{model: create_rechub_runner(model) for model in ("comirec-sa", "youtube-dnn", "mind")},
            "dien": create_rechub_runner("dien", **{"loss.kind": "binary", "loss.negatives": 1}),
            "ranking": self.compare_ranking,
            "two-ranks": partial(self.compare_two_ranks, 256),
            "two-ranks-large": partial(self.compare_two_ranks, 2048),
            "help": self.compare_startup,
            "accuracy": self.compare_time_to_accuracy,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("short", type=lambda text: Path(text).resolve(), help="a log of short histories: Beauty")
    parser.add_argument("long", type=lambda text: Path(text).resolve(), help="a log of long histories: MovieLens")
    parser.add_argument("--items", type=int, default=1_000_000, help="item count of the synthetic log")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--effort", type=float, default=1, help="multiplier of the step counts")
    parser.add_argument(
        "--first-looks", type=int, nargs=2, default=[1, 1], help="the first epoch to evaluate, for Chronorec and RePlay"
    )
    parser.add_argument("--rows", nargs="+", help="the table rows to measure; default: all")
    options = parser.parse_args()
    row_runners = ComparisonSuite(options).build_row_runners()
    print("| Work | Against | Chronorec | The other | Ratio | Peak GiB |")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for name in options.rows or row_runners:
            row_runners[name]()


if __name__ == "__main__":
    main()
