"""Tests of the GPU search implementation, run on the CPU."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from chronorec.embeddings.gpu_search import TorchShard
from support.search import VECTOR_KINDS, assert_same_as_faiss, create_vectors


@given(st.integers(0, 300), st.integers(1, 400), st.integers(0, 40))
def test_small_shard_matches_faiss(item_count, k, query_count):
    items, (vectors, queries) = 3 * np.arange(item_count), create_vectors("normal", item_count, 5)
    assert_same_as_faiss(TorchShard(items, torch.from_numpy(vectors)), items, vectors, queries[:query_count], k)


@pytest.mark.parametrize("kind", VECTOR_KINDS)
def test_fp16_search_with_fp32_fallback_matches_faiss(kind, monkeypatch):
    items, (vectors, queries) = 3 * np.arange(40_001), create_vectors(kind, 40_001, 12)
    shard, fallback_counts = TorchShard(items, torch.from_numpy(vectors)), []
    search_fp32 = shard._search_fp32
    monkeypatch.setattr(
        shard, "_search_fp32", lambda subset, k: fallback_counts.append(len(subset)) or search_fp32(subset, k)
    )
    assert_same_as_faiss(shard, items, vectors, queries, 20)
    assert fallback_counts == {"normal": [0], "offset": [40], "outlier": [40]}.get(kind, fallback_counts)
