"""Sample the negatives of each step."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.events.jagged import Ints
from chronorec.models.hashing import hash_counters, scale_to_unit_interval
from chronorec.models.losses.functional import MASKED_LOGIT, NegativeSamples
from chronorec.trainer.config import LossConfig

_PER_TARGET_POOL_SIZE = 4096  # size of the pool from which per-target negatives are drawn
_NEGATIVES_STREAM = 0x4E47  # separates this random stream from others with the same seed


class StepCounters(NamedTuple):
    """Scalars stored on the device, so that a CUDA graph does not capture them as constants."""

    step: Tensor
    target_offset: Tensor  # of this rank's targets in the global batch
    target_count: Tensor  # of this rank, excluding padding
    total_target_count: Tensor


class NegativeSampler:
    """Samples negatives for the global batch by hashing the seed and the step.

    The result is the same at any world size, on any device, and with or without padding. Ranks exchange only ids:
    each rank looks up the rows, and the tables reduce the gradients.
    """

    def __init__(
        self, config: LossConfig, item_counts: Ints, seed: int, ranks: DistributedContext, per_target: bool = False
    ) -> None:
        self.config, self.ranks, self.per_target = config, ranks, per_target
        self.negative_count = config.get_negative_count(per_target)
        self.pool_size = _PER_TARGET_POOL_SIZE if per_target else self.negative_count
        self.in_batch_size = round(self.pool_size * (1 - config.uniform_share)) if config.sampling == "mixed" else 0
        items, probabilities = np.flatnonzero(item_counts), np.maximum(item_counts, 1) / item_counts.sum()
        if config.sampling == "log-uniform" and config.kind != "full-softmax":
            items = items[np.argsort(-item_counts[items], kind="stable")]
            probabilities[items] = np.log1p(1 / np.arange(1, len(items) + 1)) / np.log(len(items) + 1)
        self.items = torch.from_numpy(items).to(ranks.device)
        # Each item's probability in an in-batch or log-uniform draw.
        self.probabilities = torch.from_numpy(probabilities).to(ranks.device, torch.float32)
        self.key = torch.tensor(np.random.default_rng([seed, _NEGATIVES_STREAM]).integers(2**62), device=ranks.device)
        self.indexes = torch.arange(self.pool_size, device=ranks.device)

    def draw_negatives(self, targets: Tensor, counters: StepCounters, static_shapes: bool = False) -> NegativeSamples:
        """Sample negatives for this rank's `targets`. `static_shapes` keeps duplicates. This is a collective."""
        if self.config.kind == "full-softmax":
            zeros = self.probabilities.new_zeros
            return NegativeSamples(self.items, zeros(len(self.items)), zeros(len(targets)))
        key = hash_counters(self.key, counters.step)
        pool, in_batch_count = self._draw_pool(targets, counters, hash_counters(key, self.indexes))
        if self.per_target:
            first_counter = self.pool_size + counters.target_offset * self.negative_count
            hashes = hash_counters(
                key + first_counter, torch.arange(len(targets) * self.negative_count, device=targets.device)
            )
            items, log_counts = (
                pool[hashes.view(-1, self.negative_count) % self.pool_size],
                self.probabilities.new_zeros(()),
            )
        else:
            is_unused = (self.indexes >= in_batch_count) & (self.indexes < self.in_batch_size)
            if static_shapes:
                items, log_counts = pool, is_unused * MASKED_LOGIT
            else:
                items, counts = pool[~is_unused].unique(return_counts=True)
                log_counts = counts.log()
        corrections = log_counts - self._compute_log_q(items, in_batch_count)
        return NegativeSamples(items, corrections, -self._compute_log_q(targets, in_batch_count), not static_shapes)

    def _draw_pool(self, targets: Tensor, counters: StepCounters, hashes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pool, and the number of its first `in_batch_size` entries that are used."""
        in_batch_size, total_target_count = self.in_batch_size, counters.total_target_count
        in_batch_count = (
            torch.full_like(total_target_count, in_batch_size)
            if self.per_target
            else total_target_count.clamp(max=in_batch_size)
        )
        if self.config.sampling == "log-uniform":
            popularity_ranks = (scale_to_unit_interval(hashes) * math.log(len(self.items) + 1)).exp().long() - 1
            return self.items[popularity_ranks.clamp(max=len(self.items) - 1)], in_batch_count
        uniform = self.items[hashes[in_batch_size:] % len(self.items)]
        if not in_batch_size:
            return uniform, in_batch_count
        # Systematic sampling: all targets are equally likely, and none repeats unless there are too few.
        indexes = (
            self.indexes[:in_batch_size] * total_target_count + hashes[0] % total_target_count
        ) // in_batch_count - counters.target_offset
        is_local = (indexes >= 0) & (indexes < counters.target_count)
        return torch.cat([self.ranks.sum_tensor(targets[indexes * is_local] * is_local), uniform]), in_batch_count

    def _compute_log_q(self, ids: Tensor, in_batch_count: Tensor) -> Tensor:
        """Return the log of each id's expected count in the pool."""
        if not self.config.logq:
            return self.probabilities.new_zeros(ids.shape)
        if self.config.sampling == "log-uniform":
            return (self.pool_size * self.probabilities[ids]).log()
        uniform_count = (self.pool_size - self.in_batch_size) / len(self.items)
        return (in_batch_count * self.probabilities[ids] + uniform_count).log()
