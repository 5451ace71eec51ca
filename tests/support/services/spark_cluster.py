"""A standalone Spark master and two workers on loopback."""

import json
import os
import sys
import sysconfig
from pathlib import Path

import pyspark

from support import find_free_port, wait_until

SPARK_HOME = Path(pyspark.__file__).parent
JAVA_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"  # short jobs do not amortize the optimizing JIT compiler
WORKER_COUNT = 2


class SparkCluster:
    """Its executors cannot import Chronorec, and their AWS_ENDPOINT_URL points to a closed port."""

    def __init__(self, jobs, directory):
        self.jobs, self.directory = jobs, directory
        master_port, self.connect_port = find_free_port(), find_free_port()
        self.url = f"spark://127.0.0.1:{master_port}"
        self._start_daemon("master.Master", "--port", master_port, ready_message="I have been elected leader")
        for index in range(WORKER_COUNT):
            options = ("--cores", 1, "--memory", "512m", "--work-dir", directory / f"worker-{index}", self.url)
            self._start_daemon("worker.Worker", *options, ready_message="Successfully registered with master")
        # Without `site`, the path file of the editable install is not read.
        self.python = directory / "python"
        self.python.write_text(
            f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{sysconfig.get_path("purelib")}" exec "{sys.executable}" -S "$@"\n'
        )
        self.python.chmod(0o755)
        (directory / "events").mkdir()

    def _start_daemon(self, name, *options, ready_message):
        job = self.jobs(
            *(SPARK_HOME / "bin/spark-class", f"org.apache.spark.deploy.{name}"),
            *("--host", "127.0.0.1", "--webui-port", 0, *options),
            environment={key: os.environ[key] for key in ("PATH", "JAVA_HOME") if key in os.environ},
            SPARK_HOME=str(SPARK_HOME),
            SPARK_LOCAL_IP="127.0.0.1",
            SPARK_LOCAL_DIRS=str(self.directory),
            SPARK_DAEMON_MEMORY="256m",
            SPARK_DAEMON_JAVA_OPTS=f"{JAVA_OPTIONS} -Dspark.master.rest.enabled=false",
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{find_free_port()}",
            AWS_ACCESS_KEY_ID="worker",
            AWS_SECRET_ACCESS_KEY="worker",
            AWS_EC2_METADATA_DISABLED="true",
        )
        wait_until(lambda: job.poll() is not None or ready_message in job.stderr_text)
        assert job.poll() is None, job.stderr_text

    def get_driver_options(self):
        """Return the Spark configuration of a driver that also serves Spark Connect."""
        return {
            "spark.master": self.url,
            "spark.driver.host": "127.0.0.1",
            "spark.driver.extraJavaOptions": JAVA_OPTIONS,
            "spark.executor.extraJavaOptions": JAVA_OPTIONS,
            "spark.executor.memory": "512m",
            "spark.scheduler.minRegisteredResourcesRatio": 1,
            "spark.scheduler.maxRegisteredResourcesWaitingTime": "120s",
            "spark.cores.max": WORKER_COUNT,
            "spark.locality.wait": 0,
            "spark.task.maxFailures": 2,
            "spark.sql.shuffle.partitions": 2,
            "spark.sql.warehouse.dir": str(self.directory / "warehouse"),
            "spark.ui.enabled": False,
            "spark.ui.showConsoleProgress": False,
            "spark.eventLog.enabled": True,
            "spark.eventLog.dir": (self.directory / "events").as_uri(),
            "spark.eventLog.compress": False,
            "spark.eventLog.rolling.enabled": False,
            "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
            "spark.connect.grpc.binding.address": "127.0.0.1",
            "spark.connect.grpc.binding.port": self.connect_port,
        }

    def read_event_log(self):
        """Return the event log, which Spark's UI and history server display."""
        (path,) = (self.directory / "events").glob("app-*")
        return path.read_text()

    def list_events(self, kind):
        events = map(json.loads, self.read_event_log().split("\n")[:-1])
        return [event for event in events if event["Event"].endswith(f"SparkListener{kind}")]

    def read_executor_logs(self):
        return "".join(path.read_text() for path in self.directory.glob("worker-*/app-*/*/std*"))
