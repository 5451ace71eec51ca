"""Get a Spark session, and translate the errors of Spark and its executors."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from py4j.protocol import Py4JError  # type: ignore
from pyspark.errors import PySparkException, PySparkRuntimeError
from pyspark.sql import SparkSession
from pyspark.sql.utils import is_remote

from chronorec.events.errors import OperationalError, UserError

_CONNECT_RETRY_COUNT = 4  # about 5 s. By default, a wrong SPARK_REMOTE is retried for 10 minutes
_EXCEPTION_LINE_PATTERN = re.compile(r"^[\s:]*(?:Caused by: )?((?:\w+\.)*\w*(?:Error|Exception)): (.+)", re.MULTILINE)
_ENVIRONMENT_ERROR_PATTERN = re.compile(
    r"(ModuleNotFoundError:|ImportError:|\[PYTHON_VERSION_MISMATCH|Cannot run program).*"
)
_MISSING_FILE_PATTERN = re.compile(r"FileNotFoundError|No files found")
_ACCESS_DENIED_PATTERN = re.compile(r"PermissionError|NoCredentialsError|Permission denied")
# DuckDB reports a file system's error as its own too, with that error's traceback as the message.
_CORRUPT_FILE_PATTERN = re.compile(
    r"(?:Invalid Error|Invalid Input Error|Conversion Error|duckdb\.Error): (?!Traceback)(.*)"
)


@contextmanager
def open_session() -> Iterator[SparkSession]:
    """Yield the active session, else one from `SPARK_REMOTE`, `spark-submit` or `MASTER`, else a local one."""
    with translate_spark_errors():
        try:
            session = SparkSession.active()
        except PySparkRuntimeError:
            session = _create_session()
    if is_remote() or "PYSPARK_PYTHON" in os.environ or not session.sparkContext.master.startswith("local"):
        yield session
        return
    # Local executors would run the `python3` on PATH, which lacks DuckDB unless this environment is activated.
    context = session.sparkContext
    previous_executable, context.pythonExec = context.pythonExec, sys.executable
    try:
        yield session
    finally:
        context.pythonExec = previous_executable


def _create_session() -> SparkSession:
    if not (remote_url := os.environ.get("SPARK_REMOTE")):
        return SparkSession.builder.config("spark.ui.showConsoleProgress", False).getOrCreate()
    if remote_url.startswith("local"):  # the server is a child process, and takes its interpreter from the environment
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        return SparkSession.builder.getOrCreate()
    session = SparkSession.builder.getOrCreate()  # unlike the import below, this names a missing package
    from pyspark.sql.connect.client.retries import DefaultPolicy

    policies = session.client.get_retry_policies()
    session.client.set_retry_policies([DefaultPolicy(max_retries=_CONNECT_RETRY_COUNT)])
    try:
        _ = session.version  # the first request
    except PySparkException:
        with suppress(PySparkException):
            session.stop()
        raise
    session.client.set_retry_policies(policies)
    return session


@contextmanager
def translate_spark_errors() -> Iterator[None]:
    try:
        yield
    except (PySparkException, Py4JError) as error:
        raise _classify_error(error) from None


def _classify_error(error: Exception) -> UserError | OperationalError:
    """Classify `error` by its text, since an executor's exception reaches the driver only as a traceback string."""
    text = str(error).partition("JVM stacktrace:")[0].partition("Driver stacktrace:")[0].strip()
    if "JAVA_GATEWAY_EXITED" in text:
        return UserError(
            "Spark's JVM did not start. Install Java 17 or later on PATH or in JAVA_HOME, and check MASTER."
        )
    if "PACKAGE_NOT_INSTALLED" in text or "UNSUPPORTED_PACKAGE_VERSION" in text:
        return UserError(f"{text.splitlines()[0]} From a checkout, run `pip install '.[spark]'`.")
    causes = [": ".join(groups) for groups in _EXCEPTION_LINE_PATTERN.findall(text)]
    cause = (causes[-1] if causes else (text or type(error).__name__).splitlines()[0]).rstrip(". ")
    if environment_match := _ENVIRONMENT_ERROR_PATTERN.search(text):
        return UserError(
            f"Spark's executors cannot run Chronorec's tasks ({environment_match[0]}). "
            "They need the driver's versions of Python and duckdb, with pyarrow and, for s3://, s3fs. "
            "PYSPARK_PYTHON names their interpreter."
        )
    if _MISSING_FILE_PATTERN.search(cause):
        return UserError(
            f"A Spark executor cannot find a file ({cause}). "
            "The log and --out must each be on s3:// or on a file system that the executors mount at the same path."
        )
    if _ACCESS_DENIED_PATTERN.search(cause):
        return OperationalError(
            f"A Spark executor is denied access ({cause}). Check the executors' credentials and permissions."
        )
    if corruption_match := _CORRUPT_FILE_PATTERN.search(cause):
        return UserError(f"A row group cannot be read ({corruption_match[1]}).")
    return OperationalError(
        f"Spark failed ({cause}). Check that its master (MASTER or SPARK_REMOTE) and executors are running "
        "and have enough memory, then run the same command again."
    )
