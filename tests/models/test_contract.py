"""The contract of every model. Training on two ranks is tested in test_world_sizes.py."""

import functools

import pandas as pd
import pytest
import torch

import chronorec
from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.events.batch import Batch
from chronorec.events.dataset.reader import Dataset
from chronorec.models.base import Ranker
from chronorec.models.registry import MODELS, get_model_class
from chronorec.trainer.config import build_config
from chronorec.trainer.run.directory import Run
from chronorec.trainer.run_evaluation import load_measured_model
from chronorec.trainer.step.learner import Learner
from support import (
    LOCAL_SETTINGS,
    compute_scores,
    compute_scores_with_gradients,
    create_histories,
    create_untrained_model,
    generate_sequences,
)
from support.memory import AllocationCounter
from support.steps import run_training_steps

MODEL_NAMES = [*MODELS, "support.models.hooked:Hooked"]
TRAINABLE_MODEL_NAMES = [name for name in MODEL_NAMES if name != "popularity"]
parametrize_all_models = pytest.mark.parametrize("name", MODEL_NAMES)
parametrize_trainable_models = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.xdist_group(f"trained {name}")) for name in TRAINABLE_MODEL_NAMES]
)
SETTINGS = LOCAL_SETTINGS | {"model.dim": 16, "model.max_length": 12, "train.validate": False, "train.max_steps": 200}


@parametrize_all_models
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_short_tied_and_full_histories_give_finite_outputs_and_gradients(name, precision):
    model, tables = create_untrained_model(name)
    histories = create_histories(
        [*generate_sequences([1, 12]), [(4, 1_700_000_000)] * 5], model.causal, request_delay=0
    )
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == torch.bfloat16):
        scores = compute_scores_with_gradients(model.train(), tables, histories)
    if scores.requires_grad:
        scores.square().sum().backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    assert all(values.isfinite().all() for values in [scores, *gradients, *tables.get_weights().values()])


@parametrize_all_models
def test_scores_are_independent_of_other_histories_in_batch(name):
    model, tables = create_untrained_model(name, max_length=50)
    sequence, *others = generate_sequences([3, 50, 4, 1])
    unbatched = compute_scores(model, tables, create_histories([sequence]))
    batched = compute_scores(model, tables, create_histories([others[0], sequence, *others[1:]]))
    torch.testing.assert_close(batched[1:2], unbatched, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "settings"),
    [(name, {}) for name in MODEL_NAMES if get_model_class(name).causal]
    + [("tiseqrec", {"intervals": "personal", "consistency": "absdiff"}), ("sasrec", {"norm": "post"})],
)
def test_causal_model_ignores_later_events(name, settings):
    model, tables = create_untrained_model(name, **settings)
    (sequence,) = generate_sequences([12])
    per_token_scores = compute_scores(model, tables, create_histories([sequence], every_token=True))
    prefix_scores = compute_scores(model, tables, create_histories([sequence[:end] for end in range(1, 13)]))
    torch.testing.assert_close(per_token_scores, prefix_scores, rtol=1e-4, atol=1e-4)


@parametrize_all_models
def test_request_time_affects_scores_only_if_declared(name):
    model, tables = create_untrained_model(name)
    sequences = generate_sequences([6, 2])
    short_delay_scores, long_delay_scores = (
        compute_scores(model, tables, create_histories(sequences, request_delay=delay)) for delay in (60, 200_000)
    )
    assert torch.equal(short_delay_scores, long_delay_scores) != model.uses_request_time


@parametrize_all_models
def test_target_item_does_not_leak_into_query(name):
    """A ranker's target is a candidate, so it must not affect the scores of the other candidates."""
    model, tables = create_untrained_model(name)
    histories = create_histories(generate_sequences([6, 2]))

    def compute_outputs(target):
        batch, candidates = Batch(histories, torch.full((2,), target)), torch.tensor([[target, 8, 9]] * 2)
        vectors = tables.lookup_rows([*model.history_rows(histories), *model.item_rows(candidates)])
        if isinstance(model, Ranker):
            return model.training_scores(batch, candidates, vectors)[0][:, 1:]
        return model.training_queries(batch, vectors)[0]

    torch.testing.assert_close(compute_outputs(1), compute_outputs(2))


@parametrize_all_models
def test_no_tensor_is_n_by_n_by_d(name):
    n, d = 256, 32
    # ComiRec-DR has a d x d matrix per position, which is equally large but is a parameter.
    model, tables = create_untrained_model(
        name, max_length=n, dim=d, **({"interests": 1} if name == "comirec-dr" else {})
    )
    histories = create_histories(generate_sequences([n]), every_token=model.causal)
    with AllocationCounter() as allocations:
        scores = compute_scores_with_gradients(model.train(), tables, histories)
        if scores.requires_grad:
            scores.sum().backward()
    assert 0 < allocations.max_elements <= n * n * d / 8


@pytest.fixture(scope="module")
def get_trained_run(shop, tmp_path_factory):
    @functools.cache
    def train_once(name):
        loss_settings = {} if issubclass(get_model_class(name), Ranker) else {"loss.negatives": 64}
        return chronorec.train(shop, tmp_path_factory.mktemp("run"), model=name, settings=SETTINGS | loss_settings).run

    return train_once


@parametrize_trainable_models
def test_training_updates_every_parameter_and_table(name, get_trained_run, shop):
    initial_learner = Learner(build_config(name, settings=SETTINGS), Dataset(shop), DistributedContext())
    model, tables, _ = load_measured_model(Run.open(get_trained_run(name)), DistributedContext())
    before = dict(initial_learner.model.named_parameters()) | initial_learner.tables.get_weights()
    after = dict(model.named_parameters()) | tables.get_weights()
    assert [key for key in before if torch.equal(before[key], after[key])] == []


@parametrize_trainable_models
def test_ndcg_exceeds_popularity_baseline_on_shop_log(name, get_trained_run):
    result = chronorec.evaluate(get_trained_run(name))
    assert result.intervals["ndcg@10"][0] > result.baseline["ndcg@10"]


@parametrize_trainable_models
def test_export_and_load_preserve_scores(name, get_trained_run, shop_log, tmp_path):
    model, tables, _ = load_measured_model(Run.open(get_trained_run(name)), DistributedContext())
    recommender = chronorec.load(chronorec.export(get_trained_run(name), tmp_path / "bundle").bundle)
    histories = create_histories(generate_sequences([1, 12, 5]))
    assert torch.equal(
        compute_scores(recommender.bundle.model, recommender.bundle.tables, histories),
        compute_scores(model.eval(), tables, histories),
    )
    recommendations = recommender.recommend(pd.read_csv(shop_log).query("user_id <= 2"), top=7)
    assert (
        recommendations.groupby("user_id")["item_id"].nunique().tolist() == [7, 7]
        and recommendations["score"].notna().all()
    )


@pytest.mark.parametrize("name", [name for name in MODELS if name != "popularity"])
def test_bf16_losses_are_close_to_fp32_losses(shop, name):
    def compute_losses(precision):
        learner = Learner(
            build_config(name, settings=SETTINGS | {"train.precision": precision}), Dataset(shop), DistributedContext()
        )
        learner.fit_statistics()
        return [loss for loss, _ in run_training_steps(learner, 2)]

    assert compute_losses("bf16") == pytest.approx(compute_losses("fp32"), rel=0.03)
