"""Write a bundle, one shard at a time."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Literal

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import save

from chronorec.embeddings.backends.checkpoint import CheckpointTables
from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.events.dataset.reader import Dataset
from chronorec.events.jagged import Events, Floats, Ints, Requests
from chronorec.events.storage.paths import SerializedPath, StoragePath, remove_directory
from chronorec.events.storage.records import (
    Record,
    compute_checksum,
    compute_fingerprint,
    create_occupied_error,
    create_staging_directory,
    store_version,
)
from chronorec.models.base import Model, Retriever
from chronorec.serving.bundle.index_builder import IndexOptions, IndexTuner, IndexTuningResult, build_shard
from chronorec.serving.bundle.manifest import (
    TABLE_FILE_ROWS,
    TOWER_FILENAME,
    USERS_FILENAME,
    BundleManifest,
    get_index_filename,
    get_items_filename,
    get_table_filename,
)
from chronorec.serving.inference.policy import RankingPolicy
from chronorec.serving.inference.retrieval import compute_item_vectors, compute_query_vectors

_TUNING_QUERY_COUNT = 512  # queries used to measure the index's recall
_TUNING_GROUP_COUNT = 16


class ExportResult(Record):
    bundle: SerializedPath
    fingerprint: str
    weights: Literal["measured", "final"]
    items: int
    shards: int
    index: str | None
    search_effort: str
    index_recall: float | None


def check_export(output_directory: StoragePath, run_id: str | None) -> BundleManifest | None:
    """Raise if `output_directory` cannot take a bundle of `run_id`. Return the manifest to be replaced, if any."""
    previous_manifest = BundleManifest.read_existing(output_directory)
    if previous_manifest and previous_manifest.run != run_id:
        raise create_occupied_error(output_directory, "the bundle of another run")
    return previous_manifest


def write_bundle(
    output_directory: StoragePath,
    model: Model,
    tables: CheckpointTables,
    dataset: Dataset,
    *,
    run_id: str,
    step: int,
    score_from: int,
    policy: RankingPolicy,
    index_options: IndexOptions,
) -> ExportResult:
    """Write a bundle, atomically replacing a previous export of the same run. A ranker's bundle has no index."""
    previous_manifest, items = check_export(output_directory, run_id), dataset.trained_items
    model.eval()
    shard_items = np.array_split(items, index_options.choose_shard_count(len(items)))
    factory, tuning_result = None, None
    with create_staging_directory(output_directory) as staging_directory:
        if isinstance(model, Retriever):
            factory, tuning_result = _write_index(staging_directory, model, tables, dataset, shard_items, index_options)
        else:
            for shard, item_metadata in enumerate(_iterate_item_metadata(dataset, shard_items)):
                pq.write_table(item_metadata, staging_directory / get_items_filename(shard))
        _write_weights(staging_directory, model, tables)
        if "user" in tables.tables:
            with pq.ParquetWriter(staging_directory / USERS_FILENAME, pa.schema({"id": pa.string()})) as writer:
                for users in dataset.read_vocabulary("user"):
                    writer.write_table(pa.table({"id": users["id"]}))
        checksums = {path.name: compute_checksum(path) for path in sorted(staging_directory.iterdir())}
        settings = [model.config.model_dump(), dataset.manifest.fingerprint, policy.model_dump(), tuning_result]
        manifest = BundleManifest(
            fingerprint=compute_fingerprint(checksums, *settings),
            run=run_id,
            weights="measured" if dataset.holds_out else "final",
            step=step,
            dataset_fingerprint=dataset.manifest.fingerprint,
            known_until=max(dataset.known_until, score_from),
            score_from=score_from,
            model=model.config,
            catalogue=model.catalogue,
            reading=dataset.manifest.reading,
            policy=policy,
            shards=len(shard_items),
            index=factory,
            search_effort=tuning_result.search_effort if tuning_result else "",
            index_recall=tuning_result.recall if tuning_result else None,
            checksums=checksums,
        )
        store_version(staging_directory, output_directory, manifest, manifest.fingerprint)
        manifest.write(output_directory)
    if previous_manifest and previous_manifest.fingerprint != manifest.fingerprint:
        remove_directory(output_directory / previous_manifest.fingerprint)
    result_fields = manifest.model_dump(include=set(ExportResult.model_fields))
    return ExportResult(bundle=str(output_directory), items=len(items), **result_fields)


