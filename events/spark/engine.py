"""Dataset preparation on Spark.

Executors parse row groups with DuckDB, so both engines parse rows identically and Hadoop's file systems are unused.
Spark groups and joins the results, with the same queries transpiled to its dialect by SQLGlot.
"""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import duckdb
import pyarrow.parquet as pq
import sqlglot
from pyspark import cloudpickle
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from sqlglot import exp

from chronorec.events.errors import OperationalError, UserError
from chronorec.events.ingest.row_parser import ParseQuery
from chronorec.events.ingest.sources import SOURCE_VIEW, ParquetFileGroup, format_parquet_scan, select_parquet_files
from chronorec.events.ingest.sql_engine import SqlEngine
from chronorec.events.spark import tasks
from chronorec.events.spark.session import open_session, translate_spark_errors
from chronorec.events.spark.shared_storage import SharedStorage
from chronorec.events.spark.tasks import ParquetWriter, RangeReader, RowRange
from chronorec.events.storage.paths import StoragePath
from chronorec.events.storage.sql import fetch_row, quote_literal
from chronorec.events.storage.thread_pool import map_concurrently

MIN_RANGE_ROW_COUNT = 1_000_000  # a file is split at the first row group boundary after this many rows
_MAX_TASK_COUNT = 4096  # per read, since each task unpickles the list of all ranges
_FOOTER_THREAD_COUNT = 8

cloudpickle.register_pickle_by_value(tasks)


@contextmanager
def start_spark(
    db: duckdb.DuckDBPyConnection, output_directory: StoragePath, temp_directory: Path
) -> Iterator["SparkEngine"]:
    """Yield a `SparkEngine`. On exit, drop its views and remove its temporary files from the shared storage."""
    storage = SharedStorage(output_directory, temp_directory)
    with ExitStack() as stack:
        stack.callback(storage.remove_temp_directory)
        engine = SparkEngine(db, stack.enter_context(open_session()), storage)
        stack.callback(engine.drop_views)
        with translate_spark_errors():
            yield engine


