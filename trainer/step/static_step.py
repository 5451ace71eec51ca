"""The static step: the dynamic step's computation with padded shapes and no device-to-host read.

On a GPU it runs as CUDA graphs, one for each set of shapes. The host queues many steps, and then reads their losses.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from chronorec.embeddings.backends.local import LocalTables
from chronorec.embeddings.tables import Rows, Vectors
from chronorec.events.loader.chunks import Chunk, ChunkWindows, StepShapes
from chronorec.events.tensors import list_tensors, map_tensors, move_tensors
from chronorec.trainer.step.cuda_graphs import GraphCache
from chronorec.trainer.step.dynamic_step import StepResults
from chronorec.trainer.step.inputs import ChunkLoader, StepPipeline
from chronorec.trainer.step.learner import Learner
from chronorec.trainer.step.negatives import StepCounters
from chronorec.trainer.step.objective import StepInputs

_MIN_SECONDS_TO_COMPILE = 150  # compiling takes about a minute, and halves a step

Gradients = Sequence[Tensor]


class StaticStep(ABC):
    def __init__(self, learner: Learner, loader: ChunkLoader) -> None:
        self.learner, self.loader, self.device = learner, loader, learner.ranks.device
        self.graphs, self.is_compiled = GraphCache(self.device), False
        self._failure: str | None = None
        self._step_count, self._min_step_seconds = 0, math.inf
        # Set to 1 at the first non-finite loss, which makes all later updates no-ops.
        self._is_halted = torch.zeros((), device=self.device)
        self._objective: Callable[[StepInputs, Vectors], Tensor] = learner.objective

    def should_compile(self, remaining_steps: int) -> bool:
        """Return whether to compile now. This is a collective.

        Under `auto`, the remaining steps or the completed ones must take at least `_MIN_SECONDS_TO_COMPILE`.
        """
        setting = not self.is_compiled and self.learner.execution.compile
        if setting != "auto":
            return setting
        seconds = self._min_step_seconds * max(remaining_steps, self._step_count)
        return self.learner.ranks.reduce_any(self._step_count > 0 and seconds >= _MIN_SECONDS_TO_COMPILE)

    def compile_step(self) -> None:
        """Compile the step at its next run, once for all shapes."""
        torch.compiler.reset()  # earlier models in this process count against Dynamo's limit of recompilations
        self.graphs, self.is_compiled = GraphCache(self.device), True
        self._objective = torch.compile(self.learner.objective)

    def run_steps(self, steps: range, should_stop: Callable[[], bool]) -> StepResults:
        """Run `steps`, up to the end of the chunk that contains the first. This is a collective."""
        chunk, ranks, start_time = self.loader.get_chunk(steps.start), self.learner.ranks, time.perf_counter()
        losses, target_counts = self._queue_steps(chunk, range(steps.start, min(steps.stop, chunk.steps.stop)))
        host_losses = losses.tolist()
        self._step_count += len(losses)
        self._min_step_seconds = min(self._min_step_seconds, (time.perf_counter() - start_time) / len(losses))
        stop_count, failure_count = ranks.sum_array(np.array([should_stop(), bool(self._failure)], dtype=np.int64))
        failure = next(filter(None, ranks.gather_values(self._failure, str | None))) if failure_count else None
        return StepResults(host_losses, target_counts, bool(stop_count), failure=failure)

    @abstractmethod
    def _queue_steps(self, chunk: Chunk, steps: range) -> tuple[Tensor, list[int]]:
        """Queue `steps` on the device, and return each step's loss and target count."""

    def _compute_gradients(
        self, step_inputs: StepInputs, vectors: Vectors, target_count: Tensor
    ) -> tuple[Tensor, Gradients, Gradients]:
        """Return this rank's term of the mean loss, and its gradients for the tower and for each table's rows."""
        learner, parameters = self.learner, list(self.learner.parameters.values())
        if self.is_compiled:
            names = [name for name, table in learner.tables.tables.items() if not table.whole]
            shares_pool = step_inputs.negatives.items.ndim == 1
            negatives = step_inputs.negatives.target_corrections if shares_pool else step_inputs.negatives
            _mark_dynamic(
                step_inputs.batch, step_inputs.views, negatives, *((vectors.ids[n], vectors.values[n]) for n in names)
            )
        with learner.enable_autocast():
            loss = self._objective(step_inputs, vectors) / target_count
        gradients = torch.autograd.grad(loss, [*parameters, *vectors.values.values()], materialize_grads=True)
        return loss.detach(), gradients[: len(parameters)], gradients[len(parameters) :]

    def _halt_unless_finite(self, loss: Tensor) -> None:
        self._is_halted.masked_fill_(loss * 0 != 0, 1)  # fewer kernels than `isfinite`

    def _update_tower(self, gradients: Gradients, step: Tensor | int) -> None:
        for parameter, gradient in zip(self.learner.parameters.values(), gradients, strict=True):
            parameter.grad = gradient.contiguous()  # fused optimizers need the parameter's layout
        self.learner.update_tower(step, self._is_halted)


