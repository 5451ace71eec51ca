import os
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from mlflow import MlflowClient

import chronorec
from chronorec import UserError
from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.events.batch import Batch
from chronorec.events.dataset.reader import Dataset
from chronorec.events.jagged import SECOND
from chronorec.events.prepare import buckets
from chronorec.trainer.run.checkpoints import CheckpointStore
from chronorec.trainer.run.directory import Run
from chronorec.trainer.run_evaluation import load_measured_model
from support import SMALL_SETTINGS, as_options, create_dataset, create_histories, find_mlflow_run, snapshot
from support.scenarios import create_learner

HOOKED_MODEL = "support.models.hooked:Hooked"


def load_weights(run):
    """Return the measured weights, without the rows of items that were never trained."""
    opened_run = Run.open(run)
    model, tables, _ = load_measured_model(opened_run, DistributedContext())
    return (
        model.state_dict()
        | tables.get_weights()
        | {"item": tables.get_weights()["item"][opened_run.dataset.trained_items]}
    )


def assert_same_weights(first, second):
    torch.testing.assert_close(load_weights(first), load_weights(second), rtol=0, atol=0)


def test_augment_hook_and_extra_loss_affect_training(shop, tmp_path):
    def train_and_get_loss(name, **model_settings):
        run_settings = SMALL_SETTINGS | {"train.max_steps": 1, "train.validate": False, "model": model_settings}
        return chronorec.train(shop, tmp_path / name, model=HOOKED_MODEL, settings=run_settings).loss

    assert train_and_get_loss("plain", penalty=0, blank_every=1) < train_and_get_loss(
        "penalised", penalty=10, blank_every=1
    )
    train_and_get_loss("blanked", penalty=0)
    assert not torch.equal(load_weights(tmp_path / "plain")["blank"][1], load_weights(tmp_path / "blanked")["blank"][1])


@pytest.mark.parametrize(("backend", "model"), [("local", "ticoserec"), ("torchrec", "sasrec")])
def test_resumed_run_matches_uninterrupted_run(shop, tmp_path, backend, model):
    settings = SMALL_SETTINGS | {
        "model.name": model,
        "tables.backend": backend,
        "train.validate": False,
        "train.batch_size": 128,
        "train.warmup_steps": 8,
    }
    uninterrupted = chronorec.train(shop, tmp_path / "uninterrupted", settings=settings | {"train.max_steps": 20})
    chronorec.train(shop, tmp_path / "resumed", settings=settings | {"train.max_steps": 5})
    resumed = chronorec.train(shop, tmp_path / "resumed", settings=settings | {"train.max_steps": 20})
    assert (uninterrupted.resumed_from, resumed.resumed_from, resumed.tables) == (
        None,
        5,
        backend,
    ) and uninterrupted.epochs > 2
    assert (resumed.loss, resumed.targets) == (uninterrupted.loss, uninterrupted.targets)
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "resumed")
    rerun = chronorec.train(shop, tmp_path / "resumed", settings=settings | {"train.max_steps": 20})
    assert rerun == resumed.model_copy(update={"resumed_from": 20})


@pytest.mark.parametrize("nproc", [1, 2])
def test_sigint_saves_checkpoint_and_run_resumes_at_another_world_size(shop, tmp_path, nproc):
    settings = SMALL_SETTINGS | {"tables.backend": "auto", "train.validate_every": 20, "train.patience": 10**6}
    command = [sys.executable, "-m", "chronorec", "train", shop, "--out", tmp_path, "--nproc", str(nproc)]
    with subprocess.Popen([*command, *as_options(settings)], stderr=subprocess.PIPE, text=True, process_group=0) as job:
        assert any("validation" in line for line in job.stderr)
        os.killpg(job.pid, signal.SIGINT)
        stderr_text = job.stderr.read()
    assert job.returncode == 130 and "Traceback" not in stderr_text
    step = CheckpointStore(tmp_path).read_latest_state().step
    assert f"saved at step {step}" in stderr_text and find_mlflow_run(tmp_path).info.status == "KILLED"
    resumed = chronorec.train(shop, tmp_path, settings=settings | {"train.max_steps": step + 3})
    assert (resumed.resumed_from, resumed.steps, find_mlflow_run(tmp_path).info.status) == (
        step,
        step + 3,
        "FINISHED",
    )


