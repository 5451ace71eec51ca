"""Evaluation protocols. Metrics from different protocols are not comparable."""

from dataclasses import dataclass

from chronorec.evaluation.cases import CaseSelector, select_each_timestamp, select_last_fifth
from chronorec.evaluation.ranking_evaluators import (
    FullRankingEvaluator,
    ItemTimingEvaluator,
    PopularitySampledEvaluator,
    RankingEvaluator,
    SampledRankingEvaluator,
)
from chronorec.events.dataset.reader import Dataset, SeenItemRule
from chronorec.events.dataset.split import SplitKind
from chronorec.events.errors import UserError
from chronorec.models.baselines.popularity import Popularity, PopularityAndRecency


@dataclass(frozen=True)
class Protocol:
    name: str
    candidates: str
    evaluator_class: type[RankingEvaluator]
    cutoffs: tuple[int, ...]
    selection_metric: str  # selects the best checkpoint
    select_cases: CaseSelector = select_each_timestamp
    baseline: type[Popularity] = Popularity
    seen: SeenItemRule | None = None  # the protocol's rule for seen items, if it defines one
    split: SplitKind | None = None  # the split kind that the protocol requires, if any

    @property
    def ranks_catalogue(self) -> bool:
        return issubclass(self.evaluator_class, FullRankingEvaluator)

    @property
    def selection_cutoff(self) -> int:
        return int(self.selection_metric.partition("@")[2] or self.cutoffs[0])

    def check_dataset(self, dataset: Dataset) -> None:
        if self.split and self.split != dataset.manifest.split.kind:
            raise UserError(f"The {self.name} protocol needs a dataset that was prepared with --split {self.split}.")


_ALL_ITEMS = "the whole catalogue"
_UNIFORM_NEGATIVES = "100 uniform negatives"
PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol("full", _ALL_ITEMS, FullRankingEvaluator, (10, 20, 50), "ndcg@10"),
        Protocol(
            "comirec",
            _ALL_ITEMS,
            FullRankingEvaluator,
            (20, 50),
            "recall@50",
            select_cases=select_last_fifth,
            seen="keep",
            split="users",
        ),
        Protocol("sampled", _UNIFORM_NEGATIVES, SampledRankingEvaluator, (5, 10), "ndcg@10"),
        Protocol("surge", "99 negatives drawn by popularity", PopularitySampledEvaluator, (2, 10), "gauc", seen="keep"),
        Protocol(
            "timely-item",
            _UNIFORM_NEGATIVES,
            SampledRankingEvaluator,
            (1, 5, 10),
            "hr@10",
            baseline=PopularityAndRecency,
        ),
        Protocol(
            "timely-timing",
            "300 wrong items, times or both",
            ItemTimingEvaluator,
            (1, 5, 10),
            "hr@10",
            baseline=PopularityAndRecency,
        ),
    )
}
