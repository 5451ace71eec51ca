"""GRU4Rec (Hidasi et al., ICLR 2016): the state of a GRU after each event."""

from torch import Tensor

from chronorec.embeddings.tables import Vectors, gather_rows
from chronorec.events.batch import Histories
from chronorec.models.attention import LengthGroups
from chronorec.models.base import Catalogue, ModelConfig, Proportion, Retriever
from chronorec.models.layers import GRU, Dropout


class GRU4RecConfig(ModelConfig):
    dropout: Proportion = 0.3


class GRU4Rec(Retriever[GRU4RecConfig]):
    """A GRU over the event sequence."""

    config_class = GRU4RecConfig
    static_shapes = True
    causal = True

    def __init__(self, config: GRU4RecConfig, catalogue: Catalogue) -> None:
        super().__init__(config, catalogue)
        self.dropout = Dropout(config.dropout)
        self.gru = GRU(config.dim)

    def queries(self, histories: Histories, vectors: Vectors) -> Tensor:
        groups = LengthGroups(histories)
        items = self.dropout(vectors("item", histories.items))
        states = groups.unpad([self.gru.compute_states(group) for group in groups.pad(items)])
        return gather_rows(states, histories.asked)[:, None]
