"""Measure each tower's training rate on one CPU thread with local tables, as a share of the CPU's matrix-multiply rate
and as a speedup over its padded reference implementation. gpu.py measures the towers on a GPU.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

import chronorec
from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.events.dataset.reader import Dataset
from chronorec.models.kernels.onednn_matmul import multiply_matrices
from chronorec.models.registry import MODELS
from chronorec.trainer.config import build_config
from chronorec.trainer.step.dynamic_step import StepResults
from chronorec.trainer.step.learner import Learner
from chronorec.trainer.step.runner import run_steps

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support.models import reference_towers


def measure_rate(function: Callable[[], float], seconds: float) -> float:
    """Call `function` repeatedly for `seconds`, and return the sum of its results per second."""
    total, start_time = 0.0, time.perf_counter()
    while time.perf_counter() - start_time < seconds:
        total += function()
    return total / (time.perf_counter() - start_time)


def measure_peak_flops(seconds: float) -> float:
    size = 256
    matrix = torch.randn(size, size)
    return max(
        measure_rate(lambda: 2 * size * multiply_matrices(matrix, matrix).numel(), seconds / 3) for _ in range(3)
    )


def warm_up_learner(learner: Learner) -> Iterator[StepResults]:
    learner.fit_statistics()
    steps = run_steps(learner)
    next(steps)
    return steps


def measure_model(
    name: str, dataset: Dataset, batch_size: int, peak_flops: float, round_count: int, seconds: float
) -> str:
    settings = {"tables.backend": "local", "train.batch_size": batch_size}
    config = build_config(name, settings=settings | {"model.max_length": 50, "model.dim": 64})
    loss_settings = {} if config.ranks_candidates else {"loss.negatives": 128}
    config = build_config(
        settings=config.flatten_settings() | loss_settings | ({"model.regularisation": 0} if name == "surge" else {})
    )
    learners = [Learner(config, dataset, DistributedContext()) for _ in range(1 + (name in reference_towers.TOWERS))]
    for learner in learners[1:]:
        reference_towers.use_reference_tower(learner.model)
    step_iterators = [warm_up_learner(learner) for learner in learners]
    with torch.backends.mkldnn.flags(enabled=False), FlopCounterMode(display=False) as counter:  # no oneDNN padding
        target_count = sum(next(step_iterators[0]).target_counts)
    rates = [
        [measure_rate(lambda: sum(next(steps).target_counts), seconds) for steps in step_iterators]  # noqa: B023
        for _ in range(round_count)
    ]
    rate, *reference_rates = map(statistics.median, zip(*rates, strict=True))
    row = f"| `{name}` | {rate:,.0f} | {rate * counter.get_total_flops() / target_count / peak_flops:.0%} | "
    return row + (f"{reference_rates[0]:,.0f} | {rate / reference_rates[0]:.1f} |" if reference_rates else "| |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", nargs="?", type=Path, help="default: a synthetic log")
    parser.add_argument("--models", nargs="+", default=[name for name in MODELS if name != "popularity"])
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.7)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as directory:
        log = (
            options.log
            or chronorec.synth(Path(directory, "log.parquet"), events=2_000_000, users=100_000, items=100_000).log
        )
        dataset = Dataset(chronorec.prepare(log, Path(directory, "dataset"), split="leave-one-out").dataset)
        peak_flops = measure_peak_flops(options.seconds)
        print(f"Matrix multiplication on one thread: {peak_flops / 1e9:,.0f} GFLOP/s")
        print("| Model | Targets a second | Share of that rate | Padded form | Ratio |")
        for name in options.models:
            print(
                measure_model(name, dataset, options.batch_size, peak_flops, options.rounds, options.seconds),
                flush=True,
            )


if __name__ == "__main__":
    main()
