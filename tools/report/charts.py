"""Compute the coordinates of the report's line charts in a 100 x 100 view box."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

_MAX_POINTS = 200


@dataclass(frozen=True)
class LineChart:
    title: str
    lines: dict[int, list[tuple[float, float]]]  # keyed by run index; y increases downwards
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]

    @classmethod
    def from_series(cls, title: str, series: Mapping[int, Sequence[tuple[float, float]]]) -> Self:
        downsampled = {run_index: _downsample_points(np.array(points)) for run_index, points in series.items()}
        xs, ys = np.concatenate(list(downsampled.values())).T
        x_ticks, y_ticks = _compute_ticks(0, xs.max()), _compute_ticks(ys.min(), ys.max())

        def scale_x(value: float) -> float:
            return round(float(np.interp(value, x_ticks[[0, -1]], [0, 100])), 2)

        def scale_y(value: float) -> float:
            return round(float(np.interp(value, y_ticks[[0, -1]], [100, 0])), 2)

        lines = {run_index: [(scale_x(x), scale_y(y)) for x, y in points] for run_index, points in downsampled.items()}
        return cls(
            title,
            lines,
            [(scale_x(tick), f"{tick:,.8g}") for tick in x_ticks],
            [(scale_y(tick), f"{tick:,.8g}") for tick in y_ticks],
        )


def _downsample_points(points: np.ndarray) -> np.ndarray:
    """Average consecutive points, so that at most `_MAX_POINTS` remain."""
    return np.array([part.mean(0) for part in np.array_split(points, min(len(points), _MAX_POINTS))])


def _compute_ticks(low: float, high: float) -> np.ndarray:
    """Return about five round tick values that span `low` to `high`."""
    min_step = (high - low or abs(high) or 1) / 5
    power = 10 ** np.floor(np.log10(min_step))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_step)
    first_multiple = np.floor(low / step)
    return step * np.arange(first_multiple, max(np.ceil(high / step), first_multiple + 1) + 1)
