import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from chronorec.embeddings.backends.local import LocalTables
from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.embeddings.index import NO_ITEM, ShardedIndex, build_flat_shard
from chronorec.events.jagged import Events, Requests, compute_offsets
from chronorec.models.base import Catalogue, ModelConfig
from chronorec.models.baselines.popularity import Popularity
from chronorec.serving.inference import retrieval
from support import CPU


class FixedQueryModel(Popularity):
    """A model whose queries for user u are `fixed_queries[u]`."""

    def queries(self, histories, vectors):
        return self.fixed_queries[histories.users]


def find_top_items(queries, vectors, seen, top, shards=1, drop_seen=True):
    model = FixedQueryModel(
        ModelConfig(max_length=50), Catalogue(items=len(vectors), users=0, categories=0, timezone="UTC")
    )
    model.fixed_queries, vectors = torch.tensor(queries).float(), np.array(vectors, dtype=np.float32)
    shard_items = np.array_split(np.arange(len(vectors)), shards)
    index = ShardedIndex([build_flat_shard(items, vectors[items]) for items in shard_items], DistributedContext())
    offsets = compute_offsets(lengths := np.array([len(items) for items in seen]))
    events = Events(np.repeat(np.arange(len(seen)), lengths), np.concatenate(seen), np.arange(offsets[-1]))
    requests = Requests(events, np.arange(len(seen)), offsets[:-1], offsets[1:], offsets[1:])
    return retrieval.Retrieval(model, LocalTables({}, {}, CPU), index).find_top_items(requests, top, drop_seen)


@given(st.integers(1, 200), st.integers(1, 4), st.integers(1, 30), st.booleans(), st.integers(0, 99))
def test_top_items_match_brute_force_for_any_shard_count(item_count, interest_count, top, drop_seen, seed):
    rng = np.random.default_rng(seed)
    # Small integers give exact scores with many ties.
    queries, vectors = rng.integers(-3, 4, (9, interest_count, 3)), rng.integers(-3, 4, (item_count, 3))
    queries[~queries.any(2)] = 1  # all zero would mark an interest as unused
    seen = [rng.integers(item_count, size=rng.integers(1, 2 * item_count + 1)) for _ in queries]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(retrieval, "_MAX_RESULTS_PER_SEARCH", 300)
        scores, top_items = find_top_items(queries, vectors, seen, top, 1, drop_seen)
    assert find_top_items(queries, vectors, seen, top, 3, drop_seen)[1].tolist() == top_items.tolist()
    for user, exact_scores in enumerate((queries @ vectors.T).max(1)):
        allowed = sorted(set(range(item_count)) - set(seen[user] if drop_seen else []))
        valid_items = top_items[user][top_items[user] != NO_ITEM]
        assert len(set(valid_items)) == len(valid_items) and set(valid_items) <= set(allowed)
        assert (
            exact_scores[valid_items].tolist()
            == scores[user, : len(valid_items)].tolist()
            == sorted(exact_scores[allowed])[::-1][:top]
        )


def test_seen_filter_covers_history_beyond_max_length():
    _, top_items = find_top_items([[[1]]], -np.arange(400)[:, None], seen=[np.arange(300)], top=10)
    assert top_items.tolist() == [list(range(300, 310))]


def test_unused_interests_retrieve_nothing_and_items_are_deduplicated():
    queries = [[[1, 0], [0.9, 0], [0, 0], [0, 0]]]
    scores, top_items = find_top_items(
        queries, [[-1, 0], [-2, 0], [-3, 0], [-9, 5]], seen=[[0]], top=3, drop_seen=False
    )
    assert top_items.tolist() == [[0, 1, 2]] and scores[0] == pytest.approx([-0.9, -1.8, -2.7])


def test_small_catalogue_yields_padded_list():
    _, top_items = find_top_items([[[1]]], [[1], [3], [2]], seen=[[0]], top=10, shards=4, drop_seen=False)
    assert top_items.tolist() == [[1, 2, 0] + [NO_ITEM] * 7]


def test_tie_breaking_does_not_favour_oldest_items():
    _, top_items = find_top_items(np.ones((1, 1, 2)), np.ones((1000, 2)), seen=[[999]], top=100)
    assert np.isin(np.arange(100), top_items).mean() == pytest.approx(0.1, abs=0.05)
