"""Apply data parallelism to a tower without changing its code: replication by DDP, or sharding by FSDP2."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.embeddings.distributed.tensor_shards import ShardedState, TensorShard
from chronorec.events.errors import UserError


def wrap_data_parallel(module: nn.Module, parallel: str, ranks: DistributedContext) -> nn.Module:
    if ranks.size == 1 or not any(parameter.requires_grad for parameter in module.parameters()):
        return module
    if parallel == "ddp":
        # DDP rebuilds its buckets after the first step, and a sum of three or more gradients depends on their order, so
        # a resumed run would differ from an uninterrupted one. `find_unused_parameters` disables the rebuild.
        if needs_fixed_buckets := ranks.size > 2 and ranks.device.type == "cpu":
            module.register_parameter(
                "unused", nn.Parameter(torch.zeros(1))
            )  # avoids DDP's warning that none is unused
        return DistributedDataParallel(
            module, forward_sync_buffers=False, gradient_as_bucket_view=True, find_unused_parameters=needs_fixed_buckets
        )
    return apply_fsdp(module, ranks)


def apply_fsdp(module: nn.Module, ranks: DistributedContext) -> nn.Module:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if scalar_names := [name for name, parameter in module.named_parameters() if not parameter.ndim]:
        raise UserError(
            f"FSDP cannot shard the scalar '{scalar_names[0]}'. Give it the shape [1], or use train.parallel=ddp."
        )
    # For cuDNN, `flatten_parameters` moves an RNN's weights to a new buffer, while FSDP keeps gathering into the old
    # storage. With it disabled, cuDNN copies the weights on each call.
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters = lambda: None  # type: ignore[method-assign]
            warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
    # One FSDP unit: the number of calls to a layer depends on the batch, and so differs between ranks.
    fully_shard(module, mesh=init_device_mesh(ranks.device.type, (ranks.size,)))
    return module


@contextmanager
def unshard_parameters(replica: nn.Module) -> Iterator[None]:
    """Gather the tower's full weights on every rank, for calls that bypass `replica`."""
    getattr(replica, "unshard", bool)()
    try:
        yield
    finally:
        getattr(replica, "reshard", bool)()


def get_tower_state(model: nn.Module) -> ShardedState:
    return convert_to_shards({f"tower/{name}": values for name, values in model.state_dict().items()})


def convert_to_shards(tensors: Mapping[str, Tensor]) -> ShardedState:
    return {name: [_create_shard(values)] for name, values in tensors.items()}


def _create_shard(values: Tensor) -> TensorShard:
    if not hasattr(values, "device_mesh"):
        return TensorShard(values, replicated=True)
    # FSDP partitions rows as `torch.chunk` does.
    mesh, local = values.device_mesh, values.detach().to_local()  # type: ignore[attr-defined]
    return TensorShard(local, row=-(-len(values) // mesh.size()) * mesh.get_local_rank())
