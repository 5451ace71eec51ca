"""Read the histories of a recommendation request, in batches of bounded size."""

import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chronorec.events.errors import UserError
from chronorec.events.ingest.log_reader import read_log
from chronorec.events.ingest.sources import Log
from chronorec.events.ingest.sql_engine import DuckDBEngine
from chronorec.events.ingest.time_validation import TimeContext
from chronorec.events.ingest.timestamps import parse_instant
from chronorec.events.jagged import DAY, Events, Ints, Requests, mark_run_starts
from chronorec.events.schema import ColumnSelection, ReadOptions
from chronorec.events.storage.sql import connect_duckdb, fetch_row, translate_memory_errors
from chronorec.serving.inference.request_times import parse_regular_times

TimeValue = str | int | float | datetime

ANONYMOUS = "anonymous"
EVENTS_PER_BATCH = 2**19
_DEFAULT_MEMORY = "1GB"
_MAX_FAST_PATH_ROWS = 20_000


@dataclass(frozen=True)
class ExternalIdRequests:
    """Requests whose items and users are indices into `item_ids` and `user_ids`. A history may be empty."""

    requests: Requests
    item_ids: list[str]
    user_ids: list[str]

    def __len__(self) -> int:
        return len(self.requests)

    def __getitem__(self, selection: slice) -> "ExternalIdRequests":
        requests = self.requests[selection]
        start, end = requests.starts.min(), requests.ends.max()
        sliced_requests = Requests(
            requests.events[start:end], requests.users, requests.starts - start, requests.ends - start, requests.times
        )
        return replace(self, requests=sliced_requests)


@dataclass(frozen=True)
class HistoryReader:
    default_options: ReadOptions  # the read options of the training log
    timezone: str
    last_time: int  # of the training log

    def read_requests(
        self,
        history: Log,
        at: TimeValue | None,
        read_options: ReadOptions,
        dropped: Counter[str],
        memory: str | None = None,
    ) -> Iterator[ExternalIdRequests]:
        """Yield batches with one request per user, in order of first appearance. Count skipped rows in `dropped`."""
        if isinstance(history, list) and all(isinstance(event, dict) for event in history):
            history = _convert_events_to_table(history)
        fast_path_result = self._read_fast_path(history, at) if read_options == ReadOptions() else None
        for users, items, times, request_time in (
            [fast_path_result]
            if fast_path_result
            else self._read_with_duckdb(history, at, read_options, dropped, memory or _DEFAULT_MEMORY)
        ):
            yield _build_requests(users, items, times, request_time, dropped)

    def _read_fast_path(self, history: Log, at: TimeValue | None) -> tuple[pa.Array, pa.Array, Ints, int] | None:
        """Read a small table with no rows to drop, without opening a DuckDB database. Return None for other inputs."""
        column_names = getattr(history, "column_names", None) or list(map(str, getattr(history, "columns", [])))
        if len(column_names) != 3 or not hasattr(history, "__arrow_c_stream__") or len(history) > _MAX_FAST_PATH_ROWS:
            return None
        try:
            table, column_by_role = (
                pa.table(history),
                ColumnSelection({}, self.default_options.columns).find_columns(column_names),
            )
        except (UserError, pa.ArrowException):
            return None
        users, items, times = (table[column_by_role[role]].combine_chunks() for role in ("user", "item", "time"))
        now = time.time_ns()
        parse_times = partial(parse_regular_times, timezone=self.timezone, latest=now + DAY)
        cutoff_time = np.array([now]) if at is None else parse_times(pa.array([str(at)]))
        if cutoff_time is None:
            return None
        if not len(table):
            return pa.array([ANONYMOUS]), pa.array([None], pa.string()), np.zeros(1, np.int64), int(cutoff_time[0])
        if (
            self.default_options.where
            or not all(map(_are_valid_ids, (users, items)))
            or (event_times := parse_times(times)) is None
        ):
            return None
        request_time = max(now, int(event_times.max())) if at is None else int(cutoff_time[0])
        return users.cast(pa.string()), items.cast(pa.string()), event_times, request_time

    def _read_with_duckdb(
        self, history: Log, at: TimeValue | None, read_options: ReadOptions, dropped: Counter[str], memory: str
    ) -> Iterator[tuple[pa.Array, pa.Array, Ints, int]]:
        with (
            translate_memory_errors(),
            tempfile.TemporaryDirectory() as temp_directory,
            connect_duckdb(self.timezone, Path(temp_directory), memory) as db,
        ):
            cutoff_time = None if at is None else parse_instant(db, at, "--at", self.last_time)
            context = TimeContext(self.last_time, request_time=cutoff_time or 0)
            statistics = read_log(DuckDBEngine(db), history, read_options, self.default_options, context)
            dropped += statistics.dropped
            (latest_time,) = fetch_row(db, "SELECT coalesce(max(time), 0) FROM log")
            request_time = max(time.time_ns(), latest_time) if cutoff_time is None else cutoff_time
            # Every user in the log gets a request, even if none of that user's rows is a valid event.
            rows_sql = f"""SELECT user_id, item_id, time, position FROM log
                UNION ALL SELECT user_id, NULL, 0, position FROM parsed WHERE user_id IS NOT NULL AND
                    reason IS DISTINCT FROM 'malformed row' AND NOT ({statistics.validity_condition})"""
            sorted_rows = db.sql(
                f"""SELECT user_id, item_id, time FROM ({rows_sql})
                JOIN (SELECT user_id, min(position) AS first FROM ({rows_sql}) GROUP BY user_id) USING (user_id)
                ORDER BY first, position"""
            )
            for table in _split_at_user_boundaries(sorted_rows.to_arrow_reader(EVENTS_PER_BATCH)):
                users, items, times = (column.combine_chunks() for column in table.columns)
                yield users, items, times.to_numpy(), request_time


