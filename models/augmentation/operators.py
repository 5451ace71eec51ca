"""TiCoSeRec's five augmentation operators, vectorised over a jagged batch.

`sizes` has one value per history; 0 leaves that history unchanged. An operator is applied where `costs` are lowest,
and ties are broken at random. Costs derived from the time intervals give TiCoSeRec, and equal costs give CoSeRec.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import numpy.typing as npt

from chronorec.events.jagged import Events, Ints, Mask, compute_offsets, compute_run_stds, concatenate_ranges

Costs = npt.NDArray[np.float64]
Random = np.random.Generator


@dataclass(frozen=True)
class AugmentedSequences(Events):
    """Histories whose `users` field holds consecutive history indexes from 0."""

    @cached_property
    def positions(self) -> Ints:
        return np.arange(len(self)) - self.offsets[self.users]

    @cached_property
    def has_gap(self) -> Mask:
        """Whether a gap follows each token: false only for the last token of a history."""
        return self.positions < self.lengths[self.users] - 1

    @cached_property
    def gaps(self) -> Costs:
        return np.where(self.has_gap, np.diff(self.times, append=0), 0).astype(float)


def select_lowest_cost_gaps(sequences: AugmentedSequences, costs: Costs, sizes: Ints, rng: Random) -> Mask:
    """Select the tokens before each history's `sizes` lowest-cost gaps, or before all its gaps if it has fewer."""
    is_selected = np.zeros(len(sequences), dtype=bool)
    indexes = np.flatnonzero(sequences.has_gap & (sizes[sequences.users] > 0))
    owners = sequences.users[indexes]
    order = np.lexsort((rng.random(len(indexes)), costs[indexes], owners))
    is_selected[indexes[order]] = sequences.positions[indexes] < sizes[owners]
    return is_selected


def insert_items(
    sequences: AugmentedSequences, costs: Costs, sizes: Ints, neighbours: Ints, rng: Random
) -> AugmentedSequences:
    """Insert the nearest neighbour of the preceding item at the midpoint of each selected gap."""
    preceding = np.flatnonzero(select_lowest_cost_gaps(sequences, costs, sizes, rng))
    users, items, times = sequences.users, sequences.items, sequences.times
    return AugmentedSequences(
        np.insert(users, preceding + 1, users[preceding]),
        np.insert(items, preceding + 1, neighbours[items[preceding]]),
        np.insert(times, preceding + 1, times[preceding] + (times[preceding + 1] - times[preceding]) // 2),
    )


def substitute_items(
    sequences: AugmentedSequences, costs: Costs, sizes: Ints, neighbours: Ints, rng: Random
) -> AugmentedSequences:
    """Replace the item before each selected gap with its nearest neighbour."""
    is_selected = select_lowest_cost_gaps(sequences, costs, sizes, rng)
    return replace(sequences, items=np.where(is_selected, neighbours[sequences.items], sequences.items))


def mask_items(sequences: AugmentedSequences, costs: Costs, sizes: Ints, rng: Random) -> AugmentedSequences:
    """Remove the item before each selected gap. The paper replaces it with padding, which jagged batches lack."""
    return sequences[~select_lowest_cost_gaps(sequences, costs, sizes, rng)]


def crop_window(sequences: AugmentedSequences, sizes: Ints, by_time: bool, rng: Random) -> AugmentedSequences:
    """Keep only the selected window of each history."""
    return sequences[_select_windows(sequences, sizes, by_time, rng) | (sizes == 0)[sequences.users]]


def reorder_window(sequences: AugmentedSequences, sizes: Ints, by_time: bool, rng: Random) -> AugmentedSequences:
    """Shuffle the items in the selected window of each history. Timestamps are unchanged."""
    indexes = np.flatnonzero(_select_windows(sequences, sizes, by_time, rng))
    items = sequences.items.copy()
    items[indexes] = items[indexes[np.lexsort((rng.random(len(indexes)), sequences.users[indexes]))]]
    return replace(sequences, items=items)


def _select_windows(sequences: AugmentedSequences, sizes: Ints, by_time: bool, rng: Random) -> Mask:
    """Select each history's window of `sizes` tokens with the lowest gap variance. The latest window wins ties.

    The selection is random if `by_time` is false, or for a window of one token, which has no gaps.
    """
    window_counts = np.where(sizes > 0, sequences.lengths - sizes + 1, 0)
    starts = concatenate_ranges(sequences.offsets[:-1], sequences.offsets[:-1] + window_counts)
    owners = sequences.users[starts]
    costs = rng.random(len(starts))
    if by_time:
        has_gaps = sizes[owners] > 1
        costs[has_gaps] = compute_run_stds(sequences.gaps, starts[has_gaps], sizes[owners[has_gaps]] - 1)
    best_starts = starts[np.lexsort((-starts, costs, owners))[compute_offsets(window_counts)[:-1][sizes > 0]]]
    is_selected = np.zeros(len(sequences), dtype=bool)
    is_selected[concatenate_ranges(best_starts, best_starts + sizes[sizes > 0])] = True
    return is_selected
