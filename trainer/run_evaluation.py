"""Evaluate a run's measured weights: the best on validation, and never trained on held-out events."""

from contextlib import suppress
from typing import Literal

from chronorec.embeddings.backends.factory import build_tables
from chronorec.embeddings.backends.local import LocalTables
from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.embeddings.tables import Tables, TablesConfig
from chronorec.evaluation.bundle_adapter import BundleAdapter, detect_data_leakage
from chronorec.evaluation.evaluator import EvaluationMetrics, EvaluationSpec, score_model
from chronorec.evaluation.slices import Slices
from chronorec.events.dataset.reader import SeenItemRule
from chronorec.events.dataset.split import SplitKind, SplitPartition
from chronorec.events.errors import AccessDeniedError, UserError
from chronorec.events.storage.paths import resolve_path
from chronorec.events.storage.records import Record
from chronorec.models.base import Catalogue, Model, ModelConfig
from chronorec.models.baselines.popularity import Popularity
from chronorec.models.registry import build_model
from chronorec.serving.bundle.index_builder import IndexOptions
from chronorec.serving.bundle.loader import Bundle
from chronorec.serving.pipeline.top_k import TopKPipeline
from chronorec.serving.registry.client import load
from chronorec.trainer.run.checkpoints import CheckpointStore
from chronorec.trainer.run.directory import Run
from chronorec.trainer.run.metric_log import MetricPoint, write_points
from chronorec.trainer.run_export import build_measured_bundle
from chronorec.trainer.step.data_parallel import get_tower_state
from chronorec.trainer.tracking.mlflow_tracker import create_tracker


class EvaluationOptions(Record):
    """Options of one evaluation. A field that is None defaults to the run's setting."""

    part: Literal["validation", "test"] = "test"
    protocol: str | None = None
    seen: SeenItemRule | None = None
    diversity: float | None = None
    rerank: str | None = None  # a ranker's run or bundle


class EvaluateResult(EvaluationMetrics):
    model: str
    step: int
    part: str
    protocol: str
    candidates: str  # the candidate set among which the protocol ranks each target
    split: SplitKind
    seen: SeenItemRule
    diversity: float
    repeat_share: float
    baseline_name: str
    baseline: dict[str, float]
    baseline_slices: Slices


def load_measured_model(run: Run, ranks: DistributedContext) -> tuple[Model, Tables, int]:
    config, checkpoints = run.config, CheckpointStore(run.directory)
    step = ranks.run_on_rank_zero(checkpoints.get_measured_step, int)
    model = build_model(config.model, run.manifest.catalogue).to(ranks.device)
    # TorchRec does not speed up inference in one CPU process, and SGD allocates no optimizer state.
    backend = "local" if ranks.size == 1 and ranks.device.type == "cpu" else "auto"
    tables = build_tables(model.tables(), config.model.dim, TablesConfig(backend=backend, optimizer="sgd"), 0, ranks)
    ranks.run_on_all_ranks(
        lambda: checkpoints.open_step(step).load_into({**get_tower_state(model), **tables.get_state()})
    )
    return model, tables, step


def build_baseline(spec: EvaluationSpec, ranks: DistributedContext) -> tuple[Popularity, Tables]:
    baseline = spec.protocol.baseline(ModelConfig(max_length=1), Catalogue.from_dataset(spec.dataset)).to(ranks.device)
    baseline.fit(spec.dataset)
    return baseline, LocalTables({}, {}, ranks.device)


def _load_reranker(source: str, spec: EvaluationSpec) -> Bundle:
    """Load the ranker at `source`: a bundle, a registry URI, or a run (whose measured weights are used)."""
    is_run = not source.startswith("models:") and (resolve_path(source) / "checkpoints").exists()
    ranker = build_measured_bundle(Run.open(source)) if is_run else load(source).bundle
    if not spec.protocol.ranks_catalogue:
        raise UserError(
            f"--rerank needs a retriever and a protocol that ranks the catalogue, not {spec.protocol.name}."
        )
    if leakage := detect_data_leakage(ranker.manifest, spec.dataset, spec.part, spec.score_from):
        raise UserError(
            f"{source} cannot be scored fairly: {leakage}. Pass --rerank a ranker's run trained on this dataset."
        )
    return ranker


def evaluate_run(run: Run, evaluation_options: EvaluationOptions, ranks: DistributedContext) -> EvaluateResult:
    """Evaluate `run` and the protocol's baseline on the same cases, with the same ranking policy."""
    dataset, policy = (
        run.dataset,
        run.get_policy(evaluation_options.seen, evaluation_options.diversity, evaluation_options.protocol),
    )
    spec = run.create_evaluation_spec(
        SplitPartition[evaluation_options.part.upper()], evaluation_options.protocol, policy
    )
    name = run.config.model.name
    if evaluation_options.rerank:
        ranker, retriever = (
            _load_reranker(evaluation_options.rerank, spec),
            build_measured_bundle(run, IndexOptions("Flat")),
        )
        step, name = retriever.manifest.step, f"{name}+{ranker.manifest.model.name}"
        adapter = BundleAdapter(TopKPipeline(retriever, policy, ranker).copy_to_gpu(), dataset)
        scores = score_model(retriever.model, retriever.tables, spec, ranks, adapter)
    else:
        model, tables, step = load_measured_model(run, ranks)
        scores = score_model(model, tables, spec, ranks)
    baseline, baseline_tables = build_baseline(spec, ranks)
    baseline_scores = score_model(baseline, baseline_tables, spec, ranks)
    result = EvaluateResult(
        **scores.model_dump(),
        baseline=baseline_scores.metrics,
        baseline_slices=baseline_scores.slices,
        baseline_name=baseline.label,
        model=name,
        step=step,
        part=evaluation_options.part,
        protocol=spec.protocol.name,
        candidates=spec.protocol.candidates,
        split=dataset.manifest.split.kind,
        seen=policy.seen,
        diversity=spec.policy.diversity,
        repeat_share=dataset.manifest.repeat_share,
    )
    ranks.run_on_rank_zero(lambda: _log_evaluation(run, result))
    return result


def _log_evaluation(run: Run, result: EvaluateResult) -> None:
    protocol = f"{result.part}/{result.protocol}/seen-{result.seen}"
    protocol += f"/diversity-{result.diversity:f}" if result.diversity else ""
    protocol += "/reranked" if result.model != run.config.model.name else ""
    points = [
        MetricPoint.create_now(f"{prefix}/{name}", value, result.step)
        for prefix, metrics in ((protocol, result.metrics), (f"baseline/{protocol}", result.baseline))
        for name, value in metrics.items()
    ]
    with suppress(PermissionError, AccessDeniedError):  # a read-only run can still be evaluated
        write_points(run.directory, f"scores-{protocol.replace('/', '-')}", points)
    create_tracker(run).close()
