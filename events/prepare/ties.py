"""Detect simultaneous events that are sorted by item id, and shuffle them.

An export that sorts each basket by item would let a model predict a held-out event from the one before it.
"""

import duckdb
import numpy as np

from chronorec.events.ingest.sources import format_parquet_scan
from chronorec.events.jagged import Events, Ints, encode_pairs, hash_to_uniform
from chronorec.events.storage.paths import StoragePath
from chronorec.events.storage.sql import fetch_row

_MIN_PAIRS, _MIN_SORTED_SHARE = 30, 0.9  # the false positive rate is below 1 in 10,000 logs
_SAMPLE_EVENT_COUNT = 1_000_000
_SEED = 0x71E5


def are_ties_sorted(
    db: duckdb.DuckDBPyConnection, event_files: list[StoragePath], event_count: int, item_files: list[StoragePath]
) -> bool:
    """Return whether adjacent events of one user and time nearly always ascend, or descend, by item id.

    Ids are compared both as text and as numbers.
    """
    sample_query = (
        f"FROM {format_parquet_scan(db, event_files)} WHERE hash(user) % {event_count // _SAMPLE_EVENT_COUNT + 1} = 0"
    )
    pair_count, *ascending_shares = fetch_row(
        db,
        f"""SELECT count(*), avg((id > previous)::INT), avg(((length(id), id) > (length(previous), previous))::INT)
        FROM (
            SELECT id, lag(id) OVER (PARTITION BY user, time ORDER BY position) AS previous
            FROM ({sample_query}) JOIN {format_parquet_scan(db, item_files)} USING (item)
        ) WHERE id <> previous""",
    )
    return pair_count >= _MIN_PAIRS and any(max(share, 1 - share) >= _MIN_SORTED_SHARE for share in ascending_shares)


def shuffle_ties(events: Events) -> Ints:
    """Return a permutation of the sorted `events` that orders those of one user and time by a hash."""
    hashes = hash_to_uniform(encode_pairs(events.users, events.items) ^ events.times, _SEED)
    return np.lexsort((hashes, events.times, events.users))
