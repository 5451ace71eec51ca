"""History augmentation for training: stochastic shared embeddings and contrastive views."""

from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor

from chronorec.events.batch import Histories
from chronorec.events.dataset.reader import Dataset
from chronorec.events.jagged import Ints, concatenate_ranges
from chronorec.events.storage.records import Record
from chronorec.models.augmentation import operators
from chronorec.models.augmentation.operators import AugmentedSequences, Random
from chronorec.models.base import Proportion
from chronorec.models.hashing import draw_uniform

_INSERT, _SUBSTITUTE, _MASK, _CROP, _REORDER = range(5)  # short histories sample only the first three


class AugmentConfig(Record):
    swap: Proportion = 0.0  # stochastic shared embeddings: the fraction of inputs replaced by random items
    views: Literal["none", "time", "random"] = "none"
    uniform_share: Annotated[float, Field(ge=0, le=1)] = 0.2  # unaugmented fraction of users, by lowest gap std
    insert: Proportion = 0.5
    substitute: Proportion = 0.2
    mask: Proportion = 0.7
    crop: Proportion = 0.4
    reorder: Proportion = 0.5
    mask_gaps: Literal["smallest", "largest", "random"] = "smallest"
    short_length: NonNegativeInt = 12
    pooling: Literal["mean", "flat"] = "mean"
    temperature: PositiveFloat = 1.0
    weight: NonNegativeFloat = 0.1
    warmup_epochs: NonNegativeInt = 0


class Augmenter:
    """Creates contrastive views on the host, for one chunk of steps at a time."""

    def __init__(self, config: AugmentConfig, dataset: Dataset, max_length: int) -> None:
        self.config, self.dataset, self.max_length = config, dataset, max_length
        has_views = config.views != "none"
        self.neighbours = np.zeros(dataset.manifest.item_rows * has_views, dtype=np.int64)
        self.is_uniform = np.zeros(dataset.manifest.user_rows * has_views, dtype=bool)

    def fit_statistics(self, seed: int) -> None:
        if self.config.views == "none":
            return
        from chronorec.models.augmentation.item_similarity import find_nearest_neighbours

        dataset = self.dataset
        self.neighbours[:] = find_nearest_neighbours(
            dataset.all_training_events(), len(self.neighbours), dataset.trained_items, seed
        )
        users = sort_users_by_gap_std(dataset)
        self.is_uniform[users[: int(self.config.uniform_share * len(users))]] = True

    def get_state(self) -> dict[str, Tensor]:
        statistics = {"neighbours": self.neighbours, "is_uniform": self.is_uniform}
        return {name: torch.from_numpy(values) for name, values in statistics.items() if len(values)}

    def create_views(self, histories: Histories, rng: Random) -> Histories:
        """Return two views of each history, with a request at every token. History i gives views 2i and 2i + 1."""
        config, by_time = self.config, self.config.views == "time"
        users, lengths, starts = (
            values.numpy().repeat(2) for values in (histories.users, histories.lengths, histories.offsets[:-1])
        )
        tokens = concatenate_ranges(starts, starts + lengths)
        items, times = histories.items.numpy()[tokens], histories.times.numpy()[tokens]
        view = AugmentedSequences(np.repeat(np.arange(len(users)), lengths), items, times)
        sampled_operators = np.where(
            self.is_uniform[users], -1, rng.integers(np.where(lengths <= config.short_length, 3, 5))
        )

        def compute_sizes(operator: int, fraction: float, min_size: int = 0) -> Ints:
            return np.maximum((fraction * lengths).astype(np.int64), min_size) * (sampled_operators == operator)

        # Each history has a nonzero size for at most one operator, so the five can be applied in sequence.
        mask_sign = {"smallest": 1, "largest": -1, "random": 0}[config.mask_gaps]
        view = operators.insert_items(
            view, -view.gaps * by_time, compute_sizes(_INSERT, config.insert, 1), self.neighbours, rng
        )
        view = operators.substitute_items(
            view, view.gaps * by_time, compute_sizes(_SUBSTITUTE, config.substitute, 1), self.neighbours, rng
        )
        view = operators.mask_items(view, mask_sign * view.gaps * by_time, compute_sizes(_MASK, config.mask), rng)
        crop_sizes = compute_sizes(_CROP, config.crop, 1)
        view = operators.crop_window(view, np.where(crop_sizes == 2, 1, crop_sizes), by_time, rng)
        view = operators.reorder_window(view, compute_sizes(_REORDER, config.reorder), by_time, rng)
        view = view[view.lengths[view.users] - view.positions <= self.max_length]
        # A view has no targets, so each token's request time is its own timestamp.
        return Histories.from_arrays(users, view.lengths, view.items, view.times, view.times)


def swap_items(histories: Histories, probability: float, items: Tensor) -> Histories:
    """Apply stochastic shared embeddings: replace each input, with `probability`, by a random element of `items`."""
    is_swapped = draw_uniform(histories.items) < probability
    replacements = items[(draw_uniform(histories.items) * len(items)).long()]
    return replace(histories, items=replacements.where(is_swapped, histories.items))


def sort_users_by_gap_std(dataset: Dataset) -> Ints:
    """Return the users that have training events, by ascending standard deviation of their gaps."""
    users, gap_stds = [], []
    for events in dataset.all_training_events():
        users.append(events.users[events.offsets[:-1]])
        gap_stds.append(events.compute_gap_stds())
    return np.concatenate(users)[np.argsort(np.concatenate(gap_stds), kind="stable")]
