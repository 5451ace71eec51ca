"""DIN (Zhou et al., KDD 2018): the history's items are weighted by their relevance to the candidate."""

import torch
from torch import Tensor

from chronorec.embeddings.tables import Vectors, gather_rows
from chronorec.events.batch import Histories
from chronorec.models.base import Catalogue, Ranker, WithCategories
from chronorec.models.layers import history_softmax, history_sums
from chronorec.models.modules.ranking_layers import PairScorer, RankerConfig, build_prediction_head


class DIN(WithCategories[RankerConfig], Ranker[RankerConfig]):
    """Attention over the history, with the candidate as the query."""

    config_class = RankerConfig
    static_shapes = True

    def __init__(self, config: RankerConfig, catalogue: Catalogue) -> None:
        super().__init__(config, catalogue)
        self.relevance = PairScorer(config.dim)
        self.head = build_prediction_head(3 * config.dim)

    def scores(self, histories: Histories, candidates: Tensor, vectors: Vectors) -> Tensor:
        items, query = self.item_vectors(histories.items, vectors)[:, None], self.item_vectors(candidates, vectors)
        weights = history_softmax(self.relevance(items, gather_rows(query, histories.owners)), histories)
        user = history_sums(weights[..., None] * items, histories)
        return self.head(torch.cat([user, query, user * query], -1))
