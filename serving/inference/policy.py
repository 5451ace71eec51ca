"""The ranking policy applied to a model's top items: seen-item filtering and ComiRec's diversity control."""

from collections.abc import Callable
from typing import get_args

import numpy as np
from pydantic import NonNegativeFloat

from chronorec.events.dataset.reader import SeenItemRule
from chronorec.events.errors import UserError, create_unknown_name_error
from chronorec.events.jagged import Floats, Ints, Requests
from chronorec.events.storage.records import Record

_CANDIDATES_PER_RESULT = 4  # oversampling factor for diversity reranking

TopItemsFunction = Callable[[Requests, int, bool], tuple[Floats, Ints]]


class RankingPolicy(Record):
    seen: SeenItemRule
    diversity: NonNegativeFloat = 0.0

    def apply_overrides(
        self, seen: SeenItemRule | None, diversity: float | None, category_rows: int
    ) -> "RankingPolicy":
        if seen and seen not in get_args(SeenItemRule):
            raise create_unknown_name_error("rule for seen items", seen, get_args(SeenItemRule))
        check_diversity(diversity or 0, category_rows)
        return RankingPolicy(seen=seen or self.seen, diversity=self.diversity if diversity is None else diversity)

    def select_items(
        self, find_top_items: TopItemsFunction, requests: Requests, top: int, categories: Ints
    ) -> tuple[Floats, Ints]:
        """Return [requests, top] scores and items. `categories` maps each item row to its category."""
        if not self.diversity:
            return find_top_items(requests, top, self.seen == "drop")
        scores, items = find_top_items(requests, _CANDIDATES_PER_RESULT * top, self.seen == "drop")
        # ComiRec greedily selects the maximum of score - diversity * (selected items of the same category).
        # Within a category, items are selected by descending score, so each penalty can be precomputed.
        penalties = self.diversity * count_previous_equals(categories[items]) * (categories[items] > 0)
        order = np.argsort(penalties - scores, axis=1, kind="stable")[:, :top]
        return np.take_along_axis(scores, order, 1), np.take_along_axis(items, order, 1)


def check_diversity(diversity: float, category_rows: int) -> None:
    if not 0 <= diversity < np.inf:
        raise UserError(f"--diversity ({diversity}) must be finite and at least 0.")
    if diversity and category_rows <= 1:
        raise UserError("--diversity needs the items' categories. Prepare the log with --category.")


def count_previous_equals(values: Ints) -> Ints:
    """Return, for each entry of the 2-D `values`, the number of equal entries before it in its row."""
    order = np.argsort(values, axis=1, kind="stable")
    sorted_values, columns = np.take_along_axis(values, order, 1), np.arange(values.shape[1])
    run_starts = np.maximum.accumulate(
        np.where(np.diff(sorted_values, prepend=sorted_values[:, :1]) != 0, columns, 0), axis=1
    )
    counts = np.empty_like(values)
    np.put_along_axis(counts, order, columns - run_starts, 1)
    return counts
