import csv
import io
import json
import os
import pty
import subprocess
import sys
import termios
from contextlib import suppress

import pyarrow.parquet as pq
import pytest

from support import SMALL_SETTINGS, as_options, cli, cli_json, run_torchrun, snapshot

SHORT_TRAINING = SMALL_SETTINGS | {"train.max_steps": 30}
LOG = "user_id,item_id,timestamp\n" + "".join(f"u{n % 3},i{n % 7},{n}\n" for n in range(30))


def test_each_command_prints_json(capsys, tmp_path):
    log, dataset, run, bundle = (tmp_path / name for name in ("log.csv", "dataset", "run", "bundle"))
    assert cli_json(capsys, "synth", "--out", log, "--events", 3000, "--users", 100, "--items", 80)["events"] == 3000
    prepared = cli_json(capsys, "prepare", log, "--out", dataset)
    assert (prepared["rows_read"], prepared["events"], prepared["users"], prepared["dropped"]) == (
        3000,
        3000,
        100,
        {},
    )
    assert cli_json(capsys, "inspect", dataset)["fingerprint"] == prepared["fingerprint"]
    user_rows = [row for row in csv.DictReader(log.read_text().splitlines()) if row["user_id"] == "7"]
    events = cli_json(capsys, "inspect", dataset, "--user", 7)
    assert (events["items"], events["times"]) == (
        [row["item_id"] for row in user_rows],
        [int(row["timestamp"]) for row in user_rows],
    )

    trained = cli_json(capsys, "train", dataset, "--out", run, *as_options(SHORT_TRAINING))
    assert (trained["steps"], trained["world_size"], trained["tables"], trained["resumed_from"]) == (
        30,
        1,
        "local",
        None,
    )
    assert trained["targets"] > 0 and trained["targets_per_second"] > 0 and trained["loss"] > 0
    scores = cli_json(capsys, "evaluate", run)
    assert scores["protocol"] == "full" and scores["users"] > 0 and scores["seconds"] > 0
    assert {"hr@10", "ndcg@10", "recall@50", "mrr@10", "coverage@10"} <= scores["metrics"].keys()
    table = cli(capsys, "evaluate", run, "--seen", "drop")[1]
    assert all(words in table for words in ("Protocol: full", "test part", "Split: time", "seen items dropped"))
    exported = cli_json(capsys, "export", run, "--out", bundle, "--shards", 2)
    assert exported["items"] <= prepared["items"] and exported["index_recall"] == 1 and exported["fingerprint"]

    recommend = ("recommend", bundle, "--history", log, "--top", 3)
    exit_code, stdout, _ = cli(capsys, *recommend)
    rows = list(csv.DictReader(io.StringIO(stdout)))
    assert exit_code == 0 and stdout.startswith("user_id,rank,item_id,score\n1,1,") and len(rows) == 300
    for name in ("top.csv", "top.csv", "top.parquet"):
        cli_json(capsys, *recommend, "--out", tmp_path / name)
    assert (tmp_path / "top.csv").read_text() == stdout
    json_rows = cli_json(capsys, *recommend)["recommendations"]
    assert json_rows == pq.read_table(tmp_path / "top.parquet").to_pylist()
    assert [row["item_id"] for row in json_rows] == [row["item_id"] for row in rows]
    assert cli(capsys, *recommend, "--out", log)[0] == 2 and len(log.read_text().splitlines()) == 3001


