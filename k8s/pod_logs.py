"""Read a pod's log over any number of connections, yielding each line once."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from chronorec.k8s.api_errors import REQUEST_ERRORS, describe_error, is_temporary
from chronorec.k8s.manifests import CONTAINER_NAME

_TIMESTAMP = re.compile(rb"^\d{4}-\d\d-\d\dT\S+ ")
_TIMEOUT_SECONDS = (30, 300)  # connect, read; the read timeout detects a connection that a proxy dropped
_NO_LOG_STATUSES = (400, 404, 500)  # the container, the pod or the node is gone, as after an eviction
_MAX_FINAL_READS = 5
_RETRY_INTERVAL_SECONDS = 1


class PodLog:
    """A deduplicating log reader. Each connection replays the log, which the kubelet rotates at 10 MiB by default.

    A line is identified by its timestamp, text and occurrence number. An offset would not survive a rotation, and a
    start time would skip lines, since stdout and stderr are timestamped independently and interleave out of order.
    """

    def __init__(self, core_api: Any, pod_metadata: Any) -> None:
        self._core_api, self._pod = core_api, pod_metadata
        self._yielded_counts: Counter[int] = Counter()  # by the hash of the line
        self._unterminated_line, self._byte_count, self._is_finished = b"", 0, False

    def stream_new_lines(self) -> Iterator[bytes]:
        """Follow a running pod until the connection ends, whether by a timeout, a fault or the pod's exit."""
        try:
            yield from self._read_new_lines(follow=True)
        except REQUEST_ERRORS as error:
            if not is_temporary(error) and getattr(error, "status", None) not in _NO_LOG_STATUSES:
                raise

    def read_remaining_lines(self, verify_end: bool) -> Iterator[bytes]:
        """Yield the lines that have not been yielded yet. `verify_end` reads until two responses have equal length.

        The API server ends a response normally even if the kubelet's response was truncated.
        """
        if self._is_finished:
            return
        self._is_finished, previous_byte_count = True, None
        for attempt in range(1, _MAX_FINAL_READS + 1):
            try:
                yield from self._read_new_lines(follow=False)
            except REQUEST_ERRORS as error:
                if verify_end and is_temporary(error) and attempt < _MAX_FINAL_READS:
                    time.sleep(_RETRY_INTERVAL_SECONDS)
                    continue
                if getattr(error, "status", None) not in _NO_LOG_STATUSES:
                    raise
                yield f"[{self._pod.name} has no log: {describe_error(error)}]\n".encode()
                return
            if not verify_end or self._byte_count == previous_byte_count:
                break
            previous_byte_count = self._byte_count
        yield _TIMESTAMP.sub(b"", self._unterminated_line)

    def _read_new_lines(self, follow: bool) -> Iterator[bytes]:
        response = self._core_api.read_namespaced_pod_log(
            self._pod.name,
            self._pod.namespace,
            container=CONTAINER_NAME,
            follow=follow,
            timestamps=True,
            _preload_content=False,
            _request_timeout=_TIMEOUT_SECONDS,
        )
        read_counts: Counter[int] = Counter()
        self._unterminated_line, self._byte_count = b"", 0
        with closing(response):
            for line in response:
                self._byte_count += len(line)
                if not line.endswith(b"\n"):
                    self._unterminated_line = line
                    continue
                read_counts[key := hash(line)] += 1
                if read_counts[key] > self._yielded_counts[key]:
                    self._yielded_counts[key] += 1
                    yield _TIMESTAMP.sub(b"", line)
