"""Tests of overlapping, concurrent and killed appends, and of the options that an append inherits."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import chronorec
from chronorec import UserError
from chronorec.events.dataset import reader as dataset_module
from chronorec.events.dataset.reader import Dataset, DatasetManifest
from chronorec.events.prepare import pipeline as prepare_module
from support import cli, create_log, snapshot

START_TIME = 1_700_000_000
logs = st.lists(
    st.tuples(st.integers(0, 9), st.integers(0, 4), st.integers(START_TIME, START_TIME + 6)), min_size=1, max_size=8
)


class SimulatedKill(BaseException):
    pass


# Kill an append before it stores its files, before its atomic create, or before it updates the top-level manifest.
KILL_POINTS = [(prepare_module, "store_version"), (dataset_module, "create_exclusively"), (DatasetManifest, "write")]


def list_events(directory):
    dataset = Dataset(directory)
    users, items = dataset.read_user_ids().to_pylist(), dataset.read_item_ids().to_pylist()
    columns = (zip(events.users, events.items, events.times, strict=True) for events in dataset.groups)
    events = sorted((users[user], items[item], time) for rows in columns for user, item, time in rows)
    assert dataset.manifest.counts.events == len(events)
    return events


class AppendStateMachine(RuleBasedStateMachine):
    @initialize(rows=logs)
    def prepare_dataset(self, rows):
        self.directory, self.expected_rows = Path(tempfile.mkdtemp()), rows
        self.dataset = chronorec.prepare(create_log(rows), self.directory / "appended", split="none").dataset

    def record_rows(self, rows):
        """Add `rows` to the expected rows. Equal rows are matched one for one."""
        self.expected_rows = self.expected_rows + [
            row for n, row in enumerate(rows) if rows[: n + 1].count(row) > self.expected_rows.count(row)
        ]

    @rule(rows=logs, overlap=st.integers(0, 10))
    def append_rows(self, rows, overlap):
        rows = self.expected_rows[len(self.expected_rows) - overlap :] + rows
        chronorec.prepare(create_log(rows), self.dataset, append=True)
        self.record_rows(rows)

    @rule(rows=logs, kill_point=st.sampled_from(KILL_POINTS))
    def append_and_kill(self, rows, kill_point):
        original = getattr(*kill_point)

        def raise_killed(*arguments):
            if kill_point[1] == "write" and arguments[1] != self.dataset:
                return original(*arguments)
            raise SimulatedKill

        with mock.patch.object(*kill_point, raise_killed), suppress(SimulatedKill):
            chronorec.prepare(create_log(rows), self.dataset, append=True)
        if kill_point[1] == "write":
            self.record_rows(rows)

    @rule(first_rows=logs, second_rows=logs)
    def append_concurrently(self, first_rows, second_rows):
        """Run one complete append between another append's last read and its `publish_version`."""
        publish_version, pending_logs = DatasetManifest.publish_version, [first_rows]

        def publish_after_concurrent_append(*arguments):
            while pending_logs:
                chronorec.prepare(create_log(pending_logs.pop()), self.dataset, append=True)
            return publish_version(*arguments)

        with mock.patch.object(DatasetManifest, "publish_version", publish_after_concurrent_append):
            chronorec.prepare(create_log(second_rows), self.dataset, append=True)
        if not pending_logs:
            self.record_rows(first_rows)
        self.record_rows(second_rows)

    @invariant()
    def check_events(self):
        expected_dataset = chronorec.prepare(
            create_log(self.expected_rows), tempfile.mkdtemp(dir=self.directory), split="none"
        ).dataset
        assert list_events(self.dataset) == list_events(expected_dataset)

    def teardown(self):
        with suppress(AttributeError):
            shutil.rmtree(self.directory)


TestAppends = AppendStateMachine.TestCase
TestAppends.settings = settings(max_examples=6, stateful_step_count=7, phases=[Phase.generate])  # shrinking is slow


def write_daily_log(directory, day, header="user_id,item_id,rating,timestamp", extra_line=""):
    rows = (f"u{n % 5},i{n % (5 + 5 * day)},{n % 5 + 1},{START_TIME + day * 86_400 + n}\n" for n in range(50))
    (path := directory / f"day-{day}.csv").write_text(f"{header}\n{''.join(rows)}{extra_line}")
    return path


