"""Create, resume or warm-start a run."""

import os
import uuid
from collections.abc import Callable

from chronorec.events.dataset.reader import Dataset
from chronorec.events.errors import UserError
from chronorec.events.storage.paths import StoragePath, remove_directory
from chronorec.events.storage.records import MANIFEST, create_directory, create_occupied_error
from chronorec.models.base import Catalogue, LogTraits
from chronorec.serving.inference.policy import check_diversity
from chronorec.trainer.config import Config, build_config
from chronorec.trainer.run.checkpoints import CheckpointStore
from chronorec.trainer.run.directory import FINAL_FIT_DIRECTORY, Run, RunManifest, WarmStartSource, get_row_group_reader

LAYOUT_KEYS = (
    "train.parallel",
    "train.timeout",
    "train.static_shapes",
    "train.precision",
    "train.compile",
    "tables.backend",
    "tables.sharding",
    "tables.memory",
    "tables.cache_share",
    "checkpoint.",
    "data.reader",
)
# Settings that do not affect completed steps, so a resumed run may change them.
_MUTABLE_ON_RESUME_KEYS = (*LAYOUT_KEYS, "train.max_steps", "train.max_epochs", "train.patience", "evaluation.cutoffs")
# Settings that determine a checkpoint's tensors, so a warm start must not change them.
_CHECKPOINT_SCHEMA_KEYS = ("model.", "train.optimizer", "tables.optimizer")


def get_pinned_traits(directory: StoragePath, dataset: Dataset) -> LogTraits:
    """Return the traits of the dataset version pinned by the run in `directory`, or else of the current version.

    An append then cannot change the settings that `Model.suited_to` chose for the run.
    """
    existing_manifest = RunManifest.read_existing(directory)
    return LogTraits.from_manifest(
        (existing_manifest and dataset.find_version(existing_manifest.dataset_fingerprint)) or dataset.manifest
    )


def start_run(directory: StoragePath, dataset: Dataset, config: Config, warm_start: Run | None = None) -> Run:
    """Create a run in `directory`, or resume the existing one on the dataset version that it pinned."""
    counts = dataset.manifest.counts
    if counts.train_events == counts.train_users:
        raise UserError(
            "No user has two training events, so there is no next item to learn. "
            "Check the user column, or prepare a longer log."
        )
    config.loss.check_item_count(counts.train_items)
    config.get_protocol().check_dataset(dataset)
    check_diversity(config.evaluation.diversity, dataset.manifest.category_rows)
    get_row_group_reader(config.data.reader)
    if not RunManifest.read_existing(directory):
        manifest = RunManifest(
            id=uuid.uuid4().hex,
            dataset=_format_stored_path(dataset.directory, directory),
            dataset_fingerprint=dataset.manifest.fingerprint,
            catalogue=_extend_catalogue(warm_start, dataset) if warm_start else Catalogue.from_dataset(dataset),
            config=config,
            origin=_create_warm_start_source(warm_start, directory, dataset, config) if warm_start else None,
        )
        create_directory(directory)
        if manifest.write_exclusively(directory):
            return Run(directory, manifest)
    existing_manifest = RunManifest.read(directory)
    _check_same_run(directory, existing_manifest, dataset, config, warm_start)
    manifest = existing_manifest.model_copy(
        update={"config": config, "dataset": _format_stored_path(dataset.directory, directory)}
    )
    if manifest != existing_manifest:
        manifest.write(directory)
    return Run(directory, manifest)


def start_final_fit(run: Run) -> RunManifest | None:
    """Create or resume the nested run that trains the measured weights on the held-out events.

    Return None if the dataset has no held-out events.
    """
    dataset = run.dataset.manifest
    if not dataset.has_held_out_events:
        return None
    if final_fit := run.find_final_fit():  # inherit the run's current LAYOUT_KEYS, which may have changed
        layout = {key: value for key, value in run.config.flatten_settings().items() if key.startswith(LAYOUT_KEYS)}
        config = build_config(settings=final_fit.config.flatten_settings() | layout)
        return final_fit.manifest.model_copy(update={"config": config})
    directory, step = run.directory / FINAL_FIT_DIRECTORY, CheckpointStore(run.directory).get_measured_step()
    (directory / MANIFEST).unlink(missing_ok=True)
    remove_directory(directory)  # any existing final fit started from an outdated measured step
    overrides = {
        "train.validate": False,
        "train.max_epochs": run.config.train.final_epochs,
        "train.max_steps": step or None,  # the measured step count, but at least one epoch: see `Schedule.last_step`
        "train.warmup_steps": 0,
        "augment.warmup_epochs": 0,
    }
    since = dataset.split.validation_from
    origin = WarmStartSource(run=os.pardir, run_id=run.manifest.id, step=step, since=since, score_from=run.score_from)
    changes = {
        "config": build_config(settings=overrides, base=run.config),
        "origin": origin,
        "holds_out": False,
    }
    stored_path = run.manifest.dataset
    changes["dataset"] = f"{os.pardir}/{stored_path}" if stored_path.startswith(os.pardir) else stored_path
    create_directory(directory)
    run.manifest.model_copy(update=changes).write(directory)
    return RunManifest.read(directory)


