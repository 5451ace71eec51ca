import importlib.util
import json
import os
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import duckdb
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import chronorec
from chronorec import UserError
from chronorec.events.errors import OperationalError
from chronorec.events.spark.tasks import ParquetWriter, RangeReader, RowRange
from support import find_free_port
from support.processes import CHRONOREC, JobLauncher

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("spark"),
    pytest.mark.filterwarnings("ignore:PySpark does not yet fully support pandas"),
]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    # Imported lazily, so that the quick tests can be collected without pyspark.
    from support.services.spark_cluster import SparkCluster

    directory = tmp_path_factory.mktemp("cluster")
    with closing(JobLauncher(directory)) as jobs:
        yield SparkCluster(jobs, directory)


@pytest.fixture(scope="module")
def spark(cluster, store):
    from pyspark.sql import SparkSession

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("PYSPARK_PYTHON", str(cluster.python))
        patch.delenv("PYTHONPATH")  # Spark Connect would pass it to the executors
        session = SparkSession.builder.config(map=cluster.get_driver_options()).getOrCreate()
    yield session
    session.stop()


@pytest.fixture(scope="module")
def log(shop_log):
    """A shuffled log with some invalid rows. Times are rounded down to hours, to produce many ties."""
    log = pd.read_csv(shop_log, dtype={"item_id": str}).sample(frac=1, random_state=0, ignore_index=True)
    log["timestamp"] -= log["timestamp"] % 3600
    log.loc[:3, "item_id"] = [None, "", "007", "两"]
    log.loc[4, "timestamp"] = -3600
    return log


@pytest.fixture(scope="module")
def small_log(log, store, tmp_path_factory):
    """The local path, the S3 URL and the DuckDB engine's fingerprint of a 2,000-row log."""
    path = tmp_path_factory.mktemp("small") / "log.parquet"
    log[:2000].to_parquet(path)
    store.upload_file(str(path), "shop", "spark/small.parquet")
    return path, "s3://shop/spark/small.parquet", chronorec.prepare(path, path.parent / "dataset").fingerprint


