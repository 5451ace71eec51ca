"""Build the held-out cases of a dataset: a request with its history, and its target items."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.events.dataset.reader import Dataset
from chronorec.events.dataset.split import PartitionArray, Split, SplitPartition
from chronorec.events.jagged import (
    EMPTY_INTS,
    Events,
    Ints,
    Mask,
    Requests,
    compute_offsets,
    encode_pairs,
    hash_to_uniform,
    mark_run_starts,
)

_USER_SEED = 0xCA5E  # independent of the run's seed, so that every model is evaluated on the same users
_EVENTS_PER_BATCH = 2**18

# Maps (events, held-out mask, split) to two event masks: the first target of each case, and all targets.
CaseSelector = Callable[[Events, Mask, Split], tuple[Mask, Mask]]


@dataclass(frozen=True)
class EvaluationCases:
    requests: Requests
    targets: Ints  # distinct (case, item) keys, sorted
    no_history_count: int  # cases that are skipped because their history has no trained item

    @classmethod
    def create_empty(cls) -> "EvaluationCases":
        return cls(Requests.create_empty(), EMPTY_INTS, 0)

    @property
    def target_cases(self) -> Ints:
        return self.targets >> 32

    @property
    def target_items(self) -> Ints:
        return self.targets & (2**32 - 1)


def compute_user_share(dataset: Dataset, part: SplitPartition, max_events: int) -> float:
    """Return the fraction of users to sample so that they have about `max_events` events in `part`."""
    return min(max_events / max(dataset.manifest.counts.get_event_count(part), 1), 1.0)


def load_held_out_cases(
    dataset: Dataset,
    part: SplitPartition,
    select_cases: CaseSelector,
    user_share: float,
    ranks: DistributedContext,
    score_from: int = 0,
) -> Iterator[EvaluationCases]:
    """Yield this rank's cases from time `score_from` on, in batches. Each user belongs to exactly one rank."""
    group_samples: list[tuple[Events, PartitionArray]] = []
    groups = range(ranks.rank, len(dataset.groups), ranks.size)

    def read_sample(group: int) -> tuple[Events, PartitionArray]:
        events, parts = dataset.read_group(group)
        events, parts = events[parts != SplitPartition.COPY], parts[parts != SplitPartition.COPY]
        is_user_sampled = hash_to_uniform(events.users[events.offsets[:-1]], _USER_SEED) < user_share
        is_selected = events.broadcast_to_events(is_user_sampled & (events.count_by_user(parts == part) > 0))
        return events[is_selected], parts[is_selected]

    for group, group_sample in zip(groups, dataset.map_groups(read_sample, groups), strict=True):
        group_samples.append(group_sample)
        if group == groups[-1] or sum(len(parts) for _, parts in group_samples) >= _EVENTS_PER_BATCH:
            events = Events.concatenate([events for events, _ in group_samples])
            held_out = np.concatenate([parts for _, parts in group_samples]) == part
            yield _build_cases(dataset, events, *select_cases(events, held_out, dataset.manifest.split), score_from)
            group_samples = []


def select_each_timestamp(events: Events, held_out: Mask, split: Split) -> tuple[Mask, Mask]:
    """Select one case per held-out (user, time). Under leave-one-out, each held-out event is a case, even if tied."""
    if split.kind == "leave-one-out":
        return held_out, held_out
    return held_out & (mark_run_starts(events.users) | mark_run_starts(events.times)), held_out


def select_last_fifth(events: Events, held_out: Mask, split: Split) -> tuple[Mask, Mask]:
    """Select one case per held-out user: the first 80% of events are the history and the rest are the targets."""
    position = (
        np.cumsum(held_out) - events.broadcast_to_events(compute_offsets(events.count_by_user(held_out))[:-1]) - 1
    )
    first_target = events.broadcast_to_events(events.count_by_user(held_out) * 4 // 5)
    return held_out & (position == first_target), held_out & (position >= first_target)


def _build_cases(
    dataset: Dataset, events: Events, is_first_target: Mask, held_out: Mask, score_from: int
) -> EvaluationCases:
    case_starts = np.flatnonzero(is_first_target)
    # Datasets written by the first release keep duplicate events, so a history may contain its case's target.
    is_eligible = (events.times[case_starts] >= score_from) & ~events.mark_duplicates()[case_starts]
    is_trained = dataset.item_counts[events.items] > 0
    trained_offsets = compute_offsets(is_trained.astype(np.int64))
    starts, ends = (
        trained_offsets[events.broadcast_to_events(events.offsets[:-1])[case_starts]],
        trained_offsets[case_starts],
    )
    is_scored = is_eligible & (ends > starts)
    target_cases = np.cumsum(is_first_target)[held_out] - 1
    targets = encode_pairs(np.cumsum(is_scored)[target_cases] - 1, events.items[held_out])[is_scored[target_cases]]
    requests = Requests(events[is_trained], events.users[case_starts], starts, ends, events.times[case_starts])[
        is_scored
    ]
    return EvaluationCases(requests, np.unique(targets), int((is_eligible & ~is_scored).sum()))
