"""The training loop, shared by all models and world sizes."""

import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace

from chronorec.embeddings.distributed.process_group import DistributedContext, StopRequested
from chronorec.evaluation.evaluator import NoEvaluationCasesError, score_model
from chronorec.events.storage.paths import resolve_path
from chronorec.trainer.loop.checkpoint_writer import AsyncCheckpointWriter
from chronorec.trainer.loop.progress_bar import ProgressDisplay
from chronorec.trainer.run.attempts import Attempt, AttemptSupersededError
from chronorec.trainer.run.checkpoints import CheckpointStore, TrainingState
from chronorec.trainer.run.directory import Run
from chronorec.trainer.run.metric_log import MetricPoint
from chronorec.trainer.run.schedule import Schedule, TrainResult
from chronorec.trainer.signals import catch_stop_signals
from chronorec.trainer.step.data_parallel import unshard_parameters
from chronorec.trainer.step.dynamic_step import StepResults
from chronorec.trainer.step.execution import get_static_unsupported_reason
from chronorec.trainer.step.learner import Learner
from chronorec.trainer.step.runner import StepLimits, run_steps
from chronorec.trainer.tracking.mlflow_tracker import Tracker, create_tracker

_METRIC_INTERVAL_STEPS = 10  # steps between two logged training metrics
_MIN_CHECKPOINT_SECONDS_ON_GPU = 30  # by default; on a GPU, 1,000 steps can be faster than one checkpoint


# Takes the state after a step and whether that step was validated. Returns whether to continue training.
ProgressCallback = Callable[[TrainingState, bool], bool]


class TrainingAborted(Exception):
    """The `should_continue` callback returned False."""