@pytest.fixture
def driver_directory(tmp_path, monkeypatch):
    """A path that resolves into `tmp_path` in this process only. It is also the driver's temporary directory."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "driver-only").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", "/proc/self/cwd/driver-only")
    return Path(tempfile.tempdir)


def prepare_on_both_engines(directory, *logs, **options):
    """Prepare the first log and append the others on each engine. Assert equal results, and return the last."""
    results = [
        [
            chronorec.prepare(log, f"{directory}/{engine}", engine=engine, append=True, **options).model_dump(
                exclude={"dataset"}
            )
            for log in logs
        ]
        for engine in ("duckdb", "spark")
    ]
    assert results[0] == results[1]
    return results[0][-1]


def list_temp_keys(store, prefix):
    entries = store.list_objects_v2(Bucket="shop", Prefix=f"{prefix}/.partial-").get("Contents", [])
    return [entry["Key"] for entry in entries]


def corrupt_row_group(path, index):
    offset = pq.read_metadata(path).row_group(index).column(1).data_page_offset
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 100)


def inject_fault_after_partitioning(monkeypatch, fault):
    """Call `fault` in each task that has written partitioned event files."""

    class FaultyWriter(ParquetWriter):
        def write_files(self, batches):
            for paths in super().write_files(batches):
                if self.partition:
                    fault()
                yield paths

    monkeypatch.setattr("chronorec.events.spark.engine.ParquetWriter", FaultyWriter)


def test_two_workers_prepare_and_append_on_s3_without_shared_disk(
    spark, cluster, store, log, driver_directory, monkeypatch
):
    assert spark.sparkContext.parallelize([0], 1).map(lambda _: importlib.util.find_spec("chronorec")).first() is None
    monkeypatch.setattr("chronorec.events.spark.engine.MIN_RANGE_ROW_COUNT", 2000)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret := "secret-of-the-driver")
    rows_by_file = {"a +b/0.parquet": log[:6000], "a +b/1.parquet": log[6000:9000], "later.parquet": log[8000:]}
    for name, rows in rows_by_file.items():
        body = rows.drop(columns="category").to_parquet(row_group_size=1000)
        store.put_object(Bucket="shop", Key=f"spark/logs/{name}", Body=body)
    log[["item_id", "category"]].dropna().drop_duplicates().to_csv(items := driver_directory / "items.csv", index=False)
    store.put_object(Bucket="shop", Key=(stale_key := "spark/sets/spark/.partial-killed/0.parquet"), Body=b"")
    initial_task_count = len(cluster.list_events("TaskEnd"))

    logs = ["s3://shop/spark/logs/a +b", "s3://shop/spark/logs/later.parquet"]
    options = {"items": items, "where": "timestamp % 7 <> 3", "min_events": 3}
    append_result = prepare_on_both_engines("s3://shop/spark/sets", *logs, **options)

    assert append_result["dropped"].keys() == {"not selected", "already stored", "below min-events"}
    tasks = [event["Task Info"] for event in cluster.list_events("TaskEnd")[initial_task_count:]]
    first_stage = tasks[:5]  # two files, in three ranges and in two
    assert sorted(task["Index"] for task in first_stage) == list(range(5))
    assert len({task["Executor ID"] for task in first_stage}) == 2
    assert list_temp_keys(store, "spark/sets/spark") == [stale_key]
    assert secret not in cluster.read_event_log() + cluster.read_executor_logs()


def test_all_time_types_match_duckdb_engine(spark, tmp_path):
    """The local times cover both daylight saving transitions: the skipped hour and the repeated hour."""
    days = [pd.date_range(day, periods=30, freq="10min", unit="ns") for day in ("2023-03-26", "2023-10-29")]
    times = pd.Series(days[0].append(days[1]))
    nanosecond_times = times + pd.Timedelta(123_456_789)
    columns = {
        "milliseconds": times.astype("int64") // 10**6,
        "floats": times.astype("int64") / 10**9 + 0.25,
        "microseconds": times.astype("datetime64[us]"),
        "nanoseconds": nanosecond_times,
        "zoned": nanosecond_times.dt.tz_localize("UTC"),
        "iso": times.dt.strftime("%Y-%m-%dT%H:%M:%S.123456789"),
        "pattern": times.dt.strftime("%d/%m/%Y %H:%M"),
    }
    (tmp_path / "log").mkdir()
    for name, column in columns.items():
        rows = pd.DataFrame({"user": name, "item": times.index % 7, "time": column, f"unused_{name}": nanosecond_times})
        rows.to_parquet(tmp_path / f"log/{name}.parquet")
    assert prepare_on_both_engines(tmp_path, tmp_path / "log", timezone="Europe/Berlin")["events"] == 60 * len(columns)


def test_int96_partition_directories_and_delta_tables_match_duckdb_engine(spark, log, tmp_path):
    from deltalake import DeltaTable, write_deltalake

    rows = log[5:3005].assign(timestamp=lambda rows: pd.to_datetime(rows["timestamp"], unit="s", utc=True))
    rows = rows.assign(category=rows["category"] % 3)
    spark.createDataFrame(pa.table(rows[:1500])).write.partitionBy("category").parquet((tmp_path / "hive").as_uri())
    assert "INT96" in str(pq.read_metadata(next(tmp_path.glob("hive/*/*.parquet"))).schema).upper()
    write_deltalake(tmp_path / "delta", pa.table(rows[1500:]), partition_by=["category"])
    DeltaTable(tmp_path / "delta").delete("user_id % 2 = 0")
    options = {"category": "category", "where": "category < 2", "timezone": "Asia/Tokyo"}
    result = prepare_on_both_engines(tmp_path, [tmp_path / "hive", tmp_path / "delta"], **options)
    expected = pd.concat([rows[:1500], rows[1500:].query("user_id % 2 == 1")]).query("category < 2")
    assert result["events_added"] == len(expected)
    assert chronorec.inspect(tmp_path / "spark").last_time == str(expected["timestamp"].max().tz_convert("Asia/Tokyo"))


def test_caller_session_does_not_affect_result_and_is_unchanged(spark, small_log, tmp_path):
    path, _, fingerprint = small_log
    spark.range(3).createTempView("users")
    settings = {"fs.defaultFS": "viewfs://none/", "spark.sql.session.timeZone": "Asia/Kolkata"}
    for name, value in settings.items():
        spark.conf.set(name, value)
    try:
        initial_settings = spark.conf.getAll
        assert chronorec.prepare(path, tmp_path / "out", engine="spark").fingerprint == fingerprint
        assert spark.conf.getAll == initial_settings
    finally:
        for name in settings:
            spark.conf.unset(name)
    assert [table.name for table in spark.catalog.listTables()] == ["users"] and spark.table("users").count() == 3
    assert spark.sparkContext._jsc.getPersistentRDDs().isEmpty()


def test_cli_uses_spark_remote(spark, cluster, small_log, jobs):
    _, url, fingerprint = small_log
    command = [*CHRONOREC, "prepare", url, "--out", "s3://shop/spark/remote", "--engine", "spark", "--json"]
    job = jobs(*command, SPARK_REMOTE=f"sc://127.0.0.1:{cluster.connect_port}").assert_exit_code(0)
    assert json.loads(job.output)["fingerprint"] == fingerprint
    plans = [event["physicalPlanDescription"] for event in cluster.list_events("SQLExecutionStart")]
    partition_plan = [plan for plan in plans if "write_files" in plan][-1]
    assert "In-memory table chronorec_source_0" in partition_plan  # uncached, Spark would broadcast the log


def test_spark_submit_with_local_master_needs_no_activated_environment(small_log, jobs, tmp_path):
    from support.services.spark_cluster import JAVA_OPTIONS, SPARK_HOME

    path, _, fingerprint = small_log
    (script := tmp_path / "job.py").write_text(
        "import sys, chronorec; print(chronorec.prepare(*sys.argv[1:], engine='spark').fingerprint)"
    )
    options = ["--master=local[1]", f"--driver-java-options={JAVA_OPTIONS}", "--conf=spark.ui.enabled=false"]
    options += [f"--conf=spark.pyspark.driver.python={sys.executable}", "--conf=spark.sql.shuffle.partitions=2"]
    command = [SPARK_HOME / "bin/spark-submit", *options, script, path, tmp_path / "out"]
    assert (
        fingerprint in jobs(*command, SPARK_HOME=str(SPARK_HOME), SPARK_LOCAL_IP="127.0.0.1").assert_exit_code(0).output
    )


def test_failed_job_leaves_no_objects_on_s3(spark, store, small_log, monkeypatch):
    inject_fault_after_partitioning(monkeypatch, lambda: os._exit(1))
    with pytest.raises(OperationalError, match=r"Spark failed \(.*\)\. Check") as exception_info:
        chronorec.prepare(small_log[1], "s3://shop/spark/failed", engine="spark")
    assert "\n" not in str(exception_info.value)
    assert store.list_objects_v2(Bucket="shop", Prefix="spark/failed")["KeyCount"] == 0


def test_executor_loss_duplicates_no_events(spark, small_log, tmp_path, monkeypatch):
    path, _, fingerprint = small_log
    marker = tmp_path / "killed"

    def kill_executor_once():
        if not marker.exists():
            marker.touch()
            next(parent for parent in psutil.Process().parents() if parent.name() == "java").kill()
            os._exit(1)

    inject_fault_after_partitioning(monkeypatch, kill_executor_once)
    assert chronorec.prepare(path, tmp_path / "out", engine="spark").fingerprint == fingerprint
    assert marker.exists()


def test_paths_not_mounted_on_executors_are_reported(spark, small_log, driver_directory, tmp_path):
    (private_log := driver_directory / "log.parquet").write_bytes(small_log[0].read_bytes())
    for log, output_directory in [(private_log, tmp_path / "out"), (small_log[0], driver_directory / "out")]:
        with pytest.raises(UserError, match=r"executor cannot find a file .*driver-only.* s3://"):
            chronorec.prepare(log, output_directory, engine="spark")


def test_duckdb_version_mismatch_is_rejected(spark, small_log, tmp_path, monkeypatch):
    monkeypatch.setattr("duckdb.__version__", "99.0.0")
    with pytest.raises(UserError, match=r"99\.0\.0 on the driver.*PYSPARK_PYTHON"):
        chronorec.prepare(small_log[0], tmp_path / "out", engine="spark")


def test_corrupt_row_group_raises_user_error(spark, log, tmp_path):
    log.assign(timestamp=pd.to_datetime(log["timestamp"], unit="s")).to_parquet(path := tmp_path / "log.parquet")
    corrupt_row_group(path, 0)
    with pytest.raises(UserError, match=r"log\.parquet: A row group cannot be read"):
        chronorec.prepare(path, tmp_path / "out", engine="spark")


def test_s3_outage_on_executor_raises_operational_error(spark, small_log, monkeypatch):
    options = {"endpoint_url": f"http://127.0.0.1:{find_free_port()}", "key": "testing", "secret": "testing"}
    options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
    monkeypatch.setattr("chronorec.events.spark.shared_storage.SharedStorage._s3_options", options)
    with pytest.raises(OperationalError, match="Could not connect"):
        chronorec.prepare(small_log[1], "s3://shop/spark/outage", engine="spark")


def test_task_skips_row_groups_before_its_range(tmp_path):
    pq.write_table(pa.table({"a": range(9000), "b": range(9000)}), path := tmp_path / "a.parquet", row_group_size=3000)
    corrupt_row_group(path, 0)
    row_range = RowRange(f"FROM '{path}'", offset=3000, row_count=3000, first_position=50_000)
    reader = RangeReader([row_range], "source", "SELECT b FROM source", "UTC", duckdb.__version__, None)
    table = pa.Table.from_batches(reader.read_ranges([pa.record_batch({"id": [0]})]))
    assert table.to_pydict() == {"b": list(range(3000, 6000)), "position": list(range(50_000, 53_000))}


def test_text_files_windows_and_subqueries_are_rejected(spark, shop_log, small_log, tmp_path):
    with pytest.raises(UserError, match="only Parquet"):
        chronorec.prepare(shop_log, tmp_path / "out", engine="spark")
    for where in ("count(*) OVER (PARTITION BY user_id) > 5", "timestamp > (SELECT avg(timestamp) FROM source)"):
        with pytest.raises(UserError, match="window or a subquery"):
            chronorec.prepare(small_log[0], tmp_path / "out", engine="spark", where=where)


@pytest.mark.parametrize(
    ("variable", "value", "exit_code", "message"),
    [("JAVA_HOME", "/nonexistent", 2, "Install Java 17"), ("SPARK_REMOTE", "sc://127.0.0.1:{}", 1, "Spark failed")],
)
def test_spark_startup_failure_prints_no_traceback(small_log, jobs, tmp_path, variable, value, exit_code, message):
    command = [*CHRONOREC, "prepare", small_log[0], "--out", tmp_path / "out", "--engine", "spark"]
    job = jobs(*command, **{variable: value.format(find_free_port())}).assert_exit_code(exit_code)
    assert message in job.stderr_text and "Traceback" not in job.stderr_text and not (tmp_path / "out").exists()
