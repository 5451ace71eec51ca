"""Tests of the `compare` and `tune` commands."""

import tomllib
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from mlflow import MlflowClient

import chronorec
from chronorec import UserError
from chronorec.events.dataset.split import SplitPartition
from chronorec.trainer.loop import training_loop
from chronorec.trainer.recipes import flatten_settings, format_recipe
from chronorec.trainer.run.directory import Run
from support import LOCAL_SETTINGS, SMALL_SETTINGS, as_options, cli, cli_json, find_mlflow_run

SHORT_TRAINING = SMALL_SETTINGS | {"train.max_steps": 24, "train.validate_every": 4, "train.batch_size": 32}


def test_compare_ranks_models_and_recipes_under_one_protocol(shop, tmp_path, capsys):
    (recipe := tmp_path / "wide.toml").write_text('model = {name = "gru4rec", dropout = 0.1}\nevaluation.seen = "drop"')
    settings = LOCAL_SETTINGS | {"model.dim": 16, "model.layers": 1, "train.max_steps": 20, "train.validate": False}
    command = ["compare", shop, "--out", tmp_path / "out", "--models", "sasrec,din", recipe, *as_options(settings)]
    comparison = cli_json(capsys, *command)
    ranking = {entry["name"]: entry for entry in comparison["ranking"]}
    scores = [entry["score"] for entry in ranking.values()]
    assert (comparison["protocol"], comparison["metric"]) == ("sampled", "ndcg@10") and scores == sorted(scores)[::-1]
    configs = {name: Run.open(entry["run"]).config for name, entry in ranking.items()}
    assert (configs["sasrec"].model.layers, configs[str(recipe)].model.dropout) == (1, 0.1)
    assert {config.evaluation.seen for config in configs.values()} == {"auto"}
    assert all(low <= ranking[name]["score"] <= high for name in ranking for low, high in [ranking[name]["interval"]])
    assert all(name in Path(comparison["report"]).read_text() for name in ("sasrec", "din", "gru4rec"))
    exit_code, stdout, stderr = cli(capsys, *command)
    assert exit_code == 0 and stderr.count("Already finished") == 3
    assert [line.split()[0] for line in stdout.splitlines()[2:-1]] == [*ranking, "popularity"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": ["sasrec", "hstuu"]}, "Did you mean 'hstu'"),
        ({"models": ["sasrec", "din"], "protocol": "full"}, "din is a ranker"),
        ({"settings": {"model.interests": 2}}, "setting 'model.interests'"),
        ({"protocol": "comirec"}, "--split users"),
        ({"models": []}, "1 to 24"),
        ({"part": "train"}, "--part"),
    ],
)
def test_compare_rejects_invalid_options_before_training(shop, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        chronorec.compare(shop, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_tune_prunes_nests_trials_and_writes_recipe_that_reproduces_score(shop, tmp_path, monkeypatch):
    parts, score_model = set(), training_loop.score_model
    monkeypatch.setattr(training_loop, "score_model", lambda *args: parts.add(args[2].part) or score_model(*args))
    tuned = chronorec.tune(shop, tmp_path / "search", model="sasrec", settings=SHORT_TRAINING, trials=7)
    assert (
        parts == {SplitPartition.VALIDATION}
        and tuned.trials == 7
        and tuned.pruned > 0
        and tuned.score > tuned.first_score
    )
    assert not tuned.settings.keys() & SHORT_TRAINING.keys() and not list(tmp_path.rglob("*.safetensors"))
    retrained = chronorec.train(shop, tmp_path / "run", recipe=tuned.recipe)
    assert (retrained.model, retrained.validation) == ("sasrec", {"ndcg@10": tuned.score})
    (parent,) = {find_mlflow_run(trial).data.tags["mlflow.parentRunId"] for trial in tmp_path.glob("search/trial-*")}
    assert MlflowClient().get_run(parent).data.metrics == {"validation/ndcg_at_10": tuned.score}


def test_tune_retries_interrupted_trial(shop, tmp_path, monkeypatch, capsys):
    command = ["tune", shop, "--out", tmp_path, *as_options(SHORT_TRAINING | {"train.max_steps": 4})]
    assert cli_json(capsys, *command, "--trials", 2)["trials"] == 2

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(training_loop, "score_model", raise_interrupt)
        assert cli(capsys, *command, "--trials", 3)[0] == 130
    exit_code, stdout, _ = cli(capsys, *command, "--trials", 3)
    configs = [Run.open(trial).config for trial in sorted(tmp_path.glob("trial-*"))]
    assert exit_code == 0 and "in 3 trials" in stdout and configs[0] != configs[1] != configs[2] == configs[3]
    with pytest.raises(UserError, match="other settings"):
        chronorec.tune(shop, tmp_path, settings=SHORT_TRAINING)
    with FileLock(tmp_path / "lock"):
        assert "Another search" in cli(capsys, *command)[2]


def test_tune_resumes_from_truncated_journal(shop, tmp_path):
    options = {"settings": SHORT_TRAINING | {"train.max_steps": 4}, "trials": 2}
    expected = chronorec.tune(shop, tmp_path, **options)
    journal = tmp_path / "trials.log"
    first_record = (intact := journal.read_bytes()).splitlines(keepends=True)[0]
    # A truncated record; one without its newline; and one to which two failed resumes have appended.
    for tail in (first_record[:20], first_record[:-1], first_record[:20] + 2 * first_record):
        journal.write_bytes(intact + tail)
        assert chronorec.tune(shop, tmp_path, **options) == expected
    journal.write_bytes(intact[:-20])  # the second trial's result is lost, so it runs again
    assert chronorec.tune(shop, tmp_path, **options).score == expected.score
    assert len(list(tmp_path.glob("trial-*"))) == 3


def test_tune_budget_stops_unbounded_trial(shop, tmp_path):
    unbounded_settings = SMALL_SETTINGS | {"train.max_steps": 10**9, "train.patience": 10**9, "train.validate_every": 1}
    assert chronorec.tune(shop, tmp_path, settings=unbounded_settings, budget="1s").trials == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": "10"}, "such as 90s"),
        ({"trials": 0}, "at least 1"),
        ({"budget": -1}, "such as 90s"),
        ({"settings": {"train.validate": False}}, "on validation"),
    ],
)
def test_tune_rejects_invalid_options(shop, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        chronorec.tune(shop, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@given(st.text(), st.one_of(st.booleans(), st.integers(0, 2**62), st.floats(0, 1), st.text(), st.lists(st.text())))
def test_formatted_recipe_round_trips(description, value):
    parsed = tomllib.loads(format_recipe(description, {"model.own": value}))
    assert flatten_settings(parsed) == {"description": description, "model.own": value}
