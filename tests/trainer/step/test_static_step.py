"""The static step on a CPU. Two ranks are in test_world_sizes.py, and CUDA graphs in tests/gpu."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import chronorec
from chronorec import UserError
from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.events.dataset.reader import Dataset
from chronorec.events.loader import chunks
from chronorec.trainer.step import static_step
from chronorec.trainer.step.cuda_graphs import GraphCache
from support import SMALL_SETTINGS, as_options, cli, cli_json
from support.processes import TRAINING_SETTINGS, assert_same_run
from support.scenarios import STATIC_SCENARIOS, TRAINABLE_MODELS, assert_same_steps, create_learner, run_scenario
from support.steps import run_training_steps

STATIC = {"train.static_shapes": True}


@pytest.fixture
def many_capacities(monkeypatch):
    monkeypatch.setattr(chunks, "_MIN_CAPACITY_STRIDE", 4)


@pytest.mark.parametrize("scenario", STATIC_SCENARIOS)
def test_losses_and_weights_match_dynamic_step(shop, scenario):
    static, dynamic = (
        run_scenario(
            Dataset(shop), scenario, "local", DistributedContext(), settings={"train.static_shapes": is_static}
        )
        for is_static in (True, False)
    )
    assert (static["static_shapes"], dynamic["static_shapes"]) == (True, False)
    assert_same_steps(static, dynamic)


def test_padding_leaves_unused_rows_and_accumulators_unchanged(shop):
    static, dynamic = (
        create_learner(
            Dataset(shop), "sasrec", DistributedContext(), {"train.static_shapes": is_static, "train.batch_size": 2}
        )
        for is_static in (True, False)
    )
    before = static.tables.get_weights()["item"].clone()
    assert run_training_steps(static, 1) == [pytest.approx(run_training_steps(dynamic, 1)[0])]
    is_unchanged = dynamic.get_state()["adagrad/item"][0].values == 0
    assert is_unchanged.sum() > 200 and torch.equal(static.get_state()["adagrad/item"][0].values == 0, is_unchanged)
    assert torch.equal(static.tables.get_weights()["item"][is_unchanged], before[is_unchanged])


class OperatorLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        leaves = tree_leaves([args, kwargs])
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if operator.namespace == "aten":
            assert torch.Tag.data_dependent_output not in operator.tags, f"{operator} reads a value"
            assert operator is not torch.ops.aten.lift_fresh.default, "a tensor comes from the host"
            if "index" in operator.__name__ and isinstance(args[1], list):
                assert all(index is None or index.dtype != torch.bool for index in args[1]), "a mask is an index"
            else:
                assert torch.Tag.dynamic_output_shape not in operator.tags, f"{operator} has a dynamic shape"
        scalars = [leaf for leaf in leaves if isinstance(leaf, int | float)]
        self.calls.append((operator, [(tensor.shape, tensor.dtype) for tensor in tensors], scalars))
        return operator(*args, **(kwargs or {}))


def patch_graphs(monkeypatch, replay_function):
    """Run each key's first step eagerly, as on a GPU, and later steps through `replay_function(key, function)`."""
    seen_keys = set()

    def run_function(_, key, function):
        if key in seen_keys:
            return replay_function(key, function)
        seen_keys.add(key)
        return function()

    monkeypatch.setattr(GraphCache, "run_function", run_function)


@pytest.mark.parametrize("scenario", STATIC_SCENARIOS)
def test_steps_with_equal_capacity_run_same_operators_without_host_reads(shop, monkeypatch, scenario):
    logs = defaultdict(list)

    def log_operators(key, function):
        with OperatorLog() as log:
            function()
        logs[key].append(log.calls)

    patch_graphs(monkeypatch, log_operators)
    learner = create_learner(Dataset(shop), scenario, DistributedContext(), STATIC | {"train.optimizer": "adam"})
    run_training_steps(learner, 6)
    assert learner.execution.static_shapes and max(map(len, logs.values())) > 1
    assert all(calls == key_logs[0] and len(calls) > 50 for key_logs in logs.values() for calls in key_logs)


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "local") for name in TRAINABLE_MODELS), ("chrono", "torchrec"), ("ticoserec", "torchrec")],
)
def test_traced_step_replays_later_batches(shop, monkeypatch, name, backend):
    """The steps span three chunks, and the warm-up of the learning rate."""
    monkeypatch.setattr("chronorec.events.loader.batch_loader._MAX_CHUNK_STEPS", 3)
    settings = STATIC | {"tables.backend": backend, "train.optimizer": "adam", "train.warmup_steps": 8}
    eager, traced = (create_learner(Dataset(shop), name, DistributedContext(), settings) for _ in range(2))
    expected, graphs, replayed = run_training_steps(eager, 8), {}, []

    def replay_trace(key, function):
        if key in graphs:
            replayed.append(key)
            return torch.no_grad()(graphs[key])()
        results = []
        graphs[key] = make_fx(lambda: results.append(function()) or results[0])()
        return results[0]

    patch_graphs(monkeypatch, replay_trace)
    np.testing.assert_allclose(run_training_steps(traced, 8), expected, rtol=1e-5)
    assert len(replayed) >= 3 and traced.execution.static_shapes


FULLGRAPH_MODELS = [name for name in TRAINABLE_MODELS if name not in ("gru4rec", "dien")]  # Dynamo does not trace a GRU


