"""Run the experiments of `studies.py`, each on one thread, and write results.jsonl and the tables of docs/results.md.

The same command resumes: the --work directory keeps every result, and the checkpoints of unfinished runs.
"""

import argparse
import json
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import redirect_stderr
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tables
from filelock import FileLock
from studies import LOGS, STUDIES, TUNING_OPTIONS, Experiment, list_experiments

import chronorec
from chronorec.events.dataset.reader import Dataset
from chronorec.events.jagged import Events
from chronorec.events.storage.records import compute_fingerprint, write_text
from chronorec.models.augmentation.augmenter import sort_users_by_gap_std
from chronorec.trainer.recipes import read_recipe

RECIPE_DIRECTORY = Path(__file__).resolve().parent / "recipes"
WORKER_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "CHRONOREC_LOCAL_TRACKING": "off"}


def get_recipe_path(experiment: Experiment) -> Path | None:
    name = STUDIES[experiment.study].recipe
    return RECIPE_DIRECTORY / f"{name}.toml" if name else None


def get_experiment_directory(experiment: Experiment, work_directory: Path) -> Path:
    """Return the experiment's directory, whose name includes a fingerprint of the experiment's definition."""
    study, recipe = STUDIES[experiment.study], get_recipe_path(experiment)
    row = study.rows[experiment.row]
    definition = [
        row.model,
        dict(row.settings),
        row.tuned,
        row.users,
        study.split,
        study.part,
        recipe and recipe.read_text(),
    ]
    return work_directory / f"{experiment.study}-{compute_fingerprint(definition, experiment.log, experiment.seed)}"


def select_user_half(dataset: Dataset, half: str) -> pa.Table:
    """Return the events of `half` of the users, ranked by the standard deviation of their gaps as in TiCoSeRec."""
    users = sort_users_by_gap_std(dataset)
    users = {"uniform": users, "uneven": users[::-1], "random": np.random.default_rng(0).permutation(users)}[half]
    events = Events.concatenate(list(dataset.groups))
    events = events[np.isin(events.users, users[: len(users) // 2])]
    return pa.table({"user_id": events.users, "item_id": events.items, "timestamp": events.times})


def prepare_dataset(experiment: Experiment, data_directory: Path, work_directory: Path) -> str:
    study, recipe = STUDIES[experiment.study], get_recipe_path(experiment)
    options = {"split": study.split} | (read_recipe(recipe).prepare.model_dump(exclude_none=True) if recipe else {})
    directory, half = (
        work_directory / f"dataset-{compute_fingerprint(experiment.log, options)}",
        study.rows[experiment.row].users,
    )
    with FileLock(work_directory / "lock"):
        full_dataset = chronorec.prepare(data_directory / LOGS[experiment.log], directory, **options).dataset
        return (
            chronorec.prepare(select_user_half(Dataset(full_dataset), half), f"{directory}-{half}", **options).dataset
            if half
            else full_dataset
        )


def run_experiment(
    experiment: Experiment, data_directory: Path, work_directory: Path, overrides: dict[str, Any]
) -> dict[str, Any]:
    study, recipe, directory = (
        STUDIES[experiment.study],
        get_recipe_path(experiment),
        get_experiment_directory(experiment, work_directory),
    )
    row, tuning = study.rows[experiment.row], {}
    directory.mkdir(exist_ok=True)
    with (directory / "log").open("a") as log, redirect_stderr(log):
        dataset, fixed_settings = (
            prepare_dataset(experiment, data_directory, work_directory),
            {"tables.backend": "local", **row.settings, **overrides},
        )
        if row.tuned:
            tuning_settings = fixed_settings | {"train.patience": 2, "evaluation.max_events_in_training": 10_000}
            tuned = chronorec.tune(
                dataset, directory / "search", model=row.model, settings=tuning_settings, **TUNING_OPTIONS
            )
            fixed_settings, tuning = tuned.settings | fixed_settings, tuned.model_dump(include={"settings", "trials"})
        settings = fixed_settings | {"seed": experiment.seed}
        trained = chronorec.train(dataset, directory / "run", model=row.model, recipe=recipe, settings=settings)
        evaluation = chronorec.evaluate(trained.run, part=study.part)
    result = {
        "metrics": {name: round(evaluation.metrics[name], 5) for name in study.metrics},
        "interval": [round(bound, 5) for bound in evaluation.intervals.get(study.metrics[0], ())],
        "baseline": {name: round(evaluation.baseline[name], 5) for name in study.metrics},
        "baseline_name": evaluation.baseline_name,
        "validation": {name: round(score, 5) for name, score in trained.validation.items()},
        "epochs": round(trained.epochs, 1),
    } | ({"tuning": tuning} if tuning else {})
    write_text(directory / "result.json", json.dumps(result))
    shutil.rmtree(directory / "run")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the public logs; see docs/development.md")
    parser.add_argument("--work", type=Path, default=Path("reproduction"))
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 8))
    parser.add_argument("--steps", type=int, help="dry run: stop every run after this many steps, and write no tables")
    options = parser.parse_args()
    work_directory, overrides = options.work / (f"dry-{options.steps}" if options.steps else ""), {}
    if options.steps:
        overrides = {"train.max_steps": options.steps, "evaluation.max_events": 100}
    work_directory.mkdir(parents=True, exist_ok=True)
    os.environ.update(WORKER_ENVIRONMENT)
    result_paths = {
        experiment: get_experiment_directory(experiment, work_directory) / "result.json"
        for experiment in list_experiments()
    }
    missing = [
        experiment
        for name in options.studies
        for experiment in result_paths
        if experiment.study == name and not result_paths[experiment].exists()
    ]
    with ProcessPoolExecutor(options.workers, get_context("spawn")) as pool:
        futures = {
            pool.submit(run_experiment, experiment, options.data, work_directory, overrides): experiment
            for experiment in missing
        }
        try:
            for future in as_completed(futures):
                print(*futures[future], future.exception() or future.result()["metrics"], flush=True)
        finally:  # after Ctrl-C, the pool would otherwise start the queued experiments
            pool.shutdown(cancel_futures=True)
    if any(future.exception() for future in futures):
        sys.exit("Some experiments failed.")
    if not options.steps:
        tables.write_results(
            {experiment: json.loads(path.read_text()) for experiment, path in result_paths.items() if path.exists()}
        )


if __name__ == "__main__":
    main()
