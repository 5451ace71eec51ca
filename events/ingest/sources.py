"""Find the files and frames of a log, and open each as a query with known columns."""

import glob
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from chronorec.events.errors import EmptySourceError, UserError, is_missing_or_damaged
from chronorec.events.ingest.csv_dialects import DELIMITERS, check_zstd_stream
from chronorec.events.ingest.csv_reader import open_delimited
from chronorec.events.ingest.delta import DeltaFile
from chronorec.events.ingest.file_listing import list_files
from chronorec.events.ingest.parquet_view import INT96, cast_partition_columns, select_parquet_rows
from chronorec.events.ingest.partitions import PartitionValues, omit_stored_columns, parse_partition_values
from chronorec.events.schema import ColumnSelection
from chronorec.events.storage.paths import StoragePath, resolve_path
from chronorec.events.storage.sql import quote_identifier, quote_literal

# A path, a directory or a glob; a pandas, Polars or Arrow table; or a list of these.
Log = Any

SOURCE_VIEW = "source"  # the view of an unmodified Parquet or data frame source
_JSON_LINES_PATTERN = re.compile(r"\.(jsonl?|ndjson)(\.gz|\.zst)?$", re.IGNORECASE)
_JSON_KEY_SAMPLE_SIZE = 1000


@dataclass(frozen=True)
class ParquetFileGroup:
    """Consecutive Parquet files with the same schema, read in one scan."""

    files: list[StoragePath]
    # Columns that the files do not store, such as those of `key=value` directories: each file's value, as text.
    partition_values: dict[str, list[str | None]] = field(default_factory=dict)
    stored_schema: pa.Schema = field(default_factory=lambda: pa.schema([]))
    table_schema: pa.Schema | None = None  # of the Delta table that the files belong to

    def __str__(self) -> str:
        return str(self.files[0]) + (f" and {len(self.files) - 1:,} more" if len(self.files) > 1 else "")


@dataclass(frozen=True)
class LogSource:
    query: str  # selects c0, c1, ..., and the Boolean columns `malformed` and `short` (too few cells)
    header: list[str]
    columns: dict[str, int]
    is_text: bool
    parallel_query: str | None = None  # a faster form of `query`, which fails at a quoted line break


class _ParquetLayout(NamedTuple):
    stored_schema: pa.Schema
    table_schema: pa.Schema | None
    partition_columns: list[str]


def list_sources(log: Log) -> Iterator[Any]:
    """Yield the text files, `ParquetFileGroup`s and data frames of `log`, in order."""
    for layout, group in groupby(map(_inspect_source, _expand_sources(log)), lambda inspected: inspected[2]):
        sources, values, _ = zip(*group, strict=True)
        if layout is None:
            yield from sources
            continue
        names = omit_stored_columns(values[0], layout.stored_schema.names)
        partition_values = {name: [file_values[name] for file_values in values] for name in names}
        yield ParquetFileGroup(list(sources), partition_values, layout.stored_schema, layout.table_schema)


def _expand_sources(log: Log) -> list[Any]:
    if isinstance(log, list | tuple):
        return [source for part in log for source in _expand_sources(part)]
    if not isinstance(log, str | StoragePath):
        return [log]
    return list_files(resolve_path(log))


def _inspect_source(source: Any) -> tuple[Any, PartitionValues, _ParquetLayout | None]:
    """Return the file or data frame and, for a Parquet file, its partition values and layout."""
    file = source.path if isinstance(source, DeltaFile) else source
    if (stored_schema := _read_parquet_schema(file)) is None:
        return file, {}, None
    table_schema, values = None, parse_partition_values(file)
    if isinstance(source, DeltaFile):
        table_schema = source.table_schema
        values |= dict.fromkeys(table_schema.names) | source.partition_values
    return file, values, _ParquetLayout(stored_schema, table_schema, list(values))


def _read_parquet_schema(source: Any) -> pa.Schema | None:
    if not isinstance(source, StoragePath):
        return None
    try:
        with source.open("rb") as file:
            if file.read(4) != b"PAR1":
                return None
            return pq.ParquetFile(file, coerce_int96_timestamp_unit=INT96.unit).schema_arrow
    except (OSError, pa.ArrowInvalid) as error:
        if not is_missing_or_damaged(error):
            raise
        raise UserError(f"{source} cannot be read. {error}") from None


def is_json_lines(file: StoragePath) -> bool:
    return bool(_JSON_LINES_PATTERN.search(file.name))


def open_source(
    db: duckdb.DuckDBPyConnection,
    source: Any,
    selection: ColumnSelection,
    format: str | None = None,
    delimiter: str | None = None,
    previous_delimiter: str | None = None,
) -> LogSource:
    if isinstance(source, StoragePath):
        if not source.stat().st_size:
            raise EmptySourceError("The file is empty.")
        values = parse_partition_values(source)
        selection = replace(selection, partition_columns=tuple(values))
        if is_json_lines(source):
            check_zstd_stream(source)
            return _add_partition_columns(_open_json_lines(db, format_sql_path(db, source), selection), values)
        delimiters = (delimiter,) if delimiter else (*filter(None, [previous_delimiter]), *DELIMITERS)
        build_query, header, columns = open_delimited(
            source, format_sql_path(db, source), selection, format, delimiters
        )
        text_source = LogSource(build_query(False), header, columns, is_text=True, parallel_query=build_query(True))
        return _add_partition_columns(text_source, values)
    db.execute(f"DROP VIEW IF EXISTS {SOURCE_VIEW}")
    cells = _register_parquet(db, source) if isinstance(source, ParquetFileGroup) else _register_frame(db, source)
    select_list = ", ".join(f"{cell} AS c{index}" for index, cell in enumerate(cells.values()))
    query = f"SELECT {select_list}, false AS malformed, false AS short FROM {SOURCE_VIEW}"
    return LogSource(query, list(cells), selection.find_columns(list(cells)), is_text=False)


