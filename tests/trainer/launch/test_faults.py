"""Fault injection: jobs that are killed, suspended, partitioned or duplicated."""

import json
import os
import random
import signal
import subprocess
import time
import uuid
from contextlib import suppress

import psutil
import pytest
import torch
from mlflow import MlflowClient

import chronorec
from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.events.dataset.reader import Dataset
from chronorec.trainer.run.directory import Run
from chronorec.trainer.run_evaluation import load_measured_model
from support import find_free_port, find_mlflow_run, wait_until
from support.processes import (
    CHRONOREC,
    TORCHRUN,
    TRAINING_SETTINGS,
    assert_same_run,
    build_train_arguments,
    get_saved_step,
)

pytestmark = pytest.mark.slow
NO_EARLY_STOPPING = {"train.patience": 100}


@pytest.fixture(scope="module")
def get_reference_run(shop, tmp_path_factory):
    runs_by_nproc = {}

    def train_once(nproc):
        if nproc not in runs_by_nproc:
            runs_by_nproc[nproc] = chronorec.train(
                shop, tmp_path_factory.mktemp("reference"), settings=TRAINING_SETTINGS, nproc=nproc
            ).run
        return runs_by_nproc[nproc]

    return train_once


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def list_uncommitted_checkpoints(run):
    return [directory for directory in run.glob("checkpoints/*") if not (directory / "manifest.json").exists()]


@pytest.mark.parametrize(("nproc", "kill_count"), [(1, 10), (3, 2)])
def test_resume_after_random_kills_reproduces_weights(shop, get_reference_run, jobs, tmp_path, nproc, kill_count):
    run, rng, interrupted_write_count = tmp_path / "run", random.Random(nproc), 0
    command = [*CHRONOREC, *build_train_arguments(shop, run), "--nproc", nproc]
    for kill_index in range(kill_count):
        job, stale_checkpoints = jobs(*command), list_uncommitted_checkpoints(run)
        if kill_index % 5 == 4:
            time.sleep(rng.uniform(0, 4))  # at a random point of its startup
        elif kill_index % 2:
            job.wait_for_checkpoint(run, after_step=get_saved_step(run) + rng.randrange(8))
            time.sleep(rng.uniform(0, 0.03))
        else:
            # Suspend the job first, to confirm that the write is still in progress.
            while True:
                wait_until(lambda: set(list_uncommitted_checkpoints(run)) - set(stale_checkpoints))  # noqa: B023
                processes = [psutil.Process(job.pid), *job.list_workers()]
                [process.suspend() for process in processes]
                if set(list_uncommitted_checkpoints(run)) - set(stale_checkpoints):
                    break
                [process.resume() for process in processes]
            interrupted_write_count += 1
        job.kill_process_tree()
    jobs(*command).assert_exit_code(0)
    assert_same_run(run, get_reference_run(nproc))
    assert (
        interrupted_write_count
        and not list_uncommitted_checkpoints(run)
        and find_mlflow_run(run).info.status == "FINISHED"
    )
    steps = [point.step for point in MlflowClient().get_metric_history(find_mlflow_run(run).info.run_id, "train/loss")]
    assert sorted(steps) == list(range(10, get_saved_step(run) + 1, 10))


def test_workers_exit_when_launcher_is_killed(shop, jobs, tmp_path):
    job = jobs(
        *CHRONOREC,
        *build_train_arguments(shop, tmp_path / "run", **{"train.max_steps": 10**6} | NO_EARLY_STOPPING),
        "--nproc=2",
    )
    workers = job.wait_for_checkpoint(tmp_path / "run").list_workers()
    job.kill()
    wait_until(lambda: all(map(has_exited, workers)), 20)


