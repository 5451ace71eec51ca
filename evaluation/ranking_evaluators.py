"""Compute metrics for cases by ranking either the full catalogue or a target among sampled negatives."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.embeddings.index import NO_ITEM
from chronorec.embeddings.tables import Tables
from chronorec.evaluation.bundle_adapter import BundleAdapter
from chronorec.evaluation.cases import EvaluationCases
from chronorec.evaluation.metrics import (
    compute_auc_terms,
    compute_category_diversity,
    compute_list_metrics,
    compute_rank_metrics,
    compute_target_ranks,
)
from chronorec.events.dataset.reader import Dataset
from chronorec.events.jagged import (
    DAY,
    HOUR,
    Doubles,
    Floats,
    Ints,
    Requests,
    encode_pairs,
    hash_to_uniform,
    mark_run_starts,
)
from chronorec.events.loader.time_negatives import sample_time_negatives
from chronorec.models.base import Model, Retriever
from chronorec.serving.inference.policy import RankingPolicy, count_previous_equals
from chronorec.serving.inference.retrieval import Retrieval
from chronorec.serving.inference.scoring import compute_candidate_scores

_NEGATIVE_SEED = 0x5A3F  # independent of the run's seed, so that every model gets the same negatives
_MAX_SAMPLING_ATTEMPTS = 40
_TIMING_SPAN = 182 * DAY
_TIMING_CASES_PER_BATCH = 2048


class CaseMetrics(NamedTuple):
    """Metrics with one row per ranked list, grouped by user."""

    requests: Requests
    targets: Ints  # the first target of each list, or `NO_ITEM`
    metrics: dict[str, Doubles]
    short_list_count: int = 0
    skipped_count: int = 0  # cases for which the protocol cannot sample time negatives


class RankingEvaluator(ABC):
    """Base class of the evaluators. Every method is a collective: all ranks must call it."""

    def __init__(
        self,
        model: Model,
        tables: Tables,
        dataset: Dataset,
        policy: RankingPolicy,
        cutoffs: Sequence[int],
        ranks: DistributedContext,
        bundle_adapter: BundleAdapter | None = None,
    ) -> None:
        """If `bundle_adapter` is given, it scores the requests instead of `model`, matching by external id."""
        self.bundle_adapter = bundle_adapter
        self.model, self.tables, self.dataset = model.eval(), tables, dataset
        self.policy, self.cutoffs, self.ranks = policy, cutoffs, ranks
        self.initialize_state()

    @abstractmethod
    def initialize_state(self) -> None: ...

    @abstractmethod
    def evaluate_cases(self, cases: EvaluationCases) -> CaseMetrics: ...

    def compute_global_metrics(self) -> dict[str, float]:
        """Return the metrics that are not means over all cases."""
        return {}


class FullRankingEvaluator(RankingEvaluator):
    def initialize_state(self) -> None:
        if not self.bundle_adapter:
            assert isinstance(self.model, Retriever)
            self.retrieval = Retrieval.build_from_model(self.model, self.tables, self.dataset.trained_items, self.ranks)
        self.categories = self.dataset.read_item_categories()
        self.best_positions = np.full(len(self.categories), max(self.cutoffs), dtype=np.int16)

    def compute_top_k(self, requests: Requests, top: int) -> Ints:
        if self.bundle_adapter:
            return self.bundle_adapter.compute_top_k(requests, top)
        return self.policy.select_items(self.retrieval.find_top_items, requests, top, self.categories)[1]

    def evaluate_cases(self, cases: EvaluationCases) -> CaseMetrics:
        items = self.compute_top_k(cases.requests, max(self.cutoffs))
        hits = np.isin(encode_pairs(np.arange(len(items))[:, None], items), cases.targets)
        metrics = compute_list_metrics(hits, np.bincount(cases.target_cases, minlength=len(items)), self.cutoffs)
        is_valid = items != NO_ITEM
        if self.dataset.manifest.category_rows > 1:
            categories = self.categories[items]
            metrics |= {
                f"diversity@{k}": compute_category_diversity(categories[:, :k], is_valid[:, :k]) for k in self.cutoffs
            }
        np.minimum.at(self.best_positions, items[is_valid], np.nonzero(is_valid)[1].astype(np.int16))
        return CaseMetrics(
            cases.requests,
            cases.target_items[mark_run_starts(cases.target_cases)],
            metrics,
            short_list_count=int((~is_valid[:, -1]).sum()),
        )

    def compute_global_metrics(self) -> dict[str, float]:
        recommended_items = {
            k: self.ranks.concatenate_arrays(np.flatnonzero(self.best_positions < k)) for k in self.cutoffs
        }
        return {
            f"coverage@{k}": len(np.unique(items)) / len(self.dataset.trained_items)
            for k, items in recommended_items.items()
        }


class SampledRankingEvaluator(RankingEvaluator):
    """Rank each target separately among distinct, uniformly sampled negatives."""

    negative_count = 100

    def initialize_state(self) -> None:
        self.cumulative_weights = np.arange(1, len(self.dataset.trained_items) + 1)  # uniform sampling
        self.excludes_seen = self.policy.seen == "drop"

    def evaluate_cases(self, cases: EvaluationCases) -> CaseMetrics:
        requests, candidates = self.sample_candidates(cases)
        return self.compute_case_metrics(requests, candidates, self.score_candidates(requests, candidates))

    def compute_case_metrics(self, requests: Requests, candidates: Ints, scores: Floats) -> CaseMetrics:
        short_list_count = int((candidates[:, 1:] == NO_ITEM).any(1).sum())
        return CaseMetrics(
            requests,
            candidates[:, 0],
            compute_rank_metrics(compute_target_ranks(scores), self.cutoffs),
            short_list_count,
        )

    def score_candidates(self, requests: Requests, candidates: Ints) -> Floats:
        if self.bundle_adapter:
            return self.bundle_adapter.score_candidates(requests, candidates)
        return compute_candidate_scores(self.model, self.tables, requests, candidates, self.ranks)

    def sample_candidates(self, cases: EvaluationCases) -> tuple[Requests, Ints]:
        """Return one request per target, and its candidates with the target first (`NO_ITEM` if it is untrained)."""
        requests, targets = cases.requests[cases.target_cases], cases.target_items
        negatives = np.full((len(requests), self.negative_count), NO_ITEM)
        keys = compute_case_keys(requests, targets)
        for attempt in range(_MAX_SAMPLING_ATTEMPTS):  # if the catalogue is too small, some entries stay `NO_ITEM`
            incomplete_rows = np.flatnonzero((negatives == NO_ITEM).any(1))
            quantiles = hash_to_uniform(
                keys[incomplete_rows, None] + np.arange(self.negative_count), _NEGATIVE_SEED + attempt
            )
            sampled_items = self.dataset.trained_items[
                np.searchsorted(self.cumulative_weights, quantiles * self.cumulative_weights[-1], "right")
            ]
            sampled_items = np.where(negatives[incomplete_rows] == NO_ITEM, sampled_items, negatives[incomplete_rows])
            is_rejected = np.isin(encode_pairs(cases.target_cases[incomplete_rows, None], sampled_items), cases.targets)
            if self.excludes_seen and len(incomplete_rows):
                is_rejected |= requests[incomplete_rows].mark_seen_items(sampled_items)
            negatives[incomplete_rows] = np.where(
                is_rejected | (count_previous_equals(sampled_items) > 0), NO_ITEM, sampled_items
            )
        return requests, np.column_stack([np.where(self.dataset.item_counts[targets] > 0, targets, NO_ITEM), negatives])


def compute_case_keys(requests: Requests, targets: Ints) -> Ints:
    """Return a hash of each request's user, time and target, independent of the process that holds it."""
    user_target_hashes = (hash_to_uniform(encode_pairs(requests.users, targets), _NEGATIVE_SEED) * 2**53).astype(
        np.int64
    )
    return (hash_to_uniform(user_target_hashes ^ requests.times, _NEGATIVE_SEED) * 2**53).astype(np.int64)


