"""The `Recommender` that `load` returns. Its inputs and results use the external ids of the log."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from chronorec.embeddings.index import NO_ITEM
from chronorec.events.dataset.reader import SeenItemRule
from chronorec.events.errors import UserError
from chronorec.events.ingest.sources import Log
from chronorec.events.schema import ReadOptions
from chronorec.serving.bundle.loader import Bundle
from chronorec.serving.inference.history_reader import ExternalIdRequests, HistoryReader, TimeValue
from chronorec.serving.pipeline.explanation import BestTimesResult, Explanation, explain_interests, find_best_times
from chronorec.serving.pipeline.top_k import RERANK_COUNT, Ids, TopKPipeline

_RESULT_ROWS_PER_BATCH = 2**18
_MIN_GPU_USERS, _MIN_GPU_EVENTS = 1000, 2**18  # above either, a GPU copy of the bundle is worth its cost


@dataclass
class RequestStatistics:
    """Counts of a history's users and dropped rows. They are final once `stream_recommendations` is exhausted."""

    users: int = 0
    users_without_history: int = 0
    dropped: Counter[str] = field(default_factory=Counter)


class Recommender:
    def __init__(self, bundle: Bundle, version: str | None = None) -> None:
        self.bundle, self.manifest = bundle, bundle.manifest
        self.version = version or bundle.manifest.fingerprint  # the registry version, else the fingerprint
        self._reader = HistoryReader(self.manifest.reading, self.manifest.catalogue.timezone, self.manifest.known_until)

    def recommend(
        self,
        history: Log,
        top: int = 10,
        at: TimeValue | None = None,
        *,
        seen: SeenItemRule | None = None,
        diversity: float | None = None,
        rerank: "Recommender | None" = None,
        allow: Ids | None = None,
        block: Ids | None = None,
        memory: str | None = None,
        **columns: str,
    ) -> Any:
        """Return each user's `top` items, as a table of `user_id`, `rank`, `item_id` and `score`.

        `history` is any log that `prepare` accepts, or a list of dicts of `user_id`, `item_id` and `timestamp`.
        Events after `at` are ignored. `user=`, `item=` and `time=` override its column names. A user with no known
        item gets recently popular items, with null scores. The result is a pandas or Polars DataFrame if `history` is
        one, and otherwise an Arrow table. `memory` is DuckDB's memory limit for sorting the history (default: 1GB).
        """
        pipeline = self.create_pipeline(seen, diversity, rerank, allow, block)
        table = pa.concat_tables(
            self.stream_recommendations(
                history, top, at, pipeline, RequestStatistics(), ReadOptions(columns=columns), memory
            )
        )
        library = type(history).__module__.partition(".")[0]
        if library == "polars":
            import polars

            return polars.from_arrow(table)
        return table.to_pandas() if library == "pandas" else table

    def explain(
        self,
        history: Log,
        user: str | int | None = None,
        top: int = 5,
        at: TimeValue | None = None,
        memory: str | None = None,
    ) -> Explanation:
        """Return one user's interests, each with the history items assigned to it and the `top` items it retrieves."""
        return explain_interests(self.bundle, self._read_user_request(history, user, at, memory), top)

    def when(
        self,
        history: Log,
        item: str | int,
        user: str | int | None = None,
        top: int = 5,
        at: TimeValue | None = None,
        days: int = 7,
        memory: str | None = None,
    ) -> BestTimesResult:
        """Return the `top` hours at which to recommend `item` to one user, within `days` days after `at`."""
        return find_best_times(self.bundle, self._read_user_request(history, user, at, memory), str(item), top, days)

    def create_pipeline(
        self,
        seen: SeenItemRule | None = None,
        diversity: float | None = None,
        rerank: "Recommender | None" = None,
        allow: Ids | None = None,
        block: Ids | None = None,
    ) -> TopKPipeline:
        policy = self.manifest.policy.apply_overrides(seen, diversity, self.manifest.catalogue.categories)
        return TopKPipeline(self.bundle, policy, rerank.bundle if rerank else None, allow, block)

    def stream_recommendations(
        self,
        history: Log,
        top: int,
        at: TimeValue | None,
        pipeline: TopKPipeline,
        statistics: RequestStatistics,
        read_options: ReadOptions,
        memory: str | None = None,
        may_use_gpu: bool = True,
    ) -> Iterator[pa.Table]:
        """Yield the rows of `recommend` in batches of users, and update `statistics`."""
        users_per_batch = _RESULT_ROWS_PER_BATCH // max(top, RERANK_COUNT * bool(pipeline.ranker), 1) + 1
        for batch in self._reader.read_requests(history, at, read_options, statistics.dropped, memory):
            is_bulk = len(batch) >= _MIN_GPU_USERS or len(batch.requests.events) >= _MIN_GPU_EVENTS
            if may_use_gpu and is_bulk and not statistics.users:
                pipeline = pipeline.copy_to_gpu()
            statistics.users += len(batch)
            is_unknown = self.bundle.items.find_rows(batch.item_ids) == NO_ITEM
            statistics.dropped["unknown item"] += int(is_unknown[batch.requests.events.items].sum())
            for start in range(0, len(batch), users_per_batch):
                scores, items = pipeline.compute_top_k(
                    batch[start : start + users_per_batch] if len(batch) > users_per_batch else batch, top
                )
                statistics.users_without_history += int(np.isnan(scores[:, 0]).sum())
                user_indices, positions = valid_indices = np.nonzero(items != NO_ITEM)
                yield pa.table(
                    {
                        "user_id": pa.array(batch.user_ids[start : start + users_per_batch], pa.string()).take(
                            user_indices
                        ),
                        "rank": positions + 1,
                        "item_id": self.bundle.items.get_ids(items[valid_indices]),
                        "score": pa.array(scores[valid_indices], mask=~np.isfinite(scores[valid_indices])),
                    }
                )

    def _read_user_request(
        self, history: Log, user: str | int | None, at: TimeValue | None, memory: str | None
    ) -> ExternalIdRequests:
        for batch in self._reader.read_requests(history, at, ReadOptions(), Counter(), memory):
            if user is None and len(batch) > 1:
                raise UserError("The history has several users. Select one with --user.")
            if user is None or str(user) in batch.user_ids:
                index = 0 if user is None else batch.user_ids.index(str(user))
                return batch[index : index + 1]
        raise UserError(f"The history has no user '{user}'. Ids are matched exactly, as text.")
