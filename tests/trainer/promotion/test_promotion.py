import json
import sys
from pathlib import Path
from unittest import mock

import httpx
import pandas as pd
import pytest
from mlflow import MlflowClient

import chronorec
from chronorec import UserError
from chronorec.serving.registry import client
from chronorec.trainer.loop import training_loop
from chronorec.trainer.tracking.mlflow_tracker import check_tracking_store
from support import SMALL_SETTINGS, cli, cli_json, find_free_port, wait_until
from support.services.servers import MlflowServer, is_listening

pytestmark = pytest.mark.xdist_group("promotion")
CONVERGED_SETTINGS = SMALL_SETTINGS | {"train.max_steps": 400, "train.validate": False, "model.dropout": 0.1}


@pytest.fixture(scope="module")
def log(shop_log):
    return pd.read_csv(shop_log, dtype={"user_id": str, "item_id": str})


@pytest.fixture(scope="module")
def runs(shop, log, tmp_path_factory):
    directory = tmp_path_factory.mktemp("candidates")
    chronorec.train(shop, directory / "good", settings=CONVERGED_SETTINGS, final_fit=True)
    chronorec.train(shop, directory / "untrained", model="sasrec", settings=CONVERGED_SETTINGS | {"train.max_steps": 1})
    chronorec.train(shop, directory / "popularity", model="popularity")
    chronorec.train(shop, directory / "weak", settings=CONVERGED_SETTINGS | {"train.max_steps": 60})
    # An earlier log with an item removed, so that its row indexes refer to different items.
    earlier_log = log[(log["timestamp"] < log["timestamp"].quantile(0.6)) & (log["item_id"] != log["item_id"][0])]
    chronorec.prepare(earlier_log, directory / "earlier-data")
    chronorec.train(
        directory / "earlier-data", directory / "earlier", settings=CONVERGED_SETTINGS | {"train.max_steps": 200}
    )
    return directory


def get_champion_version(name):
    return MlflowClient().get_registered_model(name).aliases.get("champion")


def test_first_version_must_beat_baseline_and_promotion_is_idempotent(runs, shop, log, capsys):
    for run in ("untrained", "popularity"):
        code, stdout, _ = cli(capsys, "promote", runs / run, "--name=first")
        assert (
            code == 1
            and "does not beat popularity" in stdout
            and "95% interval" in stdout
            and get_champion_version("first") is None
        )
    first, repeated = (cli_json(capsys, "promote", runs / "good", "--name=first") for _ in range(2))
    assert (first["version"], first["promoted"], repeated["version"], repeated["promoted"]) == (3, True, 3, True)
    assert len(MlflowClient().search_model_versions("name = 'first'")) == 3

    # The gate scored the measured weights, and the alias serves the final ones.
    scores, tags = chronorec.evaluate(runs / "good"), MlflowClient().get_model_version("first", "3").tags
    assert first["gate"]["comparisons"]["popularity"]["rival"] == pytest.approx(scores.baseline["ndcg@10"])
    assert float(tags["test.ndcg_at_10"]) == pytest.approx(scores.metrics["ndcg@10"])
    assert tags["dataset.fingerprint"] == chronorec.inspect(shop).fingerprint and tags["code.version"]
    assert json.loads(tags["config"])["model"]["dim"] == 16
    served = chronorec.load("models:/first@champion")
    assert served.manifest.weights == "final" and served.version == "3" and len(served.recommend(log[:1])) == 10


def test_worse_model_requires_force_which_is_recorded_and_can_be_rolled_back(runs, capsys):
    chronorec.promote(runs / "good", "forced")
    rejected = chronorec.promote(runs / "weak", "forced")
    assert (
        not rejected.promoted
        and "worse than the champion" in rejected.gate.reason
        and int(get_champion_version("forced")) == 1
    )
    assert rejected.gate.comparisons["champion"].rival == pytest.approx(
        chronorec.evaluate(runs / "good").metrics["ndcg@10"]
    )
    forced = chronorec.promote(runs / "weak", "forced", force=True)
    assert (forced.version, forced.promoted, forced.forced, int(get_champion_version("forced"))) == (2, True, True, 2)
    assert MlflowClient().get_model_version("forced", "2").tags["chronorec.champion.forced"] == "true"
    assert cli_json(capsys, "rollback", "--name=forced")["version"] == int(get_champion_version("forced")) == 1
    code, _, stderr = cli(capsys, "rollback", "--name=forced")
    assert code == 2 and "there is no previous version" in stderr


