"""Generate a seeded shop log with patterns that a time-aware model can learn.

- Interests: a user buys from a few categories, one per session, and often continues with the next item of that
  category.
- Repeat periods: each user rebuys one item every 7, 14 or 28 days; the period depends on the item.
- Calendar habits: each user has a preferred hour, and one interest that is active only on weekends.
- A long tail: categories, and items within them, follow Zipf's law.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv as csv
import pyarrow.parquet as pq

from chronorec.events.errors import UserError
from chronorec.events.jagged import Ints, compute_offsets, concatenate_ranges, mark_run_starts
from chronorec.events.storage.paths import StoragePath
from chronorec.events.storage.records import (
    Record,
    compute_checksum,
    create_directory,
    create_exclusively,
    create_occupied_error,
    replace_atomically,
)

START_TIME = 1_704_067_200  # Monday 1 January 2024, UTC
DAY_COUNT = 182
PERIOD_DAYS = np.array([7, 14, 28])
ITEMS_PER_CATEGORY = 50
_INTEREST_COUNT = 3  # per user; the last one is used on weekends
_EVENTS_PER_SESSION = 3
_NEXT_ITEM_SHARE = 0.4
_PERIODIC_SHARE = 0.2
_CHUNK_EVENT_COUNT = 1_000_000
_DAY, _HOUR = 86_400, 3_600


class SynthResult(Record):
    log: Path
    events: int
    users: int
    items: int
    seed: int


def write_synthetic_log(
    output_path: Path, event_count: int, user_count: int, item_count: int, seed: int
) -> SynthResult:
    """Write the log to `output_path` in chunks. An existing file is accepted only if its content is identical."""
    if not (1 <= user_count <= event_count and item_count >= 1 and seed >= 0):
        raise UserError(
            f"--users ({user_count}) and --items ({item_count}) must be at least 1, "
            f"--events ({event_count}) at least --users, and --seed ({seed}) at least 0."
        )
    if not output_path.name.endswith((".csv", ".csv.gz", ".parquet")):
        raise UserError(f"--out ({output_path}) must end in .csv, .csv.gz or .parquet.")
    create_directory(output_path.parent)
    with replace_atomically(output_path) as temp_path:
        _write_chunks(temp_path, _generate_chunks(event_count, user_count, item_count, seed))
        if output_path.exists() and not (
            output_path.is_file() and compute_checksum(output_path) == compute_checksum(temp_path)
        ):
            raise create_occupied_error(output_path, "something else")
    return SynthResult(log=output_path, events=event_count, users=user_count, items=item_count, seed=seed)


def write_sample_history(log_path: Path, output_path: StoragePath, user_count: int = 3) -> None:
    """Copy the first `user_count` users' events from a synthetic Parquet log to a CSV file, unless that file exists."""
    events = pq.read_table(
        log_path, columns=["user_id", "item_id", "timestamp"], filters=[("user_id", "<=", user_count)]
    )
    rows = [events.column_names, *(row.values() for row in events.to_pylist())]
    create_exclusively(output_path, "".join(f"{','.join(map(str, row))}\n" for row in rows))


def _write_chunks(path: Path, chunks: Iterator[pa.Table]) -> None:
    first_chunk = next(chunks)
    with pa.output_stream(path) as sink:
        if path.suffix == ".parquet":
            writer = pq.ParquetWriter(sink, first_chunk.schema)
        else:  # pyarrow 14, which Petastorm needs, always quotes the header
            sink.write(f"{','.join(first_chunk.column_names)}\n".encode())
            writer = csv.CSVWriter(sink, first_chunk.schema, write_options=csv.WriteOptions(include_header=False))
        with writer:
            writer.write_table(first_chunk)
            for chunk in chunks:
                writer.write_table(chunk)


