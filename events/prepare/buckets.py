"""Sort one bucket's events, merge them with the stored events, and write row groups that never split a user."""

import hashlib
from itertools import pairwise
from pathlib import Path

import duckdb
import numpy as np
import pyarrow.parquet as pq

from chronorec.events.dataset.reader import EventFile
from chronorec.events.dataset.split import Split
from chronorec.events.ingest.sources import format_parquet_scan
from chronorec.events.jagged import Events, compute_offsets, mark_run_starts
from chronorec.events.prepare.ties import shuffle_ties
from chronorec.events.storage.paths import StoragePath
from chronorec.events.storage.sql import quote_literal

ROW_GROUP_EVENTS = 32_768  # the unit of reading and shuffling


def write_new_events(
    db: duckdb.DuckDBPyConnection, input_files: list[StoragePath], stored_file: StoragePath, output_file: Path
) -> int:
    """Write the events of `input_files` that are not in `stored_file` to `output_file`, and return their count.

    Equal events are matched one for one.
    """
    query = f"""SELECT user, item, time, position FROM (
            SELECT *, row_number() OVER (PARTITION BY user, item, time ORDER BY position) AS copy
            FROM {format_parquet_scan(db, input_files)}
        ) AS arrivals
        WHERE copy > (SELECT count(*) FROM {format_parquet_scan(db, [stored_file])} AS old
            WHERE old.user = arrivals.user AND old.item = arrivals.item AND old.time = arrivals.time)"""
    return db.execute(f"COPY ({query}) TO {quote_literal(output_file)} (FORMAT parquet)").fetchall()[0][0]


def write_bucket(
    db: duckdb.DuckDBPyConnection,
    input_files: list[StoragePath],
    stored_file: StoragePath | None,
    path: Path,
    bucket: int,
    split: Split,
) -> EventFile:
    rows_query = f"SELECT user, item, time, position FROM {format_parquet_scan(db, input_files)}"
    if stored_file:  # on equal timestamps, stored events come first and keep their order
        stored_scan = format_parquet_scan(db, [stored_file], ", file_row_number = true")
        rows_query += f" UNION ALL SELECT user, item, time, file_row_number - {2**62} FROM {stored_scan}"
    table = db.sql(f"SELECT user, item, time FROM ({rows_query}) ORDER BY user, time, position").to_arrow_table()
    events = Events.from_arrow(table)
    if split.shuffles_ties:
        order = shuffle_ties(events)
        table, events = table.take(order), events[order]
    # Row groups determine the training order, so held-out events must not move their boundaries. Users with
    # only held-out events come last in the bucket, where their event counts shift no other user.
    user_event_counts = events.count_by_user(split.mark_filterable_events(events))
    user_event_counts = np.where(user_event_counts > 0, user_event_counts, events.lengths)
    bounds = [
        *events.offsets[:-1][mark_run_starts(compute_offsets(user_event_counts)[:-1] // ROW_GROUP_EVENTS)],
        len(events),
    ]
    with pq.ParquetWriter(path, table.schema, use_dictionary=False) as writer:
        for start, end in pairwise(bounds):
            writer.write_table(table.slice(start, end - start), row_group_size=end - start)
    digest = hashlib.sha256()
    for column in (events.users, events.items, events.times):
        digest.update(column.data)
    return EventFile(path=f"events/{path.name}", bucket=bucket, row_groups=len(bounds) - 1, digest=digest.hexdigest())