def test_sighup_saves_checkpoint_unless_ignored(shop, jobs, tmp_path):
    run = tmp_path / "run"
    command = [
        *CHRONOREC,
        *build_train_arguments(shop, run, **{"train.max_steps": 10**6} | NO_EARLY_STOPPING),
        "--nproc=2",
    ]
    detached = jobs("nohup", *command).wait_for_checkpoint(run)
    detached.send_signal(signal.SIGHUP)
    detached.wait_for_checkpoint(run, after_step=get_saved_step(run) + 20).kill_process_tree()
    attached = jobs("env", "--default-signal=HUP", *command).wait_for_checkpoint(run, after_step=get_saved_step(run))
    attached.send_signal(signal.SIGHUP)
    assert f"saved at step {get_saved_step(run) if attached.assert_exit_code(130) else ''}" in attached.stderr_text


def test_resume_across_world_sizes_and_layouts_uses_each_target_once(shop, tmp_path):
    deterministic = {"model.dropout": 0, "train.validate": False, "train.max_epochs": 1, "train.warmup_steps": 0}
    settings = TRAINING_SETTINGS | deterministic | {"train.optimizer": "adam", "train.learning_rate": 1e-4}
    reference = chronorec.train(shop, tmp_path / "reference", settings=settings)
    phases = [(2, 4, "ddp", "row-wise"), (3, 8, "fsdp", "table-wise"), (1, 12, "ddp", "auto"), (2, 999, "fsdp", "auto")]
    for nproc, max_steps, parallel, sharding in phases:
        layout = {"train.max_steps": max_steps, "train.parallel": parallel, "tables.sharding": sharding}
        resumed = chronorec.train(shop, tmp_path / "resumed", settings=settings | layout, nproc=nproc)
    counts = Dataset(shop).manifest.counts
    assert (resumed.resumed_from, resumed.targets) == (12, counts.train_events - counts.train_users)
    assert resumed.loss == pytest.approx(reference.loss, rel=1e-4)
    expected, actual = (
        load_measured_model(Run.open(run.run), DistributedContext())[1].get_weights() for run in (reference, resumed)
    )
    torch.testing.assert_close(expected, actual, atol=2e-3, rtol=0)


def test_column_wise_run_validates_exports_and_resumes_with_default_sharding(shop, tmp_path):
    column_wise = {"tables.sharding": "column-wise", "train.parallel": "fsdp", "train.max_steps": 20}
    trained = chronorec.train(shop, tmp_path / "run", settings=TRAINING_SETTINGS | column_wise, nproc=2)
    evaluated = chronorec.evaluate(tmp_path / "run", part="validation")
    assert trained.validation["ndcg@10"] > 0 and evaluated.metrics["ndcg@10"] > 0
    bundle = chronorec.load(chronorec.export(tmp_path / "run", tmp_path / "bundle").bundle).bundle
    assert torch.equal(
        bundle.tables.get_weights()["item"],
        load_measured_model(Run.open(trained.run), DistributedContext())[1].get_weights()["item"],
    )
    assert (
        chronorec.train(shop, tmp_path / "run", settings=TRAINING_SETTINGS | {"train.max_steps": 22}).resumed_from == 20
    )


@pytest.mark.parametrize("fault_signal", [signal.SIGKILL, signal.SIGSTOP])
def test_torchrun_recovers_from_killed_or_hung_rank(shop, get_reference_run, jobs, tmp_path, fault_signal):
    launcher_options = [
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "--max-restarts=2",
        "--shutdown-timeout=1",
    ]
    run = tmp_path / "run"
    job = jobs(
        *TORCHRUN, *launcher_options, "-m", "chronorec", *build_train_arguments(shop, run, **{"train.timeout": 25})
    )
    job.wait_for_checkpoint(run, after_step=20).list_workers()[1].send_signal(fault_signal)
    assert json.loads(job.assert_exit_code(0).output)["resumed_from"] > 20
    assert_same_run(run, get_reference_run(2))


