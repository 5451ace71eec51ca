"""Mirror a run directory into one MLflow run. If the store is unavailable, the sync is retried in the background."""

import os
import sys
import tempfile
import threading
import uuid
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chronorec.events.errors import UserError
from chronorec.events.storage.records import compute_fingerprint
from chronorec.serving.registry.client import DEFAULT_STORE, create_client, get_tracking_uri, open_artifacts
from chronorec.serving.registry.errors import ARTIFACT_LOCATION, classify_error, redact_credentials, translate_errors
from chronorec.serving.registry.stores import get_local_path, get_sqlite_path
from chronorec.trainer.run.checkpoints import CheckpointStore
from chronorec.trainer.run.directory import Run
from chronorec.trainer.run.metric_log import read_points, read_scores
from chronorec.trainer.tracking.experiments import (
    choose_model_root,
    create_experiment,
    find_experiment,
    get_artifact_location,
    get_implicit_directory,
    get_or_create_experiment,
)

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as MlflowRun

REPORT_FILENAME = "report.html"
_RUN_TAG, _SYNCED_STEP_TAG = "chronorec.run", "chronorec.delivered_through"
_REPORT_TAG = "chronorec.report"
_RETRY_INTERVAL_SECONDS = 2
_CLOSE_TIMEOUT_SECONDS = 10  # well below a typical termination grace period
_REMOTE_URI_PREFIXES = ("http", "postgresql", "mysql", "mssql", "databricks")


class Tracker:
    """A no-op tracker, used on every rank except rank 0."""

    def schedule_sync(self) -> None:
        """Send the new metrics in the run directory to MLflow, in the background."""

    def close(self, status: str | None = None) -> None:
        pass


class MlflowTracker(Tracker):
    def __init__(self, run: Run, tags: Mapping[str, Any]) -> None:
        self.run, self.tags = run, tags
        self._status: str | None = "RUNNING" if tags else None
        self._client: MlflowClient | None = None
        self._sync_requested, self._closing, self._closed = threading.Event(), False, False
        self._last_error: Exception | None = None
        if not get_tracking_uri().startswith(
            _REMOTE_URI_PREFIXES
        ):  # configuration errors of a local store are permanent
            try:
                self.sync_now()
            except Exception as error:
                if isinstance(classified_error := classify_error(error), UserError):
                    raise classified_error from None
                self._sync_requested.set()
        else:
            os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
            import mlflow  # noqa: F401 - concurrent imports from two threads can deadlock

            self._sync_requested.set()
        self._sync_thread = threading.Thread(target=self._run_sync_loop, daemon=True)
        self._sync_thread.start()

    def schedule_sync(self) -> None:
        self._sync_requested.set()

    def close(self, status: str | None = None) -> None:
        self._status, self._closing = status, True
        self._sync_requested.set()
        self._sync_thread.join(_CLOSE_TIMEOUT_SECONDS)
        self._closed = True
        if self._sync_thread.is_alive():
            print(
                "The latest metrics were not sent to MLflow. They are stored in the run directory; "
                "run `chronorec evaluate` or rerun the command to send them.",
                file=sys.stderr,
            )

    def _run_sync_loop(self) -> None:
        while not self._closed:
            self._sync_requested.wait(_RETRY_INTERVAL_SECONDS if self._last_error else None)
            self._sync_requested.clear()
            is_final_sync = self._closing
            try:
                self.sync_now()
            except Exception as error:  # a tracking error must not stop training
                if not self._last_error:
                    print(f"Sending metrics will be retried. {classify_error(error)}", file=sys.stderr)
                self._last_error = error
                continue
            self._last_error = None
            if is_final_sync:
                return

    def sync_now(self) -> None:
        self._client = self._client or create_client()
        sync_run(self._client, self.run, self.tags, self._status)


def _get_or_create_mlflow_run(client: "MlflowClient", chronorec_id: str, run_name: str) -> "MlflowRun":
    experiment = get_or_create_experiment(client)
    matches = client.search_runs([experiment], f"tags.`{_RUN_TAG}` = '{chronorec_id}'", max_results=1)
    return matches[0] if matches else client.create_run(experiment, run_name=run_name, tags={_RUN_TAG: chronorec_id})


