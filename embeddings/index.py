"""Inner-product search over shards on one or more ranks, with Faiss on a CPU and PyTorch on a GPU."""

from collections.abc import Callable, Iterable
from functools import reduce

import faiss
import numpy as np
from torch import Tensor

from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.embeddings.gpu_search import TorchShard
from chronorec.events.jagged import Floats, Ints

NO_ITEM = -1  # the id that Faiss returns for a missing result

# Exact search is 25% faster if each thread's scores fit in its cache, and top-k uses a reservoir instead of a heap.
faiss.cvar.distance_compute_blas_query_bs = 128 * faiss.omp_get_max_threads()
faiss.cvar.distance_compute_min_k_reservoir = 10


def build_flat_shard(items: Ints, vectors: Floats) -> faiss.Index:
    """Build an exact Faiss index over `vectors` that returns `items` as ids."""
    _check_finite(vectors, "item vectors")
    shard = faiss.IndexIDMap(faiss.IndexFlatIP(vectors.shape[1]))
    shard.add_with_ids(vectors, items)
    return shard


def build_exact_shard(items: Ints, vectors: Tensor) -> faiss.Index | TorchShard:
    """Build an exact index on the device of `vectors` that returns `items` as ids."""
    if vectors.is_cpu:
        return build_flat_shard(items, vectors.numpy())
    _check_finite(vectors.sum(1).cpu().numpy(), "item vectors")
    return TorchShard(items, vectors)


class ShardedIndex:
    def __init__(
        self,
        shards: Iterable[faiss.Index | TorchShard],
        ranks: DistributedContext,
        get_exact_index: Callable[[], "ShardedIndex"] | None = None,
    ) -> None:
        """`shards` are this rank's shards. There must be at least one, which may be empty.

        `get_exact_index` returns the fallback index for queries on which approximate shards find too few items.
        """
        self.shards, self.get_exact_index = list(shards), get_exact_index
        self.ranks = ranks
        self.size = int(ranks.sum_array(np.array([sum(shard.ntotal for shard in self.shards)]))[0])

    def search(self, queries: Floats, k: int) -> tuple[Floats, Ints]:
        """Return the scores and items of each query's top `k` over all shards, best first. This is a collective.

        Missing results are `NO_ITEM` with a score of minus infinity.
        """
        _check_finite(queries, "query vectors")
        requests = self.ranks.gather_arrays(queries=queries, k=np.array([k]))
        local_results = [self._search_local_shards(request["queries"], request["k"].item()) for request in requests]
        received_columns = (self.ranks.exchange_arrays(list(column)) for column in zip(*local_results, strict=True))
        scores, items = merge_results(list(zip(*received_columns, strict=True)))
        return np.where(items == NO_ITEM, np.float32(-np.inf), scores), items

    def _search_local_shards(self, queries: Floats, k: int) -> tuple[Floats, Ints]:
        if len(queries) > 1 and (queries == queries[0]).all():  # the popularity model's queries are all equal
            scores, items = self._search_local_shards(queries[:1], k)
            return scores.repeat(len(queries), 0), items.repeat(len(queries), 0)
        scores, items = reduce(
            lambda *result_pair: merge_results(list(result_pair)), (shard.search(queries, k) for shard in self.shards)
        )
        if self.get_exact_index and (is_incomplete := items[:, min(k, self.size) - 1] == NO_ITEM).any():
            scores[is_incomplete], items[is_incomplete] = self.get_exact_index().search(queries[is_incomplete], k)
        return scores, items


def merge_results(results: list[tuple[Floats, Ints]]) -> tuple[Floats, Ints]:
    if len(results) == 1:
        return results[0]
    scores, items = (np.stack(column) for column in zip(*results, strict=True))
    return faiss.merge_knn_results(scores, items, keep_max=True)


def _check_finite(vectors: Floats, description: str) -> None:
    if not np.isfinite(vectors).all():
        raise FloatingPointError(f"The model's {description} are not finite, so it cannot rank items.")
