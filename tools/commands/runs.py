"""The `train`, `evaluate` and `export` commands, and `run` and `demo`, which chain them."""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from chronorec.embeddings.distributed.process_group import LONG_TIMEOUT_SECONDS, DistributedContext
from chronorec.embeddings.tables import TablesConfig
from chronorec.events.dataset.reader import Dataset, SeenItemRule
from chronorec.events.dataset.split import SplitPartition
from chronorec.events.errors import UserError
from chronorec.events.ingest.sources import Log
from chronorec.events.prepare.pipeline import PrepareResult
from chronorec.events.storage.paths import SerializedPath, StoragePath, resolve_path
from chronorec.events.storage.records import Record, create_occupied_error, is_directory_available
from chronorec.events.synthetic import write_sample_history
from chronorec.serving.bundle.index_builder import IndexOptions
from chronorec.serving.bundle.writer import ExportResult, check_export
from chronorec.tools.commands.datasets import prepare
from chronorec.tools.commands.synth import synth
from chronorec.tools.preparation_summary import describe_preparation
from chronorec.tools.report.builder import ReportResult, write_report
from chronorec.trainer.config import Config, build_config
from chronorec.trainer.launch.launcher import LaunchOptions
from chronorec.trainer.launch.worker import Job, execute_job
from chronorec.trainer.recipes import Settings, flatten_settings, read_recipe
from chronorec.trainer.run.directory import Run, RunManifest
from chronorec.trainer.run.initialization import get_pinned_traits, start_run
from chronorec.trainer.run.schedule import TrainResult
from chronorec.trainer.run_evaluation import EvaluateResult, EvaluationOptions
from chronorec.trainer.run_export import export_run


class RunResult(Record):
    metrics: dict[str, float]
    baseline: dict[str, float]
    prepared: PrepareResult
    trained: TrainResult
    evaluated: EvaluateResult | None  # None if the split has no evaluation case
    exported: ExportResult
    report: SerializedPath


class DemoResult(RunResult):
    """The additional fields are for the text summary. The JSON object has the same keys as that of `run`."""

    history: SerializedPath = Field(exclude=True)
    selection_metric: str = Field(exclude=True)


def train(
    dataset: Path | str,
    out: Path | str,
    *,
    model: str | None = None,
    recipe: Path | str | None = None,
    settings: Settings | None = None,
    nproc: int = 1,
    nodes: int = 1,
    node_rank: int | None = None,
    rendezvous: str | None = None,
    warm_start: Path | str | None = None,
    final_fit: bool = False,
) -> TrainResult:
    """Train a model into the run directory `out`. Repeating the call resumes.

    `warm_start` continues another run on the events appended since that run. `final_fit` adds weights that are also
    trained on the held-out events. With several `nodes`, each node makes this call with its `node_rank`.
    """
    directory, warm_start_run = resolve_path(out), Run.open(warm_start) if warm_start else None
    config_factory = partial(build_config, model, recipe, settings, warm_start_run.config if warm_start_run else None)
    config, launch_options = config_factory(), LaunchOptions(nproc, nodes, node_rank, rendezvous)
    launch_options.check_launchable(config.tables, config.model.dim)
    DistributedContext.join_job(config.train.timeout).run_on_rank_zero(
        lambda: _initialize_run(directory, Dataset(dataset), config_factory, warm_start_run)
    )
    result = execute_job(Job(run=str(directory), train=True, final_fit=final_fit), launch_options).trained
    assert result
    return result


def evaluate(
    run: Path | str,
    *,
    part: str = "test",
    protocol: str | None = None,
    seen: SeenItemRule | None = None,
    diversity: float | None = None,
    rerank: Path | str | None = None,
    nproc: int = 1,
) -> EvaluateResult:
    """Evaluate a run's best weights and a popularity baseline. `rerank` is a ranker's run, applied as second stage."""
    opened_run = Run.open(run)
    job = Job(
        run=str(opened_run.directory),
        evaluation_options=parse_evaluation_options(
            part=part, protocol=protocol, seen=seen, diversity=diversity, rerank=rerank and str(rerank)
        ),
    )
    evaluation_spec = opened_run.create_evaluation_spec(
        SplitPartition.TEST, protocol, opened_run.get_policy(seen, diversity, protocol)
    )
    if diversity and not evaluation_spec.policy.diversity:
        raise UserError(f"--diversity needs a protocol that ranks the catalogue, not {evaluation_spec.protocol.name}.")
    LaunchOptions(nproc).check_launchable(TablesConfig(), opened_run.config.model.dim)
    result = execute_job(job, LaunchOptions(nproc)).evaluated
    assert result
    return result


def export(run: Path | str, out: Path | str, *, shards: int | None = None, index: str | None = None) -> ExportResult:
    """Write the serving bundle of `run` to `out`, for `load` and `recommend`."""
    opened_run, index_options = Run.open(run), IndexOptions(index, shards)
    return (
        DistributedContext.join_job()
        .create_process_group(LONG_TIMEOUT_SECONDS)
        .run_on_rank_zero(lambda: export_run(opened_run, resolve_path(out), index_options), ExportResult)
    )


