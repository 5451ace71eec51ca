"""Split delimited text with Python's `csv`, to find a file's header and to validate its quoting.

DuckDB reads the rows. Its lenient mode silently changes a cell with invalid quotes, and its strict mode drops rows.
"""

import csv
import io
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.compute as pc

from chronorec.events.errors import EmptySourceError, UserError, is_missing_or_damaged
from chronorec.events.storage.paths import StoragePath

NOT_UTF8_MESSAGE = "The file is not UTF-8 text. Save it as UTF-8 CSV, or as Parquet."
DELIMITERS = ("\t", ",", ";", "|", "::", " ")
# The (quote, escape) of RFC 4180, of Spark's writer, and of TSV, which has no quoting.
_QUOTINGS = (('"', '"'), ('"', "\\"), ("", ""))
# The pattern of the text inside a quoted cell, for the first two `_QUOTINGS`.
_QUOTED_TEXT_PATTERNS = (r'(?:[^"]|"")*', r'(?:[^"\\]|\\["\\])*')
_LEADING_LINE_COUNT = 30  # lines searched for the header, which may follow titles and notes
_MAX_CELL_BYTES = 2**21  # DuckDB's maximum line size
_BLOCK_SIZE = 2**22
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}


@contextmanager
def open_text(file: StoragePath) -> Iterator[TextIO]:
    try:
        with file.open("rb") as raw_file, pa.input_stream(raw_file, _COMPRESSIONS.get(file.suffix.lower())) as stream:
            yield io.TextIOWrapper(stream, encoding="utf-8-sig", newline="")
    except UnicodeDecodeError:
        raise UserError(NOT_UTF8_MESSAGE) from None
    except OSError as error:
        if is_missing_or_damaged(error):
            raise UserError(f"The file is corrupt or truncated: {error}") from None
        raise


def check_zstd_stream(file: StoragePath) -> None:
    """Raise `UserError` for a truncated `.zst` file, which DuckDB would silently read up to its last full block."""
    if file.suffix.lower() == ".zst":
        with open_text(file) as text:
            while text.buffer.read(_BLOCK_SIZE):
                pass


def parse_delimiter(text: str) -> str:
    delimiter = {"tab": "\t", "\\t": "\t", "space": " "}.get(text.lower(), text)
    if not 1 <= len(delimiter.encode()) <= 4 or set(delimiter) & set('"\r\n\0\2'):
        raise UserError(f"--delimiter is {text!r}. Give tab, space, or 1 to 4 bytes without a quote or a line break.")
    return delimiter


def split_leading_lines(
    file: StoragePath, delimiters: Iterable[str], allow_single_column: bool
) -> dict[str, list[list[str]]]:
    """Return the leading rows for each delimiter that splits them, ordered by the consistency of the row widths."""
    with open_text(file) as text:
        lines = list(islice(filter(lambda line: line.strip("\r\n"), text), _LEADING_LINE_COUNT))
    if lines and all("\0" in line for line in lines):  # UTF-16
        raise UserError(NOT_UTF8_MESSAGE)
    if not "".join(lines).strip():
        raise EmptySourceError("The file is empty.")
    rows_by_delimiter = {
        delimiter: [[cell.strip() for cell in row] for row in _split_rows(lines, delimiter)] for delimiter in delimiters
    }

    def count_equal_width_rows(delimiter: str) -> int:
        return max(Counter(len(row) for row in rows_by_delimiter[delimiter] if len(row) > 1).values(), default=0)

    ranked_delimiters = sorted(
        filter(count_equal_width_rows, rows_by_delimiter),
        key=lambda delimiter: (delimiter == " ", -count_equal_width_rows(delimiter)),
    )
    if allow_single_column and not ranked_delimiters:
        ranked_delimiters = list(rows_by_delimiter)[:1]
    return {delimiter: rows_by_delimiter[delimiter] for delimiter in ranked_delimiters}


def find_quoting(file: StoragePath, delimiter: str) -> tuple[str, str]:
    """Return the first (quote, escape) pair with which the entire file is valid."""
    for quoting, quoted_text_pattern in zip(_QUOTINGS, _QUOTED_TEXT_PATTERNS, strict=False):
        if _has_plain_quoting(file, delimiter, quoted_text_pattern):
            return quoting
    line_numbers = []
    for quoting in _QUOTINGS[: 3 if delimiter == "\t" else 2]:
        if not (line_number := _find_invalid_line(file, delimiter, quoting)):
            return quoting
        line_numbers.append(line_number)
    raise UserError(
        f"A quote in the row at line {line_numbers[0]:,} is not closed, or is followed by text. "
        "Quote the entire cell, and double the quotes inside it."
    )


def _has_plain_quoting(file: StoragePath, delimiter: str, quoted_text_pattern: str) -> bool:
    """Return whether quotes only enclose entire cells. This fast path avoids `csv` for most files."""
    terminators = "".join(f"\\x{{{ord(character):x}}}" for character in delimiter + "\r\n")
    pattern = f'^(?:(?:"{quoted_text_pattern}"|[^"{terminators}]*)[{terminators}])*$'
    with open_text(file) as text:
        blocks = iter(lambda: text.read(_BLOCK_SIZE) + text.readline(), "")
        quoted_blocks = (block + "\n" for block in blocks if '"' in block)
        return all(len(delimiter) == 1 and pc.match_substring_regex(block, pattern).as_py() for block in quoted_blocks)


def _find_invalid_line(file: StoragePath, delimiter: str, quoting: tuple[str, str]) -> int | None:
    """Return the line number of the first invalid row, or None. A last line truncated inside quotes is accepted."""
    with open_text(file) as text:
        lines: Iterable[str] = text
        if quoting[1] == "\\":  # with an `escapechar`, `csv` would accept text after a closing quote
            lines = (line.replace("\\\\", "").replace('\\"', "") for line in text)
        reader, last_valid_line = (
            _split_rows(lines, delimiter, strict=True, is_quoted=bool(quoting[0])),
            deque([0], maxlen=1),
        )
        try:
            last_valid_line.extend(reader.line_num for _ in reader)
        except csv.Error as error:
            is_truncated = "end of data" in str(error) and reader.line_num == last_valid_line[0] + 1
            return None if is_truncated else last_valid_line[0] + 1
    return None


def _split_rows(lines: Iterable[str], delimiter: str, strict: bool = False, is_quoted: bool = True) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_BYTES))
    if len(delimiter) > 1:
        lines = (line.replace(delimiter, "\x1f") for line in lines)
    return csv.reader(
        lines,
        delimiter=delimiter if len(delimiter) == 1 else "\x1f",
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=delimiter != " ",
        strict=strict,
    )
