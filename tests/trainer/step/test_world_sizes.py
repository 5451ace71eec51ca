"""Compare TorchRec on one, two and three ranks with local tables in one process."""

import functools
import pickle

import numpy as np
import pytest
import torch

import chronorec
from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.events.dataset.reader import Dataset
from support import SMALL_SETTINGS, create_dataset, run_torchrun, scenarios
from support.scenarios import assert_same_steps

pytestmark = pytest.mark.xdist_group("world sizes")


@pytest.fixture(scope="module")
def runs(shop, tmp_path_factory):
    """Runs whose test partitions have hundreds of users, five users and one user."""
    directory = tmp_path_factory.mktemp("runs")
    settings = SMALL_SETTINGS | {"train.max_steps": 20, "train.validate": False}
    chronorec.train(
        shop, directory / "timelyrec", model="timelyrec", settings=settings | {"evaluation.max_events": 100}
    )
    chronorec.train(shop, directory / "pimi", model="pimi", settings=settings)
    chronorec.train(shop, directory / "popularity", model="popularity")
    for user_count in (5, 1):
        rows = [(user, (user + step * step) % 7, step) for user in range(user_count) for step in range(9)]
        dataset = create_dataset(rows, directory / f"data-{user_count}", split="leave-one-out")
        chronorec.train(dataset.directory, directory / f"users-{user_count}", settings=settings)
    return [directory / name for name in ("timelyrec", "pimi", "popularity", "users-5", "users-1")]


@pytest.fixture(scope="module")
def get_rank_results(shop, runs, tmp_path_factory):
    @functools.cache
    def run_on_ranks(world_size):
        output_directory = tmp_path_factory.mktemp("ranks")
        run_torchrun(world_size, "-m", "support.scenarios", output_directory, shop, *runs)
        return [pickle.loads((output_directory / f"{rank}.pickle").read_bytes()) for rank in range(world_size)]

    return run_on_ranks


@pytest.fixture(params=[1, 2, 3])
def results(request, get_rank_results):
    return get_rank_results(request.param)


@pytest.fixture(scope="module")
def single_process_evaluations(runs):
    return scenarios.run_evaluations(runs, DistributedContext())


@pytest.mark.parametrize("model", scenarios.TRAINABLE_MODELS)
def test_every_model_trains_on_two_ranks_with_identical_replicas(get_rank_results, model):
    first, second = (result["steps"][model] for result in get_rank_results(2))
    assert first["outcomes"] == second["outcomes"]
    for name, weights in first["after"].items():
        assert torch.equal(weights, second["after"][name]) and not torch.equal(weights, first["before"][name]), name


@pytest.mark.parametrize("scenario", scenarios.STEP_SCENARIOS)
def test_sharded_steps_match_local_tables(results, shop, scenario):
    local = scenarios.run_scenario(Dataset(shop), scenario, "local", DistributedContext())
    for result in results:
        assert_same_steps(result["steps"][scenario], local)
        for layout in scenarios.LAYOUTS if scenario in scenarios.LAYOUT_SCENARIOS else []:
            assert_same_steps(result["layouts"][scenario, layout], local)


@pytest.mark.parametrize("scenario", scenarios.TWO_RANK_STATIC_SCENARIOS)
def test_static_step_matches_dynamic_step_on_two_ranks(get_rank_results, scenario):
    for result in get_rank_results(2):
        static, dynamic = result["static"][scenario]
        assert static["static_shapes"] == (scenario != "fails-on-one-rank")
        assert_same_steps(static, dynamic)


@pytest.mark.parametrize("scenario", scenarios.WORLD_SIZE_SCENARIOS)
def test_static_steps_are_independent_of_world_size(results, shop, scenario):
    local = scenarios.run_scenario(Dataset(shop), scenario, "local", DistributedContext())
    for result in results:
        assert result["static"][scenario][0]["static_shapes"]
        assert_same_steps(result["static"][scenario][0], local)


@pytest.mark.parametrize("layout", scenarios.LAYOUTS)
@pytest.mark.parametrize("model", scenarios.TRAINABLE_MODELS)
def test_every_model_trains_in_every_layout(get_rank_results, model, layout):
    actual, expected = get_rank_results(2)[0]["layouts"][model, layout], get_rank_results(2)[0]["steps"][model]
    step_count = 1 if layout == "column-wise" else 2
    assert np.array(actual["outcomes"][:step_count]) == pytest.approx(
        np.array(expected["outcomes"][:step_count]), rel=1e-4
    )
    assert not any(torch.equal(weights, actual["before"][name]) for name, weights in actual["after"].items())


def test_distributed_search_matches_brute_force(results):
    vectors, queries = scenarios.create_search_problem()
    for result in results:
        scores, items = result["search"]
        depth = min(items.shape[1], len(vectors))
        exact_scores = queries[: len(items)] @ vectors.T
        assert items[:, :depth].tolist() == np.argsort(-exact_scores)[:, :depth].tolist()
        np.testing.assert_allclose(scores[:, :depth], -np.sort(-exact_scores)[:, :depth], atol=1e-5)
        assert (items[:, depth:] == -1).all()


def test_distributed_evaluation_counts_each_user_once_and_matches_one_process(results, single_process_evaluations):
    for actual, expected in zip(results[0]["evaluations"], single_process_evaluations, strict=True):
        assert (actual["users"], actual["cases"]) == (expected["users"], expected["cases"])
        assert actual["metrics"] == pytest.approx(expected["metrics"])
        assert actual["baseline"] == pytest.approx(expected["baseline"])
    assert [actual["users"] for actual in results[0]["evaluations"][-2:]] == [5, 1]
