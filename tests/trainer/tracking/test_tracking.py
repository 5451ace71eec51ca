import os
import sqlite3
from contextlib import closing

import pytest
from mlflow import MlflowClient

import chronorec
from chronorec import UserError
from chronorec.trainer.tracking import mlflow_tracker
from support import LOCAL_SETTINGS, find_free_port, find_mlflow_run, wait_until
from support.processes import CHRONOREC, TRAINING_SETTINGS, build_train_arguments, get_saved_step
from support.services.servers import MlflowServer

SETTINGS = TRAINING_SETTINGS | LOCAL_SETTINGS | {"train.max_steps": 30}


def get_logged_steps(run):
    return sorted(
        point.step for point in MlflowClient().get_metric_history(find_mlflow_run(run).info.run_id, "train/loss")
    )


def test_metrics_are_synced_later_if_server_was_unreachable(shop, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://ada:hunter2@127.0.0.1:{find_free_port()}")
        patch.setattr(mlflow_tracker, "_CLOSE_TIMEOUT_SECONDS", 1)
        assert chronorec.train(shop, tmp_path, settings=SETTINGS).steps == 30
    stderr = capsys.readouterr().err
    assert "will be retried. MLflow's store is unavailable" in stderr and "hunter2" not in stderr
    chronorec.evaluate(tmp_path)
    assert get_logged_steps(tmp_path) == [10, 20, 30] and find_mlflow_run(tmp_path).info.status == "FINISHED"


def test_unusable_local_store_is_rejected(shop, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "unknown-scheme://ada:hunter2@127.0.0.1")
    with pytest.raises(UserError, match="MLFLOW_TRACKING_URI") as error_info:
        chronorec.train(shop, tmp_path, settings=SETTINGS)
    assert "hunter2" not in str(error_info.value)


@pytest.mark.slow
def test_training_continues_during_server_outage_and_metrics_are_synced(shop, jobs, tmp_path, monkeypatch):
    server, run = MlflowServer(jobs, tmp_path).start(), tmp_path / "run"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    unbounded_settings = {"train.max_steps": 10**6, "train.validate": False, "checkpoint.every_steps": 50}
    job = jobs(*CHRONOREC, *build_train_arguments(shop, run, **unbounded_settings)).wait_for_checkpoint(
        run, after_step=300
    )
    server.job.kill_process_tree()
    wait_until(lambda: "MLflow's store is unavailable" in job.stderr_text)
    job.wait_for_checkpoint(run, after_step=get_saved_step(run) + 100)
    unsynced_step = get_saved_step(run)
    server.start()
    wait_until(lambda: unsynced_step in get_logged_steps(run))
    job.terminate()
    job.assert_exit_code(130)
    assert get_logged_steps(run) == list(range(10, get_saved_step(run) + 1, 10))


@pytest.mark.slow
def test_locked_store_only_delays_metrics(shop, jobs, tmp_path):
    chronorec.train(shop, tmp_path / "earlier", model="popularity")  # so that the store exists
    with closing(sqlite3.connect(os.environ["MLFLOW_TRACKING_URI"].removeprefix("sqlite:///"))) as connection:
        connection.execute("BEGIN IMMEDIATE")
        job = jobs(*CHRONOREC, *build_train_arguments(shop, tmp_path / "run")).wait_for_checkpoint(
            tmp_path / "run", after_step=0
        )
    job.assert_exit_code(0)
    chronorec.evaluate(tmp_path / "run")
    assert find_mlflow_run(tmp_path / "run").info.status == "FINISHED"