class PopularitySampledEvaluator(SampledRankingEvaluator):
    """SURGE's protocol: negatives are sampled by popularity, and may occur in the history."""

    negative_count = 99

    def initialize_state(self) -> None:
        self.cumulative_weights = np.cumsum(self.dataset.item_counts[self.dataset.trained_items])
        self.excludes_seen = self.policy.seen == "drop"
        self.scores: list[Floats] = []

    def compute_case_metrics(self, requests: Requests, candidates: Ints, scores: Floats) -> CaseMetrics:
        self.scores.append(scores)
        case_metrics = super().compute_case_metrics(requests, candidates, scores)
        # The mean of these terms over cases is the mean of the per-user AUCs, weighted by case count.
        return case_metrics._replace(metrics={"gauc": compute_auc_terms(scores, requests.users)} | case_metrics.metrics)

    def compute_global_metrics(self) -> dict[str, float]:
        scores = self.ranks.concatenate_arrays(np.concatenate(self.scores))
        return {"auc": float(compute_auc_terms(scores, np.zeros(len(scores), dtype=np.int64)).mean())}


class ItemTimingEvaluator(SampledRankingEvaluator):
    """TimelyRec's protocol: also rank the target and the negatives at idle times in the preceding `_TIMING_SPAN`."""

    def initialize_state(self) -> None:
        super().initialize_state()
        self.burst_start_ranks: list[Ints] = []

    def evaluate_cases(self, cases: EvaluationCases) -> CaseMetrics:
        requests, candidates = self.sample_candidates(cases)
        events, is_daily = requests.events, self.dataset.manifest.is_daily
        earliest_times = np.maximum(requests.times - _TIMING_SPAN, events.times[requests.starts])
        # Evenly spaced quantiles give distinct times wherever there are enough idle ones.
        offsets = hash_to_uniform(compute_case_keys(requests, cases.target_items), _NEGATIVE_SEED - 1)
        quantiles = (offsets[:, None] + np.arange(self.negative_count)) / self.negative_count
        negative_times, ends, has_negatives = sample_time_negatives(
            events, requests.starts, earliest_times, requests.times, quantiles, is_daily
        )
        requests, candidates, negative_times, ends = (
            requests[has_negatives],
            candidates[has_negatives],
            negative_times[has_negatives],
            ends[has_negatives],
        )

        scores = np.empty((len(requests), 1 + 3 * self.negative_count), dtype=np.float32)
        scores[:, : 1 + self.negative_count] = self.score_candidates(requests, candidates)
        chunks = np.array_split(np.arange(len(requests)), len(requests) // _TIMING_CASES_PER_BATCH + 1)
        for chunk in self.ranks.iterate_in_lockstep(chunks, placeholder=chunks[0][:0]):
            idle_requests = replace(
                requests[chunk.repeat(self.negative_count)],
                ends=ends[chunk].ravel(),
                times=negative_times[chunk].ravel(),
            )
            pairs = np.column_stack([candidates[chunk, 0].repeat(self.negative_count), candidates[chunk, 1:].ravel()])
            scores[chunk, 1 + self.negative_count :] = self.score_candidates(idle_requests, pairs).reshape(
                -1, 2 * self.negative_count
            )

        starts_burst = requests.times - events.times[requests.ends - 1] > HOUR
        self.burst_start_ranks.append(compute_target_ranks(scores)[starts_burst])
        return self.compute_case_metrics(requests, candidates, scores)._replace(
            skipped_count=int((~has_negatives).sum())
        )

    def compute_global_metrics(self) -> dict[str, float]:
        """Return the metrics of targets that start a burst. Within a burst, recency alone mostly predicts the time."""
        target_ranks = self.ranks.concatenate_arrays(np.concatenate(self.burst_start_ranks))
        metrics = compute_rank_metrics(target_ranks, self.cutoffs).items() if len(target_ranks) else ()
        return {f"opening/{name}": float(values.mean()) for name, values in metrics}
