"""The two promises: what a release stored opens whole, and what its manual shows still runs."""

import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import duckdb
import pytest

import chronorec
from chronorec import UserError
from chronorec.tools.cli import build_parser
from support import as_options, cli, cli_json, snapshot
from support.release_artifacts import READING, SEARCH, SETTINGS, describe_artifacts

RELEASE = "a6e67a7"
COUNTER = itertools.count()
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("release")]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    command = ["git", "-C", Path(__file__).parents[1], "archive", RELEASE]
    if not shutil.which("git") or (archive := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip(f"commit {RELEASE} is not in this checkout's history")
    source = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    return source


@pytest.fixture(scope="module")
def stored(release, tmp_path_factory):
    """A directory that the release has filled, and a backup of it."""
    directory, backup = tmp_path_factory.mktemp("stored") / "work", tmp_path_factory.mktemp("backup") / "work"
    directory.mkdir()
    environment = os.environ | {"PYTHONPATH": str(release / "src"), "MLFLOW_TRACKING_URI": ""}
    script = Path(__file__).parent / "support" / "release_artifacts.py"
    done = subprocess.run(
        [sys.executable, "-P", script], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return directory, shutil.copytree(directory, backup)


@pytest.fixture
def artifacts(stored, monkeypatch):
    """Work among the artifacts as the release left them. The registry holds absolute paths, so they stay in place."""
    directory, backup = stored
    shutil.rmtree(directory)
    monkeypatch.chdir(shutil.copytree(backup, directory))
    # The query makes MLflow open the restored file, and not reuse its connection to the one before.
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{directory}/mlflow.db?timeout={30 + next(COUNTER)}")
    return json.loads(Path("expected.json").read_text())


def test_everything_opens_whole_and_gives_the_same_lists_and_metrics(artifacts):
    found = json.loads(json.dumps(describe_artifacts()))
    assert found["events"] == artifacts["events"]
    for name, summary in artifacts["datasets"].items():
        assert {key: found["datasets"][name][key] for key in summary} == summary
    for run, metrics in artifacts["metrics"].items():
        assert found["metrics"][run] == pytest.approx(metrics, abs=1e-3 if run == "copies-run" else 1e-9), run
    for bundle, lists in artifacts["lists"].items():
        assert found["lists"][bundle] == lists | {"score": pytest.approx(lists["score"], abs=1e-5)}, bundle


def test_the_same_commands_change_no_dataset_and_resume_the_runs(artifacts):
    before = snapshot("copies")
    assert chronorec.prepare("copies.csv", "copies", split="leave-one-out").events == 12_050
    assert snapshot("copies").keys() == before.keys() and chronorec.inspect("copies").events == 12_050
    again = chronorec.run("first.csv", "out", settings=SETTINGS, **READING)
    assert again.trained.resumed_from == 60 and again.metrics == pytest.approx(artifacts["metrics"]["out/run"])
    assert chronorec.train("out/dataset", "out/run", settings=SETTINGS | {"train.max_steps": 70}).steps == 70
    resumed = chronorec.train("dataset", "warm", warm_start="pimi", settings={"train.max_steps": 12})
    assert (resumed.resumed_from, resumed.steps) == (10, 12)
    assert chronorec.tune("out/dataset", "search", trials=3, **SEARCH).trials == 3


def test_runs_export_the_same_lists(artifacts):
    for run, bundle in [("out/run", "out/bundle"), ("timelyrec", "timelyrec-bundle"), ("warm", "warm-bundle")]:
        for out in (bundle, f"again/{run}"):
            lists = chronorec.load(chronorec.export(run, out).bundle).recommend("history.csv", at=1_730_000_000)
            assert lists["item_id"].to_pylist() == artifacts["lists"][bundle]["item_id"]


def test_datasets_take_appends_and_runs_take_warm_starts(artifacts):
    assert chronorec.prepare(["second.csv", "third.csv"], "dataset", append=True).events == 12_000
    for run in ("warm", "two-ranks", "timelyrec"):
        assert chronorec.train("dataset", f"next-{run}", warm_start=run, settings={"train.max_steps": 3}).steps == 3
    Path("new.csv").write_text(Path("second.csv").read_text() + "1,new,2,1715000000\n")
    with pytest.raises(UserError, match="Give that file again with --items"):
        chronorec.prepare("new.csv", "out/dataset", append=True)
    assert chronorec.prepare("new.csv", "out/dataset", append=True, items="items.csv").dropped["not selected"] > 0
    chronorec.train("out/dataset", "next", warm_start="out/run", settings={"train.max_steps": 30}, final_fit=True)
    promoted = chronorec.promote("next", "shop", force=True)
    assert (promoted.version, promoted.previous) == (2, 1) and "champion" in promoted.gate.comparisons
    assert chronorec.rollback("shop").version == 1


def test_a_stored_warm_start_from_a_final_fit_is_not_scored_on_what_it_learnt(artifacts):
    with pytest.raises(UserError, match="may have learnt"):
        chronorec.evaluate("leaky")


def find_blocks(release, page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (release / page).read_text(), re.DOTALL | re.MULTILINE)


def list_commands(release):
    """The arguments of each `chronorec` command in the manual's code blocks, by page."""
    commands = {}
    for page in [release / "README.md", *release.glob("docs/*.md")]:
        text = page.read_text().replace("\\\n", " ")
        lines = re.findall(r"^(?:\$ )?chronorec (.*)", text, re.MULTILINE)
        commands[page.name] = [shlex.split(line, comments=True) for line in lines]
    return commands


def test_every_command_of_the_manual_parses(release):
    commands = [arguments for page in list_commands(release).values() for arguments in page]
    assert len(commands) > 25 and all(build_parser().parse_args(arguments).function for arguments in commands)


def test_the_manuals_examples_run(release, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    exec(find_blocks(release, "docs/interfaces.md", "python")[0], names := {})
    assert len(names["lists"]) == 30 and names["champion"].version == "1"
    chronorec.export(chronorec.train("dataset", "wide/run", settings={"train.max_steps": 1}).run, "wide/bundle")
    with chdir("wide"):
        assert len(set(duckdb.connect().execute(find_blocks(release, "docs/serving.md", "sql")[0]).fetchall())) == 10

    Path("my_models.py").write_text(find_blocks(release, "docs/own-models.md", "python")[0])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_models", raising=False)
    commands = list_commands(release)
    done = cli_json(capsys, *commands["own-models.md"][0])
    assert done["metrics"]["ndcg@10"] > done["baseline"]["ndcg@10"]

    log = names["log"]
    log.to_csv("events.csv", index=False)
    log[log["user_id"] <= 3].to_csv("some_users.csv", index=False)
    log[:500].assign(timestamp=log["timestamp"].max() + 1 + log.index[:500]).to_csv("today.csv", index=False)
    shutil.copy("events.csv", "log.csv")
    brief = {"model.dim": 16, "train.max_steps": 5}
    chronorec.train("dataset", "runs/yesterday", settings=brief)
    for name, model in {"retriever": "pimi", "ranker": "din", "timelyrec": "timelyrec"}.items():
        chronorec.export(chronorec.train("dataset", f"{name}/run", model=model, settings=brief).run, f"{name}/bundle")
    chronorec.train("dataset", "other-run", settings=brief)
    chronorec.promote("other-run", "shop", force=True)
    runnable = [
        *commands["data.md"][:3],
        *commands["evaluation.md"],
        *(arguments for arguments in commands["serving.md"] if arguments[0] != "serve"),
        *commands["registry.md"],
        *(arguments for arguments in commands["distributed.md"] if arguments[0] == "plan"),
        *commands["daily.md"],
        [*commands["training.md"][0], *as_options({"train.max_steps": 3}), "--out", "new-run"],
    ]
    for arguments in runnable:
        code, _, errors = cli(capsys, *("1" if argument == "1001" else argument for argument in arguments))
        assert code == 0, (arguments, errors)
