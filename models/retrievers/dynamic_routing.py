"""MIND (Li et al., CIKM 2019) and ComiRec-DR (Cen et al., KDD 2020): interests by dynamic routing."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from chronorec.embeddings.tables import Vectors, gather_rows
from chronorec.events.batch import Histories
from chronorec.models.attention import LengthGroups
from chronorec.models.base import Catalogue, Retriever
from chronorec.models.hashing import draw_uniform
from chronorec.models.kernels.onednn_matmul import Linear
from chronorec.models.layers import history_sums
from chronorec.models.retrievers.comirec_sa import InterestsConfig

_ROUTING_ITERATIONS = 3


def route_capsules(votes: Tensor, logits: Tensor, histories: Histories) -> Tensor:
    """Run dynamic routing: [T, K or 1, d], [T, K] -> [B, K, d]. Only the last iteration has a gradient."""

    def compute_capsules(votes: Tensor) -> Tensor:
        sums = history_sums(logits.softmax(1)[:, :, None] * votes, histories)
        norms = sums.norm(dim=2, keepdim=True)
        return sums * (norms / (1 + norms.square()))

    with torch.no_grad():
        for _ in range(_ROUTING_ITERATIONS - 1):
            logits = logits + (votes * gather_rows(compute_capsules(votes), histories.owners)).sum(2)
    return compute_capsules(votes)


class MIND(Retriever[InterestsConfig]):
    """Multiple interests from dynamic routing with random initial logits."""

    config_class = InterestsConfig
    static_shapes = True
    defaults: ClassVar = {"train.patience": 2}
    starts: Tensor

    def __init__(self, config: InterestsConfig, catalogue: Catalogue) -> None:
        super().__init__(config, catalogue)
        self.vote = Linear(config.dim, config.dim, bias=False)
        # Training resamples the initial routing logits. Inference uses this buffer, so it is deterministic.
        self.register_buffer("starts", torch.randn(config.max_length, config.interests).clamp(-2, 2))

    def queries(self, histories: Histories, vectors: Vectors) -> Tensor:
        logits = gather_rows(self.starts, histories.ages)
        votes = self.vote(vectors("item", histories.items))[:, None]
        if self.training:
            # Sample a clamped standard normal by the inverse CDF.
            logits = (2**0.5 * (2 * draw_uniform(logits) - 1).erfinv()).clamp(-2, 2).to(logits.dtype)
        return route_capsules(votes, logits, histories)


class ComiRecDR(Retriever[InterestsConfig]):
    """Multiple interests from dynamic routing with a matrix per position and interest."""

    config_class = InterestsConfig
    static_shapes = True
    defaults: ClassVar = {"train.patience": 2, "train.learning_rate": 0.001}

    def __init__(self, config: InterestsConfig, catalogue: Catalogue) -> None:
        super().__init__(config, catalogue)
        shape = (config.max_length, config.dim, config.interests * config.dim)
        # Near-identity initialisation gives an item the same representation at every position from the first step.
        self.vote = nn.Parameter(torch.eye(config.dim).repeat(1, config.interests) + 0.02 * torch.randn(shape))

    def queries(self, histories: Histories, vectors: Vectors) -> Tensor:
        groups = LengthGroups(histories)
        padded = groups.pad(vectors("item", histories.items))
        votes = groups.unpad(
            [(group.transpose(0, 1) @ self.vote[: group.shape[1]]).transpose(0, 1) for group in padded]
        )
        votes = votes.unflatten(1, (self.config.interests, -1))
        return route_capsules(votes, votes.new_zeros(votes.shape[:2]), histories)