def test_other_alias_is_also_gated_against_champion(runs):
    chronorec.promote(runs / "good", "challenged")
    rejected = chronorec.promote(runs / "weak", "challenged", alias="challenger")
    assert not rejected.promoted and "worse than the champion" in rejected.gate.reason
    assert chronorec.promote(runs / "good", "challenged", alias="challenger").promoted


def test_store_creation_is_atomic(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("alembic.op.batch_alter_table", mock.Mock(side_effect=KeyboardInterrupt))
        client.create_client().search_experiments()
    assert not (tmp_path / "mlflow.db").exists() and client.create_client().search_experiments()


def test_champion_from_another_dataset_is_compared_by_id_unless_test_events_leak(runs):
    assert chronorec.promote(runs / "earlier", "moving").promoted
    newer = chronorec.promote(runs / "good", "moving")
    comparisons = newer.gate.comparisons
    assert newer.promoted and comparisons["champion"].rival > comparisons["popularity"].rival
    older = chronorec.promote(runs / "earlier", "moving")
    assert not older.promoted and "No fair comparison" in older.gate.reason and int(get_champion_version("moving")) == 2


def test_unfinished_run_is_not_registered(shop, tmp_path, monkeypatch):
    monkeypatch.setattr(training_loop.TrainingLoop, "_run_validation", lambda *_: False)
    with pytest.raises(KeyboardInterrupt):
        chronorec.train(shop, tmp_path, settings=SMALL_SETTINGS | {"train.validate_every": 2})
    with pytest.raises(UserError, match="has not finished"):
        chronorec.promote(tmp_path, "unfinished", force=True)


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("promote good --name=x'--", "--name"),
        ("promote good --name=x --alias=latest", "reserves"),
        ("rollback --name=absent", "absent"),
        ("recommend models:/absent@champion --history=x", "absent"),
        ("recommend models:/first --history=x", "models:/NAME@ALIAS"),
    ],
)
def test_invalid_argument_is_named_in_error(runs, capsys, monkeypatch, command, expected_message):
    monkeypatch.chdir(runs)
    code, _, stderr = cli(capsys, *command.split())
    assert code == 2 and expected_message in stderr


@pytest.mark.slow
def test_promoted_model_is_served_through_mlflow_server(runs, log, jobs, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", MlflowServer(jobs, tmp_path).start().uri)
    assert "is writable, with artifacts in mlflow-artifacts:" in check_tracking_store()
    assert [experiment.name for experiment in MlflowClient().search_experiments()] == ["Default"]
    assert not [path for path in (tmp_path / "files").rglob("*") if path.is_file()]
    assert [chronorec.promote(runs / run, "shop").version for run in ("weak", "good", "good")] == [1, 2, 2]
    assert chronorec.rollback("shop").version == 1
    history = log[log["user_id"] == "1"][["user_id", "item_id", "timestamp"]]
    expected = chronorec.load("models:/shop@champion").recommend(history, top=3)
    mlflow_executable, port = Path(sys.executable).with_name("mlflow"), find_free_port()
    options = ["--model-uri=models:/shop@champion", "--env-manager=local", "--host=127.0.0.1", f"--port={port}"]
    job = jobs(mlflow_executable, "models", "serve", *options, PATH=f"{mlflow_executable.parent}:/usr/bin:/bin")
    wait_until(lambda: job.poll() is not None or is_listening(port))
    assert job.poll() is None, job.stderr_text
    unknown_event = {"user_id": "new", "item_id": "?", "timestamp": 1_710_000_000}
    body = {"dataframe_records": [*history.to_dict("records"), unknown_event], "params": {"top": 3}}
    predictions = httpx.post(f"http://127.0.0.1:{port}/invocations", json=body, trust_env=False, timeout=60).json()[
        "predictions"
    ]
    assert [row["item_id"] for row in predictions[:3]] == expected["item_id"].tolist() and predictions[3][
        "score"
    ] is None
