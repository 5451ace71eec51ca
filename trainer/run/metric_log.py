"""Training curves and evaluation scores, stored in the run directory and read by the MLflow tracker and the report."""

import time
from typing import NamedTuple

from pydantic import TypeAdapter

from chronorec.events.storage.paths import StoragePath, list_matching_paths
from chronorec.events.storage.records import write_text


class MetricPoint(NamedTuple):
    name: str
    value: float
    timestamp: int  # Unix time in milliseconds
    step: int

    @classmethod
    def create_now(cls, name: str, value: float, step: int) -> "MetricPoint":
        return cls(name, value, time.time_ns() // 10**6, step)


_POINTS_ADAPTER = TypeAdapter(list[MetricPoint])


def write_points(run_directory: StoragePath, name: str, points: list[MetricPoint]) -> None:
    if points:
        (run_directory / "curves").mkdir(exist_ok=True)
        write_text(run_directory / "curves" / f"{name}.json", _POINTS_ADAPTER.dump_json(points).decode())


def read_points(run_directory: StoragePath, after_step: int, last_step: int) -> list[MetricPoint]:
    """Return the points with `after_step < step <= last_step`. For a repeated step, the latest attempt is used."""
    points = {}
    for path in list_matching_paths(run_directory / "curves", "attempt-*.json"):
        if int(path.stem.rpartition("-")[2]) > after_step:
            points.update(
                {(point.step, point.name): point for point in _POINTS_ADAPTER.validate_json(path.read_bytes())}
            )
    return [point for (step, _), point in sorted(points.items()) if after_step < step <= last_step]


def read_scores(run_directory: StoragePath) -> list[MetricPoint]:
    """Return the latest results of `evaluate` under each protocol."""
    return [
        point
        for path in list_matching_paths(run_directory / "curves", "scores-*.json")
        for point in _POINTS_ADAPTER.validate_json(path.read_bytes())
    ]
