"""Detect timestamp formats, and build the SQL that parses them to nanoseconds since the Unix epoch, or NULL."""

import zoneinfo

import duckdb

from chronorec.events.errors import UserError, create_unknown_name_error
from chronorec.events.ingest.time_validation import EPOCH_END, YEAR_1990
from chronorec.events.jagged import DAY
from chronorec.events.storage.sql import fetch_row, get_first_line, quote_literal

UNITS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_SPREADSHEET_EPOCH = -25_569 * DAY  # 1899-12-30
_SPREADSHEET_DAYS = (30_000, 60_000)  # 1982 to 2064
_SAMPLE_SIZE = 2000

_ISO_PATTERN = r"^\d{4}[-/]\d\d?[-/]\d\d?([T ]+\d\d?:\d\d(:\d\d(\.\d+)?)?( ?(Z|UTC)|[+-]\d\d(:?\d\d)?)?)?$"
_DATE_FORMATS = [
    *(f"{a}{separator}{b}{separator}%Y" for a, b in (("%d", "%m"), ("%m", "%d")) for separator in "/-"),
    *("%d.%m.%Y", "%Y.%m.%d", "%Y-%m-%d", "%Y/%m/%d"),
    *(date.replace("%b", month) for date in ("%d %b %Y", "%d-%b-%Y", "%b %d, %Y") for month in ("%b", "%B")),
]
_TIME_OF_DAY_FORMATS = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%n", " %I:%M %p", " %I:%M:%S %p", " %H:%M:%S %z"]


def check_timezone(name: str) -> None:
    try:
        zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise create_unknown_name_error("time zone", name, zoneinfo.available_timezones()) from None


def is_temporal_type(column_type: str) -> bool:
    return column_type.startswith(("TIMESTAMP", "DATE"))


def build_nanoseconds_sql(time_format: str | None, column_type: str) -> str:
    """Return SQL that converts the column `time` to nanoseconds. Naive times use the connection's time zone."""
    if time_format is None:
        if column_type == "TIMESTAMPTZ_NS":
            return "epoch_ns(time)"
        submicrosecond_sql = " + epoch_ns(time) % 1000" if column_type == "TIMESTAMP_NS" else ""
        truncated_sql = "make_timestamp(epoch_ns(time) // 1000)" if submicrosecond_sql else "time"
        return f"TRY({_build_epoch_sql(truncated_sql)}{submicrosecond_sql})"
    text_sql = "time::VARCHAR"
    if time_format in UNITS:
        unit, limit = UNITS[time_format], (2**63 - 1) // UNITS[time_format] - 1
        integer_sql = "TRY_CAST(time AS BIGINT)"
        scaled_sql = f"CASE WHEN {integer_sql} BETWEEN -{limit} AND {limit} THEN {integer_sql} * {unit} END"
        if column_type.endswith(("INT", "INTEGER")):
            return scaled_sql
        decimal_sql = f"TRY_CAST({text_sql} AS DECIMAL(28, 9))"
        # A spreadsheet's 1.70E+12 has too few significant digits to order events.
        return f"""CASE WHEN NOT contains({text_sql}, '.') THEN {scaled_sql}
            WHEN abs({decimal_sql}) < {limit} AND NOT regexp_full_match({text_sql}, '\\d\\.\\d{{1,5}}E\\+\\d+')
            THEN round({decimal_sql} * {unit})::BIGINT END"""
    if time_format == "excel":
        local_microseconds_sql = f"round(time::DOUBLE * 86400000)::BIGINT * 1000 + {_SPREADSHEET_EPOCH // 1000}"
        return f"TRY({_build_epoch_sql(f'make_timestamp({local_microseconds_sql})')})"
    if time_format == "iso":
        submicrosecond_sql = f"rpad(regexp_extract({text_sql}, '\\.\\d{{6}}(\\d{{1,3}})', 1), 3, '0')::BIGINT"
        return (
            f"CASE WHEN regexp_matches({text_sql}, '{_ISO_PATTERN}') "
            f"THEN TRY({_build_epoch_sql(text_sql)} + {submicrosecond_sql}) END"
        )
    patterns = [time_format]
    if time_format in _DATE_FORMATS:
        # %Y would read "24" as the year 24, so the short year goes first.
        years = ["%y", "%Y"] if time_format.endswith("%Y") else ["%Y"]
        patterns = [
            time_format.replace("%Y", year) + time_of_day for year in years for time_of_day in _TIME_OF_DAY_FORMATS
        ]
    parse_expressions = (
        _build_epoch_sql(f"try_strptime({text_sql}, {quote_literal(pattern)})") for pattern in patterns
    )
    return f"TRY(coalesce({', '.join(parse_expressions)}))"


def _build_epoch_sql(timestamp: str) -> str:
    return f"epoch_us(({timestamp})::TIMESTAMPTZ) * 1000"


