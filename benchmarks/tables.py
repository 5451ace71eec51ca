"""Generate the tables of docs/results.md from results.jsonl, each between `<!-- STUDY -->` and `<!-- end -->`."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from statistics import mean
from typing import Any

from studies import STUDIES, Experiment, list_experiments

RESULTS_PATH = Path(__file__).resolve().parent / "results.jsonl"
PAGE_PATH = RESULTS_PATH.parents[1] / "docs" / "results.md"

Results = Mapping[Experiment, Mapping[str, Any]]


def read_results() -> Results:
    lines = [json.loads(line) for line in RESULTS_PATH.read_text().splitlines()]
    return {Experiment(*map(line.pop, Experiment._fields)): line for line in lines}


def write_results(new_results: Results) -> None:
    """Merge `new_results` into results.jsonl, keeping the other experiments' results, and update the tables."""
    merged = {**read_results(), **new_results}
    results = {experiment: merged[experiment] for experiment in list_experiments() if experiment in merged}
    RESULTS_PATH.write_text(
        "".join(json.dumps(experiment._asdict() | dict(result)) + "\n" for experiment, result in results.items())
    )
    PAGE_PATH.write_text(insert_tables(PAGE_PATH.read_text(), results))


def insert_tables(page: str, results: Results) -> str:
    return re.sub(
        r"(<!-- (\S+) -->\n).*?(<!-- end -->)",
        lambda match: match[1] + format_table(match[2], results) + match[3],
        page,
        flags=re.S,
    )


def format_table(name: str, results: Results) -> str:
    study = STUDIES[name]
    columns = [(log, metric) for log in study.logs for metric in study.metrics]
    headings = [
        " ".join([log] * (len(study.logs) > 1) + [metric.upper()] * (len(study.metrics) > 1)) for log, metric in columns
    ]

    def select_runs(log: str, row: str | None = None) -> list[Mapping[str, Any]]:
        return [
            result
            for experiment, result in results.items()
            if (experiment.study, experiment.log) == (name, log) and row in (None, experiment.row)
        ]

    rows = [["", *headings], ["---"] * (len(columns) + 1)]
    rows += [[row, *(format_cell(select_runs(log, row), metric) for log, metric in columns)] for row in study.rows]
    if study.baseline and all(map(select_runs, study.logs)):
        scores = (f"{select_runs(log)[0]['baseline'][metric]:.4f}" for log, metric in columns)
        rows.append([select_runs(study.logs[0])[0]["baseline_name"].capitalize(), *scores])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def format_cell(runs: list[Mapping[str, Any]], metric: str) -> str:
    """Format the mean. The first metric adds its range over seeds, or for one seed half its 95% CI over users."""
    if not runs:
        return ""
    values, interval = [run["metrics"][metric] for run in runs], runs[0]["interval"]
    if metric != next(iter(runs[0]["metrics"])):
        return f"{mean(values):.4f}"
    if len(runs) > 1:
        return f"{mean(values):.4f} ({min(values):.4f} to {max(values):.4f})"
    return f"{values[0]:.4f}" + (f" ± {(interval[1] - interval[0]) / 2:.4f}" if interval else "")
