import numpy as np

from chronorec.embeddings.index import build_flat_shard


def create_vectors(kind, item_count, width, seed=0):
    """Return item vectors and 40 queries. For every `kind` but "normal", scores collide or overflow in fp16."""
    rng = np.random.default_rng(seed)
    vectors, queries = (rng.standard_normal((count, width), dtype=np.float32) for count in (item_count, 40))
    if kind == "offset":
        vectors += 300
    elif kind == "outlier":
        vectors[:1] *= 1e6
    elif kind == "negative":
        vectors, queries = -np.abs(vectors), np.abs(queries)
    elif kind == "ties":
        vectors, queries[0] = vectors.round(), 0
    return vectors, queries


def assert_same_as_faiss(shard, items, vectors, queries, k):
    (scores, result_items), (expected_scores, _) = (
        shard.search(queries, k),
        build_flat_shard(items, vectors).search(queries, k),
    )
    result_count = min(k, len(items))
    assert scores.shape == result_items.shape == (len(queries), k) and (result_items[:, result_count:] == -1).all()
    result_vectors = vectors[np.searchsorted(items, result_items[:, :result_count])]
    tolerance = 1e-6 * np.einsum("qkd,qd->qk", np.abs(result_vectors), np.abs(queries)) + 1e-6
    assert (np.abs(scores[:, :result_count] - expected_scores[:, :result_count]) <= tolerance).all()
    assert (np.abs(np.einsum("qkd,qd->qk", result_vectors, queries) - scores[:, :result_count]) <= tolerance).all()
    assert all(len(set(row)) == result_count for row in result_items[:, :result_count].tolist())


VECTOR_KINDS = ["normal", "offset", "outlier", "negative", "ties"]
