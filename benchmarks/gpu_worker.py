"""One measurement for gpu.py. It warms up, prints "ready", and measures once it reads a line.

Arguments: `steps DATASET SETTINGS_AS_JSON`, or `search ITEM_COUNT`.
"""

import json
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.embeddings.index import ShardedIndex, build_exact_shard
from chronorec.events.dataset.reader import Dataset
from chronorec.models.base import LogTraits
from chronorec.trainer.config import build_config
from chronorec.trainer.step.dynamic_step import StepResults
from chronorec.trainer.step.learner import Learner
from chronorec.trainer.step.runner import StepLimits, run_steps

RANKS = DistributedContext.join_job()
IS_GPU = RANKS.device.type == "cuda"
WARMUP_STEPS, MEASURED_SECONDS, PROFILED_STEPS = (200, 1.5, 10) if IS_GPU else (1, 0.01, 1)
Result = dict[str, Any]


def time_steps(results: Iterator[StepResults], min_steps: int = 1, min_seconds: float = 0) -> Counter[str]:
    totals, start_time = Counter[str](), time.perf_counter()
    while totals["steps"] < min_steps or time.perf_counter() - start_time < min_seconds:
        losses, target_counts, _, input_seconds, _ = next(results)
        totals.update({"steps": len(losses), "targets": sum(target_counts), "input_seconds": input_seconds})
    totals.update({"seconds": time.perf_counter() - start_time})
    return totals


def prepare_steps(dataset_path: str, settings_json: str) -> Callable[[], Result]:
    dataset = Dataset(dataset_path)
    config = build_config(settings=json.loads(settings_json), log=LogTraits.from_manifest(dataset.manifest))
    learner, limits = Learner(config, dataset, RANKS), {"steps": 10**6 if IS_GPU else 1}
    learner.fit_statistics()
    results = run_steps(
        learner, 0, lambda step: StepLimits(step + limits["steps"]), log=lambda line: print(line, file=sys.stderr)
    )
    warmup = time_steps(results, WARMUP_STEPS)

    def run_measurement() -> Result:
        time_steps(results, WARMUP_STEPS // 2)  # consume the chunks that were prefetched during the wait
        totals = time_steps(results, min_seconds=MEASURED_SECONDS)
        limits["steps"] = PROFILED_STEPS
        with profile(activities=[ProfilerActivity.CUDA if IS_GPU else ProfilerActivity.CPU]) as profiler:
            profiled = time_steps(results, PROFILED_STEPS)
        kernels = [
            kernel for kernel in profiler.key_averages() if kernel.device_time_total and "HtoD" not in kernel.key
        ]
        microseconds = {kernel.key: kernel.device_time_total / profiled["steps"] for kernel in kernels}
        return {
            "static_shapes": learner.execution.static_shapes,
            "targets_per_second": totals["targets"] / totals["seconds"],
            "step_seconds": totals["seconds"] / totals["steps"],
            "busy_share": sum(microseconds.values()) / 1e6 * totals["steps"] / totals["seconds"],
            "input_wait_share": totals["input_seconds"] / totals["seconds"],
            "warmup_seconds": warmup["seconds"],
            "kernel_count": sum(kernel.count for kernel in kernels) / profiled["steps"],
            "kernel_microseconds": dict(Counter(microseconds).most_common(25)),
        }

    return run_measurement


def prepare_search(item_count: str) -> Callable[[], Result]:
    """Return a benchmark of top-100 search at width 128, from and to host memory. Norms vary, as in trained tables."""
    count = int(item_count)
    vectors = torch.randn(count, 128, device=RANKS.device) * (0.3 * torch.randn(count, 1, device=RANKS.device)).exp()
    index = ShardedIndex([build_exact_shard(np.arange(count), vectors)], RANKS)
    queries = np.random.default_rng(0).standard_normal((32_768 if IS_GPU else 64, 128), dtype=np.float32)
    index.search(queries[:1000], 100)

    def run_measurement() -> Result:
        start_time = time.perf_counter()
        scores, _ = index.search(queries, 100)
        seconds = time.perf_counter() - start_time
        exact_scores = (torch.from_numpy(queries[:64]).to(RANKS.device) @ vectors.T).topk(100).values
        np.testing.assert_allclose(scores[:64], exact_scores.cpu().numpy(), rtol=1e-5, atol=1e-4)
        return {"queries_per_second": len(queries) / seconds}

    return run_measurement


if __name__ == "__main__":
    run_measurement = {"steps": prepare_steps, "search": prepare_search}[sys.argv[1]](*sys.argv[2:])
    print("ready", flush=True)
    input()
    print(json.dumps(run_measurement()))
