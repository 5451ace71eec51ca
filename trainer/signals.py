"""Handling of the signals that stop a job."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def list_stop_signals() -> list[signal.Signals]:
    """Return SIGINT, SIGTERM and, unless it is ignored (as under `nohup`), SIGHUP."""
    return [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)]


@contextmanager
def restore_handlers(*signals: signal.Signals) -> Iterator[list[signal.Signals]]:
    """Restore the handlers of `signals` on exit. Yield those that this thread can handle: none off the main thread."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {signal_number: signal.getsignal(signal_number) for signal_number in signals if is_main_thread}
    try:
        yield list(handlers)
    finally:
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)


@contextmanager
def catch_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that any stop signal sets, so that all ranks can stop together between two steps."""
    stop_requested = threading.Event()

    def handle_signal(signal_number: int, frame: object) -> None:
        if stop_requested.is_set() and signal_number == signal.SIGINT:  # a second Ctrl-C interrupts immediately
            raise KeyboardInterrupt
        stop_requested.set()

    with restore_handlers(*list_stop_signals()) as signals:
        for signal_number in signals:
            signal.signal(signal_number, handle_signal)
        yield stop_requested
