"""Tests that require a GPU. `make bench-gpu` runs them with CHRONOREC_TEST_GPU=1."""

import numpy as np
import pandas as pd
import pytest
import torch

import chronorec
from chronorec import UserError
from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.embeddings.gpu_search import TorchShard
from chronorec.events.dataset.reader import Dataset
from chronorec.models.layers import GRU
from chronorec.models.losses.functional import compute_chunked_margins
from chronorec.serving import recommender
from chronorec.serving.bundle import loader
from chronorec.trainer.promotion import gate
from chronorec.trainer.run.directory import Run
from chronorec.trainer.run_evaluation import EvaluationOptions, evaluate_run
from chronorec.trainer.run_export import build_measured_bundle
from chronorec.trainer.step import runner
from chronorec.trainer.step.cuda_graphs import GraphCache
from chronorec.trainer.step.static_step import ShardedStaticStep
from support import SMALL_SETTINGS
from support.scenarios import (
    STATIC_SCENARIOS,
    TRAINABLE_MODELS,
    assert_same_steps,
    compute_gru_losses,
    create_learner,
    run_scenario,
)
from support.search import VECTOR_KINDS, assert_same_as_faiss, create_vectors
from support.steps import run_training_steps

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and CHRONOREC_TEST_GPU=1")


@pytest.fixture(autouse=True)
def disable_tracking(monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.setenv("CHRONOREC_LOCAL_TRACKING", "off")


def compute_losses(learner, step_count, first_step=0):
    return [loss for loss, _ in run_training_steps(learner, step_count, first_step)]


@pytest.mark.parametrize("scenario", STATIC_SCENARIOS)
def test_cuda_graphs_match_dynamic_step_losses_and_weights(shop, monkeypatch, scenario):
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, *_: x)  # its masks depend on the shape
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    static, dynamic = (
        run_scenario(
            Dataset(shop),
            scenario,
            "local",
            DistributedContext.join_job(),
            settings=settings | {"train.precision": "fp32"},
        )
        for settings in ({}, {"train.static_shapes": False})
    )
    assert (static["static_shapes"], dynamic["static_shapes"]) == (True, False)
    assert_same_steps(static, dynamic)


@pytest.mark.parametrize("name", TRAINABLE_MODELS)
def test_default_is_bf16_cuda_graphs_whose_replays_match_eager_steps(shop, monkeypatch, name):
    replayed, eager = (
        create_learner(Dataset(shop), name, DistributedContext.join_job(), {"model.dim": 32}) for _ in range(2)
    )
    losses = compute_losses(replayed, 8)
    assert (replayed.execution.static_shapes, replayed.execution.precision) == (True, "bf16")
    monkeypatch.setattr(GraphCache, "run_function", lambda _, key, function: function())
    assert losses == pytest.approx(compute_losses(eager, 8), rel=0.01)


@pytest.mark.parametrize("name", TRAINABLE_MODELS)
def test_bf16_is_close_to_fp32(shop, monkeypatch, name):
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, *_: x)
    bf16_losses, fp32_losses = (
        compute_losses(
            create_learner(
                Dataset(shop), name, DistributedContext.join_job(), {"model.dim": 32, "train.precision": precision}
            ),
            3,
        )
        for precision in ("bf16", "fp32")
    )
    assert bf16_losses == pytest.approx(fp32_losses, rel=0.03)


@pytest.mark.parametrize("name", ["chrono", "ticoserec", "timelyrec"])
def test_sharded_static_step_matches_local_static_step(shop, monkeypatch, name):
    local, sharded = (
        create_learner(Dataset(shop), name, DistributedContext.join_job(), {"train.precision": "fp32"})
        for _ in range(2)
    )
    expected = compute_losses(local, 12)
    monkeypatch.setattr(runner, "_create_runner", ShardedStaticStep)
    assert compute_losses(sharded, 12) == pytest.approx(expected, rel=1e-3) and sharded.execution.static_shapes


def test_cudnn_gru_trains_under_fsdp():
    sharded, unsharded = (compute_gru_losses(torch.device("cuda", 0), is_sharded) for is_sharded in (True, False))
    assert sharded == pytest.approx(unsharded, rel=1e-3) and unsharded[2] < 0.9 * unsharded[0]


def test_gru_is_not_autocast_to_fp16():
    with torch.autocast("cuda", torch.bfloat16):
        assert GRU(8).cuda().compute_states(torch.ones(2, 3, 8, device="cuda")).dtype == torch.float32


