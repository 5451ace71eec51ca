"""The settings that `tune` searches."""

from collections.abc import Mapping
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

_RANGES = {"train.learning_rate": (3e-4, 1e-2), "tables.learning_rate": (0.02, 0.3), "model.temperature": (0.04, 0.2)}
_CHOICES: dict[str, list[Any]] = {
    "train.average": [False, True],
    "tables.weight_decay": [0.0, 0.1, 0.25, 0.5],
    "model.dim": [32, 64, 128],
    "model.dropout": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6],
    "model.layers": [1, 2, 3],
    "model.max_length": [20, 50, 100, 200],
    "model.interests": [2, 4, 8],
    "model.trend": [False, True],
    "model.trend_span": [0.01, 0.03, 0.1],
}
# Used in the second trial, after the base settings, because they help most models on a small dataset.
REGULARIZED_SETTINGS = {"train.average": True, "tables.weight_decay": 0.25, "tables.learning_rate": 0.05}


def build_search_space(
    base_settings: Mapping[str, Any], fixed_settings: Mapping[str, Any]
) -> dict[str, BaseDistribution]:
    """Return a distribution for each searchable setting of the model that is not fixed, including its base value."""
    free_keys = base_settings.keys() - fixed_settings.keys()
    ranges = {
        key: FloatDistribution(min(low, base_settings[key]), max(high, base_settings[key]), log=True)
        for key, (low, high) in _RANGES.items()
        if key in free_keys
    }
    choices = {
        key: CategoricalDistribution(sorted({*values, base_settings[key]}))
        for key, values in _CHOICES.items()
        if key in free_keys
    }
    return {**ranges, **choices}
