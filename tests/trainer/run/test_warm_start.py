"""Warm starts and final fits."""

import pandas as pd
import pytest
import torch

import chronorec
from chronorec import UserError
from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.events.dataset.reader import Dataset
from chronorec.trainer.config import build_config
from chronorec.trainer.run.checkpoints import CheckpointStore
from chronorec.trainer.run.directory import Run
from chronorec.trainer.run_evaluation import load_measured_model
from chronorec.trainer.step.learner import Learner
from support import LOCAL_SETTINGS, SMALL_SETTINGS, cli, create_log

SHORT_RUN = SMALL_SETTINGS | {"train.max_steps": 60}


@pytest.fixture
def log(shop_log):
    """The shop log in time order. In its last third, a new item replaces item 1, and new users appear."""
    log = pd.read_csv(shop_log, dtype={"user_id": str, "item_id": str}).sort_values("timestamp", ignore_index=True)
    log.loc[(log.index >= 8000) & (log["item_id"] == "1"), "item_id"] = "new"
    log.loc[(log.index >= 8000) & (log["user_id"] < "2"), "user_id"] += " again"
    return log


def load_item_table(run):
    return load_measured_model(Run.open(run), DistributedContext())[1].get_weights()["item"]


@pytest.mark.parametrize(("model", "nproc"), [("ticoserec", 1), ("timelyrec", 1), ("popularity", 1), ("sasrec", 2)])
def test_warm_start_learns_new_items_from_new_events_only(log, tmp_path, model, nproc):
    dataset = chronorec.prepare(log[:8000], tmp_path / "data").dataset
    old = chronorec.train(dataset, tmp_path / "old", model=model, settings={} if model == "popularity" else SHORT_RUN)
    chronorec.prepare(log[8000:], dataset, append=True)
    settings = {"train.max_steps": 60, "tables.backend": "auto" if nproc > 1 else "local"}
    new = chronorec.train(
        dataset, tmp_path / "new", warm_start=old.run, settings=settings, nproc=nproc, final_fit=nproc > 1
    )
    assert new.model == model and (not old.steps or new.epochs > 1.2 * old.epochs * new.steps / old.steps)
    bundle = chronorec.export(new.run, tmp_path / "bundle").bundle
    assert (
        "new"
        in chronorec.load(bundle).recommend(log[-300:], top=60 if model == "popularity" else 20)["item_id"].tolist()
    )
    assert chronorec.evaluate(old.run).users > 0  # on the dataset version that it pinned


def test_warm_start_initializes_from_source_weights(log, tmp_path):
    dataset = chronorec.prepare(log[:8000], tmp_path / "data").dataset
    chronorec.train(dataset, tmp_path / "old", settings=SHORT_RUN)
    chronorec.prepare(log[8000:], dataset, append=True)
    frozen = {"train.max_steps": 1, "tables.learning_rate": 1e-12}
    chronorec.train(dataset, tmp_path / "warm", warm_start=tmp_path / "old", settings=frozen)
    chronorec.train(dataset, tmp_path / "cold", settings=SMALL_SETTINGS | frozen)
    old, warm, cold = (load_item_table(tmp_path / name) for name in ("old", "warm", "cold"))
    assert len(warm) > len(old)
    torch.testing.assert_close(warm, torch.cat([old, cold[len(old) :]]))


def test_warm_start_table_learning_rate_scale_does_not_compound(log, tmp_path):
    """Adagrad's first update of a new row has a root mean square equal to the learning rate."""
    dataset = chronorec.prepare(log[:6000], tmp_path / "data").dataset
    settings = SMALL_SETTINGS | {"train.max_steps": 1, "train.batch_size": 4096, "tables.learning_rate": 0.5}
    source_run = chronorec.train(dataset, tmp_path / "0", model="sasrec", settings=settings).run
    for day, events in enumerate([log[6000:8000], log[8000:]], 1):
        chronorec.prepare(events, dataset, append=True)
        warm = chronorec.train(dataset, tmp_path / str(day), warm_start=source_run, settings={"train.max_steps": 1}).run
        source_item_count, source_run = Run.open(source_run).manifest.catalogue.items, warm
    row_rms = load_item_table(warm)[source_item_count:].square().mean(1).sqrt()
    assert row_rms.max() == pytest.approx(0.4 * 0.5, abs=0.03)


