"""Run the probes of `doctor`, and attach a remedy to each failure."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Literal, NamedTuple

from chronorec.events.storage.records import Record
from chronorec.tools.diagnostics import probes

_PROBE_TIMEOUT_SECONDS = 120
_STORAGE_RETRY_SECONDS = 5
_REINSTALL_REMEDY = "Reinstall Chronorec in a fresh virtual environment."
_TORCHREC_REMEDY = "Run `pip install -r requirements/cpu.txt` without a GPU, or `pip install '.[cuda]'` with one."
_MODULE_BY_EXTRA = {
    "s3": "s3fs",
    "delta": "deltalake",
    "k8s": "kubernetes",
    "serve": "prometheus_client",
    "spark": "pyspark",
}


class Check(Record):
    name: str
    status: Literal["ok", "absent", "broken"]
    detail: str
    remedy: str = ""


class DoctorResult(Record):
    ok: bool
    checks: list[Check]

    @property
    def exit_code(self) -> int:
        return int(not self.ok)


class _Probe(NamedTuple):
    name: str
    function: Callable[..., str]
    remedy: str = ""  # shown if the error message has no remedy
    arguments: Sequence[str] = ()


def run_diagnostics(input_paths: Sequence[str], output_path: str | None, rendezvous: str | None) -> DoctorResult:
    """Run the installation probes, and the probes of a job's input paths, output path and rendezvous host."""
    selected_probes = [
        _Probe("reading logs", probes.check_duckdb, _REINSTALL_REMEDY),
        _Probe("torch and Faiss", probes.check_search, _REINSTALL_REMEDY),
        _Probe("GPUs", probes.check_gpus, "Install a CUDA build of torch that supports the driver and these GPUs."),
        _Probe("compiler", probes.check_compiler, "Install a C compiler and Python's headers, or set CC to one."),
        _Probe("Gloo", probes.check_gloo, "Set GLOO_SOCKET_IFNAME to a network interface.", [rendezvous or ""]),
        _Probe("MLflow", probes.check_tracking, "Set MLFLOW_TRACKING_URI to a reachable store, or unset it."),
        *[_Probe("TorchRec", probes.check_torchrec, _TORCHREC_REMEDY)] * bool(find_spec("torchrec")),
        *(_Probe(f"reading {path}", probes.check_readable, arguments=[path]) for path in input_paths),
        *(_Probe(f"writing {path}", probes.check_writable, arguments=[path]) for path in filter(None, [output_path])),
    ]
    with ThreadPoolExecutor(2) as pool:
        checks = list(pool.map(_run_probe, selected_probes))
    if not find_spec("torchrec"):
        checks.append(Check(name="TorchRec", status="absent", detail="one process only", remedy=_TORCHREC_REMEDY))
    for extra, module in _MODULE_BY_EXTRA.items():
        remedy = "" if find_spec(module) else f"If you need it, run `pip install '.[{extra}]'`."
        checks.append(Check(name=f"{extra} extra", status="absent" if remedy else "ok", detail=module, remedy=remedy))
    return DoctorResult(ok=all(check.status != "broken" for check in checks), checks=checks)


def _run_probe(probe: _Probe) -> Check:
    """Run `probe` in a subprocess, because a broken native library can crash the process."""
    command = [sys.executable, "-m", probes.__name__, probe.function.__name__, *probe.arguments]
    environment = os.environ | {"CHRONOREC_STORAGE_RETRY_SECONDS": str(_STORAGE_RETRY_SECONDS)}
    try:
        process = subprocess.run(
            command, capture_output=True, text=True, timeout=_PROBE_TIMEOUT_SECONDS, env=environment
        )
    except subprocess.TimeoutExpired:
        return Check(
            name=probe.name, status="broken", detail=f"timed out after {_PROBE_TIMEOUT_SECONDS} s", remedy=probe.remedy
        )
    if process.returncode in (0, probes.DIAGNOSED_EXIT_CODE):
        return Check(
            name=probe.name, status="broken" if process.returncode else "ok", detail=process.stdout.splitlines()[-1]
        )
    lines = (process.stderr.strip() or f"exit code {process.returncode}").splitlines()
    detail = next((line for line in reversed(lines) if "Error: " in line), lines[-1])
    return Check(name=probe.name, status="broken", detail=detail[:200], remedy=probe.remedy)