def _create_warm_start_source(
    source_run: Run, directory: StoragePath, dataset: Dataset, config: Config
) -> WarmStartSource:
    pinned_version = dataset.find_version(source_run.manifest.dataset_fingerprint)
    if pinned_version is None:
        raise UserError(
            f"{source_run.directory} was trained on dataset {source_run.manifest.dataset_fingerprint}, from which "
            f"{dataset.directory} does not descend, so their row indexes refer to different items."
            " Extend that dataset with `prepare --append`."
        )
    if differences := list_differences(source_run.config, config, lambda key: key.startswith(_CHECKPOINT_SCHEMA_KEYS)):
        raise UserError(
            f"A warm start must keep the model and optimizer settings of {source_run.directory}: "
            f"{'; '.join(differences)}."
        )
    if (pinned_version.category_rows > 1) != (dataset.manifest.category_rows > 1):
        raise UserError(f"{source_run.directory} was trained before the dataset had categories. Train from scratch.")
    since = (
        pinned_version.split.validation_from if pinned_version.split.kind == "time" else pinned_version.last_time + 1
    )
    step = CheckpointStore(source_run.directory).get_measured_step()
    stored_path, score_from = _format_stored_path(source_run.directory, directory), source_run.find_score_from(dataset)
    return WarmStartSource(
        run=stored_path, run_id=source_run.manifest.id, step=step, since=since, score_from=score_from
    )


def _extend_catalogue(source_run: Run, dataset: Dataset) -> Catalogue:
    """Return the source's catalogue with the row counts of `dataset`. The weights depend on its time constants."""
    sizes = Catalogue.from_dataset(dataset).model_dump(include={"items", "users", "categories"})
    return source_run.manifest.catalogue.model_copy(update=sizes)


def _format_stored_path(target: StoragePath, directory: StoragePath) -> str:
    """Return `target` as a manifest stores it: relative if it is a sibling of `directory`, so both can be moved."""
    target = target.resolve()
    return f"{os.pardir}/{target.name}" if target.parent == directory.resolve().parent else str(target)


def _check_same_run(
    directory: StoragePath, existing_manifest: RunManifest, dataset: Dataset, config: Config, warm_start: Run | None
) -> None:
    if not dataset.find_version(existing_manifest.dataset_fingerprint):
        raise create_occupied_error(directory, f"a run on another dataset ({existing_manifest.dataset_fingerprint})")
    if (
        existing_manifest.dataset_fingerprint != dataset.manifest.fingerprint
        and CheckpointStore(directory).is_finished()
    ):
        raise create_occupied_error(
            directory, "a finished run from before the dataset grew, which a new run can take as its --warm-start"
        )
    if (existing_manifest.origin and existing_manifest.origin.run_id) != (warm_start and warm_start.manifest.id):
        raise create_occupied_error(directory, "a run with another --warm-start")
    if differences := list_differences(
        existing_manifest.config, config, lambda key: not key.startswith(_MUTABLE_ON_RESUME_KEYS)
    ):
        raise create_occupied_error(directory, f"a run with other settings ({'; '.join(differences)})")


def list_differences(previous: Config, current: Config, is_relevant: Callable[[str], bool]) -> list[str]:
    if previous.model.name != current.model.name:
        return [f"the model was {previous.model.name}, not {current.model.name}"]
    previous_settings = previous.flatten_settings()
    return [
        f"{key} was {previous_settings[key]}, not {value}"
        for key, value in current.flatten_settings().items()
        if previous_settings[key] != value and is_relevant(key)
    ]
