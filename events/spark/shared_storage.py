"""The storage that Spark's driver and executors share."""

import uuid
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from chronorec.events.storage.paths import StoragePath, remove_directory


class SharedStorage:
    """A temporary directory: under `output_directory` if that is on S3, otherwise under `local_temp_directory`."""

    def __init__(self, output_directory: StoragePath, local_temp_directory: Path) -> None:
        self._root = (
            local_temp_directory.absolute() if isinstance(output_directory, Path) else output_directory
        ) / f".partial-{uuid.uuid4().hex}"

    def create_directory(self) -> StoragePath:
        directory = self._root / uuid.uuid4().hex
        if isinstance(directory, Path):
            directory.mkdir(parents=True)
        return directory

    def share_file(self, file: StoragePath) -> StoragePath:
        """Return a path at which executors can read the driver's `file`, uploading it if needed."""
        if isinstance(self._root, Path) or not isinstance(file, Path):
            return file
        shared_path = self._root / f"{uuid.uuid4().hex}.parquet"
        self._root.fs.put_file(str(file), shared_path.path)
        return shared_path

    def fetch_files(self, directory: StoragePath, relative_paths: list[str], destination: Path) -> None:
        """Move `relative_paths` from `directory` to `destination`. Other files are from failed or speculative tasks."""
        targets = [destination / path for path in relative_paths]
        for parent in {destination, *(target.parent for target in targets)}:
            parent.mkdir(parents=True, exist_ok=True)
        if isinstance(directory, Path):
            for path, target in zip(relative_paths, targets, strict=True):
                (directory / path).rename(target)
        elif targets:
            directory.fs.get([f"{directory.path}/{path}" for path in relative_paths], list(map(str, targets)))

    def remove_temp_directory(self) -> None:
        remove_directory(self._root)

    def get_s3_options(self, paths: Iterable[StoragePath]) -> dict[str, Any] | None:
        """Return the `S3FileSystem` arguments that executors need for `paths`, or None if all are local."""
        return None if all(isinstance(path, Path) for path in paths) else self._s3_options

    @cached_property
    def _s3_options(self) -> dict[str, Any]:
        """The driver's endpoint, region and static keys. Role credentials expire, so executors resolve their own."""
        from botocore.config import Config
        from botocore.credentials import RefreshableCredentials
        from botocore.session import Session

        session = Session()
        configured_client = session.create_client("s3").meta
        default_client = session.create_client("s3", config=Config(ignore_configured_endpoint_urls=True)).meta
        options = {
            "endpoint_url": None
            if configured_client.endpoint_url == default_client.endpoint_url
            else configured_client.endpoint_url,
            "client_kwargs": {"region_name": configured_client.region_name},
        }
        if (credentials := session.get_credentials()) and not isinstance(credentials, RefreshableCredentials):
            options.update(key=credentials.access_key, secret=credentials.secret_key, token=credentials.token)
        return options