class LocalStaticStep(StaticStep):
    """The static step for one process with local tables. One graph covers batch assembly through both optimizers."""

    def __init__(self, learner: Learner, tables: LocalTables, first_step: int) -> None:
        super().__init__(learner, ChunkLoader(learner, first_step, pin_memory=tables.device.type == "cuda"))
        self.tables, step_count = tables, learner.loader.get_chunk_steps(1)
        # For each step of the chunk: its first window, its number of windows, and its `StepCounters`.
        self._plans = torch.zeros(step_count, 2 + len(StepCounters._fields), dtype=torch.int64, device=self.device)
        self._losses = torch.zeros(step_count, device=self.device)
        self._cursor = torch.zeros(1, dtype=torch.int64, device=self.device)
        self._buffers: dict[bool, ChunkWindows] = {}  # keyed by whether the chunk has views
        self._uploaded_chunk: Chunk | None = None
        self._assemble_inputs = _assemble_inputs

    def compile_step(self) -> None:
        super().compile_step()
        self._assemble_inputs = torch.compile(_assemble_inputs)

    def _queue_steps(self, chunk: Chunk, steps: range) -> tuple[Tensor, list[int]]:
        has_views, first_index = chunk.windows.views is not None, steps.start - chunk.first_step
        target_counts = [
            shapes.token_count if chunk.windows.causal else shapes.window_count for shapes in self.loader.shapes
        ]
        if chunk is not self._uploaded_chunk:
            self._upload_chunk(chunk, target_counts)
        self._cursor.fill_(first_index)
        try:
            for step in steps:
                shapes = self.loader.get_static_shapes(step)
                self.learner.seed_generators(step)
                self.graphs.run_function((has_views, shapes), partial(self._run_step, self._buffers[has_views], shapes))
        except Exception as error:
            self._failure = _describe_error(error)
        return self._losses[first_index : first_index + len(steps)], target_counts[
            first_index : first_index + len(steps)
        ]

    def _upload_chunk(self, chunk: Chunk, target_counts: list[int]) -> None:
        loader, has_views = self.learner.loader, chunk.windows.views is not None
        if has_views not in self._buffers:
            capacity = (1 + has_views) * len(self._plans) * loader.get_rank_batch_size(
                1
            ) * loader.window_spec.max_length + 1
            self._buffers[has_views] = map_tensors(lambda t: t.new_empty(capacity, device=self.device), chunk.windows)
        for buffer, values in zip(list_tensors(self._buffers[has_views]), list_tensors(chunk.windows), strict=True):
            buffer[: len(values)].copy_(values, non_blocking=True)
        offsets, counts = chunk.step_offsets, np.array(target_counts)
        plans = np.column_stack([offsets[:-1], np.diff(offsets), chunk.steps, 0 * counts, counts, counts])
        self._plans[: len(plans)] = move_tensors(torch.from_numpy(plans), self.device)
        self._losses.fill_(torch.nan)
        self._uploaded_chunk = chunk

    def _run_step(self, windows: ChunkWindows, shapes: StepShapes) -> None:
        plan, indexes = self._plans.index_select(0, self._cursor)[0], shapes.create_indexes(self.device)
        if self.is_compiled:
            _mark_dynamic(indexes)
        step_inputs, rows = self._assemble_inputs(self.learner, windows, plan, indexes)
        counters, vectors = StepCounters(*plan[2:]), self.tables.gather_occurrences(rows)
        loss, tower_gradients, row_gradients = self._compute_gradients(
            step_inputs, vectors, counters.total_target_count
        )
        self._halt_unless_finite(loss)
        for (name, ids), gradient in zip(vectors.ids.items(), row_gradients, strict=True):
            self.tables.update_occurrences(name, ids, gradient, self._is_halted)
        self._update_tower(tower_gradients, counters.step)
        self._losses.index_copy_(0, self._cursor, loss[None])
        self._cursor += 1


