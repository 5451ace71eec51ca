"""Write checkpoints in the background, one at a time."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.embeddings.distributed.tensor_shards import (
    HostSnapshot,
    ShardedState,
    ShardFile,
    create_snapshot,
    write_snapshot,
)
from chronorec.events.errors import OperationalError, UserError
from chronorec.events.storage.paths import StoragePath, remove_directory
from chronorec.trainer.run.attempts import Attempt
from chronorec.trainer.run.checkpoints import CheckpointManifest, CheckpointStore, TrainingState, format_checkpoint_name
from chronorec.trainer.run.metric_log import MetricPoint, write_points
from chronorec.trainer.tracking.mlflow_tracker import Tracker


class AsyncCheckpointWriter:
    def __init__(
        self, checkpoints: CheckpointStore, attempt: Attempt, ranks: DistributedContext, tracker: Tracker
    ) -> None:
        """`ranks` must have a dedicated process group, because a background thread runs collectives on it."""
        self.checkpoints, self.attempt, self.ranks, self.tracker = checkpoints, attempt, ranks, tracker
        self._executor = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None

    def save_checkpoint(self, state: ShardedState, progress: TrainingState, points: list[MetricPoint]) -> None:
        """Copy `state` to host memory and write it in the background. This is a collective."""
        self.wait_for_write()
        self._pending_write = self._executor.submit(
            self._write_checkpoint, create_snapshot(state, self.ranks.rank), progress, points
        )

    @property
    def has_failed(self) -> bool:
        return bool(self._pending_write and self._pending_write.done() and self._pending_write.exception())

    def wait_for_write(self) -> None:
        """Block until the pending checkpoint is written. If it failed on any rank, raise that error on every rank."""
        pending_write, self._pending_write = self._pending_write, None
        if pending_write:
            pending_write.result()

    def close(self) -> None:
        self._executor.shutdown()

    def _write_checkpoint(self, snapshot: HostSnapshot, progress: TrainingState, points: list[MetricPoint]) -> None:
        directory = self.checkpoints.directory / format_checkpoint_name(self.attempt.number, progress.step)
        try:
            files_by_rank = self.ranks.run_on_all_ranks(
                lambda: self._write_shards(snapshot, directory, progress.step), list[ShardFile]
            )
            files = [file for rank_files in files_by_rank for file in rank_files]
            self.ranks.run_on_rank_zero(
                lambda: self._commit_checkpoint(directory, CheckpointManifest(progress=progress, files=files), points)
            )
        except (OperationalError, UserError):
            self.ranks.run_on_rank_zero(lambda: remove_directory(directory))
            raise
        self.ranks.run_on_rank_zero(lambda: self._sync_and_prune(directory))

    def _write_shards(self, snapshot: HostSnapshot, directory: StoragePath, step: int) -> list[ShardFile]:
        # A finite loss can still produce non-finite gradients.
        if non_finite_names := [shard.name for shard, values in snapshot if not values.isfinite().all()]:
            raise UserError(
                f"'{non_finite_names[0]}' is not finite at step {step}, so the checkpoint was not saved. "
                "Lower train.learning_rate or tables.learning_rate."
            )
        with self._translate_disk_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
            return write_snapshot(snapshot, directory, self.ranks.rank)

    def _commit_checkpoint(
        self, directory: StoragePath, manifest: CheckpointManifest, points: list[MetricPoint]
    ) -> None:
        with self._translate_disk_errors(directory):
            self.attempt.check_current()
            write_points(self.checkpoints.directory.parent, directory.name, points)
            manifest.write(directory)

    def _sync_and_prune(self, directory: StoragePath) -> None:
        self.tracker.schedule_sync()
        with self._translate_disk_errors(directory):
            self.checkpoints.prune_old(directory.name)

    @contextmanager
    def _translate_disk_errors(self, directory: StoragePath) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.attempt.check_current()  # a newer attempt deletes the incomplete files of an older one
            raise OperationalError(
                f"{directory} could not be written: {error.strerror or error}. Earlier checkpoints are intact. "
                "Fix the cause and rerun the command to resume."
            ) from None
