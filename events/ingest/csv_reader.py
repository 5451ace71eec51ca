"""Find the header of a delimited text file, and build the DuckDB query that reads its rows."""

import re
from collections.abc import Callable

from chronorec.events.errors import UserError
from chronorec.events.ingest.csv_dialects import find_quoting, split_leading_lines
from chronorec.events.schema import ColumnSelection
from chronorec.events.storage.paths import StoragePath
from chronorec.events.storage.sql import quote_literal

_RATING_COLUMNS = ["user_id", "item_id", "rating", "timestamp"]
# The columns of public datasets whose files have no header.
FORMATS = {
    "taobao": ["user_id", "item_id", "category", "behavior", "timestamp"],
    "movielens": _RATING_COLUMNS,
    "amazon": _RATING_COLUMNS,
}
_ASIN_LENGTH = 10
_UNCLOSED_QUOTE = "A quote is opened and not closed"
# No cell equals the null string, so NULL means that the row ended early.
_READ_CSV_OPTIONS = "comment = '', nullstr = chr(2), null_padding = true, hive_partitioning = false"

Header = tuple[int, list[str], dict[str, int]]  # rows before the data, column names, role -> column index


def open_delimited(
    file: StoragePath, path_literal: str, selection: ColumnSelection, format: str | None, delimiters: tuple[str, ...]
) -> tuple[Callable[[bool], str], list[str], dict[str, int]]:
    """Return a query builder that takes DuckDB's `parallel` option, the column names, and each role's column index.

    `path_literal` is the SQL literal of `file`.
    """
    errors = []
    rows_by_delimiter = split_leading_lines(file, delimiters, allow_single_column=len(selection.partition_columns) > 1)
    for delimiter, leading_rows in rows_by_delimiter.items():  # noqa: B007 - use the first that yields a header
        try:
            skipped_row_count, header, columns = _find_columns(leading_rows, selection, format)
            break
        except UserError as error:
            errors.append(error)
    else:
        raise (
            errors[0]
            if errors
            else UserError("No delimiter splits the rows into columns. Specify one with --delimiter.")
        )
    quote, escape = find_quoting(file, delimiter)
    # The lenient mode also treats a backslash outside quotes as an escape, but Spark writes it unescaped.
    is_strict = escape == "\\"
    stored_columns = _omit_partition_roles(columns)
    # One extra column detects rows whose cells are shifted by an unquoted delimiter.
    column_count = len(header)
    names = [f"c{index}" for index in range(column_count + 1)]
    types = ", ".join(f"{name}: 'VARCHAR'" for name in names)
    cells = ", ".join(f"{_build_trim_sql(name)} AS {name}" for name in names[:column_count])
    embedded_row_pattern = quote_literal(
        _build_row_pattern(delimiter, column_count, _get_numeric_column(stored_columns))
    )
    has_embedded_row = " OR ".join(
        f"CASE WHEN contains({name}, chr(10)) THEN regexp_matches({name}, {embedded_row_pattern}) END" for name in names
    )
    # OFFSET makes the scan single-threaded, so it is used only to skip title rows. Filtering the header by its
    # column names also removes repeated headers in concatenated files.
    header_literals = {
        f"c{index}": quote_literal(leading_rows[skipped_row_count - 1][index])
        for index in stored_columns.values()
        if skipped_row_count
    }
    header_conditions = (
        f"CASE WHEN contains({name}, {literal}) THEN trim({name}) = {literal} ELSE false END"
        for name, literal in header_literals.items()
    )
    is_header = " AND ".join(header_conditions) or "false"
    offset = f"OFFSET {skipped_row_count}" if skipped_row_count > 1 else ""

    def build_query(parallel: bool) -> str:
        return f"""SELECT {cells}, c{column_count - 1} IS NULL AS short, CASE
                WHEN {has_embedded_row} THEN error('{_UNCLOSED_QUOTE} in the row that begins with ' || left(c0, 40))
                ELSE coalesce(trim(c{column_count}) <> '', false)
            END AS malformed
            FROM (
                FROM read_csv({path_literal}, {_READ_CSV_OPTIONS}, strict_mode = {is_strict}, parallel = {parallel},
                    auto_detect = false, header = false, delim = {quote_literal(delimiter)},
                    quote = {quote_literal(quote)}, escape = {quote_literal(escape)}, columns = {{{types}}}) {offset}
            ) WHERE NOT ({is_header})"""

    return build_query, header, columns


def _omit_partition_roles(columns: dict[str, int]) -> dict[str, int]:
    return {role: index for role, index in columns.items() if index >= 0}


def _get_numeric_column(columns: dict[str, int]) -> int:
    """Return the index of the column that is most likely to contain digits."""
    return columns.get("time", columns.get("item", min(columns.values())))


def _build_trim_sql(cell: str) -> str:
    """Return SQL that trims `cell` and maps empty to NULL. The slow `trim` runs only on padded values."""
    is_padded = f"{cell} < '!' OR suffix({cell}, ' ')"
    return f"CASE WHEN {is_padded} THEN nullif(trim({cell}), '') ELSE {cell} END"


def _find_columns(leading_rows: list[list[str]], selection: ColumnSelection, format: str | None) -> Header:
    try:
        skipped_row_count, header, columns = _find_header(leading_rows, selection)
    except UserError:
        if not format:
            raise
        skipped_row_count = 0
    if format and not skipped_row_count:
        header = _get_format_header(format, leading_rows[0])
        columns = selection.find_columns(header)
    return skipped_row_count, header, columns


def _get_format_header(format: str, first_row: list[str]) -> list[str]:
    header = FORMATS[format]
    if sum(map(bool, first_row)) != len(header):
        raise UserError(f"--format {format} has the columns {', '.join(header)}, but the first row is {first_row}.")
    if format == "amazon" and len(first_row[0]) == _ASIN_LENGTH < len(first_row[1]):  # the 2018 release
        return [header[1], header[0], *header[2:]]
    return header


def _build_row_pattern(delimiter: str, column_count: int, numeric_column: int) -> str:
    """Return a regex for an entire log row inside a cell. Two unmatched quotes merge the rows between them into one."""
    cells = [f"[^\\n{re.escape(delimiter)}]*"] * column_count
    cells[numeric_column] = r" *\d[\d :./TZ+-]*"
    return rf"\n{re.escape(delimiter).join(cells)}\r?(\n|$)"


def _find_header(leading_rows: list[list[str]], selection: ColumnSelection) -> Header:
    errors: list[tuple[int, UserError]] = []
    for index, row in enumerate(leading_rows):
        try:
            columns = selection.find_columns(row)
        except UserError as error:
            errors.append((sum(map(bool, row)), error))
            continue
        stored_columns = _omit_partition_roles(columns)
        if not all(row[column] for column in stored_columns.values()):
            continue
        is_positional = all(selection.explicit_columns.get(role, "").isdecimal() for role in stored_columns)
        if is_positional and any(map(str.isdigit, row[_get_numeric_column(stored_columns)])):
            return index, [f"column{position + 1}" for position in range(len(row))], columns
        column_count = 1 + max(column for column, name in enumerate(row) if name)
        return index + 1, row[:column_count], columns
    if not any(cell_count for cell_count, _ in errors):
        raise UserError("The file is empty.")
    # The row with the most non-empty cells is most likely the header.
    raise max(errors, key=lambda error: error[0])[1]
