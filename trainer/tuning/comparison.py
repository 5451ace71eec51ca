"""Settings and results of a comparison of several models under one evaluation protocol."""

from typing import Any

from chronorec.events.storage.paths import SerializedPath
from chronorec.events.storage.records import Record
from chronorec.models.registry import MODELS
from chronorec.trainer.config import build_config
from chronorec.trainer.recipes import BUILT_IN_RECIPES, Settings, read_recipe


class LeaderboardEntry(Record):
    name: str
    run: SerializedPath
    score: float
    interval: tuple[float, float] | None
    metrics: dict[str, float]
    training_seconds: float  # training steps and their input loading only


class CompareResult(Record):
    protocol: str
    part: str
    metric: str
    cases: int
    ranking: list[LeaderboardEntry]
    baseline_name: str
    baseline: dict[str, float]
    report: SerializedPath


def build_candidate_settings(
    names: list[str], base_settings: Settings, shared_settings: Settings
) -> dict[str, dict[str, Any]]:
    """Return the settings of each model or recipe in `names`.

    `shared_settings` override a candidate's own, which override `base_settings`. All candidates get the first one's
    evaluation settings. The protocol defaults to `sampled` if any candidate is a ranker, and otherwise to `full`.
    """
    candidates, unused_keys = {}, {*base_settings, *shared_settings}
    for name in names:
        is_recipe = name not in MODELS and (name in BUILT_IN_RECIPES or name.endswith(".toml"))
        settings = read_recipe(name).settings if is_recipe else {"model.name": name}
        default_config = build_config(
            settings={key: value for key, value in {**base_settings, **settings}.items() if key == "model.name"}
        )
        merged_settings = {**base_settings, **settings, **shared_settings, "model.name": default_config.model.name}
        candidates[name] = {
            key: value
            for key, value in merged_settings.items()
            if key in settings or key in default_config.flatten_settings()
        }
        unused_keys -= default_config.flatten_settings().keys()
    for key in unused_keys:  # no candidate has this setting, so raise the error that suggests the nearest key
        build_config(settings={"model.name": default_config.model.name, key: {**base_settings, **shared_settings}[key]})
    configs = [build_config(settings=settings) for settings in candidates.values()]
    evaluation_settings = {
        key: value for key, value in configs[0].flatten_settings().items() if key.startswith("evaluation.")
    }
    evaluation_settings["evaluation.protocol"] = evaluation_settings["evaluation.protocol"] or (
        "sampled" if any(config.ranks_candidates for config in configs) else "full"
    )
    del evaluation_settings["evaluation.max_events_in_training"]  # a ranker keeps its own limit
    return {name: settings | evaluation_settings for name, settings in candidates.items()}
