"""The `doctor` command."""

from collections.abc import Sequence

from chronorec.tools.diagnostics.runner import DoctorResult, run_diagnostics


def doctor(inputs: Sequence[str] = (), *, out: str | None = None, rendezvous: str | None = None) -> DoctorResult:
    """Check the installation, and a job's access to its `inputs`, its output path `out` and its `rendezvous` host."""
    return run_diagnostics(inputs, out, rendezvous)
