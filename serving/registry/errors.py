"""Classify errors from MLflow and from its database or object store."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from chronorec.events.errors import OperationalError, UserError

TRACKING_STORE = ("MLflow's store", "MLFLOW_TRACKING_URI")
ARTIFACT_LOCATION = ("MLflow's artifact location", "CHRONOREC_ARTIFACT_LOCATION")

_MAX_CHAIN_LENGTH = 20  # causes may form a cycle
_INVALID_REQUEST_CODES = {"RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"}
_UNUSABLE_CODES = {
    *("SQLITE_CANTOPEN", "SQLITE_NOTADB", "SQLITE_CORRUPT", "SQLITE_READONLY", "SQLITE_READONLY_DIRECTORY"),
    *("ArgumentError", "NoSuchModuleError", "InvalidUrlException", "UnsupportedModelRegistryStoreURIException"),
    *("EACCES", "EPERM", "EROFS", "ENOTDIR", "EEXIST", "NoSuchBucket"),
}
_DENIED_CODES = {"UNAUTHENTICATED", "CUSTOMER_UNAUTHORIZED", "PERMISSION_DENIED", "NoCredentialsError", "401", "403"}
# Matched by message: database drivers have no portable codes for these, and MLflow reduces download errors to text.
_UNUSABLE_PATTERN = re.compile(r'out-of-date database schema|database "[^"]*" does not exist|Unknown database')
_DENIED_PATTERN = re.compile(
    r"authentication failed|no password supplied|permission denied for|access ?denied|\(403\)|40[13] Client Error",
    re.IGNORECASE,
)


def redact_credentials(error: BaseException | str) -> str:
    line = (str(error).strip() or type(error).__name__).splitlines()[0]
    line = re.sub(r"(?i)(password|pwd|token|signature|credential|sig)=[^&\s]*", r"\1=***", line)
    return re.sub(r"(?<=://)\S*@", "", line)[:300]


def classify_error(error: Exception, subject: tuple[str, str] = TRACKING_STORE) -> UserError | OperationalError:
    """Return a `UserError` for invalid input or configuration, and otherwise an `OperationalError`.

    `subject` is the name of the component that failed and the environment variable that configures it.
    """
    if isinstance(error, UserError | OperationalError):
        return error
    name, variable = subject
    chain = list(islice(_walk_causes(error), _MAX_CHAIN_LENGTH))
    codes = {str(code) for nested in chain for code in _get_codes(nested)}
    driver_error = next((nested.orig for nested in chain if hasattr(nested, "orig")), None)  # set by SQLAlchemy
    cause = redact_credentials(driver_error or error).rstrip(".")
    if isinstance(error, ModuleNotFoundError):
        if error.name in ("boto3", "botocore"):
            return UserError("s3:// artifacts need the s3 extra: from a checkout, run `pip install '.[s3]'`.")
        return UserError(f"{name} needs the Python module '{error.name}'. Install it, or change {variable}.")
    if codes & _UNUSABLE_CODES or _UNUSABLE_PATTERN.search(str(error)):
        return UserError(f"{name} cannot be used: {cause}. Correct that, or set {variable} to one that can.")
    if codes & _DENIED_CODES or _DENIED_PATTERN.search(str(error)):
        return OperationalError(f"{name} refused the credentials: {cause}. Renew them, or grant them access.")
    if getattr(error, "error_code", None) in _INVALID_REQUEST_CODES:
        return UserError(f"MLflow says: {cause}.")
    return OperationalError(f"{name} is unavailable: {cause}. This may be temporary.")


@contextmanager
def translate_errors(subject: tuple[str, str] = TRACKING_STORE) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise classify_error(error, subject) from None


def _walk_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _get_codes(error: BaseException) -> list[object]:
    """Return the class name of `error` and its library-specific error codes."""
    codes = [type(error).__name__, getattr(error, "error_code", None), getattr(error, "sqlite_errorname", None)]
    if isinstance(error, OSError) and error.filename:  # a firewall also causes EPERM, but without a filename
        codes.append(errno.errorcode.get(error.errno or 0))
    if isinstance(response := getattr(error, "response", None), dict):  # botocore's
        codes += [response.get("Error", {}).get("Code"), response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
    return codes
