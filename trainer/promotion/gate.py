"""Decide whether a run may replace the champion, by evaluating the measured weights of both on the same cases."""

from collections.abc import Mapping
from dataclasses import replace

from chronorec.embeddings.distributed.devices import get_local_device
from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.evaluation.bundle_adapter import BundleAdapter, detect_data_leakage
from chronorec.evaluation.evaluator import MetricSums, NoEvaluationCasesError, accumulate_metrics
from chronorec.evaluation.metrics import compute_bootstrap_intervals
from chronorec.events.dataset.split import SplitPartition
from chronorec.events.storage.records import Record
from chronorec.serving.bundle.loader import Bundle
from chronorec.serving.pipeline.top_k import TopKPipeline
from chronorec.trainer.run.directory import Run
from chronorec.trainer.run_evaluation import build_baseline


class Comparison(Record):
    candidate: float
    rival: float
    interval: tuple[float, float]  # 95% bootstrap interval of `candidate - rival`, resampling users


class GateResult(Record):
    passed: bool
    reason: str
    metric: str
    comparisons: dict[str, Comparison]


def evaluate_promotion_gate(run: Run, candidate: Bundle, incumbents: Mapping[str, Bundle]) -> GateResult:
    """Compare `candidate` with the protocol's baseline and with `incumbents`, which maps aliases to bundles."""
    spec = run.create_evaluation_spec(SplitPartition.TEST, None, run.get_policy())
    spec = replace(spec, cutoffs=[spec.protocol.selection_cutoff], is_detailed=False)
    metric, comparisons = spec.protocol.selection_metric, dict[str, Comparison]()

    def create_result(passed: bool, reason: str) -> GateResult:
        return GateResult(passed=passed, reason=reason, metric=metric, comparisons=comparisons)

    def evaluate_bundle(bundle: Bundle) -> MetricSums:
        adapter = BundleAdapter(TopKPipeline(bundle, bundle.manifest.policy).copy_to_gpu(), spec.dataset)
        return accumulate_metrics(bundle.model, bundle.tables, spec, DistributedContext(), adapter)

    def compare_with_candidate(other_sums: MetricSums) -> Comparison:
        differences, case_counts = candidate_sums.sums[metric] - other_sums.sums[metric], candidate_sums.cases
        low, high = compute_bootstrap_intervals(differences[:, None], case_counts)[0]
        candidate_score, other_score = (
            sums.sums[metric].sum() / case_counts.sum() for sums in (candidate_sums, other_sums)
        )
        return Comparison(candidate=candidate_score, rival=other_score, interval=(low, high))

    try:
        candidate_sums = evaluate_bundle(candidate)
    except NoEvaluationCasesError:
        return create_result(False, "No fair comparison exists: the run's dataset has no test case to score.")
    baseline, baseline_tables = build_baseline(spec, DistributedContext(device=get_local_device()))
    baseline_comparison = comparisons[baseline.label] = compare_with_candidate(
        accumulate_metrics(baseline, baseline_tables, spec, DistributedContext())
    )
    incomparable_reasons = {
        alias: _get_incomparable_reason(run, candidate, incumbent) for alias, incumbent in incumbents.items()
    }
    comparisons |= {
        alias: compare_with_candidate(evaluate_bundle(incumbent))
        for alias, incumbent in incumbents.items()
        if not incomparable_reasons[alias]
    }
    if baseline_comparison.candidate <= baseline_comparison.rival:
        return create_result(False, f"It does not beat {baseline.label}.")
    for alias, reason in incomparable_reasons.items():
        if reason:
            return create_result(False, f"No fair comparison with the {alias} exists: {reason}.")
        if comparisons[alias].interval[1] < 0:
            return create_result(False, f"It is clearly worse than the {alias}.")
    suffix = f", and is not clearly worse than the {' or the '.join(incumbents)}" if incumbents else ""
    return create_result(True, f"It beats {baseline.label}{suffix}.")


def _get_incomparable_reason(run: Run, candidate: Bundle, incumbent: Bundle) -> str | None:
    if bool(candidate.retrieval) != bool(incumbent.retrieval):
        return "one is a retriever and the other a ranker"
    popular_ids = candidate.items.get_ids(candidate.rows_by_popularity[:10_000]).to_pylist()
    if not (incumbent.items.find_rows(popular_ids) >= 0).any():
        return "the two have none of this log's main items in common"
    return detect_data_leakage(incumbent.manifest, run.dataset, SplitPartition.TEST, run.score_from)