def _assemble_inputs(
    learner: Learner, windows: ChunkWindows, plan: Tensor, indexes: Sequence[Tensor]
) -> tuple[StepInputs, Rows]:
    batch, views = windows.assemble_batch(plan[0], plan[1], indexes, learner.config.model.max_length)
    batch = learner.augment_batch(batch)
    negatives = learner.negative_sampler.draw_negatives(
        batch.targets, StepCounters(*plan[2:].unbind()), static_shapes=True
    )
    step_inputs = StepInputs(batch, negatives, views)
    return step_inputs, learner.objective.collect_rows(step_inputs)


class ShardedStaticStep(StaticStep):
    """The static step for TorchRec, whose all-to-all exchanges have data-dependent sizes.

    A graph covers the part between the exchanges, from the looked-up rows to their gradients. The next step's ids are
    exchanged while it runs.
    """

    def __init__(self, learner: Learner, first_step: int) -> None:
        super().__init__(learner, ChunkLoader(learner, first_step))
        self.pipeline = StepPipeline(learner, self.loader, static_shapes=True)
        self._buffers: dict[Hashable, Any] = {}

    def _queue_steps(self, chunk: Chunk, steps: range) -> tuple[Tensor, list[int]]:
        self.pipeline.release_steps()
        losses, target_counts = zip(*map(self._run_step, steps), strict=True)
        return torch.stack(losses), list(target_counts)

    def _run_step(self, step: int) -> tuple[Tensor, int]:
        learner, prepared = self.learner, self.pipeline.begin_step(step)
        vectors, sizes = prepared.fetch_vectors(), [parameter.numel() for parameter in learner.parameters.values()]
        try:
            if not self._failure:
                flat_gradients, row_gradients = self._run_graph(
                    prepared.step_inputs, vectors, prepared.total_target_count
                )
        except Exception as error:
            self._failure = _describe_error(error)
        if self._failure:  # this rank must still take part in the collectives
            flat_gradients = torch.full((1 + sum(sizes),), torch.nan, device=self.device)
            row_gradients = [torch.zeros_like(values) for values in vectors.values.values()]
        self.pipeline.prefetch_step(step + 1)

        loss, *tower_gradients = learner.ranks.sum_tensor(flat_gradients).split([1, *sizes])
        self._halt_unless_finite(loss[0])
        if rows := list(vectors.values.values()):
            scaled = (
                (gradient[: len(values)] * learner.ranks.size).where(self._is_halted == 0, 0)  # TorchRec divides again
                for values, gradient in zip(rows, row_gradients, strict=True)
            )
            torch.autograd.backward(rows, list(scaled))
        self._update_tower(list(map(Tensor.view_as, tower_gradients, learner.parameters.values())), step)
        return loss[0].clone(), prepared.total_target_count

    def _run_graph(self, step_inputs: StepInputs, vectors: Vectors, target_count: int) -> tuple[Tensor, Gradients]:
        """Pad each table's distinct ids to its occurrence count, copy the inputs to the graph's buffers, and run it."""
        ids, values, tables = {}, {}, self.learner.tables
        for name, occurrences in tables.collect_ids(self.learner.objective.collect_rows(step_inputs)).items():
            row_count = tables.tables[name].rows
            padding = len(occurrences) - len(vectors.ids[name])
            ids[name] = F.pad(vectors.ids[name], (0, padding), value=row_count)
            values[name] = F.pad(vectors.values[name].detach(), (0, 0, 0, padding))
        inputs = step_inputs, ids, values, torch.full((), target_count, device=self.device)
        tensors = list_tensors(inputs)
        key = tuple(tensor.shape for tensor in tensors)
        if key not in self._buffers:
            self._buffers[key] = map_tensors(torch.empty_like, inputs)
        torch._foreach_copy_(list_tensors(self._buffers[key]), tensors)
        return self.graphs.run_function(key, partial(self._compute_flat_gradients, self._buffers[key]))

    def _compute_flat_gradients(self, inputs: Any) -> tuple[Tensor, Gradients]:
        """Return the loss and the tower's gradients as one tensor (for one all-reduce), and the row gradients."""
        step_inputs, ids, values, target_count = map_tensors(Tensor.detach, inputs)  # drops stale cached properties
        vectors = Vectors(ids, map_tensors(Tensor.requires_grad_, values))
        loss, tower_gradients, row_gradients = self._compute_gradients(step_inputs, vectors, target_count)
        return torch.cat([loss[None], *(gradient.flatten() for gradient in tower_gradients)]), row_gradients


def _describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _mark_dynamic(*trees: object) -> None:
    """Mark the first dimension of each tensor in `trees` as dynamic for `torch.compile`."""
    for tensor in list_tensors(trees):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
