"""S3 through s3fs, with each failed request classified as missing, forbidden or temporary."""

import asyncio
import os
import random
import sys
import time
from typing import Any

from botocore import exceptions as boto_errors
from fsspec.asyn import sync_wrapper
from s3fs import S3FileSystem
from upath import UPath

from chronorec.events.errors import AccessDeniedError, StorageUnavailableError, UserError

_DEFAULT_RETRY_SECONDS = 120
_MAX_BACKOFF_SECONDS = 10
_RETRY_WARNING_DELAY_SECONDS = 5
# Retryable 4xx statuses. A conditional write gets 409 while another write to its key is in progress.
_TEMPORARY_STATUSES = {408, 409, 429}
_TEMPORARY_CODES = {"RequestTimeout", "BadDigest", "XAmzContentSHA256Mismatch"}
_FORBIDDEN_CODES = {"ExpiredToken", "InvalidToken", "TokenRefreshRequired", "AuthorizationHeaderMalformed"}
_CONNECTION_ERRORS = (boto_errors.ConnectionError, boto_errors.HTTPClientError, boto_errors.IncompleteReadError)


def create_s3_path(url: str) -> UPath:
    # No caches: listings must include other jobs' writes, and Parquet readers already size their reads.
    path = UPath(url, use_listings_cache=False, default_cache_type="none")
    # UPath's public API accepts a custom file system class only through process-wide registration.
    path._fs_cached = ObjectStore(**path.storage_options, config_kwargs={"retries": {"total_max_attempts": 1}})
    return path


class ObjectStore(S3FileSystem):
    """An S3 file system whose `StorageError`s are not `OSError`s, which fsspec listings treat as an empty directory."""

    async def _call_s3(self, method: str, *arguments: Any, **parameters: Any) -> Any:
        """Send one S3 request, retrying temporary errors with exponential backoff. All requests use this method."""
        url = f"s3://{parameters.get('Bucket')}/{parameters.get('Key', parameters.get('Prefix', ''))}"
        start_time, has_warned, backoff_seconds = time.monotonic(), False, 0.1
        while True:
            try:
                return await super()._call_s3(method, *arguments, **parameters)
            except Exception as error:
                classified_error = _classify_error(error, method, url)
            if method == "head_object" and isinstance(classified_error, AccessDeniedError):
                await self._confirm_key_exists(parameters["Bucket"], parameters["Key"])
            elapsed_seconds = time.monotonic() - start_time
            if not isinstance(classified_error, StorageUnavailableError) or elapsed_seconds >= get_retry_seconds():
                raise classified_error
            if elapsed_seconds >= _RETRY_WARNING_DELAY_SECONDS and not has_warned:
                print(f"{url} is unavailable. Retrying for up to {get_retry_seconds()} s.", file=sys.stderr)
                has_warned = True
            await asyncio.sleep(random.uniform(0.5, 1) * backoff_seconds)
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)

    call_s3 = sync_wrapper(_call_s3)  # called by open file objects

    async def _confirm_key_exists(self, bucket: str, key: str) -> None:
        """Raise `FileNotFoundError` unless a listing contains `key`.

        With permissions on a prefix only, HEAD returns 403 for a missing key. After this error, s3fs lists `key/`.
        """
        try:
            listing = await self._call_s3("list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1)
        except AccessDeniedError:
            listing = {}
        if not any(entry["Key"] == key for entry in listing.get("Contents", [])):
            raise FileNotFoundError(f"s3://{bucket}/{key}")

    async def _mkdir(self, path: str, *_: Any, **__: Any) -> None:
        """Do nothing, since prefixes need no creation. s3fs would probe the bucket, and create it on failure."""

    mkdir = sync_wrapper(_mkdir)

    async def _isfile(self, path: str) -> bool:
        """Propagate storage errors. fsspec returns False on any error, so an outage would drop a file from a log."""
        try:
            return (await self._info(path))["type"] == "file"
        except FileNotFoundError:
            return False


def get_retry_seconds() -> int:
    text = os.environ.get("CHRONOREC_STORAGE_RETRY_SECONDS", str(_DEFAULT_RETRY_SECONDS))
    if not text.isdecimal():
        raise UserError(f"CHRONOREC_STORAGE_RETRY_SECONDS ('{text}') must be a non-negative integer.")
    return int(text)


def _classify_error(error: Exception, method: str, url: str) -> Exception:
    """Classify an s3fs error: a botocore error or, if the server responded, an `OSError` caused by one."""
    if isinstance(error.__cause__, boto_errors.ClientError):
        return _classify_response(error.__cause__.response, method, url) or error
    if isinstance(error, boto_errors.ParamValidationError):
        return UserError(f"{url} is not a valid S3 path. Give s3://BUCKET/KEY.")
    is_setup_error = isinstance(error, boto_errors.BotoCoreError) and not isinstance(error, _CONNECTION_ERRORS)
    if is_setup_error or isinstance(error, boto_errors.SSLError | ValueError):  # credentials, profile or endpoint
        return AccessDeniedError.from_cause(url, error)
    return StorageUnavailableError.from_cause(url, error)


def _classify_response(response: dict[str, Any], method: str, url: str) -> Exception | None:
    code, status = response["Error"].get("Code"), response["ResponseMetadata"]["HTTPStatusCode"]
    description = f"{method}: {code}, {response['Error'].get('Message')}"
    if code == "NoSuchBucket":
        return UserError(f"The bucket of {url} does not exist. Correct its name, or create it.")
    if (status, method) == (412, "put_object"):  # s3fs detects a failed conditional write only by AWS's message
        return FileExistsError(url)
    # A response to HEAD has no body, so an expired token is a bare 400.
    if status in (401, 403) or code in _FORBIDDEN_CODES or (status, method) == (400, "head_object"):
        return AccessDeniedError.from_cause(url, description)
    if (status >= 500 and status != 501) or status in _TEMPORARY_STATUSES or code in _TEMPORARY_CODES:
        return StorageUnavailableError.from_cause(url, description)
    return None
