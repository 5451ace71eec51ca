"""Read item files: item categories, or lists of item ids."""

import csv
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import duckdb

from chronorec.events.errors import UserError
from chronorec.events.ingest.csv_dialects import open_text
from chronorec.events.ingest.row_parser import translate_source_errors
from chronorec.events.ingest.sources import (
    Log,
    LogSource,
    format_parquet_scan,
    is_json_lines,
    list_sources,
    open_source,
)
from chronorec.events.ingest.sql_engine import SqlEngine
from chronorec.events.schema import ColumnSelection, ReadOptions
from chronorec.events.storage.paths import StoragePath, resolve_path
from chronorec.events.storage.sql import connect_duckdb, quote_literal


def write_item_categories(
    engine: SqlEngine, item_source: Log, category: str | None, log_options: ReadOptions, output_path: Path
) -> None:
    """Write `item_id, category, time` to the Parquet file `output_path`.

    The id column must have the same name as in the log, or a conventional name.
    """
    selection = ColumnSelection(
        {"category": category} if category else {}, log_options.columns, roles=("item", "category")
    )
    files: list[StoragePath] = []
    for file in list_sources(item_source):
        with translate_source_errors(file):
            source = open_source(engine.db, file, selection, previous_delimiter=log_options.delimiter)
            _reject_malformed_rows(engine.db, source)
            item_sql, category_sql = (f"c{source.columns[role]}::VARCHAR" for role in selection.roles)
            files.append(output_path.parent / f"scratch/labels-{len(files)}.parquet")
            query = f"SELECT {item_sql} AS item_id, {category_sql} AS category, 0::BIGINT AS time FROM ({source.query})"
            engine.db.execute(f"COPY ({query}) TO {quote_literal(files[-1])}")
    engine.db.execute(f"COPY (FROM {format_parquet_scan(engine.db, files)}) TO {quote_literal(output_path)}")


def read_item_ids(file: Path | str, log_options: ReadOptions, is_catalogue_item: Callable[[str], bool]) -> list[str]:
    """Read item ids from a file with one id per line, or from the item column of a file in any log format."""
    ids, selection = [], ColumnSelection({}, log_options.columns, roles=("item",))
    with connect_duckdb("UTC") as db:
        for source in list_sources(resolve_path(file)):
            with translate_source_errors(source):
                table = _open_id_source(db, source, selection, log_options.delimiter, is_catalogue_item)
                if isinstance(table, list):
                    ids += table
                    continue
                _reject_malformed_rows(db, table)
                rows = db.sql(f"SELECT c{table.columns['item']}::VARCHAR FROM ({table.query})").fetchall()
                ids += [item_id for (item_id,) in rows if item_id]
    return ids


def _reject_malformed_rows(db: duckdb.DuckDBPyConnection, source: LogSource) -> None:
    """Raise `UserError` for a malformed row. Unlike logs, item files have no report of dropped rows."""
    if malformed_rows := db.sql(f"SELECT c0 FROM ({source.query}) WHERE malformed LIMIT 1").fetchall():
        raise UserError(
            f"The row that begins with {str(malformed_rows[0][0])[:40]!r} is not JSON, "
            "or has more cells than the header. In CSV, quote values that contain the delimiter."
        )


def _open_id_source(
    db: duckdb.DuckDBPyConnection,
    source: object,
    selection: ColumnSelection,
    previous_delimiter: str | None,
    is_catalogue_item: Callable[[str], bool],
) -> LogSource | list[str]:
    """Return `source` as a `LogSource`, or its ids if it is text without a multi-column header."""
    if not isinstance(source, StoragePath) or is_json_lines(source):
        return open_source(db, source, selection)
    with open_text(source) as text:
        lines = filter(None, map(str.strip, text))
        first_line = next(lines, None)
        if first_line and not is_catalogue_item(first_line) and not _is_header(first_line, selection):
            with suppress(UserError):
                return open_source(db, source, selection, previous_delimiter=previous_delimiter)
        all_lines = [first_line, *lines] if first_line else []
    return [
        line if is_catalogue_item(line) else _unquote_id(line)
        for index, line in enumerate(all_lines)
        if index or is_catalogue_item(line) or not _is_header(line, selection)
    ]


def _is_header(line: str, selection: ColumnSelection) -> bool:
    with suppress(UserError):
        return bool(selection.find_columns([line]))
    return False


def _unquote_id(line: str) -> str:
    """Parse a line of a single-column spreadsheet export, which may have quotes and empty cells."""
    cells = [cell for cell in next(csv.reader([line.rstrip(";\t")])) if cell]
    return cells[0].strip() if len(cells) == 1 else line
