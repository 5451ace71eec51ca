"""Load a bundle into memory, and map between external ids and its rows."""

import copy
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import repeat

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import load

from chronorec.embeddings.backends.local import LocalTables
from chronorec.embeddings.distributed.devices import get_local_device
from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.embeddings.gpu_search import fits_on_gpu
from chronorec.embeddings.index import NO_ITEM, ShardedIndex
from chronorec.events.caching import CachedProperty
from chronorec.events.jagged import NO_USER, Events, Floats, Ints, Mask, Requests, compute_offsets
from chronorec.events.storage.paths import StoragePath
from chronorec.models.base import Retriever
from chronorec.models.registry import build_model
from chronorec.serving.bundle.index_builder import TARGET_RECALL, set_search_parameters
from chronorec.serving.bundle.manifest import (
    TABLE_FILE_ROWS,
    TOWER_FILENAME,
    USERS_FILENAME,
    BundleManifest,
    get_index_filename,
    get_items_filename,
    get_table_filename,
)
from chronorec.serving.inference.history_reader import ExternalIdRequests
from chronorec.serving.inference.retrieval import Retrieval
from chronorec.serving.inference.scoring import compute_candidate_scores


class Vocabulary:
    def __init__(self, ids: pa.ChunkedArray, rows: Ints) -> None:
        self._ids, self._rows = ids.combine_chunks(), rows

    @CachedProperty
    def _row_by_id(self) -> dict[str, int]:
        """A dict from id to row, cached because an Arrow lookup rehashes all ids on every call."""
        return dict(zip(self._ids.to_pylist(), self._rows.tolist(), strict=True))

    def find_rows(self, ids: Sequence[str]) -> Ints:
        """Return the row of each of `ids`, or -1 for an unknown id."""
        return np.fromiter(map(self._row_by_id.get, ids, repeat(-1)), np.int64, len(ids))

    def contains_id(self, id: str) -> bool:
        return id in self._row_by_id

    def get_ids(self, rows: Ints) -> pa.Array:
        return self._ids.take(np.searchsorted(self._rows, rows))


