"""Tests of the files that `recommend` reads and writes."""

import csv
import gzip

import pyarrow.parquet as pq
import pytest

import chronorec
from chronorec import UserError
from support import SMALL_SETTINGS, cli

FORMULAS = ["=1+1", "+x", "-2+3", "@SUM(A1)"]
ITEMS = ["Long Road, The", "a;b", 'say "hi"', "two words", "-5", "+1.5", "plain", *FORMULAS]
START_TIME = 1_700_000_000


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("user_id", "item_id", "rating", "timestamp"), *rows])
    return path


@pytest.fixture(scope="module")
def run_result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("special-ids")
    log = write_rows(directory / "log.csv", [(n % 7, ITEMS[n % len(ITEMS)], 5, START_TIME + n) for n in range(300)])
    return chronorec.run(log, directory / "out", where="rating >= 4", settings=SMALL_SETTINGS | {"train.max_steps": 1})


@pytest.fixture
def history(tmp_path):
    return write_rows(tmp_path / "history.csv", [("=user", "plain", 5, START_TIME)])


@pytest.mark.parametrize(
    "text",
    [
        'Long Road, The\na;b\nsay "hi"\ntwo words\nabsent\n',
        '\ufeffitem_id\r\n\r\nabsent\r\na;b\r\nLong Road, The\r\nsay "hi"\r\n two words \r\n',
        'Item ID\n"Long Road, The"\na;b\n"say ""hi"""\ntwo words,\nabsent\n',
        'reason,item_id\nx,"Long Road, The"\nx,a;b\nx,"say ""hi"""\nx,two words\nx,absent\n',
    ],
)
@pytest.mark.parametrize("name", ["ids.txt", "ids.csv.gz"])
def test_block_file_excludes_listed_ids_and_counts_unknown_ids(run_result, history, tmp_path, text, name):
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith("gz") else text.encode())
    result = chronorec.recommend(run_result.exported.bundle, history, top=50, seen="keep", block=tmp_path / name)
    assert {row["item_id"] for row in result.recommendations} == set(ITEMS[4:]) and result.unknown_ids == {"block": 1}


def test_malformed_row_in_block_file_is_rejected(run_result, history, tmp_path):
    (tmp_path / "ids.csv").write_text("item_id,reason\nplain,x\nLong Road, The,x\n")
    with pytest.raises(UserError, match=r"'Long Road'.*more cells"):
        chronorec.recommend(run_result.exported.bundle, history, block=tmp_path / "ids.csv")


def test_csv_output_escapes_formulas_and_parquet_output_is_unchanged(run_result, history, tmp_path, capsys):
    options = ["recommend", run_result.exported.bundle, "--history", history, "--top=50", "--seen=keep"]
    cli(capsys, *options, "--out", tmp_path / "out.csv")
    for text in (cli(capsys, *options)[1], (tmp_path / "out.csv").read_text()):
        rows = list(csv.DictReader(text.splitlines()))
        assert {row["user_id"] for row in rows} == {"'=user"} and all(float(row["score"]) for row in rows)
        assert {row["item_id"] for row in rows} == {"'" * (item in FORMULAS) + item for item in ITEMS}
    cli(capsys, *options, "--out", tmp_path / "out.parquet")
    assert set(pq.read_table(tmp_path / "out.parquet")["item_id"].to_pylist()) == set(ITEMS)


def test_every_user_in_history_gets_recommendations(run_result, tmp_path):
    rows = [
        ("critic", "plain", 1, START_TIME),
        ("undated", "plain", 5, ""),
        ("early", "plain", 5, -1),
        ("fan", "-5", 5, START_TIME),
    ]
    for history_rows in (rows, rows[:1], rows[1:2]):
        result = chronorec.recommend(
            run_result.exported.bundle, write_rows(tmp_path / "history.csv", history_rows), top=1
        )
        assert [row["user_id"] for row in result.recommendations] == [user for user, *_ in history_rows]


def test_reexport_restores_corrupt_bundle(run_result, history, tmp_path):
    bundle = chronorec.export(run_result.trained.run, tmp_path / "bundle").bundle
    next(bundle.glob("*/tower.safetensors")).write_bytes(b"")
    with pytest.raises(UserError, match="Export the bundle again"):
        chronorec.load(bundle)
    chronorec.export(run_result.trained.run, bundle)
    assert len(chronorec.load(bundle).recommend(history, top=3)) == 3


def test_where_on_timestamps_accepts_history_with_other_timestamp_type(tmp_path):
    log = write_rows(tmp_path / "log.csv", [(n % 3, n % 5, 5, f"2024-03-{n + 1:02}") for n in range(30)])
    run_result = chronorec.run(log, tmp_path / "out", model="popularity", where="timestamp >= '2024-03-05'")
    assert (
        len(chronorec.load(run_result.exported.bundle).recommend([{"item_id": 1, "timestamp": 1_710_000_000}], top=1))
        == 1
    )