def check_time_format(db: duckdb.DuckDBPyConnection, time_format: str) -> None:
    if time_format in (*UNITS, "iso", "excel"):
        return
    if "%" not in time_format:
        raise UserError(
            f"--time-format is '{time_format}'. Give s, ms, us, ns, iso, excel or a pattern such as '%d/%m/%Y'."
        )
    try:
        db.sql(f"SELECT try_strptime('', {quote_literal(time_format)})").fetchall()
    except duckdb.Error as error:
        raise UserError(
            f"--time-format '{time_format}' is not a valid strptime pattern. {get_first_line(error)}"
        ) from None


def detect_time_format(
    db: duckdb.DuckDBPyConnection, query: str, explicit_format: str | None, previous_format: str | None
) -> tuple[str, int]:
    """Return the format of the column `time` of `query`, and the minimum length of its sampled values.

    `explicit_format` overrides detection. `previous_format` resolves ambiguous values.
    """
    db.execute(
        f"CREATE OR REPLACE TEMP TABLE sample AS SELECT time::VARCHAR AS time FROM ({query}) LIMIT {_SAMPLE_SIZE}"
    )
    # The last row is excluded, since it may be truncated.
    (min_length,) = fetch_row(
        db, "SELECT min(length(time)) FROM sample WHERE rowid < (SELECT count(*) - 1 FROM sample)"
    )
    return explicit_format or _infer_time_format(db, query, previous_format), min_length or 0


def _infer_time_format(db: duckdb.DuckDBPyConnection, query: str, previous_format: str | None) -> str:
    double_sql = "TRY_CAST(time AS DOUBLE)"
    sample_size, numeric_count, minimum, median, maximum = fetch_row(
        db,
        f"SELECT count(*), count({double_sql}), min({double_sql}), median({double_sql}), max({double_sql}) FROM sample",
    )
    if sample_size == 0:
        return previous_format or "s"

    def count_parsable(time_format: str, source: str = "sample") -> int:
        return fetch_row(db, f"SELECT count({build_nanoseconds_sql(time_format, 'VARCHAR')}) FROM {source}")[0]

    if 2 * numeric_count > sample_size:
        if 19_700_101 <= minimum <= maximum < 22_000_000 and count_parsable("%Y%m%d") == numeric_count:
            return "%Y%m%d"
        if 1.97e13 <= minimum <= maximum < 2.2e13:  # as milliseconds, these would be six centuries in the future
            return "%Y%m%d%H%M%S"
        return _infer_time_unit(minimum, median, maximum, previous_format)
    if count_parsable("iso") == sample_size:
        return "iso"
    parsable_counts = {
        time_format: count_parsable(time_format)
        for time_format in dict.fromkeys([previous_format or "iso", "iso", *_DATE_FORMATS])
    }
    best_format = max(parsable_counts, key=parsable_counts.__getitem__)
    swapped_format = best_format.replace("%d", "\0").replace("%m", "%d").replace("\0", "%m")
    if best_format == previous_format or swapped_format == best_format or not parsable_counts.get(swapped_format):
        return best_format
    # Only a day above 12 distinguishes day-first from month-first, and the sample may contain none.
    best_count, swapped_count = count_parsable(best_format, f"({query})"), count_parsable(swapped_format, f"({query})")
    if best_count == swapped_count:
        (example,) = fetch_row(db, "SELECT min(time) FROM sample")
        raise UserError(
            f"Times such as '{example}' may put the day or the month first. "
            f"Specify --time-format '{best_format}' or --time-format '{swapped_format}'."
        )
    return best_format if best_count > swapped_count else swapped_format


def _infer_time_unit(minimum: float, median: float, maximum: float, previous_format: str | None) -> str:
    """Return the unit that maps numeric times to a plausible century."""
    if median >= 1e11:
        return "ms" if median < 1e14 else "us" if median < 1e17 else "ns"
    if median < 1e8 and previous_format in (*UNITS, "excel"):  # `find_valid_range` validates the result
        return str(previous_format)
    if _SPREADSHEET_DAYS[0] <= minimum <= maximum < _SPREADSHEET_DAYS[1]:
        raise UserError(
            f"Times such as {median:g} may be a spreadsheet's day numbers or seconds. "
            "Specify --time-format excel or --time-format s."
        )
    return "s"


def parse_instant(db: duckdb.DuckDBPyConnection, value: object, option: str, last_time: int) -> int:
    """Parse `value`, a Unix time or a date given for `option`. `last_time` is the last time of the model's log."""
    query = f"SELECT {quote_literal(value)} AS time"
    (instant,) = fetch_row(
        db,
        f"SELECT {build_nanoseconds_sql(detect_time_format(db, query, None, 's')[0], 'VARCHAR')} FROM ({query})",
    )
    if instant is None or (instant < EPOCH_END and last_time >= YEAR_1990):
        raise UserError(f"{option} is '{value}'. Give Unix time, or a date such as 2024-05-17T09:30:00.")
    return instant
