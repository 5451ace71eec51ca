"""Register a run as a model version, point an alias at it, and roll the alias back."""

import re
import tempfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from chronorec.events.errors import OperationalError, UserError
from chronorec.events.storage.records import Record, compute_checksum, compute_fingerprint
from chronorec.serving.bundle.index_builder import IndexOptions
from chronorec.serving.bundle.loader import Bundle
from chronorec.serving.pyfunc import PACKAGE_DIRECTORY, SERVED_SUBDIRECTORY, save_model
from chronorec.serving.registry.client import (
    MEASURED_TAG,
    ROOT_TAG,
    SERVED_TAG,
    download_bundle,
    has_bundle,
    open_artifacts,
    open_registry,
)
from chronorec.trainer.promotion.gate import GateResult, evaluate_promotion_gate
from chronorec.trainer.run.checkpoints import CheckpointStore
from chronorec.trainer.run.directory import Run
from chronorec.trainer.run_export import export_run
from chronorec.trainer.tracking.experiments import choose_model_root
from chronorec.trainer.tracking.mlflow_tracker import sync_run

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

CHAMPION_ALIAS = "champion"
_IDENTITY_TAG = "chronorec.bundle"


class PromoteResult(Record):
    name: str
    alias: str
    version: int
    promoted: bool
    forced: bool
    previous: int | None  # the alias's version before this promotion
    gate: GateResult

    @property
    def exit_code(self) -> int:
        return int(not self.promoted)


class RollbackResult(Record):
    name: str
    alias: str
    version: int
    replaced: int


def promote_run(run: Run, name: str, alias: str, force: bool, index_options: IndexOptions) -> PromoteResult:
    _check_names(name, alias)
    final_fit = run.find_final_fit()
    if not all(
        CheckpointStore(candidate_run.directory).is_finished() for candidate_run in (run, final_fit) if candidate_run
    ):
        raise UserError(f"{run.directory} has not finished. Run its training command again first.")
    with open_registry(create_if_missing=True) as client, tempfile.TemporaryDirectory() as temp_directory:
        run_id = sync_run(client, run)
        artifact_root = choose_model_root(client.get_run(run_id).info)
        current_version, bundles_directory = _find_alias_version(client, name, alias), Path(temp_directory, "bundles")
        served_export = export_run(run, bundles_directory / SERVED_SUBDIRECTORY, index_options)
        measured_directory = bundles_directory / (
            SERVED_SUBDIRECTORY if served_export.weights == "measured" else "measured"
        )
        if served_export.weights == "final":
            export_run(run, measured_directory, index_options, use_final_fit=False)
        identity = compute_fingerprint(run.manifest.id, served_export.fingerprint)
        version = _find_registered_version(client, name, identity)
        is_already_current = bool(current_version and version and current_version.version == version.version)
        # The gate compares with the alias's current version, and with the champion, which it may later replace.
        champion = current_version if alias == CHAMPION_ALIAS else _find_alias_version(client, name, CHAMPION_ALIAS)
        incumbents = {alias: current_version, CHAMPION_ALIAS: champion}
        incumbents = {
            incumbent_alias: incumbent
            for incumbent_alias, incumbent in incumbents.items()
            if incumbent and incumbent.version != (version and version.version)
        }
        bundles = {
            incumbent_alias: download_bundle(client, incumbent, MEASURED_TAG)
            for incumbent_alias, incumbent in incumbents.items()
            if incumbent and _is_loadable(client, incumbent)
        }
        gate_result = evaluate_promotion_gate(run, Bundle(measured_directory), bundles)
        if unloadable_aliases := sorted(incumbents.keys() - bundles.keys()):
            cause = "it was not made by `chronorec promote`, or its files are missing"
            reason = f"No fair comparison with the {unloadable_aliases[0]} exists: {cause}."
            gate_result = gate_result.model_copy(update={"passed": False, "reason": reason})
        version = version or _register_version(
            client, run, run_id, artifact_root, name, identity, bundles_directory, measured_directory.name
        )
        should_move, forced = (gate_result.passed or force) and not is_already_current, force and not gate_result.passed
        if not is_already_current:
            _record_gate_result(client, version, alias, gate_result, forced)
        if should_move:
            _move_alias(client, version, alias, current_version)
    return PromoteResult(
        name=name,
        alias=alias,
        version=int(version.version),
        promoted=should_move or is_already_current,
        forced=forced and should_move,
        previous=int(current_version.version) if current_version else None,
        gate=gate_result,
    )


def roll_back_alias(name: str, alias: str) -> RollbackResult:
    _check_names(name, alias)
    with open_registry() as client:
        current_version = client.get_model_version_by_alias(name, alias)
        if not (previous := current_version.tags.get(_format_previous_tag(alias), "")).isdecimal():
            raise UserError(
                f"Version {current_version.version} is the first of {name}@{alias}: there is no previous version."
            )
        client.set_registered_model_alias(name, alias, previous)
    return RollbackResult(name=name, alias=alias, version=int(previous), replaced=int(current_version.version))


