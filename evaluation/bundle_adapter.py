"""Evaluate a loaded bundle on any dataset, matching items and users by external id."""

from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from chronorec.embeddings.index import NO_ITEM
from chronorec.events.dataset.reader import Dataset
from chronorec.events.dataset.split import SplitPartition
from chronorec.events.jagged import Floats, Ints, Requests
from chronorec.serving.bundle.manifest import BundleManifest
from chronorec.serving.inference.history_reader import ExternalIdRequests
from chronorec.serving.pipeline.top_k import TopKPipeline


class BundleAdapter:
    """Run a `TopKPipeline` with requests and results expressed in the rows of `dataset`."""

    def __init__(self, pipeline: TopKPipeline, dataset: Dataset) -> None:
        self.pipeline, self.bundle = pipeline, pipeline.bundle
        self.item_ids, self.user_ids = (
            dataset.read_item_ids().combine_chunks(),
            dataset.read_user_ids().combine_chunks(),
        )

    def compute_top_k(self, requests: Requests, top: int) -> Ints:
        _, items = self.pipeline.compute_top_k(self._map_to_external_ids(requests), top)
        is_valid = items != NO_ITEM
        dataset_rows = pc.index_in(self.bundle.items.get_ids(items[is_valid]), value_set=self.item_ids)
        items[is_valid] = dataset_rows.fill_null(NO_ITEM).to_numpy()
        return items

    def score_candidates(self, requests: Requests, candidates: Ints) -> Floats:
        unique_items = np.unique(candidates[candidates != NO_ITEM])
        candidate_indices = np.where(candidates == NO_ITEM, NO_ITEM, np.searchsorted(unique_items, candidates))
        return self.bundle.score_candidates(
            self._map_to_external_ids(requests), self.item_ids.take(unique_items).to_pylist(), candidate_indices
        )

    def _map_to_external_ids(self, requests: Requests) -> ExternalIdRequests:
        items, item_indices = np.unique(requests.events.items, return_inverse=True)
        users, user_indices = np.unique(requests.users, return_inverse=True)
        indexed_requests = replace(requests, events=replace(requests.events, items=item_indices), users=user_indices)
        return ExternalIdRequests(
            indexed_requests, self.item_ids.take(items).to_pylist(), self.user_ids.take(users).to_pylist()
        )


def detect_data_leakage(bundle: BundleManifest, dataset: Dataset, part: SplitPartition, score_from: int) -> str | None:
    """Return why `bundle` may have been trained on the cases of `part` from time `score_from` on, or None."""
    manifest, split = dataset.manifest, dataset.manifest.split
    is_same_split = bundle.dataset_fingerprint == manifest.fingerprint and bundle.weights == "measured"
    if is_same_split and bundle.score_from <= score_from:
        return None
    if split.kind != "time":
        return f"it may have been trained on the held-out events, since the split is by {split.kind} and not by time"
    start_time = max(split.test_from if part == SplitPartition.TEST else split.validation_from, score_from)
    if bundle.known_until <= start_time:
        return None
    trained_until, scored_from = (manifest.format_time(bundle.known_until - 1), manifest.format_time(start_time))
    return f"it has seen events up to {trained_until}, and the {part.name.lower()} part begins at {scored_from}"
