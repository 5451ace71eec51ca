"""Create MLflow clients, and load bundles from the model registry."""

import logging
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from chronorec.events.errors import UserError
from chronorec.events.storage.paths import resolve_path
from chronorec.serving.bundle.loader import Bundle
from chronorec.serving.bundle.manifest import BundleManifest
from chronorec.serving.recommender import Recommender
from chronorec.serving.registry.errors import ARTIFACT_LOCATION, classify_error, redact_credentials, translate_errors
from chronorec.serving.registry.stores import is_databricks, prepare_store

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion
    from mlflow.store.artifact.artifact_repo import ArtifactRepository

DEFAULT_STORE = Path("mlflow.db")
# Model version tags: the paths of its two bundles relative to its root. The paths may be equal.
SERVED_TAG, MEASURED_TAG = "chronorec.served", "chronorec.measured"
ROOT_TAG = "chronorec.root"  # a URI; without this tag, the root is the artifact URI of the version's run
# MLflow's default retries take minutes. Tracking and serving retry in the background instead.
_DEFAULT_ENVIRONMENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "PGCONNECT_TIMEOUT": "20",
}


def get_tracking_uri() -> str:
    from sqlalchemy import URL

    default_uri = URL.create("sqlite", database=str(DEFAULT_STORE.resolve())).render_as_string()
    return os.environ.get("MLFLOW_TRACKING_URI") or default_uri


def _get_registry_uri() -> str:
    return os.environ.get("MLFLOW_REGISTRY_URI") or get_tracking_uri()


def create_client() -> "MlflowClient":
    os.environ.update(_DEFAULT_ENVIRONMENT | dict(os.environ), MLFLOW_DISABLE_TELEMETRY="true")
    from mlflow import MlflowClient

    for logger_name in ("mlflow", "alembic"):
        logging.getLogger(logger_name).setLevel(logging.WARNING)
    logging.getLogger("urllib3").setLevel(logging.ERROR)
    logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)  # it logs the traceback of what it raises
    with translate_errors():
        prepare_store(get_tracking_uri())
        return MlflowClient(get_tracking_uri(), _get_registry_uri())


@contextmanager
def open_artifacts(root: str) -> Iterator["ArtifactRepository"]:
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    with translate_errors(ARTIFACT_LOCATION):
        yield get_artifact_repository(root, get_tracking_uri())


@contextmanager
def open_registry(create_if_missing: bool = False) -> Iterator["MlflowClient"]:
    """Yield a registry client, and translate its errors to `UserError` or `OperationalError`."""
    if not (create_if_missing or os.environ.get("MLFLOW_TRACKING_URI") or DEFAULT_STORE.exists()):
        raise UserError(
            f"There is no registry: MLFLOW_TRACKING_URI is not set, and the working directory has no {DEFAULT_STORE}."
        )
    if is_databricks(_get_registry_uri()) or _get_registry_uri().startswith("uc:"):
        raise UserError(
            "Databricks' model registries are not supported: the workspace registry has no aliases, and Unity Catalog "
            "refuses the tag names and searches that promotion needs. Set MLFLOW_REGISTRY_URI to an MLflow server or "
            "a database, or serve a bundle from `chronorec export`."
        )
    client = create_client()
    from mlflow.exceptions import MlflowException
    from sqlalchemy.exc import SQLAlchemyError

    try:
        if _get_registry_uri() != get_tracking_uri():
            with translate_errors(("MLflow's registry", "MLFLOW_REGISTRY_URI")):
                prepare_store(_get_registry_uri())
        yield client
    except (MlflowException, SQLAlchemyError) as error:
        raise classify_error(error) from None


def find_version(client: "MlflowClient", uri: str) -> "ModelVersion":
    """Resolve `uri` to a model version. Resolve an alias only once per operation, since it can be reassigned."""
    if not (match := re.fullmatch(r"models:/([^/]+?)(?:@([\w-]+)|/(\d+))", uri)):
        raise UserError(f"'{uri}' is not a model version URI. Use models:/NAME@ALIAS or models:/NAME/VERSION.")
    name, alias, version_number = match.groups()
    return client.get_model_version_by_alias(name, alias) if alias else client.get_model_version(name, version_number)


def _get_root(client: "MlflowClient", version: "ModelVersion") -> str:
    return version.tags.get(ROOT_TAG) or client.get_run(str(version.run_id)).info.artifact_uri


def has_bundle(client: "MlflowClient", version: "ModelVersion", tag: str) -> bool:
    """Return whether the bundle under `tag` exists. It may not, if it was stored on another machine's disk."""
    with open_artifacts(_get_root(client, version)) as artifacts:
        return bool(artifacts.list_artifacts(version.tags[tag]))


def download_bundle(client: "MlflowClient", version: "ModelVersion", tag: str) -> Bundle:
    if tag not in version.tags or not version.run_id:
        raise UserError(f"Version {version.version} of {version.name} was not made by `chronorec promote`.")
    root = _get_root(client, version)
    if not has_bundle(client, version, tag):
        raise UserError(
            f"The files of version {version.version} of {version.name} are not in {redact_credentials(root)}. "
            "Make that location reachable from this machine, or promote a run again with --force."
        )
    with tempfile.TemporaryDirectory() as temp_directory:
        with open_artifacts(root) as artifacts:
            directory = artifacts.download_artifacts(version.tags[tag], temp_directory)
        return Bundle(Path(directory))


def get_current_version(source: Path | str) -> str:
    """Return the version that `load(source)` would return now, without loading it."""
    if not str(source).startswith("models:"):
        return BundleManifest.read(resolve_path(source)).fingerprint
    with open_registry() as client:
        return str(find_version(client, str(source)).version)


def load(source: Path | str) -> Recommender:
    """Load a bundle path or `models:/NAME@ALIAS` for recommending. TorchRec, the dataset and the run are not needed."""
    if not str(source).startswith("models:"):
        return Recommender(Bundle(resolve_path(source)))
    with open_registry() as client:
        version = find_version(client, str(source))
        return Recommender(download_bundle(client, version, SERVED_TAG), str(version.version))
