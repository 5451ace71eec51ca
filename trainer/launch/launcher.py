"""Start a node's workers as torchrun does, but return their result, and repeat the rendezvous after a failure."""

import logging
import os
import signal
import socket
import sys
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from itertools import count
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from chronorec.embeddings.backends.factory import choose_backend
from chronorec.embeddings.distributed.process_group import is_under_torchrun
from chronorec.embeddings.tables import TablesConfig
from chronorec.events.errors import OperationalError, UserError
from chronorec.trainer.signals import list_stop_signals, restore_handlers

MAX_PROCESSES = 64
MAX_NODES = 1024
MAX_FAILURES_WITHOUT_PROGRESS = 3
_SHUTDOWN_TIMEOUT_SECONDS = 3600  # time to save a checkpoint; the signal's sender enforces the effective limit


class WorkerExitCode(IntEnum):
    """Exit codes of a worker that writes no `JobResult`. Any other code is a failure."""

    STOPPED = 75  # a rank received a stop signal, and the checkpoint was saved
    RENDEZVOUS_FAILED = 76  # the other nodes did not join before the timeout


@dataclass(frozen=True)
class LaunchOptions:
    processes_per_node: int = 1
    nodes: int = 1
    node_rank: int | None = None  # default: JOB_COMPLETION_INDEX
    rendezvous: str | None = None  # HOST:PORT of node 0

    @property
    def world_size(self) -> int:
        return int(os.environ["WORLD_SIZE"]) if is_under_torchrun() else self.processes_per_node * self.nodes

    @property
    def resolved_node_rank(self) -> int:
        if self.node_rank is not None or self.nodes == 1:
            return self.node_rank or 0
        return int(os.environ.get("JOB_COMPLETION_INDEX", -1))

    @property
    def rendezvous_address(self) -> tuple[str, int]:
        host, _, port = (self.rendezvous or "").rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise UserError(f"--nodes ({self.nodes}) requires --rendezvous HOST:PORT, the address of node 0.")
        return host, int(port)

    def check_launchable(self, tables: TablesConfig, dim: int) -> None:
        """Raise `UserError` if these options cannot be launched. Call it before writing any file."""
        for option, value, limit in (
            ("nproc", self.processes_per_node, MAX_PROCESSES),
            ("nodes", self.nodes, MAX_NODES),
        ):
            if not 1 <= value <= limit:
                raise UserError(f"--{option} is {value}, and must be between 1 and {limit}.")
        if is_under_torchrun() and self.processes_per_node * self.nodes > 1:
            raise UserError("torchrun has already started the processes. Omit --nproc and --nodes.")
        if self.processes_per_node > (gpu_count := torch.cuda.device_count()) > 0:
            raise UserError(f"--nproc ({self.processes_per_node}) must not exceed the number of GPUs ({gpu_count}).")
        if (self.nodes == 1 or self.rendezvous_address) and not 0 <= self.resolved_node_rank < self.nodes:
            raise UserError(f"--node-rank must be between 0 and {self.nodes - 1}.")
        tables.check_layout(dim, self.world_size, "cuda" if gpu_count else "cpu")
        choose_backend(tables.backend, self.world_size)


class RunStatus(NamedTuple):
    """The status of a run, as read from its directory."""

    step: int
    result_json: bytes | None  # the `JobResult`, if the job has already finished


def launch_workers(options: LaunchOptions, arguments: list[str], get_status: Callable[[], RunStatus]) -> bytes:
    """Run `python *arguments RESULT_PATH` in each worker until one writes that file, and return its content."""
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    _store, environment = _create_rendezvous(options)  # the store outlives worker restarts
    failure_count, status, signals = 0, get_status(), [*list_stop_signals(), signal.SIGQUIT]
    os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = ",".join(signal_number.name for signal_number in signals)
    with tempfile.TemporaryDirectory() as temp_directory:
        result_path = Path(temp_directory, "report.json")
        for restart_count in count():
            # A node that restarts after the job has finished must not wait for peers that have exited.
            if status.result_json:
                return status.result_json
            restart_environment = {"TORCHELASTIC_RESTART_COUNT": str(restart_count)}
            with restore_handlers(*signals):
                exit_codes = _run_workers(
                    options, [*arguments, str(result_path)], environment | restart_environment, temp_directory
                )
            if result_path.exists():
                break
            if options.nodes == 1 and WorkerExitCode.STOPPED in exit_codes:
                raise KeyboardInterrupt
            status, previous_status = get_status(), status
            failure_count = (failure_count if status.step == previous_status.step else 0) + (
                not exit_codes & set(WorkerExitCode)
            )
            if options.nodes == 1 or failure_count == MAX_FAILURES_WITHOUT_PROGRESS:
                raise OperationalError(
                    f"A worker process failed (exit codes {sorted(exit_codes)}). Rerun the command to resume."
                )
            print("Lost the connection to the other nodes. Waiting for a new rendezvous.", file=sys.stderr)
        return result_path.read_bytes()


def _create_rendezvous(options: LaunchOptions) -> tuple[dist.Store | None, dict[str, str]]:
    store = None
    if options.nodes == 1:
        listener = socket.create_server(("127.0.0.1", 0))
        host, port = listener.getsockname()
        store = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    else:
        host, port = options.rendezvous_address
        if options.resolved_node_rank == 0:  # the store listens on all addresses, and `host` may not resolve yet
            store = dist.TCPStore("localhost", port, is_master=True)
    return store, {
        "MASTER_ADDR": host,
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(options.world_size),
        "LOCAL_WORLD_SIZE": str(options.processes_per_node),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RUN_ID": uuid.uuid4().hex,
        "OMP_NUM_THREADS": os.environ.get(
            "OMP_NUM_THREADS", str(max(torch.get_num_threads() // options.processes_per_node, 1))
        ),
    }


def _run_workers(
    options: LaunchOptions, arguments: list[str], environment: dict[str, str], temp_directory: str
) -> set[int]:
    """Run this node's workers, and return the exit codes of those that failed."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException, start_processes

    first_rank, local_ranks = options.resolved_node_rank * options.processes_per_node, range(options.processes_per_node)
    workers = start_processes(
        "chronorec",
        sys.executable,
        dict.fromkeys(local_ranks, tuple(arguments)),
        {rank: environment | {"RANK": str(first_rank + rank), "LOCAL_RANK": str(rank)} for rank in local_ranks},
        DefaultLogsSpecs(temp_directory),
    )
    try:
        result = workers.wait(period=0.05)
    except SignalException as error:
        try:
            workers.close(error.sigval, _SHUTDOWN_TIMEOUT_SECONDS)
        except SignalException:  # a second signal forces an immediate exit
            workers.close(signal.SIGKILL)
        raise KeyboardInterrupt from None
    assert result
    return {failure.exitcode for failure in result.failures.values()}
