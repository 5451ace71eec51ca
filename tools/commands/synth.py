"""The `synth` command."""

from pathlib import Path

from chronorec.events.synthetic import SynthResult, write_synthetic_log


def synth(
    out: Path | str, events: int = 200_000, users: int | None = None, items: int | None = None, seed: int = 0
) -> SynthResult:
    """Write a synthetic shop log as CSV (`.csv`, `.csv.gz`) or Parquet. Memory use is independent of `events`."""
    users = max(events // 40, 1) if users is None else users
    items = max(events // 50, 20) if items is None else items
    return write_synthetic_log(Path(out), events, users, items, seed)
