"""Run a hyperparameter search within a time budget, and write the best settings as a recipe."""

import math
import uuid
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.events.dataset.reader import Dataset
from chronorec.events.errors import UserError
from chronorec.events.storage.paths import SerializedPath, StoragePath
from chronorec.events.storage.records import Record, create_directory, create_occupied_error, write_text
from chronorec.trainer.config import Config
from chronorec.trainer.recipes import Settings, format_recipe, read_recipe
from chronorec.trainer.run.initialization import LAYOUT_KEYS, list_differences
from chronorec.trainer.tuning.search import Search, SearchManifest

_MAX_REJECTED_TRIALS = 20


class TuneResult(Record):
    model: str
    recipe: SerializedPath
    protocol: str
    metric: str
    score: float  # the best trial's validation score
    first_score: float | None  # the validation score of the initial settings
    settings: dict[str, Any]  # the best trial's values of the searched settings
    trials: int
    pruned: int
    seconds: float


def run_search(
    dataset: Dataset,
    directory: StoragePath,
    config: Config,
    recipe: Path | str | None,
    fixed_settings: Settings,
    budget_seconds: float,
    max_trials: int | None,
) -> TuneResult:
    """Run or resume the search in `directory`, starting from `config`, and write `recipe.toml` there.

    `fixed_settings` are not searched. `budget_seconds` and `max_trials` include the trials of previous calls.
    """
    if not isinstance(directory, Path) or DistributedContext.join_job().size > 1:
        raise UserError(f"tune requires a single process and an --out ({directory}) on a local file system.")
    if not (config.train.validates and dataset.manifest.counts.validation_events):
        raise UserError("tune selects on validation scores: it requires a validation part and train.validate=true.")
    manifest = _pin_manifest(directory, dataset, config, sorted(fixed_settings))
    try:
        with FileLock(directory / "lock", blocking=False):
            search = Search(directory, manifest, dataset)
            while search.elapsed_seconds < budget_seconds and len(search.scored_trials) < (
                math.inf if max_trials is None else max_trials
            ):
                search.run_trial(budget_seconds - search.elapsed_seconds)
                if not search.space or len(search.trial_errors) >= _MAX_REJECTED_TRIALS:
                    break
    except Timeout:
        raise UserError(f"Another search is running in {directory}. Wait for it, or use another --out.") from None
    if not (scored_trials := search.scored_trials):
        raise UserError(f"No trial was validated within --budget ({budget_seconds:g} s). Increase --budget.")
    best_trial, protocol = search.study.best_trial, config.get_protocol()
    best_score = search.study.best_value
    user_settings = (read_recipe(recipe).settings if recipe else {}) | {
        key: search.base_settings[key] for key in fixed_settings
    }
    description = f"{config.model.name}, tuned to a validation {protocol.selection_metric} of {best_score:.4f}"
    best_settings = user_settings | {"model.name": config.model.name} | best_trial.params
    write_text(directory / "recipe.toml", format_recipe(description, best_settings))
    search.parent_run.close(best_trial.params, {f"validation/{protocol.selection_metric}": best_score})
    return TuneResult(
        model=config.model.name,
        recipe=str(directory / "recipe.toml"),
        protocol=protocol.name,
        metric=protocol.selection_metric,
        score=best_score,
        first_score=next((trial.value for trial in scored_trials if trial.params == search.initial_params), None),
        settings=best_trial.params,
        trials=len(scored_trials),
        pruned=sum(trial.state.name == "PRUNED" for trial in scored_trials),
        seconds=search.elapsed_seconds,
    )


def _pin_manifest(directory: Path, dataset: Dataset, config: Config, fixed_keys: list[str]) -> SearchManifest:
    """Return the search's manifest, creating it on the first call.

    Reject another dataset or other initial settings, whose scores would not be comparable with previous trials'.
    """
    fingerprint = dataset.manifest.fingerprint
    manifest = SearchManifest(id=uuid.uuid4().hex, dataset_fingerprint=fingerprint, start=config, fixed=fixed_keys)
    if not SearchManifest.read_existing(directory):
        create_directory(directory)
        manifest.write_exclusively(directory)
    stored_manifest = SearchManifest.read(directory)
    is_same_start = not list_differences(stored_manifest.start, config, lambda key: not key.startswith(LAYOUT_KEYS))
    if not is_same_start or (stored_manifest.dataset_fingerprint, stored_manifest.fixed) != (fingerprint, fixed_keys):
        raise create_occupied_error(directory, "a search on another dataset, or from other settings")
    return stored_manifest
