"""Results of `inspect`: a dataset's summary statistics, or one user's events."""

from chronorec.events.dataset.profile import DatasetProfile, compute_profile
from chronorec.events.dataset.reader import Dataset, DatasetCounts, SeenItemRule
from chronorec.events.jagged import SECOND
from chronorec.events.storage.records import Record


class DatasetSummary(DatasetProfile, DatasetCounts):
    fingerprint: str
    timezone: str
    first_time: str
    last_time: str
    split: str
    validation_from: str | None
    test_from: str | None
    min_events: int
    repeat_share: float
    seen: SeenItemRule


class UserEvents(Record):
    user: str
    items: list[str]
    times: list[int | float]  # Unix seconds
    dates: list[str]


def read_user_events(dataset: Dataset, user: str) -> UserEvents:
    manifest = dataset.manifest
    events = dataset.read_history(user)
    times = events.times.tolist()
    return UserEvents(
        user=user,
        items=dataset.read_item_ids().take(events.items).to_pylist(),
        times=[time / SECOND if time % SECOND else time // SECOND for time in times],
        dates=[manifest.format_time(time) for time in times],
    )


def summarize_dataset(dataset: Dataset) -> DatasetSummary:
    manifest = dataset.manifest
    split = manifest.split
    return DatasetSummary(
        **manifest.counts.model_dump(),
        **compute_profile(dataset).model_dump(),
        fingerprint=manifest.fingerprint,
        timezone=manifest.timezone,
        first_time=manifest.format_time(manifest.first_time),
        last_time=manifest.format_time(manifest.last_time),
        split=split.kind,
        validation_from=manifest.format_time(split.validation_from) if split.kind == "time" else None,
        test_from=manifest.format_time(split.test_from) if split.kind == "time" else None,
        min_events=split.min_events,
        repeat_share=manifest.repeat_share,
        seen=manifest.default_seen,
    )
