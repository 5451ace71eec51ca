"""The nearest neighbour of each item by CoSeRec's co-occurrence similarity. No other neighbours are stored."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
from scipy import sparse

from chronorec.events.jagged import Events, Ints, compute_offsets, concatenate_ranges, mark_run_starts

# Longer histories are split into baskets of this size, so the cost is linear in the event count, not quadratic.
MAX_BASKET_SIZE = 100
_PAIRS_PER_BLOCK = 2**23


def find_nearest_neighbours(histories: Iterable[Events], item_count: int, trained_items: Ints, seed: int) -> Ints:
    """Return the [item_count] array of each item i's most similar item j.

    The similarity is the sum over shared users of 1 / ln(1 + the user's item count), divided by sqrt(users(i)
    users(j)). An item that shares no user with another gets a random element of `trained_items`.
    """
    baskets = sparse.vstack([_build_basket_matrix(events, item_count) for events in histories], format="csr")
    basket_sizes = np.diff(baskets.indptr)
    by_item = baskets.T.tocsr()
    # 1 / sqrt(users(i)) is constant within a row, so it does not change the row's argmax.
    weighted = sparse.diags_array(1 / np.log1p(basket_sizes)) @ baskets
    weighted = weighted @ sparse.diags_array(np.maximum(np.diff(by_item.indptr), 1) ** -0.5)
    neighbours = np.random.default_rng(seed).choice(trained_items, item_count)
    pair_counts = np.minimum(by_item @ basket_sizes, item_count).astype(np.int64)
    for start, end in pairwise(
        [*np.flatnonzero(mark_run_starts(compute_offsets(pair_counts)[:-1] // _PAIRS_PER_BLOCK)), item_count]
    ):
        block = by_item[start:end] @ weighted
        rows = np.repeat(np.arange(start, end), np.diff(block.indptr))
        similarity = np.where(block.indices == rows, 0, block.data)
        row_maxima = np.zeros(end - start)
        np.maximum.at(row_maxima, rows - start, similarity)
        is_maximum = (similarity == row_maxima[rows - start]) & (similarity > 0)
        neighbours[rows[is_maximum]] = block.indices[is_maximum]
    return neighbours


def _build_basket_matrix(events: Events, item_count: int) -> sparse.csr_array:
    """Return a binary [baskets, item_count] matrix that is 1 where a basket contains an item."""
    is_basket_start = concatenate_ranges(np.zeros_like(events.lengths), events.lengths) % MAX_BASKET_SIZE == 0
    offsets = np.append(np.flatnonzero(is_basket_start), len(events))
    baskets = sparse.csr_array(
        (np.ones(len(events), np.float32), events.items.copy(), offsets), (len(offsets) - 1, item_count)
    )
    baskets.sum_duplicates()
    return baskets.sign()
