"""Run a model on requests, in batches sized to fit the processor's cache."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.embeddings.index import NO_ITEM
from chronorec.embeddings.tables import Tables
from chronorec.events.batch import Histories
from chronorec.events.errors import UserError
from chronorec.events.jagged import Floats, Ints, Requests, compute_offsets, encode_descending, mark_run_starts
from chronorec.events.tensors import move_tensors
from chronorec.models.base import Model, Ranker

MAX_RANKED_CATALOGUE = 20_000
_TOKENS_PER_BATCH = {"cpu": 4096, "cuda": 2**18}
_PAIRS_PER_TOKEN = 8  # a ranker's (token, candidate) pair costs much less than a retriever's token
_RANKING_BATCH_SIZE = 1024


@torch.no_grad()
def run_batched_inference(
    model: Model,
    tables: Tables,
    requests: Requests,
    ranks: DistributedContext,
    tower: Callable[..., Tensor],
    candidates: Ints | None = None,
) -> Floats:
    """Return `tower(histories, [candidates,] vectors)` for all requests. Collective: every rank must call it."""
    max_length, device = model.config.max_length, tables.device
    costs = np.minimum(requests.ends - requests.starts, max_length)
    if candidates is not None:
        costs = costs + candidates.shape[1] * (costs + 1 if isinstance(model, Ranker) else 1) // _PAIRS_PER_TOKEN
    batch_bounds = [
        *np.flatnonzero(mark_run_starts(compute_offsets(costs)[:-1] // _TOKENS_PER_BATCH[device.type])),
        len(requests),
    ]
    outputs = []
    for start, end in ranks.iterate_in_lockstep(list(pairwise(batch_bounds)) or [(0, 0)], placeholder=(0, 0)):
        histories = Histories.from_requests(requests[start:end], max_length) if end else Histories.create_placeholder()
        histories = model.hide_undeclared_inputs(move_tensors(histories, device))
        candidate_inputs, rows = [], list(model.history_rows(histories))
        if candidates is not None:
            candidate_inputs = [
                torch.tensor(candidates[start:end] if end else np.zeros((1, candidates.shape[1]), int), device=device)
            ]
            rows += model.item_rows(candidate_inputs[0])
        outputs.append(
            tower(histories, *candidate_inputs, tables.lookup_rows(rows))[: end - start].float().cpu().numpy()
        )
    return np.concatenate(outputs)


def compute_candidate_scores(
    model: Model, tables: Tables, requests: Requests, candidates: Ints, ranks: DistributedContext
) -> Floats:
    """Return the [requests, C] scores of `candidates`, with -inf for `NO_ITEM`. Collective: every rank must call it."""
    scores = run_batched_inference(model, tables, requests, ranks, model.scores, candidates.clip(min=0))
    if not np.isfinite(scores).all():
        raise FloatingPointError("The model's scores are not finite, so it cannot rank items.")
    return np.where(candidates == NO_ITEM, np.float32(-np.inf), scores)


def select_top_k(scores: Floats, items: Ints, top: int) -> tuple[Floats, Ints]:
    """Return the `top` scores and items per row. Ties break by item hash, independently of sharding and item age."""
    order = np.argsort((encode_descending(scores) << 31) | (items * 0x9E3779B1 & (2**31 - 1)), axis=1)[:, :top]
    scores = np.take_along_axis(scores, order, 1)
    return scores, np.where(scores > -np.inf, np.take_along_axis(items, order, 1), NO_ITEM)


@dataclass(frozen=True)
class CatalogueRanking:
    """Exhaustive scoring of `items`, which replaces retrieval when a ranker is served without a retriever."""

    model: Model
    tables: Tables
    items: Ints

    def find_top_items(self, requests: Requests, top: int, drop_seen: bool) -> tuple[Floats, Ints]:
        if len(self.items) > MAX_RANKED_CATALOGUE:
            raise UserError(
                f"{self.model.config.name} is a ranker, which scores catalogues of up to {MAX_RANKED_CATALOGUE:,} "
                f"items, not {len(self.items):,}. Pair it with a retriever: "
                "recommend RETRIEVER_BUNDLE --rerank THIS_BUNDLE."
            )
        scores = np.full((len(requests), top), -np.inf, dtype=np.float32)
        items = np.full((len(requests), top), NO_ITEM)
        for start in range(0, len(requests), _RANKING_BATCH_SIZE):
            batch = slice(start, start + _RANKING_BATCH_SIZE)
            for item_chunk in np.array_split(self.items, len(self.items) // _RANKING_BATCH_SIZE + 1):
                candidates = np.tile(item_chunk, (len(items[batch]), 1))
                if drop_seen:
                    candidates[requests[batch].mark_seen_items(candidates)] = NO_ITEM
                chunk_scores = compute_candidate_scores(
                    self.model, self.tables, requests[batch], candidates, DistributedContext()
                )
                scores[batch], items[batch] = select_top_k(
                    np.hstack([scores[batch], chunk_scores]), np.hstack([items[batch], candidates]), top
                )
        return scores, items
