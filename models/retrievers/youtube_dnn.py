"""YouTube DNN (Covington et al., RecSys 2016), as in ComiRec's baselines: a linear map of the mean item embedding."""

from torch import Tensor

from chronorec.embeddings.tables import Vectors, gather_rows
from chronorec.events.batch import Histories
from chronorec.models.attention import LengthGroups
from chronorec.models.base import Catalogue, Length, ModelConfig, Proportion, Retriever
from chronorec.models.kernels.onednn_matmul import Linear
from chronorec.models.layers import Dropout, compute_running_sums


class YouTubeDNNConfig(ModelConfig):
    max_length: Length = 20
    dropout: Proportion = 0.3


class YouTubeDNN(Retriever[YouTubeDNNConfig]):
    """A linear map of the mean of the history's item embeddings."""

    config_class = YouTubeDNNConfig
    static_shapes = True
    causal = True  # the mean of every prefix is a running sum

    def __init__(self, config: YouTubeDNNConfig, catalogue: Catalogue) -> None:
        super().__init__(config, catalogue)
        self.dropout = Dropout(config.dropout)
        self.project = Linear(config.dim, config.dim)

    def queries(self, histories: Histories, vectors: Vectors) -> Tensor:
        sums = compute_running_sums(self.dropout(vectors("item", histories.items)), LengthGroups(histories))
        return self.project(gather_rows(sums / (histories.positions[:, None] + 1), histories.asked))[:, None]
