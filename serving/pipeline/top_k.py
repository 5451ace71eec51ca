"""Compute top-k lists from a loaded bundle, with allow and block lists, reranking and a popularity fallback."""

import copy
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.embeddings.index import NO_ITEM
from chronorec.events.caching import CachedProperty
from chronorec.events.errors import UserError
from chronorec.events.jagged import EMPTY_INTS, Floats, Ints, Requests
from chronorec.serving.bundle.loader import Bundle
from chronorec.serving.inference.history_reader import ExternalIdRequests
from chronorec.serving.inference.policy import RankingPolicy
from chronorec.serving.inference.retrieval import Retrieval
from chronorec.serving.inference.scoring import CatalogueRanking

MAX_TOP = 10_000
RERANK_COUNT = 100  # retrieved items that are passed to the reranker, unless `top` is larger

Ids = Iterable[str | int]


class TopKPipeline:
    def __init__(
        self,
        bundle: Bundle,
        policy: RankingPolicy,
        ranker: Bundle | None = None,
        allow: Ids | None = None,
        block: Ids | None = None,
    ) -> None:
        self.bundle, self.policy, self.ranker = bundle, policy, ranker
        self.blocked = EMPTY_INTS if block is None else self._find_item_rows(block, "block")
        self.allowed = None if allow is None else np.setdiff1d(self._find_item_rows(allow, "allow"), self.blocked)
        if self.allowed is not None and not len(self.allowed):
            raise UserError("No allowed item is known to the model and unblocked. Ids are matched exactly, as text.")

    def copy_to_gpu(self) -> "TopKPipeline":
        """See `Bundle.copy_to_gpu`."""
        pipeline = copy.copy(self)
        pipeline.bundle, pipeline.ranker = self.bundle.copy_to_gpu(), self.ranker and self.ranker.copy_to_gpu()
        vars(pipeline).pop("candidate_source", None)
        return pipeline

    def _find_item_rows(self, ids: Ids, option_name: str) -> Ints:
        if isinstance(ids, str):
            raise UserError(f"{option_name} ({ids!r}) is a single string. Pass a list of item ids.")
        rows = self.bundle.items.find_rows([str(id) for id in ids])
        return np.unique(rows[rows != NO_ITEM])

    @CachedProperty  # Python 3.11's cached_property would make all requests share one lock
    def candidate_source(self) -> Retrieval | CatalogueRanking:
        bundle, retrieval = self.bundle, self.bundle.retrieval
        if retrieval is None:
            items = np.setdiff1d(bundle.rows, self.blocked) if self.allowed is None else self.allowed
            return CatalogueRanking(bundle.model, bundle.tables, items)
        if self.allowed is None:
            return replace(retrieval, blocked=self.blocked)
        return Retrieval.build_from_model(retrieval.model, bundle.tables, self.allowed, DistributedContext())

    def compute_top_k(self, external_requests: ExternalIdRequests, top: int) -> tuple[Floats, Ints]:
        """Return [requests, top] scores and item rows. Requests with no known item get popular items, scored NaN."""
        if not 1 <= top <= MAX_TOP:
            raise UserError(f"--top ({top}) must be between 1 and {MAX_TOP:,}.")
        requests, has_history = self.bundle.map_requests(external_requests)
        scores, items = (
            np.full((len(external_requests), top), np.nan, dtype=np.float32),
            np.full((len(external_requests), top), NO_ITEM),
        )
        if not has_history.all():
            items[:] = self.policy.select_items(self._find_popular_items, requests, top, self.bundle.categories)[1]

        def retrieve_and_rerank(requests: Requests, top: int, drop_seen: bool) -> tuple[Floats, Ints]:
            candidates = self.candidate_source.find_top_items(requests, max(top, RERANK_COUNT), drop_seen)[1]
            return self._rerank_items(
                replace(external_requests, requests=external_requests.requests[has_history]), candidates, top
            )

        if has_history.any():
            find_top_items = retrieve_and_rerank if self.ranker else self.candidate_source.find_top_items
            scores[has_history], items[has_history] = self.policy.select_items(
                find_top_items, requests, top, self.bundle.categories
            )
        return scores, items

    def _find_popular_items(self, requests: Requests, top: int, drop_seen: bool) -> tuple[Floats, Ints]:
        """Return one [1, top] list of popular items for all requests.

        The scores are -log(rank), which by Zipf's law is on the scale of softmax logits, as the diversity penalty
        needs.
        """
        ranking = self.bundle.rows_by_popularity
        if self.allowed is None:
            ranking = ranking[: top + len(self.blocked)]
            ranking = ranking[~np.isin(ranking, self.blocked)][:top]
        else:
            ranking = ranking[np.isin(ranking, self.allowed)][:top]
        items = np.pad(ranking, (0, top - len(ranking)), constant_values=NO_ITEM)[None]
        return np.where(items == NO_ITEM, -np.inf, -np.log1p(np.arange(top))).astype(np.float32), items

    def _rerank_items(self, external_requests: ExternalIdRequests, items: Ints, top: int) -> tuple[Floats, Ints]:
        """Sort `items` by the ranker's scores. Items unknown to the ranker come last, in their retrieval order.

        Items are matched by external id, since the two bundles may come from different datasets.
        """
        assert self.ranker
        unique_items = np.unique(items[items != NO_ITEM])
        candidate_indices = np.where(items == NO_ITEM, NO_ITEM, np.searchsorted(unique_items, items))
        scores = self.ranker.score_candidates(
            external_requests, self.bundle.items.get_ids(unique_items).to_pylist(), candidate_indices
        )
        order = np.argsort(-scores, axis=1, kind="stable")[:, :top]
        return np.take_along_axis(scores, order, 1), np.take_along_axis(items, order, 1)
