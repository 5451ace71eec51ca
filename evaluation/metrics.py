"""Per-case ranking metrics, and bootstrap confidence intervals of their means."""

from collections.abc import Sequence

import numpy as np

from chronorec.events.jagged import Doubles, Floats, Ints, Mask, encode_descending, encode_pairs
from chronorec.serving.inference.policy import count_previous_equals

_RESAMPLE_COUNT = 400


def compute_list_metrics(hits: Mask, target_counts: Ints, cutoffs: Sequence[int]) -> dict[str, Doubles]:
    """Return per-case metrics. `hits[i, r]` is true if position r of list i holds one of its distinct targets."""
    discounts = 1 / np.log2(np.arange(hits.shape[1]) + 2)
    ideal_dcg = np.cumsum(discounts)
    first_hit_ranks = hits.argmax(1) + 1
    metrics = {}
    for k in cutoffs:
        hit_counts = hits[:, :k].sum(1)
        metrics[f"hr@{k}"] = (hit_counts > 0) * 1.0
        metrics[f"ndcg@{k}"] = hits[:, :k] @ discounts[:k] / ideal_dcg[np.minimum(target_counts, k) - 1]
        metrics[f"recall@{k}"] = hit_counts / target_counts
        metrics[f"mrr@{k}"] = (hit_counts > 0) / first_hit_ranks
    return metrics


def compute_target_ranks(scores: Floats) -> Ints:
    """Return the 1-based rank of column 0 in each row of `scores`. It ranks last among equal scores."""
    return (scores >= scores[:, :1]).sum(1)


def compute_rank_metrics(target_ranks: Ints, cutoffs: Sequence[int]) -> dict[str, Doubles]:
    """Return per-case metrics from the 1-based rank of a single target among sampled candidates."""
    metrics = {"mrr": np.reciprocal(target_ranks, dtype=np.float64)}
    for k in cutoffs:
        metrics |= {f"hr@{k}": (target_ranks <= k) * 1.0, f"ndcg@{k}": (target_ranks <= k) / np.log2(target_ranks + 1)}
    return metrics


def compute_auc_terms(scores: Floats, groups: Ints) -> Doubles:
    """Return, for column 0 of each row, the fraction of its group's negatives with a lower score. A tie counts 0.5.

    The mean over a group is its AUC. The negatives are the finite scores in the other columns.
    """
    keys = encode_pairs(groups[:, None], encode_descending(scores))
    negatives = np.sort(keys[:, 1:][np.isfinite(scores[:, 1:])])
    starts, ends = (np.searchsorted(negatives, encode_pairs(group, 0 * group)) for group in (groups, groups + 1))
    midpoints = (np.searchsorted(negatives, keys[:, 0], "left") + np.searchsorted(negatives, keys[:, 0], "right")) / 2
    return np.where(ends > starts, (ends - midpoints) / np.maximum(ends - starts, 1), 0.5)


def compute_category_diversity(categories: Ints, is_valid: Mask) -> Doubles:
    """Return the fraction of item pairs in each list whose categories differ. Category 0 (none) differs from all."""
    equal_pair_counts = (count_previous_equals(categories) * (is_valid & (categories > 0))).sum(1)
    list_lengths = is_valid.sum(1)
    return 1 - equal_pair_counts / np.maximum(list_lengths * (list_lengths - 1) / 2, 1)


def compute_bootstrap_intervals(sums: Doubles, case_counts: Doubles) -> Doubles:
    """Return [metrics, 2] 95% confidence intervals of the means over cases, from [users, metrics] `sums`.

    Users are resampled rather than cases, because the cases of one user are correlated.
    """
    rng = np.random.default_rng(0)
    means = []
    for _ in range(_RESAMPLE_COUNT):
        user_weights = np.bincount(
            rng.integers(len(case_counts), size=len(case_counts)), minlength=len(case_counts)
        ).astype(float)
        means.append(user_weights @ sums / (user_weights @ case_counts))
    return np.quantile(means, [0.025, 0.975], axis=0).T
