"""Exceptions that are reported without a traceback."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import ClassVar, Self

_RESOURCE_ERROR_NAMES = ("IOException", "OutOfMemoryException", "OutOfMemoryError", "SafetensorError")
# Raised while reading a response body, after the request itself has succeeded.
_RESPONSE_BODY_ERROR_PATTERN = (
    r"^(?:(?:aiohttp|aiobotocore|botocore)\.\S+|ClientPayloadError|\w*ReadTimeoutError): (.*)"
)


class UserError(Exception):
    """Invalid input or options. The message names the cause and the remedy."""


class EmptySourceError(UserError):
    """A source file has no rows."""


class OperationalError(Exception):
    """A failure unrelated to the input, such as a full disk. Retrying the command may succeed."""


class StorageError(OperationalError):
    """A failed storage request. Callers must not treat the data as missing or corrupt, or delete it."""

    TEMPLATE: ClassVar[str]

    @classmethod
    def from_cause(cls, path: object, cause: object) -> Self:
        return cls(cls.TEMPLATE.format(path=path, cause=_describe_cause(cause)))


class AccessDeniedError(StorageError):
    TEMPLATE = "Access to {path} is denied ({cause}). Check the credentials, their permissions and the system clock."


class StorageUnavailableError(StorageError):
    TEMPLATE = "{path} is temporarily unavailable ({cause}). Run the same command again once it is reachable."


def find_storage_error(error: Exception) -> StorageError | None:
    """Return the `StorageError` that `error` wraps, if any. Matches text, since DuckDB keeps only the traceback."""
    text = f"{type(error).__module__}.{type(error).__name__}: {error}"
    for error_class in StorageError.__subclasses__():
        if match := re.search(rf"\b{error_class.__name__}: (.*)", text):
            return error_class(match[1])
    if match := re.search(_RESPONSE_BODY_ERROR_PATTERN, text, re.MULTILINE):
        return StorageUnavailableError.from_cause("The object store", match[1])
    return None


def is_missing_or_damaged(error: Exception) -> bool:
    """Return whether `error` indicates a missing or corrupt file. Arrow reports corruption as a plain `OSError`."""
    is_corrupt = type(error).__name__ == "ArrowInvalid" or (type(error) is OSError and error.errno is None)
    return is_corrupt or isinstance(error, FileNotFoundError)


@contextmanager
def translate_resource_errors() -> Iterator[None]:
    """Translate any library's storage and memory errors into `UserError` or `OperationalError`."""
    try:
        yield
    except (BrokenPipeError, UserError, OperationalError):
        raise
    except Exception as error:
        if classified_error := _classify_error(error):
            raise classified_error from None
        raise


def _classify_error(error: Exception) -> UserError | OperationalError | None:
    if storage_error := find_storage_error(error):
        return storage_error
    cause = _describe_cause(error)
    if isinstance(error, PermissionError | NotADirectoryError | IsADirectoryError | FileNotFoundError):
        return UserError(f"{cause}. Check that path and its permissions.")
    # Matched by class name, so that `--help` need not import DuckDB or PyTorch.
    if isinstance(error, OSError | MemoryError) or type(error).__name__ in _RESOURCE_ERROR_NAMES:
        return OperationalError(f"{cause}. Fix the cause, then run the same command again.")
    return None


def _describe_cause(cause: object) -> str:
    return (str(cause) or type(cause).__name__).splitlines()[0].rstrip(".")


def create_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> UserError:
    """Return the error for a `name` that is not in `valid_names`, suggesting the closest match."""
    valid_names = sorted(valid_names)
    close_matches = get_close_matches(name, valid_names, n=1, cutoff=0.5)
    remedy = f"Did you mean '{close_matches[0]}'?" if close_matches else f"Choose from: {', '.join(valid_names)}."
    return UserError(f"Unknown {kind} '{name}'. {remedy}")
