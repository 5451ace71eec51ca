"""Tests of the closing text of `demo`."""

import shlex
import sys
from functools import partial
from pathlib import Path

import pytest

import chronorec
from chronorec.tools.commands import runs
from support import SMALL_SETTINGS, as_options, cli, cli_json

SHORT_TRAINING = as_options(SMALL_SETTINGS | {"train.max_steps": 2})


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    """A working directory as `make demo` leaves it: `.venv` exists and is not activated. The demo's log is small."""
    (bin_directory := tmp_path / ".venv/bin").mkdir(parents=True)
    for name in ("activate", "chronorec"):
        (bin_directory / name).touch(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "executable", str(bin_directory / "python"))
    monkeypatch.setattr(runs, "synth", partial(chronorec.synth, events=3000))


def list_suggested_commands(stdout):
    return [shlex.split(line) for line in stdout.partition("\nNext")[2].splitlines() if line.startswith("  ")]


def test_demo_summary_fits_one_screen_and_its_commands_run(capsys):
    exit_code, stdout, stderr = cli(capsys, "demo", *SHORT_TRAINING)
    lines = stdout.splitlines()
    assert exit_code == 0 and len(lines) <= 24 and max(map(len, lines)) <= 100
    assert "Prepared chronorec-demo/dataset: 3,000 events" in stderr
    assert all(text in stdout for text in ("model chrono", "3,000 events", "ndcg@10 is 1 if"))
    paths = [Path(line.split()[0]) for line in lines if line.startswith("  chronorec-demo/")]
    assert set(paths) == set(Path("chronorec-demo").iterdir())

    activate, recommend, compare = list_suggested_commands(stdout)
    assert activate == ["source", ".venv/bin/activate"] and recommend[0] == compare[0] == "chronorec"
    assert len(cli_json(capsys, *recommend[1:])["recommendations"]) == 9
    assert len(cli_json(capsys, *compare[1:], *SHORT_TRAINING)["ranking"]) == 2

    (history_file := Path("chronorec-demo/history.csv")).write_text("edited")
    result = cli_json(capsys, "demo", *SHORT_TRAINING)
    assert result.keys() == runs.RunResult.model_fields.keys() and history_file.read_text() == "edited"
    rows = [line.split()[:2] for line in lines]
    assert ["chrono", f"{result['metrics']['ndcg@10']:.4f}"] in rows
    assert ["popularity", f"{result['baseline']['ndcg@10']:.4f}"] in rows


def test_demo_omits_activation_when_program_is_on_path(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / ".venv/bin"), prepend=":")
    commands = list_suggested_commands(cli(capsys, "demo", "--model=popularity")[1])
    assert [command[:2] for command in commands] == [["chronorec", "recommend"], ["chronorec", "compare"]]


def test_demo_of_ranker_without_virtual_environment_suggests_only_valid_commands(capsys):
    Path(".venv/bin/activate").unlink()
    stdout = cli(capsys, "demo", "--model=din", "--protocol=surge", "--no-final-fit", *SHORT_TRAINING)[1]
    (command,) = list_suggested_commands(stdout)
    assert command[:4] == [sys.executable, "-m", "chronorec", "compare"] and "gauc is how often" in stdout
