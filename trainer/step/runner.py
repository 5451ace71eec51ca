"""Run static or dynamic steps as `Learner.execution` specifies, and fall back to dynamic if a static step fails."""

import math
from collections.abc import Callable, Generator
from contextlib import closing
from itertools import takewhile
from typing import NamedTuple

from chronorec.embeddings.backends.local import LocalTables
from chronorec.events.errors import UserError
from chronorec.trainer.step.allocator import keep_freed_memory
from chronorec.trainer.step.dynamic_step import DynamicStep, StepResults
from chronorec.trainer.step.learner import Learner
from chronorec.trainer.step.static_step import LocalStaticStep, ShardedStaticStep, StaticStep


class StepLimits(NamedTuple):
    sync_step: int  # the caller needs the weights after this step, so no later step may be queued
    earliest_end: int = 0  # training lasts at least until this step


def run_steps(
    learner: Learner,
    first_step: int = 0,
    get_limits: Callable[[int], StepLimits] = lambda step: StepLimits(step + 1),
    should_stop: Callable[[], bool] = bool,
    log: Callable[[str], None] = print,
) -> Generator[StepResults, None, None]:
    """Train indefinitely, and yield whenever losses are read from the device. Each iteration is a collective."""
    keep_freed_memory()
    step, failure = first_step, None
    runner = _create_runner(learner, step)
    with closing(runner.loader):
        while not failure:
            if not learner.model.training:
                learner.model.train()
            limits, previous_wait_seconds = get_limits(step), runner.loader.wait_seconds
            if isinstance(runner, StaticStep) and runner.should_compile(limits.earliest_end - step):
                log("Compiling the training step.")
                runner.compile_step()
            results = runner.run_steps(range(step, learner.averager.limit_step(step, limits.sync_step)), should_stop)
            losses, failure = list(takewhile(math.isfinite, results.losses)), results.failure
            step, target_counts = step + len(losses), results.target_counts[: len(losses)]
            if len(losses) < len(results.losses) and not failure:
                raise UserError(
                    f"The loss is {results.losses[len(losses)]} at step {step + 1}; no weight or checkpoint was "
                    "updated from it. Lower train.learning_rate or tables.learning_rate."
                )
            if losses:
                learner.averager.update_after_step(
                    step, target_counts[-1] / learner.loader.dataset.manifest.counts.train_events
                )
                yield StepResults(
                    losses, target_counts, results.stop_requested, runner.loader.wait_seconds - previous_wait_seconds
                )
    del runner  # frees the memory of its CUDA graphs
    log(f"The static step failed ({failure}), so training continues on the dynamic step.")
    learner.fall_back_to_dynamic_step()
    yield from run_steps(learner, step, get_limits, should_stop, log)


def _create_runner(learner: Learner, first_step: int) -> DynamicStep | StaticStep:
    if not learner.execution.static_shapes:
        return DynamicStep(learner, first_step)
    if isinstance(learner.tables, LocalTables) and learner.ranks.size == 1:
        return LocalStaticStep(learner, learner.tables, first_step)
    return ShardedStaticStep(learner, first_step)
