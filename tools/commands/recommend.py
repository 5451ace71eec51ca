"""The `recommend`, `explain` and `when` commands."""

import sys
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from chronorec.events.dataset.reader import SeenItemRule
from chronorec.events.ingest.item_metadata import read_item_ids
from chronorec.events.ingest.sources import Log
from chronorec.events.schema import ReadOptions
from chronorec.events.storage.paths import require_local_path
from chronorec.serving.pipeline.explanation import BestTimesResult, Explanation
from chronorec.serving.pipeline.output_writer import (
    RecommendResult,
    check_output_file,
    write_csv,
    write_recommendations,
)
from chronorec.serving.recommender import RequestStatistics
from chronorec.serving.registry.client import load


def recommend(
    bundle: Path | str,
    history: Log,
    *,
    top: int = 10,
    at: str | None = None,
    seen: SeenItemRule | None = None,
    diversity: float | None = None,
    rerank: Path | str | None = None,
    allow: Path | str | None = None,
    block: Path | str | None = None,
    out: Path | str | None = None,
    memory: str | None = None,
    print_csv: bool = False,
    format: str | None = None,
    where: str | None = None,
    time_format: str | None = None,
    delimiter: str | None = None,
    **columns: str,
) -> RecommendResult:
    """Return each user's `top` items, or stream them to the CSV or Parquet file `out`.

    `history` may contain any number of users. `allow` and `block` are files of item ids.
    """
    out = require_local_path(out) if out else None
    if out:
        check_output_file(out)
    recommender, statistics = load(bundle), RequestStatistics()
    items, stored_read_options = recommender.bundle.items, recommender.manifest.reading
    id_lists = {
        option: read_item_ids(file, stored_read_options, items.contains_id)
        for option, file in (("allow", allow), ("block", block))
        if file
    }
    unknown_ids = {
        option: sum(not items.contains_id(item_id) for item_id in set(ids)) for option, ids in id_lists.items()
    }
    pipeline = recommender.create_pipeline(seen, diversity, load(rerank) if rerank else None, **id_lists)
    read_options = ReadOptions(
        columns=columns, format=format, where=where, time_format=time_format, delimiter=delimiter
    )
    tables = recommender.stream_recommendations(history, top, at, pipeline, statistics, read_options, memory)
    tables = chain([next(tables)], tables)  # raise input errors before the header is printed
    if out:
        write_recommendations(tables, out)
    elif print_csv:
        write_csv(tables, sys.stdout)
    rows = None if out or print_csv else pa.concat_tables(tables).to_pylist()
    return RecommendResult(
        users=statistics.users,
        users_without_history=statistics.users_without_history,
        dropped=dict(+statistics.dropped),
        unknown_ids={option: count for option, count in unknown_ids.items() if count},
        seen=pipeline.policy.seen,
        out=out,
        recommendations=rows,
    )


def explain(bundle: str, history: Log, **options: Any) -> Explanation:
    """Return one user's interests. `options` are those of `Recommender.explain`."""
    return load(bundle).explain(history, **options)


def when(bundle: str, history: Log, **options: Any) -> BestTimesResult:
    """Return the best times to recommend an item to one user. `options` are those of `Recommender.when`."""
    return load(bundle).when(history, **options)
