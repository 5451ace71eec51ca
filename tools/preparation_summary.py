"""The text summary of `prepare`. It is outside `cli` because `run` also prints it, as progress on stderr."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chronorec.events.prepare.pipeline import PrepareResult


def describe_preparation(result: PrepareResult) -> str:
    columns = ", ".join(f"{role}: {name}" for role, name in result.columns.items())
    lines = [
        f"Prepared {result.dataset}: {result.events:,} events, {result.users:,} users, {result.items:,} items.",
        f"Stored {result.events_added:,} of {result.rows_read:,} rows ({columns}).",
    ]
    for reason, count in result.dropped.items():
        example = f", first: {result.examples[reason]}" if reason in result.examples else ""
        lines.append(f"  {count:,} {reason}{example}")
    if result.shuffled_ties:
        lines.append("Events with equal times were sorted by item id, so they are stored in a random order.")
    return "\n".join(lines)