class Bundle:
    def __init__(self, directory: StoragePath) -> None:
        self.manifest = manifest = BundleManifest.read(directory)
        read_file = partial(manifest.read_verified_file, directory)

        def read_parquet(name: str, *columns: str) -> pa.Table:
            return pq.ParquetFile(pa.BufferReader(read_file(name))).read(list(columns))

        self.model = build_model(manifest.model, manifest.catalogue).eval()
        self.model.load_state_dict(load(read_file(TOWER_FILENAME)))
        weights = {name: torch.empty(table.rows, manifest.model.dim) for name, table in self.model.tables().items()}
        for name, table in weights.items():
            for start in range(0, len(table), TABLE_FILE_ROWS):
                table[start : start + TABLE_FILE_ROWS] = load(read_file(get_table_filename(name, start)))["rows"]
        self.tables = LocalTables(self.model.tables(), weights, torch.device("cpu"))

        shard_indices = range(manifest.shards)
        item_metadata = pa.concat_tables(
            read_parquet(get_items_filename(n), "item", "id", "events", "recent", "category") for n in shard_indices
        )
        self.rows: Ints = item_metadata["item"].to_numpy()
        self.items = Vocabulary(item_metadata["id"], self.rows)
        self._popularity = (item_metadata["events"].to_numpy(), item_metadata["recent"].to_numpy())
        self.categories = np.zeros(manifest.catalogue.items, dtype=np.int64)
        self.categories[self.rows] = item_metadata["category"].to_numpy()
        self.users: Vocabulary | None = None
        if USERS_FILENAME in manifest.checksums:
            self.users = Vocabulary(ids := read_parquet(USERS_FILENAME, "id")["id"], np.arange(len(ids)))
        self.retrieval: Retrieval | None = None
        if isinstance(self.model, Retriever):
            stored_shards = (
                faiss.deserialize_index(np.frombuffer(read_file(get_index_filename(n)), np.uint8))
                for n in shard_indices
            )
            get_exact_index = None if manifest.index == "Flat" else partial(self._get_exact_index, threading.Lock())
            index = ShardedIndex(
                (set_search_parameters(shard, manifest.search_effort) for shard in stored_shards),
                DistributedContext(),
                get_exact_index,
            )
            self.retrieval = Retrieval(self.model, self.tables, index)

    def copy_to_gpu(self) -> "Bundle":
        """Return a copy that runs on this process's GPU with exact search, or `self` if GPU memory is insufficient.

        Also return `self` if the index is below `TARGET_RECALL`: exact results would misrepresent what it serves.
        """
        device, weights, recall = get_local_device(), self.tables.get_weights(), self.manifest.index_recall
        byte_count = 2 * sum(table.nbytes for table in weights.values())  # the tables and the index
        if not fits_on_gpu(byte_count, device) or (recall is not None and recall < TARGET_RECALL):
            return self
        bundle = copy.copy(self)
        bundle.model = copy.deepcopy(self.model).to(device)
        bundle.tables = LocalTables(
            self.tables.tables, {name: rows.to(device) for name, rows in weights.items()}, device
        )
        if isinstance(bundle.model, Retriever):
            bundle.retrieval = Retrieval.build_from_model(bundle.model, bundle.tables, self.rows, DistributedContext())
        return bundle

    def _get_exact_index(self, lock: AbstractContextManager[bool]) -> ShardedIndex:
        with lock:  # concurrent requests would each build a copy
            return self._exact_index

    @CachedProperty
    def _exact_index(self) -> ShardedIndex:
        assert isinstance(self.model, Retriever)
        return Retrieval.build_from_model(self.model, self.tables, self.rows, DistributedContext()).index

    @CachedProperty
    def rows_by_popularity(self) -> Ints:
        """Item rows by descending event count in the newest tenth of the log, then by count in the entire log."""
        return self.rows[np.lexsort([-counts for counts in self._popularity])]

    def map_requests(self, external_requests: ExternalIdRequests) -> tuple[Requests, Mask]:
        """Map `external_requests` to this model's rows, dropping unknown items.

        Return the requests that still have a history, and the mask that selects them.
        """
        source_requests, events = external_requests.requests, external_requests.requests.events
        rows = _lookup_rows(self.items, external_requests.item_ids, events.items)
        is_known = rows != NO_ITEM
        known_offsets = compute_offsets(is_known.astype(np.int64))
        users = (
            _lookup_rows(self.users, external_requests.user_ids, source_requests.users)
            if self.users
            else np.full(len(source_requests), NO_USER)
        )
        known_events = Events(events.users[is_known], rows[is_known], events.times[is_known])
        requests = Requests(
            known_events,
            users,
            known_offsets[source_requests.starts],
            known_offsets[source_requests.ends],
            source_requests.times,
        )
        has_history = requests.ends > requests.starts
        return requests[has_history], has_history

    def score_candidates(self, external_requests: ExternalIdRequests, item_ids: list[str], candidates: Ints) -> Floats:
        """Return [requests, C] scores of `candidates`, which are indices into `item_ids`.

        The score is -inf where the candidate, or every item of the history, is unknown.
        """
        requests, has_history = self.map_requests(external_requests)
        rows = np.append(self.items.find_rows(item_ids), NO_ITEM)[candidates]
        scores = np.full(candidates.shape, -np.inf, dtype=np.float32)
        scores[has_history] = compute_candidate_scores(
            self.model, self.tables, requests, rows[has_history], DistributedContext()
        )
        return scores


def _lookup_rows(vocabulary: Vocabulary, ids: list[str], indices: Ints) -> Ints:
    """Return the rows of `ids` at `indices`, with min(len(ids), len(indices)) lookups."""
    if len(indices) < len(ids):
        return vocabulary.find_rows([ids[index] for index in indices.tolist()])
    return vocabulary.find_rows(ids)[indices]