def _generate_chunks(event_count: int, user_count: int, item_count: int, seed: int) -> Iterator[pa.Table]:
    chunk_count = min(-(-event_count // _CHUNK_EVENT_COUNT), user_count)
    for chunk_index in range(chunk_count):
        rng = np.random.default_rng([seed, chunk_index])
        first_user, end_user = user_count * chunk_index // chunk_count, user_count * (chunk_index + 1) // chunk_count
        chunk_size = event_count * end_user // user_count - event_count * first_user // user_count
        activity = rng.lognormal(sigma=0.8, size=end_user - first_user)
        lengths = 1 + rng.multinomial(chunk_size - len(activity), activity / activity.sum())
        user, item, time = _generate_histories(rng, lengths, item_count)
        order = np.lexsort((time, user))
        yield pa.table(
            {
                "user_id": first_user + 1 + user[order],
                "item_id": 1 + item[order],
                "category": 1 + item[order] % _count_categories(item_count),
                "timestamp": time[order],
            }
        )


def _count_categories(item_count: int) -> int:
    return max(item_count // ITEMS_PER_CATEGORY, 1)


def _sample_zipf(rng: np.random.Generator, upper_bound: Ints | int, size: int | tuple[int, int]) -> Ints:
    """Sample integers n below `upper_bound`, with probability roughly proportional to 1 / (n + 2)."""
    return (2 * (np.asarray(upper_bound) / 2 + 1) ** rng.random(size)).astype(np.int64) - 2


def _generate_histories(rng: np.random.Generator, lengths: Ints, item_count: int) -> tuple[Ints, Ints, Ints]:
    """Return (user, item, time) arrays with `lengths[u]` events for user u.

    Item i belongs to category i % category_count, where its popularity rank is i // category_count.
    """
    user_count, category_count = len(lengths), _count_categories(item_count)
    interests = _sample_zipf(rng, category_count, (user_count, _INTEREST_COUNT))
    preferred_hours = rng.integers(7, 23, user_count)

    def sample_times(days: Ints, event_users: Ints) -> Ints:
        seconds_of_day = (preferred_hours[event_users] + rng.normal(0, 1, len(event_users))) * _HOUR
        return START_TIME + days * _DAY + seconds_of_day.clip(0, _DAY - _HOUR).astype(np.int64)

    periodic_items = _sample_zipf(rng, item_count, user_count)
    periods = PERIOD_DAYS[periodic_items % len(PERIOD_DAYS)]
    purchase_counts = np.minimum((lengths * _PERIODIC_SHARE).astype(np.int64), DAY_COUNT // periods)
    first_days = rng.integers(DAY_COUNT - (np.maximum(purchase_counts, 1) - 1) * periods)
    buyers = np.repeat(np.arange(user_count), purchase_counts)
    periodic_times = sample_times(
        first_days[buyers] + periods[buyers] * concatenate_ranges(0 * purchase_counts, purchase_counts), buyers
    )

    event_users = np.repeat(np.arange(user_count), lengths - purchase_counts)
    is_session_start = mark_run_starts(event_users) | (rng.random(len(event_users)) < 1 / _EVENTS_PER_SESSION)
    session_users, session_index = event_users[is_session_start], np.cumsum(is_session_start) - 1
    days = rng.integers(DAY_COUNT, size=len(session_users))
    interest = np.where(days % 7 >= 5, _INTEREST_COUNT - 1, rng.integers(_INTEREST_COUNT - 1, size=len(session_users)))
    category = interests[session_users, interest][session_index]
    cumulative_gaps = compute_offsets(rng.integers(5, 120, len(event_users)))[1:]
    times = (
        sample_times(days, session_users)[session_index]
        + cumulative_gaps
        - cumulative_gaps[is_session_start][session_index]
    )

    category_sizes = (item_count - category + category_count - 1) // category_count
    is_chain_start = is_session_start | (rng.random(len(event_users)) >= _NEXT_ITEM_SHARE)
    chain_starts = np.flatnonzero(is_chain_start)[np.cumsum(is_chain_start) - 1]
    popularity_ranks = (
        _sample_zipf(rng, category_sizes, len(event_users))[chain_starts] + np.arange(len(event_users)) - chain_starts
    ) % category_sizes
    return (
        np.concatenate([event_users, buyers]),
        np.concatenate([popularity_ranks * category_count + category, periodic_items[buyers]]),
        np.concatenate([times, periodic_times]),
    )
