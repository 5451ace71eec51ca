"""Behaviour of GPUs and their libraries, simulated on the CPU."""

import gc
import weakref

import pytest
import torch

import chronorec
from chronorec.embeddings.backends import factory, sharded
from chronorec.embeddings.distributed import devices
from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.embeddings.tables import Table, TablesConfig
from chronorec.tools.diagnostics import probes
from chronorec.trainer import run_evaluation
from chronorec.trainer.step import learner
from support import CPU, SMALL_SETTINGS, cli
from support.scenarios import compute_gru_losses


def test_gru_trains_under_fsdp_when_cudnn_flattens_weights(monkeypatch):
    def flatten_parameters(layer):
        with torch.no_grad():
            for weights in layer._flat_weights:
                if not hasattr(weights, "device_mesh"):
                    weights.set_(weights.clone())

    expected = compute_gru_losses(CPU, is_sharded=False)
    monkeypatch.setattr(torch.nn.RNNBase, "flatten_parameters", flatten_parameters)
    assert compute_gru_losses(CPU, is_sharded=True) == pytest.approx(expected) and expected[2] < 0.9 * expected[0]


def test_unusable_gpus_fail_instead_of_falling_back_to_cpu(shop, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CHRONOREC_REQUIRE_GPU", "1")
    code, _, message = cli(capsys, "train", shop, "--out", tmp_path / "run")
    assert code == 1 and "cannot use them" in message and not (tmp_path / "run").exists()

    monkeypatch.delenv("CHRONOREC_REQUIRE_GPU")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(devices, "_DEVICE_DIRECTORY", tmp_path)
    (tmp_path / "nvidia3").touch()
    assert DistributedContext.join_job().device == CPU  # CUDA_VISIBLE_DEVICES is empty
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(chronorec.OperationalError, match="This machine has GPUs"):
        DistributedContext.join_job()


def test_missing_fbgemm_kernels_select_local_tables_for_one_process(monkeypatch):
    assert sharded.find_kernel_error(CPU) is None and sharded.find_kernel_error(torch.device("meta"))
    monkeypatch.setattr(sharded, "find_kernel_error", lambda _: "no kernel image is available")
    tables = {"item": Table(8)}
    assert factory.build_tables(tables, 8, TablesConfig(), 0, DistributedContext()).backend == "local"
    with pytest.raises(chronorec.UserError, match=r"no kernel image.*compute capabilities"):
        factory.build_tables(tables, 8, TablesConfig(), 0, DistributedContext(size=2))


def test_run_keeps_one_set_of_tables_alive_at_a_time(shop_log, tmp_path, monkeypatch):
    references, alive_counts = [], []

    def build_tables(*arguments):
        alive_counts.append(sum(reference() is not None for reference in references))
        tables = factory.build_tables(*arguments)
        references.append(weakref.ref(getattr(tables, "_module", tables)))
        return tables

    for module in (learner, run_evaluation):
        monkeypatch.setattr(module, "build_tables", build_tables)
    gc.disable()
    try:
        chronorec.run(
            shop_log, tmp_path, settings=SMALL_SETTINGS | {"tables.backend": "torchrec", "train.max_steps": 2}
        )
    finally:
        gc.enable()
    assert alive_counts == [0, 0, 0]


def test_doctor_reports_old_driver_and_missing_compiler(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 535.104.05")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with pytest.raises(chronorec.OperationalError, match=r"driver 535\.104\.05.*driver 580"):
        probes.check_gpus()
    assert "builds Python extensions" in probes.check_compiler()
    monkeypatch.setenv("CC", "absent-compiler")
    with pytest.raises(chronorec.OperationalError, match="absent-compiler cannot build"):
        probes.check_compiler()


def test_doctor_reports_gloo_interface(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    assert probes.check_gloo("127.0.1.1:29400").startswith("lo ")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    with pytest.raises(chronorec.UserError, match=r"'absent0'.*choose from: .*lo"):
        probes.check_gloo("")
