"""Check the URI of an MLflow store, and prepare its database, before MLflow opens it."""

import os
import shutil
import tempfile
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from filelock import FileLock

from chronorec.events.errors import UserError
from chronorec.events.storage.records import replace_atomically

_DATABASE_SCHEMES = ("sqlite", "postgresql", "mysql", "mssql")


def get_local_path(uri: str) -> Path | None:
    """Return the directory of a plain path or a file: URI, or None for any other `uri`."""
    parts = urlsplit(uri)
    if parts.scheme == "file":
        return Path(url2pathname(parts.path))
    return None if parts.scheme or is_databricks(uri) else Path(uri)


def get_sqlite_path(uri: str) -> Path | None:
    from sqlalchemy import make_url

    if not uri.startswith(("sqlite:", "sqlite+")) or not (url := make_url(uri)).database or ":memory:" in url.database:
        return None
    return Path(url.database.removeprefix("file:") if "uri" in url.query else url.database).resolve()


def is_databricks(uri: str) -> bool:
    return uri.partition(":")[0] in ("databricks", "databricks-uc")


def prepare_store(uri: str) -> None:
    if get_local_path(uri) and os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() not in ("true", "1"):
        raise UserError(
            f"MLflow no longer accepts the directory {uri} as a store. Set MLFLOW_TRACKING_URI to a server, or to a "
            "database such as sqlite:////data/mlflow.db. `mlflow migrate-filestore` converts an existing directory."
        )
    if (path := get_sqlite_path(uri)) and _is_missing_or_empty(path):
        _create_sqlite_store(path)
    if urlsplit(uri).scheme.partition("+")[0] in _DATABASE_SCHEMES:
        _probe_database(uri)


def _is_missing_or_empty(path: Path) -> bool:
    return not path.exists() or (path.is_file() and not path.stat().st_size)


def _probe_database(uri: str) -> None:
    """Connect once, to fail fast: MLflow retries a failed connection for minutes, regardless of the cause."""
    from sqlalchemy import NullPool, create_engine, make_url
    from sqlalchemy.exc import ArgumentError

    try:
        url = make_url(uri)
    except (ArgumentError, ValueError):  # its message may quote the password
        raise UserError("MLflow's database URI is malformed. Give DIALECT://USER:PASSWORD@HOST:PORT/NAME.") from None
    create_engine(url, poolclass=NullPool).connect().close()


def _create_sqlite_store(path: Path) -> None:
    """Create the SQLite store at `path` atomically, under a file lock.

    MLflow migrates a new file in many transactions, so a kill or a concurrent job would leave it unusable.
    """
    from mlflow import MlflowClient
    from sqlalchemy import URL

    path.parent.mkdir(parents=True, exist_ok=True)
    lock_path = path.with_name(f".{path.name}.lock")
    with FileLock(lock_path), tempfile.TemporaryDirectory() as temp_directory:
        if _is_missing_or_empty(path):
            # MLflow keeps the migrated file open, so a copy of it is moved to `path`.
            migrated_path = Path(temp_directory, path.name)
            MlflowClient(URL.create("sqlite", database=str(migrated_path)).render_as_string()).search_experiments()
            with replace_atomically(path) as temp_path:
                shutil.copyfile(migrated_path, temp_path)
        lock_path.unlink(missing_ok=True)  # a process still waiting for the lock finds the store complete
