"""The closing text of `demo`: at most 24 lines of 100 columns, written for a first-time user."""

from __future__ import annotations

import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from chronorec.tools.cli.formatting import format_table

if TYPE_CHECKING:
    from chronorec.tools.commands.runs import DemoResult

_METRIC_DEFINITIONS = {
    "ndcg": "1 if the user's next item ranks first, less further down, 0 outside the top {cutoff}",
    "hr": "how often the user's next item is in the top {cutoff}",
    "recall": "the share of the user's next items that are in the top {cutoff}",
    "gauc": "how often the user's next item outscores another item, averaged over users",
}


def describe_demo(result: DemoResult) -> str:
    prepared, trained = result.prepared, result.trained
    duration = f" for {trained.epochs:.0f} epochs" if trained.epochs > 1.5 else ""
    heading = (
        f"Trained the model {trained.model}{duration} to predict each user's next item.\n"
        f"Data: a synthetic shop log of {prepared.events:,} events, {prepared.users:,} users and "
        f"{prepared.items:,} items."
    )
    return "\n\n".join([heading, _describe_quality(result), _describe_files(result), _describe_next_steps(result)])


def _describe_quality(result: DemoResult) -> str:
    if not (evaluated := result.evaluated):
        return "Not evaluated: the split holds out no case with a known history."
    metric = result.selection_metric
    metric_family, _, cutoff = metric.partition("@")
    score, baseline_score = evaluated.metrics[metric], evaluated.baseline[metric]
    ratio = f"({score / baseline_score:.1f} times the baseline)" if baseline_score else ""
    rows = [
        (f"  {evaluated.model}", f"{score:.4f}", ratio),
        (f"  {evaluated.baseline_name}", f"{baseline_score:.4f}", "(a baseline that recommends popular items)"),
    ]
    return (
        f"{metric} on {evaluated.cases:,} held-out {evaluated.part} cases (higher is better):\n{format_table(rows)}\n"
        f"{metric} is {_METRIC_DEFINITIONS[metric_family].format(cutoff=cutoff)}."
    )


def _describe_files(result: DemoResult) -> str:
    descriptions = {
        result.report: "learning curves and all metrics; open it in a browser",
        result.exported.bundle: "the model, exported for serving",
        result.trained.run: "checkpoints and settings",
        result.prepared.dataset: "the prepared events",
        result.history: "a few users' events, as an example of a log",
    }
    return "Files:\n" + format_table([(f"  {path}", description) for path, description in descriptions.items()])


def _describe_next_steps(result: DemoResult) -> str:
    setup_commands, program = _find_invocation()
    bundle, history, dataset = (
        shlex.quote(str(path)) for path in (result.exported.bundle, result.history, result.prepared.dataset)
    )
    is_retriever = result.exported.index is not None  # a ranker cannot recommend on its own
    commands = [
        *setup_commands,
        *[f"{program} recommend {bundle} --history {history} --top 3"] * is_retriever,
        f"{program} compare {dataset} --models chrono sasrec --recipe quick",
    ]
    lines = ["Next, get recommendations, and compare two models:" if is_retriever else "Next, compare two models:"]
    lines += [f"  {command}" for command in commands]
    return "\n".join([*lines, f"To train on your own log: {program} run YOUR_LOG.csv --out out"])


def _find_invocation() -> tuple[list[str], str]:
    """Return the shell commands that put this installation on PATH, if any are needed, and the program to type."""
    bin_directory = Path(sys.executable).parent
    program, activate_script = bin_directory / "chronorec", bin_directory / "activate"
    if (program_on_path := shutil.which("chronorec")) and Path(program_on_path).resolve() == program.resolve():
        return [], "chronorec"
    if not (program.exists() and activate_script.exists()):
        return [], f"{shlex.quote(sys.executable)} -m chronorec"
    if activate_script.is_relative_to(Path.cwd()):
        activate_script = activate_script.relative_to(Path.cwd())
    return [f"source {shlex.quote(str(activate_script))}"], "chronorec"
