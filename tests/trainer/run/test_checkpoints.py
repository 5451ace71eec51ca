import errno
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
import torch

import chronorec
from chronorec import UserError
from chronorec.events.errors import OperationalError
from chronorec.trainer.loop import checkpoint_writer, training_loop
from chronorec.trainer.run.attempts import Attempt, AttemptSupersededError
from chronorec.trainer.run.checkpoints import CheckpointStore
from chronorec.trainer.step.learner import Learner
from support import LOCAL_SETTINGS, cli
from support.processes import TRAINING_SETTINGS, assert_same_run, build_train_arguments, get_saved_step

SETTINGS = TRAINING_SETTINGS | LOCAL_SETTINGS | {"train.max_steps": 45}


@pytest.fixture(scope="module")
def reference_run(shop, tmp_path_factory):
    return chronorec.train(shop, tmp_path_factory.mktemp("reference"), settings=SETTINGS).run


@pytest.mark.parametrize("corruption", ["flip", "truncate", "remove", "manifest"])
def test_corrupt_checkpoint_falls_back_to_previous_one(shop, reference_run, tmp_path, capsys, corruption):
    run = shutil.copytree(reference_run, tmp_path / "run")
    (file,) = max((run / "checkpoints").iterdir()).glob("*.json" if corruption == "manifest" else "*.safetensors")
    data = file.read_bytes()
    file.unlink() if corruption == "remove" else file.write_bytes(
        data[:-1] + bytes([data[-1] ^ 1]) * (corruption == "flip")
    )
    assert chronorec.train(shop, run, settings=SETTINGS).resumed_from == 42
    assert f"{file} is" in capsys.readouterr().err
    assert_same_run(run, reference_run)


def test_run_with_only_corrupt_checkpoints_is_not_restarted(shop, reference_run, tmp_path):
    run = shutil.copytree(reference_run, tmp_path / "run")
    for file in run.rglob("*.safetensors"):
        file.write_bytes(b"")
    for command in (lambda: chronorec.train(shop, run, settings=SETTINGS), lambda: chronorec.evaluate(run)):
        with pytest.raises(UserError, match="damaged"):
            command()


def test_training_continues_during_checkpoint_write(shop, reference_run, tmp_path, monkeypatch):
    step_reached, update_tower, write_snapshot = (
        threading.Event(),
        Learner.update_tower,
        checkpoint_writer.write_snapshot,
    )
    monkeypatch.setattr(
        Learner, "update_tower", lambda *args: (update_tower(*args), args[1] == 4 and step_reached.set())
    )
    monkeypatch.setattr(
        checkpoint_writer, "write_snapshot", lambda *args: write_snapshot(*args) if step_reached.wait(30) else None
    )
    assert_same_run(chronorec.train(shop, tmp_path, settings=SETTINGS).run, reference_run)


def test_stop_interrupts_validation_and_resume_repeats_it(shop, reference_run, tmp_path, monkeypatch):
    score_model = training_loop.score_model
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training_loop, "score_model", lambda *args: (args[-1].stop_event.set(), score_model(*args))[1])
        chronorec.train(shop, tmp_path, settings=SETTINGS)
    saved_state = CheckpointStore(tmp_path).read_latest_state()
    assert (saved_state.step, saved_state.validation_due, saved_state.best_step) == (20, True, None)
    assert_same_run(chronorec.train(shop, tmp_path, settings=SETTINGS).run, reference_run)


def test_non_finite_gradient_is_never_checkpointed(shop, tmp_path, monkeypatch):
    update_tower = Learner.update_tower

    def inject_nan_gradient(learner, step):
        learner.parameters["positions"].grad *= torch.nan if step == 5 else 1
        update_tower(learner, step)

    monkeypatch.setattr(Learner, "update_tower", inject_nan_gradient)
    with pytest.raises(UserError, match=r"is nan at step 7|not finite at step 6"):
        chronorec.train(shop, tmp_path, settings=SETTINGS)
    assert get_saved_step(tmp_path) == 3


def test_full_disk_preserves_saved_checkpoints(shop, reference_run, tmp_path, capsys):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        chronorec.train(shop, tmp_path / "run", settings=SETTINGS | {"train.max_steps": 9, "train.validate": False})
        (tmp_path / "padding").write_bytes(bytes(shutil.disk_usage(tmp_path).free - 30_000))
        resume_arguments = build_train_arguments(shop, tmp_path / "run", **SETTINGS | {"train.validate": False})
        code, _, stderr = cli(capsys, *resume_arguments)
        assert code == 1 and "No space left" in stderr and len(list(tmp_path.glob("run/checkpoints/*"))) == 2
        (tmp_path / "padding").unlink()
        assert '"resumed_from":9' in cli(capsys, *resume_arguments)[1]
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def test_superseded_attempt_saves_no_checkpoint(shop, reference_run, tmp_path, monkeypatch):
    score_model = training_loop.score_model
    with monkeypatch.context() as patch, pytest.raises(OperationalError, match="taken over"):
        patch.setattr(training_loop, "score_model", lambda *args: (Attempt.claim_next(tmp_path), score_model(*args))[1])
        chronorec.train(shop, tmp_path, settings=SETTINGS)
    assert get_saved_step(tmp_path) < 20
    assert_same_run(chronorec.train(shop, tmp_path, settings=SETTINGS).run, reference_run)


def test_superseded_job_cannot_reclaim_run_after_restart(tmp_path, monkeypatch):
    def claim_attempt(job_id, restart_count):
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", job_id)
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restart_count))
        return Attempt.claim_next(tmp_path).number

    assert [claim_attempt("old", 0), claim_attempt("old", 1), claim_attempt("new", 1)] == [1, 2, 3]
    with pytest.raises(AttemptSupersededError):
        claim_attempt("old", 2)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--nproc=2", "--set=tables.sharding=column-wise", "--set=model.dim=12"], "multiples of 4"),
        (["--set=tables.memory=host"], "cache on a GPU"),
        (["--nodes=2", "--node-rank=0"], "--rendezvous"),
        (["--nodes=2", "--node-rank=2", "--rendezvous=127.0.0.1:9"], "--node-rank"),
    ],
)
def test_invalid_layout_is_rejected_before_any_write(shop, tmp_path, capsys, options, expected_message):
    code, _, stderr = cli(capsys, "train", shop, "--out", tmp_path / "run", *options)
    assert code == 2 and expected_message in stderr and not (tmp_path / "run").exists()


def test_transient_read_error_prunes_nothing(reference_run, tmp_path, monkeypatch):
    run = shutil.copytree(reference_run, tmp_path / "run")
    before, read_bytes = sorted((run / "checkpoints").iterdir()), Path.read_bytes

    def read_or_fail(path):
        if path.parent == before[0]:
            raise OSError(errno.EIO, "Input/output error")
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", read_or_fail)
    with pytest.raises(OperationalError, match="Input/output error"):
        CheckpointStore(run).prune_old(before[-1].name)
    assert sorted((run / "checkpoints").iterdir()) == before
