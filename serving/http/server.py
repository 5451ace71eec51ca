"""Bind the socket, start the model reloaders, and run the HTTP server."""

import ipaddress
import os
import socket
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

from chronorec.events.errors import UserError
from chronorec.events.storage.records import Record
from chronorec.serving.http.model_reloader import ModelReloader

# In seconds. It must exceed the proxy's idle timeout, or the proxy may send a request on a connection that is being
# closed. That timeout is 60 s in nginx and AWS load balancers, and 600 s in Google Cloud's.
DEFAULT_IDLE_TIMEOUT = 620


@dataclass(frozen=True)
class ServerOptions:
    host: str
    port: int
    no_token: bool
    poll_seconds: float
    idle_timeout: int


class ServeResult(Record):
    version: str


def run_server(bundle: Path | str, rerank: Path | str | None, options: ServerOptions) -> ServeResult:
    """Serve `bundle`, with the optional ranker `rerank`, until the process is interrupted."""
    host, port, poll_seconds, idle_timeout = options.host, options.port, options.poll_seconds, options.idle_timeout
    try:
        import uvicorn

        from chronorec.serving.http.app import build_app
        from chronorec.serving.http.connections import build_config
    except ImportError:
        raise UserError("serve needs the serve extra: from a checkout, run `pip install '.[serve]'`.") from None
    if not 0 < poll_seconds < threading.TIMEOUT_MAX:
        raise UserError(f"--poll ({poll_seconds}) must be above 0.")
    if not 0 < idle_timeout < threading.TIMEOUT_MAX:
        raise UserError(f"--idle-timeout ({idle_timeout}) must be above 0.")
    token = os.environ.get("CHRONOREC_TOKEN", "").strip()
    with _bind_socket(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if not (token or options.no_token or ipaddress.ip_address(address).is_loopback):
            raise UserError(
                f"--host ({host}) is not a loopback address. Set a bearer token in CHRONOREC_TOKEN, "
                "or disable authentication with --no-token."
            )
        model, ranker, stop_event = ModelReloader(bundle), ModelReloader(rerank) if rerank else None, threading.Event()
        for reloader in filter(None, (model, ranker)):
            threading.Thread(target=reloader.poll_source, args=(poll_seconds, stop_event), daemon=True).start()
        config = build_config(build_app(model, ranker, token), idle_timeout)
        listener.listen()
        print(f"Serving version {model.current.version} of {bundle} at http://{host}:{port}", file=sys.stderr)
        try:
            uvicorn.Server(config).run([listener])
        finally:
            stop_event.set()
    return ServeResult(version=model.current.version)


def _bind_socket(host: str, port: int) -> socket.socket:
    """Return a bound socket that is not listening yet, so that a port in use fails before the model is loaded."""
    try:
        family, socket_type, protocol, _, address = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, socket_type, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((address[0], port))
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port.") from None
    return listener