def _split_at_user_boundaries(reader: pa.RecordBatchReader) -> Iterator[pa.Table]:
    """Yield tables of about `EVENTS_PER_BATCH` rows, without splitting a user across tables."""
    pending = reader.schema.empty_table()
    for batch in reader:
        if len(pending) >= EVENTS_PER_BATCH and (
            last_user_start := pc.index(pending["user_id"], pending["user_id"][-1]).as_py()
        ):
            yield pending.slice(0, last_user_start)
            pending = pending.slice(last_user_start)
        pending = pa.concat_tables([pending, pa.Table.from_batches([batch])])
    yield pending if len(pending) else pa.table([[ANONYMOUS], [None], [0]], schema=reader.schema)


def _are_valid_ids(ids: pa.Array) -> bool:
    is_text = pa.types.is_string(ids.type) or pa.types.is_large_string(ids.type)
    return not ids.null_count and (pa.types.is_integer(ids.type) or (is_text and "" not in ids.to_pylist()))


def _convert_events_to_table(events: list[dict[str, object]]) -> pa.Table:
    """Convert JSON-style events to a table. A missing `user_id` becomes `ANONYMOUS`."""
    columns: dict[str, list] = {
        key: [event.get(key) for event in events] for key in ("user_id", "item_id", "timestamp")
    }
    columns["user_id"] = [ANONYMOUS if user is None else user for user in columns["user_id"]]
    are_integers = all(type(time) is int and abs(time) < 2**63 for time in columns["timestamp"])
    arrays = {
        key: pa.array(values, pa.int64())
        if key == "timestamp" and are_integers
        else pa.array([None if value is None else str(value) for value in values], pa.string())
        for key, values in columns.items()
    }
    return pa.table(arrays)


def _build_requests(
    user_ids: pa.Array, item_ids: pa.Array, times: Ints, request_time: int, dropped: Counter[str]
) -> ExternalIdRequests:
    users, items = user_ids.dictionary_encode(), item_ids.dictionary_encode()
    item_indices = items.indices.fill_null(-1) if items.null_count else items.indices
    events = Events(users.indices.to_numpy().astype(np.int64), item_indices.to_numpy().astype(np.int64), times)
    if future_count := int((times > request_time).sum()):
        dropped["after the request"] += future_count
    events = events[(times <= request_time) & (events.items >= 0)]
    is_sorted = (np.diff(events.users) >= 0).all() and (
        mark_run_starts(events.users)[1:] | (np.diff(events.times) >= 0)
    ).all()
    events = events if is_sorted else events[np.lexsort((events.times, events.users))]  # the sort is stable
    user_indices = np.arange(len(users.dictionary))
    starts, ends = (np.searchsorted(events.users, user_indices, side) for side in ("left", "right"))
    requests = Requests(events, user_indices, starts, ends, np.full(len(user_indices), request_time))
    return ExternalIdRequests(requests, items.dictionary.to_pylist(), users.dictionary.to_pylist())
