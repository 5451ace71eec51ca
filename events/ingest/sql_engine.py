"""The engine interface for the SQL of dataset preparation. All queries are written in DuckDB's dialect."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import duckdb

from chronorec.events.ingest.row_parser import ParseQuery
from chronorec.events.ingest.sources import format_parquet_scan
from chronorec.events.storage.paths import StoragePath
from chronorec.events.storage.sql import quote_literal

DROP_REASONS = (
    "empty row",
    "malformed row",
    "incomplete line",
    "not selected",
    "no user",
    "no item",
    "no time",
    "unreadable time",
    "impossible time",
)
# Temporary files are read once, so compression would cost more than it saves.
_NO_COMPRESSION = "COMPRESSION uncompressed, DICTIONARY_SIZE_LIMIT 0"


class SqlEngine(ABC):
    """Executes preparation queries. With every engine, the local DuckDB connection `db` samples each source."""

    def __init__(self, db: duckdb.DuckDBPyConnection) -> None:
        self.db = db

    @abstractmethod
    def load_source(self, source: Any, source_index: int, parse_query: ParseQuery) -> None:
        """Append a source's rows to `parsed`, with `source_index` as `source` and the row order as `position`."""

    @abstractmethod
    def fetch_rows(self, query: str) -> list[tuple[Any, ...]]: ...

    @abstractmethod
    def create_view(self, name: str, query: str) -> None: ...

    @abstractmethod
    def create_file_view(self, name: str, files: list[StoragePath]) -> None:
        """Create the view `name` over the Parquet `files`."""

    @abstractmethod
    def write_parquet(self, query: str, output_directory: Path, partition: str | None = None) -> None:
        """Write unordered Parquet files into `output_directory`, or into its `partition=value` subdirectories."""


class DuckDBEngine(SqlEngine):
    def __init__(self, db: duckdb.DuckDBPyConnection) -> None:
        super().__init__(db)
        db.execute(
            f"""CREATE TABLE loaded (
                user_id VARCHAR, item_id VARCHAR, time BIGINT, reason ENUM {DROP_REASONS}, note VARCHAR, source INTEGER
            );
            CREATE VIEW parsed AS SELECT *, rowid AS position FROM loaded"""
        )

    def load_source(self, source: Any, source_index: int, parse_query: ParseQuery) -> None:
        self.db.execute(f"INSERT INTO loaded SELECT *, {source_index} FROM ({parse_query.query})")

    def fetch_rows(self, query: str) -> list[tuple[Any, ...]]:
        return self.db.sql(query).fetchall()

    def create_view(self, name: str, query: str) -> None:
        self.db.execute(f"CREATE OR REPLACE VIEW {name} AS {query}")

    def create_file_view(self, name: str, files: list[StoragePath]) -> None:
        self.create_view(name, f"FROM {format_parquet_scan(self.db, files)}")

    def write_parquet(self, query: str, output_directory: Path, partition: str | None = None) -> None:
        split_option = f"PARTITION_BY {partition}" if partition else "PER_THREAD_OUTPUT"
        self.db.execute(
            f"""SET preserve_insertion_order = false;
            COPY ({query}) TO {quote_literal(output_directory)} (FORMAT parquet, {split_option}, {_NO_COMPRESSION});
            RESET preserve_insertion_order"""
        )
