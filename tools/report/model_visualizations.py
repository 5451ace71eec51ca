"""Model visualizations for the report: one user's interests over time, and mean scores by weekday and hour."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np

from chronorec.embeddings.tables import Tables
from chronorec.events.jagged import SECOND, Requests
from chronorec.models.base import Model, Retriever
from chronorec.serving.pipeline.explanation import compute_affinities, score_at_times
from chronorec.trainer.run.directory import Run
from chronorec.trainer.run_export import open_saved_model

_HEATMAP_USER_COUNT = 64
_TIMELINE_EVENT_COUNT = 30  # the history length at which a timeline is most legible


@dataclass(frozen=True)
class TimelineMarker:
    position: float  # from 0 to 100
    interest: int


@dataclass(frozen=True)
class InterestTimeline:
    """The dominant interest of each event. It contains no ids or dates, because reports are shared."""

    interest_count: int
    markers: list[TimelineMarker]


@dataclass(frozen=True)
class HourlyHeatmap:
    intensities: list[list[float]]  # [weekday, hour] in [0, 1]; one column if the log has only dates
    user_count: int
    timezone: str


def build_visualizations(run: Run) -> tuple[InterestTimeline | None, HourlyHeatmap | None]:
    model, tables, _ = open_saved_model(run)
    if not tables.tables:
        return None, None
    events = next(filter(len, run.dataset.all_training_events()))
    starts, ends = events.offsets[:-1], events.offsets[1:]
    requests = Requests(events, events.users[starts], starts, ends, events.times[ends - 1])
    sorted_requests = requests[np.abs(events.lengths - _TIMELINE_EVENT_COUNT).argsort(kind="stable")]
    return (
        _build_timeline(model, tables, sorted_requests[:1]) if isinstance(model, Retriever) else None,
        _build_heatmap(model, tables, sorted_requests[:_HEATMAP_USER_COUNT]) if model.scores_times else None,
    )


def _build_timeline(model: Retriever, tables: Tables, request: Requests) -> InterestTimeline:
    window, queries, scores = compute_affinities(model, tables, request)
    positions = 100 * (window.times - window.times[0]).astype(float) / max(window.times[-1] - window.times[0], 1)
    return InterestTimeline(
        len(queries), list(map(TimelineMarker, positions.round().tolist(), scores.argmax(1).tolist()))
    )


def _build_heatmap(model: Model, tables: Tables, requests: Requests) -> HourlyHeatmap:
    """Return the mean score of each user's last item at every hour of the second week after that event."""
    zone, hours = ZoneInfo(model.catalogue.timezone), [0] if model.catalogue.is_daily else range(24)
    query_times = []
    for time in requests.times.tolist():
        last_date = datetime.fromtimestamp(time // SECOND, zone).replace(hour=0, minute=0, second=0)
        monday = last_date + timedelta(days=14 - last_date.weekday())
        query_times.append(
            [(monday + timedelta(days=day, hours=hour)).timestamp() for day in range(7) for hour in hours]
        )
    items = requests.events.items[requests.ends - 1]
    mean_scores = score_at_times(model, tables, requests, items, np.array(query_times, dtype=np.int64) * SECOND).mean(0)
    intensities = (mean_scores - mean_scores.min()) / (np.ptp(mean_scores) or 1)
    return HourlyHeatmap(intensities.reshape(7, -1).tolist(), len(requests), model.catalogue.timezone)
