"""Model base classes. A model is a single-device module that receives looked-up vectors and ignores sharding."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Generic, Self, TypeVar

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from chronorec.embeddings.tables import Rows, Table, Vectors
from chronorec.events.batch import Batch, Histories
from chronorec.events.dataset.reader import Dataset, DatasetManifest
from chronorec.events.jagged import SECOND
from chronorec.events.storage.records import Record

Proportion = Annotated[float, Field(ge=0, lt=1)]
Dim = Annotated[int, Field(gt=0, le=2048, multiple_of=4)]  # FBGEMM's kernels require a multiple of 4
Length = Annotated[int, Field(gt=0, le=16_384)]


class Catalogue(Record):
    """The dataset properties required to build a model."""

    items: int
    users: int
    categories: int
    timezone: str
    shortest_gap: int = SECOND  # the smallest nonzero gap between a user's training events, in nanoseconds
    is_daily: bool = False  # whether timestamps have a resolution of one day

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        manifest = dataset.manifest
        return cls(
            items=manifest.item_rows,
            users=manifest.user_rows,
            categories=manifest.category_rows,
            timezone=manifest.timezone,
            shortest_gap=manifest.shortest_gap or SECOND,
            is_daily=manifest.is_daily,
        )


class LogTraits(Record):
    """The dataset statistics from which default settings are derived."""

    items: int
    has_repeats: bool = False  # whether repeats are frequent enough that seen items are recommended
    basket_size: float = 1.0  # the mean number of a user's events per timestamp
    looks_ahead: bool = True  # whether requests are later than all training events, as in production

    @classmethod
    def from_manifest(cls, dataset: DatasetManifest) -> Self:
        return cls(
            items=dataset.item_rows,
            has_repeats=dataset.default_seen == "keep",
            basket_size=dataset.counts.train_events / dataset.counts.train_baskets,
            looks_ahead=dataset.split.kind in ("time", "none"),
        )


class ModelConfig(Record):
    """The `model.*` settings. A model adds settings in a subclass."""

    name: str = ""
    dim: Dim = 64
    max_length: Length = 50


class AttentionConfig(ModelConfig):
    layers: PositiveInt = 2
    heads: PositiveInt = 2
    dropout: Proportion = 0.5

    @model_validator(mode="after")
    def _check_heads_divide_dim(self) -> Self:
        if self.dim % self.heads:
            raise ValueError(f"model.heads ({self.heads}) must divide model.dim ({self.dim})")
        return self


Config = TypeVar("Config", bound=ModelConfig)


class Model(nn.Module, ABC, Generic[Config]):
    """Base class of `Retriever` and `Ranker`."""

    config_class: ClassVar[type[ModelConfig]] = ModelConfig
    # Whether the query at a token is independent of later tokens, so that one pass trains every position.
    causal: ClassVar[bool] = False
    # Whether the model reads `request_times`. If false, they are replaced by the time of the last event.
    uses_request_time: bool = False
    # Whether a training step has no data-dependent shape and reads no tensor on the host. Not inherited.
    static_shapes: ClassVar[bool] = False
    # Model-specific overrides of the default training settings, as dotted keys.
    defaults: ClassVar[Mapping[str, Any]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.static_shapes = vars(cls).get("static_shapes", False)  # a subclass may override any hook

    def __init__(self, config: Config, catalogue: Catalogue) -> None:
        super().__init__()
        self.config = config
        self.catalogue = catalogue

    @classmethod
    def suited_to(cls, log: LogTraits) -> Mapping[str, Any]:
        """Return settings derived from `log`. They override `defaults`, and the user's settings override them."""
        return {}

    @property
    def scores_times(self) -> bool:
        """Whether scores are comparable across times. A retriever's softmax leaves each request's offset arbitrary."""
        return self.uses_request_time and isinstance(self, Ranker)

    def tables(self) -> dict[str, Table]:
        """Return the embedding tables by name. Each has `config.dim` columns."""
        return {"item": Table(self.catalogue.items)}

    def fit(self, dataset: Dataset) -> None:
        """Fill buffers with statistics of the training events. Checkpoints and bundles store the buffers."""

    def compilable(self) -> list[nn.Module]:
        """Return the modules that `train.compile=true` compiles in the dynamic step, for any token count."""
        return []

    def augment(self, batch: Batch) -> Batch:
        """Transform a training batch before the embedding lookup. Torch's generator is seeded per step."""
        return batch

    def history_rows(self, histories: Histories) -> Rows:
        """Return the table rows that the tower reads for `histories`, excluding tables with `whole=True`."""
        return self.item_rows(histories.items)

    def item_rows(self, items: Tensor) -> Rows:
        """Return the table rows that `item_vectors` reads."""
        return [("item", items)]

    def item_vectors(self, items: Tensor, vectors: Vectors) -> Tensor:
        """Return [..., width] representations of `items` of any shape. Both the loss and the index use them."""
        return vectors("item", items)

    @abstractmethod
    def scores(self, histories: Histories, candidates: Tensor, vectors: Vectors) -> Tensor:
        """Return the [Q, C] scores of each request's [Q, C] `candidates`."""

    def hide_undeclared_inputs(self, histories: Histories) -> Histories:
        """Return `histories`, with the request times hidden unless `uses_request_time` is true."""
        return histories if self.uses_request_time else histories.hide_request_times()


