"""Print the progress of a long `prepare` to stderr at a fixed interval."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import duckdb

REPORT_INTERVAL_SECONDS = 5.0


@dataclass
class ProgressReporter:
    stage: str = "starting"
    completed_fraction: float | None = None  # of the current stage; None uses DuckDB's estimate for the running query

    def set_stage(self, stage: str, completed_fraction: float | None = None) -> None:
        self.stage, self.completed_fraction = stage, completed_fraction


@contextmanager
def report_progress(db: duckdb.DuckDBPyConnection) -> Iterator[ProgressReporter]:
    db.execute("SET enable_progress_bar = true; SET enable_progress_bar_print = false")
    progress, stop_event = ProgressReporter(), threading.Event()

    def print_progress() -> None:
        while not stop_event.wait(REPORT_INTERVAL_SECONDS):
            percent = db.query_progress() if progress.completed_fraction is None else 100 * progress.completed_fraction
            print(f"Preparing: {progress.stage}" + (f", {percent:.0f}%" if percent >= 0 else ""), file=sys.stderr)

    thread = threading.Thread(target=print_progress)
    thread.start()
    try:
        yield progress
    finally:
        stop_event.set()
        thread.join()
