"""Shared test helpers. Subprocesses started by tests can import this package too."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

import chronorec
from chronorec.embeddings.backends.local import LocalTables
from chronorec.embeddings.tables import TablesConfig
from chronorec.events.batch import Histories
from chronorec.events.dataset.reader import Dataset
from chronorec.events.jagged import SECOND
from chronorec.models.base import Catalogue
from chronorec.models.registry import build_model
from chronorec.tools.cli import main
from chronorec.trainer.config import build_config
from chronorec.trainer.run.directory import Run

CPU = torch.device("cpu")
LOCAL_SETTINGS = {"tables.backend": "local"}
SMALL_SETTINGS = LOCAL_SETTINGS | {"model.dim": 16, "model.max_length": 12, "loss.negatives": 64}


def create_log(rows):
    """Build an Arrow log from (user, item, time) rows."""
    users, items, times = zip(*rows, strict=True)
    return pa.table({"user_id": users, "item_id": items, "timestamp": times})


def create_dataset(rows, directory, **options):
    return Dataset(chronorec.prepare(create_log(rows), directory, **options).dataset)


def group_rows_by_partition(dataset):
    """Return {partition: sorted (user row, item id, seconds)}."""
    item_ids, rows_by_partition = dataset.read_item_ids().to_pylist(), {}
    for group in range(len(dataset.groups)):
        events, partitions = dataset.read_group(group)
        for user, item, timestamp, partition in zip(events.users, events.items, events.times, partitions, strict=True):
            rows_by_partition.setdefault(int(partition), []).append(
                (int(user), item_ids[item], int(timestamp) // SECOND)
            )
    return {partition: sorted(rows) for partition, rows in rows_by_partition.items()}


def create_histories(sequences, every_token=False, request_delay=60):
    """Build `Histories` from lists of (item, seconds). `request_delay` is in seconds."""
    items, seconds = np.array([event for sequence in sequences for event in sequence], dtype=np.int64).T.copy()
    lengths = np.array([len(sequence) for sequence in sequences])
    request_seconds = seconds if every_token else seconds[lengths.cumsum() - 1]
    users = np.zeros(len(sequences), dtype=np.int64)
    return Histories.from_arrays(users, lengths, items, seconds * SECOND, (request_seconds + request_delay) * SECOND)


def generate_sequences(lengths, seed=0, items=50, max_gap_seconds=3 * 86_400):
    rng = np.random.default_rng(seed)
    return [
        list(
            zip(
                rng.integers(items, size=length),
                1_700_000_000 + rng.integers(max_gap_seconds, size=length).cumsum(),
                strict=True,
            )
        )
        for length in lengths
    ]


def create_untrained_model(name, timezone="UTC", **settings):
    """Return an untrained model of 50 items in evaluation mode, and its tables."""
    config = build_config(name, settings={"model": {"dim": 16, "max_length": 12} | settings}).model
    torch.manual_seed(0)
    model = build_model(config, Catalogue(items=50, users=5, categories=4, timezone=timezone)).eval()
    tables = LocalTables.create_initialized(model.tables(), config.dim, TablesConfig(), 0, CPU)
    for weights in tables.get_weights().values():  # the scale of trained rows, so that differences are detectable
        weights *= 10
    return model, tables


def compute_scores_with_gradients(model, tables, histories):
    """Return the scores of items 0 to 3, with shape [requests, 4]."""
    histories, candidates = model.hide_undeclared_inputs(histories), torch.arange(4).repeat(len(histories.asked), 1)
    vectors = tables.lookup_rows([*model.history_rows(histories), *model.item_rows(candidates)])
    return model.scores(histories, candidates, vectors)


compute_scores = torch.no_grad()(compute_scores_with_gradients)


def cli(capsys, *arguments):
    """Run the command line in this process, and return (exit code, stdout, stderr)."""
    capsys.readouterr()
    try:
        main([str(argument) for argument in arguments])
        exit_code = 0
    except SystemExit as error:
        exit_code = error.code
    return exit_code, *capsys.readouterr()


def cli_json(capsys, *arguments):
    exit_code, stdout, stderr = cli(capsys, *arguments, "--json")
    assert exit_code == 0, stderr
    return json.loads(stdout)


def as_options(settings):
    return [argument for key, value in settings.items() for argument in ("--set", f"{key}={value}")]


def run_torchrun(world_size, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    process = subprocess.run(
        [*command, "--nproc-per-node", str(world_size), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within {timeout_seconds} s"
        time.sleep(0.005)
    return result


def find_mlflow_run(run):
    """Return the single MLflow run that tracks the run directory `run`."""
    from mlflow import MlflowClient  # imported lazily, since the GPU tests run without MLflow

    client = MlflowClient()
    experiment_id = client.get_experiment_by_name("chronorec").experiment_id
    (mlflow_run,) = client.search_runs([experiment_id], f"tags.`chronorec.run` = '{Run.open(run).manifest.id}'")
    return mlflow_run


def snapshot(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}
