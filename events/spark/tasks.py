"""Code that runs on Spark executors. It is pickled by value and must not import Chronorec, which they may lack."""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.dataset as ds

_BATCH_ROW_COUNT = 65_536


@dataclass(frozen=True)
class RowRange:
    """Consecutive row groups of one Parquet file."""

    file_query: str  # selects all rows of the file
    offset: int
    row_count: int
    first_position: int


@dataclass(frozen=True)
class RangeReader:
    """Runs `query` on each range, exposed as the view `view_name`. `query` must return one row per input row."""

    ranges: list[RowRange]
    view_name: str
    query: str
    timezone: str
    duckdb_version: str
    s3_options: dict[str, Any] | None = field(repr=False)

    def read_ranges(self, index_batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Yield the results of `query` for the indexes of `ranges` in `index_batches`, with the column `position`."""
        if duckdb.__version__.split(".")[:2] != self.duckdb_version.split(".")[:2]:
            raise ImportError(f"DuckDB is {duckdb.__version__} on the executor and {self.duckdb_version} on the driver")
        config: dict[str, Any] = {"threads": 1, "autoinstall_known_extensions": False, "temp_directory": ""}
        with duckdb.connect(config=config) as db:
            db.execute("SET TimeZone = ?", [self.timezone])
            db.execute("SET enable_progress_bar = false")
            if self.s3_options:
                db.register_filesystem(_connect_to_s3(self.s3_options))
            for index in chain.from_iterable(batch[0].to_pylist() for batch in index_batches):
                yield from self._read_range(db, self.ranges[index])

    def _read_range(self, db: duckdb.DuckDBPyConnection, row_range: RowRange) -> Iterator[pa.RecordBatch]:
        # DuckDB does not read the row groups that precede the offset.
        range_query = f"FROM ({row_range.file_query}) LIMIT {row_range.row_count} OFFSET {row_range.offset}"
        db.execute(f"CREATE OR REPLACE TEMP VIEW {self.view_name} AS {range_query}")
        position = row_range.first_position
        for batch in db.sql(self.query).to_arrow_reader(_BATCH_ROW_COUNT):
            positions = pa.array(range(position, position + len(batch)), pa.int64())
            yield pa.record_batch([*batch.columns, positions], [*batch.schema.names, "position"])
            position += len(batch)
        if (row_count := position - row_range.first_position) != row_range.row_count:
            raise OSError(
                f"Expected {row_range.row_count:,} rows of a file but read {row_count:,}: it has been rewritten"
            )


@dataclass(frozen=True)
class ParquetWriter:
    """Writes Parquet files into `directory`, or into its `partition=value` subdirectories."""

    directory: str
    partition: str | None
    s3_options: dict[str, Any] | None = field(repr=False)

    def write_files(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Write `batches`, and yield the files' relative paths.

        Each task attempt uses unique file names, and Spark collects the paths of only one attempt.
        """
        if (first_batch := next(batches, None)) is None:
            return
        if not self.s3_options and not Path(self.directory).is_dir():
            raise FileNotFoundError(f"The driver's directory {self.directory} is not mounted on the executor")
        root, paths = self.directory.removeprefix("s3://"), list[str]()
        ds.write_dataset(
            chain([first_batch], batches),
            root,
            schema=first_batch.schema,
            format="parquet",
            file_options=ds.ParquetFileFormat().make_write_options(use_dictionary=False),
            filesystem=self.s3_options and _connect_to_s3(self.s3_options),
            partitioning=self.partition and [self.partition],
            partitioning_flavor=self.partition and "hive",
            basename_template=f"{uuid.uuid4().hex}-{{i}}.parquet",
            existing_data_behavior="overwrite_or_ignore",
            create_dir=not self.s3_options,  # s3fs would try to create the bucket
            min_rows_per_group=_BATCH_ROW_COUNT,
            use_threads=False,
            file_visitor=lambda file: paths.append(file.path.removeprefix(f"{root}/")),
        )
        yield pa.record_batch([pa.array(paths, pa.string())], ["path"])


def _connect_to_s3(options: dict[str, Any]) -> Any:
    from s3fs import S3FileSystem

    return S3FileSystem(**options, use_listings_cache=False, default_cache_type="none")