def select_parquet_files(
    db: duckdb.DuckDBPyConnection, source: ParquetFileGroup, file_slice: slice = slice(None)
) -> str:
    """Return the query that defines `SOURCE_VIEW` over `source.files[file_slice]`."""
    paths = [format_sql_path(db, file) for file in source.files[file_slice]]
    partition_values = {name: values[file_slice] for name, values in source.partition_values.items()}
    return select_parquet_rows(paths, partition_values, source.stored_schema, source.table_schema)


def _register_parquet(db: duckdb.DuckDBPyConnection, source: ParquetFileGroup) -> dict[str, str]:
    """Create `SOURCE_VIEW`, and return each column's SQL expression."""
    db.execute(f"CREATE TEMP VIEW {SOURCE_VIEW} AS {select_parquet_files(db, source)}")
    paths = [format_sql_path(db, file) for file in source.files]
    casts = cast_partition_columns(db, paths, list(source.partition_values), source.table_schema)
    return {name: casts.get(name, quote_identifier(name)) for name in db.sql(f"FROM {SOURCE_VIEW}").columns}


def _register_frame(db: duckdb.DuckDBPyConnection, frame: Any) -> dict[str, str]:
    """Register `frame` as `SOURCE_VIEW`, and return each column's SQL expression.

    DuckDB truncates pandas' timezone-aware nanoseconds to microseconds, so those columns are passed as naive UTC.
    """
    dtypes = frame.dtypes if hasattr(frame, "isetitem") else []
    zoned_indexes = [index for index, dtype in enumerate(dtypes) if str(dtype).startswith("datetime64[ns, ")]
    if zoned_indexes:
        frame = frame.copy(deep=False)
        for index in zoned_indexes:
            frame.isetitem(index, frame.iloc[:, index].dt.tz_convert(None))
    db.register(SOURCE_VIEW, frame)
    return {
        name: f"timezone('UTC', {quote_identifier(name)})" if index in zoned_indexes else quote_identifier(name)
        for index, name in enumerate(db.sql(f"FROM {SOURCE_VIEW}").columns)
    }


def _add_partition_columns(source: LogSource, values: PartitionValues) -> LogSource:
    """Append the partition columns that a text file does not store."""
    added_columns = omit_stored_columns(values, source.header)
    if not added_columns:
        return source
    header, names = [*source.header, *added_columns], list(values)
    cells = ", ".join(
        f"{quote_literal(value) if value else 'NULL::VARCHAR'} AS c{index}"
        for index, value in enumerate(added_columns.values(), len(source.header))
    )
    return LogSource(
        f"SELECT *, {cells} FROM ({source.query})",
        header,
        {role: index if index >= 0 else header.index(names[index]) for role, index in source.columns.items()},
        is_text=True,
        parallel_query=source.parallel_query and f"SELECT *, {cells} FROM ({source.parallel_query})",
    )


def format_sql_path(db: duckdb.DuckDBPyConnection, file: StoragePath) -> str:
    """Return the glob-escaped SQL literal of `file`, and register its file system with `db` if needed."""
    if isinstance(file, Path):
        return quote_literal(glob.escape(str(file.absolute())))
    if not db.filesystem_is_registered(file.protocol):
        db.register_filesystem(file.fs)
    return quote_literal(glob.escape(str(file)))


def format_parquet_scan(db: duckdb.DuckDBPyConnection, files: Sequence[StoragePath], options: str = "") -> str:
    """Return a `read_parquet` expression for files written by Chronorec, with Hive partitioning disabled."""
    return (
        f"read_parquet([{', '.join(format_sql_path(db, file) for file in files)}], hive_partitioning = false{options})"
    )


def _open_json_lines(db: duckdb.DuckDBPyConnection, path_literal: str, selection: ColumnSelection) -> LogSource:
    """Open a JSON Lines file. Values are read as text, so that numeric ids are not rounded to floats."""
    scan_sql = (
        f"read_json_objects({path_literal}, format = 'newline_delimited', "
        "ignore_errors = true, hive_partitioning = false)"
    )
    keys = db.sql(f"SELECT json_keys(json) FROM {scan_sql} LIMIT {_JSON_KEY_SAMPLE_SIZE}").fetchall()
    header = list(dict.fromkeys(key for (row,) in keys for key in row or []))
    if not header:
        raise UserError("The file is not JSON Lines: expected one object per line.")
    pointers = ("/" + key.replace("~", "~0").replace("/", "~1") for key in header)
    cells = ", ".join(
        f"nullif(json ->> {quote_literal(pointer)}, '') AS c{index}" for index, pointer in enumerate(pointers)
    )
    return LogSource(
        f"SELECT {cells}, json IS NULL AS malformed, false AS short FROM {scan_sql}",
        header,
        selection.find_columns(header),
        True,
    )
