"""Select and check the compute device of a process."""

import os
import warnings
from pathlib import Path

import torch

from chronorec.events.errors import OperationalError

_DEVICE_DIRECTORY = Path("/dev")


def get_local_device() -> torch.device:
    """Return this process's GPU, or the CPU if there is none."""
    return (
        torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if torch.cuda.is_available() else torch.device("cpu")
    )


def check_gpu_usable() -> None:
    """Raise `OperationalError` if the job is meant to use GPUs but CUDA is unavailable."""
    if torch.cuda.is_available():
        return
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if os.environ.get("CHRONOREC_REQUIRE_GPU") == "1":
        gpu_description, cpu_hint = "This job requires GPUs (CHRONOREC_REQUIRE_GPU=1)", ""
    elif torch.version.cuda and not is_hidden and any(_DEVICE_DIRECTORY.glob("nvidia[0-9]*")):
        gpu_description, cpu_hint = "This machine has GPUs", " To use the CPU, set CUDA_VISIBLE_DEVICES=''."
    else:
        return
    raise OperationalError(
        f"{gpu_description}, but torch {torch.__version__} cannot use them: {describe_cuda_error()}. Update the NVIDIA "
        f"driver, or install a build of torch that it supports; `chronorec doctor` shows both.{cpu_hint}"
    )


def describe_cuda_error() -> str | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # a build without CUDA raises AssertionError
        return str(error).splitlines()[0].partition(". ")[0]
    return None
