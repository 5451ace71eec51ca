"""The `prepare` and `inspect` commands. This module must not import PyTorch."""

from pathlib import Path

from chronorec.events.dataset.reader import Dataset
from chronorec.events.dataset.summary import DatasetSummary, UserEvents, read_user_events, summarize_dataset
from chronorec.events.ingest.sources import Log
from chronorec.events.prepare.append import DatasetOptions, create_or_append_dataset
from chronorec.events.prepare.pipeline import PrepareResult
from chronorec.events.schema import ReadOptions
from chronorec.events.storage.paths import resolve_path

Column = str | int | None  # a name or a 1-based position


def prepare(
    log: Log,
    out: Path | str,
    *,
    user: Column = None,
    item: Column = None,
    time: Column = None,
    category: Column = None,
    items: Log | None = None,
    format: str | None = None,
    where: str | None = None,
    time_format: str | None = None,
    delimiter: str | None = None,
    timezone: str | None = None,
    min_events: int | None = None,
    split: str | None = None,
    validation: float | str | None = None,
    test: float | str | None = None,
    append: bool = False,
    engine: str = "duckdb",
    memory: str = "3GB",
) -> PrepareResult:
    """Convert `log` to a dataset in `out`, or `append` it to one. `log` is paths, or a pandas, Polars or Arrow table.

    By default, times are in UTC, nothing is filtered, and the last 20% of events are held out. An append keeps
    the dataset's stored values of these options.
    """
    roles = {"user": user, "item": item, "time": time, "category": category}
    columns = {role: str(column) for role, column in roles.items() if column is not None}
    read_options = ReadOptions(
        columns=columns, format=format, where=where, time_format=time_format, delimiter=delimiter
    )
    options = DatasetOptions(timezone, min_events, split, validation, test)
    return create_or_append_dataset(
        log, resolve_path(out), read_options, options, append=append, item_file=items, engine=engine, memory=memory
    )


def inspect(dataset: Path | str, user: str | None = None) -> DatasetSummary | UserEvents:
    """Return summary statistics of `dataset`, or all stored events of `user`."""
    opened_dataset = Dataset(dataset)
    return summarize_dataset(opened_dataset) if user is None else read_user_events(opened_dataset, user)
