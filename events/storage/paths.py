"""Paths on the local disk or on an object store."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, cast

from pydantic import PlainSerializer, PlainValidator
from upath import UPath

from chronorec.events.errors import OperationalError, UserError

StoragePath = Path | UPath
# The type of a `Record` field that holds a local path or an object URL.
SerializedPath = Annotated[
    Path | str,
    PlainValidator(lambda path: str(path) if "://" in str(path) else Path(path)),
    PlainSerializer(str, when_used="json"),
]


def resolve_path(path: StoragePath | str) -> StoragePath:
    """Convert a string to a path. `s3://` uses the endpoint and credentials of the standard AWS configuration."""
    if not isinstance(path, str):
        return path
    if "://" not in path:
        return Path(path)
    if not path.startswith("s3://"):
        raise UserError(f"{path.partition('://')[0]}:// is not supported. Give a local path or an s3:// one.")
    try:
        from chronorec.events.storage.object_store import create_s3_path
    except ImportError:
        raise UserError("s3:// paths need the s3 extra: from a checkout, run `pip install '.[s3]'`.") from None
    return create_s3_path(path)


def require_local_path(path: Path | str) -> Path:
    """Return `path` as a `Path`. Raise `UserError` if it is a URL."""
    if "://" in str(path):
        raise UserError(f"{path} must be on a file system, not on an object store.")
    return Path(path)


def list_matching_paths(directory: StoragePath, pattern: str) -> list[StoragePath]:
    """Return the paths in `directory` that match the glob `pattern`, sorted by name."""
    return sorted(cast(Iterable[StoragePath], directory.glob(pattern)), key=str)


def remove_directory(directory: StoragePath) -> None:
    """Remove `directory` recursively, ignoring errors."""
    if isinstance(directory, Path):
        shutil.rmtree(directory, ignore_errors=True)
    else:
        with suppress(OSError, OperationalError):
            directory.fs.rm(directory.path, recursive=True)
