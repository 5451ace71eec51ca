"""Embedding tables: their declaration (`Table`), lookup result (`Vectors`) and backend interface (`Tables`)."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from chronorec.embeddings.distributed.tensor_shards import ShardedState, TensorShard, map_on_threads
from chronorec.events.errors import UserError
from chronorec.events.storage.records import Record

ADAGRAD_EPSILON = 1e-8
_SEED_BLOCK_ROWS = 4096  # rows that share one random stream
_MAX_REPLICATED_VALUES, _REPLICA_COUNT = 4096, 1021

# The ids that a step will read, as (table, ids) pairs. Ids may have any shape, and may repeat.
Rows = Sequence[tuple[str, Tensor]]
Fetch = Callable[[], dict[str, Tensor]]


class TablesConfig(Record):
    backend: Literal["auto", "torchrec", "local"] = "auto"
    sharding: Literal["auto", "row-wise", "table-wise", "column-wise"] = "auto"
    memory: Literal["auto", "device", "host"] = "auto"  # on a GPU
    cache_share: Annotated[float, Field(gt=0, lt=1)] = 0.05  # the GPU-cached share of a table in host memory
    optimizer: Literal["adagrad", "sgd"] = "adagrad"
    learning_rate: PositiveFloat = 0.1
    weight_decay: NonNegativeFloat = 0.0  # an epoch shrinks every row by the factor exp(-weight_decay)
    continuing_rate: PositiveFloat = 0.4  # multiplies both rates above in a warm start or a final fit

    def scale_for_warm_start(self) -> Self:
        """Return a copy with `learning_rate` and `weight_decay` multiplied by `continuing_rate`.

        At the full learning rate, a few new events would overwrite what was learned from many old ones. Unscaled
        weight decay would shrink rows faster than they are updated.
        """
        rates = {"learning_rate": self.learning_rate, "weight_decay": self.weight_decay}
        return self.model_copy(update={name: rate * self.continuing_rate for name, rate in rates.items()})

    def check_layout(self, dim: int, world_size: int, device_type: str) -> None:
        if self.backend == "local" and world_size > 1:
            raise UserError(
                f"tables.backend=local needs a world size of 1, not {world_size}. Unset it, or use one process."
            )
        if self.memory == "host" and (device_type != "cuda" or self.backend == "local"):
            raise UserError(
                "tables.memory=host uses a TorchRec cache on a GPU, but the device is "
                f"{device_type} and tables.backend={self.backend}. Unset tables.memory."
            )
        # FBGEMM's kernels need a shard width that is a multiple of 4.
        is_divisible = any(dim % (4 * shard_count) == 0 for shard_count in range(2, world_size + 1))
        if self.sharding == "column-wise" and world_size > 1 and not is_divisible:
            raise UserError(
                f"tables.sharding=column-wise cannot split model.dim={dim} into multiples of 4 for {world_size} ranks. "
                "Set model.dim to a multiple of 8, or use tables.sharding=row-wise."
            )


@dataclass(frozen=True)
class Table:
    rows: int
    std: float = 0.02
    whole: bool = False  # small enough for every step to look up all of it, as time-slot tables are


class Vectors:
    """The rows that one step looked up."""

    def __init__(
        self, ids: Mapping[str, Tensor], values: Mapping[str, Tensor], indexes: Mapping[str, Tensor] | None = None
    ) -> None:
        """A table's `ids` are sorted, unless `indexes` maps each of its rows to an index in them."""
        self.ids, self.values, self._indexes = ids, values, indexes or {}

    def whole(self, table: str) -> Tensor:
        """Return [rows, dim] all rows of a table that was declared with `whole=True`."""
        return self.values[table]

    def __call__(self, table: str, ids: Tensor) -> Tensor:
        """Return [..., dim] the vectors of `ids`, which must have been requested in the lookup."""
        requested_ids = self.ids[table]
        indexes = (
            self._indexes[table][ids] if table in self._indexes else torch.searchsorted(requested_ids, ids.contiguous())
        )
        indexes = indexes.clamp_(max=len(requested_ids) - 1)
        # On a GPU, this check does not synchronize with the host.
        torch._assert_async(
            (requested_ids[indexes] == ids).all(), f"The model read rows of '{table}' that it did not request"
        )
        return gather_rows(self.values[table], indexes)