def test_run_with_two_processes_beats_popularity(shop_log, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "MLFLOW_TRACKING_URI"}
    settings = as_options({"train.max_epochs": 2, "model.dim": 16, "loss.negatives": 64})
    command = [
        sys.executable,
        "-m",
        "chronorec",
        "run",
        shop_log,
        "--model",
        "pimi",
        "--nproc",
        "2",
        "--out",
        "out",
    ]
    process = subprocess.run(
        [*command, *settings, "--json"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0 and "Warning" not in process.stderr, process.stderr
    result = json.loads(process.stdout)
    assert (result["trained"]["world_size"], result["trained"]["tables"], result["exported"]["shards"]) == (
        2,
        "torchrec",
        1,
    )
    assert result["metrics"]["ndcg@10"] > result["baseline"]["ndcg@10"]
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"dataset", "run", "bundle", "report.html"}
    assert (tmp_path / "mlflow.db").exists()


def test_only_rank_zero_prints_under_torchrun(shop, tmp_path):
    settings = as_options(SHORT_TRAINING | {"tables.backend": "torchrec"})
    stdout = run_torchrun(2, "-m", "chronorec", "train", shop, "--out", tmp_path, *settings, "--json")
    assert json.loads(stdout)["world_size"] == 2


def test_progress_bar_shows_rate_and_remaining_time_on_terminal(shop, tmp_path):
    master_fd, terminal_fd = pty.openpty()
    termios.tcsetwinsize(terminal_fd, (24, 100))
    settings = as_options(SMALL_SETTINGS | {"train.max_steps": 150, "train.validate": False})
    output = b""
    with subprocess.Popen(
        [sys.executable, "-m", "chronorec", "train", shop, "--out", tmp_path, *settings], stderr=terminal_fd
    ):
        os.close(terminal_fd)
        with suppress(OSError):  # Linux signals the end of a pty's output with EIO
            while chunk := os.read(master_fd, 4096):
                output += chunk
    assert any(b"targets/s" in line and b"left" in line and b"/150" in line for line in output.split(b"\r")[2:])


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run missing.csv --out out", "missing.csv does not exist"),
        ("run log.csv --item sku --out out", "no column 'sku'"),
        ("run bad-time.csv --out out", "'noon'"),
        ("run empty.csv --out out", "empty"),
        ("run log.csv --min-events 50 --out out", "--min-events"),
        ("run log.csv --set model.dimension=8 --out out", "Did you mean 'model.dim'"),
        ("run log.csv --set seed --out out", "KEY=VALUE"),
        ("run log.csv --model pimy --out out", "Did you mean 'pimi'"),
        ("run log.csv --recipe quik --out out", "Did you mean 'quick'"),
        ("run log.csv --nproc 0 --out out", "--nproc"),
        ("run log.csv --nproc 2 --set tables.backend=local --out out", "one process"),
        ("run log.csv --protocol ful --out out", "Did you mean 'full'"),
        ("run log.csv --test 1.5 --out out", "--test"),
        ("run log.csv --out unrelated", "already holds something else"),
        ("run log.csv --out log.csv", "already holds something else"),
        ("prepare log.csv --out unrelated", "already holds something else"),
        ("prepare log.csv --out log.csv/dataset", "Cannot write"),
        ("train dataset --out unrelated", "already holds something else"),
        ("train dataset --out dataset", "holds a dataset"),
        ("train log.csv --out out", "Expected a dataset"),
        ("evaluate dataset", "Expected a run"),
        ("export unrelated --out out", "Expected a run"),
        ("recommend dataset --history log.csv", "Expected a bundle"),
        ("inspect dataset --user nobody", "no user 'nobody'"),
        ("synth --out log.csv --events 100", "already holds"),
    ],
)
def test_user_error_exits_with_2_names_cause_and_writes_nothing(capsys, tmp_path, monkeypatch, command, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "unrelated").mkdir()
    for name, text in {
        "log.csv": LOG,
        "bad-time.csv": LOG + "u,i,noon\n",
        "empty.csv": "",
        "unrelated/notes": "x",
    }.items():
        (tmp_path / name).write_text(text)
    cli_json(capsys, "prepare", "log.csv", "--out", "dataset")
    initial_snapshot = snapshot(tmp_path)
    exit_code, stdout, stderr = cli(capsys, *command.split())
    assert (exit_code, stdout) == (2, "") and cause in stderr
    assert snapshot(tmp_path) == initial_snapshot and not (tmp_path / "out").exists()


def test_help_and_prepare_do_not_import_heavy_libraries(shop_log, tmp_path):
    def list_imported_modules(*arguments):
        command = [sys.executable, "-X", "importtime", "-m", "chronorec", *arguments]
        import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        return {line.rpartition("|")[2].strip() for line in import_log.splitlines()}

    assert not list_imported_modules("--help") & {"torch", "duckdb", "numpy", "pydantic"}
    assert list_imported_modules("prepare", shop_log, "--out", tmp_path) & {"duckdb", "torch", "mlflow", "faiss"} == {
        "duckdb"
    }
