"""The contrastive loss between two augmented views of each history."""

import torch
import torch.nn.functional as F
from torch import Tensor

from chronorec.events.batch import Histories
from chronorec.models.augmentation.augmenter import AugmentConfig
from chronorec.models.layers import compute_history_means
from chronorec.models.losses.functional import MASKED_LOGIT


def compute_contrastive_loss(states: Tensor, views: Histories, config: AugmentConfig) -> Tensor:
    """Return the mean InfoNCE loss from [T, d] `states`.

    A view's positive is the other view of its history. Its negatives are the remaining views on this rank.
    """
    if config.pooling == "mean":
        pooled = F.normalize(compute_history_means(states, views), dim=1)
    else:  # right-aligned, as with left padding
        padded = states.new_zeros(len(views), views.padded_length or int(views.lengths.max()), states.shape[1])
        pooled = padded.index_put((views.owners, views.ages), states).flatten(1)
    indexes = torch.arange(len(views), device=states.device)
    is_masked = indexes[:, None] == indexes
    if views.is_real is not None:
        is_masked = is_masked | ~views.is_real
    logits = (pooled @ pooled.T / config.temperature).masked_fill(is_masked, MASKED_LOGIT)
    losses = F.cross_entropy(logits, indexes ^ 1, reduction="none")
    return views.sum_real(losses) / views.sum_real(torch.ones_like(losses)).clamp(min=1)
