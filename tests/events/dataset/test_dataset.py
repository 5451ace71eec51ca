import json
from collections import Counter

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import chronorec
from chronorec import UserError
from chronorec.events.dataset.reader import Dataset
from chronorec.events.dataset.split import SplitPartition
from chronorec.events.jagged import SECOND
from chronorec.events.prepare import buckets
from support import create_dataset, create_log, group_rows_by_partition, snapshot

logs = st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7), st.integers(0, 30)), min_size=1, max_size=80)
DAILY_EVENTS = [(day % 4, day % 5, 1_700_000_000 + day * 86_400) for day in range(100)]


def count_partition_events(dataset):
    return [
        len(group_rows_by_partition(dataset).get(partition, []))
        for partition in (SplitPartition.TRAIN, SplitPartition.VALIDATION, SplitPartition.TEST)
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [80, 10, 10]),
        ({"validation": "5%", "test": 0.2}, [75, 5, 20]),
        ({"validation": "2w", "test": "3d"}, [83, 14, 3]),
        ({"validation": 0}, [90, 0, 10]),
        ({"split": "leave-one-out"}, [92, 4, 4]),
        ({"split": "none"}, [100, 0, 0]),
    ],
)
def test_partition_sizes_match_split_options(tmp_path, options, expected):
    assert count_partition_events(create_dataset(DAILY_EVENTS, tmp_path, **options)) == expected


@given(logs)
def test_time_split_keeps_all_events_and_never_separates_equal_timestamps(tmp_path_factory, rows):
    partitions = group_rows_by_partition(create_dataset(rows, tmp_path_factory.mktemp("split")))
    times = [[time for _, _, time in partitions[partition]] for partition in sorted(partitions)]
    assert sorted(time for partition in times for time in partition) == sorted(time for _, _, time in rows)
    assert all(max(earlier) < min(later) for earlier, later in zip(times, times[1:], strict=False))  # noqa: RUF007
    assert len(partitions) == 3 or len({time for _, _, time in rows}) < 3


def test_leave_one_out_holds_out_last_rows_of_equal_timestamps(tmp_path):
    partitions = group_rows_by_partition(
        create_dataset([("u", "D", 1), ("u", "C", 2), ("u", "B", 2), ("u", "A", 2)], tmp_path, split="leave-one-out")
    )
    assert (partitions[SplitPartition.VALIDATION], partitions[SplitPartition.TEST]) == ([(0, "B", 2)], [(0, "A", 2)])


def test_user_split_partitions_have_disjoint_users(shop_log, tmp_path):
    partitions = group_rows_by_partition(Dataset(chronorec.prepare(shop_log, tmp_path, split="users").dataset))
    train, validation, test = ({user for user, _, _ in partitions[partition]} for partition in sorted(partitions))
    assert len(train) + len(validation) + len(test) == len(train | validation | test) == 400
    assert 25 < len(validation) < 55 and 25 < len(test) < 55


def compute_k_core(rows, k):
    while True:
        users, items = Counter(row[0] for row in rows), Counter(row[1] for row in rows)
        retained_rows = [row for row in rows if users[row[0]] >= k and items[row[1]] >= k]
        if retained_rows == rows:
            return rows
        rows = retained_rows


@given(logs, st.integers(2, 6))
def test_min_events_filter_converges_to_k_core(tmp_path_factory, rows, k):
    directory, core_rows = tmp_path_factory.mktemp("core"), compute_k_core(rows, k)
    if not core_rows:
        with pytest.raises(UserError, match="filters out all training events"):
            chronorec.prepare(create_log(rows), directory, split="none", min_events=k)
        return
    result = chronorec.prepare(create_log(rows), directory, split="none", min_events=k)
    retained_rows = group_rows_by_partition(Dataset(directory))[SplitPartition.TRAIN]
    assert sorted(row[1:] for row in retained_rows) == sorted((str(item), time) for _, item, time in core_rows)
    assert (result.events, result.users) == (len(core_rows), len({row[0] for row in core_rows}))
    assert result.dropped.get("below min-events", 0) == len(rows) - len(core_rows)


def test_min_events_filter_cascades_and_keeps_filtered_events_stored(tmp_path):
    chain = [(f"u{index}", f"i{index + offset}", 1) for index in range(6) for offset in (0, 1)]
    core = [(user, item, 2) for user in "ab" for item in "xy"]
    assert chronorec.prepare(create_log(chain + core), tmp_path, split="none", min_events=2).events == 4
    assert chronorec.inspect(tmp_path, "u3").items == ["i3", "i4"]


def test_min_events_filter_ignores_held_out_events(tmp_path):
    training_rows = [(user, item, 1) for user in "ab" for item in "xy"] + [("a", "rare", 2)]
    held_out_rows = [(user, "rare", 1000 + time) for user in "ab" for time in (0, 100)]
    dataset = create_dataset(training_rows + held_out_rows, tmp_path, min_events=2, validation="100s", test="1s")
    assert dict(zip(dataset.read_item_ids().to_pylist(), dataset.item_counts, strict=True)) == {
        "x": 2,
        "y": 2,
        "rare": 0,
    }
    assert count_partition_events(dataset) == [4, 2, 2]


def test_row_groups_contain_complete_histories_in_time_order(shop_log, tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "ROW_GROUP_EVENTS", 200)
    dataset = Dataset(chronorec.prepare(shop_log, tmp_path).dataset)
    users = [user for events in dataset.groups for user in events.users[events.offsets[:-1]]]
    assert len(dataset.groups) > 40 and sorted(users) == list(range(400))
    for events in dataset.groups:
        assert ((events.times[1:] >= events.times[:-1]) | (events.users[1:] != events.users[:-1])).all()
    first_table = pq.read_table(tmp_path / dataset.manifest.event_files[0].path)
    assert first_table.column_names == ["user", "item", "time"] and first_table["time"][0].as_py() > 10**9 * SECOND


def test_default_seen_is_keep_only_if_users_repeat_items(tmp_path):
    assert create_dataset(DAILY_EVENTS, tmp_path / "repeats").manifest.default_seen == "keep"
    assert create_dataset([(n % 4, n, n) for n in range(50)], tmp_path / "none").manifest.default_seen == "drop"


def test_prepare_is_idempotent_and_rejects_different_log_or_options(tmp_path):
    first_result = chronorec.prepare(create_log(DAILY_EVENTS), tmp_path)
    initial_files = snapshot(tmp_path)
    assert chronorec.prepare(create_log(DAILY_EVENTS), tmp_path) == first_result
    for rows, options in [(DAILY_EVENTS[1:], {}), (DAILY_EVENTS, {"split": "none"})]:
        with pytest.raises(UserError, match="already holds a dataset"):
            chronorec.prepare(create_log(rows), tmp_path, **options)
    assert snapshot(tmp_path) == initial_files


def test_unknown_format_version_is_rejected_with_its_number(tmp_path):
    create_dataset(DAILY_EVENTS, tmp_path)
    manifest_path = tmp_path / "manifest.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        Dataset(tmp_path)