def test_warm_start_scales_weight_decay_with_learning_rate(shop):
    config = build_config(settings=SMALL_SETTINGS | {"tables.learning_rate": 0.1, "tables.weight_decay": 0.5})
    tables = Learner(config, Dataset(shop), DistributedContext(), since=0).config.tables
    assert (tables.learning_rate, tables.weight_decay) == pytest.approx((0.04, 0.2))


def test_incompatible_warm_start_is_rejected_with_reason(log, shop, tmp_path):
    dataset = chronorec.prepare(log[:8000], tmp_path / "data").dataset
    old = chronorec.train(dataset, tmp_path / "old", settings=SHORT_RUN).run
    chronorec.prepare(log[8000:], dataset, append=True)
    with pytest.raises(UserError, match="does not descend"):
        chronorec.train(shop, tmp_path / "new", warm_start=old)
    with pytest.raises(UserError, match=r"model\.dim was 16, not 32"):
        chronorec.train(dataset, tmp_path / "new", warm_start=old, settings={"model.dim": 32})
    with pytest.raises(UserError, match=r"before the dataset grew.*--warm-start"):
        chronorec.train(dataset, old, settings=SHORT_RUN)
    assert not (tmp_path / "new").exists()


def test_final_fit_serves_newest_items_without_changing_metrics(log, tmp_path, capsys):
    log = log[:9500]  # the new item first occurs in the held-out events
    without_fit, with_fit = (
        chronorec.run(log, tmp_path / str(final_fit), settings=SHORT_RUN, final_fit=final_fit)
        for final_fit in (False, True)
    )
    assert (without_fit.exported.weights, with_fit.exported.weights) == (
        "measured",
        "final",
    ) and with_fit.trained.final_steps > 0
    assert without_fit.metrics == with_fit.metrics == chronorec.evaluate(with_fit.trained.run).metrics
    recommended_items = [
        chronorec.load(result.exported.bundle).recommend(log[-300:])["item_id"].tolist()
        for result in (without_fit, with_fit)
    ]
    assert ("new" in recommended_items[0], "new" in recommended_items[1]) == (False, True)
    assert "metrics date from before" in cli(capsys, "export", with_fit.trained.run, "--out", tmp_path / "again")[1]


def test_outdated_final_fit_is_not_exported(shop, tmp_path):
    settings = SMALL_SETTINGS | {"train.validate": False}
    chronorec.train(shop, tmp_path / "run", settings=settings | {"train.max_steps": 2}, final_fit=True)
    chronorec.train(shop, tmp_path / "run", settings=settings | {"train.max_steps": 4})
    assert chronorec.export(tmp_path / "run", tmp_path / "bundle").weights == "measured"
    chronorec.train(shop, tmp_path / "run", settings=settings | {"train.max_steps": 4}, final_fit=True)
    assert chronorec.export(tmp_path / "run", tmp_path / "bundle").weights == "final"


def test_uneven_and_empty_shards_finish_together_and_use_each_target_once(tmp_path):
    rows = [(user, n % 50, n) for user, event_count in enumerate([1000, 10, 1]) for n in range(event_count)]
    (tmp_path / "empty.csv").touch()
    pd.DataFrame(rows, columns=create_log(rows).column_names).to_csv(tmp_path / "full.csv")
    chronorec.prepare(str(tmp_path / "*.csv"), tmp_path / "data", split="none")
    settings = (
        SMALL_SETTINGS | {"train.max_epochs": 1, "train.batch_size": 6} | dict.fromkeys(LOCAL_SETTINGS, "torchrec")
    )
    assert chronorec.train(tmp_path / "data", tmp_path / "run", settings=settings, nproc=4).targets == 999 + 9


def test_final_fit_runs_at_least_one_epoch(shop, tmp_path):
    settings = SMALL_SETTINGS | {"train.max_steps": 2, "train.batch_size": 8}
    trained = chronorec.train(shop, tmp_path, settings=settings, final_fit=True)
    assert trained.final_steps == CheckpointStore(tmp_path / "final").read_latest_state().steps_per_epoch > 20


@pytest.mark.parametrize("validates", [True, False])
def test_warm_start_length_is_bounded_by_new_events(log, tmp_path, validates):
    dataset = chronorec.prepare(log[:11_900], tmp_path / "data").dataset
    old = chronorec.train(dataset, tmp_path / "old", settings=SHORT_RUN).run
    chronorec.prepare(log[11_900:], dataset, append=True)
    settings = {"train.validate": validates, "train.patience": 100}
    assert chronorec.train(dataset, tmp_path / "new", warm_start=old, settings=settings).epochs == 12
