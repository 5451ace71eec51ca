import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.embeddings.index import NO_ITEM, ShardedIndex, build_flat_shard


def build_index(vectors, shard_count):
    vectors = np.array(vectors, dtype=np.float32)
    shard_items = np.array_split(np.arange(len(vectors)), shard_count)
    return ShardedIndex([build_flat_shard(items, vectors[items]) for items in shard_items], DistributedContext())


@given(st.integers(1, 300), st.integers(1, 7), st.integers(1, 150), st.integers(0, 99))
def test_sharded_search_equals_brute_force(item_count, shard_count, k, seed):
    rng = np.random.default_rng(seed)
    vectors, queries = (rng.standard_normal((row_count, 8), dtype=np.float32) for row_count in (item_count, 25))
    scores, result_items = build_index(vectors, shard_count).search(queries, k)
    exact_scores, result_count = queries @ vectors.T, min(k, item_count)
    np.testing.assert_allclose(scores[:, :result_count], -np.sort(-exact_scores)[:, :result_count], atol=1e-5)
    np.testing.assert_allclose(
        np.take_along_axis(exact_scores, result_items[:, :result_count], 1), scores[:, :result_count], atol=1e-5
    )
    assert (result_items[:, result_count:] == NO_ITEM).all() and (scores[:, result_count:] == -np.inf).all()


def test_merge_orders_by_inner_product_and_ignores_empty_shards():
    scores, items = build_index([[1, 0], [10, 0]], shard_count=3).search(np.array([[1, 0]], dtype=np.float32), 4)
    assert (items.tolist(), scores[0, :2].tolist()) == ([[1, 0, NO_ITEM, NO_ITEM]], [10, 1])


def test_nan_vectors_raise_floating_point_error():
    with pytest.raises(FloatingPointError, match="item vectors"):
        build_index([[np.nan, 0]], 1)
    with pytest.raises(FloatingPointError, match="query vectors"):
        build_index([[1, 0]], 1).search(np.full((1, 2), np.nan, dtype=np.float32), 1)
