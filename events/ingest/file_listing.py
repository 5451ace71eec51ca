"""List the files that a path, a directory or a glob selects. For a table, list only its current version."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

from chronorec.events.errors import AccessDeniedError, UserError
from chronorec.events.ingest.delta import DeltaFile, list_delta_files
from chronorec.events.storage.paths import StoragePath, list_matching_paths, resolve_path
from chronorec.events.storage.thread_pool import map_concurrently

# The subdirectory that marks a table's root. Delta is first, since it can also write the metadata of the other two.
_TABLE_MARKERS = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata": "Iceberg"}
_PROBE_THREAD_COUNT = 8


def list_files(path: StoragePath) -> list[StoragePath | DeltaFile]:
    """Return the files that `path` selects, sorted by path."""
    if path.is_dir():
        files = _list_directory(path)
    elif not path.exists() and (glob_component := re.search(r"[^/]*[*?[]", str(path))):
        matches = list_matching_paths(
            resolve_path(str(path)[: glob_component.start()] or os.curdir), str(path)[glob_component.start() :]
        )
        files = _select_current_files(path, [match for match in matches if match.is_file()])
    else:
        files = _select_current_files(path, [path] if path.is_file() else [])
    if not files:
        problem = "contains no files" if path.is_dir() else "is not a file" if path.exists() else "does not exist"
        raise UserError(f"{path} {problem}. Give the path of a CSV, JSON Lines or Parquet log.")
    return sorted(files, key=lambda file: str(file.path if isinstance(file, DeltaFile) else file))


def _list_directory(directory: StoragePath) -> list[StoragePath | DeltaFile]:
    def is_visible(entry: StoragePath) -> bool:
        """Return whether no path component starts with "_" or ".", the prefixes of metadata from Spark and others."""
        return not any(name[0] in "._" for name in entry.parts[len(directory.parts) :])

    resolved_directory = _resolve_links(directory)
    if enclosing_tables := _list_tables([resolved_directory, *resolved_directory.parents]):
        if resolved_directory in enclosing_tables:
            return list(enclosing_tables[resolved_directory])
        return [
            file for table in enclosing_tables.values() for file in table if resolved_directory in file.path.parents
        ]
    entries = list(cast(Iterable[StoragePath], directory.rglob("*")))
    for entry in entries:
        if isinstance(entry, Path) and entry.is_dir() and is_visible(entry):
            os.scandir(entry).close()  # `rglob` skips unreadable directories silently
    tables = _list_tables(
        {entry.parent for entry in entries if entry.name in _TABLE_MARKERS and is_visible(entry.parent)}
    )
    non_table_files = [
        entry
        for entry in entries
        if is_visible(entry) and not (tables and tables.keys() & entry.parents) and entry.is_file()
    ]
    return [*non_table_files, *(file for table in tables.values() for file in table)]


def _select_current_files(path: StoragePath, files: list[StoragePath]) -> list[StoragePath | DeltaFile]:
    """Return `files`, excluding those that are inside a table but not in its current version."""
    resolved_files = [_resolve_links(file) for file in files]
    tables = _list_tables({directory for file in resolved_files for directory in file.parents})
    if not tables:
        return list(files)
    current_files = {file.path: file for table in tables.values() for file in table}
    selected_files: list[StoragePath | DeltaFile] = [
        replace(current_files[target], path=file) if target in current_files else file
        for file, target in zip(files, resolved_files, strict=True)
        if target in current_files or not tables.keys() & target.parents
    ]
    if not selected_files:
        raise UserError(
            f"{path} is inside the Delta table {next(iter(tables))}, and selects no file of its current version. "
            "Give the table's directory."
        )
    return selected_files


def _list_tables(directories: Iterable[StoragePath]) -> dict[StoragePath, list[DeltaFile]]:
    """Return the current files of each of `directories` that is a table root."""
    candidates = sorted(directories, key=str)
    formats = list(map_concurrently(_detect_table_format, candidates, _PROBE_THREAD_COUNT))
    tables = {}
    for root, table_format in zip(candidates, formats, strict=True):
        if table_format == "Delta":
            tables[root] = list_delta_files(root)
        elif table_format:
            raise UserError(
                f"{root} is an Apache {table_format} table, which is not supported: its directory also contains "
                "superseded and deleted rows. Export the table to Parquet, or read it into an Arrow table."
            )
    return tables


def _detect_table_format(directory: StoragePath) -> str | None:
    with suppress(PermissionError, AccessDeniedError):  # permissions on a prefix may exclude its parents
        for name, table_format in _TABLE_MARKERS.items():
            marker = directory / name
            if marker.is_dir() and (table_format != "Iceberg" or _has_iceberg_metadata(marker)):
                return table_format
    return None


def _has_iceberg_metadata(directory: StoragePath) -> bool:
    return any(re.match(r"v?\d+[-.].*metadata\.json", entry.name) for entry in directory.iterdir())


def _resolve_links(path: StoragePath) -> StoragePath:
    return path.resolve() if isinstance(path, Path) else path