def test_early_stopping_keeps_and_tracks_best_step(shop, tmp_path):
    settings = SMALL_SETTINGS | {
        "train.validate_every": 10,
        "train.patience": 3,
        "train.min_gain": 0,
        "checkpoint.every_steps": 4,
    }
    trained = chronorec.train(shop, tmp_path, settings=settings | {"tables.learning_rate": 0.3})
    assert trained.steps == trained.measured_step + 30 and len(list((tmp_path / "checkpoints").iterdir())) == 3
    scores = chronorec.evaluate(tmp_path, part="validation")
    assert scores.metrics["ndcg@10"] == pytest.approx(trained.validation["ndcg@10"])

    run = find_mlflow_run(tmp_path)
    curve = MlflowClient().get_metric_history(run.info.run_id, "validation/ndcg_at_10")
    assert max(curve, key=lambda point: point.value).step == trained.measured_step
    assert run.data.params["dataset.fingerprint"] == Dataset(shop).manifest.fingerprint
    assert run.data.params["model.dim"] == "16" and run.data.metrics["train/targets_per_second"] > 0
    assert run.data.metrics["train/loss"] == trained.loss
    assert run.data.metrics["validation/full/seen-keep/recall_at_50"] == scores.metrics["recall@50"]


def test_gains_below_min_gain_trigger_early_stopping(shop, tmp_path):
    settings = SMALL_SETTINGS | {"train.validate_every": 5, "train.patience": 2, "train.min_gain": 100}
    assert chronorec.train(shop, tmp_path, settings=settings).steps == 15


@pytest.mark.parametrize("model", ["sasrec", "pimi", "ticoserec"])
def test_randomizing_test_events_does_not_change_measured_weights(shop_log, shop, tmp_path, monkeypatch, model):
    monkeypatch.setattr(buckets, "ROW_GROUP_EVENTS", 200)
    log, rng = pd.read_csv(shop_log), np.random.default_rng(0)
    test_start = Dataset(shop).manifest.split.test_from // SECOND
    is_test_event = log["timestamp"] >= test_start
    # Random users, items (including new ones) and timestamps. One event is exactly on the split boundary.
    random_ids = {name: rng.integers(600, size=is_test_event.sum()) for name in ("user_id", "item_id")}
    randomized_log = pd.concat(
        [pd.DataFrame(random_ids | {"timestamp": test_start + 7 * np.arange(is_test_event.sum())}), log[~is_test_event]]
    )
    settings = SMALL_SETTINGS | {"train.max_steps": 60, "train.validate_every": 10, "train.patience": 2}
    original, randomized = (
        chronorec.run(events, tmp_path / name, model=model, settings=settings, min_events=3)
        for name, events in (("original", log), ("randomized", randomized_log))
    )
    assert original.metrics["ndcg@10"] > 2 * randomized.metrics["ndcg@10"]
    compared_fields = {"steps", "targets", "loss", "measured_step", "validation"}
    assert original.trained.model_dump(include=compared_fields) == randomized.trained.model_dump(
        include=compared_fields
    )
    assert_same_weights(original.trained.run, randomized.trained.run)


def test_resume_rejects_changed_settings_or_dataset(shop, shop_log, tmp_path):
    settings = SMALL_SETTINGS | {"train.max_steps": 1}
    chronorec.train(shop, tmp_path / "run", settings=settings)
    before = snapshot(tmp_path / "run")
    with pytest.raises(UserError, match=r"model\.dim was 16, not 32"):
        chronorec.train(shop, tmp_path / "run", settings=settings | {"model.dim": 32})
    with pytest.raises(UserError, match="another dataset"):
        chronorec.train(
            chronorec.prepare(shop_log, tmp_path / "other", split="none").dataset,
            tmp_path / "run",
            settings=settings,
        )
    assert snapshot(tmp_path / "run") == before


def test_non_finite_loss_is_never_checkpointed(shop, tmp_path):
    diverging_settings = {
        "tables.optimizer": "sgd",
        "tables.learning_rate": 1e30,
        "train.validate": False,
        "checkpoint.every_steps": 1,
    }
    with pytest.raises(UserError, match="learning_rate"):
        chronorec.train(shop, tmp_path, settings=SMALL_SETTINGS | diverging_settings)
    assert all(values.isfinite().all() for values in load_weights(tmp_path).values())
    assert find_mlflow_run(tmp_path).info.status == "FAILED"


def test_run_without_validation_cases_finishes_and_is_not_retrained(tmp_path):
    rows = [("old", n % 5, n) for n in range(40)] + [(f"new {n}", 1, 100 + n) for n in range(10)]
    dataset = create_dataset(rows, tmp_path / "data").directory
    first, rerun = (chronorec.train(dataset, tmp_path / "run", settings=SMALL_SETTINGS) for _ in range(2))
    assert first.validation == {} and first.measured_step == first.steps == rerun.steps == rerun.resumed_from


def test_input_swapping_does_not_change_targets(shop):
    learner = create_learner(
        Dataset(shop), "chrono", DistributedContext(), {"augment.swap": 0.5, "model.shuffle": True}
    )
    histories = create_histories([[(item, 1_700_000_000 + item) for item in range(12)]] * 9, every_token=True)
    batch = learner.augment_batch(Batch(histories, histories.items + 1))
    assert torch.equal(batch.targets, histories.items + 1) and (batch.histories.items != histories.items).sum() > 30