def gather_rows(values: Tensor, index: Tensor) -> Tensor:
    """Return `values[index]`, with a backward pass that is several times faster on the CPU."""
    if values.is_cuda and values.ndim == 1 and values.requires_grad and len(values) <= _MAX_REPLICATED_VALUES:
        # The backward pass uses atomic adds, which serialize per address. Replicas reduce the contention.
        replicas = torch.arange(index.numel(), device=index.device).view(index.shape) % _REPLICA_COUNT
        values, index = values.repeat(_REPLICA_COUNT), index + replicas * len(values)
    return values.index_select(0, index.flatten()).unflatten(0, index.shape)


class Tables(ABC):
    """All tables of one model. Looked-up rows are updated during the backward pass that reaches them."""

    backend: str

    def __init__(self, tables: Mapping[str, Table], device: torch.device) -> None:
        self.tables = tables
        self.device = device

    def lookup_rows(self, rows: Rows) -> Vectors:
        """Look up each distinct id once. With sharded tables, this is a collective."""
        return self.request_rows(rows)()

    def request_rows(self, rows: Rows) -> Callable[[], Vectors]:
        """Run the phase of a lookup that needs no weights. Return a function that completes the lookup."""
        ids = self.collect_ids(rows)
        for name, table in self.tables.items():
            if table.whole:
                continue
            ids[name] = _sort_unique_ids(ids[name])
            # FBGEMM would log such an id and read row 0 instead.
            if len(ids[name]) and not 0 <= ids[name][0] <= ids[name][-1] < table.rows:
                raise IndexError(
                    f"Ids {ids[name][0]}..{ids[name][-1]} are out of range for the {table.rows} rows of '{name}'"
                )
        fetch = self._request_values(ids)
        return lambda: Vectors(ids, fetch())

    def collect_ids(self, rows: Rows) -> dict[str, Tensor]:
        """Return every occurrence of an id in `rows`, by table. A `whole` table has each of its rows once."""
        ids = {}
        for name, table in self.tables.items():
            id_tensors = (
                [] if table.whole else [table_ids.flatten() for table_name, table_ids in rows if table_name == name]
            )
            ids[name] = (
                torch.cat(id_tensors) if id_tensors else torch.arange(table.rows * table.whole, device=self.device)
            )
        return ids

    @abstractmethod
    def _request_values(self, ids: dict[str, Tensor]) -> Fetch: ...

    def get_state(self) -> ShardedState:
        """Return this rank's shards of each table's weights and Adagrad sums."""
        return {}

    @contextmanager
    def modify_state(self) -> Iterator[ShardedState]:
        """Yield the result of `get_state`, to be modified in place between steps."""
        yield self.get_state()


def get_weights_key(table: str) -> str:
    return f"table/{table}"


def get_sums_key(table: str) -> str:
    return f"adagrad/{table}"


def _sort_unique_ids(ids: Tensor) -> Tensor:
    if ids.is_cuda:
        return ids.unique()
    return torch.from_numpy(np.sort(ids.numpy())).unique_consecutive()  # NumPy's sort is vectorised


def initialize_shard(shard: TensorShard, name: str, table: Table, dim: int, seed: int) -> None:
    """Fill `shard` with random rows that depend on `seed`, `name` and the row id, not on sharding or table size."""
    weights, first_row, end_row = shard.values, shard.row, shard.row + len(shard.values)

    def initialize_block(block_start: int) -> None:
        rng = np.random.default_rng([seed, zlib.crc32(name.encode()), block_start])
        rows = rng.standard_normal((min(_SEED_BLOCK_ROWS, end_row - block_start), dim), dtype=np.float32)
        start, columns = max(block_start, first_row), slice(*shard.columns or (0, dim))
        weights[start - first_row : block_start + len(rows) - first_row] = torch.from_numpy(
            rows[start - block_start :, columns]
        )

    list(
        map_on_threads(
            initialize_block, range(first_row // _SEED_BLOCK_ROWS * _SEED_BLOCK_ROWS, end_row, _SEED_BLOCK_ROWS)
        )
    )
    weights *= table.std
