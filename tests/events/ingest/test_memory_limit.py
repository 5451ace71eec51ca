"""DuckDB's thread count and errors under `--memory`."""

from collections import Counter

import duckdb
import pytest

import chronorec
from chronorec import UserError
from chronorec.events.jagged import SECOND
from chronorec.events.schema import ReadOptions
from chronorec.events.storage.sql import connect_duckdb, fetch_row
from chronorec.serving.inference.history_reader import HistoryReader


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "96")  # DuckDB uses this as the core count


@pytest.mark.parametrize(("memory", "expected"), [("50MB", 1), ("1GB", 7), ("3GB", 23), ("1TB", 96), ("none", 96)])
def test_memory_limit_bounds_thread_count(many_cores, memory, expected):
    with connect_duckdb("UTC", memory_limit=memory) as db:
        assert fetch_row(db, "SELECT current_setting('threads')") == (expected,)


@pytest.mark.slow
def test_large_log_fits_default_recommend_memory_limit_on_many_cores(tmp_path, request):
    columns = "'user' || hash(n) % 500000 AS user_id, 'item' || n % 100000 AS item_id, 1700000000 + n AS timestamp"
    duckdb.connect().execute(f"COPY (SELECT {columns} FROM range(12000000) AS rows(n)) TO '{tmp_path}/log.parquet'")
    request.getfixturevalue("many_cores")
    reader = HistoryReader(ReadOptions(), "UTC", last_time=1_700_000_000 * SECOND)
    batches = reader.read_requests(tmp_path / "log.parquet", None, ReadOptions(), Counter())
    assert sum(len(batch.requests.events.items) for batch in batches) == 12_000_000


@pytest.mark.parametrize("memory", ["1KB", "1MB"])
def test_insufficient_memory_error_names_option(shop_log, tmp_path, memory):
    with pytest.raises(UserError, match="Give a larger --memory"):
        chronorec.prepare(shop_log, tmp_path / "dataset", memory=memory)
