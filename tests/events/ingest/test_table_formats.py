"""Logs as Spark, Hive and Delta Lake store them."""

import json
import sys
from datetime import UTC, date, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

import chronorec
from chronorec import UserError
from chronorec.events.ingest.item_metadata import read_item_ids
from chronorec.events.ingest.log_reader import read_log
from chronorec.events.ingest.sources import list_sources
from chronorec.events.ingest.sql_engine import DuckDBEngine
from chronorec.events.jagged import SECOND
from chronorec.events.schema import ReadOptions
from chronorec.events.storage.sql import connect_duckdb
from support import create_log

TIME = 1_700_000_000  # 2023-11-14 22:13:20 UTC
TOKYO_OFFSET = 9 * 3600
UTC_TIMESTAMP_TYPE = pa.timestamp("us", "UTC")


def read_events(log, timezone="UTC", **read_options):
    """Return (user, item, nanoseconds) tuples in source order, as `prepare` and `recommend` read them."""
    with connect_duckdb(timezone) as db:
        read_log(DuckDBEngine(db), log, ReadOptions(**read_options))
        return db.sql("SELECT user_id, item_id, time FROM log ORDER BY position").fetchall()


def read_items(log, **options):
    return [item for _, item, _ in read_events(log, **options)]


def write_file(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table(columns)
    if path.suffix == ".parquet":
        pq.write_table(table, path, **options)
    elif path.suffix == ".csv":
        table.to_pandas().to_csv(path, index=False)
    else:
        table.to_pandas().to_json(path, orient="records", lines=True)


def make_event(item="i", **columns):
    return {"user_id": ["u"], "item_id": [item], "timestamp": [TIME]} | columns


def test_int96_is_utc_and_naive_timestamps_are_local(tmp_path):
    for index, (unit, is_int96) in enumerate([("ns", False), ("ns", True), ("s", False), ("us", True)]):
        times = pa.array([TIME], pa.timestamp("s")).cast(pa.timestamp(unit))
        write_file(tmp_path / f"{index}.parquet", make_event(timestamp=times), use_deprecated_int96_timestamps=is_int96)
    assert [time // SECOND for *_, time in read_events(tmp_path, "Asia/Tokyo")] == [TIME - TOKYO_OFFSET, TIME] * 2


@pytest.mark.parametrize("column", ["seen", "context.seen", "visits[1][1]", "named['a']"])
def test_where_compares_int96_as_utc(tmp_path, column):
    timestamp = datetime.fromtimestamp(TIME, UTC)
    columns = make_event(
        seen=[timestamp],
        context=[{"seen": timestamp, "page": 1}],
        visits=[[[timestamp]]],
        named=pa.array([[("a", timestamp)]], pa.map_(pa.string(), UTC_TIMESTAMP_TYPE)),
        valid_until=[datetime(9999, 12, 31, tzinfo=UTC)],
    )
    write_file(tmp_path / "log.parquet", columns, use_deprecated_int96_timestamps=True, store_schema=False)
    where = f"{column} = '2023-11-15 07:13:20' AND year(valid_until) = 9999"
    assert read_items(tmp_path, timezone="Asia/Tokyo", where=where) == ["i"]


def test_timezone_aware_timestamps_keep_nanoseconds(tmp_path):
    expected = TIME * SECOND + 123_456_789
    table = pa.table(make_event(timestamp=pa.array([expected], pa.timestamp("ns", "Europe/Paris"))))
    pq.write_table(table, tmp_path / "log.parquet")
    assert read_events([tmp_path, table, table.to_pandas()], "Asia/Tokyo") == [("u", "i", expected)] * 3


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
class TestPartitionDirectories:
    def test_stored_column_overrides_partition_value(self, tmp_path, suffix):
        write_file(tmp_path / f"timestamp=2024-01-01/USER_ID=x/json=1/day=2/log.{suffix}", make_event(file_index=[5]))
        assert read_events(tmp_path, where="day = 2") == [("u", "i", TIME * SECOND)]

    def test_roles_are_read_from_url_decoded_partition_values(self, tmp_path, suffix):
        for user in ("007", "__HIVE_DEFAULT_PARTITION__", "a%2Fb%20c+d's"):
            write_file(tmp_path / f"user_id={user}/date=2024-01-02/log.{suffix}", {"item_id": ["i"]})
        midnight = (1_704_153_600 - TOKYO_OFFSET) * SECOND
        assert read_events(tmp_path, "Asia/Tokyo") == [("007", "i", midnight), ("a/b c+d's", "i", midnight)]

    def test_where_compares_partition_values_with_numbers_and_dates(self, tmp_path, suffix):
        for day, hour in [(1, 10), (2, 9), (2, 10), (2, "__HIVE_DEFAULT_PARTITION__")]:
            write_file(tmp_path / f"dt=2024-01-0{day}/hour={hour}/log.{suffix}", make_event(f"{day}-{hour}"))
        assert read_items(tmp_path, where="hour > 9 AND dt >= '2024-01-02'") == ["2-10"]


def test_parquet_partition_columns_are_typed_and_listed_as_text(tmp_path):
    write_file(tmp_path / "dt=2024-01-01/item_id=x/a.parquet", make_event("a"))
    write_file(tmp_path / "dt=2024-01-02/item_id=x/b.parquet", make_event("b"))
    write_file(tmp_path / "dt=__HIVE_DEFAULT_PARTITION__/item_id=x/c.parquet", make_event("c"))
    [source] = list_sources(tmp_path)
    assert source.partition_values == {"dt": ["2024-01-01", "2024-01-02", None]}
    assert read_items(tmp_path, where="dt > DATE '2024-01-01' AND year(dt) = 2024") == ["b"]


def test_stored_columns_override_partition_columns_with_higher_priority_names(tmp_path):
    write_file(tmp_path / "timestamp=2024-01-01/user_id=x/log.csv", {"customer": ["u"], "sku": ["i"], "ts": [TIME]})
    assert read_events(tmp_path) == [("u", "i", TIME * SECOND)]


def test_id_list_ignores_partition_directories(tmp_path):
    path = tmp_path / "item=all/day=1/ids.txt"
    path.parent.mkdir(parents=True)
    path.write_text("a\nb\n")
    assert read_item_ids(path, ReadOptions(), lambda _: False) == ["a", "b"]


def write_delta_table(location, **options):
    """Write a table whose current items are "b" and "c". Superseded files with the items "old" and "a" remain."""
    rows = create_log([("gone", "a", TIME), ("u", "b", TIME + 1), ("u", "c", TIME + 2)])
    rows = rows.append_column("shop", [["x", "x", "a b/%41"]])
    old_rows = rows.set_column(1, "item_id", [["old"] * 3])
    for table in (old_rows, rows):
        write_deltalake(location, table, mode="overwrite", partition_by=["shop"], **options)
    DeltaTable(location, **options).delete("user_id = 'gone'")


@pytest.fixture(scope="module")
def lake_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lake")
    write_delta_table(directory / "region=eu/table")
    write_file(directory / "region=us/log.csv", make_event("d", shop=["y"]))
    (directory / "link").symlink_to(directory / "region=eu/table/shop=x")
    return directory


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("region=eu/table", ["c", "b"]),
        ("", ["c", "b", "d"]),
        ("region=eu/table/shop=x", ["b"]),
        ("link", ["b"]),
        ("region=eu/table/*/*.parquet", ["c", "b"]),
        ("region=*/**/*.*", ["c", "b", "d"]),
    ],
)
def test_delta_table_yields_only_current_rows(lake_directory, monkeypatch, path, expected):
    monkeypatch.chdir(lake_directory)
    assert read_items(f"./{path}") == expected