def test_failed_capture_falls_back_to_dynamic_step(shop, capsys):
    failing = create_learner(
        Dataset(shop), "support.models.faulty:ReadsOnHost", DistributedContext.join_job(), {"model.dim": 32}
    )
    assert np.isfinite(compute_losses(failing, 5)).all() and not failing.execution.static_shapes
    assert capsys.readouterr().out.count("continues on the dynamic step") == 1
    next_learner = create_learner(Dataset(shop), "sasrec", DistributedContext.join_job())
    assert np.isfinite(compute_losses(next_learner, 5)).all() and next_learner.execution.static_shapes


def test_non_finite_loss_halts_all_later_updates(shop):
    halted, expected = (
        create_learner(
            Dataset(shop),
            "support.models.faulty:NanLossAtStepSix",
            DistributedContext.join_job(),
            {"train.precision": "fp32"},
        )
        for _ in range(2)
    )
    run_training_steps(expected, 5)
    with pytest.raises(UserError, match="is nan at step 6"):
        run_training_steps(halted, 9)
    states = [
        {name: shards[0].values for name, shards in learner.get_state().items()} for learner in (halted, expected)
    ]
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)


def test_resumed_run_matches_uninterrupted_loss(shop, tmp_path):
    settings = SMALL_SETTINGS | {"train.validate": False, "train.precision": "fp32", "train.warmup_steps": 20}
    uninterrupted = chronorec.train(shop, tmp_path / "uninterrupted", settings=settings | {"train.max_steps": 30})
    for last_step in (13, 30):
        resumed = chronorec.train(shop, tmp_path / "resumed", settings=settings | {"train.max_steps": last_step})
    assert resumed.static_shapes and resumed.loss == pytest.approx(uninterrupted.loss, rel=1e-4)


@pytest.mark.parametrize(
    ("query_count", "pool_size", "dim"), [(1, 1, 4), (70, 130, 20), (3000, 2048, 128), (5000, 700, 256)]
)
def test_fused_loss_matches_chunked_loss(query_count, pool_size, dim):
    from chronorec.models.kernels.triton_softmax import compute_fused_margins

    with torch.device("cuda"):
        queries, negatives = (torch.randn(rows, dim).bfloat16() / 2 for rows in (query_count, pool_size))
        ids = torch.randint(50, (query_count,)), torch.randint(50, (pool_size,))
        positives, bias = torch.randn(query_count), torch.randn(pool_size)
    fused = compute_fused_margins(positives, queries, negatives, bias, *ids)
    chunked = compute_chunked_margins(positives, queries.float(), negatives.float(), bias, *ids, is_distinct=False)
    for actual, expected in zip(fused, chunked, strict=True):
        assert (actual.clamp(min=-100) - expected.clamp(min=-100)).norm() <= 0.005 * expected.clamp(min=-100).norm()


@pytest.mark.parametrize("kind", VECTOR_KINDS)
def test_gpu_search_matches_faiss(kind):
    items, (vectors, queries) = 3 * np.arange(300_001), create_vectors(kind, 300_001, 36)
    assert_same_as_faiss(TorchShard(items, torch.from_numpy(vectors).cuda()), items, vectors, queries, 100)


@pytest.mark.parametrize("model", ["chrono", "pimi", "din"])
def test_evaluation_gate_and_bulk_recommendations_match_cpu(shop_log, tmp_path, monkeypatch, model):
    result = chronorec.run(shop_log, tmp_path, model=model, settings=SMALL_SETTINGS | {"train.max_steps": 100})
    run, history = Run.open(result.trained.run), pd.read_csv(shop_log)
    assert result.metrics == pytest.approx(
        evaluate_run(run, EvaluationOptions(), DistributedContext()).metrics, abs=0.003
    )
    bundle = build_measured_bundle(run)
    assert bundle.copy_to_gpu().tables.device.type == "cuda"

    def compute_results():
        recommendations = chronorec.load(result.exported.bundle).recommend(history)
        return recommendations, gate.evaluate_promotion_gate(run, bundle, {}).comparisons["popularity"].candidate

    monkeypatch.setattr(recommender, "_MIN_GPU_USERS", 1)
    gpu_recommendations, gpu_score = compute_results()
    monkeypatch.setattr(loader, "fits_on_gpu", lambda *_: False)
    cpu_recommendations, cpu_score = compute_results()
    assert (gpu_recommendations["item_id"] == cpu_recommendations["item_id"]).mean() > 0.995
    assert gpu_score == pytest.approx(cpu_score, abs=0.003)