def test_sigterm_on_one_node_saves_and_peer_waits_for_replacement(shop, get_reference_run, jobs, tmp_path):
    run = tmp_path / "run"
    command = [*CHRONOREC, *build_train_arguments(shop, run), "--nodes=2", f"--rendezvous=127.0.0.1:{find_free_port()}"]
    first, second = (jobs(*command, f"--node-rank={node}") for node in range(2))
    first.wait_for_checkpoint(run, after_step=10).terminate()
    assert f"saved at step {get_saved_step(run) if first.assert_exit_code(130, 30) else ''}" in first.stderr_text
    jobs(*command, "--node-rank=0").assert_exit_code(0)
    second.assert_exit_code(0)
    assert_same_run(run, get_reference_run(2))
    # A node that starts after the job has finished returns the result without a rendezvous.
    assert json.loads(jobs(*command, "--node-rank=1").assert_exit_code(0).output)["steps"] == get_saved_step(run)


def test_newer_job_supersedes_older_job_in_same_directory(shop, get_reference_run, jobs, tmp_path):
    run = tmp_path / "run"
    older = jobs(*CHRONOREC, *build_train_arguments(shop, run)).wait_for_checkpoint(run, after_step=10)
    older.send_signal(signal.SIGSTOP)
    newer = jobs(*CHRONOREC, *build_train_arguments(shop, run)).wait_for_checkpoint(
        run, after_step=get_saved_step(run) + 6
    )
    older.send_signal(signal.SIGCONT)
    assert "taken over" in older.assert_exit_code(1).stderr_text
    newer.assert_exit_code(0)
    assert_same_run(run, get_reference_run(1))
    assert find_mlflow_run(run).info.status == "FINISHED"


@pytest.fixture
def network():
    """Two isolated network namespaces, connected by a veth pair."""
    names = [f"chronorec-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    if os.geteuid() or subprocess.run(f"ip netns add {names[0]}", shell=True, capture_output=True).returncode:
        pytest.skip("network namespaces need root and iproute2")

    def run_ip(arguments):
        subprocess.run(["ip", *arguments.split()], check=True)

    run_ip(f"netns add {names[1]}")
    try:
        run_ip(f"link add veth0 netns {names[0]} type veth peer name veth0 netns {names[1]}")
        for number, name in enumerate(names, 1):
            for command in (f"addr add 10.77.0.{number}/24 dev veth0", "link set lo up", "link set veth0 up"):
                run_ip(f"-n {name} {command}")
        yield names, lambda state: run_ip(f"-n {names[1]} link set veth0 {state}")
    finally:
        for name in names:
            run_ip(f"netns delete {name}")


def test_rendezvous_succeeds_when_node_zero_resolves_to_loopback(shop, network, jobs, tmp_path):
    command = [
        *CHRONOREC,
        *build_train_arguments(shop, tmp_path / "run", **{"train.max_steps": 3, "train.timeout": 60}),
        "--nodes=2",
    ]
    nodes = [
        jobs("ip", "netns", "exec", name, *command, f"--node-rank={node}", f"--rendezvous={address}:29400")
        for node, (name, address) in enumerate(zip(network[0], ["127.0.1.1", "10.77.0.1"], strict=True))
    ]
    assert [json.loads(node.assert_exit_code(0).output)["world_size"] for node in nodes] == [2, 2]


def test_c10d_rendezvous_recovers_from_network_partition(shop, get_reference_run, network, jobs, tmp_path):
    (names, set_link_state), run = network, tmp_path / "run"
    rendezvous_options = [
        "--nnodes=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=10.77.0.1:29400",
        "--rdzv-id=cut",
        "--max-restarts=5",
    ]
    nodes = [
        jobs(
            *("ip", "netns", "exec", name, *TORCHRUN, *rendezvous_options),
            *(f"--local-addr=10.77.0.{node + 1}", f"--rdzv-conf=is_host={not node}"),
            *("-m", "chronorec", *build_train_arguments(shop, run, **{"train.timeout": 25})),
        )
        for node, name in enumerate(names)
    ]
    nodes[0].wait_for_checkpoint(run, after_step=20)
    workers = [worker for node in nodes for worker in node.list_workers()]
    set_link_state("down")
    wait_until(lambda: all(map(has_exited, workers)), 55)
    set_link_state("up")
    assert json.loads("".join(node.assert_exit_code(0, 300).output for node in nodes))["resumed_from"] > 20
    assert_same_run(run, get_reference_run(2))
