"""Explain one user's recommendations by interest, and find the best times to recommend an item."""

from dataclasses import replace
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np

from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.embeddings.index import NO_ITEM
from chronorec.embeddings.tables import Tables
from chronorec.events.errors import UserError
from chronorec.events.jagged import DAY, HOUR, SECOND, Events, Floats, Ints, Requests
from chronorec.events.storage.records import Record
from chronorec.models.base import Model, Retriever
from chronorec.serving.bundle.loader import Bundle
from chronorec.serving.inference.history_reader import ExternalIdRequests
from chronorec.serving.inference.retrieval import compute_item_vectors, compute_query_vectors
from chronorec.serving.inference.scoring import compute_candidate_scores
from chronorec.serving.pipeline.top_k import MAX_TOP

MAX_DAYS = 366


class ScoredItem(Record):
    item_id: str
    score: float


class Interest(Record):
    history: list[ScoredItem]  # the items of the history window that this interest scores highest among all interests
    retrieves: list[ScoredItem]


class Explanation(Record):
    user_id: str
    interests: list[Interest]


class ScoredTime(Record):
    time: str
    weekday: str
    timestamp: int  # Unix seconds
    score: float


class BestTimesResult(Record):
    user_id: str
    item_id: str
    moments: list[ScoredTime]


def compute_affinities(model: Retriever, tables: Tables, request: Requests) -> tuple[Events, Floats, Floats]:
    """Return one request's history window, its [K, width] distinct queries, and their [events, K] item scores."""
    window = request.events[max(request.starts[0], request.ends[0] - model.config.max_length) : request.ends[0]]
    queries = compute_query_vectors(model, tables, request, DistributedContext())[0]
    queries = queries[np.sort(np.unique(queries, axis=0, return_index=True)[1])]  # drop unused (duplicate) interests
    return window, queries, compute_item_vectors(model, tables, window.items, DistributedContext()) @ queries.T


def explain_interests(bundle: Bundle, external_requests: ExternalIdRequests, top: int) -> Explanation:
    if not (retrieval := bundle.retrieval):
        raise UserError(f"{bundle.manifest.model.name} is a ranker, which has no interests. Give a retriever's bundle.")
    request = _map_user_request(bundle, external_requests, top)
    window, queries, scores = compute_affinities(retrieval.model, bundle.tables, request)
    repeated_requests = request[np.zeros(len(queries), dtype=np.int64)]
    retrieved_scores, retrieved_items = retrieval.search_queries(
        queries[:, None], repeated_requests, top, bundle.manifest.policy.seen == "drop"
    )

    def build_scored_items(rows: Ints, values: Floats) -> list[ScoredItem]:
        score_by_id = dict(zip(bundle.items.get_ids(rows[rows != NO_ITEM]).to_pylist(), values.tolist(), strict=False))
        return [
            ScoredItem(item_id=id, score=score_by_id[id]) for id in sorted(score_by_id, key=lambda id: -score_by_id[id])
        ]

    interests = [
        Interest(
            history=build_scored_items(window.items[is_assigned], scores[is_assigned, k]),
            retrieves=build_scored_items(retrieved_items[k], retrieved_scores[k]),
        )
        for k, is_assigned in enumerate(scores.argmax(1) == np.arange(len(queries))[:, None])
    ]
    interests.sort(key=lambda interest: -len(interest.history))
    return Explanation(user_id=external_requests.user_ids[external_requests.requests.users[0]], interests=interests)


def score_at_times(model: Model, tables: Tables, requests: Requests, items: Ints, request_times: Ints) -> Floats:
    """Return the score of each request's item at each of its `request_times`, in that shape: [requests, times]."""
    request_indices = np.arange(len(requests)).repeat(request_times.shape[1])
    timed_requests = replace(requests[request_indices], times=request_times.ravel())
    return compute_candidate_scores(
        model, tables, timed_requests, items[request_indices, None], DistributedContext()
    ).reshape(request_times.shape)


def find_best_times(
    bundle: Bundle, external_requests: ExternalIdRequests, item_id: str, top: int, days: int
) -> BestTimesResult:
    model, catalogue = bundle.model, bundle.manifest.catalogue
    if not model.scores_times:
        raise UserError(f"{model.config.name} cannot score request times. Train with --model timelyrec.")
    if not 1 <= days <= MAX_DAYS:
        raise UserError(f"--days ({days}) must be between 1 and {MAX_DAYS}.")
    if (item := bundle.items.find_rows([item_id]))[0] == NO_ITEM:
        raise UserError(f"The model does not know the item '{item_id}'. Ids are matched exactly, as text.")
    request, zone = _map_user_request(bundle, external_requests, top), ZoneInfo(catalogue.timezone)
    # A model trained on date-only timestamps cannot distinguish hours.
    stride, now = DAY if catalogue.is_daily else HOUR, int(request.times[0])
    current_hour = datetime.fromtimestamp(now // SECOND, zone).replace(minute=0, second=0)
    candidate_times = int(current_hour.timestamp()) * SECOND + HOUR + np.arange(0, days * DAY, stride)
    scores = score_at_times(model, bundle.tables, request, item, candidate_times[None])[0]

    def build_scored_time(index: int) -> ScoredTime:
        local_time = datetime.fromtimestamp(seconds := int(candidate_times[index]) // SECOND, zone)
        text = local_time.date().isoformat() if catalogue.is_daily else local_time.isoformat(" ", "minutes")
        return ScoredTime(time=text, weekday=f"{local_time:%A}", timestamp=seconds, score=float(scores[index]))

    best_times = [build_scored_time(index) for index in np.argsort(-scores, kind="stable")[:top]]
    return BestTimesResult(
        user_id=external_requests.user_ids[external_requests.requests.users[0]], item_id=item_id, moments=best_times
    )


def _map_user_request(bundle: Bundle, external_requests: ExternalIdRequests, top: int) -> Requests:
    if not 1 <= top <= MAX_TOP:
        raise UserError(f"--top ({top}) must be between 1 and {MAX_TOP:,}.")
    request, _ = bundle.map_requests(external_requests)
    if not len(request):
        raise UserError("The model knows no item of this user's history up to the time of the request.")
    return request
