"""The bundle format: its file names and manifest. A bundle is self-contained and has no pickles."""

import hashlib
import os
from pathlib import Path
from typing import Literal

from chronorec.events.errors import UserError
from chronorec.events.schema import ReadOptions
from chronorec.events.storage.paths import StoragePath
from chronorec.events.storage.records import Manifest
from chronorec.models.base import Catalogue
from chronorec.models.registry import AnyModelConfig
from chronorec.serving.inference.policy import RankingPolicy

TOWER_FILENAME = "tower.safetensors"
USERS_FILENAME = "users.parquet"  # only for models with a table of users
TABLE_FILE_ROWS = 2**17


def get_table_filename(table: str, first_row: int) -> str:
    return f"table-{table}-{first_row // TABLE_FILE_ROWS:05}.safetensors"


def get_items_filename(shard: int) -> str:
    return f"items-{shard:05}.parquet"


def get_index_filename(shard: int) -> str:
    return f"index-{shard:05}.faiss"


class BundleManifest(Manifest):
    KIND = "bundle"
    VERSION = 1

    fingerprint: str  # also the name of the subdirectory that contains the files
    run: str
    weights: Literal["measured", "final"]  # "final" weights were also trained on the held-out events
    step: int
    dataset_fingerprint: str
    known_until: int  # events from this time on influenced neither the weights nor checkpoint selection
    score_from: int = 0  # a warm start may have trained the weights on held-out events before this time
    model: AnyModelConfig
    catalogue: Catalogue
    reading: ReadOptions
    policy: RankingPolicy
    shards: int
    index: str | None  # a Faiss factory string; None for a ranker
    search_effort: str
    index_recall: float | None
    checksums: dict[str, str]

    def read_verified_file(self, directory: StoragePath, name: str) -> bytes:
        """Return the contents of the bundle file `name`, after verifying its SHA-256 checksum."""
        path = directory / self.fingerprint / name
        try:
            data = path.read_bytes() if path.is_file() else None
        except PermissionError:
            if not isinstance(path, Path):
                raise
            raise UserError(
                f"{path} is not readable by uid {os.getuid()}. Have its owner run `chmod -R a+rX {directory}`, "
                "or export the bundle again with a umask that grants read access."
            ) from None
        if data is None or hashlib.sha256(data).hexdigest() != self.checksums.get(name):
            raise UserError(f"{path} is missing, damaged or from another model. Export the bundle again.")
        return data
