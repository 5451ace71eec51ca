"""Strictly typed records, and manifests of directories (datasets, runs, bundles)."""

import errno
import hashlib
import json
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import ClassVar, Self

import filelock
from pydantic import BaseModel, ConfigDict, ValidationError

from chronorec.events.errors import UserError, translate_resource_errors
from chronorec.events.storage.paths import StoragePath

MANIFEST = "manifest.json"
FINGERPRINT_LENGTH = 16
_MISSING_FILE_ERRORS = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_UNWRITABLE_ERRNOS = (
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.EEXIST,
    errno.ENOTDIR,
    errno.ENOENT,
    errno.ENAMETOOLONG,
)
_NO_HARD_LINK_ERRNOS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)
# Entries that a job may leave if it is killed before publishing its manifest.
_UNPUBLISHED_NAME_PATTERN = re.compile(rf"\.partial-.*|[0-9a-f]{{{FINGERPRINT_LENGTH}}}")


class InvalidManifestError(UserError):
    """A manifest is missing, damaged, or of another kind or format version."""


class Record(BaseModel):
    """Plain data that rejects unknown keys and survives a round trip through JSON."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Manifest(Record):
    """Describes the contents of a directory. Writing the manifest publishes the directory's files."""

    KIND: ClassVar[str]
    VERSION: ClassVar[int]

    @classmethod
    @translate_resource_errors()
    def read(cls, directory: StoragePath) -> Self:
        try:
            fields = json.loads((directory / MANIFEST).read_bytes())
            kind, version = fields.pop("kind"), fields.pop("format_version")
        except (*_MISSING_FILE_ERRORS, ValueError, KeyError, TypeError, AttributeError):
            problem = f"has no readable {MANIFEST}" if directory.exists() else "does not exist"
            if (directory / cls.KIND / MANIFEST).exists():
                problem += f". Did you mean {directory / cls.KIND}"
            raise InvalidManifestError(f"Expected a {cls.KIND}, but {directory} {problem}.") from None
        if kind != cls.KIND:
            raise InvalidManifestError(f"Expected a {cls.KIND}, but {directory} holds a {kind}.")
        if version != cls.VERSION:
            raise InvalidManifestError(
                f"{directory} is a {kind} of format version {version}, and this Chronorec reads version "
                f"{cls.VERSION}. Upgrade Chronorec."
            )
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise InvalidManifestError(f"{directory / MANIFEST} is damaged: {error}") from None

    @classmethod
    def read_existing(cls, directory: StoragePath) -> Self | None:
        """Return the manifest in `directory`, or None if it is available. Raise `UserError` for any other content."""
        if is_directory_available(directory):
            return None
        try:
            return cls.read(directory)
        except InvalidManifestError as error:
            raise create_occupied_error(directory, f"something else. {error}".rstrip(".")) from None

    def write(self, directory: StoragePath) -> None:
        write_text(directory / MANIFEST, self._serialize_json())

    def write_exclusively(self, directory: StoragePath) -> bool:
        """Write the manifest unless one exists. Return whether it was written."""
        return create_exclusively(directory / MANIFEST, self._serialize_json())

    def _serialize_json(self) -> str:
        return json.dumps({"kind": self.KIND, "format_version": self.VERSION, **self.model_dump(mode="json")}, indent=1)


def is_directory_available(directory: StoragePath) -> bool:
    return not directory.exists() or (
        directory.is_dir() and all(_UNPUBLISHED_NAME_PATTERN.fullmatch(entry.name) for entry in directory.iterdir())
    )


def create_occupied_error(path: StoragePath, content_description: str) -> UserError:
    return UserError(f"{path} already holds {content_description}. Nothing was overwritten: choose another --out.")


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path. Rename it to `path` on success; delete it on an exception."""
    temp_path = path.with_name(f".partial-{uuid.uuid4().hex}-{path.name}")
    try:
        yield temp_path
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)


def write_text(path: StoragePath, text: str) -> None:
    """Write `text` to `path` atomically."""
    # An object store's PUT is already atomic.
    with replace_atomically(path) if isinstance(path, Path) else nullcontext(path) as temp_path:
        temp_path.write_text(text)


def create_exclusively(path: StoragePath, text: str) -> bool:
    """Create `path` atomically, or return False if it exists. Exactly one of several concurrent callers succeeds."""
    try:
        if isinstance(path, Path):
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as temp_directory:
                Path(temp_directory, "new").write_text(text)
                _publish_exclusively(Path(temp_directory, "new"), path)
        else:
            path.fs.pipe_file(path.path, text.encode(), mode="create")
    except FileExistsError:
        return False
    return True


def _publish_exclusively(source: Path, target: Path) -> None:
    """Link or move `source` to `target`. Raise `FileExistsError` if `target` exists."""
    try:
        target.hardlink_to(source)
    except OSError as error:
        if error.errno not in _NO_HARD_LINK_ERRNOS:
            raise
        # SMB shares, such as Azure Files, have no hard links, and are often mounted without `flock` across clients.
        with filelock.SoftFileLease(target.with_name(f".partial-{target.name}.lease")):
            if target.exists():
                raise FileExistsError(target) from None
            source.replace(target)


@contextmanager
def create_staging_directory(output_directory: StoragePath) -> Iterator[Path]:
    """Yield a local temporary directory, inside `output_directory` if that is local.

    On failure, `output_directory` is left unchanged.
    """
    if not isinstance(output_directory, Path):
        with tempfile.TemporaryDirectory(prefix=".partial-") as temp_directory:
            yield Path(temp_directory)
        return
    staging_root = output_directory / f".partial-{uuid.uuid4().hex}"
    created_directories = [directory for directory in staging_root.parents if not directory.exists()]
    for lock_path in output_directory.glob(".partial-*/lock"):
        with suppress(OSError), filelock.FileLock(lock_path, blocking=False):  # a running job holds its lock
            shutil.rmtree(lock_path.parent)
    create_directory(staging_root / "files")
    try:
        with filelock.FileLock(staging_root / "lock"):
            yield staging_root / "files"
    finally:
        shutil.rmtree(staging_root, ignore_errors=True)
        with suppress(OSError):  # not empty, so something was published
            for directory in created_directories:
                directory.rmdir()


def create_directory(directory: StoragePath) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if error.errno not in _UNWRITABLE_ERRNOS:  # such as a full disk, or an unreachable network file system
            raise
        raise UserError(f"Cannot write to {directory}: {error.strerror or error}. Choose another --out.") from None


def store_version(staging_directory: Path, output_directory: StoragePath, manifest: Manifest, fingerprint: str) -> None:
    """Move the staged files to `output_directory / fingerprint`, overwriting existing files, which may be corrupt."""
    manifest.write(staging_directory)
    version_directory = output_directory / fingerprint
    if not isinstance(version_directory, Path):
        version_directory.fs.put(f"{staging_directory}/", version_directory.path, recursive=True)
        return
    for file in sorted(
        (path for path in staging_directory.rglob("*") if path.is_file()), key=lambda path: path.name == MANIFEST
    ):
        (version_directory / file.relative_to(staging_directory)).parent.mkdir(parents=True, exist_ok=True)
        file.replace(version_directory / file.relative_to(staging_directory))


def compute_fingerprint(*contents: object) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()[:FINGERPRINT_LENGTH]


def compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
