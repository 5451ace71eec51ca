"""Choose and build a bundle's index shards, and tune their search parameters to `TARGET_RECALL`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import faiss
import numpy as np
import torch

from chronorec.embeddings.distributed.devices import get_local_device
from chronorec.embeddings.gpu_search import TorchShard, fits_on_gpu
from chronorec.embeddings.index import NO_ITEM, build_flat_shard, merge_results
from chronorec.events.errors import UserError
from chronorec.events.jagged import Floats, Ints, encode_pairs
from chronorec.events.storage.sql import get_first_line

MAX_SHARDS = 4096
MAX_EXACT_ITEMS = 100_000
TARGET_RECALL = 0.95
_ITEMS_PER_SHARD = 500_000
_RECALL_DEPTH = 50
_MIN_IVF_WIDTH = 4
_POINTS_PER_CLUSTER = 40  # training points; Faiss needs at least 39
_PARAMETER_GROWTH_FACTOR = 1.5
_MAX_EF_SEARCH = 4096
_MAX_REFINE_FACTOR = 64

SearchResults = tuple[Floats, Ints]


@dataclass(frozen=True)
class IndexOptions:
    """Faiss factory string and shard count. A field that is None is derived from the catalogue size."""

    factory: str | None = None
    shards: int | None = None

    def __post_init__(self) -> None:
        if self.shards is not None and not 1 <= self.shards <= MAX_SHARDS:
            raise UserError(f"--shards ({self.shards}) must be between 1 and {MAX_SHARDS}.")

    def check_width(self, width: int) -> None:
        if self.factory is not None:
            _create_empty_index(self.factory, width)

    def choose_shard_count(self, item_count: int) -> int:
        return self.shards or min(-(-item_count // _ITEMS_PER_SHARD), MAX_SHARDS)

    def choose_factory(self, item_count: int, width: int) -> str:
        cluster_count = 1 << ((item_count // self.choose_shard_count(item_count)).bit_length() + 1) // 2
        is_small = (
            item_count <= MAX_EXACT_ITEMS
            or width < _MIN_IVF_WIDTH
            or self.choose_shard_count(item_count) > item_count // 5000
        )
        return self.factory or ("Flat" if is_small else f"IVF{cluster_count},Flat")


def build_shard(factory: str, items: Ints, vectors: Floats) -> faiss.Index:
    if factory == "Flat" or not len(items):
        return build_flat_shard(items, vectors)
    shard = _create_empty_index(factory, vectors.shape[1])
    quantizer = None
    if ivf_index := faiss.try_extract_index_ivf(shard):
        ivf_index.cp.max_points_per_centroid, ivf_index.cp.min_points_per_centroid = _POINTS_PER_CLUSTER, 1
        quantizer = _enable_l2_clustering(ivf_index)
    try:
        shard.train(vectors)
        shard.add_with_ids(vectors, items)
    except RuntimeError as error:
        raise UserError(
            f"--index {factory} cannot be built on {len(items):,} items per shard: {_extract_faiss_message(error)}"
        ) from None
    if quantizer is not None:
        quantizer.metric_type = faiss.METRIC_INNER_PRODUCT  # queries probe the centroids by inner product
    return shard


def _enable_l2_clustering(ivf_index: faiss.IndexIVF) -> faiss.IndexFlat | None:
    """Make `ivf_index` cluster by L2 distance. Return its quantizer, or None if the metric cannot be changed.

    By default Faiss clusters by direction only, which scatters the top-scoring high-norm vectors among low-norm ones.
    """
    quantizer = faiss.downcast_index(ivf_index.quantizer)
    if not isinstance(quantizer, faiss.IndexFlat):  # a graph quantizer is built for a fixed metric
        return None
    ivf_index.cp.spherical, quantizer.metric_type = False, faiss.METRIC_L2
    return quantizer


def _create_empty_index(factory: str, width: int) -> faiss.Index:
    try:
        index = faiss.index_factory(width, factory, faiss.METRIC_INNER_PRODUCT)
        if index.metric_type != faiss.METRIC_INNER_PRODUCT:
            raise UserError(f"--index {factory} cannot search by inner product. Try Flat, IVF1024,Flat or HNSW32.")
        return index if isinstance(index, faiss.IndexIDMap) else faiss.IndexIDMap(index)
    except RuntimeError as error:
        raise UserError(
            f"--index {factory} is not a valid Faiss factory string for width {width}: {_extract_faiss_message(error)}"
        ) from None


def _extract_faiss_message(error: RuntimeError) -> str:
    return get_first_line(error).rpartition("Error: ")[2].rpartition(": ")[2]


def set_search_parameters(shard: faiss.Index, search_effort: str) -> faiss.Index:
    """Apply `search_effort`, a Faiss parameter string such as `nprobe=32,k_factor_rf=4`, and return `shard`."""
    if search_effort and shard.ntotal:
        faiss.ParameterSpace().set_index_parameters(shard, search_effort)  # type: ignore[arg-type]
    return shard


class IndexTuningResult(NamedTuple):
    search_effort: str
    recall: float


class IndexTuner:
    """Accumulate exact top-k results for `queries`, shard by shard, as ground truth for tuning recall."""

    def __init__(self, queries: Floats, item_count: int) -> None:
        self.queries, self.depth = queries, min(_RECALL_DEPTH, item_count)
        self._exact_results: list[SearchResults] = []
        self._parameter_candidates: list[list[str]] = []

    def add_shard(self, shard: faiss.Index, items: Ints, vectors: Floats) -> None:
        if len(items):
            self._exact_results = [merge_results([*self._exact_results, self._search_exactly(items, vectors)])]
            self._parameter_candidates = _list_parameter_candidates(shard)

    def _search_exactly(self, items: Ints, vectors: Floats) -> SearchResults:
        if fits_on_gpu(vectors.nbytes, device := get_local_device()):
            return TorchShard(items, torch.tensor(vectors, device=device)).search(self.queries, self.depth)
        scores, indices = faiss.knn(self.queries, vectors, self.depth, faiss.METRIC_INNER_PRODUCT)  # no copy
        return scores, np.where(indices < 0, NO_ITEM, items[indices])

    def tune_parameters(self, iterate_shards: Callable[[], Iterator[faiss.Index]]) -> IndexTuningResult:
        """Minimize the search parameters one at a time, keeping those not yet tuned at their maximum."""
        settings = [values[-1] for values in self._parameter_candidates]
        result = None
        for index, values in enumerate(self._parameter_candidates):
            efforts = [",".join([*settings[:index], value, *settings[index + 1 :]]) for value in values]
            result = self._choose_effort(efforts, iterate_shards)
            settings = result.search_effort.split(",")
        return result or self._choose_effort([""], iterate_shards)

    def _choose_effort(
        self, efforts: list[str], iterate_shards: Callable[[], Iterator[faiss.Index]]
    ) -> IndexTuningResult:
        """Return the lowest of `efforts` whose recall is two standard errors above `TARGET_RECALL`.

        If there is none, return the lowest with the best recall (within 0.005, if the best is below the target).
        """
        results = []
        for search_effort in efforts:
            recalls = self._compute_recalls(
                merge_results(
                    [
                        set_search_parameters(shard, search_effort).search(self.queries, self.depth)
                        for shard in iterate_shards()
                    ]
                )
            )
            results.append(IndexTuningResult(search_effort, float(recalls.mean())))
            if recalls.mean() - 2 * recalls.std() / len(recalls) ** 0.5 >= TARGET_RECALL:
                return results[-1]
        best_recall = max(recall for _, recall in results)
        return next(
            result
            for result in results
            if result.recall >= (best_recall if best_recall >= TARGET_RECALL else best_recall - 0.005)
        )

    def _compute_recalls(self, results: SearchResults) -> np.ndarray:
        [(exact_scores, exact_items)], (scores, items) = self._exact_results, results
        query_indices = np.arange(len(items))[:, None]
        is_tied = np.isclose(scores, exact_scores[:, -1:], rtol=1e-6, atol=1e-6)  # exact search may return either
        return (np.isin(encode_pairs(query_indices, items), encode_pairs(query_indices, exact_items)) | is_tied).mean(1)


def _list_parameter_candidates(shard: faiss.Index) -> list[list[str]]:
    """Return the candidate settings, in increasing order, of each search parameter that `shard` supports."""

    def list_geometric_settings(name: str, minimum: int, maximum: int) -> list[str]:
        step_count = int(np.log(maximum / minimum) / np.log(_PARAMETER_GROWTH_FACTOR)) + 2
        return [
            f"{name}={value}" for value in np.unique(np.geomspace(minimum, maximum, step_count).round().astype(int))
        ]

    def supports_setting(setting: str) -> bool:
        try:
            set_search_parameters(shard, setting)
        except RuntimeError:
            return False
        return True

    candidates = []
    if ivf_index := faiss.try_extract_index_ivf(shard):
        candidates.append(list_geometric_settings("nprobe", max(ivf_index.nlist // 256, 1), ivf_index.nlist))
    elif supports_setting(f"efSearch={_RECALL_DEPTH}"):
        candidates.append(list_geometric_settings("efSearch", _RECALL_DEPTH, _MAX_EF_SEARCH))
    if supports_setting("k_factor_rf=1"):  # a refiner rescores only this many times k results, 1 by default
        candidates.append(list_geometric_settings("k_factor_rf", 1, _MAX_REFINE_FACTOR))
    return candidates
