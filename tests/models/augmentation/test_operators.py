"""Token n has item n, whose nearest neighbour is item n + 1000."""

import statistics
from itertools import accumulate, pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from chronorec.models.augmentation import operators
from chronorec.models.augmentation.operators import AugmentedSequences

NEIGHBOURS = np.arange(1000) + 1000
batches = st.lists(st.tuples(st.lists(st.integers(0, 6), max_size=14), st.integers(0, 15)), min_size=1, max_size=6)


def apply_operator(batch, operator, seed=0):
    """Yield each history's original items, gaps and size, and its items and times after `operator`."""
    times = [list(accumulate([1_700_000_000, *gaps])) for gaps, _ in batch]
    lengths = [len(history) for history in times]
    before = AugmentedSequences(
        np.repeat(np.arange(len(batch)), lengths), np.arange(sum(lengths)), np.concatenate(times) * 10**9
    )
    sizes = np.minimum([size for _, size in batch], lengths)
    after = operator(before, sizes, np.random.default_rng(seed))
    assert after.users[after.offsets[:-1]].tolist() == list(range(len(batch)))
    for user, (gaps, _) in enumerate(batch):
        old, new = before[before.users == user], after[after.users == user]
        assert (np.diff(new.times) >= 0).all()
        yield old.items.tolist(), gaps, int(sizes[user]), new.items.tolist(), new.times.tolist()


@given(batches)
def test_insert_adds_neighbours_in_largest_gaps(batch):
    for old, gaps, size, new, times in apply_operator(
        batch, lambda s, k, r: operators.insert_items(s, -s.gaps, k, NEIGHBOURS, r)
    ):
        indexes = [index for index, item in enumerate(new) if item >= 1000]
        assert [item for item in new if item < 1000] == old
        assert all(new[i] == new[i - 1] + 1000 and 2 * times[i] == times[i - 1] + times[i + 1] for i in indexes)
        assert sorted((gaps[old.index(new[i - 1])] for i in indexes), reverse=True) == sorted(gaps, reverse=True)[:size]


@given(batches)
def test_substitute_replaces_the_items_before_the_smallest_gaps(batch):
    for old, gaps, size, new, _ in apply_operator(
        batch, lambda s, k, r: operators.substitute_items(s, s.gaps, k, NEIGHBOURS, r)
    ):
        assert [item % 1000 for item in new] == old
        assert sorted(gaps[index] for index, item in enumerate(new) if item >= 1000) == sorted(gaps)[:size]


@given(batches, st.sampled_from([1, -1]))
def test_mask_removes_items_before_selected_gaps_and_keeps_last_item(batch, sign):
    for old, gaps, size, new, _ in apply_operator(batch, lambda s, k, r: operators.mask_items(s, sign * s.gaps, k, r)):
        assert new == sorted(new) and new[-1] == old[-1]
        masked_gaps = [sign * gaps[index] for index, item in enumerate(old) if item not in new]
        assert sorted(masked_gaps) == sorted(sign * gap for gap in gaps)[:size]


def find_lowest_variance_window(gaps, size):
    """Return the start index of the latest window with the lowest gap variance."""
    variances = [statistics.pvariance(gaps[start : start + size - 1]) for start in range(len(gaps) - size + 2)]
    return max(start for start, variance in enumerate(variances) if variance == min(variances))


@given(batches)
def test_crop_keeps_lowest_variance_window(batch):
    for old, gaps, size, new, _ in apply_operator(batch, lambda s, k, r: operators.crop_window(s, k, True, r)):
        start = find_lowest_variance_window(gaps, size) if size > 1 else old.index(new[0])
        assert new == (old[start : start + size] if size else old)


@given(batches)
def test_reorder_shuffles_only_lowest_variance_window(batch):
    for old, gaps, size, new, times in apply_operator(batch, lambda s, k, r: operators.reorder_window(s, k, True, r)):
        start = find_lowest_variance_window(gaps, size) if size > 1 else 0
        assert new[:start] + sorted(new[start : start + size]) + new[start + size :] == old
        assert [(later - earlier) // 10**9 for earlier, later in pairwise(times)] == gaps


def collect_outcomes(gaps, size, operator):
    return {
        tuple(new) for _, _, _, new, _ in [next(apply_operator([(gaps, size)], operator, seed)) for seed in range(80)]
    }


def test_ties_and_coserec_positions_are_selected_at_random():
    assert collect_outcomes([0, 0, 5], 1, lambda s, k, r: operators.mask_items(s, s.gaps, k, r)) == {
        (1, 2, 3),
        (0, 2, 3),
    }
    assert len(collect_outcomes([1, 2, 9], 1, lambda s, k, r: operators.mask_items(s, 0 * s.gaps, k, r))) == 3
    assert len(collect_outcomes([1, 1, 9, 4], 3, lambda s, k, r: operators.crop_window(s, k, False, r))) == 3
    assert len(collect_outcomes([1, 1, 9, 4], 3, lambda s, k, r: operators.reorder_window(s, k, True, r))) == 6
