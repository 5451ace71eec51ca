"""The `promote` and `rollback` commands."""

from pathlib import Path

from chronorec.serving.bundle.index_builder import IndexOptions
from chronorec.trainer.promotion.aliases import PromoteResult, RollbackResult, promote_run, roll_back_alias
from chronorec.trainer.run.directory import Run


def promote(
    run: Path | str,
    name: str,
    *,
    alias: str = "champion",
    force: bool = False,
    index: str | None = None,
    shards: int | None = None,
) -> PromoteResult:
    """Register the run's bundle as a version of `name`. Move `alias` to it if the gate passes or `force` is set."""
    return promote_run(Run.open(run), name, alias, force, IndexOptions(index, shards))


def rollback(name: str, *, alias: str = "champion") -> RollbackResult:
    """Move `alias` of the registered model `name` back to its previous version."""
    return roll_back_alias(name, alias)
