"""MLflow artifact locations, error classification and `check_tracking_store`."""

import errno
import os
import shutil
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest
from mlflow import MlflowClient

import chronorec
from chronorec import UserError
from chronorec.events.errors import OperationalError
from chronorec.serving.registry import client as registry
from chronorec.trainer.tracking import experiments
from chronorec.trainer.tracking.mlflow_tracker import check_tracking_store
from support import cli, find_free_port
from support.services.servers import run_postgres

pytestmark = pytest.mark.xdist_group("mlflow-stores")


@pytest.fixture(scope="module")
def run(shop, tmp_path_factory):
    return chronorec.train(shop, tmp_path_factory.mktemp("candidate"), model="popularity").run


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """A temporary working directory, like that of a pod."""
    (directory := tmp_path / "working").mkdir()
    monkeypatch.chdir(directory)
    return directory


@pytest.fixture
def database(run, working_directory, tmp_path, monkeypatch):
    """A SQLite store outside the working directory, in which the experiment does not exist yet."""
    (path := tmp_path / "shared volume" / "mlflow.db").parent.mkdir()
    shutil.copyfile(os.environ["MLFLOW_TRACKING_URI"].removeprefix("sqlite:///"), path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{path}")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "fresh")
    return path


@pytest.fixture
def database_server(database, monkeypatch):
    """The same store, treated as a database server: it has no file next to which artifacts can be stored."""
    monkeypatch.setattr(experiments, "get_sqlite_path", lambda uri: None)


def promote_and_get_source(run):
    """Promote `run`, check that it loads, and return the location of its model."""
    promoted = chronorec.promote(run, "stored", force=True)
    assert chronorec.load("models:/stored@champion").version == str(promoted.version)
    source = MlflowClient().get_model_version("stored", str(promoted.version)).source
    return source.removeprefix("file://").replace("%20", " ")


@pytest.mark.parametrize("has_implicit_location", [False, True])
def test_sqlite_store_keeps_models_next_to_database_file(run, database, working_directory, has_implicit_location):
    if has_implicit_location:
        MlflowClient().create_experiment("fresh")
    assert promote_and_get_source(run).startswith(f"{database.parent}/mlruns/") and not list(
        working_directory.iterdir()
    )


def test_database_server_requires_artifact_location(run, database_server, working_directory, tmp_path, monkeypatch):
    for command in (lambda: chronorec.promote(run, "stored", force=True), check_tracking_store):
        with pytest.raises(UserError, match=f"{working_directory}/mlruns.*Set CHRONOREC_ARTIFACT_LOCATION"):
            command()
    monkeypatch.setenv("CHRONOREC_ARTIFACT_LOCATION", "models")
    with pytest.raises(UserError, match="absolute path"):
        chronorec.promote(run, "stored", force=True)
    monkeypatch.setenv("CHRONOREC_ARTIFACT_LOCATION", str(tmp_path / "models"))
    assert promote_and_get_source(run).startswith(f"{tmp_path}/models/") and not list(working_directory.iterdir())


def test_implicit_location_with_models_is_accepted_and_missing_champion_is_replaceable(
    run, database_server, working_directory, tmp_path, monkeypatch
):
    MlflowClient().create_experiment("fresh")
    monkeypatch.setenv("CHRONOREC_ARTIFACT_LOCATION", str(working_directory))
    source = promote_and_get_source(run)
    monkeypatch.delenv("CHRONOREC_ARTIFACT_LOCATION")
    MlflowClient().delete_model_version_tag("stored", "1", registry.ROOT_TAG)  # as the first release registered it
    assert promote_and_get_source(run) == source and source.startswith(f"{working_directory}/mlruns/")

    shutil.rmtree(working_directory / "mlruns")
    with pytest.raises(UserError, match="files of version 1 of stored are not in"):
        chronorec.load("models:/stored@champion")
    monkeypatch.setenv("CHRONOREC_ARTIFACT_LOCATION", str(tmp_path / "models"))
    assert "files are missing" in chronorec.promote(run, "stored").gate.reason
    assert promote_and_get_source(run).startswith(f"{tmp_path}/models/")


@pytest.mark.slow
def test_models_are_stored_on_s3(run, database, store, monkeypatch):
    monkeypatch.setenv("CHRONOREC_ARTIFACT_LOCATION", "s3://shop/mlflow")
    assert check_tracking_store() == f"{database} is writable, with artifacts in s3://shop/mlflow"
    assert store.list_objects_v2(Bucket="shop", Prefix="mlflow/")["KeyCount"] == 0
    key = promote_and_get_source(run).removeprefix("s3://shop/")
    assert b"chronorec.serving.pyfunc" in store.get_object(Bucket="shop", Key=f"{key}/MLmodel")["Body"].read()

    monkeypatch.setenv("CHRONOREC_ARTIFACT_LOCATION", "s3://misspelt")
    with pytest.raises(UserError, match=r"artifact location cannot be used.*NoSuchBucket"):
        check_tracking_store()
    monkeypatch.setitem(sys.modules, "boto3", None)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "other")  # MLflow caches its client for each key
    monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", os.environ["AWS_ENDPOINT_URL"])
    with pytest.raises(UserError, match="s3 extra"):
        chronorec.load("models:/stored@champion")