class TrainingLoop:
    def __init__(
        self,
        run: Run,
        attempt: Attempt,
        ranks: DistributedContext,
        tags: Mapping[str, str] | None = None,
        should_continue: ProgressCallback | None = None,
    ) -> None:
        self.run, self.attempt, self.ranks, self.tags, self.should_continue = (
            run,
            attempt,
            ranks,
            tags or {},
            should_continue,
        )
        origin = run.manifest.origin
        self.learner = Learner(run.config, run.dataset, ranks, run.manifest.catalogue, origin.since if origin else None)
        self.loader = self.learner.loader
        self.protocol, self.validation_spec = run.config.get_protocol(), run.create_validation_spec()
        self.checkpoints = CheckpointStore(run.directory)
        self.display = ProgressDisplay(self.loader.steps_per_epoch, ranks.rank == 0)
        restored_state = self.checkpoints.restore_latest(self.learner.get_state(), ranks, self.display.print_message)
        self.resumed_from = restored_state.step if restored_state else None
        self.progress = restored_state or TrainingState(
            steps_per_epoch=self.loader.steps_per_epoch * self.learner.is_trainable
        )
        self.pending_points: list[MetricPoint] = []  # recorded since the last checkpoint
        self.last_save_time = time.monotonic()
        self.tracker = Tracker()
        if run.manifest.holds_out:  # a final fit has no held-out events to evaluate
            ranks.run_on_rank_zero(self._start_tracking)
        self.checkpoint_writer = AsyncCheckpointWriter(
            self.checkpoints, attempt, ranks.create_process_group(run.config.train.timeout), self.tracker
        )

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.run, self.progress)

    @property
    def finished(self) -> bool:
        return self.schedule.finished

    def train_model(self) -> TrainResult:
        """Train until the schedule ends. On a stop signal, save a checkpoint and raise `KeyboardInterrupt`."""
        status: str | None = "FAILED"
        try:
            self._initialize_training()
            with catch_stop_signals() as stop_event, closing(self.checkpoint_writer):
                if not self.finished:
                    with closing(self._start_steps(stop_event)) as results:
                        self._run_until_finished(results, stop_event)
                self.checkpoint_writer.wait_for_write()
            status = "FINISHED"
        except (KeyboardInterrupt, TrainingAborted):
            status = "KILLED"
            raise
        except AttemptSupersededError:
            status = None  # the newer attempt sets the status
            raise
        finally:
            self.display.close()
            self.tracker.close(status)
        return self.schedule.build_result(self.ranks.size, self.learner.tables.backend, self.resumed_from)

    def _start_tracking(self) -> None:
        tags = {
            "world_size": self.ranks.size,
            "tables": self.learner.tables.backend,
            "seen": self.run.get_policy().seen,
        }
        tags |= {"batch_size": self.loader.batch_size, "attempt": self.attempt.number, **self.tags}
        self.tracker = create_tracker(self.run, tags)

    def _initialize_training(self) -> None:
        if self.resumed_from is not None:
            self.display.print_message(
                f"{'Already finished at' if self.finished else 'Resuming from'} step {self.resumed_from:,}."
            )
            return
        if origin := self.run.manifest.origin:
            source_checkpoints = CheckpointStore(resolve_path(self.run.resolve_stored_path(origin.run)))
            state = self.learner.get_inherited_state()
            self.ranks.run_on_all_ranks(lambda: source_checkpoints.open_step(origin.step).load_into(state))
        self.learner.fit_statistics()
        if not self.learner.is_trainable:
            self._save_checkpoint()
            return
        task = "Training" if self.run.manifest.holds_out else "Final fit of"
        self.display.print_message(
            f"{task} {self.run.config.model.name} on {self.ranks.size} x {self.ranks.device.type} with "
            f"{self.learner.tables.backend} tables: {self.loader.steps_per_epoch:,} steps of "
            f"{self.loader.batch_size:,} windows per epoch."
        )

    def _start_steps(self, stop_event: threading.Event) -> Generator[StepResults, None, None]:
        config = self.run.config
        if config.train.static_shapes is True and (reason := get_static_unsupported_reason(config, self.ranks)):
            self.display.print_message(f"train.static_shapes=true has no effect, since {reason}.")
        return run_steps(
            self.learner,
            self.progress.step,
            lambda _: StepLimits(self.schedule.next_sync_step, self.schedule.earliest_end),
            lambda: stop_event.is_set() or self.checkpoint_writer.has_failed,
            self.display.print_message,
        )

    def _run_until_finished(self, results: Iterator[StepResults], stop_event: threading.Event) -> None:
        while not self.finished:
            is_stopping = not self.progress.validation_due and self._run_next_steps(results)
            if validates := self.progress.validation_due and not is_stopping:
                is_stopping = not self._run_validation(stop_event)
            is_aborted = self.should_continue and not is_stopping and not self.should_continue(self.progress, validates)
            step = self.progress.step
            if (
                step == self.progress.best_step
                or is_stopping
                or is_aborted
                or self.finished
                or self._is_checkpoint_due()
            ):
                self._save_checkpoint()
            if is_stopping:
                self.checkpoint_writer.wait_for_write()
                self.display.print_message(f"Stopped and saved at step {step:,}. Rerun the command to resume.")
                raise KeyboardInterrupt
            if is_aborted and not self.finished:
                self.checkpoint_writer.wait_for_write()
                raise TrainingAborted

    def _is_checkpoint_due(self) -> bool:
        """Return whether a periodic checkpoint is due. This is a collective."""
        if self.progress.step % self.schedule.checkpoint_interval:
            return False
        if self.run.config.checkpoint.every_steps or self.ranks.device.type == "cpu":
            return True
        return self.ranks.reduce_any(time.monotonic() - self.last_save_time >= _MIN_CHECKPOINT_SECONDS_ON_GPU)

    def _run_next_steps(self, results: Iterator[StepResults]) -> bool:
        """Run one or more steps, and return whether any rank requested a stop."""
        start_time, previous = time.perf_counter(), self.progress
        losses, target_counts, stop_requested, input_seconds, _ = next(results)
        seconds, execution = time.perf_counter() - start_time, self.learner.execution
        self._update_progress(
            step=previous.step + len(losses),
            targets=previous.targets + sum(target_counts),
            seconds=previous.seconds + seconds,
            input_seconds=previous.input_seconds + input_seconds,
            loss=losses[-1],
            static_shapes=execution.static_shapes,
            precision=execution.precision,
        )
        self.display.update_progress(
            self.progress, earliest_end := self.schedule.earliest_end, earliest_end < self.schedule.last_step
        )
        for step, loss in enumerate(losses, previous.step + 1):
            if step % _METRIC_INTERVAL_STEPS == 0 or (step == self.progress.step and self.finished):
                self._record_metrics(
                    {"train/loss": loss, "train/targets_per_second": sum(target_counts) / seconds}, step
                )
        self._update_progress(validation_due=self.schedule.is_validation_step)
        return stop_requested

    def _run_validation(self, stop_event: threading.Event) -> bool:
        """Validate the current weights. Return False if `stop_event` interrupted it (a grace period can be shorter)."""
        learner, ranks = self.learner, replace(self.ranks, stop_event=stop_event)
        learner.averager.initialize_average(self.progress.step)
        try:
            with learner.averager.use_averaged_weights(), unshard_parameters(learner.replica):
                evaluation = score_model(learner.model, learner.tables, self.validation_spec, ranks)
        except StopRequested:
            return False
        except NoEvaluationCasesError:
            self._update_progress(can_validate=False, validation_due=False)
            self.display.print_message("No validation case can be scored, so the run will keep its last weights.")
            return True
        progress, score = self.progress, evaluation.metrics[self.protocol.selection_metric]
        is_best = progress.best_score is None or score > progress.best_score
        if is_best:
            self._update_progress(best_step=progress.step, best_score=score)
        if score > progress.score_to_beat:
            self._update_progress(
                score_to_beat=score * (1 + self.run.config.train.min_gain), validations_without_gain=0
            )
        else:
            self._update_progress(validations_without_gain=progress.validations_without_gain + 1)
        self._update_progress(validation_due=False)
        self._record_metrics({f"validation/{name}": value for name, value in evaluation.metrics.items()}, progress.step)
        self.display.print_message(
            f"step {progress.step:,}: validation {self.protocol.selection_metric} {score:.4f} "
            f"({self.protocol.name} protocol)" + is_best * ", best"
        )
        return True

    def _update_progress(self, **changes: object) -> None:
        self.progress = self.progress.model_copy(update=changes)

    def _record_metrics(self, values: Mapping[str, float], step: int) -> None:
        self.pending_points += [MetricPoint.create_now(name, value, step) for name, value in values.items()]

    def _save_checkpoint(self) -> None:
        points, self.pending_points = self.pending_points, []
        self.learner.averager.initialize_average(self.progress.step)
        self.checkpoint_writer.save_checkpoint(
            self.learner.get_state(), self.progress.model_copy(update={"finished": self.finished}), points
        )
        self.last_save_time = time.monotonic()