def _check_names(name: str, alias: str) -> None:
    if not re.fullmatch(r"\w[\w. -]{0,199}", name):
        raise UserError(f"--name is '{name}'. Use letters, digits, spaces, '.', '_' and '-'.")
    if not re.fullmatch(r"(?!latest$|v\d+$)[\w-]{1,100}", alias, re.ASCII | re.IGNORECASE):
        raise UserError(f"--alias is '{alias}'. Use letters, digits, '_' and '-'; MLflow reserves latest, v1, v2...")


def _is_loadable(client: "MlflowClient", version: "ModelVersion") -> bool:
    return MEASURED_TAG in version.tags and has_bundle(client, version, MEASURED_TAG)


def _format_previous_tag(alias: str) -> str:
    return f"chronorec.{alias}.previous"


def _find_alias_version(client: "MlflowClient", name: str, alias: str) -> "ModelVersion | None":
    # `get_model_version_by_alias` raises the same error for a missing alias as for other failures.
    models = client.search_registered_models(f"name = '{name}'")
    version_number = models[0].aliases.get(alias) if models else None
    return client.get_model_version(name, str(version_number)) if version_number else None


def _find_registered_version(client: "MlflowClient", name: str, identity: str) -> "ModelVersion | None":
    versions = client.search_model_versions(f"name = '{name}' AND tags.`{_IDENTITY_TAG}` = '{identity}'")
    loadable = (version for version in versions if _is_loadable(client, version))
    return min(loadable, key=lambda version: int(version.version), default=None)


def _register_version(
    client: "MlflowClient",
    run: Run,
    run_id: str,
    artifact_root: str,
    name: str,
    identity: str,
    bundles_directory: Path,
    measured_name: str,
) -> "ModelVersion":
    from mlflow.exceptions import MlflowException

    artifact_path = f"models/{identity}"
    save_model(bundles_directory, model_directory := bundles_directory.with_name("model"))
    (model_directory / "config.json").write_text(run.config.model_dump_json(indent=1))
    with open_artifacts(artifact_root) as artifacts:
        artifacts.log_artifacts(str(model_directory), artifact_path)
    with suppress(MlflowException):  # it already exists; any other error recurs in the next call
        client.create_registered_model(name)
    source_checksums = [
        compute_checksum(path) for pattern in ("*.py", "*/**/*.py") for path in sorted(PACKAGE_DIRECTORY.glob(pattern))
    ]
    tags = {
        _IDENTITY_TAG: identity,
        ROOT_TAG: artifact_root,
        SERVED_TAG: f"{artifact_path}/data/{bundles_directory.name}/{SERVED_SUBDIRECTORY}",
        MEASURED_TAG: f"{artifact_path}/data/{bundles_directory.name}/{measured_name}",
        "chronorec.run": run.manifest.id,
        "dataset.fingerprint": run.manifest.dataset_fingerprint,
        "config": run.config.model_dump_json(),
        "code.version": f"{metadata.version('chronorec')}+{compute_fingerprint(source_checksums)}",
    }
    version = client.create_model_version(name, f"{artifact_root}/{artifact_path}", run_id, tags)
    # Two jobs may register the same bundle concurrently. Both then use the lower version number.
    if (lowest_version := _find_registered_version(client, name, identity) or version).version != version.version:
        client.delete_model_version(name, version.version)
    return lowest_version


def _record_gate_result(
    client: "MlflowClient", version: "ModelVersion", alias: str, gate_result: GateResult, forced: bool
) -> None:
    tags = {f"chronorec.{alias}.gate": gate_result.model_dump_json(), f"chronorec.{alias}.forced": str(forced).lower()}
    for comparison in gate_result.comparisons.values():
        tags[f"test.{gate_result.metric.replace('@', '_at_')}"] = str(comparison.candidate)
    for key, value in tags.items():
        client.set_model_version_tag(version.name, version.version, key, value)


def _move_alias(
    client: "MlflowClient", version: "ModelVersion", alias: str, expected_version: "ModelVersion | None"
) -> None:
    current_version = _find_alias_version(client, version.name, alias)
    if current_version and str(current_version.version) == str(version.version):
        return
    if (current_version and current_version.version) != (expected_version and expected_version.version):
        raise OperationalError(
            f"{version.name}@{alias} was moved during the gate's evaluation, so it was not updated. Rerun the command."
        )
    client.set_model_version_tag(
        version.name,
        version.version,
        _format_previous_tag(alias),
        current_version.version if current_version else "none",
    )
    client.set_registered_model_alias(version.name, alias, version.version)
