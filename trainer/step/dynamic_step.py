"""The dynamic step: exact shapes, eager operators and one host read of the loss. It supports every model and layout."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from chronorec.trainer.step.inputs import ChunkLoader, StepPipeline
from chronorec.trainer.step.learner import Learner


class StepResults(NamedTuple):
    """Results of consecutive steps, reduced over all ranks. No weight changes from the first non-finite loss onward."""

    losses: list[float]
    target_counts: list[int]
    stop_requested: bool
    input_seconds: float = 0.0
    failure: str | None = None  # the error of a rank whose static step failed; that step's loss is NaN


class DynamicStep:
    def __init__(self, learner: Learner, first_step: int) -> None:
        self.learner, self.loader = learner, ChunkLoader(learner, first_step)
        self.pipeline = StepPipeline(learner, self.loader, static_shapes=False)

    def run_steps(self, steps: range, should_stop: Callable[[], bool]) -> StepResults:
        """Run only the first of `steps`. This is a collective."""
        learner, step = self.learner, steps.start
        prepared = self.pipeline.begin_step(step)
        vectors = prepared.fetch_vectors()
        with learner.enable_autocast():
            loss = learner.replica(prepared.step_inputs, vectors) * (
                bool(prepared.target_count) / prepared.total_target_count
            )
        self.pipeline.prefetch_step(step + 1)
        # Fused tables are updated in the backward pass, so a non-finite loss must be detected before it.
        mean_loss, stop_count = learner.ranks.sum_array(np.array([loss.item(), should_stop()], dtype=float)).tolist()
        self.pipeline.release_steps()
        if math.isfinite(mean_loss):
            (loss * learner.ranks.size).backward()  # DDP, FSDP and TorchRec all divide by the world size
            learner.update_tower(step)
        return StepResults([mean_loss], [prepared.total_target_count], bool(stop_count))
