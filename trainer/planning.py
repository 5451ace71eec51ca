"""Estimate a job's table sharding, memory use and network traffic without access to the cluster."""

from collections import Counter
from typing import TYPE_CHECKING

import torch

from chronorec.events.dataset.reader import Dataset
from chronorec.events.storage.records import Record
from chronorec.models.base import Catalogue, Model
from chronorec.models.registry import build_model
from chronorec.trainer.config import Config

if TYPE_CHECKING:
    from chronorec.embeddings.backends.sharding_planner import ClusterTopology

_FLOAT_BYTES, _ID_BYTES = 4, 8
_HOST_BYTES_PER_ITEM = 27  # item counts and categories are replicated on every rank
_SAMPLER_BYTES_PER_ITEM = 12


class TablePlan(Record):
    name: str
    rows: int
    sharding: str
    memory: str
    shards: int
    largest_shard: tuple[int, int]


class Plan(Record):
    model: str
    world_size: int
    device: str
    batch_size: int
    tables: list[TablePlan]
    device_bytes: dict[str, int]  # peak over devices, excluding activations
    host_bytes: dict[str, int]  # peak over processes, in addition to `device_bytes`
    exchanged_bytes: dict[str, int]  # upper bound on what one rank sends per step


def estimate_resources(
    dataset: Dataset | None, catalogue: Catalogue, config: Config, topology: "ClusterTopology"
) -> Plan:
    """Return the resource plan for `config` on `topology`. The model is built on the meta device. Needs TorchRec."""
    from chronorec.embeddings.backends.sharding_planner import HOST_MEMORY_KERNEL, plan_sharding

    with torch.device("meta"):
        tower = build_model(config.model, catalogue)
    table_specs, dim, world_size = tower.tables(), config.model.dim, topology.world_size
    shardings = plan_sharding(table_specs, dim, config.tables, topology).plan.plan[""] if table_specs else {}
    table_plans, stored_bytes, resident_bytes = [], Counter[int](), Counter[int]()
    for name, table in table_specs.items():
        shards, in_host = shardings[name].sharding_spec.shards, shardings[name].compute_kernel == HOST_MEMORY_KERNEL
        for shard in shards:
            row_count, column_count = shard.shard_sizes
            optimizer_bytes = row_count * _FLOAT_BYTES * (config.tables.optimizer == "adagrad")
            stored_bytes[shard.placement.rank()] += row_count * column_count * _FLOAT_BYTES + optimizer_bytes
            cached_share = config.tables.cache_share if in_host else 1
            resident_bytes[shard.placement.rank()] += (
                int(row_count * column_count * _FLOAT_BYTES * cached_share) + optimizer_bytes
            )
        table_plans.append(
            TablePlan(
                name=name,
                rows=table.rows,
                sharding=shardings[name].sharding_type.replace("_", "-"),
                memory="host" if in_host else "device",
                shards=len(shards),
                largest_shard=max(tuple(shard.shard_sizes) for shard in shards),
            )
        )
    weight_bytes = sum(parameter.numel() for parameter in tower.parameters()) * _FLOAT_BYTES
    is_fsdp, on_gpu = config.train.parallel == "fsdp", topology.device_type == "cuda"
    batch_size, lookup_count = _estimate_lookups_per_step(config, tower, dataset, world_size)
    remote_share, max_stored_bytes = (world_size - 1) / world_size, max(stored_bytes.values(), default=0)
    index_bytes = 0 if config.ranks_candidates else tower.catalogue.items * dim * _FLOAT_BYTES // world_size
    return Plan(
        model=config.model.name,
        world_size=world_size,
        device=topology.device_type,
        batch_size=batch_size,
        tables=table_plans,
        device_bytes={
            "tables": max(resident_bytes.values(), default=0),
            **({"their average": max_stored_bytes} if config.train.average else {}),
            # Weights, gradients and Adam's two moments. FSDP shards all four and gathers the first two per step.
            "tower": 2 * weight_bytes + (4 * weight_bytes // world_size if is_fsdp else 2 * weight_bytes),
            "fitted statistics": sum(buffer.numel() * buffer.element_size() for buffer in tower.buffers()),
            "negative sampler": tower.catalogue.items * _SAMPLER_BYTES_PER_ITEM,
            "validation index": index_bytes * 3 // 2 if on_gpu else 0,  # including its fp16 copy
        },
        host_bytes={
            "tables": max_stored_bytes if any(table.memory == "host" for table in table_plans) else 0,
            "checkpoint copy": max_stored_bytes * (1 + config.train.average),
            "item statistics": tower.catalogue.items * _HOST_BYTES_PER_ITEM,
            "validation index": 0 if on_gpu else index_bytes,
        },
        exchanged_bytes={
            "ids": int(lookup_count * _ID_BYTES * remote_share),
            "rows and their gradients": int(2 * lookup_count * dim * _FLOAT_BYTES * remote_share),
            "tower": int(2 * weight_bytes * remote_share),
        },
    )


def _estimate_lookups_per_step(
    config: Config, tower: Model, dataset: Dataset | None, world_size: int
) -> tuple[int, int]:
    """Return the global batch size and the rows that one rank looks up, assuming full windows and distinct ids."""
    max_length = config.model.max_length
    batch_size = (
        config.get_batch_size(dataset.manifest) if dataset else config.train.batch_size or config.get_max_batch_size()
    )
    windows_per_rank = -(-batch_size // world_size)
    negative_count = config.loss.get_negative_count(config.negatives_per_target)
    negative_count *= windows_per_rank * (max_length if tower.causal else 1) if config.negatives_per_target else 1
    item_lookups = windows_per_rank * (max_length + 1) + (
        tower.catalogue.items if config.loss.kind == "full-softmax" else negative_count
    )
    lookups = {name: windows_per_rank if name == "user" else item_lookups for name in tower.tables()}
    return batch_size, sum(
        table.rows if table.whole else min(table.rows, lookups[name]) for name, table in tower.tables().items()
    )