@pytest.mark.parametrize(
    "name", [name if name == "chrono" else pytest.param(name, marks=pytest.mark.slow) for name in FULLGRAPH_MODELS]
)
def test_two_compiled_graphs_cover_every_capacity(shop, monkeypatch, many_capacities, name):
    settings = STATIC | {"train.precision": "bf16", "train.batch_size": 32}
    eager, compiled = (create_learner(Dataset(shop), name, DistributedContext(), settings) for _ in range(2))
    compiler = CompileCounter()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=compiler, fullgraph=True))
    compiled.execution = replace(compiled.execution, compile=True)
    assert run_training_steps(compiled, 8) == run_training_steps(eager, 8)
    assert compiled.execution.static_shapes and compiler.frame_count == 2


@pytest.mark.parametrize(("min_seconds", "expected"), [(10**6, 0), (0, 1)])
def test_auto_compiles_only_long_runs(shop, monkeypatch, capsys, min_seconds, expected):
    monkeypatch.setattr(static_step, "_MIN_SECONDS_TO_COMPILE", min_seconds)
    monkeypatch.setattr(torch, "compile", lambda function: function)
    learner = create_learner(Dataset(shop), "chrono", DistributedContext(), STATIC | {"train.batch_size": 128})
    learner.execution = replace(learner.execution, compile="auto")
    run_training_steps(learner, 10)
    assert capsys.readouterr().out.count("Compiling") == expected


def test_failed_compilation_falls_back_to_dynamic_step(shop, monkeypatch, capsys):
    def fail_to_compile(*_):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=fail_to_compile))
    failing, dynamic = (
        create_learner(Dataset(shop), "sasrec", DistributedContext(), {"train.static_shapes": is_static})
        for is_static in (True, False)
    )
    failing.execution = replace(failing.execution, compile=True)
    assert run_training_steps(failing, 3) == run_training_steps(dynamic, 3)
    assert capsys.readouterr().out.count("continues on the dynamic step") == 1


@pytest.mark.parametrize("backend", ["local", "torchrec"])
def test_failed_static_step_is_reported_in_one_line_and_retried(shop, tmp_path, capsys, backend):
    settings = SMALL_SETTINGS | {"tables.backend": backend, "train.max_steps": 9, "train.validate": False}
    expected = chronorec.train(shop, tmp_path / "dynamic", model="sasrec", settings=settings)
    capsys.readouterr()
    model = "support.models.faulty:FailsWithStaticShapes"
    trained = chronorec.train(shop, tmp_path / "failing", model=model, settings=settings | STATIC)
    assert capsys.readouterr().err.splitlines()[1:] == [
        "The static step failed (RuntimeError: no capture), so training continues on the dynamic step."
    ]
    assert (trained.static_shapes, trained.targets) == (False, expected.targets)
    assert trained.loss == pytest.approx(expected.loss, rel=1e-4)


@pytest.mark.parametrize("backend", ["local", "torchrec"])
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_non_finite_loss_halts_current_and_later_updates(shop, backend, optimizer):
    settings = STATIC | {"tables.backend": backend, "train.optimizer": optimizer, "train.weight_decay": 0.1}
    halted, expected = (
        create_learner(Dataset(shop), "support.models.faulty:NanLossAtStepSix", DistributedContext(), settings)
        for _ in range(2)
    )
    run_training_steps(expected, 5)
    with pytest.raises(UserError, match="is nan at step 6"):
        run_training_steps(halted, 9)
    states = [
        {name: shards[0].values for name, shards in learner.get_state().items()} for learner in (halted, expected)
    ]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(("model", "backend"), [("chrono", "local"), ("ticoserec", "local"), ("chrono", "torchrec")])
def test_resumed_run_matches_uninterrupted_run(shop, tmp_path, many_capacities, model, backend):
    settings = (
        TRAINING_SETTINGS | STATIC | {"model.name": model, "tables.backend": backend, "checkpoint.every_steps": 7}
    )
    if model == "ticoserec":
        settings["augment.warmup_epochs"] = 1
    uninterrupted = chronorec.train(shop, tmp_path / "uninterrupted", settings=settings | {"train.max_steps": 40})
    for last_step in (20, 40):
        resumed = chronorec.train(shop, tmp_path / "resumed", settings=settings | {"train.max_steps": last_step})
    assert (resumed.resumed_from, resumed.static_shapes, resumed.loss) == (20, True, uninterrupted.loss)
    assert_same_run(resumed.run, uninterrupted.run)


def test_result_reports_step_kind_and_precision_which_may_change_on_resume(shop, tmp_path, capsys):
    def train_and_get_mode(step_count, **settings):
        options = as_options(
            SMALL_SETTINGS | {"train.max_steps": step_count} | {f"train.{k}": v for k, v in settings.items()}
        )
        trained = cli_json(capsys, "train", shop, "--out", tmp_path, *options)
        return trained["static_shapes"], trained["precision"]

    assert train_and_get_mode(1) == train_and_get_mode(2, static_shapes="auto", compile="auto") == (False, "fp32")
    assert train_and_get_mode(3, static_shapes="true", precision="bf16") == train_and_get_mode(3) == (True, "bf16")


def test_subclass_uses_dynamic_step_unless_it_declares_static_shapes(shop, tmp_path, capsys):
    options = as_options(SMALL_SETTINGS | STATIC | {"train.max_steps": 2})
    code, stdout, stderr = cli(
        capsys, "train", shop, "--out", tmp_path, "--model", "support.models.faulty:UndeclaredStaticShapes", *options
    )
    assert (
        code == 0
        and "static shapes" not in stdout
        and "UndeclaredStaticShapes does not declare static_shapes" in stderr
    )
