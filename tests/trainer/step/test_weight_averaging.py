import math

import pytest
import torch

import chronorec
from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.events.dataset.reader import Dataset
from chronorec.trainer.config import build_config
from chronorec.trainer.run.directory import Run
from chronorec.trainer.run_evaluation import load_measured_model
from chronorec.trainer.step.learner import Learner
from support import SMALL_SETTINGS
from support.steps import run_training_steps

SETTINGS = SMALL_SETTINGS | {"train.average": True, "train.batch_size": 64, "train.validate": False}


def copy_weights(model, tables):
    return {
        name: values.detach().clone() for name, values in [*model.named_parameters(), *tables.get_weights().items()]
    }


@pytest.mark.parametrize("backend", ["local", "torchrec"])
def test_measured_weights_equal_running_average(shop, tmp_path, backend):
    learner = Learner(
        build_config("sasrec", settings=SETTINGS | {"train.average": False}), Dataset(shop), DistributedContext()
    )
    stride, average = learner.averager.stride, {}
    for update_number in range(1, 9):
        run_training_steps(learner, stride, (update_number - 1) * stride)
        live = copy_weights(learner.model, learner.tables)
        average = {
            name: average.get(name, values).lerp(values, min(4 / update_number, 1)) for name, values in live.items()
        }
    settings = SETTINGS | {"train.max_steps": 8 * stride, "tables.backend": backend}
    run = chronorec.train(shop, tmp_path, model="sasrec", settings=settings).run
    actual = copy_weights(*load_measured_model(Run.open(run), DistributedContext())[:2])
    assert stride > 1 and not torch.allclose(actual["item"], live["item"], atol=1e-2)
    torch.testing.assert_close(actual["item"], average["item"], atol=2e-3, rtol=0)
    torch.testing.assert_close(actual["positions"], average["positions"], atol=2e-3, rtol=0)


def test_validation_scores_average_without_affecting_training(shop, tmp_path):
    settings = SETTINGS | {"train.max_steps": 30, "train.validate_every": 10}
    unvalidated, validated = (
        chronorec.train(shop, tmp_path / str(validates), settings=settings | {"train.validate": validates})
        for validates in (False, True)
    )
    assert unvalidated.loss == validated.loss
    scores = chronorec.evaluate(validated.run, part="validation").metrics
    assert scores["ndcg@10"] == pytest.approx(validated.validation["ndcg@10"])


def test_weight_decay_shrinks_rows_by_configured_factor_per_epoch(shop):
    settings = SETTINGS | {"tables.weight_decay": 0.5, "tables.learning_rate": 1e-12, "train.batch_size": 16}
    learner = Learner(build_config("sasrec", settings=settings), Dataset(shop), DistributedContext())
    before = learner.tables.get_weights()["item"].norm()
    run_training_steps(learner, 4 * learner.loader.steps_per_epoch)
    assert math.log(before / learner.tables.get_weights()["item"].norm()) == pytest.approx(4 * 0.5, rel=0.15)