def _write_weights(staging_directory: Path, model: Model, tables: CheckpointTables) -> None:
    """Write the tower and the tables. Avoid safetensors' `save_file`, which uses mode 0600 regardless of the umask."""
    tower = {name: values.clone(memory_format=torch.contiguous_format) for name, values in model.state_dict().items()}
    (staging_directory / TOWER_FILENAME).write_bytes(save(tower))
    for name, table in tables.tables.items():
        for first_row in range(0, table.rows, TABLE_FILE_ROWS):
            rows = tables.read_rows(name, torch.arange(first_row, min(first_row + TABLE_FILE_ROWS, table.rows)))
            (staging_directory / get_table_filename(name, first_row)).write_bytes(save({"rows": rows}))


def _iterate_item_metadata(dataset: Dataset, shard_items: list[Ints]) -> Iterator[pa.Table]:
    """Yield one table per shard with its items' rows, external ids, event counts and categories."""
    counts, recent_counts = dataset.item_counts, dataset.read_recent_counts()
    batches = (
        batch.filter(pa.array(counts[batch["item"].to_numpy()] > 0)) for batch in dataset.read_vocabulary("item")
    )
    remaining = pa.Table.from_batches([next(batches)])
    for items in shard_items:
        while len(remaining) < len(items):
            remaining = pa.concat_tables([remaining, pa.Table.from_batches([next(batches)])], promote_options="default")
        shard_rows, remaining = remaining.slice(0, len(items)), remaining.slice(len(items))
        yield pa.table(
            {"item": items, "id": shard_rows["id"], "events": counts[items], "recent": recent_counts[items]}
            | {"category": shard_rows["category"], "category_name": shard_rows["category_name"]}
        )


def _write_index(
    staging_directory: Path,
    model: Retriever,
    tables: CheckpointTables,
    dataset: Dataset,
    shard_items: list[Ints],
    index_options: IndexOptions,
) -> tuple[str, IndexTuningResult]:
    tuner = IndexTuner(_sample_tuning_queries(model, tables, dataset), len(dataset.trained_items))
    width = tuner.queries.shape[1]
    index_options.check_width(width)
    factory = index_options.choose_factory(len(dataset.trained_items), width)

    def write_shard(shard: int, items: Ints, item_metadata: pa.Table) -> None:
        vectors = compute_item_vectors(model, tables, items, DistributedContext())
        index = build_shard(factory, items, vectors)
        tuner.add_shard(index, items, vectors)
        faiss.write_index(index, str(staging_directory / get_index_filename(shard)))
        del index
        column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), width)
        table = item_metadata.append_column("vector", column)
        pq.write_table(
            table,
            staging_directory / get_items_filename(shard),
            row_group_size=2**16,
            use_dictionary=False,
            compression="none",
        )

    for shard, (items, item_metadata) in enumerate(
        zip(shard_items, _iterate_item_metadata(dataset, shard_items), strict=True)
    ):
        write_shard(shard, items, item_metadata)
    read_shard = lru_cache(maxsize=1)(
        lambda shard: faiss.read_index(str(staging_directory / get_index_filename(shard)))
    )
    return factory, tuner.tune_parameters(lambda: map(read_shard, range(len(shard_items))))


def _sample_tuning_queries(model: Retriever, tables: CheckpointTables, dataset: Dataset) -> Floats:
    """Return one query vector for each of a sample of users across row groups, requested at the end of the log."""
    rng, group_samples = np.random.default_rng(0), []
    for group in rng.permutation(len(dataset.groups)):
        if len(events := dataset.read_training_events(group)):
            user_order = rng.permutation(len(events.lengths))
            group_samples.append(
                events[
                    events.broadcast_to_events(
                        user_order < _TUNING_QUERY_COUNT // min(_TUNING_GROUP_COUNT, len(dataset.groups))
                    )
                ]
            )
        if len(group_samples) == _TUNING_GROUP_COUNT:
            break
    events = Events.concatenate(group_samples)
    starts, ends = events.offsets[:-1], events.offsets[1:]
    requests = Requests(events, events.users[starts], starts, ends, np.full(len(ends), dataset.manifest.last_time))
    queries = compute_query_vectors(model, tables, requests, DistributedContext())
    return queries[np.arange(len(queries)), rng.integers(queries.shape[1], size=len(queries))]
