"""Read a log into the view `log`, and count the dropped rows by reason."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import duckdb

from chronorec.events.errors import EmptySourceError, UserError, create_unknown_name_error
from chronorec.events.ingest.csv_dialects import parse_delimiter
from chronorec.events.ingest.csv_reader import FORMATS
from chronorec.events.ingest.row_parser import ParseQuery, build_parse_query, translate_source_errors
from chronorec.events.ingest.sources import Log, LogSource, list_sources, open_source
from chronorec.events.ingest.sql_engine import DROP_REASONS, SqlEngine
from chronorec.events.ingest.time_validation import (
    MAX_INVALID_FRACTION,
    PERIOD,
    YEAR_1990,
    TimeContext,
    TimeGroup,
    find_valid_range,
)
from chronorec.events.ingest.timestamps import UNITS, check_time_format
from chronorec.events.jagged import SECOND
from chronorec.events.schema import ColumnSelection, ReadOptions
from chronorec.events.storage.sql import fetch_row

_RAW_TIME_SQL = "CASE WHEN reason IS NOT NULL THEN note END"
_PARSE_FAILURE_REASONS = ("malformed row", "unreadable time")
_BENIGN_DROP_REASONS = {"not selected", "no user", "no item", "no time"}  # may apply to all rows of a later log


@dataclass
class IngestStatistics:
    """The resolved read options and the row counts of one log."""

    read_options: ReadOptions
    row_count: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)  # the first row dropped for each reason
    validity_condition: str = "true"  # the SQL condition that selects `log` from `parsed`

    @property
    def event_count(self) -> int:
        return self.row_count - self.dropped.total()


def read_log(
    engine: SqlEngine,
    log: Log,
    options: ReadOptions,
    previous_options: ReadOptions | None = None,
    context: TimeContext | None = None,
) -> IngestStatistics:
    """Create the view `log(user_id, item_id, category, time, position)` of the valid events.

    `previous_options`, those of an earlier log, are the defaults for `options`. With them, a log may have no events.
    """
    allow_empty = previous_options is not None
    previous_options, context = previous_options or ReadOptions(), context or TimeContext()
    if options.format and options.format not in FORMATS:
        raise create_unknown_name_error("format", options.format, FORMATS)
    if options.time_format:
        check_time_format(engine.db, options.time_format)
    if options.delimiter is not None:
        options = options.model_copy(update={"delimiter": parse_delimiter(options.delimiter)})
    # An inherited `where` is skipped for a serving history that lacks its columns. An appended log must have them.
    is_where_optional = not options.where and context.span is None
    merged_options = options.model_copy(
        update={"format": options.format or previous_options.format, "where": options.where or previous_options.where}
    )
    parse_queries, empty_error = list[ParseQuery](), EmptySourceError("The log is empty: it has no files.")
    for source in list_sources(log):
        try:
            parse_queries.append(
                _load_source(engine, source, len(parse_queries), merged_options, previous_options, is_where_optional)
            )
        except EmptySourceError as error:  # empty part files are common, and an error only if all files are empty
            empty_error = error
    if not parse_queries:
        raise empty_error
    _reject_mixed_id_types(parse_queries)
    last_query, delimiter = parse_queries[-1], options.delimiter or previous_options.delimiter
    resolved_options = merged_options.model_copy(
        update={"columns": last_query.columns, "time_format": last_query.time_format, "delimiter": delimiter}
    )
    statistics = _compute_statistics(engine, parse_queries, resolved_options, context)
    if not statistics.event_count and not (allow_empty and set(statistics.dropped) <= _BENIGN_DROP_REASONS):
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in statistics.dropped.items())
        raise UserError(
            f"All {statistics.row_count:,} rows were dropped: {reasons}. Check the columns and --where."
            if reasons
            else "The log is empty: it has no data rows."
        )
    return statistics


def _load_source(
    engine: SqlEngine,
    file: Any,
    source_index: int,
    options: ReadOptions,
    previous_options: ReadOptions,
    is_where_optional: bool,
) -> ParseQuery:
    def load_rows(source: LogSource) -> ParseQuery:
        parse_query = build_parse_query(
            engine.db,
            source_name,
            source,
            options.where,
            is_where_optional,
            options.time_format,
            previous_options.time_format,
        )
        engine.load_source(file, source_index, parse_query)
        if source.is_text:
            _mark_truncated_time(engine.db, source_index, parse_query)
        return parse_query

    with translate_source_errors(file) as source_name:
        selection = ColumnSelection(options.columns, previous_options.columns)
        source = open_source(engine.db, file, selection, options.format, options.delimiter, previous_options.delimiter)
        try:
            return load_rows(replace(source, query=source.parallel_query or source.query))
        except duckdb.Error as error:
            if "parallel" not in str(error):  # DuckDB cannot split a file among threads at a quoted line break
                raise
            return load_rows(source)


def _mark_truncated_time(db: duckdb.DuckDBPyConnection, source_index: int, parse_query: ParseQuery) -> None:
    """Mark the source's last row as incomplete if the file is truncated inside its timestamp."""
    is_truncated = (
        f"regexp_full_match({_RAW_TIME_SQL}, '\\d[\\d :./T-]*') AND length(note) < {parse_query.min_time_length}"
    )
    (last_rowid,) = fetch_row(db, "SELECT count(*) - 1 FROM loaded")
    # A truncated Unix timestamp is at most a tenth of its full value. A counter from 0 may legitimately be small.
    if parse_query.time_format in UNITS:
        preceding_rows = (
            f"FROM loaded WHERE rowid BETWEEN {last_rowid - 1000} AND {last_rowid - 1} "
            f"AND source = {source_index} AND time > 0"
        )
        is_truncated = f"time < (SELECT min(time) // 5 {preceding_rows} HAVING min(time) > {YEAR_1990})"
    db.execute(
        f"""UPDATE loaded SET reason = 'incomplete line', note = {_RAW_TIME_SQL}
        WHERE rowid = {last_rowid} AND source = {source_index}
            AND coalesce(reason = 'unreadable time', true) AND {is_truncated}"""
    )


