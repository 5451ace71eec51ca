"""Scenarios whose results must be equal at every world size. As a script, this runs them on one rank of a job."""

import itertools
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.embeddings.index import ShardedIndex, build_flat_shard
from chronorec.events.dataset.reader import Dataset
from chronorec.models.layers import GRU
from chronorec.models.registry import MODELS
from chronorec.trainer.config import build_config
from chronorec.trainer.run.directory import Run
from chronorec.trainer.run_evaluation import EvaluationOptions, evaluate_run
from chronorec.trainer.step.data_parallel import apply_fsdp
from chronorec.trainer.step.learner import Learner
from support.steps import run_training_steps

SGD = {
    "train.optimizer": "sgd",
    "train.learning_rate": 0.1,
    "tables.optimizer": "sgd",
    "tables.learning_rate": 1.0,
}
TRAINABLE_MODELS = [name for name in MODELS if name != "popularity"]
LAYOUTS = {
    "fsdp, table-wise": {"train.parallel": "fsdp", "tables.sharding": "table-wise"},
    "fsdp, row-wise": {"train.parallel": "fsdp", "tables.sharding": "row-wise"},
    "column-wise": {"tables.sharding": "column-wise"},
}
# Each column shard has separate Adagrad sums, so only SGD can match the single-process result.
LAYOUT_SCENARIOS = ["pimi-sgd", "hooked-sgd", "fewer-windows-than-ranks"]
STEP_SCENARIOS = {
    "sasrec-sgd": ("sasrec", SGD | {"model.dropout": 0}),
    "sasrec-adagrad": ("sasrec", {"model.dropout": 0, "train.optimizer": "sgd"}),
    "pimi-sgd": ("pimi", SGD | {"model.dropout": 0, "model.layers": 2, "model.pooling": "graph"}),
    "hooked-sgd": ("support.models.hooked:Hooked", SGD),
    "hooked-adam": ("support.models.hooked:Hooked", {}),
    "fewer-windows-than-ranks": ("sasrec", SGD | {"model.dropout": 0, "train.batch_size": 1}),
    "chrono-sgd": (
        "chrono",
        SGD | {"model.dropout": 0, "model.repeats": True, "train.average": False},
    ),
    "surge-sgd": ("surge", SGD),
    "timelyrec-binary": ("timelyrec", SGD | {"model.dropout": 0, "model.unknown_users": 0, "loss.kind": "binary"}),
    "full-softmax": ("sasrec", SGD | {"model.dropout": 0, "loss.kind": "full-softmax"}),
    "only-in-batch": ("sasrec", SGD | {"model.dropout": 0, "loss.uniform_share": 0}),
}
# With dropout and augmentation. Adam would magnify the rounding of gradients that are nearly zero.
SLOW_SGD = SGD | {"train.learning_rate": 0.03, "train.warmup_steps": 2, "train.average": False}
STATIC_SCENARIOS = {
    f"static {name} {variant}".strip(): (name, SLOW_SGD | settings)
    for name, variant, settings in [
        *((name, "", {}) for name in TRAINABLE_MODELS),
        ("chrono", "with everything", {"model.shuffle": True, "model.repeats": True, "model.periods": 8}),
        ("chrono", "with adagrad", {"tables.optimizer": "adagrad", "tables.learning_rate": 0.05}),
        ("pimi", "with two layers", {"model.layers": 2, "model.pooling": "graph"}),
        ("surge", "with top-k pooling", {"model.pooling": "topk", "loss.sampling": "log-uniform"}),
        ("tiseqrec", "with personal intervals", {"model.intervals": "personal", "model.heads": 2}),
        (
            "ticoserec",
            "with flat pooling",
            {"augment.pooling": "flat", "augment.temperature": 100, "loss.kind": "binary"},
        ),
        ("timelyrec", "with the binary loss", {"loss.kind": "binary"}),
        ("sasrec", "with the full softmax", {"loss.kind": "full-softmax"}),
        ("sasrec", "with a pool larger than the batch", {"loss.negatives": 1024}),
        ("youtube-dnn", "with one token", {"model.max_length": 1}),
    ]
}
OUTPUT_BIASES = ("tower/head.6.bias", "tower/head.8.bias")  # of rankers; a softmax is invariant to them
FAILING_SCENARIOS = {"fails-on-one-rank": ("support.models.faulty:FailsWithStaticShapes", SLOW_SGD)}
TWO_RANK_STATIC_SCENARIOS = [*STATIC_SCENARIOS, *FAILING_SCENARIOS]
WORLD_SIZE_SCENARIOS = ["sasrec-adagrad", "chrono-sgd", "timelyrec-binary", "fewer-windows-than-ranks"]


def gather_weights(learner, ranks):
    """Return the full tower and table weights, assembled from every rank's shards."""
    learner.averager.initialize_average(0)
    state = learner.get_state()
    names = [f"tower/{name}" for name in learner.parameters] + [f"table/{name}" for name in learner.tables.tables]
    shards_by_rank = [
        {name: [shard._replace(values=shard.values.detach().clone()) for shard in state[name]] for name in names}
    ] * ranks.size
    if ranks.size > 1:
        dist.all_gather_object(shards_by_rank, shards_by_rank[ranks.rank])
    weights = {}
    for name in names:
        shards = [shard for rank_shards in shards_by_rank for shard in rank_shards[name] if len(shard.values)]
        if shards[0].replicated:
            weights[name] = shards_by_rank[ranks.rank][name][0].values
            continue
        by_row = itertools.groupby(
            sorted(shards, key=lambda shard: (shard.row, shard.columns)), lambda shard: shard.row
        )
        weights[name] = torch.cat([torch.cat([shard.values for shard in row], -1) for _, row in by_row])
    return weights


