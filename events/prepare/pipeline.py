"""Build a dataset from a log, or append a log to an existing dataset."""

import shutil
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import duckdb
import pyarrow.parquet as pq

from chronorec.events.dataset.reader import Dataset, DatasetManifest, EventFile, RowGroups
from chronorec.events.dataset.split import Split
from chronorec.events.errors import EmptySourceError, UserError, create_unknown_name_error
from chronorec.events.ingest.item_metadata import write_item_categories
from chronorec.events.ingest.log_reader import IngestStatistics, read_log
from chronorec.events.ingest.sources import Log, format_parquet_scan
from chronorec.events.ingest.sql_engine import DuckDBEngine, SqlEngine
from chronorec.events.ingest.time_validation import TimeContext
from chronorec.events.ingest.timestamps import check_timezone
from chronorec.events.prepare.buckets import write_bucket, write_new_events
from chronorec.events.prepare.id_mapping import Vocabularies, assign_row_ids, partition_events
from chronorec.events.prepare.progress import ProgressReporter, report_progress
from chronorec.events.prepare.split_boundaries import TimestampQuantiles
from chronorec.events.prepare.statistics import compute_split_statistics
from chronorec.events.prepare.ties import are_ties_sorted
from chronorec.events.schema import ReadOptions
from chronorec.events.storage.paths import SerializedPath, StoragePath, remove_directory
from chronorec.events.storage.records import (
    Record,
    compute_fingerprint,
    create_occupied_error,
    create_staging_directory,
    store_version,
)
from chronorec.events.storage.sql import connect_duckdb, fetch_row, translate_memory_errors
from chronorec.events.storage.thread_pool import map_concurrently

BUCKET_EVENTS = 4_000_000  # the unit of sorting, which must fit in memory
MIN_BUCKETS = 8
_LABELS_FILE_NAME = "labels.parquet"
_TIE_FLAG_FIELDS = {"hides_copies", "shuffles_ties"}  # derived from the events, so not in the fingerprint


class PrepareResult(Record):
    dataset: SerializedPath
    fingerprint: str
    rows_read: int
    events_added: int
    # Counts of the entire dataset, after the --min-events filter.
    events: int
    users: int
    items: int
    dropped: dict[str, int]
    examples: dict[str, str]
    columns: dict[str, str]
    shuffled_ties: bool  # simultaneous events were sorted by item id in the log, and are stored shuffled


