"""Parse request timestamps without opening a database per request. events/ingest/timestamps.py defines the formats."""

import threading
from contextlib import suppress
from functools import cache, lru_cache

import duckdb
import numpy as np
import pyarrow as pa

from chronorec.events.ingest.time_validation import EPOCH_END
from chronorec.events.ingest.timestamps import UNITS, build_nanoseconds_sql
from chronorec.events.jagged import Ints
from chronorec.events.storage.sql import connect_duckdb, quote_literal

_MAX_CURSORS = 1024


def parse_regular_times(times: pa.Array, timezone: str, latest: int) -> Ints | None:
    """Return `times` in nanoseconds, or None unless all have one format and lie between 1973 and `latest`.

    The format is ISO 8601 or Unix time in one unit. No two units overlap in that range, so the first value fixes it.
    """
    is_text = pa.types.is_string(times.type) or pa.types.is_large_string(times.type)
    if times.null_count or not (is_text or pa.types.is_integer(times.type)):
        return None
    time_format = "iso"
    with suppress(ValueError):
        first_value = float(times[0].as_py())
        time_format = next(
            (name for name, unit in UNITS.items() if EPOCH_END <= first_value * unit <= latest), time_format
        )
    if is_text:
        values, unit = _parse_text(times.to_pylist(), time_format, timezone), 1
    elif time_format in UNITS:
        values, unit = times.to_numpy(), UNITS[time_format]
    else:
        return None
    is_regular = (
        len(values) == len(times) and EPOCH_END <= int(values.min()) * unit <= int(values.max()) * unit <= latest
    )
    return values.astype(np.int64) * unit if is_regular else None


def _parse_text(times: list[str], time_format: str, timezone: str) -> Ints:
    """Return `times` in nanoseconds, with 0 for an invalid one. DuckDB takes one joined string faster than a list."""
    cursor = _prepare_cursor(time_format, timezone, threading.get_ident())
    lines = "\n".join(time if time.isprintable() else "" for time in times)
    return cursor.execute(f"EXECUTE parse({quote_literal(lines)})").fetchnumpy()["instant"]


@lru_cache(_MAX_CURSORS)
def _prepare_cursor(time_format: str, timezone: str, thread_id: int) -> duckdb.DuckDBPyConnection:
    """Return a cursor with the prepared `parse` statement, since planning it costs more than executing it.

    `thread_id` is part of the cache key because threads cannot share a cursor.
    """
    return (
        _open_database()
        .cursor()
        .execute(
            f"""SET TimeZone = {quote_literal(timezone)};
            PREPARE parse AS SELECT coalesce({build_nanoseconds_sql(time_format, "VARCHAR")}, 0) AS instant
            FROM (SELECT unnest(string_split($1, chr(10))) AS time)"""
        )
    )


@cache
def _open_database() -> duckdb.DuckDBPyConnection:
    return connect_duckdb("UTC").execute("SET threads = 1")
