"""Find the two boundaries of the time split."""

from functools import cached_property

import duckdb
import numpy as np

from chronorec.events.dataset.split import HoldoutSize, Split
from chronorec.events.ingest.sources import format_parquet_scan
from chronorec.events.jagged import Ints, compute_offsets
from chronorec.events.storage.paths import StoragePath
from chronorec.events.storage.sql import fetch_row

_BIN_COUNT = 2**16


class TimestampQuantiles:
    """Timestamp quantiles of event files. A histogram locates the bin of a quantile, so only that bin is sorted."""

    def __init__(self, db: duckdb.DuckDBPyConnection, files: list[StoragePath]) -> None:
        self.db, self.scan = db, format_parquet_scan(db, files, ", union_by_name = true")
        self.first_time, self.last_time = fetch_row(db, f"SELECT min(time), max(time) FROM {self.scan}")
        self._loaded_bins: dict[int, tuple[Ints, Ints]] = {}

    def find_split_boundaries(self, split: Split) -> Split:
        """Return `split` with the start times of validation and test. Events with equal timestamps stay together.

        The boundaries never move earlier than those of `split`, since a run may have trained on all events before them.
        """
        second_time = self._find_next_time(self.first_time)
        min_test_time = self._find_next_time(second_time) if split.validation.share else second_time
        test_from = max(self._find_partition_start(split.test, self.last_time + 1, min_test_time), split.test_from)
        validation_from = max(
            self._find_partition_start(split.validation, test_from, second_time), split.validation_from
        )
        return split.model_copy(update={"validation_from": validation_from, "test_from": test_from})

    def find_last_decile_start(self) -> int:
        """Return the time at which the last 10% of the events start."""
        return self._find_partition_start(HoldoutSize(share=0.1), self.last_time + 1, self.first_time)

    def _find_partition_start(self, size: HoldoutSize, end_time: int, min_time: int) -> int:
        """Return the start time of a partition of `size` that ends at `end_time`.

        If `size` is a share, the result is at least `min_time`, which leaves events for the preceding partitions.
        """
        if size.duration is not None:
            return max(end_time - size.duration, 0)
        if not size.share:
            return end_time
        event_count = max(round(size.share * self._count_events_before(self.last_time + 1)), 1)
        return min(
            max(self._find_event_time(max(self._count_events_before(end_time) - event_count, 0)), min_time), end_time
        )

    def _find_next_time(self, time: int) -> int:
        return (
            self._find_event_time(self._count_events_before(time + 1)) if time < self.last_time else self.last_time + 1
        )

    def _count_events_before(self, time: int) -> int:
        _, max_times, bin_offsets = self._histogram
        if time > self.last_time:
            return int(bin_offsets[-1])
        times, time_offsets = self._load_bin(int(np.searchsorted(max_times, time)))
        return int(time_offsets[np.searchsorted(times, time)])

    def _find_event_time(self, event_index: int) -> int:
        times, time_offsets = self._load_bin(int(np.searchsorted(self._histogram[2], event_index, "right")) - 1)
        return int(times[np.searchsorted(time_offsets, event_index, "right") - 1])

    @cached_property
    def _histogram(self) -> tuple[Ints, Ints, Ints]:
        """Each bin's minimum and maximum time, and the number of events before it."""
        bin_expression = (
            f"(time - {self.first_time}) >> {((self.last_time - self.first_time) // _BIN_COUNT).bit_length()}"
        )
        min_times, max_times, counts = self._fetch_columns(
            f"min(time), max(time), count(*) FROM {self.scan} GROUP BY {bin_expression}"
        )
        return min_times, max_times, compute_offsets(counts)

    def _load_bin(self, bin_index: int) -> tuple[Ints, Ints]:
        """Return a bin's distinct times, and the number of events before each."""
        if bin_index not in self._loaded_bins:
            min_times, max_times, bin_offsets = self._histogram
            from_clause = f"FROM {self.scan} WHERE time BETWEEN {min_times[bin_index]} AND {max_times[bin_index]}"
            times, counts = self._fetch_columns(f"time, count(*) {from_clause} GROUP BY time")
            self._loaded_bins[bin_index] = times, bin_offsets[bin_index] + compute_offsets(counts)
        return self._loaded_bins[bin_index]

    def _fetch_columns(self, query: str) -> list[Ints]:
        return [np.asarray(column) for column in self.db.sql(f"SELECT {query} ORDER BY 1").fetchnumpy().values()]
