"""Classify the Kubernetes client's errors as rejected requests or temporary failures."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kubernetes.client import ApiException
from urllib3.exceptions import HTTPError

from chronorec.k8s.spec import ClusterUnavailableError, InvalidJobSpecError

REQUEST_ERRORS = (ApiException, HTTPError)


def is_temporary(error: Exception) -> bool:
    """Return whether a retry may succeed. The client reports a broken TLS connection as status 0."""
    return not isinstance(error, ApiException) or error.status in (0, 408, 429) or error.status >= 500


def describe_error(error: Exception) -> str:
    if isinstance(error, ApiException):
        with suppress(ValueError, TypeError, KeyError):
            return json.loads(error.body)["message"]
    return str(getattr(error, "reason", error))


@contextmanager
def translate_api_errors() -> Iterator[None]:
    try:
        yield
    except HTTPError as error:
        raise ClusterUnavailableError(f"The cluster cannot be reached: {describe_error(error)}") from None
    except ApiException as error:
        message = f"The Kubernetes API server returned an error: {describe_error(error)}."
        if is_temporary(error):
            raise ClusterUnavailableError(f"{message} Run the same command again later.") from None
        if error.status == 409:
            message += " Cancel it with `chronorec jobs cancel`, or choose another --name."
        elif error.status == 403 and re.search(r"cannot \w+ resource", message):  # RBAC, not a quota or admission rule
            message += (
                " Ask an administrator for the permissions in this version's k8s/examples/rbac/rbac.yaml: "
                "`kubectl apply -k k8s/examples/rbac` updates the example Role."
            )
        raise InvalidJobSpecError(message) from None
