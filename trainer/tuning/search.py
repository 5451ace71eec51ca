"""Search settings with Optuna, using validation scores only. Each trial is a regular run that may be pruned."""

import json
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.events.dataset.reader import Dataset
from chronorec.events.errors import UserError
from chronorec.events.storage.paths import remove_directory
from chronorec.events.storage.records import Manifest, replace_atomically
from chronorec.trainer.config import Config, build_config
from chronorec.trainer.loop.training_loop import ProgressCallback, TrainingAborted, TrainingLoop
from chronorec.trainer.run.attempts import Attempt
from chronorec.trainer.run.checkpoints import TrainingState
from chronorec.trainer.run.initialization import start_run
from chronorec.trainer.tracking.mlflow_tracker import MlflowParentRun
from chronorec.trainer.tuning.search_space import REGULARIZED_SETTINGS, build_search_space

_STARTUP_TRIAL_COUNT = 4  # trials sampled at random before TPE starts
_PRUNING_WARMUP_VALIDATIONS = 3  # validations before a trial may be pruned


class SearchManifest(Manifest):
    KIND = "search"
    VERSION = 1

    id: str
    dataset_fingerprint: str
    start: Config
    fixed: list[str]


class Search:
    """An Optuna study in `directory`. Only one process at a time may open it."""

    def __init__(self, directory: Path, manifest: SearchManifest, dataset: Dataset) -> None:
        self.directory, self.dataset, self.base_settings = directory, dataset, manifest.start.flatten_settings()
        self.space = build_search_space(self.base_settings, dict.fromkeys(manifest.fixed))
        self.parent_run = MlflowParentRun(manifest.id, f"tune-{manifest.start.model.name}-{manifest.id[:6]}")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        journal = str(directory / "trials.log")
        Path(f"{journal}.lock").unlink(missing_ok=True)  # a killed search may leave a stale lock
        _remove_truncated_records(Path(journal))
        self.study = optuna.create_study(
            storage=JournalStorage(JournalFileBackend(journal, JournalFileOpenLock(journal))),
            study_name=manifest.id,
            direction="maximize",
            pruner=optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=_PRUNING_WARMUP_VALIDATIONS),
            load_if_exists=True,
        )
        self.initial_params = {key: self.base_settings[key] for key in self.space}
        for params in (
            self.initial_params,
            {key: REGULARIZED_SETTINGS.get(key, value) for key, value in self.initial_params.items()},
        ):
            self.study.enqueue_trial(params, skip_if_exists=True)
        for interrupted_trial in self.study.get_trials(states=[TrialState.RUNNING]):
            self.study.tell(interrupted_trial.number, state=TrialState.FAIL)
            self.study.enqueue_trial(interrupted_trial.params)

    @property
    def elapsed_seconds(self) -> float:
        return sum(trial.user_attrs.get("seconds", 0.0) for trial in self.study.trials)

    @property
    def scored_trials(self) -> list[FrozenTrial]:
        return self.study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED])

    @property
    def trial_errors(self) -> list[str]:
        return [trial.user_attrs["refusal"] for trial in self.study.trials if "refusal" in trial.user_attrs]

    def run_trial(self, timeout_seconds: float) -> None:
        """Run one trial. If it exceeds `timeout_seconds`, it completes with its best score so far."""
        # Seed by trial count: with a fixed seed, a resumed search would sample the same settings again.
        seed = (self.base_settings["seed"] + len(self.study.trials)) % 2**32
        self.study.sampler = optuna.samplers.TPESampler(n_startup_trials=_STARTUP_TRIAL_COUNT, seed=seed)
        trial, start_time = self.study.ask(self.space), time.monotonic()
        scores: list[float] = []
        state = TrialState.COMPLETE

        def should_continue(progress: TrainingState, has_validated: bool) -> bool:
            nonlocal state
            if has_validated and progress.best_score is not None:
                scores.append(progress.best_score)
                trial.report(progress.best_score, len(scores))
                trial.set_user_attr("seconds", time.monotonic() - start_time)
                if trial.should_prune():
                    state = TrialState.PRUNED
            return state == TrialState.COMPLETE and time.monotonic() - start_time < timeout_seconds

        try:
            self._train_trial(trial.number, trial.params, should_continue)
        except TrainingAborted:
            if not scores:  # retry these settings if the search is resumed with more time
                self.study.enqueue_trial(trial.params)
        except UserError as error:  # such as a non-finite loss, or model.heads not dividing model.dim
            if not self.scored_trials:
                raise
            trial.set_user_attr("refusal", str(error))
        trial.set_user_attr("seconds", time.monotonic() - start_time)
        value = scores[-1] if scores and state == TrialState.COMPLETE else None
        self.study.tell(trial, value, state if scores else TrialState.FAIL)
        outcome = f"{scores[-1]:.4f}{', pruned' * (state == TrialState.PRUNED)}" if scores else "no score"
        print(f"Trial {trial.number}: {outcome}, with {trial.params}.", file=sys.stderr)

    def _train_trial(self, trial_number: int, settings: Mapping[str, Any], should_continue: ProgressCallback) -> None:
        run = start_run(
            self.directory / f"trial-{trial_number:04}",
            self.dataset,
            build_config(settings=self.base_settings | dict(settings)),
        )
        try:
            TrainingLoop(
                run,
                Attempt.claim_next(run.directory),
                DistributedContext.join_job(),
                self.parent_run.get_child_tags(),
                should_continue,
            ).train_model()
        finally:
            remove_directory(run.directory / "checkpoints")  # only the settings are needed; saves disk space


def _remove_truncated_records(journal: Path) -> None:
    """Remove records truncated by a full disk. Optuna would append to such a line, then reject the journal."""
    lines = journal.read_bytes().splitlines(keepends=True) if journal.exists() else []
    if len(records := list(filter(_is_complete_record, lines))) < len(lines):
        with replace_atomically(journal) as temp_path:
            temp_path.write_bytes(b"".join(records))


def _is_complete_record(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return line.endswith(b"\n")
