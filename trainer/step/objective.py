"""The summed loss of a batch, for retrievers and rankers."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from chronorec.embeddings.tables import Rows, Vectors
from chronorec.events.batch import Batch, Histories
from chronorec.events.jagged import encode_pairs
from chronorec.models.base import Model, Ranker, Retriever
from chronorec.models.losses.contrastive import compute_contrastive_loss
from chronorec.models.losses.functional import (
    NegativeSamples,
    compute_binary_loss,
    compute_listwise_softmax,
    compute_sampled_softmax,
    select_nearest_interest,
)
from chronorec.trainer.config import Config


class StepInputs(NamedTuple):
    """Inputs of one training step: the batch, sampled negatives and optional contrastive views."""

    batch: Batch
    negatives: NegativeSamples
    views: Histories | None

    def list_histories(self) -> list[Histories]:
        return [histories for histories in (self.batch.histories, self.batch.idle, self.views) if histories is not None]


class Objective(nn.Module):
    """The module that DDP wraps. It contains every operation of a step that uses the tower's parameters."""

    def __init__(self, model: Model, config: Config) -> None:
        super().__init__()
        self.model, self.config = model, config
        self.per_target, self.may_use_triton = config.negatives_per_target, True

    def collect_rows(self, step_inputs: StepInputs) -> Rows:
        batch, model, all_histories = step_inputs.batch, self.model, step_inputs.list_histories()
        scored_items = torch.cat([batch.targets, step_inputs.negatives.items.flatten()])
        return [
            *model.item_rows(scored_items),
            *(table_rows for histories in all_histories for table_rows in model.history_rows(histories)),
        ]

    def forward(self, step_inputs: StepInputs, vectors: Vectors) -> Tensor:
        batch, negatives, views = step_inputs
        if isinstance(self.model, Ranker):
            return self._compute_ranker_loss(self.model, batch, negatives, vectors)
        assert isinstance(self.model, Retriever)
        loss = self._compute_retriever_loss(self.model, batch, negatives, vectors)
        if views is not None:
            augment, states = self.config.augment, self.model.queries(views, vectors).flatten(1)
            target_count = batch.sum_real(torch.ones_like(batch.targets))
            loss = loss + augment.weight * target_count * compute_contrastive_loss(states, views, augment)
        return loss

    def _compute_retriever_loss(
        self, model: Retriever, batch: Batch, negatives: NegativeSamples, vectors: Vectors
    ) -> Tensor:
        queries, extra_loss = model.training_queries(batch, vectors)
        items = model.item_vectors(torch.cat([batch.targets, negatives.items.flatten()]), vectors)
        # Sums over many targets need more than bf16's 8 bits.
        queries, items = (values.float() if values.dtype == torch.bfloat16 else values for values in (queries, items))
        positive, negative = items.split([len(batch.targets), negatives.items.numel()])
        positive = model.as_targets(positive, batch)
        queries = select_nearest_interest(queries, positive)
        if not self.per_target:
            is_real, may_fuse = batch.histories.is_real_request, self.may_use_triton
            return (
                compute_sampled_softmax(queries, batch.targets, positive, negatives, negative, is_real, may_fuse)
                + extra_loss
            )
        candidates = torch.cat([positive[:, None], negative.unflatten(0, negatives.items.shape)], 1)
        losses = compute_binary_loss(
            (candidates * queries[:, None]).sum(2), self._build_negative_mask(batch, negatives)
        )
        return batch.sum_real(losses) + extra_loss

    def _compute_ranker_loss(self, model: Ranker, batch: Batch, negatives: NegativeSamples, vectors: Vectors) -> Tensor:
        candidates = torch.cat([batch.targets[:, None], negatives.items], 1)
        corrections = torch.cat([negatives.target_corrections[:, None], negatives.corrections], 1)
        scores, extra_loss = model.training_scores(batch, candidates, vectors)
        scores, negative_mask = scores.to(corrections.dtype), self._build_negative_mask(batch, negatives)
        if batch.idle is not None and batch.has_idle is not None:  # the target and one negative, at a time negative
            scores = torch.cat([scores, model.scores(batch.idle, candidates[:, :2], vectors)], 1)
            corrections = torch.cat([corrections, corrections[:, :2]], 1)
            negative_mask = torch.cat([negative_mask, batch.has_idle[:, None].expand(-1, 2)], 1)
        if self.config.loss.kind == "binary":
            return batch.sum_real(compute_binary_loss(scores, negative_mask)) + extra_loss
        return batch.sum_real(compute_listwise_softmax(scores + corrections, negative_mask)) + extra_loss

    def _build_negative_mask(self, batch: Batch, negatives: NegativeSamples) -> Tensor:
        """Return the [Q, N] mask of valid negatives: not the target nor, for the binary loss, an item in the window."""
        negative_mask = negatives.items != batch.targets[:, None]
        if self.config.loss.kind == "binary":
            histories = batch.histories
            negative_pairs = encode_pairs(histories.owners[histories.asked, None], negatives.items)
            history_pairs = encode_pairs(histories.owners, histories.items).sort().values  # `isin` uses dynamic shapes
            negative_mask = negative_mask & (
                history_pairs[torch.searchsorted(history_pairs, negative_pairs).clamp(max=len(history_pairs) - 1)]
                != negative_pairs
            )
        return negative_mask