def compute_gru_losses(device, is_sharded):
    """Return the losses of three SGD steps. `is_sharded` applies FSDP at world size 1."""
    torch.manual_seed(0)
    ranks, layer, losses = DistributedContext(device=device), GRU(8).to(device), []
    if is_sharded:
        ranks.ensure_process_group()
        apply_fsdp(layer, ranks)
    optimizer, inputs = torch.optim.SGD(layer.parameters(), lr=1.0), torch.randn(4, 5, 8, device=device)
    for _ in range(3):
        losses.append(loss := layer.compute_states(inputs).square().mean())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return [loss.item() for loss in losses]


def create_learner(dataset, scenario, ranks, settings=None):
    """Return a `Learner` with fitted statistics for `scenario`, which may also be a model name."""
    model, scenario_settings = (STEP_SCENARIOS | STATIC_SCENARIOS | FAILING_SCENARIOS).get(scenario, (scenario, {}))
    base_settings = {"model.dim": 24, "model.max_length": 12, "loss.negatives": 24, "train.batch_size": 8}
    config = build_config(
        model, settings=base_settings | {"tables.backend": "local"} | scenario_settings | (settings or {})
    )
    learner = Learner(config, dataset, ranks)
    learner.fit_statistics()
    return learner


def run_scenario(dataset, scenario, backend, ranks, layout=None, settings=None):
    learner = create_learner(
        dataset, scenario, ranks, (settings or {}) | LAYOUTS.get(layout, {}) | {"tables.backend": backend}
    )
    for name in learner.tables.tables:  # at the initial scale, some updates are below float32 resolution
        for shard in learner.tables.get_state()[f"table/{name}"]:
            shard.values.mul_(25)
    before = gather_weights(learner, ranks)
    if scenario in STATIC_SCENARIOS | FAILING_SCENARIOS:  # across the short last batch of an epoch
        outcomes = run_training_steps(learner, 5, learner.loader.steps_per_epoch - 3)
    else:
        outcomes = run_training_steps(learner, 2)
    after, static_shapes = gather_weights(learner, ranks), learner.execution.static_shapes
    return {"before": before, "after": after, "outcomes": outcomes, "static_shapes": static_shapes}


def assert_same_steps(actual, expected):
    assert np.array(actual["outcomes"]) == pytest.approx(np.array(expected["outcomes"]), rel=1e-5)
    for name, initial in expected["before"].items():
        assert torch.equal(actual["before"][name], initial), name
        update = expected["after"][name] - initial
        if name in OUTPUT_BIASES and update.abs().max() < 1e-8:
            assert (actual["after"][name] - initial).abs().max() < 1e-8
            continue
        assert update.abs().max() > 0, f"{name} was not updated"
        # The tolerance is relative to the update, so that a wrong gradient scale is detected even in a small step.
        error = (actual["after"][name] - expected["after"][name]).abs().max()
        assert error <= 1e-3 * update.abs().max() + 2e-7 * initial.abs().max(), name


def create_search_problem():
    rng = np.random.default_rng(0)
    return rng.standard_normal((41, 8), dtype=np.float32), rng.standard_normal((7, 8), dtype=np.float32)


def run_search(ranks):
    """Search a sharded index in which rank 1 has no items. Each rank uses a different k and query count."""
    vectors, queries = create_search_problem()
    ranks_with_items = [rank for rank in range(ranks.size) if rank != 1]
    items = np.flatnonzero(np.resize(ranks_with_items, len(vectors)) == ranks.rank)
    index = ShardedIndex([build_flat_shard(items, vectors[items])], ranks)
    return index.search(queries[: [7, 3, 0][ranks.rank]], [5, 50, 2][ranks.rank])


def run_evaluations(runs, ranks):
    """Evaluate the first run under every protocol that its split allows, and each run under its configured one."""
    runs_and_protocols = [(runs[0], protocol) for protocol in ("sampled", "surge", "timely-timing")] + [
        (run, None) for run in runs
    ]
    return [
        evaluate_run(Run.open(Path(run)), EvaluationOptions(protocol=protocol), ranks).model_dump()
        for run, protocol in runs_and_protocols
    ]


def run_all_scenarios(dataset, runs, ranks):
    scenarios = [*STEP_SCENARIOS, *(TRAINABLE_MODELS if ranks.size == 2 else [])]
    layout_scenarios = [*LAYOUT_SCENARIOS, *(TRAINABLE_MODELS if ranks.size == 2 else [])]
    return {
        "layouts": {
            (scenario, layout): run_scenario(Dataset(dataset), scenario, "torchrec", ranks, layout)
            for scenario in layout_scenarios
            for layout in LAYOUTS
        },
        "steps": {scenario: run_scenario(Dataset(dataset), scenario, "torchrec", ranks) for scenario in scenarios},
        "static": {
            scenario: [
                run_scenario(Dataset(dataset), scenario, "torchrec", ranks, settings={"train.static_shapes": is_static})
                for is_static in (True, False)
            ]
            for scenario in [*WORLD_SIZE_SCENARIOS, *(TWO_RANK_STATIC_SCENARIOS if ranks.size == 2 else [])]
        },
        "search": run_search(ranks),
        "evaluations": run_evaluations(runs, ranks),
    }


if __name__ == "__main__":
    output_directory, dataset, *runs = sys.argv[1:]
    ranks = DistributedContext.join_job()
    Path(output_directory, f"{ranks.rank}.pickle").write_bytes(pickle.dumps(run_all_scenarios(dataset, runs, ranks)))
    dist.destroy_process_group()