def run(
    log: Log,
    out: Path | str,
    *,
    model: str | None = None,
    recipe: Path | str | None = None,
    settings: Settings | None = None,
    nproc: int = 1,
    part: str = "test",
    protocol: str | None = None,
    seen: SeenItemRule | None = None,
    diversity: float | None = None,
    shards: int | None = None,
    index: str | None = None,
    final_fit: bool = True,
    **preparation: Any,
) -> RunResult:
    """Prepare, train, evaluate and export into `out`. Other keyword arguments are passed to `prepare`."""
    directory = resolve_path(out)
    # These are stored in the run's config, so that validation and the bundle use them too.
    evaluation_overrides = {"protocol": protocol, "seen": seen, "diversity": diversity}
    evaluation_settings = {
        f"evaluation.{name}": value for name, value in evaluation_overrides.items() if value is not None
    }
    config_factory = partial(build_config, model, recipe, flatten_settings(settings or {}) | evaluation_settings)
    config = config_factory()
    prepare_defaults = read_recipe(recipe).prepare.model_dump(exclude_none=True) if recipe else {}
    if required_split := config.get_protocol().split:
        prepare_defaults["split"] = required_split
    if preparation.get("split", prepare_defaults.get("split")) != prepare_defaults.get("split"):
        # The recipe's validation and test sizes apply only to the recipe's split.
        prepare_defaults = {name: value for name, value in prepare_defaults.items() if name == "min_events"}
    preparation = prepare_defaults | preparation
    job = Job(
        run=str(directory / "run"),
        train=True,
        final_fit=final_fit,
        evaluation_options=parse_evaluation_options(part=part),
    )
    LaunchOptions(nproc).check_launchable(config.tables, config.model.dim)
    IndexOptions(index, shards).check_width(config.model.dim)

    def prepare_and_start_run() -> PrepareResult:
        if not is_directory_available(directory) and not (directory / "dataset").is_dir():
            raise create_occupied_error(directory, "something else")
        existing_run = RunManifest.read_existing(directory / "run")
        check_export(directory / "bundle", existing_run.id if existing_run else None)
        prepared = prepare(log, str(directory / "dataset"), **preparation)
        print(describe_preparation(prepared), file=sys.stderr)
        _initialize_run(directory / "run", Dataset(prepared.dataset), config_factory)
        return prepared

    prepared = (
        DistributedContext.join_job(config.train.timeout)
        .create_process_group(LONG_TIMEOUT_SECONDS)
        .run_on_rank_zero(prepare_and_start_run, PrepareResult)
    )
    job_result = execute_job(job, LaunchOptions(nproc))
    assert job_result.trained
    exported = export(job.run, str(directory / "bundle"), shards=shards, index=index)
    evaluated_runs = [(Run.open(job.run), job_result.evaluated)]
    report_result = (
        DistributedContext.join_job()
        .create_process_group(LONG_TIMEOUT_SECONDS)
        .run_on_rank_zero(lambda: write_report(evaluated_runs, directory / "report.html"), ReportResult)
    )
    return RunResult(
        metrics=job_result.evaluated.metrics if job_result.evaluated else {},
        baseline=job_result.evaluated.baseline if job_result.evaluated else {},
        prepared=prepared,
        trained=job_result.trained,
        evaluated=job_result.evaluated,
        exported=exported,
        report=report_result.report,
    )


def demo(out: Path | str = "chronorec-demo", *, recipe: Path | str | None = "quick", **options: Any) -> DemoResult:
    """Call `run` on a synthetic shop log, and save a few users' events as `history.csv`, an input for `recommend`."""
    history_file = resolve_path(out) / "history.csv"
    with tempfile.TemporaryDirectory() as temp_directory:
        log = synth(Path(temp_directory, "shop.parquet")).log
        result = run(log, out, recipe=recipe, **options)
        write_sample_history(log, history_file)
    selection_metric = Run.open(result.trained.run).config.get_protocol().selection_metric
    return DemoResult(**dict(result), history=str(history_file), selection_metric=selection_metric)


def _initialize_run(
    directory: StoragePath, dataset: Dataset, config_factory: Callable[..., Config], warm_start_run: Run | None = None
) -> None:
    """Create or reopen the run in `directory`, with a config that is adapted to the dataset's statistics."""
    start_run(directory, dataset, config_factory(log=get_pinned_traits(directory, dataset)), warm_start_run)


def parse_evaluation_options(**options: object) -> EvaluationOptions:
    try:
        return EvaluationOptions.model_validate(options)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise UserError(
            f"--{first_error['loc'][0]} cannot be {first_error['input']!r}. {first_error['msg']}."
        ) from None