def test_append_applies_inherited_where_filter_or_raises(tmp_path):
    output_directory = chronorec.prepare(write_daily_log(tmp_path, 0), tmp_path / "out", where="rating >= 4").dataset
    assert (
        chronorec.prepare(
            write_daily_log(tmp_path, 1, extra_line=f"u1,i1,n/a,{START_TIME}"), output_directory, append=True
        ).events_added
        == 20
    )
    renamed_log = write_daily_log(tmp_path, 2, header="user_id,item_id,stars,timestamp")
    with pytest.raises(UserError, match=r"rating >= 4.*--where true"):
        chronorec.prepare(renamed_log, output_directory, append=True)
    assert chronorec.prepare(write_daily_log(tmp_path, 3), output_directory, append=True).events_added == 20
    assert chronorec.prepare(renamed_log, output_directory, append=True, where="true").events_added == 50


def test_new_items_take_category_from_newest_item_file_that_lists_them(tmp_path):
    def write_items(name, item_numbers):
        (tmp_path / name).write_text("item_id,category\n" + "".join(f"i{n},{name}\n" for n in item_numbers))
        return tmp_path / name

    output_directory = chronorec.prepare(
        write_daily_log(tmp_path, 0), tmp_path / "out", items=write_items("old", range(20))
    ).dataset
    (tmp_path / "old").unlink()
    chronorec.prepare(write_daily_log(tmp_path, 1), output_directory, append=True)
    chronorec.prepare(
        write_daily_log(tmp_path, 2), output_directory, append=True, items=write_items("renewed", [10, 15])
    )
    chronorec.prepare(write_daily_log(tmp_path, 3), output_directory, append=True)
    categories = {
        row["id"]: row["category_name"]
        for batch in Dataset(output_directory).read_vocabulary("item")
        for row in batch.to_pylist()
    }
    assert categories == {f"i{n}": "renewed" if n in (10, 15) else "old" for n in range(20)}


@pytest.mark.parametrize("text", ["", "\n", "user_id,item_id,rating,timestamp\n", f"u,i,r,t\na,b,1,{START_TIME}\n"])
def test_append_without_events_is_a_no_op(tmp_path, text):
    output_directory = chronorec.prepare(write_daily_log(tmp_path, 0), tmp_path / "out", where="rating >= 4").dataset
    (tmp_path / "none.csv").write_text(text.replace("u,i,r,t", "user_id,item_id,rating,timestamp"))
    initial_files = snapshot(output_directory)
    assert (
        chronorec.prepare(tmp_path / "none.csv", output_directory, append=True).events_added == 0
        and snapshot(output_directory) == initial_files
    )
    logs = [tmp_path / "none.csv", write_daily_log(tmp_path, 1), tmp_path / "none.csv"]
    assert chronorec.prepare(logs, output_directory, append=True).events_added == 20


@pytest.mark.parametrize("pattern", ["*/events/*.parquet", "*/items.parquet", "*/item-statistics.parquet"])
def test_repeated_prepare_restores_corrupt_file(tmp_path, pattern):
    log, output_directory = write_daily_log(tmp_path, 0), tmp_path / "out"
    chronorec.prepare(log, output_directory)
    expected = chronorec.inspect(output_directory), chronorec.inspect(output_directory, "u0")
    min(output_directory.glob(pattern)).write_bytes(b"PAR1")
    with pytest.raises(UserError, match="Repeat the dataset's `prepare`"):
        chronorec.inspect(output_directory), chronorec.inspect(output_directory, "u0")
    chronorec.prepare(log, output_directory)
    assert (chronorec.inspect(output_directory), chronorec.inspect(output_directory, "u0")) == expected


def test_full_disk_prints_one_line_and_exits_with_code_1(tmp_path, capsys):
    with mock.patch.object(prepare_module.pq, "write_table", side_effect=OSError(28, "No space left on device")):
        exit_code, _, stderr = cli(capsys, "prepare", write_daily_log(tmp_path, 0), "--out", tmp_path / "out")
    assert exit_code == 1 and len(stderr.splitlines()) == 1 and "No space left" in stderr
