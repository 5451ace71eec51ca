"""Build the query that parses each row of a source into an event or a drop reason."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import duckdb

from chronorec.events.errors import UserError, find_storage_error
from chronorec.events.ingest.csv_dialects import NOT_UTF8_MESSAGE
from chronorec.events.ingest.row_filter import select_rows
from chronorec.events.ingest.sources import LogSource, ParquetFileGroup
from chronorec.events.ingest.timestamps import build_nanoseconds_sql, detect_time_format, is_temporal_type
from chronorec.events.storage.paths import StoragePath
from chronorec.events.storage.sql import get_first_line

_INPUT_ERRORS = (duckdb.InvalidInputException, duckdb.IOException, duckdb.DataError, PermissionError)
# Matches errors on Chronorec's temporary files, such as a full disk, and errors of a failing file system.
_STORAGE_ERROR_PATTERN = r"\.partial-|Input/output error|Stale file handle"


@dataclass(frozen=True)
class ParseQuery:
    source_name: str
    query: str  # selects user_id, item_id, time, reason and note (an event's category, or a dropped row's raw time)
    columns: dict[str, str]
    time_format: str | None  # None if the time column has a temporal type
    min_time_length: int  # in characters, among the first rows
    types: dict[str, str]  # role -> SQL type
    is_text: bool


@contextmanager
def translate_source_errors(source: Any) -> Iterator[str]:
    """Yield the name of `source`, and re-raise input errors as `UserError`s prefixed with that name."""
    source_name = str(source) if isinstance(source, StoragePath | ParquetFileGroup) else "the table"
    try:
        yield source_name
    except UserError as error:
        raise type(error)(f"{source_name}: {error}") from None
    except (duckdb.Error, PermissionError) as error:
        is_input_error = isinstance(error, _INPUT_ERRORS) or type(error) is duckdb.Error  # e.g. a corrupt page
        if not is_input_error or find_storage_error(error) or re.search(_STORAGE_ERROR_PATTERN, str(error)):
            raise
        is_encoding_error = any(word in str(error).lower() for word in ("unicode", "utf-8"))
        cause = NOT_UTF8_MESSAGE if is_encoding_error else get_first_line(error).removeprefix("Invalid Input Error: ")
        if "state machine" in cause:  # raised in strict mode, which is used for backslash escapes
            cause = (
                "The file mixes LF and CRLF line endings, or has text after a quote. Use one line ending throughout."
            )
        raise UserError(f"{source_name} cannot be read. {cause}") from None


def build_parse_query(
    db: duckdb.DuckDBPyConnection,
    source_name: str,
    source: LogSource,
    where: str | None,
    is_where_optional: bool,
    time_format: str | None,
    previous_time_format: str | None,
) -> ParseQuery:
    cells = {role: f"c{index}" for role, index in source.columns.items()}
    types = dict(
        zip(cells, map(str, db.sql(f"SELECT {', '.join(cells.values())} FROM ({source.query})").types), strict=True)
    )
    text_cast_template = "{}::VARCHAR" if source.is_text else "nullif({}::VARCHAR, '')"
    user, item, category = (text_cast_template.format(cells.get(role, "NULL")) for role in ("user", "item", "category"))
    filtered_query = select_rows(db, source, where, is_where_optional)
    rows_query = f"""SELECT {user} AS user_id, {item} AS item_id, {category} AS category, {cells["time"]} AS time, CASE
            WHEN malformed THEN 'malformed row'
            WHEN {user} IS NULL AND {item} IS NULL AND {cells["time"]} IS NULL THEN 'empty row'
            WHEN short AND ({user} IS NULL OR {item} IS NULL OR {cells["time"]} IS NULL) THEN 'incomplete line'
            WHEN NOT selected THEN 'not selected'
            WHEN {user} IS NULL THEN 'no user'
            WHEN {item} IS NULL THEN 'no item'
            WHEN {cells["time"]} IS NULL THEN 'no time'
        END AS reason FROM ({filtered_query})"""
    min_time_length = 0
    if is_temporal_type(types["time"]):
        time_format = None
    else:
        time_format, min_time_length = detect_time_format(
            db, f"SELECT time FROM ({rows_query}) WHERE reason IS NULL", time_format, previous_time_format
        )
    query = f"""SELECT user_id, item_id, instant AS time,
            coalesce(reason, CASE
                WHEN instant IS NULL THEN 'unreadable time' WHEN instant < 0 THEN 'impossible time'
            END) AS reason,
            CASE WHEN reason IS NULL AND instant >= 0 THEN category ELSE written::VARCHAR END AS note
        FROM (
            SELECT user_id, item_id, category, reason, time AS written,
                {build_nanoseconds_sql(time_format, types["time"])} AS instant
            FROM ({rows_query})
        )"""
    columns = {role: source.header[index] for role, index in source.columns.items()}
    return ParseQuery(source_name, query, columns, time_format, min_time_length, types, source.is_text)