def test_superseded_delta_file_is_rejected(lake_directory):
    superseded_file = next(
        file for file in lake_directory.glob("link/*.parquet") if "old" in str(pq.read_table(file)["item_id"])
    )
    with pytest.raises(UserError, match=r"inside the Delta table .* no file of its current version"):
        read_events(superseded_file)


def test_delta_partition_values_are_read_from_transaction_log(lake_directory):
    assert read_items(lake_directory, where="shop = 'a b/%41' AND region = 'eu'") == ["c"]


def test_delta_columns_have_their_declared_types_in_files_that_lack_them(tmp_path):
    columns = make_event(timestamp=pa.array([TIME * 10**6 + 5], UTC_TIMESTAMP_TYPE), _day=[date(2024, 1, 2)], hour=[10])
    columns["user_id"] = ["007"]
    write_deltalake(tmp_path, pa.table(columns), partition_by=["user_id", "timestamp", "_day", "hour"])
    evolved_table = pa.table(columns | {"item_id": ["j"], "rating": [1], "tags": [["new"]]})
    write_deltalake(tmp_path, evolved_table, mode="append", schema_mode="merge")
    where = "_day = DATE '2024-01-02' AND hour > 9 AND coalesce(rating, 5) > 3"
    assert read_events(tmp_path, "Asia/Tokyo", where=where) == [("007", "i", TIME * SECOND + 5000)]


