"""Distributed training of time-aware sequential recommenders."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from chronorec.events.errors import OperationalError, UserError, translate_resource_errors

if TYPE_CHECKING:
    from chronorec.serving.registry.client import load
    from chronorec.tools.commands.compare import compare
    from chronorec.tools.commands.datasets import inspect, prepare
    from chronorec.tools.commands.jobs import submit
    from chronorec.tools.commands.plan import plan
    from chronorec.tools.commands.promotion import promote, rollback
    from chronorec.tools.commands.recommend import recommend
    from chronorec.tools.commands.report import report
    from chronorec.tools.commands.runs import evaluate, export, run, train
    from chronorec.tools.commands.synth import synth
    from chronorec.tools.commands.tune import tune

__all__ = [
    "OperationalError",
    "UserError",
    "compare",
    "evaluate",
    "export",
    "inspect",
    "load",
    "plan",
    "prepare",
    "promote",
    "recommend",
    "report",
    "rollback",
    "run",
    "submit",
    "synth",
    "train",
    "tune",
]

_MODULE_BY_NAME = {
    "load": "serving.registry.client",
    "recommend": "tools.commands.recommend",
    "report": "tools.commands.report",
    **dict.fromkeys(["promote", "rollback"], "tools.commands.promotion"),
    "compare": "tools.commands.compare",
    "tune": "tools.commands.tune",
    "plan": "tools.commands.plan",
    "submit": "tools.commands.jobs",
    "synth": "tools.commands.synth",
    **dict.fromkeys(["inspect", "prepare"], "tools.commands.datasets"),
    **dict.fromkeys(["evaluate", "export", "run", "train"], "tools.commands.runs"),
}


def __getattr__(name: str) -> Any:
    """Import `name` on first access. Importing PyTorch takes seconds, and `prepare` and `--help` do not need it."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'chronorec' has no attribute '{name}'")
    return translate_resource_errors()(resolve_name(f"chronorec.{_MODULE_BY_NAME[name]}:{name}"))