def test_deleted_experiment_is_replaced_by_numbered_one(shop, database, tmp_path):
    client = MlflowClient()
    for name in ("fresh", "fresh-2"):
        client.delete_experiment(client.create_experiment(name))
    chronorec.train(shop, tmp_path / "run", model="popularity")
    (mlflow_run,) = client.search_runs([client.get_experiment_by_name("fresh-3").experiment_id])
    assert mlflow_run.info.status == "FINISHED" and client.get_experiment_by_name("fresh").lifecycle_stage == "deleted"


@pytest.mark.parametrize(
    ("uri", "expected_message"),
    [
        ("sqlite:///{}", "unable to open database file"),
        ("sqlite:///{}/text/mlflow.db", "File exists"),
        ("sqlite:///{}/text", "not a database"),
        ("{}/mlruns", "migrate-filestore"),
        ("file://{}/mlruns", "migrate-filestore"),
        ("mssql+pymssql://ada:hunter2@127.0.0.1:1/db", "module 'pymssql'"),
        ("postgresql://ada:hunter2/db", "malformed"),
    ],
)
def test_unusable_store_is_rejected_without_retries(run, shop, tmp_path, monkeypatch, capsys, uri, expected_message):
    (tmp_path / "text").write_text("This is no database. " * 10)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri.format(tmp_path))
    monkeypatch.setattr("mlflow.store.db.utils.time", clock := mock.Mock())
    commands = [["promote", run, "--name=x"], ["train", shop, "--model=popularity", "--out", tmp_path / "run"]]
    for command in commands[: 1 if "ada" in uri else 2]:  # a remote store's errors never stop training
        code, _, stderr = cli(capsys, *command)
        assert code == 2 and expected_message in stderr and "hunter2" not in stderr
    assert not clock.sleep.called and not (tmp_path / "mlruns").exists()


@pytest.mark.parametrize("uri", ["databricks", "databricks://profile", "databricks-uc", "uc:http://127.0.0.1:1"])
def test_databricks_registry_is_rejected_before_any_request(run, monkeypatch, capsys, uri):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", uri)
    monkeypatch.setattr(registry, "create_client", mock.Mock(side_effect=AssertionError))
    for command in (f"promote {run} --name=a.b.c", "rollback --name=a.b.c", "recommend models:/a@b --history=x"):
        code, _, stderr = cli(capsys, *command.split())
        assert code == 2 and "no aliases" in stderr and "MLFLOW_REGISTRY_URI" in stderr


