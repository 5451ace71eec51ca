"""Evaluate a model on a held-out split partition, under any protocol."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.embeddings.tables import Tables
from chronorec.evaluation.bundle_adapter import BundleAdapter
from chronorec.evaluation.cases import EvaluationCases, compute_user_share, load_held_out_cases
from chronorec.evaluation.metrics import compute_bootstrap_intervals
from chronorec.evaluation.protocols import Protocol
from chronorec.evaluation.slices import SliceAggregator, Slices
from chronorec.events.dataset.reader import Dataset
from chronorec.events.dataset.split import SplitPartition
from chronorec.events.errors import UserError
from chronorec.events.jagged import Doubles, mark_run_starts
from chronorec.events.storage.records import Record
from chronorec.models.base import Model
from chronorec.serving.inference.policy import RankingPolicy

_MAX_CACHED_EVENTS = 2**21  # history events of one rank's cases


class EvaluationConfig(Record):
    protocol: str | None = None  # default: "full" for a retriever, "sampled" for a ranker
    seen: Literal["auto", "drop", "keep"] = "auto"
    diversity: NonNegativeFloat = 0.0
    cutoffs: list[Annotated[int, Field(gt=0, le=10_000)]] = Field(default_factory=list)  # empty: the protocol's cutoffs
    # A larger partition is evaluated on a seeded sample of users who have about this many events in it.
    max_events: PositiveInt = 100_000
    max_events_in_training: PositiveInt = 25_000


@dataclass(frozen=True)
class EvaluationSpec:
    """Evaluation inputs: dataset, split partition, protocol, ranking policy, cutoffs and event limit."""

    dataset: Dataset
    part: SplitPartition
    protocol: Protocol
    policy: RankingPolicy
    cutoffs: Sequence[int]
    max_events: int
    is_detailed: bool  # also compute confidence intervals and slices
    score_from: int = 0  # cases before this time are skipped, since the weights may have been trained on them
    _case_cache: dict[object, list[EvaluationCases]] = field(default_factory=dict, compare=False, repr=False)

    def load_cases(self, ranks: DistributedContext) -> Iterable[EvaluationCases]:
        """Yield this rank's cases. Loading scans the dataset, so up to `_MAX_CACHED_EVENTS` events are cached."""
        user_share = compute_user_share(self.dataset, self.part, self.max_events)
        cache_key = (self.part, self.protocol.select_cases, user_share, self.score_from, ranks.rank, ranks.size)
        if cache_key in self._case_cache:
            yield from self._case_cache[cache_key]
            return
        cached_batches, event_count = list[EvaluationCases](), 0
        for batch in load_held_out_cases(
            self.dataset, self.part, self.protocol.select_cases, user_share, ranks, self.score_from
        ):
            event_count += len(batch.requests.events)
            cached_batches = [*cached_batches, batch] if event_count <= _MAX_CACHED_EVENTS else []
            yield batch
        if event_count <= _MAX_CACHED_EVENTS:
            self._case_cache[cache_key] = cached_batches


class EvaluationMetrics(Record):
    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    slices: Slices  # of the protocol's selection metric
    users: int
    cases: int
    sampled_user_share: float
    no_history_share: float  # fraction of all cases; they are not scored
    untrained_target_share: float  # fraction of the targets of cases with a history; they count as misses
    unposed_cases: int  # cases for which the protocol cannot sample time negatives; they are not scored
    short_lists: int  # cases for which the catalogue had too few items
    seconds: float


class NoEvaluationCasesError(UserError):
    """The split partition has no case that can be scored."""


class MetricSums(NamedTuple):
    """Per-user metric sums, gathered from all ranks. Users are sorted by row, so two models' sums are aligned."""

    cases: Doubles  # [users] case counts
    sums: dict[str, Doubles]  # [users] for each metric
    global_metrics: dict[str, float]
    totals: Counter[str]
    slices: Slices


