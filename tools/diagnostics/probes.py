"""The probes of `doctor`. Each returns a description or raises. `python -m` runs the one named in `argv[1]`."""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import uuid
from itertools import islice
from pathlib import Path

from chronorec.events.errors import OperationalError, UserError, translate_resource_errors
from chronorec.events.storage.paths import remove_directory, resolve_path
from chronorec.events.storage.records import create_directory, create_exclusively

DIAGNOSED_EXIT_CODE = 3  # the probe failed, and its message includes the remedy
_SAMPLED_FILE_COUNT = 3


def check_duckdb() -> str:
    import duckdb
    import pyarrow

    from chronorec.events.storage.sql import connect_duckdb

    connect_duckdb("Europe/Paris").sql("SELECT now()").to_arrow_table()
    return f"DuckDB {duckdb.__version__}, pyarrow {pyarrow.__version__}"


def check_search() -> str:
    import faiss
    import torch

    from chronorec.embeddings.index import build_flat_shard

    build_flat_shard(torch.arange(4).numpy(), torch.eye(4).numpy()).search(torch.eye(4).numpy(), 1)
    return f"torch {torch.__version__}, Faiss {faiss.__version__}"


def check_gpus() -> str:
    """Check the NVIDIA driver, and that torch has kernels for each GPU's architecture."""
    import torch

    from chronorec.embeddings.distributed.devices import check_gpu_usable, describe_cuda_error

    driver = _get_driver_version()
    if not torch.cuda.is_available():
        if driver and "CUDA_VISIBLE_DEVICES" not in os.environ:
            raise OperationalError(
                f"torch {torch.__version__} (CUDA {torch.version.cuda}) cannot use the GPUs of driver {driver}: "
                f"{describe_cuda_error()}. Install '.[cuda]', whose CUDA 13 needs driver 580 or later."
            )
        check_gpu_usable()
        return "none, so training uses the CPU"
    for index in range(torch.cuda.device_count()):
        torch.ones(1, device=f"cuda:{index}").sum().item()
    major, minor = torch.cuda.get_device_capability()
    return (
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, compute capability {major}.{minor}, "
        f"driver {driver}, CUDA {torch.version.cuda}, {'with' if torch.distributed.is_nccl_available() else 'without'} "
        f"NCCL; /dev/shm has {shutil.disk_usage('/dev/shm').total / 2**30:.1f} GiB"
    )


def _get_driver_version() -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    process = subprocess.run(["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"], capture_output=True)
    return None if process.returncode else process.stdout.decode().partition("\n")[0]


def check_compiler() -> str:
    """Check that a Python extension compiles, as Triton requires. A CUDA image is checked even without a GPU."""
    import torch

    if not torch.version.cuda and not _get_driver_version():
        return "not needed without a GPU"
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or "gcc"  # Triton's search order
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "probe.c").write_text("#include <Python.h>\n")
        command = [compiler, "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "probe.c"]
        if not shutil.which(compiler) or subprocess.run(command, cwd=directory).returncode:
            if not (torch.cuda.is_available() or _get_driver_version()):
                return f"{compiler} cannot build a Python extension, which only matters on a GPU"
            raise OperationalError(
                f"{compiler} cannot build a Python extension, so Triton cannot run and training takes the slow "
                "dynamic step. Install a C compiler and Python's headers, or set CC to a compiler."
            )
    return f"{compiler} builds Python extensions"


def check_gloo(rendezvous: str) -> str:
    """Check the network interface on which this node's ranks would listen."""
    import psutil

    from chronorec.embeddings.distributed.network import LOOPBACK, find_interface, find_source_address, is_loopback

    host, configured_interface = (
        rendezvous.rpartition(":")[0] or rendezvous or LOOPBACK,
        os.environ.get("GLOO_SOCKET_IFNAME"),
    )
    try:
        address = find_source_address(host)
    except OSError as error:
        reason = "does not resolve" if isinstance(error, socket.gaierror) else "has no route"
        raise OperationalError(f"The host '{host}' of --rendezvous {reason} ({error.strerror}).") from None
    routed_interface = find_interface(address)
    if not configured_interface:
        return (
            f"{routed_interface} ({address}) routes to {host}"
            if rendezvous
            else f"{routed_interface} on one node; see --rendezvous"
        )
    interfaces = psutil.net_if_addrs()
    if unknown_interfaces := [name for name in configured_interface.split(",") if name not in interfaces]:
        raise UserError(
            f"GLOO_SOCKET_IFNAME names the unknown interface '{unknown_interfaces[0]}'. "
            f"Unset it, or choose from: {', '.join(interfaces)}."
        )
    if configured_interface == find_interface(LOOPBACK) and not is_loopback(address):
        raise UserError(
            f"GLOO_SOCKET_IFNAME is '{configured_interface}', which {host} cannot reach. "
            f"Unset it, to use {routed_interface}."
        )
    return f"{configured_interface}, from GLOO_SOCKET_IFNAME"


def check_tracking() -> str:
    from chronorec.trainer.tracking.mlflow_tracker import check_tracking_store

    return check_tracking_store()


def check_torchrec() -> str:
    import torch
    import torchrec

    from chronorec.embeddings.backends.factory import build_tables
    from chronorec.embeddings.distributed.devices import get_local_device
    from chronorec.embeddings.distributed.process_group import DistributedContext
    from chronorec.embeddings.tables import Table, TablesConfig

    context = DistributedContext(device=get_local_device())
    ids = torch.arange(2, device=context.device)
    tables = build_tables({"item": Table(8)}, 8, TablesConfig(backend="torchrec"), 0, context)
    tables.lookup_rows([("item", ids)])("item", ids).sum().backward()
    return f"{torchrec.__version__} takes a step on {context.device.type}"


@translate_resource_errors()
def check_readable(location: str) -> str:
    path = resolve_path(location)
    candidates = path.rglob("*") if path.is_dir() else [path] * path.exists()
    if not (files := list(islice((file for file in candidates if file.is_file()), _SAMPLED_FILE_COUNT))):
        raise UserError(f"{path} does not exist, or has no files.")
    for file in files:
        with file.open("rb") as stream:
            stream.read(1)
    return "can be listed and read"


@translate_resource_errors()
def check_writable(location: str) -> str:
    """Check every storage operation that a job applies to its output, and remove the test files afterwards."""
    root = resolve_path(location)
    if isinstance(root, Path):  # probe the nearest existing ancestor, so that no directory is left behind
        root = next(path for path in (root, *root.absolute().parents) if path.exists())
    directory = root / f".partial-{uuid.uuid4().hex}"
    create_directory(directory)
    try:
        create_exclusively(file := directory / "probe", "first")
        if create_exclusively(file, "second") or file.read_text() != "first":
            raise OperationalError(
                f"{location} ignores conditional writes, so two jobs could overwrite each other's results."
            )
        list(directory.iterdir())
        file.unlink()
        if file.exists():
            raise OperationalError(
                f"{file} cannot be deleted, so old checkpoints would accumulate. Grant delete permission."
            )
    finally:
        remove_directory(directory)
    return "can be listed, written, read and deleted, with exclusive creation"


if __name__ == "__main__":
    try:
        print(globals()[sys.argv[1]](*sys.argv[2:]))
    except (UserError, OperationalError) as error:
        print(" ".join(str(error).split()))
        sys.exit(DIAGNOSED_EXIT_CODE)
