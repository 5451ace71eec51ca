"""The `tune` command."""

from pathlib import Path

from chronorec.events.dataset.reader import Dataset
from chronorec.events.dataset.split import parse_duration
from chronorec.events.errors import UserError
from chronorec.events.jagged import SECOND
from chronorec.events.storage.paths import resolve_path
from chronorec.models.base import LogTraits
from chronorec.trainer.config import build_config
from chronorec.trainer.recipes import Settings, flatten_settings
from chronorec.trainer.tuning.tuner import TuneResult, run_search


def tune(
    dataset: Path | str,
    out: Path | str,
    *,
    model: str | None = None,
    recipe: Path | str | None = None,
    settings: Settings | None = None,
    budget: str | float = "30m",
    trials: int | None = None,
) -> TuneResult:
    """Search a model's settings on validation, and write the best as a recipe. Repeating the call resumes.

    `settings` stay fixed, and `recipe` gives the initial values. `budget` is in seconds, or a duration such as "2h".
    `budget` and `trials` are totals over all calls, so a larger value continues the search.
    """
    opened_dataset, directory, fixed_settings = Dataset(dataset), resolve_path(out), flatten_settings(settings or {})
    config = build_config(model, recipe, fixed_settings, log=LogTraits.from_manifest(opened_dataset.manifest))
    budget_seconds = _parse_budget_seconds(budget)
    if trials is not None and trials < 1:
        raise UserError(f"--trials ({trials}) must be at least 1.")
    return run_search(opened_dataset, directory, config, recipe, fixed_settings, budget_seconds, trials)


def _parse_budget_seconds(budget: str | float) -> float:
    duration = parse_duration(budget if isinstance(budget, str) else f"{budget:f}s")
    if not duration:
        raise UserError(f"--budget ('{budget}') must be a duration such as 90s, 30m or 2h.")
    return duration / SECOND