def accumulate_metrics(
    model: Model,
    tables: Tables,
    spec: EvaluationSpec,
    ranks: DistributedContext,
    bundle_adapter: BundleAdapter | None = None,
) -> MetricSums:
    """Sum each metric per user. Collective: every rank must call it."""
    dataset = spec.dataset
    evaluator = spec.protocol.evaluator_class(model, tables, dataset, spec.policy, spec.cutoffs, ranks, bundle_adapter)
    totals: Counter[str] = Counter()
    slice_aggregator = SliceAggregator(dataset)
    user_rows = []  # per user: the user row, the case count and the sum of each metric
    for cases in ranks.iterate_in_lockstep(spec.load_cases(ranks), EvaluationCases.create_empty()):
        requests, targets, metrics, short_list_count, skipped_count = evaluator.evaluate_cases(cases)
        user_starts = np.flatnonzero(mark_run_starts(requests.users))
        sums = np.add.reduceat(np.column_stack([np.ones(len(requests)), *metrics.values()]), user_starts)
        user_rows.append(np.column_stack([requests.users[user_starts], sums]))
        if spec.is_detailed and spec.protocol.selection_metric in metrics:
            slice_aggregator.add_cases(requests, targets, metrics[spec.protocol.selection_metric])
        totals.update(
            with_history=len(cases.requests),
            no_history=cases.no_history_count,
            targets=len(cases.targets),
            untrained=int((dataset.item_counts[cases.target_items] == 0).sum()),
            short=short_list_count,
            skipped=skipped_count,
        )
    totals = sum(ranks.gather_values(totals, Counter[str]), Counter())
    user_totals = ranks.concatenate_arrays(np.concatenate(user_rows))
    if not len(user_totals) and spec.score_from:
        raise NoEvaluationCasesError(
            f"The {spec.part.name.lower()} part of {dataset.directory} has no case from "
            f"{dataset.manifest.format_time(spec.score_from)} on, and the weights of this run's --warm-start "
            "may have learnt earlier ones. Append newer events, or warm-start from a run that held them out."
        )
    if not len(user_totals):
        requirement = "an idle hour before it" if totals["skipped"] else "a known history"
        raise NoEvaluationCasesError(
            f"The {spec.part.name.lower()} part of {dataset.directory} has no case with {requirement} to score. "
            "Prepare it with another --split, or with a larger part."
        )
    _, case_counts, *metric_columns = user_totals[user_totals[:, 0].argsort()].T.copy()
    return MetricSums(
        case_counts,
        dict(zip(metrics, metric_columns, strict=True)),
        evaluator.compute_global_metrics(),
        totals,
        slice_aggregator.compute_means(ranks),
    )


def score_model(
    model: Model,
    tables: Tables,
    spec: EvaluationSpec,
    ranks: DistributedContext,
    bundle_adapter: BundleAdapter | None = None,
) -> EvaluationMetrics:
    """Return the metrics of `model` under `spec`. Collective: every rank must call it, and gets the same result."""
    start_time = time.perf_counter()
    case_counts, sums, global_metrics, totals, slices = accumulate_metrics(model, tables, spec, ranks, bundle_adapter)
    interval_bounds = (
        compute_bootstrap_intervals(np.column_stack(list(sums.values())), case_counts).tolist()
        if spec.is_detailed
        else []
    )
    return EvaluationMetrics(
        metrics={name: values.sum() / case_counts.sum() for name, values in sums.items()} | global_metrics,
        intervals=dict(zip(sums, interval_bounds, strict=False)),
        slices=slices,
        users=len(case_counts),
        cases=int(case_counts.sum()),
        sampled_user_share=compute_user_share(spec.dataset, spec.part, spec.max_events),
        no_history_share=totals["no_history"] / (totals["no_history"] + totals["with_history"]),
        untrained_target_share=totals["untrained"] / totals["targets"],
        unposed_cases=totals["skipped"],
        short_lists=totals["short"],
        seconds=time.perf_counter() - start_time,
    )
