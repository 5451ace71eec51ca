"""Choose the MLflow experiment of a run, and a durable location for its models."""

import os
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING

from chronorec.events.errors import UserError
from chronorec.serving.registry.client import get_tracking_uri
from chronorec.serving.registry.stores import get_local_path, get_sqlite_path

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment, RunInfo

_DEFAULT_DIRECTORY = "mlruns"  # MLflow's default, relative to the working directory of the experiment's creator


def find_experiment(client: "MlflowClient") -> tuple[str, "Experiment | None"]:
    """Return the experiment name to use, and the experiment if it exists. A deleted NAME is followed by NAME-2."""
    base_name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "chronorec"
    names = chain([base_name], (f"{base_name}-{number}" for number in count(2)))
    candidates = ((name, client.get_experiment_by_name(name)) for name in names)
    return next(
        (name, experiment)
        for name, experiment in candidates
        if not experiment or experiment.lifecycle_stage == "active"
    )


def get_or_create_experiment(client: "MlflowClient") -> str:
    name, experiment = find_experiment(client)
    return experiment.experiment_id if experiment else create_experiment(client, name)


def create_experiment(client: "MlflowClient", name: str) -> str:
    from mlflow.exceptions import MlflowException

    try:
        return client.create_experiment(name, get_artifact_location())
    except MlflowException:
        if experiment := client.get_experiment_by_name(name):  # another job created it concurrently
            return experiment.experiment_id
        raise


def get_artifact_location() -> str | None:
    """Return CHRONOREC_ARTIFACT_LOCATION, else a SQLite store's directory, else None (the server's default)."""
    return _get_configured_location() or _get_sqlite_location()


def _get_configured_location() -> str | None:
    location = os.environ.get("CHRONOREC_ARTIFACT_LOCATION", "").rstrip("/")
    if not location or not (path := get_local_path(location)):
        return location or None
    if not path.is_absolute():
        raise UserError(
            f"CHRONOREC_ARTIFACT_LOCATION is '{location}'. Give an absolute path, or a URI such as s3://..."
        )
    return path.as_uri()


def _get_sqlite_location() -> str | None:
    path = get_sqlite_path(get_tracking_uri())
    return path.with_name(_DEFAULT_DIRECTORY).as_uri() if path else None


def get_implicit_directory(run: "RunInfo") -> Path | None:
    """Return the experiment's artifact directory if MLflow derived it from a process's working directory."""
    path = get_local_path(run.artifact_uri)
    is_default = path and path.parts[-4:-2] == (_DEFAULT_DIRECTORY, run.experiment_id)
    return path.parents[1] if path and is_default and not get_local_path(get_tracking_uri()) else None


def choose_model_root(run: "RunInfo") -> str:
    """Return the URI under which to store the models of `run`. An experiment's artifact location is immutable."""
    implicit_directory = get_implicit_directory(run)
    location = get_artifact_location() if implicit_directory else _get_configured_location()
    if location and not _is_under_location(run.artifact_uri, location):
        return f"{location}/{run.run_id}/artifacts"
    # A directory that still contains an earlier job's model is assumed to be persistent.
    if implicit_directory and not location and not any(implicit_directory.glob("*/artifacts/models/*/MLmodel")):
        raise UserError(
            f"MLflow would store the model in {implicit_directory}, under the working directory of whichever process "
            "created the experiment, where other machines cannot load it. Set CHRONOREC_ARTIFACT_LOCATION to an s3:// "
            "URI or a shared directory, or use an MLflow server that serves artifacts."
        )
    return run.artifact_uri


def _is_under_location(uri: str, location: str) -> bool:
    return f"{get_local_path(uri) or uri}/".startswith(f"{get_local_path(location) or location}/")
