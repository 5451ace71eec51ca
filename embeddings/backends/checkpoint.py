"""Tables read on demand from a checkpoint, so that an export never loads an entire table."""

from collections.abc import Mapping

import torch
from torch import Tensor

from chronorec.embeddings.distributed.tensor_shards import ShardReader
from chronorec.embeddings.tables import Fetch, Table, Tables, get_weights_key


class CheckpointTables(Tables):
    backend = "saved"

    def __init__(self, tables: Mapping[str, Table], dim: int, reader: ShardReader) -> None:
        super().__init__(tables, torch.device("cpu"))
        self._dim, self._reader = dim, reader

    def read_rows(self, table: str, ids: Tensor) -> Tensor:
        return self._reader.read_rows(get_weights_key(table), ids, self._dim)

    def _request_values(self, ids: dict[str, Tensor]) -> Fetch:
        return lambda: {name: self.read_rows(name, table_ids) for name, table_ids in ids.items()}
