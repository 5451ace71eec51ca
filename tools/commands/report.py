"""The `report` command."""

from collections.abc import Sequence
from pathlib import Path

from chronorec.events.errors import UserError
from chronorec.events.storage.paths import resolve_path
from chronorec.tools.report.builder import MAX_RUNS, ReportResult, check_report_path, evaluate_test_part, write_report
from chronorec.trainer.run.directory import Run
from chronorec.trainer.tracking.mlflow_tracker import REPORT_FILENAME


def report(runs: Path | str | Sequence[Path | str], out: Path | str = REPORT_FILENAME) -> ReportResult:
    """Evaluate each run on its test part, write an HTML page of curves, metrics and slices, and log it to MLflow."""
    opened_runs = [Run.open(run) for run in ([runs] if isinstance(runs, Path | str) else runs)]
    if not 1 <= len(opened_runs) <= MAX_RUNS:
        raise UserError(f"A report takes 1 to {MAX_RUNS} runs, not {len(opened_runs)}.")
    check_report_path(resolve_path(out))
    return write_report([(run, evaluate_test_part(run)) for run in opened_runs], resolve_path(out))
