"""Retrieve the top items for histories. Evaluation and serving both call `Retrieval.find_top_items`."""

from dataclasses import dataclass, field

import faiss
import numpy as np
import torch
from torch import Tensor

from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.embeddings.gpu_search import fits_on_gpu
from chronorec.embeddings.index import NO_ITEM, ShardedIndex, build_exact_shard
from chronorec.embeddings.tables import Tables
from chronorec.events.jagged import EMPTY_INTS, Floats, Ints, Requests, encode_descending
from chronorec.models.base import Retriever, replace_unused_interests
from chronorec.serving.inference.scoring import run_batched_inference, select_top_k

_ITEMS_PER_BATCH = 65_536
_ITEMS_PER_SHARD = 2**17
_MAX_RESULTS_PER_SEARCH = 2**20
_MAX_SCORES_PER_SEARCH = 2**31  # a few seconds of exact search, so a stop request or failed rank is detected soon
_DEPTH_MARGIN = 8  # extra search depth; most histories filter out fewer of their top items than this


def compute_item_vectors(model: Retriever, tables: Tables, items: Ints, ranks: DistributedContext) -> Floats:
    """Return the [items, width] vectors that the index stores. Collective: every rank must call it."""
    return _compute_item_vectors(model, tables, items, ranks, torch.device("cpu")).numpy()


@torch.no_grad()
def _compute_item_vectors(
    model: Retriever, tables: Tables, items: Ints, ranks: DistributedContext, device: torch.device
) -> Tensor:
    chunks = np.array_split(items, len(items) // _ITEMS_PER_BATCH + 1)
    vectors = []
    for chunk in ranks.iterate_in_lockstep(chunks, placeholder=EMPTY_INTS):
        rows = torch.tensor(chunk, device=tables.device)
        vectors.append(model.item_vectors(rows, tables.lookup_rows(model.item_rows(rows))).to(device, torch.float32))
    return torch.cat(vectors)


def compute_query_vectors(model: Retriever, tables: Tables, requests: Requests, ranks: DistributedContext) -> Floats:
    """Return the [requests, K, width] query vectors. Collective: every rank must call it."""
    return run_batched_inference(
        model, tables, requests, ranks, lambda *inputs: replace_unused_interests(model.queries(*inputs))
    )


@dataclass(frozen=True)
class Retrieval:
    """A model in evaluation mode, with its tables and its index. Every method is a collective."""

    model: Retriever
    tables: Tables
    index: ShardedIndex
    blocked: Ints = field(default_factory=lambda: EMPTY_INTS)

    @classmethod
    def build_from_model(cls, model: Retriever, tables: Tables, items: Ints, ranks: DistributedContext) -> "Retrieval":
        """Index `items` with the current weights, partitioned across ranks, on the tables' GPU if they fit."""
        model.eval()
        faiss.omp_set_num_threads(torch.get_num_threads())
        local_items = np.array_split(items, ranks.size)[ranks.rank]
        if ranks.reduce_any(
            not fits_on_gpu(len(local_items) * model.config.dim * torch.float32.itemsize, tables.device)
        ):
            # Several shards avoid holding all vectors twice. The count is equal on all ranks, so collectives match.
            device, shard_count = torch.device("cpu"), len(items) // ranks.size // _ITEMS_PER_SHARD + 1
        else:
            device, shard_count = tables.device, 1
        chunks = np.array_split(local_items, shard_count)
        shards = (
            build_exact_shard(chunk, _compute_item_vectors(model, tables, chunk, ranks, device)) for chunk in chunks
        )
        return cls(model, tables, ShardedIndex(shards, ranks))

    def find_top_items(self, requests: Requests, top: int, drop_seen: bool) -> tuple[Floats, Ints]:
        """Return [requests, top] scores and distinct items, best first. Short lists are padded with `NO_ITEM`."""
        queries = compute_query_vectors(self.model, self.tables, requests, self.index.ranks)
        return self.search_queries(queries, requests, top, drop_seen)

    def search_queries(self, queries: Floats, requests: Requests, top: int, drop_seen: bool) -> tuple[Floats, Ints]:
        _, interest_count, width = queries.shape
        scores = np.full((len(requests), top), -np.inf, dtype=np.float32)
        items = np.full((len(requests), top), NO_ITEM)
        # A depth of one more than the item count reveals that the index is exhausted.
        max_depth = self.index.size + 1
        pending = [(np.arange(len(requests)), min(top + _DEPTH_MARGIN, max_depth))]
        while self.index.ranks.reduce_any(bool(pending)):
            batch, depth = pending.pop() if pending else (EMPTY_INTS, 1)
            batch_size = max(
                min(_MAX_RESULTS_PER_SEARCH // depth, _MAX_SCORES_PER_SEARCH // max_depth) // interest_count, 1
            )
            if len(batch) > batch_size:
                pending.append((batch[batch_size:], depth))
                batch = batch[:batch_size]
            candidate_scores, candidates = self.index.search(queries[batch].reshape(-1, width), depth)
            if not len(batch):
                continue
            candidate_scores, candidates = (
                candidate_scores.reshape(len(batch), -1),
                candidates.reshape(len(batch), -1),
            )
            unretrieved_bound = candidate_scores[:, depth - 1 :: depth].max(1)
            is_excluded = (
                requests[batch].mark_seen_items(candidates) if drop_seen else np.zeros(candidates.shape, dtype=bool)
            )
            if len(self.blocked):
                is_excluded |= np.isin(candidates, self.blocked)
            if interest_count > 1:
                is_excluded |= _mark_duplicate_items(candidate_scores, candidates)
            best_scores, best_items = select_top_k(np.where(is_excluded, -np.inf, candidate_scores), candidates, top)
            scores[batch, : best_items.shape[1]], items[batch, : best_items.shape[1]] = (best_scores, best_items)
            # Search deeper wherever an unretrieved item could still exceed or equal the last selected score.
            needs_deeper_search = (scores[batch, -1] <= unretrieved_bound) & (unretrieved_bound > -np.inf)
            if needs_deeper_search.any():
                pending.append((batch[needs_deeper_search], min(4 * depth, max_depth)))
        return scores, items


def _mark_duplicate_items(scores: Floats, items: Ints) -> np.ndarray:
    """Return a mask of the entries whose item another interest of the same request scores higher."""
    order = np.argsort((items << 32) | encode_descending(scores), axis=1)
    sorted_items = np.take_along_axis(items, order, 1)
    is_duplicate = np.zeros(items.shape, dtype=bool)
    np.put_along_axis(is_duplicate, order[:, 1:], sorted_items[:, 1:] == sorted_items[:, :-1], 1)
    return is_duplicate
