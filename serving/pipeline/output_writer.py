"""Write recommendations as CSV or Parquet."""

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from chronorec.events.dataset.reader import SeenItemRule
from chronorec.events.storage.records import Record, create_directory, create_occupied_error, replace_atomically

_COLUMNS = ["user_id", "rank", "item_id", "score"]


class RecommendResult(Record):
    users: int
    users_without_history: int
    dropped: dict[str, int]
    unknown_ids: dict[str, int]  # per option, `allow` or `block`
    seen: SeenItemRule
    out: Path | None
    recommendations: list[dict[str, str | int | float | None]] | None  # None if written to a file or stdout


def check_output_file(path: Path) -> None:
    """Raise `UserError` if `path` exists and is not a previous file of recommendations."""
    if path.exists() and not _is_recommendation_file(path):
        raise create_occupied_error(path, "something other than recommendations")


def write_recommendations(tables: Iterator[pa.Table], path: Path) -> None:
    """Write `tables` to `path` atomically: as Parquet if its suffix is `.parquet`, and otherwise as CSV."""
    create_directory(path.parent)
    with replace_atomically(path) as temp_path:
        _write_file(tables, temp_path)


def _write_file(tables: Iterator[pa.Table], path: Path) -> None:
    if path.suffix == ".parquet":
        first_table = next(tables)
        with pq.ParquetWriter(path, first_table.schema) as writer:
            for table in chain([first_table], tables):
                writer.write_table(table)
    else:
        with io.TextIOWrapper(pa.output_stream(path), encoding="utf-8", newline="") as file:
            write_csv(tables, file)


def write_csv(tables: Iterable[pa.Table], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(_COLUMNS)
    for table in tables:
        columns = (_escape_formulas(column) if pa.types.is_string(column.type) else column for column in table.columns)
        writer.writerows(zip(*(column.cast(pa.string()).to_pylist() for column in columns), strict=True))


def _escape_formulas(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Prefix an apostrophe to cells that a spreadsheet would evaluate. Numbers such as -5 are unchanged."""
    is_number = pc.match_substring_regex(cells, r"^[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$")
    return pc.if_else(is_number, cells, pc.replace_substring_regex(cells, r"^(\s*[=+@-]|[\t\r])", r"'\1"))


def _is_recommendation_file(path: Path) -> bool:
    """Return whether `path` is empty or a previous output, and so may be overwritten."""
    try:
        if path.suffix == ".parquet":
            return pq.read_schema(path).names == _COLUMNS
        header = ",".join(_COLUMNS).encode()
        with pa.input_stream(path) as file:
            return path.is_file() and file.read(len(header)) in (b"", header)
    except (OSError, pa.ArrowInvalid):
        return False
