"""Sharded tensors and their files. Shards saved under one layout can be loaded under any other."""

import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from chronorec.events.errors import UserError
from chronorec.events.storage.paths import StoragePath
from chronorec.events.storage.records import Record
from chronorec.events.storage.thread_pool import Input, Output, map_concurrently

MAX_FILE_BYTES = 2**25  # the unit of reading and writing, so that no rank loads another rank's entire shard
_MAX_THREADS = 8


class TensorShard(NamedTuple):
    """The part of a tensor that this rank holds. `values` is not a copy: loading fills it in place."""

    values: Tensor
    row: int = 0
    # The column range of a table shard. Adagrad sums have one value per row, which is a mean over these columns.
    columns: tuple[int, int] | None = None
    replicated: bool = False  # every rank holds the same values, and only rank 0 saves them


ShardedState = Mapping[str, list[TensorShard]]


class ShardMetadata(Record):
    """The tensor name, row range and column range of a saved shard."""

    name: str
    row: int
    rows: int
    columns: tuple[int, int] | None


class ShardFile(Record):
    name: str
    crc32: int
    pieces: list[ShardMetadata]  # the key of each tensor in the file is its index in this list


class CorruptFileError(UserError):
    """A file is missing or fails its checksum."""


HostSnapshot = list[tuple[ShardMetadata, Tensor]]


def create_snapshot(state: ShardedState, rank: int) -> HostSnapshot:
    """Copy this rank's shards of `state` to host memory, split into slices that each fit one file."""
    metadata, slices = [], []
    for name, shards in state.items():
        for shard in (shard for shard in shards if rank == 0 or not shard.replicated):
            values = torch.atleast_1d(shard.values.detach())
            rows_per_file = max(MAX_FILE_BYTES * len(values) // max(values.nbytes, 1), 1)
            for start in range(0, len(values), rows_per_file):
                slices.append(row_slice := values[start : start + rows_per_file])
                metadata.append(
                    ShardMetadata(name=name, row=shard.row + start, rows=len(row_slice), columns=shard.columns)
                )

    def copy_to_host(row_slice: Tensor) -> Tensor:
        return row_slice.to("cpu", copy=True, memory_format=torch.contiguous_format)

    return list(zip(metadata, map_on_threads(copy_to_host, slices), strict=True))


def write_snapshot(snapshot: HostSnapshot, directory: StoragePath, rank: int) -> list[ShardFile]:
    """Write `snapshot` to files in `directory`. This empties `snapshot`, to free memory as files are written."""

    def group_by_file() -> Iterator[HostSnapshot]:
        while snapshot:
            entries = [snapshot.pop()]
            while snapshot and sum(values.nbytes for _, values in (*entries, snapshot[-1])) <= MAX_FILE_BYTES:
                entries.append(snapshot.pop())
            yield entries

    def write_file(indexed_entries: tuple[int, HostSnapshot]) -> ShardFile:
        file_index, entries = indexed_entries
        name = f"rank-{rank:05}-{file_index:05}.safetensors"
        data = safetensors.torch.save({str(index): values for index, (_, values) in enumerate(entries)})
        with (directory / name).open("wb") as file:
            file.write(data)
            if isinstance(directory, Path):  # this checkpoint must be durable before older ones are deleted
                file.flush()
                os.fsync(file.fileno())
        return ShardFile(name=name, crc32=zlib.crc32(data), pieces=[metadata for metadata, _ in entries])

    return list(map_on_threads(write_file, enumerate(group_by_file())))


def map_on_threads(function: Callable[[Input], Output], inputs: Iterable[Input]) -> Iterator[Output]:
    """Map on a thread pool. Page faults, checksums and `fsync` keep one thread well below bus or disk bandwidth."""
    thread_count = min(torch.get_num_threads(), _MAX_THREADS)
    return map_concurrently(function, inputs, thread_count, max_pending=thread_count - 1)


class ShardReader:
    def __init__(self, directory: StoragePath, files: list[ShardFile]) -> None:
        self.directory, self.files = directory, files
        self._read_cached_file = lru_cache(maxsize=2)(self._read_file)
        self._locations: dict[str, list[tuple[int, str, ShardMetadata]]] = {}
        for file_index, file in enumerate(files):
            for index, metadata in enumerate(file.pieces):
                self._locations.setdefault(metadata.name, []).append((file_index, str(index), metadata))

    @torch.no_grad()
    def load_into(self, state: ShardedState) -> None:
        """Fill the shards of `state` in place. Rows that were not saved, as in a grown table, are unchanged."""
        for name, shards in state.items():
            for shard in (shard for shard in shards if shard.values.numel()):
                values = torch.atleast_1d(shard.values.detach())
                first_row, end_row = shard.row, shard.row + len(values)
                if is_mean := bool(shard.columns and values.ndim == 1):
                    values.zero_()
                for metadata, source in self._read_overlapping_shards(
                    name, torch.tensor([first_row]), torch.tensor([end_row])
                ):
                    start, stop = max(metadata.row, first_row), min(metadata.row + metadata.rows, end_row)
                    destination, source = (
                        values[start - first_row : stop - first_row],
                        source[start - metadata.row : stop - metadata.row],
                    )
                    if not (shard.columns and metadata.columns):
                        destination.copy_(source)
                        continue
                    (left, right), (source_left, source_right) = shard.columns, metadata.columns
                    first_column = max(left, source_left)
                    end_column = max(min(right, source_right), first_column)
                    if is_mean:
                        destination += source.to(destination.device) * ((end_column - first_column) / (right - left))
                    else:
                        destination[:, first_column - left : end_column - left] = source[
                            :, first_column - source_left : end_column - source_left
                        ]

    def read_rows(self, name: str, ids: Tensor, dim: int) -> Tensor:
        """Return the rows `ids` of the table `name`, with shape [ids, dim]. `ids` must be sorted."""
        values = torch.empty(len(ids), dim)
        for metadata, source in self._read_overlapping_shards(name, ids, ids + 1):
            start, stop = torch.searchsorted(ids, torch.tensor([metadata.row, metadata.row + metadata.rows]))
            values[start:stop, slice(*metadata.columns or (0, dim))] = source[ids[start:stop] - metadata.row]
        return values

    def _read_overlapping_shards(
        self, name: str, starts: Tensor, ends: Tensor
    ) -> Iterator[tuple[ShardMetadata, Tensor]]:
        """Read the saved shards of `name` that overlap any of the sorted row ranges [`starts`, `ends`)."""
        if name not in self._locations:
            raise UserError(
                f"{self.directory} has no tensor '{name}'. The model's code has changed since it was trained."
            )
        overlapping = []
        for file_index, key, metadata in self._locations[name]:
            range_index = int(torch.searchsorted(ends, metadata.row, right=True))
            if range_index < len(starts) and starts[range_index] < metadata.row + metadata.rows:
                overlapping.append((file_index, key, metadata))
        return map_on_threads(
            lambda location: (location[2], self._read_cached_file(location[0])[location[1]]), overlapping
        )

    def _read_file(self, file_index: int) -> dict[str, Tensor]:
        path = self.directory / self.files[file_index].name
        if not path.exists() or zlib.crc32(data := path.read_bytes()) != self.files[file_index].crc32:
            raise CorruptFileError(f"{path} is missing or damaged.")
        return safetensors.torch.load(data)
