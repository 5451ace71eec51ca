"""ComiRec-SA (Cen et al., KDD 2020): each interest is an attention-weighted mean of the history's items."""

from pydantic import PositiveInt
from torch import Tensor

from chronorec.embeddings.tables import Vectors, gather_rows
from chronorec.events.batch import Histories
from chronorec.models.attention import LengthGroups
from chronorec.models.base import Catalogue, Length, ModelConfig, Retriever
from chronorec.models.layers import build_interest_scorer, compute_running_means, create_position_table


class InterestsConfig(ModelConfig):
    max_length: Length = 20
    interests: PositiveInt = 4


class ComiRecSA(Retriever[InterestsConfig]):
    """Multiple interests from self-attentive pooling."""

    config_class = InterestsConfig
    static_shapes = True
    causal = True  # a token's score is independent of other tokens, so each prefix's interests are running sums

    def __init__(self, config: InterestsConfig, catalogue: Catalogue) -> None:
        super().__init__(config, catalogue)
        self.positions = create_position_table(config.max_length, config.dim)
        self.interests = build_interest_scorer(config.dim, config.interests)

    def queries(self, histories: Histories, vectors: Vectors) -> Tensor:
        items = vectors("item", histories.items)
        scores = self.interests(items + gather_rows(self.positions, histories.positions))
        return gather_rows(compute_running_means(scores, items, LengthGroups(histories)), histories.asked)
