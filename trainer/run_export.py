"""Export a run's checkpoint as a bundle."""

import tempfile
from pathlib import Path

from chronorec.embeddings.backends.checkpoint import CheckpointTables
from chronorec.events.storage.paths import StoragePath
from chronorec.models.base import Model
from chronorec.models.registry import build_model
from chronorec.serving.bundle.index_builder import IndexOptions
from chronorec.serving.bundle.loader import Bundle
from chronorec.serving.bundle.writer import ExportResult, write_bundle
from chronorec.trainer.run.checkpoints import CheckpointStore
from chronorec.trainer.run.directory import Run
from chronorec.trainer.step.data_parallel import get_tower_state


def open_saved_model(run: Run) -> tuple[Model, CheckpointTables, int]:
    """Return the measured model, its tables (read lazily from the checkpoint) and the checkpoint's step."""
    checkpoints = CheckpointStore(run.directory)
    reader = checkpoints.open_step(step := checkpoints.get_measured_step())
    model = build_model(run.config.model, run.manifest.catalogue).eval()
    reader.load_into(get_tower_state(model))
    return model, CheckpointTables(model.tables(), run.config.model.dim, reader), step


def export_run(
    run: Run, output_directory: StoragePath, index_options: IndexOptions, use_final_fit: bool = True
) -> ExportResult:
    """Write a bundle of the final-fit weights if `use_final_fit` and they exist, otherwise of the measured weights."""
    final_fit = run.find_final_fit() if use_final_fit else None
    run = final_fit if final_fit and CheckpointStore(final_fit.directory).is_finished() else run
    model, tables, step = open_saved_model(run)
    return write_bundle(
        output_directory,
        model,
        tables,
        run.dataset,
        run_id=run.manifest.id,
        step=step,
        score_from=run.score_from,
        policy=run.get_policy(),
        index_options=index_options,
    )


def build_measured_bundle(run: Run, index_options: IndexOptions | None = None) -> Bundle:
    with tempfile.TemporaryDirectory() as temp_directory:
        export_run(run, Path(temp_directory), index_options or IndexOptions(), use_final_fit=False)
        return Bundle(Path(temp_directory))
