"""Checks that need Petastorm's old libraries. Run this script in Petastorm's environment, in an empty directory."""

import csv
import os
import sys
from pathlib import Path

import numpy as np
from petastorm import make_batch_reader
from petastorm.codecs import ScalarCodec
from petastorm.etl.dataset_metadata import materialize_dataset
from petastorm.unischema import Unischema, UnischemaField, dict_to_spark_row
from pyspark.sql import SparkSession
from pyspark.sql.types import LongType

import chronorec
from chronorec.events.dataset.reader import Dataset
from chronorec.events.prepare import buckets

COLUMNS = ["user_id", "item_id", "timestamp"]
os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable, MLFLOW_TRACKING_URI="")
log = chronorec.synth("shop.csv", events=12_000, users=400, items=301).log
buckets.ROW_GROUP_EVENTS = 500
prepared = chronorec.prepare(log, "dataset")

# A store that Petastorm wrote is valid input.
schema = Unischema("Log", [UnischemaField(name, np.int64, (), ScalarCodec(LongType()), False) for name in COLUMNS])
spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", False).getOrCreate()
store_uri = Path("store").absolute().as_uri()
rows = [dict_to_spark_row(schema, {name: int(row[name]) for name in COLUMNS}) for row in csv.DictReader(log.open())]
with materialize_dataset(spark, store_uri, schema):
    spark.createDataFrame(rows, schema.as_spark_schema()).write.parquet(store_uri)
spark.stop()
assert chronorec.prepare("store", "from-store").fingerprint == prepared.fingerprint

# Petastorm reads the prepared shards.
shards_uri = Path("dataset", prepared.fingerprint, "events").absolute().as_uri()
with make_batch_reader(shards_uri, reader_pool_type="dummy") as reader:
    times = np.concatenate([batch.time for batch in reader])
assert sorted(times) == sorted(np.concatenate([events.times for events in Dataset("dataset").groups]))

# Both readers yield the same training examples.
with_pyarrow, with_petastorm = (
    chronorec.train("dataset", name, settings={"data.reader": name, "train.max_epochs": 1})
    for name in ("pyarrow", "petastorm")
)
assert (with_pyarrow.targets, with_pyarrow.loss, with_pyarrow.validation) == (
    with_petastorm.targets,
    with_petastorm.loss,
    with_petastorm.validation,
)
