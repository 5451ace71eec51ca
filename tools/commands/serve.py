"""The `serve` command."""

from pathlib import Path

from chronorec.serving.http.server import DEFAULT_IDLE_TIMEOUT, ServeResult, ServerOptions, run_server


def serve(
    bundle: Path | str,
    *,
    rerank: Path | str | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    no_token: bool = False,
    poll: float = 10,
    idle_timeout: int = DEFAULT_IDLE_TIMEOUT,
) -> ServeResult:
    """Serve `bundle` over HTTP until interrupted, checking for a new version every `poll` seconds."""
    return run_server(bundle, rerank, ServerOptions(host, port, no_token, poll, idle_timeout))
