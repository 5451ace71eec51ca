"""Configure uvicorn so that idle connections neither block requests nor exhaust file descriptors."""

import asyncio
import resource
from contextlib import suppress

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 10_000


def build_config(app: ASGIApp, idle_timeout: int) -> uvicorn.Config:
    """Return a uvicorn config that closes connections after `idle_timeout` seconds of inactivity.

    uvicorn's keep-alive timeout is insufficient: it starts only after a response, and the first byte of a request
    cancels it.
    """
    max_connections = min(_raise_descriptor_limit() // 2, MAX_CONNECTIONS)

    class IdleTimeoutProtocol(H11Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self.restart_timer()
            if len(timers) > max_connections:
                next(connection for connection in timers if connection.is_idle()).close_if_idle()

        def on_response_complete(self) -> None:
            if self.cancel_timer():  # otherwise the connection is already lost
                self.restart_timer()
            super().on_response_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self.cancel_timer()
            super().connection_lost(exc)

        def is_idle(self) -> bool:
            """Return whether the server is waiting for the client to send request headers or to read a response."""
            return self.cycle is None or self.cycle.response_complete or self.flow.write_paused

        def close_if_idle(self) -> None:
            if self.is_idle():
                self.cancel_timer()
                self.transport.abort()
            else:
                self.restart_timer()

        def restart_timer(self) -> None:
            timers[self] = self.loop.call_later(idle_timeout, self.close_if_idle)

        def cancel_timer(self) -> bool:
            if timer := timers.pop(self, None):
                timer.cancel()
            return timer is not None

    timers: dict[IdleTimeoutProtocol, asyncio.TimerHandle] = {}  # one per connection, longest idle first
    return uvicorn.Config(
        app,
        http=IdleTimeoutProtocol,
        ws="none",
        timeout_keep_alive=idle_timeout,
        backlog=max_connections // 8,  # asyncio accepts several backlogs before the first `connection_made`
        log_level="warning",
        server_header=False,
    )


def _raise_descriptor_limit() -> int:
    """Raise the soft limit on open files, often 1,024, to the hard limit. Return the resulting soft limit."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
