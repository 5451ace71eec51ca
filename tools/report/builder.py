"""Build one self-contained HTML page for one or several runs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.evaluation.evaluator import NoEvaluationCasesError
from chronorec.events.errors import AccessDeniedError
from chronorec.events.storage.paths import SerializedPath, StoragePath
from chronorec.events.storage.records import Record, create_directory, create_occupied_error, write_text
from chronorec.tools.report.charts import LineChart
from chronorec.tools.report.model_visualizations import HourlyHeatmap, InterestTimeline, build_visualizations
from chronorec.trainer.run.checkpoints import CheckpointStore, TrainingState
from chronorec.trainer.run.directory import Run
from chronorec.trainer.run.metric_log import read_points
from chronorec.trainer.run_evaluation import EvaluateResult, EvaluationOptions, evaluate_run
from chronorec.trainer.tracking.mlflow_tracker import REPORT_FILENAME, create_tracker

MAX_RUNS = 24
_GENERATOR_TAG = b'<meta name="generator" content="Chronorec">'


class ReportResult(Record):
    report: SerializedPath
    runs: list[str]


@dataclass(frozen=True)
class _RunEntry:
    label: str
    run: Run
    training_state: TrainingState
    scores: EvaluateResult | None
    timeline: InterestTimeline | None
    heatmap: HourlyHeatmap | None

    @property
    def comparison_key(self) -> object:
        """Return a key that is equal for entries whose scores are comparable."""
        scores = self.scores
        return scores and (
            self.run.manifest.dataset_fingerprint,
            scores.protocol,
            scores.part,
            scores.seen,
            scores.cases,
        )


def evaluate_test_part(run: Run) -> EvaluateResult | None:
    """Return the test metrics of `run`, or None if its dataset has no evaluation case."""
    with suppress(NoEvaluationCasesError):
        return evaluate_run(run, EvaluationOptions(), DistributedContext.join_job())
    return None


def check_report_path(output_path: StoragePath) -> None:
    """Raise `UserError` if `output_path` exists and is not a previous report."""
    if output_path.exists() and not (
        output_path.is_file()
        and output_path.stat().st_size < 2**26
        and _GENERATOR_TAG in output_path.read_bytes()[:500]
    ):
        raise create_occupied_error(output_path, "something other than a report")


def write_report(evaluated_runs: Sequence[tuple[Run, EvaluateResult | None]], output_path: StoragePath) -> ReportResult:
    """Write the page to `output_path`, and copy it to each run directory and to MLflow."""
    check_report_path(output_path)
    model_names = [run.config.model.name for run, _ in evaluated_runs]
    entries = []
    for (run, scores), model_name in zip(evaluated_runs, model_names, strict=True):
        training_state = CheckpointStore(run.directory).read_latest_state()
        assert training_state
        label = model_name if model_names.count(model_name) == 1 else f"{model_name} ({run.directory})"
        entries.append(_RunEntry(label, run, training_state, scores, *build_visualizations(run)))
    groups: dict[object, list[_RunEntry]] = {}
    for entry in (entry for entry in entries if entry.scores):
        groups.setdefault(entry.comparison_key, []).append(entry)
    jinja_environment = Environment(
        loader=PackageLoader("chronorec.tools.report", ""), autoescape=True, undefined=StrictUndefined
    )
    page = jinja_environment.get_template("report.html").render(
        entries=entries, groups=list(groups.values()), charts=_build_learning_curves(entries)
    )
    page = page.encode("ascii", "xmlcharrefreplace").decode()
    create_directory(output_path.parent)
    write_text(output_path, page)
    for run, _ in evaluated_runs:
        with suppress(PermissionError, AccessDeniedError):  # the run directory may be read-only
            write_text(run.directory / REPORT_FILENAME, page)
        create_tracker(run).close()
    return ReportResult(report=str(output_path), runs=[str(run.directory) for run, _ in evaluated_runs])


def _build_learning_curves(entries: list[_RunEntry]) -> list[LineChart]:
    series: dict[str, dict[int, list[tuple[float, float]]]] = {}
    for run_index, entry in enumerate(entries):
        selection_metric = entry.run.config.get_protocol().selection_metric
        titles = {
            "train/loss": "Training loss",
            f"validation/{selection_metric}": f"Validation {selection_metric}",
            "train/targets_per_second": "Targets a second",
        }
        points = read_points(entry.run.directory, -1, entry.training_state.step)
        for name, title in titles.items():
            steps_per_epoch = max(entry.training_state.steps_per_epoch, 1)
            if curve := [(point.step / steps_per_epoch, point.value) for point in points if point.name == name]:
                series.setdefault(title, {})[run_index] = curve
    return [LineChart.from_series(title, lines) for title, lines in series.items()]
