"""A prepared dataset: its manifest, its vocabularies and its row groups, which never split a user."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Literal, Self, TypeVar
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import Field

from chronorec.events.dataset.split import PartitionArray, Split, SplitPartition
from chronorec.events.errors import UserError, is_missing_or_damaged
from chronorec.events.jagged import DAY, HOUR, SECOND, Events, Ints, Mask
from chronorec.events.schema import ReadOptions
from chronorec.events.storage.paths import StoragePath, resolve_path
from chronorec.events.storage.records import Manifest, Record, create_exclusively
from chronorec.events.storage.thread_pool import map_concurrently

# If a smaller share of training events repeats an item, seen items only waste top-k slots.
MIN_REPEAT_SHARE_TO_KEEP_SEEN = 0.05

_SUCCESSOR_SUFFIX = ".successor"  # of the file, next to a version's directory, that names the child version
_MAX_CACHED_FOOTERS = 512
_MAX_READER_THREADS = 4  # more threads only contend for the GIL

SeenItemRule = Literal["drop", "keep"]
Result = TypeVar("Result")


class EventFile(Record):
    path: str
    bucket: int
    row_groups: int
    digest: str  # of the rows, not of their encoding


class DatasetCounts(Record):
    """Dataset sizes after the split and the `--min-events` filter."""

    events: int
    users: int
    items: int
    filtered_events: int
    copy_events: int = 0
    train_events: int
    validation_events: int
    test_events: int
    train_users: int
    train_items: int
    train_repeats: int  # distinct events of an item that their user had at an earlier time
    train_baskets: int  # distinct (user, time) pairs

    def get_event_count(self, partition: SplitPartition) -> int:
        return self.test_events if partition == SplitPartition.TEST else self.validation_events


class DatasetManifest(Manifest):
    KIND = "dataset"
    VERSION = 1

    fingerprint: str
    parent: str | None = None  # the fingerprint of the version that this one extends
    timezone: str
    reading: ReadOptions
    split: Split
    counts: DatasetCounts
    first_time: int
    last_time: int
    shortest_gap: int  # between two training events of one user at different times; 0 if there is none
    # Sizes of the vocabularies, filtered ids included.
    user_rows: int
    item_rows: int
    category_rows: int
    # Paths are relative to the dataset directory, so a manifest can reference the files of earlier versions.
    buckets: int
    event_files: list[EventFile]
    user_files: list[str]
    item_files: list[str]
    item_statistics: str
    label_files: list[str] = Field(default_factory=list)  # from --items, kept for new items in later appends

    @classmethod
    def read(cls, directory: StoragePath) -> Self:
        """Read the newest version. The top-level manifest is stale if a job was killed before updating it."""
        manifest = super().read(directory)
        while (successor := directory / f"{manifest.fingerprint}{_SUCCESSOR_SUFFIX}").exists():
            manifest = super().read(directory / successor.read_text())
        return manifest

    def publish_version(self, directory: StoragePath) -> bool:
        """Make this stored version the newest, by one atomic create. Return False if another job published first."""
        if self.parent is None:
            return self.write_exclusively(directory)
        if is_first := create_exclusively(directory / f"{self.parent}{_SUCCESSOR_SUFFIX}", self.fingerprint):
            self.write(directory)
        return is_first

    @property
    def repeat_share(self) -> float:
        return self.counts.train_repeats / self.counts.train_events

    @property
    def has_held_out_events(self) -> bool:
        return self.counts.train_events < self.counts.events

    @property
    def is_daily(self) -> bool:
        """Whether times have day resolution. Daylight saving time makes some days an hour shorter."""
        return self.shortest_gap >= DAY - HOUR

    @property
    def default_seen(self) -> SeenItemRule:
        return "keep" if self.repeat_share >= MIN_REPEAT_SHARE_TO_KEEP_SEEN else "drop"

    def format_time(self, time: int) -> str:
        return datetime.fromtimestamp(time // SECOND, ZoneInfo(self.timezone)).isoformat(" ")


@contextmanager
def translate_read_errors(path: StoragePath) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowInvalid) as error:
        if not is_missing_or_damaged(error):
            raise
        raise UserError(
            f"{path} is missing or damaged ({error}). Repeat the dataset's `prepare` to restore it or, if the "
            "dataset has had an append, prepare all its logs into a new --out."
        ) from None


class RowGroups:
    """The row groups of event files, indexed from 0. Each file is paired with the base directory of its path."""

    def __init__(self, files: list[tuple[StoragePath, EventFile]]) -> None:
        self._locations = [
            (directory / file.path, group_index, file.row_groups)
            for directory, file in files
            for group_index in range(file.row_groups)
        ]
        self._footers: dict[StoragePath, pq.FileMetaData] = {}

    def __len__(self) -> int:
        return len(self._locations)

    def __getitem__(self, index: int) -> Events:
        path, group_index, group_count = self._locations[index]
        with translate_read_errors(path):
            return Events.from_arrow(self.read_table(path, group_index, group_count))

    def __iter__(self) -> Iterator[Events]:
        return (self[index] for index in range(len(self)))

    def read_table(self, path: StoragePath, group_index: int, group_count: int) -> pa.Table:
        """Read row group `group_index` of the file at `path`, which has `group_count` row groups."""
        with path.open("rb") as file:
            parquet = pq.ParquetFile(file, metadata=self._footers.get(path), pre_buffer=not isinstance(path, Path))
            if len(self._footers) < _MAX_CACHED_FOOTERS:
                self._footers[path] = parquet.metadata
            return parquet.read_row_group(group_index, use_threads=False)


class Dataset:
    def __init__(self, directory: StoragePath | str, fingerprint: str | None = None, *, holds_out: bool = True) -> None:
        """Open the newest version of the dataset, or the version `fingerprint`.

        If `holds_out` is false, validation and test events count as training events.
        """
        self.directory, self.holds_out = resolve_path(directory), holds_out
        self.manifest = DatasetManifest.read(self.directory)
        if fingerprint and fingerprint != self.manifest.fingerprint:
            if not (self.directory / fingerprint).exists():
                raise UserError(f"{directory} contains dataset {self.manifest.fingerprint}, not {fingerprint}.")
            self.manifest = DatasetManifest.read(self.directory / fingerprint)
        self.groups = RowGroups(self.event_files)

    @property
    def event_files(self) -> list[tuple[StoragePath, EventFile]]:
        return [(self.directory, file) for file in self.manifest.event_files]

    @property
    def known_until(self) -> int:
        """The exclusive upper bound on the times of training and validation events."""
        split = self.manifest.split
        return split.test_from if self.holds_out and split.kind == "time" else self.manifest.last_time + 1

    def iterate_lineage(self) -> Iterator[DatasetManifest]:
        """Yield this manifest and then its ancestors, newest first."""
        yield (manifest := self.manifest)
        while manifest.parent:
            yield (manifest := DatasetManifest.read(self.directory / manifest.parent))

    def find_version(self, fingerprint: str) -> DatasetManifest | None:
        """Return the manifest in the lineage that has `fingerprint`, or None."""
        return next((manifest for manifest in self.iterate_lineage() if manifest.fingerprint == fingerprint), None)

    def read_group(self, group_index: int) -> tuple[Events, PartitionArray]:
        events = self.groups[group_index]
        partitions = self.manifest.split.assign_partitions(events, self._common_items)
        return events, partitions if self.holds_out else partitions.clip(max=SplitPartition.TRAIN)

    def read_training_events(self, group_index: int) -> Events:
        events, partitions = self.read_group(group_index)
        return events[partitions == SplitPartition.TRAIN]

    def all_training_events(self) -> Iterator[Events]:
        return self.map_groups(self.read_training_events)

    def map_groups(
        self, function: Callable[[int], Result], group_indexes: Iterable[int] | None = None
    ) -> Iterator[Result]:
        """Yield `function(group_index)` for each row group in order, computed on a thread pool."""
        indexes = range(len(self.groups)) if group_indexes is None else group_indexes
        return map_concurrently(function, indexes, min(pa.cpu_count(), _MAX_READER_THREADS))

    @cached_property
    def item_counts(self) -> Ints:
        """Each item's number of training events. Models cover only the items with a nonzero count."""
        return self._read_column(
            [self.manifest.item_statistics], "train_events" if self.holds_out else "events"
        ).to_numpy()

    @cached_property
    def trained_items(self) -> Ints:
        return np.flatnonzero(self.item_counts)

    @cached_property
    def _common_items(self) -> Mask:
        return self._read_column([self.manifest.item_statistics], "common").to_numpy()

    def read_item_ids(self) -> pa.ChunkedArray:
        return self._read_column(self.manifest.item_files, "id")

    def read_recent_counts(self) -> Ints:
        """Return each item's count among the newest 10% of events, in any partition."""
        return self._read_column([self.manifest.item_statistics], "recent").to_numpy()

    def read_vocabulary(self, kind: Literal["item", "user"]) -> Iterator[pa.RecordBatch]:
        """Yield the rows of all items or users in order, as record batches."""
        for path in self.manifest.item_files if kind == "item" else self.manifest.user_files:
            with translate_read_errors(self.directory / path), (self.directory / path).open("rb") as file:
                yield from pq.ParquetFile(file).iter_batches()

    def read_user_ids(self) -> pa.ChunkedArray:
        return self._read_column(self.manifest.user_files, "id")

    def read_item_categories(self) -> Ints:
        """Return each item's category id, starting at 1; 0 means no category."""
        return self._read_column(self.manifest.item_files, "category").to_numpy().astype(np.int64)

    def read_history(self, user_id: str) -> Events:
        """Return all stored events of the user `user_id`."""
        user = pc.index(self.read_user_ids(), user_id).as_py()
        if user < 0:
            raise UserError(f"{self.directory} has no user '{user_id}'. Ids are matched exactly, as text.")
        bucket_groups = RowGroups(
            [(directory, file) for directory, file in self.event_files if file.bucket == user % self.manifest.buckets]
        )
        return next(events[events.users == user] for events in bucket_groups if events.users[-1] >= user)

    def _read_column(self, paths: list[str], column_name: str) -> pa.ChunkedArray:
        columns = []
        for path in paths:
            with translate_read_errors(self.directory / path), (self.directory / path).open("rb") as file:
                columns.append(pq.ParquetFile(file).read([column_name])[column_name])
        return pa.chunked_array([chunk for column in columns for chunk in column.chunks], columns[0].type)
