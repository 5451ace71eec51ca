"""Poll a bundle or a registry alias, and keep its newest working version loaded."""

import sys
import threading
import time
from pathlib import Path

from chronorec.serving.recommender import Recommender
from chronorec.serving.registry.client import get_current_version, load
from chronorec.serving.registry.errors import redact_credentials

_RETRY_DELAY_POLLS = 6  # a version that failed to load is retried, since its download may have failed


class ModelReloader:
    """Hold the served `Recommender`. A request reads `current` once, so a swap does not affect it."""

    def __init__(self, source: Path | str) -> None:
        self.source, self.current = source, _load_and_warm_up(source)
        self.swap_count = self.failure_count = 0
        self._last_failure: tuple[str | None, float] = (None, 0.0)

    def poll_source(self, interval_seconds: float, stop: threading.Event) -> None:
        while not stop.wait(interval_seconds):
            latest_version = None
            try:
                latest_version, (failed_version, retry_at) = get_current_version(self.source), self._last_failure
                if latest_version != self.current.version and (
                    latest_version != failed_version or time.monotonic() > retry_at
                ):
                    self.current = _load_and_warm_up(self.source)
                    self.swap_count += 1
                    print(f"Now serving version {self.current.version} of {self.source}.", file=sys.stderr)
            except Exception as error:  # on any failure, keep serving the current version
                self.failure_count += 1
                self._last_failure = (latest_version, time.monotonic() + _RETRY_DELAY_POLLS * interval_seconds)
                print(f"Still serving version {self.current.version}: {redact_credentials(error)}", file=sys.stderr)


def _load_and_warm_up(source: Path | str) -> Recommender:
    """Load `source` and run test requests, which validate it and initialize its lazy state."""
    recommender = load(source)
    (item,) = recommender.bundle.items.get_ids(recommender.bundle.rows_by_popularity[:1]).to_pylist()
    recommender.recommend([{"item_id": item, "timestamp": int(time.time())}], top=1, allow=[item])
    if recommender.bundle.retrieval:
        recommender.recommend([{"item_id": item, "timestamp": int(time.time())}])
    return recommender
