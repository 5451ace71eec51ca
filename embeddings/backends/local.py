"""Tables in plain PyTorch, for one process."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor

from chronorec.embeddings.distributed.tensor_shards import ShardedState, TensorShard
from chronorec.embeddings.tables import (
    ADAGRAD_EPSILON,
    Fetch,
    Rows,
    Table,
    Tables,
    TablesConfig,
    Vectors,
    get_sums_key,
    get_weights_key,
    initialize_shard,
)


class LocalTables(Tables):
    backend = "local"

    def __init__(
        self,
        tables: Mapping[str, Table],
        weights: dict[str, Tensor],
        device: torch.device,
        config: TablesConfig | None = None,
    ) -> None:
        """Wrap `weights`. If `config` is None, the tables are read-only, for inference."""
        super().__init__(tables, device)
        self._weights = weights
        self._config = config
        uses_adagrad = config is not None and config.optimizer == "adagrad"
        self._sums = {name: torch.zeros(table.rows, device=device) for name, table in tables.items() if uses_adagrad}

    @classmethod
    def create_initialized(
        cls, tables: Mapping[str, Table], dim: int, config: TablesConfig, seed: int, device: torch.device
    ) -> Self:
        weights = {name: torch.empty(table.rows, dim, device=device) for name, table in tables.items()}
        for name, table in tables.items():
            initialize_shard(TensorShard(weights[name]), name, table, dim, seed)
        return cls(tables, weights, device, config)

    def _request_values(self, ids: dict[str, Tensor]) -> Fetch:
        return partial(self._fetch_values, ids)

    def _fetch_values(self, ids: dict[str, Tensor]) -> dict[str, Tensor]:
        values = {name: self._weights[name].index_select(0, table_ids) for name, table_ids in ids.items()}
        if self._config and torch.is_grad_enabled():
            for name, table_ids in ids.items():
                update_hook = partial(self._apply_gradient, name, table_ids, self._config.learning_rate)
                values[name].requires_grad_().register_hook(update_hook)
        return values

    def gather_occurrences(self, rows: Rows) -> Vectors:
        """Look up one row per occurrence of an id, with static shapes.

        The model reads only one occurrence of each id, which receives the id's entire gradient; the others get zero.
        """
        ids, values = self.collect_ids(rows), {}
        for name, weights in self._weights.items():
            if name in self._occurrence_indexes:
                occurrence_indexes = torch.arange(len(ids[name]), dtype=torch.int32, device=self.device)
                self._occurrence_indexes[name].scatter_(0, ids[name], occurrence_indexes)
                weights = weights.index_select(0, ids[name])
            values[name] = weights.detach().requires_grad_()
        return Vectors(ids, values, self._occurrence_indexes)

    @cached_property
    def _occurrence_indexes(self) -> dict[str, Tensor]:
        """For each row, the index of the occurrence that represents it in the current step."""
        row_counts = {name: table.rows for name, table in self.tables.items() if not table.whole}
        return {name: torch.zeros(count, dtype=torch.int32, device=self.device) for name, count in row_counts.items()}

    def update_occurrences(self, name: str, ids: Tensor, gradient: Tensor, is_halted: Tensor) -> None:
        """Apply the `gradient` of a `gather_occurrences` result, unless the scalar `is_halted` is nonzero."""
        assert self._config
        if self.device.type == "cuda":
            from chronorec.embeddings.backends.triton_update import update_rows

            update_rows(self._weights[name], self._sums.get(name), ids, gradient, self._config.learning_rate, is_halted)
        else:
            self._apply_gradient(name, ids, self._config.learning_rate, gradient.where(is_halted == 0, 0))

    def _apply_gradient(self, name: str, ids: Tensor, learning_rate: float, gradient: Tensor) -> None:
        if name in self._sums:
            sums = self._sums[name].index_add_(0, ids, gradient.square().mean(1))
            gradient = gradient / (sums[ids].sqrt() + ADAGRAD_EPSILON)[:, None]
        self._weights[name].index_add_(0, ids, gradient * -learning_rate)

    def get_weights(self) -> dict[str, Tensor]:
        return self._weights

    def get_state(self) -> ShardedState:
        return {
            get_key(table): [TensorShard(values, columns=(0, self._weights[table].shape[1]))]
            for get_key, tensors in ((get_weights_key, self._weights), (get_sums_key, self._sums))
            for table, values in tensors.items()
        }
