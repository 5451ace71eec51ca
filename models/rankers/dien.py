"""DIEN (Zhou et al., AAAI 2019): a GRU extracts interests, and an AUGRU evolves those relevant to the candidate."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from chronorec.embeddings.tables import Vectors, gather_rows
from chronorec.events.batch import Batch, Histories
from chronorec.models.attention import LengthGroups
from chronorec.models.base import Catalogue, Ranker, WithCategories
from chronorec.models.layers import GRU, history_softmax, history_sums
from chronorec.models.modules.ranking_layers import AUGRU, PairScorer, RankerConfig, build_prediction_head


class DIENConfig(RankerConfig):
    auxiliary_weight: NonNegativeFloat = 1.0


class DIEN(WithCategories[DIENConfig], Ranker[DIENConfig]):
    """A GRU and an AUGRU that track the interests relevant to the candidate."""

    config_class = DIENConfig
    static_shapes = True

    def __init__(self, config: DIENConfig, catalogue: Catalogue) -> None:
        super().__init__(config, catalogue)
        self.gru = GRU(config.dim)
        self.relevance = PairScorer(config.dim)
        self.evolution = AUGRU(config.dim, "published")
        self.head = build_prediction_head(3 * config.dim)

    def scores(self, histories: Histories, candidates: Tensor, vectors: Vectors) -> Tensor:
        return self._run_tower(histories, candidates, vectors)[0]

    def training_scores(self, batch: Batch, candidates: Tensor, vectors: Vectors) -> tuple[Tensor, Tensor]:
        """Return the scores and an auxiliary loss: each state classifies the next item against an in-batch negative."""
        histories = batch.histories
        scores, states, items = self._run_tower(histories, candidates, vectors)
        tokens, token_count = torch.arange(len(items), device=items.device), histories.sum_real(histories.lengths)
        negatives = gather_rows(items, (tokens - token_count // 2) % token_count.clamp(min=1))
        positive_scores, negative_scores = (states * items.roll(-1, 0)).sum(1), (states * negatives).sum(1)
        losses = history_sums(
            (F.softplus(-positive_scores) + F.softplus(negative_scores)) * (histories.ages > 0), histories
        )
        return scores, self.config.auxiliary_weight * histories.sum_real(losses / histories.lengths)

    def _run_tower(self, histories: Histories, candidates: Tensor, vectors: Vectors) -> tuple[Tensor, Tensor, Tensor]:
        items, query = self.item_vectors(histories.items, vectors), self.item_vectors(candidates, vectors)
        run_layers = self._run_padded if histories.padded_length else self._run_packed
        states, user = run_layers(items, query, histories)
        return self.head(torch.cat([user, query, user * query], -1)), states, items

    def _run_packed(self, items: Tensor, query: Tensor, histories: Histories) -> tuple[Tensor, Tensor]:
        """Run both recurrences on time-major packed tokens, longest history first: one call per step, no padding."""
        length_ranks = histories.lengths.argsort(descending=True, stable=True).argsort()
        order = (histories.positions * len(histories) + length_ranks[histories.owners]).argsort()
        batch_sizes = histories.positions.bincount().cpu()
        packed = self.gru.compute_states(PackedSequence(gather_rows(items, order), batch_sizes)).data
        states = gather_rows(packed, order.argsort())
        attention = gather_rows(self._compute_attention(states, query, histories), order)
        return states, gather_rows(
            self.evolution.run_packed(packed[:, None], attention, batch_sizes.tolist()), length_ranks
        )

    def _run_padded(self, items: Tensor, query: Tensor, histories: Histories) -> tuple[Tensor, Tensor]:
        """Run both recurrences on padded tokens. Padding has attention 0, so it leaves the AUGRU's state unchanged."""
        groups = LengthGroups(histories)
        padded = self.gru.compute_states(groups.pad(items)[0])
        states = groups.unpad([padded])
        attention = groups.pad(self._compute_attention(states, query, histories))[0] * groups.masks()[0][..., None]
        return states, self.evolution(padded[:, :, None], attention)

    def _compute_attention(self, states: Tensor, query: Tensor, histories: Histories) -> Tensor:
        return history_softmax(self.relevance(states[:, None], gather_rows(query, histories.owners)), histories)
