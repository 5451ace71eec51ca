"""Inputs of training steps: chunks from loader threads, and each step's ids, prefetched one step ahead."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from chronorec.embeddings.tables import Vectors
from chronorec.events.batch import Batch
from chronorec.events.loader.chunks import Chunk, StepShapes
from chronorec.events.tensors import map_tensors, move_tensors
from chronorec.trainer.step.learner import Learner
from chronorec.trainer.step.negatives import StepCounters
from chronorec.trainer.step.objective import StepInputs

_AUGMENTATION_STREAM = 0xA067  # separates this random stream from others with the same seed
_LOADER_THREADS = {"cpu": 1, "cuda": 4}


class ChunkLoader:
    """Loads this rank's chunks in step order, and adds their contrastive views."""

    def __init__(self, learner: Learner, first_step: int, pin_memory: bool = False) -> None:
        self.learner, self.pin_memory, ranks = learner, pin_memory, learner.ranks
        thread_count = _LOADER_THREADS[ranks.device.type]
        self._chunks = learner.loader.load_chunks(first_step, ranks.rank, ranks.size, self._add_views, thread_count)
        self._chunk: Chunk | None = None
        self.shapes: list[StepShapes] = []  # the unpadded shapes of each step in the current chunk
        self.wait_seconds = 0.0

    def get_chunk(self, step: int) -> Chunk:
        """Return the chunk that contains `step`, which must be in the current chunk or the next."""
        if self._chunk is None or step not in self._chunk.steps:
            start_time = time.perf_counter()
            self._chunk = next(self._chunks)
            self.shapes = self._chunk.measure_shapes()
            self.wait_seconds += time.perf_counter() - start_time
        return self._chunk

    def get_static_shapes(self, step: int) -> StepShapes:
        loader, first_step = self.learner.loader, self.get_chunk(step).first_step
        window_count = loader.get_rank_batch_size(self.learner.ranks.size)
        return self.shapes[step - first_step].pad_to_capacity(window_count, loader.window_spec.max_length)

    def close(self) -> None:
        self._chunks.close()

    def _add_views(self, chunk: Chunk) -> Chunk:
        learner, batch, views = self.learner, chunk.windows.batch, None
        augment = learner.config.augment
        rng = np.random.default_rng([learner.config.seed, _AUGMENTATION_STREAM, chunk.first_step, learner.ranks.rank])
        if augment.views != "none" and chunk.first_step >= augment.warmup_epochs * learner.loader.steps_per_epoch:
            views = learner.augmenter.create_views(batch.histories, rng)
        windows = replace(chunk.windows, views=views)
        return replace(chunk, windows=map_tensors(Tensor.pin_memory, windows) if self.pin_memory else windows)


class PreparedStep(NamedTuple):
    """A step whose ids are on the device and have been sent to their shards. It does not depend on the weights."""

    step_inputs: StepInputs
    fetch_vectors: Callable[[], Vectors]
    target_count: int  # of this rank
    total_target_count: int
    generator_states: list[Tensor]  # after the model's `augment`


class StepPipeline:
    """Prepares each step on a second stream while the previous step computes. Every method is a collective.

    Embedding rows cannot be prefetched, because the previous step must update them first.
    """

    def __init__(self, learner: Learner, loader: ChunkLoader, static_shapes: bool) -> None:
        self.learner, self.loader, self.static_shapes = learner, loader, static_shapes
        self._device_module = torch.get_device_module(learner.ranks.device)
        self._stream = self._device_module.Stream()
        self._stream.wait_stream(self._device_module.current_stream())
        self._next_step: PreparedStep | None = None
        self._active_steps: list[PreparedStep] = []

    def prefetch_step(self, step: int) -> PreparedStep:
        if self._next_step is None:
            with self._device_module.stream(self._stream):
                self._next_step = self._prepare_step(step)
        return self._next_step

    def begin_step(self, step: int) -> PreparedStep:
        prepared, self._next_step = self.prefetch_step(step), None
        self._active_steps.append(prepared)
        self._device_module.current_stream().wait_stream(self._stream)
        for generator, state in zip(self.learner.generators, prepared.generator_states, strict=True):
            generator.set_state(state)
        return prepared

    def release_steps(self) -> None:
        """Release completed steps. Call it after a device sync; until then the second stream must not reuse them."""
        del self._active_steps[:-1]

    def _prepare_step(self, step: int) -> PreparedStep:
        learner, ranks, chunk = self.learner, self.learner.ranks, self.loader.get_chunk(step)
        first_window, shapes = (
            int(chunk.step_offsets[step - chunk.first_step]),
            self.loader.shapes[step - chunk.first_step],
        )
        window_count, padded_length = shapes.window_count, None
        if self.static_shapes:
            shapes, padded_length = self.loader.get_static_shapes(step), learner.config.model.max_length
        batch, views = Batch.create_placeholder(), None
        if shapes.window_count:
            indexes = shapes.create_indexes(torch.device("cpu"))
            batch, views = chunk.windows.assemble_batch(first_window, window_count, indexes, padded_length)
        is_real = batch.histories.is_real_request
        learner.seed_generators(step)
        batch, views = move_tensors((batch, views), ranks.device)
        batch = learner.augment_batch(batch)

        counts = np.zeros(ranks.size, dtype=np.int64)
        counts[ranks.rank] = bool(window_count) * len(batch.targets) if is_real is None else int(is_real.sum())
        local_count, total_count = int(counts[ranks.rank]), int(ranks.sum_array(counts).sum())
        counters = move_tensors(
            torch.tensor([step, counts[: ranks.rank].sum(), local_count, total_count]), ranks.device
        )
        negatives = learner.negative_sampler.draw_negatives(batch.targets, StepCounters(*counters), self.static_shapes)
        step_inputs = StepInputs(batch, negatives, views)
        for histories in () if self.static_shapes else step_inputs.list_histories():
            histories.host_offsets  # noqa: B018 - cached on this stream, so the step does not wait for the copy
        fetch_vectors = learner.tables.request_rows(learner.objective.collect_rows(step_inputs))
        states = [generator.get_state() for generator in learner.generators]
        return PreparedStep(step_inputs, fetch_vectors, local_count, total_count, states)
