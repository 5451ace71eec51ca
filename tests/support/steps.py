"""Batches and training steps, without the training loop."""

from contextlib import closing
from itertools import islice

import torch

from chronorec.trainer.step.runner import StepLimits, run_steps


def iterate_batches(loader, first_step=0, rank=0, world_size=1):
    """Yield this rank's batch for each step, or None if the rank has no window in that step."""
    for chunk in loader.load_chunks(first_step, rank, world_size):
        for step, offset, shapes in zip(chunk.steps, chunk.step_offsets.tolist(), chunk.measure_shapes(), strict=False):
            if step >= first_step:
                indexes = shapes.create_indexes(torch.device("cpu"))
                yield (
                    chunk.windows.assemble_batch(offset, shapes.window_count, indexes)[0]
                    if shapes.window_count
                    else None
                )


def run_training_steps(learner, step_count, first_step=0):
    """Run `step_count` training steps, and return each step's (loss, target count)."""
    with closing(run_steps(learner, first_step, lambda step: StepLimits(first_step + step_count))) as results:
        pairs = (pair for result in results for pair in zip(result.losses, result.target_counts, strict=True))
        return list(islice(pairs, step_count))
