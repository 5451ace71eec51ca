"""Resolve the `auto` values of `train.static_shapes`, `train.precision` and `train.compile` for a job."""

from dataclasses import dataclass
from typing import Literal

import torch

from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.models.registry import get_model_class
from chronorec.trainer.config import Config


@dataclass(frozen=True)
class Execution:
    static_shapes: bool
    precision: Literal["fp32", "bf16"]
    compile: bool | Literal["auto"]  # `auto` compiles the static step once the run is known to be long enough


def get_static_unsupported_reason(config: Config, ranks: DistributedContext) -> str | None:
    """Return why the job cannot use the static step, or None if it can."""
    if not get_model_class(config.model.name).static_shapes:
        return f"{config.model.name} does not declare static_shapes = True"
    if config.train.parallel == "fsdp" and ranks.size > 1:
        return "train.parallel=fsdp gathers the weights inside the step"
    return None


def resolve_execution(config: Config, ranks: DistributedContext) -> Execution:
    train, is_gpu = config.train, ranks.device.type == "cuda"
    is_requested = is_gpu if train.static_shapes == "auto" else train.static_shapes
    precision = train.precision
    if precision == "auto":
        # A model that does not declare `static_shapes` may mix dtypes in ways that fail under autocast.
        is_suitable = get_model_class(config.model.name).static_shapes or train.compile is True
        has_bf16 = is_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "bf16" if is_suitable and has_bf16 else "fp32"
    return Execution(
        static_shapes=is_requested and not get_static_unsupported_reason(config, ranks),
        precision=precision,
        compile=train.compile if is_gpu and precision == "bf16" else False,
    )
