"""Compute dataset statistics under the split and the `--min-events` filter, one row group at a time."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from chronorec.events.dataset.reader import DatasetCounts, RowGroups
from chronorec.events.dataset.split import Split, SplitPartition
from chronorec.events.errors import UserError
from chronorec.events.jagged import Events, Ints, Mask, encode_pairs, mark_run_starts
from chronorec.events.storage.thread_pool import map_concurrently


class _RowGroupStatistics(NamedTuple):
    training_items: Ints
    held_out_items: Ints
    recent_items: Ints
    counts: dict[str, int]
    shortest_gaps: list[int]  # one element, or empty if the row group has no gap


def compute_split_statistics(
    groups: RowGroups, split: Split, item_count: int, recent_from: int
) -> tuple[DatasetCounts, pa.Table, int]:
    """Return the dataset's counts after filtering, per-item statistics, and the shortest gap in training."""
    common_items = _find_k_core_items(groups, split, item_count)
    train_events = np.zeros(item_count, dtype=np.int64)
    held_out_events = np.zeros(item_count, dtype=np.int64)
    recent_events = np.zeros(item_count, dtype=np.int64)
    totals: Counter[str] = Counter()
    shortest_gaps: list[int] = []
    for group_statistics in map_concurrently(
        lambda group_index: _compute_group_statistics(groups[group_index], split, common_items, recent_from),
        range(len(groups)),
    ):
        np.add.at(train_events, group_statistics.training_items, 1)
        np.add.at(held_out_events, group_statistics.held_out_items, 1)
        np.add.at(recent_events, group_statistics.recent_items, 1)
        totals.update(group_statistics.counts)
        shortest_gaps += group_statistics.shortest_gaps
    if not totals["train_events"]:
        if totals["filtered_events"]:
            raise UserError(
                f"--min-events ({split.min_events}) filters out all training events: no set of users and items has "
                "that many events each. Lower --min-events."
            )
        raise UserError("The split leaves no training events. Reduce --validation and --test.")
    all_events = train_events + held_out_events
    counts = DatasetCounts(
        items=int(np.count_nonzero(all_events)), train_items=int(np.count_nonzero(train_events)), **totals
    )
    return (
        counts,
        pa.table({"train_events": train_events, "events": all_events, "recent": recent_events, "common": common_items}),
        min(shortest_gaps, default=0),
    )


def _compute_group_statistics(
    events: Events, split: Split, common_items: Mask, recent_from: int
) -> _RowGroupStatistics:
    partitions = split.assign_partitions(events, common_items)
    retained_users, training_events = (
        events.users[partitions >= SplitPartition.TRAIN],
        events[partitions == SplitPartition.TRAIN],
    )
    gaps = np.diff(training_events.times)[
        (mark_run_starts(training_events.times) & ~mark_run_starts(training_events.users))[1:]
    ]
    counts: dict[str, Any] = {
        f"{partition.name.lower()}_events": np.count_nonzero(partitions == partition) for partition in SplitPartition
    } | {
        "events": len(retained_users),
        "users": np.count_nonzero(mark_run_starts(retained_users)),
        "train_users": len(training_events.lengths),
        "train_baskets": len(training_events.lengths) + len(gaps),
        "train_repeats": np.count_nonzero(
            ~mark_run_starts(np.sort(encode_pairs(training_events.users, training_events.items)))
        )
        - np.count_nonzero(training_events.mark_duplicates()),
    }
    shortest_gaps = [int(gaps.min())] if len(gaps) else []
    held_out_items, recent_items = (
        events.items[partitions > SplitPartition.TRAIN],
        events.items[events.times >= recent_from],
    )
    return _RowGroupStatistics(training_events.items, held_out_items, recent_items, counts, shortest_gaps)


def _find_k_core_items(groups: RowGroups, split: Split, item_count: int) -> Mask:
    """Return the item mask of the k-core. Iterates, since dropping items lowers user counts and vice versa."""
    common_items = np.ones(item_count, dtype=bool)
    while split.min_events > 1:
        counts = np.zeros(item_count, dtype=np.int64)
        for events in groups:
            np.add.at(counts, events.items[split.mark_retained_events(events, common_items)], 1)
        next_common_items = counts >= split.min_events
        has_converged = not counts[~next_common_items].any()
        common_items = next_common_items
        if has_converged:
            break
    return common_items
