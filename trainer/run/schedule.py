"""The validation, checkpoint and stopping schedule of a run, and its result, derived from `Run` and `TrainingState`."""

from dataclasses import dataclass

from chronorec.events.storage.paths import SerializedPath
from chronorec.events.storage.records import Record
from chronorec.trainer.run.checkpoints import TrainingState
from chronorec.trainer.run.directory import Run

_DEFAULT_CHECKPOINT_INTERVAL = 1000
_MAX_WARM_START_EPOCHS, _WARM_START_EPOCHS_PER_VALIDATION = 12, 3  # defaults; an epoch covers only the new events


class TrainResult(Record):
    run: SerializedPath
    model: str
    steps: int
    epochs: float
    targets: int
    seconds: float  # spent in steps and their input
    targets_per_second: float
    input_wait_share: float
    loss: float | None
    world_size: int
    tables: str
    static_shapes: bool
    precision: str
    resumed_from: int | None
    measured_step: int
    protocol: str
    validation: dict[str, float]
    final_steps: int | None = None  # of the final fit, if there was one


@dataclass(frozen=True)
class Schedule:
    run: Run
    progress: TrainingState

    @property
    def validates(self) -> bool:
        has_validation_events = self.run.dataset.manifest.counts.validation_events > 0
        return self.run.config.train.validates and has_validation_events and self.progress.can_validate

    @property
    def validation_interval(self) -> int:
        interval = self.run.config.get_validation_interval(steps_per_epoch := self.progress.steps_per_epoch)
        is_bounded = self.run.manifest.origin and not self.run.config.train.validate_every
        return min(interval, max(_WARM_START_EPOCHS_PER_VALIDATION * steps_per_epoch, 1)) if is_bounded else interval

    @property
    def is_validation_step(self) -> bool:
        return self.validates and (self.progress.step % self.validation_interval == 0 or self.finished)

    @property
    def checkpoint_interval(self) -> int:
        return self.run.config.checkpoint.every_steps or _DEFAULT_CHECKPOINT_INTERVAL

    @property
    def next_sync_step(self) -> int:
        """The next step at which the loop may validate, save a checkpoint or end."""
        intervals = [self.checkpoint_interval, *[self.validation_interval] * self.validates]
        return min(self.last_step, *((self.progress.step // interval + 1) * interval for interval in intervals))

    @property
    def last_step(self) -> int:
        steps_per_epoch, manifest, train = self.progress.steps_per_epoch, self.run.manifest, self.run.config.train
        last_step = steps_per_epoch and self.run.config.get_last_step(steps_per_epoch, self.validates)
        if not manifest.holds_out:  # a final fit trains on every held-out event at least once
            return max(last_step, steps_per_epoch)
        if manifest.origin and not (train.max_steps or train.max_epochs):
            return min(last_step, _MAX_WARM_START_EPOCHS * steps_per_epoch)
        return last_step

    @property
    def earliest_end(self) -> int:
        """The step at which training stops if the validation score does not improve again."""
        if not self.validates:
            return self.last_step
        progress, interval = self.progress, self.validation_interval
        remaining_validations = (
            self.run.config.train.patience - progress.validations_without_gain + (progress.best_step is None)
        )
        return min(((progress.step - 1) // interval + remaining_validations) * interval, self.last_step)

    @property
    def finished(self) -> bool:
        progress, patience = self.progress, self.run.config.train.patience
        has_ended = progress.step >= self.last_step or progress.validations_without_gain >= patience
        return has_ended and not progress.validation_due

    def build_result(self, world_size: int, table_backend: str, resumed_from: int | None) -> TrainResult:
        progress, protocol = self.progress, self.run.config.get_protocol()
        return TrainResult(
            run=str(self.run.directory),
            model=self.run.config.model.name,
            steps=progress.step,
            epochs=progress.step / max(progress.steps_per_epoch, 1),
            targets=progress.targets,
            seconds=progress.seconds,
            targets_per_second=progress.targets / progress.seconds if progress.seconds else 0.0,
            input_wait_share=progress.input_seconds / progress.seconds if progress.seconds else 0.0,
            loss=progress.loss,
            world_size=world_size,
            tables=table_backend,
            static_shapes=progress.static_shapes,
            precision=progress.precision or ("bf16" if self.run.config.train.precision == "bf16" else "fp32"),
            resumed_from=resumed_from,
            measured_step=progress.measured_step,
            protocol=protocol.name,
            validation={} if progress.best_score is None else {protocol.selection_metric: progress.best_score},
        )