class SparkEngine(SqlEngine):
    """Runs queries on Spark. The session may be the caller's, so settings are unchanged and view names are unique."""

    def __init__(self, db: duckdb.DuckDBPyConnection, session: SparkSession, storage: SharedStorage) -> None:
        super().__init__(db)
        self._session, self._storage = session, storage
        self._views: list[tuple[str, str]] = []  # (name, unique name), in order of creation
        self._source_queries: list[str] = []
        self._row_count = 0

    def load_source(self, source: Any, source_index: int, parse_query: ParseQuery) -> None:
        if not isinstance(source, ParquetFileGroup):
            raise UserError("--engine spark reads only Parquet files. Omit --engine to read this source.")
        (syntax_tree,) = fetch_row(self.db, f"SELECT json_serialize_sql({quote_literal(parse_query.query)})")
        if '"class":"WINDOW"' in syntax_tree or '"class":"SUBQUERY"' in syntax_tree:
            raise UserError(
                "--engine spark filters rows independently, so --where cannot contain a window or a subquery."
            )
        file_queries = [
            select_parquet_files(self.db, source, slice(index, index + 1)) for index in range(len(source.files))
        ]
        ranges = _split_files(source.files, file_queries, self._row_count)
        self._row_count += sum(row_range.row_count for row_range in ranges)
        query = (
            f"SELECT user_id, item_id, time::BIGINT AS time, reason, note, {source_index} AS source "
            f"FROM ({parse_query.query})"
        )
        with translate_spark_errors():  # translated here, so that the message names the source
            self._cache_view(f"source_{source_index}", self._read_ranges(source.files, ranges, query, query))
        self._source_queries.append(f"SELECT * FROM source_{source_index}")
        self.create_view("parsed", " UNION ALL ".join(self._source_queries))

    def fetch_rows(self, query: str) -> list[tuple[Any, ...]]:
        return [tuple(row) for row in self._build_frame(query).collect()]

    def create_view(self, name: str, query: str) -> None:
        self._create_view(name, self._build_frame(query))

    def create_file_view(self, name: str, files: list[StoragePath]) -> None:
        shared_files = [self._storage.share_file(file) for file in files]
        ranges = _split_files(files, [f"FROM {format_parquet_scan(self.db, [file])}" for file in shared_files], 0)
        frame = self._read_ranges(
            shared_files, ranges, f"FROM {SOURCE_VIEW}", f"FROM {format_parquet_scan(self.db, files[:1])}"
        )
        self._cache_view(name, frame.drop("position"))

    def write_parquet(self, query: str, output_directory: Path, partition: str | None = None) -> None:
        frame, directory = self._build_frame(query), self._storage.create_directory()
        writer = ParquetWriter(str(directory), partition, self._storage.get_s3_options([directory]))
        path_frame = (frame.repartition(partition) if partition else frame).mapInArrow(
            writer.write_files, "path string"
        )
        paths = [path for (path,) in path_frame.collect()]
        self._storage.fetch_files(directory, paths, output_directory)
        if not paths and not partition:  # readers need the schema
            pq.write_table(to_arrow_schema(frame.schema).empty_table(), output_directory / "empty.parquet")

    def drop_views(self) -> None:
        """Drop the engine's views, which also frees their cached rows."""
        with suppress(OperationalError), translate_spark_errors():  # a lost session has no views
            for _, unique_name in reversed(self._views):
                self._session.catalog.dropTempView(unique_name)

    def _read_ranges(
        self, files: list[StoragePath], ranges: list[RowRange], query: str, schema_query: str
    ) -> DataFrame:
        """Return a frame that runs `query` on `ranges`. The driver runs `schema_query`, which has the same columns."""
        (timezone,) = fetch_row(self.db, "SELECT current_setting('TimeZone')")
        reader = RangeReader(
            ranges, SOURCE_VIEW, query, timezone, duckdb.__version__, self._storage.get_s3_options(files)
        )
        schema = from_arrow_schema(self.db.sql(schema_query).limit(0).to_arrow_table().schema).add("position", "long")
        indexes = self._session.range(0, len(ranges), numPartitions=min(max(len(ranges), 1), _MAX_TASK_COUNT))
        return indexes.mapInArrow(reader.read_ranges, schema)

    def _cache_view(self, name: str, frame: DataFrame) -> None:
        """Create and cache a view. Uncached, Spark would estimate its size from the range list and broadcast it."""
        # Cached by name: Spark Connect replans a frame for each request, and would miss the cache of `frame.persist()`.
        self._session.sql(f"CACHE TABLE {self._create_view(name, frame)}")

    def _create_view(self, name: str, frame: DataFrame) -> str:
        unique_name = f"chronorec_{name}_{uuid.uuid4().hex}"
        frame.createTempView(unique_name)
        self._views.append((name, unique_name))
        return unique_name

    def _build_frame(self, query: str) -> DataFrame:
        tree, unique_names = sqlglot.parse_one(query, "duckdb"), dict(self._views)
        for table in list(tree.find_all(exp.Table)):
            if table.name in unique_names:
                table.replace(exp.table_(unique_names[table.name], alias=table.alias_or_name))
        return self._session.sql(tree.sql("spark"))


def _split_files(files: list[StoragePath], file_queries: list[str], position: int) -> list[RowRange]:
    """Split `files` into row ranges. `position` is the global position of the first file's first row."""
    ranges = []
    for file_query, row_counts in zip(
        file_queries, map_concurrently(_count_range_rows, files, _FOOTER_THREAD_COUNT), strict=True
    ):
        offset = 0
        for row_count in row_counts:
            ranges.append(RowRange(file_query, offset, row_count, position + offset))
            offset += row_count
        position += offset
    return ranges


def _count_range_rows(file: StoragePath) -> list[int]:
    with file.open("rb") as stream:
        footer = pq.read_metadata(stream)
    row_counts = [0]
    for index in range(footer.num_row_groups):
        if row_counts[-1] >= MIN_RANGE_ROW_COUNT:
            row_counts.append(0)
        row_counts[-1] += footer.row_group(index).num_rows
    return row_counts
