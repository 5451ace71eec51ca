"""Training jobs in subprocesses, for fault injection."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import torch

from chronorec.trainer.run.checkpoints import CheckpointStore
from support import as_options, wait_until

CHRONOREC = [sys.executable, "-m", "chronorec"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
# Exercises all resumable state: shuffling, dropout, negatives, both optimizers, a schedule and early stopping.
TRAINING_SETTINGS = {
    "model.dim": 16,
    "model.max_length": 12,
    "loss.negatives": 32,
    "train.batch_size": 48,
    "train.warmup_steps": 30,
    "train.validate_every": 20,
    "train.patience": 3,
    "train.max_steps": 120,
    "evaluation.max_events_in_training": 200,
    "checkpoint.every_steps": 3,
}


def build_train_arguments(dataset, output_directory, **overrides):
    return ["train", dataset, "--out", output_directory, *as_options(TRAINING_SETTINGS | overrides), "--json"]


class Job(subprocess.Popen):
    def __init__(self, command, log_path, environment):
        self.log_path = log_path
        with log_path.open("w") as stderr_file, log_path.with_suffix(".out").open("w") as stdout_file:
            super().__init__(
                list(map(str, command)), stdout=stdout_file, stderr=stderr_file, process_group=0, env=environment
            )

    @property
    def stderr_text(self):
        return self.log_path.read_text()

    @property
    def output(self):
        return self.log_path.with_suffix(".out").read_text()

    def list_workers(self):
        children = psutil.Process(self.pid).children()
        return sorted(children, key=lambda child: child.environ().get("RANK", ""))

    def assert_exit_code(self, expected_code, timeout_seconds=180):
        assert self.wait(timeout_seconds) == expected_code, self.stderr_text
        return self

    def kill_process_tree(self):
        """Send SIGKILL to the job and all of its descendants."""
        if self.poll() is None:
            for process in [psutil.Process(self.pid), *psutil.Process(self.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)
            self.wait()

    def wait_for_checkpoint(self, run, after_step=0):
        """Wait until `run` has a checkpoint at a step greater than `after_step`."""

        def has_checkpoint():
            assert self.poll() is None, self.stderr_text
            return get_saved_step(run) > after_step

        wait_until(has_checkpoint)
        return self


class JobLauncher:
    def __init__(self, directory):
        self.directory, self.started = directory, []

    def __call__(self, *command, environment=os.environ, **variables):
        self.started.append(Job(command, self.directory / f"job-{len(self.started)}.log", {**environment, **variables}))
        return self.started[-1]

    def close(self):
        for job in self.started:
            job.kill_process_tree()


def get_saved_step(run):
    with suppress(OSError):  # the checkpoint directory may be pruned concurrently
        if state := CheckpointStore(run).read_latest_state():
            return state.step
    return 0


def read_last_checkpoint(run):
    """Return the last checkpoint's training state, without timings, and its tensors."""
    checkpoints = CheckpointStore(run)
    state = checkpoints.read_latest_state()
    reader = checkpoints.open_step(state.step)
    tensors = {
        (shard.name, shard.row, shard.columns): reader._read_cached_file(file_index)[str(shard_index)]
        for file_index, file in enumerate(reader.files)
        for shard_index, shard in enumerate(file.pieces)
    }
    return state.model_dump(exclude={"seconds", "input_seconds"}), tensors


def assert_same_run(first_run, second_run):
    (state, tensors), (other_state, other_tensors) = read_last_checkpoint(first_run), read_last_checkpoint(second_run)
    assert state == other_state and state["finished"]
    torch.testing.assert_close(tensors, other_tensors, rtol=0, atol=0)