class Retriever(Model[Config]):
    """Produces K query vectors per request. An item's score is its maximum inner product with them."""

    @abstractmethod
    def queries(self, histories: Histories, vectors: Vectors) -> Tensor:
        """Return the [Q, K, width] query vectors of the requests. An all-zero vector is an unused interest."""

    def training_queries(self, batch: Batch, vectors: Vectors) -> tuple[Tensor, Tensor | float]:
        """Return the queries and an auxiliary loss, which is added to the sum of the per-target losses."""
        return self.queries(batch.histories, vectors), 0.0

    def as_targets(self, item_vectors: Tensor, batch: Batch) -> Tensor:
        """Return the [Q, width] target vectors, with each target event excluded from any fitted statistic."""
        return item_vectors

    def scores(self, histories: Histories, candidates: Tensor, vectors: Vectors) -> Tensor:
        queries = replace_unused_interests(self.queries(histories, vectors))
        return (self.item_vectors(candidates, vectors) @ queries.mT).amax(2)


def replace_unused_interests(queries: Tensor) -> Tensor:
    """Replace each all-zero query, which would score every item 0, with a nonzero query of the same request."""
    if queries.shape[1] == 1:
        return queries
    magnitudes = queries.detach().abs().amax(2, keepdim=True)
    return queries.where(magnitudes > 0, queries.take_along_dim(magnitudes.argmax(1, keepdim=True), 1))


class Ranker(Model[Config]):
    """Scores given candidates after the last event of each history. It does not support index retrieval."""

    # Each candidate requires a forward pass, so validation uses fewer cases.
    defaults: ClassVar[Mapping[str, Any]] = {"evaluation.max_events_in_training": 2500, "train.patience": 2}

    def training_scores(self, batch: Batch, candidates: Tensor, vectors: Vectors) -> tuple[Tensor, Tensor | float]:
        """Return the scores and an auxiliary loss, which is added to the sum of the per-target losses."""
        return self.scores(batch.histories, candidates, vectors), 0.0


class WithCategories(Model[Config]):
    """Adds the category embedding to each item embedding, if the dataset has categories."""

    categories: Tensor

    def __init__(self, config: Config, catalogue: Catalogue) -> None:
        super().__init__(config, catalogue)
        self.has_categories = catalogue.categories > 1
        self.register_buffer("categories", torch.zeros(catalogue.items * self.has_categories, dtype=torch.int64))

    def tables(self) -> dict[str, Table]:
        return super().tables() | ({"category": Table(self.catalogue.categories)} if self.has_categories else {})

    def fit(self, dataset: Dataset) -> None:
        if self.has_categories:
            self.categories.copy_(torch.tensor(dataset.read_item_categories()))

    def item_rows(self, items: Tensor) -> Rows:
        return [("item", items), *([("category", self.categories[items])] if self.has_categories else [])]

    def item_vectors(self, items: Tensor, vectors: Vectors) -> Tensor:
        embeddings = vectors("item", items)
        return embeddings + vectors("category", self.categories[items]) if self.has_categories else embeddings
