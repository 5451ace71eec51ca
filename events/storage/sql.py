"""DuckDB connections, and SQL quoting of user-supplied text."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import duckdb

from chronorec.events.errors import UserError

_BYTES_PER_THREAD = 125_000_000  # with a tenth of this, reading 12M events runs out of memory


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Translate DuckDB's memory limit error into a `UserError` that names `--memory`.

    DuckDB raises the same exception when it cannot spill to disk; that case is re-raised.
    """
    try:
        yield
    except duckdb.OutOfMemoryException as error:
        if not (usage := re.search(r"/([^/()]+) used\)", get_first_line(error))) or "offload" in get_first_line(error):
            raise
        raise UserError(f"The log needs more memory than {usage[1]}. Give a larger --memory.") from None


@translate_memory_errors()
def connect_duckdb(
    timezone: str, temp_directory: Path | None = None, memory_limit: str | None = None
) -> duckdb.DuckDBPyConnection:
    """Open a connection that spills to `temp_directory` above `memory_limit`, which also bounds the thread count."""
    db = duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": str(temp_directory or "")})
    db.execute(f"SET TimeZone = {quote_literal(timezone)}; SET enable_progress_bar = false")
    if memory_limit:
        try:
            db.execute(f"SET memory_limit = {quote_literal(memory_limit)}")
        except duckdb.Error:
            raise UserError(f"--memory is '{memory_limit}'. Give a size such as 2GB.") from None
        with suppress(duckdb.InvalidInputException):  # DuckDB prints "no limit" in a unit that it cannot parse
            settings_query = "SELECT parse_formatted_bytes(current_setting('memory_limit')), current_setting('threads')"
            byte_count, thread_count = fetch_row(db, settings_query)
            db.execute(f"SET threads = {max(1, min(thread_count, byte_count // _BYTES_PER_THREAD))}")
    return db


def quote_literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def fetch_row(db: duckdb.DuckDBPyConnection, query: str) -> tuple[Any, ...]:
    return db.sql(query).fetchall()[0]


def get_first_line(error: Exception) -> str:
    return str(error).splitlines()[0]
