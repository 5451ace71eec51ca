import os
import resource
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import chronorec
from chronorec import UserError
from chronorec.events.dataset.reader import Dataset
from support import create_log, group_rows_by_partition, snapshot

logs = st.lists(
    st.tuples(st.integers(0, 11), st.integers(0, 5), st.integers(0, 20)), min_size=1, max_size=30, unique=True
)


def read_histories(directory):
    dataset = Dataset(directory)
    users, items = dataset.read_user_ids().to_pylist(), dataset.read_item_ids()
    return {
        user: (items.take((events := dataset.read_history(user)).items).to_pylist(), events.times.tolist())
        for user in users
    }


@given(logs, st.integers(0, 30))
def test_append_matches_single_prepare_and_preserves_row_ids(tmp_path_factory, rows, split_index):
    expected_directory, directory, split_index = (
        tmp_path_factory.mktemp("single"),
        tmp_path_factory.mktemp("appended"),
        1 + split_index % len(rows),
    )
    chronorec.prepare(create_log(rows), expected_directory)
    old_dataset = Dataset(chronorec.prepare(create_log(rows[:split_index]), directory, append=True).dataset)
    # The second log overlaps the first, and its times may be earlier.
    result = chronorec.prepare(create_log(rows[split_index // 2 :]), directory, append=True)
    new_dataset = Dataset(directory)
    assert read_histories(directory) == read_histories(expected_directory)
    assert (result.events_added, result.dropped["already stored"]) == (
        len(rows) - split_index,
        split_index - split_index // 2,
    )
    for read_ids in (Dataset.read_user_ids, Dataset.read_item_ids):
        assert read_ids(new_dataset).to_pylist()[: len(read_ids(old_dataset))] == read_ids(old_dataset).to_pylist()
    assert new_dataset.manifest.split.validation_from >= old_dataset.manifest.split.validation_from
    stored_files = snapshot(directory)
    assert (
        chronorec.prepare(create_log(rows[split_index // 2 :]), directory, append=True).fingerprint
        == result.fingerprint
    )
    assert snapshot(directory) == stored_files


def test_append_rewrites_only_affected_buckets_and_preserves_open_version(shop_log, tmp_path):
    first_result = chronorec.prepare(shop_log, tmp_path, category="category")
    old_dataset, old_partitions, old_files = (
        Dataset(tmp_path),
        group_rows_by_partition(Dataset(tmp_path)),
        snapshot(tmp_path / first_result.fingerprint),
    )
    new_log = pd.DataFrame(
        {
            "user_id": 1,
            "item_id": ["new", "newer"] * 300,
            "category": [1, 99] * 300,
            "timestamp": range(1_730_000_000, 1_730_000_600),
        }
    )
    chronorec.prepare(new_log, tmp_path, append=True)
    new_dataset = Dataset(tmp_path)
    assert (
        len(
            {file.path for file in new_dataset.manifest.event_files}
            - {file.path for file in old_dataset.manifest.event_files}
        )
        == 1
    )
    assert (
        new_dataset.manifest.parent == first_result.fingerprint
        and new_dataset.manifest.split.test_from > old_dataset.manifest.split.test_from
    )
    categories = dict(zip(new_dataset.read_item_ids().to_pylist(), new_dataset.read_item_categories(), strict=True))
    assert (categories["new"], categories["newer"]) == (categories["1"], old_dataset.manifest.category_rows)
    assert (
        group_rows_by_partition(old_dataset)
        == group_rows_by_partition(Dataset(tmp_path, first_result.fingerprint))
        == old_partitions
    )
    assert snapshot(tmp_path / first_result.fingerprint) == old_files


def test_equal_events_are_matched_one_for_one(tmp_path):
    chronorec.prepare(create_log([("u", "i", 1)] * 2), tmp_path)
    assert chronorec.prepare(create_log([("u", "i", 1)] * 3), tmp_path, append=True).events == 3


def test_append_inherits_dataset_options(tmp_path):
    options = {"timezone": "Asia/Tokyo", "split": "none"}
    chronorec.prepare(create_log([("u", "a", "2024-03-25 09:00")]), tmp_path, **options)
    chronorec.prepare(create_log([("u", "b", "2024-03-25 09:01")]), tmp_path, append=True)
    chronorec.prepare(create_log([("u", "c", "2024-03-25 09:02")]), tmp_path, append=True, **options)
    assert chronorec.inspect(tmp_path, "u").times == [1_711_324_800 + 60 * minute for minute in range(3)]
    with pytest.raises(UserError, match="keeps the dataset's split"):
        chronorec.prepare(create_log([("u", "d", 1)]), tmp_path, append=True, split="time")


@pytest.mark.parametrize("fault", ["killed", "disk full"])
def test_failed_append_leaves_dataset_unchanged(shop_log, tmp_path, fault):
    output_directory, large_log = (
        tmp_path / "dataset",
        chronorec.synth(tmp_path / "big.parquet", events=400_000, seed=1).log,
    )
    chronorec.prepare(shop_log, output_directory)
    old_partitions = group_rows_by_partition(Dataset(output_directory))

    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    command = [sys.executable, "-m", "chronorec", "prepare", large_log, "--out", output_directory, "--append"]
    with subprocess.Popen(
        command, stderr=subprocess.DEVNULL, preexec_fn=limit_file_size if fault == "disk full" else None
    ) as process:
        while fault == "killed" and process.poll() is None:
            if any(output_directory.glob(".partial-*/*/users.parquet")):
                os.kill(process.pid, signal.SIGKILL)
            time.sleep(0.005)
    assert (
        process.returncode == (-signal.SIGKILL if fault == "killed" else 1)
        and group_rows_by_partition(Dataset(output_directory)) == old_partitions
    )
    assert chronorec.prepare(large_log, output_directory, append=True).events > 400_000 and not any(
        output_directory.glob(".partial-*")
    )