def commit_delta_actions(table_directory, *actions):
    version = DeltaTable(table_directory).version() + 1
    (table_directory / f"_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def get_add_action(table_directory):
    actions = map(json.loads, (table_directory / f"_delta_log/{0:020}.json").read_text().splitlines())
    return next(action["add"] for action in actions if "add" in action)


def test_external_delta_file_with_naive_timestamps_is_read_as_utc(tmp_path):
    table, external_file = tmp_path / "table", tmp_path / "other dir/part.parquet"
    write_deltalake(table, pa.table(make_event("a", timestamp=pa.array([TIME * 10**6], UTC_TIMESTAMP_TYPE))))
    write_file(external_file, make_event("b", timestamp=pa.array([TIME * 10**6], pa.timestamp("us"))))
    commit_delta_actions(table, {"add": get_add_action(table) | {"path": external_file.as_uri()}})
    assert read_events(table, "Asia/Tokyo") == [("u", "b", TIME * SECOND), ("u", "a", TIME * SECOND)]


def test_deletion_vectors_are_rejected_only_when_present(tmp_path):
    write_deltalake(tmp_path, pa.table(make_event()), configuration={"delta.enableDeletionVectors": "true"})
    assert read_items(tmp_path) == ["i"]
    add_action = get_add_action(tmp_path)
    deletion_vector = {"storageType": "u", "pathOrInlineDv": "0" * 20, "offset": 1, "sizeInBytes": 34, "cardinality": 1}
    remove_action = {"path": add_action["path"], "dataChange": True, "deletionTimestamp": 1}
    commit_delta_actions(tmp_path, {"remove": remove_action}, {"add": add_action | {"deletionVector": deletion_vector}})
    with pytest.raises(UserError, match="has deletion vectors"):
        read_events(tmp_path)


def test_column_mapping_is_rejected(tmp_path):
    write_deltalake(tmp_path, pa.table(make_event()), configuration={"delta.columnMapping.mode": "name"})
    with pytest.raises(UserError, match="uses column mapping"):
        read_events(tmp_path)


def test_unknown_reader_feature_is_rejected(tmp_path):
    write_deltalake(tmp_path, pa.table(make_event()))
    features = {"readerFeatures": ["futureFeature"], "writerFeatures": ["futureFeature"]}
    commit_delta_actions(tmp_path, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features})
    with pytest.raises(UserError, match="futureFeature"):
        read_events(tmp_path)


def test_missing_deltalake_error_names_extra(lake_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(UserError, match=r"is a Delta table.*\[delta\]"):
        read_events(lake_directory)


@pytest.mark.slow
def test_delta_table_on_s3_matches_local_table(store, lake_directory, tmp_path):
    options = {"aws_endpoint_url": store.meta.endpoint_url, "aws_allow_http": "true", "aws_region": "us-east-1"}
    options |= {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}
    write_delta_table("s3://shop/lake/table", storage_options=options)
    assert read_items("s3://shop/lake") == ["c", "b"]
    assert read_items("s3://shop/lake/table/shop=x/*.parquet") == ["b"]
    remote, local = (
        chronorec.prepare(log, tmp_path / name).fingerprint
        for name, log in {"remote": "s3://shop/lake/table/", "local": lake_directory / "region=eu/table"}.items()
    )
    assert remote == local


@pytest.mark.parametrize("path", ["", "table", "table/data", "table/data/*.parquet"])
@pytest.mark.parametrize(
    ("marker", "name"), [("metadata/00001-ab.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")]
)
def test_iceberg_and_hudi_tables_are_rejected(tmp_path, path, marker, name):
    write_file(tmp_path / "table/data/part.parquet", make_event())
    (tmp_path / "table" / marker).parent.mkdir()
    (tmp_path / "table" / marker).touch()
    with pytest.raises(UserError, match=f"table is an Apache {name} table"):
        read_events(tmp_path / path)


def test_metadata_directory_alone_is_not_iceberg_table(tmp_path):
    write_file(tmp_path / "logs/log.parquet", make_event())
    write_file(tmp_path / "metadata/videos.metadata.json", {"title": ["Up"]})
    assert read_items(tmp_path / "logs") == ["i"]


def test_corrupt_parquet_page_error_names_file(tmp_path):
    path = tmp_path / "log.parquet"
    pq.write_table(pa.table({"user_id": range(100), "item_id": range(100), "timestamp": range(100)}), path)
    data = bytearray(path.read_bytes())
    data[4:40] = b"\xff" * 36
    path.write_bytes(data)
    with pytest.raises(UserError, match=r"log\.parquet cannot be read"):
        chronorec.prepare(path, tmp_path / "dataset")
