"""List the current files of a Delta table from its transaction log."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.compute as pc

from chronorec.events.errors import AccessDeniedError, StorageUnavailableError, UserError
from chronorec.events.ingest.partitions import PartitionValues
from chronorec.events.storage.paths import StoragePath, resolve_path
from chronorec.events.storage.sql import get_first_line

_EXPORT_REMEDY = "Export the table to Parquet, or pass it to `chronorec.prepare` as an Arrow table."


@dataclass(frozen=True)
class DeltaFile:
    path: StoragePath
    partition_values: PartitionValues
    table_schema: pa.Schema  # includes partition columns and columns added later, which the file lacks


def list_delta_files(root: StoragePath) -> list[DeltaFile]:
    try:
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError
    except ImportError:
        raise UserError(
            f"{root} is a Delta table, which needs the delta extra: from a checkout, run `pip install '.[delta]'`."
        ) from None
    try:
        table = DeltaTable(str(root.absolute()), storage_options=None if isinstance(root, Path) else _get_s3_options())
        metadata, schema = table.metadata(), pa.schema(table.schema().to_arrow())
        actions = pa.table(table.get_add_actions(flatten=True))
    except DeltaError as error:
        raise UserError(
            f"The transaction log of the Delta table {root} cannot be read. {get_first_line(error)}"
        ) from None
    except OSError as error:
        if isinstance(root, Path) or isinstance(error, FileNotFoundError):
            raise
        error_class = (
            AccessDeniedError
            if re.search("privileges|authentication credentials", str(error))
            else StorageUnavailableError
        )
        raise error_class.from_cause(root, error) from None
    if (mode := metadata.configuration.get("delta.columnMapping.mode", "none")) != "none":
        raise UserError(
            f"The Delta table {root} uses column mapping (delta.columnMapping.mode = {mode}), "
            f"which is not supported. {_EXPORT_REMEDY}"
        )
    if not actions.num_rows:
        return []
    if "deletion_vector.cardinality" in actions.column_names and pc.sum(actions["deletion_vector.cardinality"]).as_py():
        raise UserError(
            f"The Delta table {root} has deletion vectors, which are not supported. "
            f"Run REORG TABLE ... APPLY (PURGE) to remove the deleted rows from its files. {_EXPORT_REMEDY}"
        )
    partition_values = {
        name: actions[f"partition.{name}"].cast(pa.string()).to_pylist() for name in metadata.partition_columns
    }
    return [
        DeltaFile(
            _resolve_data_file(root, uri), {name: column[index] for name, column in partition_values.items()}, schema
        )
        for index, uri in enumerate(actions["path"].to_pylist())
    ]


def _resolve_data_file(root: StoragePath, uri: str) -> StoragePath:
    """Return the path of a data file. `uri` is relative to `root`, except in a shallow clone."""
    parts = urlsplit(uri)
    if parts.scheme in ("", "file"):
        return root / unquote(parts.path)
    return resolve_path(unquote(re.sub("^s3a:", "s3:", uri)))


def _get_s3_options() -> dict[str, str]:
    """Return options for deltalake's S3 client: the endpoint, region and credentials that botocore resolves."""
    from botocore.session import Session

    from chronorec.events.storage.object_store import get_retry_seconds

    session = Session()
    credentials, client = session.get_credentials().get_frozen_credentials(), session.create_client("s3").meta
    is_aws = client.endpoint_url.endswith(".amazonaws.com") and ".vpce." not in client.endpoint_url
    options = {
        "aws_access_key_id": credentials.access_key,
        "aws_secret_access_key": credentials.secret_key,
        "aws_session_token": credentials.token,
        "aws_region": "us-east-1" if client.region_name == "aws-global" else client.region_name,
        "aws_endpoint_url": None if is_aws else client.endpoint_url,
        "retry_timeout": f"{get_retry_seconds()}s",
        "max_retries": "1000",
        "aws_allow_http": str(client.endpoint_url.startswith("http://")).lower(),
    }
    return {name: value for name, value in options.items() if value}
