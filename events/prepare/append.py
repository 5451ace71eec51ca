"""Create a dataset or append to one, retrying when a concurrent job publishes a version first."""

from dataclasses import dataclass

from chronorec.events.dataset.reader import Dataset, DatasetManifest
from chronorec.events.dataset.split import DEFAULT_SPLIT
from chronorec.events.errors import OperationalError, UserError
from chronorec.events.ingest.sources import Log
from chronorec.events.prepare.pipeline import DatasetBuilder, PrepareResult
from chronorec.events.schema import ReadOptions
from chronorec.events.storage.paths import StoragePath

_MAX_ATTEMPTS = 10


@dataclass(frozen=True)
class DatasetOptions:
    """Options that are fixed when a dataset is created. None selects the default, or the stored value on append."""

    timezone: str | None
    min_events: int | None
    split: str | None
    validation: float | str | None
    test: float | str | None


def create_or_append_dataset(
    log: Log,
    output_directory: StoragePath,
    read_options: ReadOptions,
    options: DatasetOptions,
    *,
    append: bool,
    item_file: Log | None,
    engine: str,
    memory: str,
) -> PrepareResult:
    """Build and publish a dataset version in `output_directory`. `item_file` supplies item categories."""
    for _ in range(_MAX_ATTEMPTS):
        # Appending to a missing dataset creates it, so a nightly job needs no manual first run.
        parent = Dataset(output_directory) if append and DatasetManifest.read_existing(output_directory) else None
        base_split = parent.manifest.split if parent else DEFAULT_SPLIT
        split, timezone = (
            base_split.apply_options(options.split, options.min_events, options.validation, options.test),
            options.timezone or "UTC",
        )
        if parent:
            timezone = parent.manifest.timezone
            if split != base_split or options.timezone not in (None, timezone):
                raise UserError("--append keeps the dataset's split, --min-events and --timezone. Omit those options.")
        if result := DatasetBuilder(
            log, output_directory, read_options, split, timezone, parent, item_file, engine, memory
        ).build_dataset():
            return result
    raise OperationalError(
        f"Other jobs appended to {output_directory} first in all {_MAX_ATTEMPTS} attempts, "
        "so this job changed nothing. Run it again."
    )
