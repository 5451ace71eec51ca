"""Tables sharded over ranks by TorchRec, with FBGEMM's fused optimizer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel

from chronorec.embeddings.backends.sharding_planner import ClusterTopology, plan_sharding
from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.embeddings.distributed.tensor_shards import ShardedState, TensorShard
from chronorec.embeddings.tables import (
    Fetch,
    Table,
    Tables,
    TablesConfig,
    get_sums_key,
    get_weights_key,
    initialize_shard,
)
from chronorec.events.tensors import move_tensors

# How many sequences each table's ids are split into. FBGEMM's CUDA kernels use one thread or one warp per sequence.
_SEQUENCE_COUNTS = {"cpu": 2, "cuda": 1024}


class ShardedTables(Tables):
    """TorchRec divides table gradients by the world size, as DDP does for the tower's gradients."""

    backend = "torchrec"

    def __init__(
        self, tables: Mapping[str, Table], dim: int, config: TablesConfig, seed: int, ranks: DistributedContext
    ) -> None:
        super().__init__(tables, ranks.device)
        ranks.ensure_process_group()
        layout = plan_sharding(tables, dim, config, ClusterTopology.detect_from(ranks))
        self._keys = [table.name for table in layout.collection.embedding_configs()]
        self._module = DistributedModelParallel(
            layout.collection,
            device=ranks.device,
            plan=layout.plan,
            sharders=[layout.sharder],
            init_data_parallel=False,
        )
        self._dim = dim
        self._is_single_cpu_rank = ranks.size == 1 and ranks.device.type == "cpu"
        state = self.get_state()
        for name, table in tables.items():
            for shard in state[get_weights_key(name)]:
                initialize_shard(shard, name, table, dim, seed)

    def _request_values(self, ids: dict[str, Tensor]) -> Fetch:
        lengths = [len(ids.get(name, ())) for name in self._keys]
        sequence_count = _SEQUENCE_COUNTS[self.device.type]
        sequence_lengths = (np.array(lengths)[:, None] + np.arange(sequence_count)) // sequence_count
        features = KeyedJaggedTensor(
            keys=self._keys,
            values=torch.cat(list(ids.values())),
            lengths=move_tensors(torch.from_numpy(sequence_lengths.ravel()), self.device),
            length_per_key=lengths,
        )
        collection = self._module.module
        if self._is_single_cpu_rank:  # skip the exchange, which costs TorchRec 2 ms per step even on one rank
            lookup = collection._lookups[0]
            return lambda: dict(zip(self._keys, lookup(features).view(-1, self._dim).split(lengths), strict=True))
        context = collection.create_context()
        distributed_features = collection.input_dist(context, features).wait().wait()

        def fetch_values() -> dict[str, Tensor]:
            embeddings = collection.compute_and_output_dist(context, distributed_features)
            return {name: embeddings[name].values() for name in ids}

        return fetch_values

    def get_state(self) -> ShardedState:
        """Return this rank's shards. Reading the weights also flushes the GPU cache to the tables in host memory."""
        weights, optimizer_state = self._module.state_dict(), self._module.fused_optimizer.state_dict()["state"]
        state = {}
        for name in self.tables:
            key = f"embeddings.{name}.weight"
            shards = state[get_weights_key(name)] = [
                TensorShard(values, row, (column, column + values.shape[1]))
                for (row, column), values in _list_local_shards(weights[key])
            ]
            # A rank that holds no shard of a table has no entry for it.
            for sums in optimizer_state.get(key, {}).values():
                shard_pairs = zip(shards, _list_local_shards(sums), strict=True)
                state[get_sums_key(name)] = [shard._replace(values=values) for shard, (_, values) in shard_pairs]
        return state

    @contextmanager
    def modify_state(self) -> Iterator[ShardedState]:
        yield self.get_state()
        for lookup in self._module.module._lookups:  # the GPU cache would otherwise hold stale rows
            lookup.purge()


def find_kernel_error(device: torch.device) -> str | None:
    """Return the error of running an FBGEMM kernel on `device`, or None.

    The FBGEMM wheel has no PTX, so it runs only on the GPU architectures that it was built for.
    """
    try:
        torch.ops.fbgemm.asynchronous_complete_cumsum(torch.ones(2, dtype=torch.int64, device=device)).tolist()
    except RuntimeError as error:
        return str(error).splitlines()[0][:200]
    return None


def _list_local_shards(tensor: torch.distributed._shard.sharded_tensor.ShardedTensor) -> list[tuple[list[int], Tensor]]:
    shards = [(shard.metadata.shard_offsets, shard.tensor.detach()) for shard in tensor.local_shards()]
    return sorted(shards, key=lambda shard: shard[0])
