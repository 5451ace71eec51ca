"""The `plan` command."""

import re
from importlib.util import find_spec
from pathlib import Path

from chronorec.embeddings.backends.factory import TORCHREC_INSTALL_HINT
from chronorec.events.dataset.reader import Dataset
from chronorec.events.errors import UserError
from chronorec.events.prepare.id_mapping import MAX_IDS
from chronorec.models.base import Catalogue, LogTraits
from chronorec.trainer.config import build_config
from chronorec.trainer.launch.launcher import MAX_NODES, MAX_PROCESSES
from chronorec.trainer.planning import Plan, estimate_resources
from chronorec.trainer.recipes import Settings


def plan(
    dataset: Path | str | None = None,
    *,
    items: int | None = None,
    users: int | None = None,
    categories: int | None = None,
    model: str | None = None,
    recipe: Path | str | None = None,
    settings: Settings | None = None,
    nodes: int = 1,
    gpus_per_node: int = 0,
    nproc: int = 1,
    gpu_memory: str = "80GiB",
    memory: str = "512GiB",
) -> Plan:
    """Estimate the sharding, memory use and network traffic of a training job.

    `items`, `users` and `categories` override the sizes of `dataset`. Without GPUs, each node runs `nproc` processes.
    """
    if find_spec("torchrec") is None:
        raise UserError(f"plan requires TorchRec, which is not installed. {TORCHREC_INSTALL_HINT}")
    from chronorec.embeddings.backends.sharding_planner import ClusterTopology

    opened_dataset = Dataset(dataset) if dataset else None
    catalogue = _build_catalogue(opened_dataset, items, users, categories)
    log_traits = LogTraits.from_manifest(opened_dataset.manifest) if opened_dataset else LogTraits(items=1)
    config = build_config(model, recipe, settings, log=log_traits.model_copy(update={"items": catalogue.items}))
    ranks_per_node, device_type = gpus_per_node or nproc, "cuda" if gpus_per_node else "cpu"
    if not (1 <= nodes <= MAX_NODES and 1 <= ranks_per_node <= MAX_PROCESSES):
        raise UserError(
            f"--nodes ({nodes}) must be between 1 and {MAX_NODES:,}, and --gpus-per-node or --nproc ({ranks_per_node}) "
            f"between 1 and {MAX_PROCESSES}."
        )
    topology = ClusterTopology(
        nodes * ranks_per_node,
        ranks_per_node,
        device_type,
        _parse_size(gpu_memory, "--gpu-memory"),
        _parse_size(memory, "--memory"),
    )
    return estimate_resources(opened_dataset, catalogue, config, topology)


def _build_catalogue(
    dataset: Dataset | None, items: int | None, users: int | None, categories: int | None
) -> Catalogue:
    if not dataset and items is None:
        raise UserError("plan requires a dataset or --items.")
    sizes = {"items": items, "users": users, "categories": categories}
    for name, size in sizes.items():
        if size is not None and not 1 <= size <= MAX_IDS:
            raise UserError(f"--{name} ({size:,}) must be between 1 and {MAX_IDS:,}.")
    base_catalogue = (
        Catalogue.from_dataset(dataset) if dataset else Catalogue(items=1, users=1, categories=1, timezone="UTC")
    )
    return base_catalogue.model_copy(update={name: size for name, size in sizes.items() if size})


def _parse_size(text: str, option: str) -> int:
    """Return the byte count of a size such as 80GiB or 1.5TB. `option` names it in the error message."""
    if not (match := re.fullmatch(r"(\d+\.?\d*) *([mgt])(i?)b?", text.strip().lower())):
        raise UserError(f"{option} ('{text}') must be a size such as 80GiB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("mgt".index(match[2]) + 2))
