"""A run's checkpoints. They load at any world size, with any sharding and either table backend."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal

from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.embeddings.distributed.tensor_shards import CorruptFileError, ShardedState, ShardFile, ShardReader
from chronorec.events.errors import UserError
from chronorec.events.storage.paths import StoragePath, list_matching_paths, remove_directory
from chronorec.events.storage.records import MANIFEST, InvalidManifestError, Manifest, Record

_RETAINED_CHECKPOINT_COUNT = 2


class TrainingState(Record):
    """The loop's state other than weights and optimizers. `step` determines the position in the data."""

    steps_per_epoch: int  # 0 if the model is not trainable
    step: int = 0
    targets: int = 0
    seconds: float = 0.0  # spent in steps and their input; excludes validation and checkpoints
    input_seconds: float = 0.0  # the part of `seconds` spent waiting for a batch
    loss: float | None = None
    # The execution mode of the latest steps. Checkpoints of the first release have neither field.
    static_shapes: bool = False
    precision: Literal["fp32", "bf16"] | None = None
    finished: bool = False
    can_validate: bool = True  # False once the validation partition is found to have no evaluation case
    validation_due: bool = False  # this step's validation has not completed, for example because of a stop
    best_step: int | None = None
    best_score: float | None = None
    score_to_beat: float = -1.0  # the validation score above which `validations_without_gain` is reset
    validations_without_gain: int = 0

    @property
    def measured_step(self) -> int:
        """The step whose weights are evaluated and exported: the best on validation, otherwise the last."""
        return self.step if self.best_step is None else self.best_step


class CheckpointManifest(Manifest):
    """Written last, as the commit marker: a checkpoint without a manifest is ignored."""

    KIND = "checkpoint"
    VERSION = 1

    progress: TrainingState
    files: list[ShardFile]


def format_checkpoint_name(attempt: int, step: int) -> str:
    """Return a directory name that is unique to `attempt` and `step`, and sorts from oldest to newest."""
    return f"attempt-{attempt:06}-step-{step:09}"


class CheckpointStore:
    def __init__(self, run_directory: StoragePath) -> None:
        self.directory = run_directory / "checkpoints"
        self.corrupt_names: set[str] = set()

    def read_latest_state(self) -> TrainingState | None:
        return next((manifest.progress for _, manifest in self._iterate_newest_first()), None)

    def is_finished(self) -> bool:
        return bool((progress := self.read_latest_state()) and progress.finished)

    def get_measured_step(self) -> int:
        if (progress := self.read_latest_state()) is None:
            raise UserError(f"{self.directory.parent} has no checkpoint yet. Run its training command again.")
        return progress.measured_step

    def open_step(self, step: int) -> ShardReader:
        for name, manifest in self._iterate_newest_first():
            if manifest.progress.step == step:
                return ShardReader(self.directory / name, manifest.files)
        raise UserError(f"The checkpoint of step {step:,} in {self.directory} is missing or damaged.")

    def restore_latest(
        self, state: ShardedState, ranks: DistributedContext, log: Callable[[str], None]
    ) -> TrainingState | None:
        """Load the newest intact checkpoint into `state`; return None if none exists. This is a collective."""
        for name in reversed(ranks.run_on_rank_zero(self._list_committed, list[str])):
            try:
                return ranks.run_on_all_ranks(
                    lambda: self._load_checkpoint(name, state),  # noqa: B023 - called within this iteration
                    TrainingState,
                )[0]
            except CorruptFileError as error:
                self.corrupt_names.add(name)
                log(f"{error} Falling back to the previous checkpoint.")
        if self.corrupt_names:
            raise UserError(f"Every checkpoint in {self.directory} is damaged. Delete that directory to start over.")
        return None

    def prune_old(self, newest_name: str) -> None:
        """Delete checkpoints older than `newest_name`, except the latest two and those of their measured steps.

        Checkpoints of a later attempt are left untouched.
        """
        candidates = [
            (name, manifest.progress) for name, manifest in self._iterate_newest_first() if name <= newest_name
        ]
        retained_names = {name for name, _ in candidates[:_RETAINED_CHECKPOINT_COUNT]}
        for _, progress in candidates[:_RETAINED_CHECKPOINT_COUNT]:
            retained_names.add(
                next((name for name, other in candidates if other.step == progress.measured_step), newest_name)
            )
        for path in list_matching_paths(self.directory, "attempt-*"):
            if path.name < newest_name and path.name not in retained_names:
                (path / MANIFEST).unlink(missing_ok=True)  # first, so that a partly deleted checkpoint is ignored
                remove_directory(path)

    def _load_checkpoint(self, name: str, state: ShardedState) -> TrainingState:
        manifest = self._read_manifest(name)
        ShardReader(self.directory / name, manifest.files).load_into(state)
        return manifest.progress

    def _list_committed(self) -> list[str]:
        return [path.parent.name for path in list_matching_paths(self.directory, f"attempt-*/{MANIFEST}")]

    def _iterate_newest_first(self) -> Iterator[tuple[str, CheckpointManifest]]:
        for name in reversed(self._list_committed()):
            with suppress(CorruptFileError):
                if name not in self.corrupt_names:
                    yield name, self._read_manifest(name)

    def _read_manifest(self, name: str) -> CheckpointManifest:
        try:
            return CheckpointManifest.read(self.directory / name)
        except InvalidManifestError:
            raise CorruptFileError(f"{self.directory / name / MANIFEST} is damaged.") from None
