"""A run directory and its manifest, which pins the dataset, the settings and the warm-start source."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from chronorec.evaluation.evaluator import EvaluationSpec
from chronorec.events.dataset.reader import Dataset, RowGroups, SeenItemRule
from chronorec.events.dataset.split import SplitPartition
from chronorec.events.errors import UserError
from chronorec.events.storage.paths import StoragePath, resolve_path
from chronorec.events.storage.records import MANIFEST, Manifest, Record
from chronorec.models.base import Catalogue
from chronorec.serving.inference.policy import RankingPolicy
from chronorec.trainer.config import Config
from chronorec.trainer.run.checkpoints import CheckpointStore

FINAL_FIT_DIRECTORY = "final"


class WarmStartSource(Record):
    """The weights that a run continues from."""

    run: str  # a path; relative to the run directory if it starts with ".."
    run_id: str
    step: int
    since: int  # events at or after this timestamp are new to the source weights
    score_from: int | None = None  # see `Run.score_from`; the first release did not record it


class RunManifest(Manifest):
    KIND = "run"
    VERSION = 1

    id: str
    dataset: str  # a path; relative to the run directory if it starts with ".."
    dataset_fingerprint: str
    catalogue: Catalogue
    config: Config
    origin: WarmStartSource | None = None
    holds_out: bool = True  # false in a final fit


@dataclass(frozen=True)
class Run:
    directory: StoragePath
    manifest: RunManifest

    @classmethod
    def open(cls, directory: StoragePath | str) -> "Run":
        return cls(resolve_path(directory), RunManifest.read(resolve_path(directory)))

    def find_final_fit(self) -> "Run | None":
        """Return the final fit that started from the current measured step, or None if there is none."""
        if not (self.directory / FINAL_FIT_DIRECTORY / MANIFEST).exists():
            return None
        final_fit = Run.open(self.directory / FINAL_FIT_DIRECTORY)
        origin, step = final_fit.manifest.origin, CheckpointStore(self.directory).get_measured_step()
        return final_fit if origin and origin.step == step else None

    @property
    def config(self) -> Config:
        return self.manifest.config

    @cached_property
    def dataset(self) -> Dataset:
        manifest = self.manifest
        dataset = Dataset(
            self.resolve_stored_path(manifest.dataset), manifest.dataset_fingerprint, holds_out=manifest.holds_out
        )
        dataset.groups = get_row_group_reader(self.config.data.reader)(dataset.event_files)
        return dataset

    @cached_property
    def score_from(self) -> int:
        """The first timestamp to evaluate: the warm-start source may have trained on held-out events before it."""
        if (origin := self.manifest.origin) is None:
            return 0
        if origin.score_from is not None:
            return origin.score_from
        with suppress(UserError):
            if (source_run := Run.open(self.resolve_stored_path(origin.run))).manifest.id == origin.run_id:
                return source_run.find_score_from(self.dataset)
        # The source run no longer exists, so infer from its path whether it was a final fit.
        return self.dataset.manifest.last_time + 1 if origin.run.endswith(f"/{FINAL_FIT_DIRECTORY}") else 0

    def find_score_from(self, dataset: Dataset) -> int:
        """Return `score_from` for a warm start from this run on `dataset`, a descendant of this run's dataset."""
        pinned_version = dataset.find_version(self.manifest.dataset_fingerprint)
        assert pinned_version
        # After an append, leave-one-out may hold out an event that was previously a training event.
        split_has_changed = (
            pinned_version.split.kind == "leave-one-out" and pinned_version.fingerprint != dataset.manifest.fingerprint
        )
        return max(
            self.score_from, pinned_version.last_time + 1 if split_has_changed or not self.manifest.holds_out else 0
        )

    def resolve_stored_path(self, stored_path: str) -> str:
        return str((self.directory / stored_path).resolve()) if stored_path.startswith(os.pardir) else stored_path

    def get_policy(
        self, seen: SeenItemRule | None = None, diversity: float | None = None, protocol: str | None = None
    ) -> RankingPolicy:
        """Return the ranking policy. Precedence: the arguments, the run's settings, the protocol, the dataset."""
        settings = self.config.evaluation
        default_seen = self.config.get_protocol(protocol).seen or self.dataset.manifest.default_seen
        policy = RankingPolicy(
            seen=default_seen if settings.seen == "auto" else settings.seen, diversity=settings.diversity
        )
        return policy.apply_overrides(seen, diversity, self.dataset.manifest.category_rows)

    def create_evaluation_spec(
        self, part: SplitPartition, protocol: str | None, policy: RankingPolicy
    ) -> EvaluationSpec:
        settings, resolved_protocol = self.config.evaluation, self.config.get_protocol(protocol)
        resolved_protocol.check_dataset(self.dataset)
        if not resolved_protocol.ranks_catalogue:  # such a protocol produces no top-k list to diversify
            policy = RankingPolicy(seen=policy.seen)
        cutoffs = sorted(set(settings.cutoffs or resolved_protocol.cutoffs))
        return EvaluationSpec(
            self.dataset, part, resolved_protocol, policy, cutoffs, settings.max_events, True, self.score_from
        )

    def create_validation_spec(self) -> EvaluationSpec:
        """Return the spec for early stopping, which computes only the selection metric."""
        spec = self.create_evaluation_spec(SplitPartition.VALIDATION, None, self.get_policy())
        cutoffs, max_events = [spec.protocol.selection_cutoff], self.config.evaluation.max_events_in_training
        return replace(spec, cutoffs=cutoffs, max_events=max_events, is_detailed=False)


def get_row_group_reader(reader: str) -> type[RowGroups]:
    if reader == "pyarrow":
        return RowGroups
    try:
        from chronorec.events.dataset.petastorm_reader import PetastormRowGroups
    except ImportError:
        raise UserError(
            "data.reader=petastorm needs the petastorm extra, in a separate environment because it pins old "
            "libraries: from a checkout, run `pip install '.[petastorm]'`."
        ) from None
    return PetastormRowGroups
