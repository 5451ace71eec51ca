"""The `compare` command."""

import re
from collections.abc import Sequence
from pathlib import Path

from chronorec.events.dataset.reader import Dataset, SeenItemRule
from chronorec.events.dataset.split import SplitPartition
from chronorec.events.errors import UserError
from chronorec.events.storage.paths import resolve_path
from chronorec.tools.commands.runs import evaluate, parse_evaluation_options, train
from chronorec.tools.report.builder import MAX_RUNS, check_report_path, write_report
from chronorec.trainer.config import build_config
from chronorec.trainer.recipes import Settings, flatten_settings, read_recipe
from chronorec.trainer.run.directory import Run
from chronorec.trainer.tuning.comparison import CompareResult, LeaderboardEntry, build_candidate_settings

_DEFAULT_MODELS = ("chrono", "sasrec", "hstu")


def compare(
    dataset: Path | str,
    out: Path | str = "chronorec-comparison",
    *,
    models: str | Sequence[str | Path] = _DEFAULT_MODELS,
    recipe: Path | str | None = None,
    settings: Settings | None = None,
    nproc: int = 1,
    part: str = "test",
    protocol: str | None = None,
    seen: SeenItemRule | None = None,
    diversity: float | None = None,
) -> CompareResult:
    """Train each of `models` (model names or recipes) as a run in `out`, and rank them. Repeating the call resumes.

    `recipe` and `settings` apply to all candidates; a `model.*` setting applies to those that have it.
    """
    directory, opened_dataset = resolve_path(out), Dataset(dataset)
    names = [
        name for argument in ([models] if isinstance(models, str) else models) for name in str(argument).split(",")
    ]
    evaluation_settings = {"evaluation.protocol": protocol, "evaluation.seen": seen, "evaluation.diversity": diversity}
    shared_settings = flatten_settings(settings or {}) | {
        key: value for key, value in evaluation_settings.items() if value is not None
    }
    names, base_settings = [name for name in names if name], read_recipe(recipe).settings if recipe else {}
    if not 1 <= len(set(names)) <= MAX_RUNS:
        raise UserError(f"--models takes 1 to {MAX_RUNS} models or recipes, not {len(set(names))}.")
    candidates = build_candidate_settings(names, base_settings, shared_settings)
    # Validate all options before training, which can take hours.
    parse_evaluation_options(part=part)
    check_report_path(directory / "report.html")
    (shared_protocol,) = {
        build_config(settings=candidate_settings).get_protocol() for candidate_settings in candidates.values()
    }
    shared_protocol.check_dataset(opened_dataset)
    if not opened_dataset.manifest.counts.get_event_count(SplitPartition[part.upper()]):
        raise UserError(
            f"{opened_dataset.directory} has no {part} part to compare on. Prepare it with another --split."
        )
    leaderboard, evaluated_runs = [], []
    for name, candidate_settings in candidates.items():
        train_result = train(
            dataset, str(directory / re.sub(r"[^\w-]+", "-", name).strip("-")), settings=candidate_settings, nproc=nproc
        )
        evaluation = evaluate(train_result.run, part=part, nproc=nproc)
        evaluated_runs.append((Run.open(train_result.run), evaluation))
        leaderboard.append(
            LeaderboardEntry(
                name=name,
                run=train_result.run,
                score=evaluation.metrics[shared_protocol.selection_metric],
                interval=evaluation.intervals.get(shared_protocol.selection_metric),
                metrics=evaluation.metrics,
                training_seconds=train_result.seconds,
            )
        )
    return CompareResult(
        metric=shared_protocol.selection_metric,
        ranking=sorted(leaderboard, key=lambda entry: -entry.score),
        report=write_report(evaluated_runs, directory / "report.html").report,
        **evaluation.model_dump(include={"protocol", "part", "cases", "baseline_name", "baseline"}),
    )