@dataclass(frozen=True)
class DatasetBuilder:
    log: Log
    output_directory: StoragePath
    read_options: ReadOptions
    split: Split
    timezone: str
    parent: Dataset | None = None  # the dataset version to append to
    item_file: Log | None = None  # the source of the category column, if the log does not have it
    engine: str = "duckdb"
    memory: str = "3GB"

    def build_dataset(self) -> PrepareResult | None:
        """Build and publish a version. Return None if another job published first: retry from that job's version."""
        check_timezone(self.timezone)
        existing_manifest = None if self.parent else DatasetManifest.read_existing(self.output_directory)
        with create_staging_directory(self.output_directory) as staging_directory:
            (temp_directory := staging_directory / "scratch").mkdir()
            with (
                translate_memory_errors(),
                connect_duckdb(self.timezone, temp_directory, self.memory) as db,
                report_progress(db) as progress,
                _start_engine(self.engine, db, self.output_directory, temp_directory) as engine,
            ):
                progress.set_stage("reading the log")
                ingest = self._ingest_log(engine, staging_directory)
                manifest = self._build_version(engine, staging_directory, ingest, progress, existing_manifest)
            shutil.rmtree(temp_directory)
            if existing_manifest and existing_manifest.fingerprint != manifest.fingerprint:
                raise create_occupied_error(
                    self.output_directory, "a dataset built from different events or options (--append adds to it)"
                )
            if existing_manifest:  # storing the same version again restores corrupt files
                store_version(
                    staging_directory, self.output_directory, existing_manifest, existing_manifest.fingerprint
                )
            elif not self.parent or manifest != self.parent.manifest:
                store_version(staging_directory, self.output_directory, manifest, manifest.fingerprint)
                if not manifest.publish_version(self.output_directory):
                    self._discard_version(manifest.fingerprint)
                    return None
        added_event_count, counts = ingest.event_count, manifest.counts
        ingest.dropped.update({"below min-events": counts.filtered_events, "copy of an event": counts.copy_events})
        return PrepareResult(
            dataset=str(self.output_directory),
            fingerprint=manifest.fingerprint,
            rows_read=ingest.row_count,
            events_added=added_event_count,
            events=counts.events,
            users=counts.users,
            items=counts.items,
            dropped=dict(+ingest.dropped),
            examples=ingest.examples,
            columns=ingest.read_options.columns,
            shuffled_ties=manifest.split.shuffles_ties,
        )

    def _discard_version(self, fingerprint: str) -> None:
        """Delete the version `fingerprint`, unless the job that published first built an identical one."""
        if all(version.fingerprint != fingerprint for version in Dataset(self.output_directory).iterate_lineage()):
            remove_directory(self.output_directory / fingerprint)

    def _ingest_log(self, engine: SqlEngine, staging_directory: Path) -> IngestStatistics:
        """Create the view `log` and, if `item_file` is set, write the label file."""
        parent, columns = self.parent and self.parent.manifest, dict(self.read_options.columns)
        parent_options, time_context = None, None
        if parent:
            parent_options, time_context = (
                parent.reading,
                TimeContext(parent.last_time, parent.last_time - parent.first_time),
            )
        category_column = None if self.item_file is None else columns.pop("category", None)
        if self.item_file is None and parent_options and "category" in parent_options.columns:
            columns.setdefault("category", parent_options.columns["category"])
        try:
            ingest = read_log(
                engine,
                self.log,
                self.read_options.model_copy(update={"columns": columns}),
                parent_options,
                time_context,
            )
        except EmptySourceError:
            if not parent_options:
                raise
            return IngestStatistics(parent_options)
        if self.item_file is not None and ingest.event_count:
            write_item_categories(
                engine, self.item_file, category_column, ingest.read_options, staging_directory / _LABELS_FILE_NAME
            )
            engine.create_file_view("labels", [staging_directory / _LABELS_FILE_NAME])
            if not parent and not engine.fetch_rows(
                "SELECT 1 FROM labels WHERE item_id IN (SELECT item_id FROM log) LIMIT 1"
            ):
                raise UserError("No id in the --items file is an item of the log. Ids are matched exactly, as text.")
        return ingest

    def _build_vocabularies(self, engine: SqlEngine, staging_directory: Path, ingest: IngestStatistics) -> Vocabularies:
        """Assign row ids. New items take their category from `item_file`, or else from an earlier version's labels."""
        parent = self.parent and self.parent.manifest
        label_files: list[StoragePath] = [self.output_directory / path for path in parent.label_files] if parent else []
        label_files += [staging_directory / _LABELS_FILE_NAME] * (self.item_file is not None)
        for age, file in enumerate(reversed(label_files)):
            engine.create_file_view(f"labels_{age}", [file])
        if label_files:  # an item takes the label with the smallest time, so adding `age` prefers the newest file
            queries = (
                f"SELECT item_id, category, time + {age} AS time FROM labels_{age}" for age in range(len(label_files))
            )
            engine.create_view("labels", " UNION ALL ".join(queries))
        vocabularies = assign_row_ids(engine, staging_directory, self.parent, has_labels=bool(label_files))
        has_category_source = label_files or "category" in ingest.read_options.columns
        if (
            parent
            and parent.category_rows > 1
            and vocabularies.item_count > parent.item_rows
            and not has_category_source
        ):
            raise UserError(
                f"The log has {vocabularies.item_count - parent.item_rows:,} new items, and {self.output_directory} "
                "has no copy of the file that its categories came from. Give that file again with --items; "
                "later appends will keep it."
            )
        return vocabularies

    def _build_version(
        self,
        engine: SqlEngine,
        staging_directory: Path,
        ingest: IngestStatistics,
        progress: ProgressReporter,
        existing_manifest: DatasetManifest | None,
    ) -> DatasetManifest:
        db, parent, split = engine.db, self.parent.manifest if self.parent else None, self.split
        if parent and not ingest.event_count:
            return parent
        progress.set_stage("assigning user and item ids")
        vocabularies = self._build_vocabularies(engine, staging_directory, ingest)
        progress.set_stage("partitioning events into buckets")
        bucket_count = (
            parent.buckets if parent else max(MIN_BUCKETS, 1 << (ingest.event_count // BUCKET_EVENTS).bit_length())
        )
        partition_events(engine, staging_directory / "scratch/partitioned", bucket_count)
        db.execute("DROP TABLE IF EXISTS loaded")  # otherwise DuckDB spills it to free memory for sorting
        stored_files = {file.bucket: self.output_directory / file.path for file in parent.event_files} if parent else {}
        new_files = _collect_new_event_files(db, staging_directory / "scratch", bucket_count, stored_files, ingest)
        if parent and not new_files:
            return parent

        progress.set_stage("finding the split boundaries")
        quantiles = TimestampQuantiles(
            db, [*stored_files.values(), *(path for paths in new_files.values() for path in paths)]
        )
        if split.kind == "time":
            split = quantiles.find_split_boundaries(split)
        if existing_manifest:  # the rebuilt version must be identical, because runs pin its fingerprint
            split = split.model_copy(update=existing_manifest.split.model_dump(include=_TIE_FLAG_FIELDS))
        elif split.can_split_ties:
            paths = [path for paths in new_files.values() for path in paths]
            item_files = [
                *(self.output_directory / path for path in (parent.item_files if parent else [])),
                staging_directory / "items.parquet",
            ]
            # Published results use the Amazon files in their original order.
            is_sorted = ingest.read_options.format != "amazon" and are_ties_sorted(
                db, paths, ingest.event_count, item_files
            )
            split = split.model_copy(update={"hides_copies": True, "shuffles_ties": split.shuffles_ties or is_sorted})
        written_files = _sort_buckets(db, new_files, stored_files, staging_directory, split, progress)
        unchanged_files = [file for file in parent.event_files if file.bucket not in new_files] if parent else []

        progress.set_stage("computing split statistics")
        groups = RowGroups(
            [
                *((self.output_directory, file) for file in unchanged_files),
                *((staging_directory, file) for file in written_files),
            ]
        )
        counts, item_statistics, shortest_gap = compute_split_statistics(
            groups, split, vocabularies.item_count, quantiles.find_last_decile_start()
        )
        pq.write_table(item_statistics, staging_directory / "item-statistics.parquet")
        fingerprint_inputs = [
            vocabularies.digests,
            [file.digest for file in written_files],
            split.model_dump(exclude=_TIE_FLAG_FIELDS),
            self.timezone,
        ]
        fingerprint = compute_fingerprint(parent and parent.fingerprint, *fingerprint_inputs)
        event_files = unchanged_files + [
            file.model_copy(update={"path": f"{fingerprint}/{file.path}"}) for file in written_files
        ]
        return DatasetManifest(
            fingerprint=fingerprint,
            parent=parent.fingerprint if parent else None,
            timezone=self.timezone,
            reading=ingest.read_options,
            split=split,
            counts=counts,
            first_time=quantiles.first_time,
            last_time=quantiles.last_time,
            shortest_gap=shortest_gap,
            user_rows=vocabularies.user_count,
            item_rows=vocabularies.item_count,
            category_rows=vocabularies.category_count,
            buckets=bucket_count,
            event_files=sorted(event_files, key=lambda file: file.bucket),
            user_files=[*(parent.user_files if parent else []), f"{fingerprint}/users.parquet"],
            item_files=[*(parent.item_files if parent else []), f"{fingerprint}/items.parquet"],
            item_statistics=f"{fingerprint}/item-statistics.parquet",
            label_files=[
                *(parent.label_files if parent else []),
                *[f"{fingerprint}/{_LABELS_FILE_NAME}"] * (self.item_file is not None),
            ],
        )


def _collect_new_event_files(
    db: duckdb.DuckDBPyConnection,
    temp_directory: Path,
    bucket_count: int,
    stored_files: dict[int, StoragePath],
    ingest: IngestStatistics,
) -> dict[int, list[StoragePath]]:
    """Return the files of new events by bucket. Events that are already stored are added to `ingest.dropped`."""
    new_files: dict[int, list[StoragePath]] = {}
    for bucket in range(bucket_count):
        paths: list[StoragePath] = sorted(temp_directory.glob(f"partitioned/bucket={bucket}/*.parquet"))
        if paths and bucket in stored_files:
            new_events_file = temp_directory / f"fresh-{bucket}.parquet"
            new_event_count = write_new_events(db, paths, stored_files[bucket], new_events_file)
            ingest.dropped["already stored"] += (
                fetch_row(db, f"SELECT count(*) FROM {format_parquet_scan(db, paths)}")[0] - new_event_count
            )
            paths = [new_events_file] if new_event_count else []
        if paths:
            new_files[bucket] = paths
    return new_files


def _sort_buckets(
    db: duckdb.DuckDBPyConnection,
    new_files: dict[int, list[StoragePath]],
    stored_files: dict[int, StoragePath],
    staging_directory: Path,
    split: Split,
    progress: ProgressReporter,
) -> list[EventFile]:
    def sort_bucket(bucket: int) -> EventFile:
        with db.cursor() as cursor:
            path = staging_directory / f"events/{bucket:05}.parquet"
            return write_bucket(cursor, new_files[bucket], stored_files.get(bucket), path, bucket, split)

    (staging_directory / "events").mkdir()
    written_files: list[EventFile] = []
    progress.set_stage("sorting", 0)
    for file in map_concurrently(sort_bucket, new_files):  # overlaps sorting with writing
        written_files.append(file)
        progress.set_stage("sorting", len(written_files) / len(new_files))
    return written_files


def _start_engine(
    name: str, db: duckdb.DuckDBPyConnection, output_directory: StoragePath, temp_directory: Path
) -> AbstractContextManager[SqlEngine]:
    if name == "duckdb":
        return nullcontext(DuckDBEngine(db))
    if name != "spark":
        raise create_unknown_name_error("engine", name, ["duckdb", "spark"])
    try:
        from chronorec.events.spark.engine import start_spark
    except ImportError:
        raise UserError(
            "--engine spark needs the spark extra: from a checkout, run `pip install '.[spark]'`."
        ) from None
    return start_spark(db, output_directory, temp_directory)