def _reject_mixed_id_types(parse_queries: list[ParseQuery]) -> None:
    """Raise `UserError` if id types differ between files. A numeric column cannot distinguish 007 from 7."""
    for role in ("user", "item"):
        sources_by_type = {
            _classify_id_type(parse_query.types[role]): parse_query.source_name
            for parse_query in reversed(parse_queries)
            if not parse_query.is_text
        }
        if len(sources_by_type) > 1:
            description = " and ".join(f"{id_type} in {name}" for id_type, name in sources_by_type.items())
            raise UserError(f"The {role} ids are {description}. Write them with one type in all files.")


def _classify_id_type(column_type: str) -> str:
    return "numbers" if "INT" in column_type else "floats" if column_type in ("FLOAT", "DOUBLE") else "text"


def _compute_statistics(
    engine: SqlEngine, parse_queries: list[ParseQuery], options: ReadOptions, context: TimeContext
) -> IngestStatistics:
    horizon = context.get_horizon()
    groups = engine.fetch_rows(
        f"""SELECT source, CAST(reason AS VARCHAR), reason IS NULL AND time > {horizon},
            CASE WHEN reason IS NOT NULL OR time = 0 THEN -1 ELSE time // {PERIOD} END, count(*), min(position)
        FROM parsed GROUP BY 1, 2, 3, 4 ORDER BY 6"""
    )
    first_positions = {source: position for source, *_, position in reversed(groups)}

    def describe_row(source: int, position: int) -> str:
        return _format_example_row(engine, parse_queries[source], position, first_positions[source])

    time_groups = [
        TimeGroup(source, period, is_future, count, position)
        for source, reason, is_future, period, count, position in groups
        if not reason
    ]
    min_time, max_time = find_valid_range(
        time_groups, context, horizon, lambda group: describe_row(group.source, group.first_position)
    )

    def get_time_drop_reason(period: int, is_future: bool) -> str | None:
        return "impossible time" if max(period, 0) * PERIOD < min_time or (is_future and max_time == horizon) else None

    statistics = IngestStatistics(options)
    for source_index, parse_query in enumerate(parse_queries):
        source_groups = [
            (reason or get_time_drop_reason(period, is_future), count, position)
            for source, reason, is_future, period, count, position in groups
            if source == source_index
        ]
        row_count = sum(count for reason, count, _ in source_groups if reason != "empty row")
        statistics.row_count += row_count
        unparsable_count = sum(count for reason, count, _ in source_groups if reason in _PARSE_FAILURE_REASONS)
        for reason, count, position in source_groups:
            if reason in (None, "empty row"):
                continue
            statistics.dropped[reason] += count
            exceeds_tolerance = reason in _PARSE_FAILURE_REASONS and unparsable_count > MAX_INVALID_FRACTION * row_count
            if exceeds_tolerance or reason not in statistics.examples:
                statistics.examples[reason] = describe_row(source_index, position)
            if exceeds_tolerance:
                raise _create_parse_error(
                    parse_query, reason, f"{count:,} of {row_count:,}", statistics.examples[reason]
                )
    statistics.dropped = Counter(
        {reason: statistics.dropped[reason] for reason in DROP_REASONS if reason in statistics.dropped}
    )
    statistics.validity_condition = f"reason IS NULL AND time BETWEEN {min_time} AND {max_time}"
    engine.create_view(
        "log",
        f"SELECT user_id, item_id, note AS category, time, position FROM parsed WHERE {statistics.validity_condition}",
    )
    return statistics


def _format_example_row(engine: SqlEngine, parse_query: ParseQuery, position: int, first_position: int) -> str:
    [(user, item, raw_time, timestamp)] = engine.fetch_rows(
        f"SELECT user_id, item_id, {_RAW_TIME_SQL}, time FROM parsed WHERE position = {position}"
    )
    cells = {"user": user, "item": item, "time": raw_time or (timestamp and str(timestamp // SECOND))}
    row_prefix = f"data row {position - first_position + 1:,} of " if parse_query.is_text else ""
    return (
        ", ".join(f"{role} {(value or '')[:40]!r}" for role, value in cells.items())
        + f" ({row_prefix}{parse_query.source_name})"
    )


def _create_parse_error(parse_query: ParseQuery, reason: str, count_text: str, example: str) -> UserError:
    if reason == "malformed row":
        return UserError(
            f"{count_text} rows are not JSON or have more cells than the header, first: {example}. "
            "In CSV, quote values that contain the delimiter."
        )
    return UserError(
        f"{count_text} times in column '{parse_query.columns['time']}' cannot be read, first: {example}. "
        "Correct them, or specify their format with --time-format, such as '%d/%m/%Y %H:%M'."
    )