@contextmanager
def serve_status(status):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_error(status)

        do_PUT = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("status", "expected_message"),
    [(401, "refused the credentials"), (403, "refused the credentials"), (404, "unavailable"), (503, "unavailable")],
)
def test_outage_or_denied_access_is_operational_error(monkeypatch, capsys, status, expected_message):
    with serve_status(status) as address:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ada:hunter2@{address}")
        code, _, stderr = cli(capsys, "rollback", "--name=x")
        assert code == 1 and expected_message in stderr and "hunter2" not in stderr
        with pytest.raises(OperationalError, match=expected_message):
            check_tracking_store()


def test_object_store_access_denial_is_operational_error(database, store, monkeypatch):
    monkeypatch.setenv("CHRONOREC_ARTIFACT_LOCATION", "s3://shop/mlflow")
    with (
        serve_status(403) as address,
        pytest.raises(OperationalError, match="artifact location refused the credentials"),
    ):
        monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", f"http://{address}")
        check_tracking_store()


def test_check_creates_no_store_and_detects_read_only_directory(working_directory, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert (
        check_tracking_store()
        == f"{working_directory}/mlflow.db can be created, with artifacts in {working_directory}/mlruns"
    )
    assert not list(working_directory.iterdir())
    read_only = OSError(errno.EROFS, "Read-only file system", str(working_directory))  # file modes do not restrict root
    monkeypatch.setattr("tempfile.NamedTemporaryFile", mock.Mock(side_effect=read_only))
    with pytest.raises(UserError, match=r"Read-only file system.*MLFLOW_TRACKING_URI"):
        check_tracking_store()


def test_check_leaves_no_visible_changes_and_detects_read_only_store(database, tmp_path, monkeypatch):
    def list_visible_state():
        ids = [experiment.experiment_id for experiment in MlflowClient().search_experiments()]
        return ids, [run.info.run_id for run in MlflowClient().search_runs(ids)], sorted(tmp_path.rglob("*"))

    expected = list_visible_state()
    for name in ("fresh", "chronorec"):
        monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", name)
        assert check_tracking_store().startswith(f"{database} is writable") and list_visible_state() == expected
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///file:{database}?mode=ro&uri=true")
    with pytest.raises(UserError, match="readonly database"):
        check_tracking_store()


@pytest.mark.slow
def test_concurrent_store_creation_succeeds_in_all_jobs(jobs, tmp_path):
    program = "from chronorec.serving.registry.client import create_client; "
    program += "from chronorec.trainer.tracking.experiments import *; "
    program += "print(get_or_create_experiment(create_client()))"
    uri = f"sqlite:///{tmp_path}/store/mlflow.db?timeout=30"
    started_jobs = [jobs(sys.executable, "-c", program, MLFLOW_TRACKING_URI=uri) for _ in range(2)]
    assert [job.assert_exit_code(0).output for job in started_jobs] == ["1\n"] * 2
    assert [path.name for path in (tmp_path / "store").iterdir()] == ["mlflow.db"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("initdb"), reason="PostgreSQL is not installed")
def test_postgresql_store_classifies_errors_and_stores_models(run, working_directory, tmp_path, monkeypatch):
    pytest.importorskip("psycopg2")

    def select_store(password, port, name):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"postgresql+psycopg2://postgres:{password}@127.0.0.1:{port}/{name}")

    with run_postgres("hunter2") as port:
        for arguments, error_class, expected_message in [
            (("hunter3", port, "postgres"), OperationalError, "refused the credentials"),
            (("hunter2", find_free_port(), "postgres"), OperationalError, "unavailable"),
            (("hunter2", port, "misspelt"), UserError, "does not exist"),
            (("hunter2", port, "postgres"), UserError, "Set CHRONOREC_ARTIFACT_LOCATION"),
        ]:
            select_store(*arguments)
            with pytest.raises(error_class, match=expected_message) as error_info:
                chronorec.promote(run, "stored", force=True)
            assert "hunter" not in str(error_info.value)
        monkeypatch.setenv("CHRONOREC_ARTIFACT_LOCATION", str(tmp_path / "models"))
        assert promote_and_get_source(run).startswith(f"{tmp_path}/models/") and "hunter" not in check_tracking_store()
