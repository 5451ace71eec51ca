"""Choose the backend for a job's tables."""

from collections.abc import Mapping
from importlib.util import find_spec

import torch

from chronorec.embeddings.backends.local import LocalTables
from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.embeddings.tables import Table, Tables, TablesConfig
from chronorec.events.errors import UserError

_MAX_LOCAL_MEMORY_SHARE = 0.25  # the weight average and the validation index need memory too
TORCHREC_INSTALL_HINT = (
    "From a checkout of Chronorec, run `pip install -r requirements/cpu.txt` on a machine without a GPU, "
    "or `pip install '.[cuda]'` on one with."
)
UNSUPPORTED_GPU_REMEDY = (
    "The fbgemm-gpu wheel has kernels for compute capabilities 8.x, 9.0 and 10.0. Use one process with the default "
    "tables.backend and tables.memory, or build fbgemm-gpu for this GPU."
)


def choose_backend(requested_backend: str, world_size: int) -> str:
    is_installed = find_spec("torchrec") is not None
    if not is_installed and (world_size > 1 or requested_backend == "torchrec"):
        requirement = f"Running on {world_size} processes" if world_size > 1 else "tables.backend=torchrec"
        raise UserError(f"{requirement} needs TorchRec, which is not installed. {TORCHREC_INSTALL_HINT}")
    return "torchrec" if is_installed and requested_backend != "local" else "local"


def build_tables(
    tables: Mapping[str, Table], dim: int, config: TablesConfig, seed: int, ranks: DistributedContext
) -> Tables:
    if (
        not tables
        or choose_backend(config.backend, ranks.size) == "local"
        or _fits_single_gpu(tables, dim, config, ranks)
    ):
        return LocalTables.create_initialized(tables, dim, config, seed, ranks.device)
    try:
        from chronorec.embeddings.backends.sharded import ShardedTables, find_kernel_error
    except (ImportError, OSError) as error:
        raise UserError(f"TorchRec is installed but does not load ({error}). {TORCHREC_INSTALL_HINT}") from None
    if not (error_message := find_kernel_error(ranks.device)):
        return ShardedTables(tables, dim, config, seed, ranks)
    if ranks.size == 1 and config.backend == "auto" and config.memory != "host":
        return LocalTables.create_initialized(tables, dim, config, seed, ranks.device)
    raise UserError(f"TorchRec cannot run on this GPU ({error_message}). {UNSUPPORTED_GPU_REMEDY}")


def _fits_single_gpu(tables: Mapping[str, Table], dim: int, config: TablesConfig, ranks: DistributedContext) -> bool:
    """Return whether `tables.backend=auto` selects local tables, whose lookup and update a CUDA graph can capture."""
    if ranks.size > 1 or ranks.device.type != "cuda" or config.backend != "auto" or config.memory == "host":
        return False
    byte_count = sum(table.rows for table in tables.values()) * dim * torch.float32.itemsize
    return byte_count <= _MAX_LOCAL_MEMORY_SHARE * torch.cuda.get_device_properties(ranks.device).total_memory
