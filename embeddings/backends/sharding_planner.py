"""Plan the placement of table shards with TorchRec's planner. The target devices need not be present."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import psutil
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec import EmbeddingCollection, EmbeddingConfig
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import CacheParams, ShardingPlan

from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.embeddings.tables import ADAGRAD_EPSILON, Table, TablesConfig
from chronorec.events.errors import UserError

DEVICE_MEMORY_KERNEL, HOST_MEMORY_KERNEL = (
    "fused",
    "fused_uvm_caching",
)  # never the dense kernel, which corrupts sequences on the CPU
_KERNELS = {
    "auto": [DEVICE_MEMORY_KERNEL, HOST_MEMORY_KERNEL],
    "device": [DEVICE_MEMORY_KERNEL],
    "host": [HOST_MEMORY_KERNEL],
}
_OPTIMIZERS = {"adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "sgd": EmbOptimType.EXACT_SGD}
_RESERVED_MEMORY_SHARE = 0.3  # of a device's memory, for the tower, its activations and the libraries
_IDS_PER_STEP = 8192  # per rank, for a large table; the planner estimates communication cost from it

# TorchRec warns about its own deprecated calls and internal conventions, which users cannot act on.
for logger_name in ("torch.fx._symbolic_trace", "torchrec.distributed.planner"):
    logging.getLogger(logger_name).setLevel(logging.ERROR)


@dataclass(frozen=True)
class ClusterTopology:
    world_size: int
    ranks_per_node: int
    device_type: str
    device_bytes: int  # of a GPU
    host_bytes: int  # of a node

    @classmethod
    def detect_from(cls, ranks: DistributedContext) -> Self:
        """Detect the job's topology. Memory sizes are the minimum over ranks, so that all ranks compute one plan."""
        is_cuda = ranks.device.type == "cuda"
        local_topology = (
            int(os.environ.get("LOCAL_WORLD_SIZE", ranks.size)),
            torch.cuda.get_device_properties(ranks.device).total_memory if is_cuda else 0,
            psutil.virtual_memory().total,
        )
        process_counts, device_bytes, host_bytes = zip(
            *ranks.gather_values(local_topology, tuple[int, int, int]), strict=True
        )
        if len(set(process_counts)) > 1:
            raise UserError(
                f"The nodes run different process counts ({sorted(set(process_counts))}). Use one count for all."
            )
        return cls(ranks.size, process_counts[0], ranks.device.type, min(device_bytes), min(host_bytes))


@dataclass(frozen=True)
class ShardingLayout:
    collection: EmbeddingCollection  # on the meta device
    sharder: EmbeddingCollectionSharder
    plan: ShardingPlan


def plan_sharding(
    tables: Mapping[str, Table], dim: int, config: TablesConfig, cluster: ClusterTopology
) -> ShardingLayout:
    config.check_layout(dim, cluster.world_size, cluster.device_type)
    # Each column shard keeps its own Adagrad sums, which changes the result, so `auto` never selects column-wise.
    sharding_types = ["row_wise", "table_wise"] if config.sharding == "auto" else [config.sharding.replace("-", "_")]
    if cluster.world_size == 1:  # the single shard is the entire table, and table-wise avoids sorting ids by shard
        sharding_types = ["table_wise"]
    kernels = _KERNELS[config.memory] if cluster.device_type == "cuda" else [DEVICE_MEMORY_KERNEL]
    min_shard_width = min(
        width for width in range(4, dim + 1, 4) if dim % width == 0 and width * cluster.world_size >= dim
    )
    row_counts = {name: table.rows for name, table in tables.items()}
    constraints = {
        name: ParameterConstraints(
            sharding_types=sharding_types,
            compute_kernels=[DEVICE_MEMORY_KERNEL] if table.whole else kernels,
            pooling_factors=[float(min(table.rows, _IDS_PER_STEP))],
            min_partition=min_shard_width,
            cache_params=CacheParams(load_factor=config.cache_share),
        )
        for name, table in tables.items()
    }
    # FBGEMM fails on a rank that holds no rows, which can happen to the last ranks if the tables are tiny.
    if "row_wise" in sharding_types and min(row_counts.values()) < cluster.world_size**2:
        row_counts["spacer"] = cluster.world_size
        constraints["spacer"] = ParameterConstraints(
            sharding_types=["row_wise"], compute_kernels=[DEVICE_MEMORY_KERNEL]
        )
    collection = EmbeddingCollection(
        [
            EmbeddingConfig(count, dim, name, feature_names=[name], init_fn=lambda weights: weights)
            for name, count in row_counts.items()
        ],
        device=torch.device("meta"),
    )
    optimizer_params = {"optimizer": _OPTIMIZERS[config.optimizer], "learning_rate": config.learning_rate}
    sharder = EmbeddingCollectionSharder(fused_params=optimizer_params | {"eps": ADAGRAD_EPSILON})
    topology = Topology(
        cluster.world_size,
        cluster.device_type,
        hbm_cap=cluster.device_bytes,
        ddr_cap=cluster.host_bytes // cluster.ranks_per_node // 2,  # half is for the checkpoint snapshot
        local_world_size=cluster.ranks_per_node,
    )
    planner = EmbeddingShardingPlanner(
        topology,
        batch_size=1,
        storage_reservation=FixedPercentageStorageReservation(_RESERVED_MEMORY_SHARE),
        constraints=constraints,
        stats=[],
    )
    try:
        return ShardingLayout(collection, sharder, planner.plan(collection, [sharder]))
    except PlannerError:
        raise UserError(
            f"The tables take {sum(row_counts.values()) * dim * 4 / 2**30:,.1f} GiB, and do not fit on "
            f"{cluster.world_size} x {cluster.device_type} with tables.sharding={config.sharding}. "
            "Use more nodes or a smaller model.dim."
        ) from None