def sync_run(client: "MlflowClient", run: Run, tags: Mapping[str, Any] | None = None, status: str | None = None) -> str:
    """Update the MLflow run that mirrors `run`, and return its id. This is idempotent."""
    from mlflow.entities import Metric, Param, RunTag

    mlflow_run = _get_or_create_mlflow_run(client, run.manifest.id, f"{run.config.model.name}-{run.manifest.id[:6]}")
    run_id, logged = mlflow_run.info.run_id, mlflow_run.data

    dataset = run.dataset.manifest
    params = run.config.flatten_settings() | {
        "dataset.fingerprint": dataset.fingerprint,
        "dataset.split": dataset.split.kind,
    }
    # MLflow params are immutable, so a setting that changed on resume is logged as a tag.
    changed_params = {key: value for key, value in params.items() if logged.params.get(key, str(value)) != str(value)}
    progress = CheckpointStore(run.directory).read_latest_state()
    synced_step = int(logged.tags.get(_SYNCED_STEP_TAG, -1))
    last_step = max(progress.step - progress.validation_due if progress else -1, synced_step)
    curves, scores = (
        [Metric(_format_metric_name(name), value, timestamp, step) for name, value, timestamp, step in points]
        for points in (read_points(run.directory, synced_step, last_step), read_scores(run.directory))
    )
    client.log_batch(
        run_id,
        metrics=curves + [score for score in scores if logged.metrics.get(score.key) != score.value],
        params=[Param(key, str(value)) for key, value in params.items() if key not in logged.params],
    )
    run_tags = {**(tags or {}), **changed_params, "folder": run.directory.absolute(), _SYNCED_STEP_TAG: last_step}
    if (run.directory / REPORT_FILENAME).exists():
        run_tags[_REPORT_TAG] = compute_fingerprint(report_html := (run.directory / REPORT_FILENAME).read_text())
        if logged.tags.get(_REPORT_TAG) != run_tags[_REPORT_TAG]:
            # An implicit directory may belong to another machine; a failed write there must not block the sync.
            ignored_errors = [OSError] if get_implicit_directory(mlflow_run.info) else []
            with translate_errors(ARTIFACT_LOCATION), suppress(*ignored_errors):
                client.log_text(run_id, report_html, REPORT_FILENAME)
    client.log_batch(run_id, tags=[RunTag(key, str(value)) for key, value in run_tags.items()])
    status = status or ("FINISHED" if progress and progress.finished else mlflow_run.info.status)
    if status != mlflow_run.info.status:
        (client.update_run if status == "RUNNING" else client.set_terminated)(run_id, status=status)
    return run_id


def _format_metric_name(name: str) -> str:
    return name.replace("@", "_at_")  # MLflow rejects "@" in metric names


def _is_tracking_enabled(may_create_store: bool) -> bool:
    may_be_local = os.environ.get("CHRONOREC_LOCAL_TRACKING") != "off" and (may_create_store or DEFAULT_STORE.exists())
    return bool(os.environ.get("MLFLOW_TRACKING_URI")) or may_be_local


def create_tracker(run: Run, tags: Mapping[str, Any] | None = None) -> Tracker:
    """Return a tracker for `run`. Only training, which passes `tags`, may create a store in the working directory."""
    return MlflowTracker(run, tags or {}) if _is_tracking_enabled(bool(tags)) else Tracker()


@dataclass(frozen=True)
class MlflowParentRun:
    """The parent MLflow run of a search's trials. Errors are suppressed, because each trial's tracker reports them."""

    id: str
    name: str

    def get_child_tags(self) -> dict[str, str]:
        with suppress(Exception):
            if _is_tracking_enabled(may_create_store=True):
                return {
                    "mlflow.parentRunId": _get_or_create_mlflow_run(create_client(), self.id, self.name).info.run_id
                }
        return {}

    def close(self, best_settings: Mapping[str, Any], scores: Mapping[str, float]) -> None:
        with suppress(Exception):
            for run_id in self.get_child_tags().values():
                client = create_client()
                for key, value in best_settings.items():  # as tags, since a resumed search may change them
                    client.set_tag(run_id, key, value)
                for name, score in scores.items():
                    client.log_metric(run_id, _format_metric_name(name), score)
                client.set_terminated(run_id)


def check_tracking_store() -> str:
    """Test a write to the store and its artifact location, and describe both. No SQLite file is created."""
    if not _is_tracking_enabled(may_create_store=True):
        return "no store: CHRONOREC_LOCAL_TRACKING is off"
    with translate_errors(), ExitStack() as cleanup:
        if (path := get_sqlite_path(get_tracking_uri())) and not path.exists():
            _check_directory(path.parent)
            store = f"{path} can be created"
            root = location = str(get_artifact_location())
        else:
            client, probe_name = create_client(), f"doctor-{uuid.uuid4().hex}"
            name, experiment = find_experiment(client)
            if experiment:
                experiment_id = experiment.experiment_id
            else:
                experiment_id = create_experiment(client, f"{name}-{probe_name}")
                cleanup.callback(client.delete_experiment, experiment_id)
            run = client.create_run(experiment_id, run_name=probe_name).info
            cleanup.callback(client.delete_run, run.run_id)
            client.set_terminated(run.run_id)
            store, root = f"{path or redact_credentials(get_tracking_uri())} is writable", choose_model_root(run)
            location = root.removesuffix(f"/{run.run_id}/artifacts")
        _check_artifacts(root)
    return f"{store}, with artifacts in {redact_credentials(str(get_local_path(location) or location))}"


def _check_artifacts(root: str) -> None:
    if directory := get_local_path(root):
        with translate_errors(ARTIFACT_LOCATION):
            _check_directory(directory)
        return
    with open_artifacts(root) as artifacts, tempfile.TemporaryDirectory() as temp_directory:
        (probe := Path(temp_directory, f"doctor-{uuid.uuid4().hex}")).write_text("probe")
        artifacts.log_artifact(str(probe))
        with suppress(Exception):  # jobs do not need permission to delete
            artifacts.delete_artifacts(probe.name)


def _check_directory(directory: Path) -> None:
    """Write a temporary file in `directory`, or in its nearest existing ancestor."""
    existing = next(path for path in (directory, *directory.parents) if path.exists())
    with tempfile.NamedTemporaryFile(dir=existing, buffering=0) as probe:
        probe.write(b"probe")
