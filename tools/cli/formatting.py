"""Format result records as text. `--json` prints the same records without this module."""

from __future__ import annotations

import csv
import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chronorec.events.dataset.summary import DatasetSummary, UserEvents
    from chronorec.events.storage.records import Record
    from chronorec.events.synthetic import SynthResult
    from chronorec.serving.bundle.writer import ExportResult
    from chronorec.serving.http.server import ServeResult
    from chronorec.serving.pipeline.explanation import BestTimesResult, Explanation
    from chronorec.serving.pipeline.output_writer import RecommendResult
    from chronorec.tools.commands.jobs import SubmitResult
    from chronorec.tools.commands.runs import RunResult
    from chronorec.tools.diagnostics.runner import DoctorResult
    from chronorec.tools.report.builder import ReportResult
    from chronorec.trainer.planning import Plan
    from chronorec.trainer.promotion.aliases import PromoteResult, RollbackResult
    from chronorec.trainer.run.schedule import TrainResult
    from chronorec.trainer.run_evaluation import EvaluateResult
    from chronorec.trainer.tuning.comparison import CompareResult
    from chronorec.trainer.tuning.tuner import TuneResult

_SEEN_RULE_LABELS = {"drop": "seen items dropped", "keep": "seen items kept"}


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _format_drop_counts(dropped: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())


def describe_inspection(result: DatasetSummary | UserEvents) -> str:
    fields = result.model_dump()
    if "user" in fields:
        text = io.StringIO()
        rows = zip(fields["items"], fields["times"], fields["dates"], strict=True)
        csv.writer(text, lineterminator="\n").writerows([("item_id", "timestamp", "date"), *rows])
        return text.getvalue().removesuffix("\n")
    return format_table(
        [
            (key.replace("_", " "), _format_value(value, "share" in key))
            for key, value in fields.items()
            if value is not None
        ]
    )


def _format_value(value: object, is_share: bool) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}: {_format_value(part, is_share)}" for name, part in value.items())
    if isinstance(value, list):
        return " ".join(f"{100 * share:.0f}" for share in value) + " (%)"
    if isinstance(value, float):
        return f"{value:.1%}" if is_share else f"{value:,.1f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def describe_training(result: TrainResult) -> str:
    if not result.steps:
        return f"Fitted {result.model} into {result.run}."
    validation_text = "".join(
        f", with validation {name} {value:.4f} ({result.protocol} protocol)"
        for name, value in result.validation.items()
    )
    return (
        f"Trained {result.model} into {result.run}: {result.epochs:.1f} epochs at "
        f"{result.targets_per_second:,.0f} targets/s (world size {result.world_size}, {result.tables} tables"
        f"{', static shapes' * result.static_shapes}{', bf16' * (result.precision == 'bf16')}).\n"
        f"Kept step {result.measured_step:,} of {result.steps:,}{validation_text}."
    )


def describe_evaluation(result: EvaluateResult) -> str:
    rows = [("", result.model, "95% interval", result.baseline_name)]
    for name in sorted(result.metrics, key=lambda name: ("/" in name, int(name.partition("@")[2] or 0))):
        interval = "{:.4f}-{:.4f}".format(*result.intervals[name]) if name in result.intervals else ""
        rows.append((name, f"{result.metrics[name]:.4f}", interval, f"{result.baseline[name]:.4f}"))
    sample = f" (a sample of {result.sampled_user_share:.1%})" if result.sampled_user_share < 1 else ""
    diversity = f", diversity {result.diversity:g}" if result.diversity else ""
    exception_counts = {
        "Not scored for lack of an idle hour": result.unposed_cases,
        "Short of items": result.short_lists,
    }
    remarks = "".join(f" {remark}: {cases:,} cases." for remark, cases in exception_counts.items() if cases)
    return (
        f"Protocol: {result.protocol} (against {result.candidates}{diversity}), {result.part} part.\n"
        f"Split: {result.split}; {_SEEN_RULE_LABELS[result.seen]} "
        f"({result.repeat_share:.0%} of training events are repeats).\n"
        f"{format_table(rows)}\n"
        f"{result.cases:,} cases of {result.users:,} users{sample}. Not scored for lack of a known history: "
        f"{result.no_history_share:.1%}.\n"
        f"Untrained targets, which are misses: {result.untrained_target_share:.1%}.{remarks}"
    )


def describe_comparison(result: CompareResult) -> str:
    rows = [("", result.metric, "95% interval", "training")]
    for entry in result.ranking:
        interval = "{:.4f}-{:.4f}".format(*entry.interval) if entry.interval else ""
        rows.append((entry.name, f"{entry.score:.4f}", interval, f"{entry.training_seconds:,.0f} s"))
    rows.append((result.baseline_name, f"{result.baseline[result.metric]:.4f}", "", ""))
    heading = f"Protocol: {result.protocol}, {result.part} part, {result.cases:,} cases."
    return f"{heading}\n{format_table(rows)}\nWrote {result.report}."


def describe_tuning(result: TuneResult) -> str:
    setting_rows = [
        (key, f"{value:.3g}" if isinstance(value, float) else str(value)) for key, value in result.settings.items()
    ]
    initial_score = "" if result.first_score is None else f", from {result.first_score:.4f}"
    return (
        f"Tuned {result.model} in {result.trials:,} trials ({result.pruned:,} pruned) and {result.seconds:,.0f} s: "
        f"validation {result.metric} {result.score:.4f}{initial_score} ({result.protocol} protocol).\n"
        f"{format_table(setting_rows)}\nTrain it with --recipe {result.recipe}"
    )


def describe_export(result: ExportResult) -> str:
    index = "no index, as it is a ranker"
    if result.index_recall is not None:
        kind = " with ".join(filter(None, [result.index, result.search_effort]))
        index = f"{result.shards} x {kind} index, recall against exact search: {result.index_recall:.3f}"
        index += " (no more effort brings this kind of index to 0.95)" * (result.index_recall < 0.95)
    lines = [f"Exported {result.bundle}: {result.items:,} items, {index}."]
    if result.weights == "final":
        lines.append("Its weights have also learnt the held-out events. The run's metrics date from before that.")
    return "\n".join(lines)


def describe_run(result: RunResult) -> str:
    evaluation = "Not evaluated: the split holds out no case with a known history."
    if result.evaluated:
        evaluation = describe_evaluation(result.evaluated)
    artifacts = f"{describe_export(result.exported)}\nWrote {result.report}."
    return "\n\n".join([describe_training(result.trained), evaluation, artifacts])


def describe_recommendations(result: RecommendResult) -> str:
    destination = f" in {result.out}" if result.out else ""
    lines = [f"Recommended to {result.users:,} users{destination}, {_SEEN_RULE_LABELS[result.seen]}."]
    if result.dropped:
        lines.append(f"History rows dropped: {_format_drop_counts(result.dropped)}.")
    for option, count in result.unknown_ids.items():
        lines.append(f"{count:,} ids of --{option} match no item that the model knows.")
    if result.users_without_history:
        lines.append(
            f"{result.users_without_history:,} users had no known item, and got recently popular items without scores."
        )
    return "\n".join(lines)


def describe_explanation(result: Explanation) -> str:
    lines = []
    for number, interest in enumerate(result.interests, 1):
        history_ids, retrieved_ids = (
            ", ".join(item.item_id for item in items) for items in (interest.history, interest.retrieves)
        )
        lines += [
            f"Interest {number} of user {result.user_id}",
            f"  history:   {history_ids or '-'}",
            f"  retrieves: {retrieved_ids}",
        ]
    return "\n".join(lines)


def describe_best_times(result: BestTimesResult) -> str:
    return format_table(
        [("time", "weekday", "score"), *((entry.time, entry.weekday, f"{entry.score:.4f}") for entry in result.moments)]
    )


def describe_promotion(result: PromoteResult) -> str:
    rows = [
        (
            f"  against {rival}",
            f"{comparison.rival:.4f}",
            f"difference {comparison.candidate - comparison.rival:+.4f}",
            "95% interval {:+.4f} to {:+.4f}".format(*comparison.interval),
        )
        for rival, comparison in result.gate.comparisons.items()
    ]
    score_lines = [
        f"Test {result.gate.metric}: {comparison.candidate:.4f}"
        for comparison in list(result.gate.comparisons.values())[:1]
    ]
    outcome = f"models:/{result.name}@{result.alias} is now version {result.version}" + ", by force" * result.forced
    if not result.promoted:
        outcome = f"Not promoted. {result.alias} " + (
            f"stays at version {result.previous}" if result.previous else "is not set"
        )
    lines = [
        f"Registered version {result.version} of {result.name}.",
        *score_lines,
        format_table(rows),
        result.gate.reason,
        f"{outcome}.",
    ]
    return "\n".join(filter(None, lines))


def describe_rollback(result: RollbackResult) -> str:
    return f"models:/{result.name}@{result.alias} is version {result.version} again, instead of {result.replaced}."


def describe_shutdown(result: ServeResult) -> str:
    return f"Stopped serving version {result.version}."


def describe_report(result: ReportResult) -> str:
    return f"Wrote {result.report}."


def describe_listing(listing: Record) -> str:
    (entries,) = listing.model_dump().values()
    return format_table([list(entries[0]), *(list(entry.values()) for entry in entries)]) if entries else "No entries."


def describe_submission(job: SubmitResult) -> str:
    if not job.submitted:
        return job.yaml.removesuffix("\n")
    return f"Submitted {job.name}. Follow it with: chronorec jobs logs {job.name} --namespace {job.namespace} --follow"


def describe_plan(plan: Plan) -> str:
    rows = [("table", "rows", "sharding", "in", "shards", "largest")]
    rows += [
        (
            table.name,
            f"{table.rows:,}",
            table.sharding,
            table.memory,
            str(table.shards),
            "{:,} x {}".format(*table.largest_shard),
        )
        for table in plan.tables
    ]
    totals = {
        "Per device, excluding activations": plan.device_bytes,
        "Host memory per process": plan.host_bytes,
        "Maximum sent per rank and step": plan.exchanged_bytes,
    }
    lines = [
        f"{title}: {_format_bytes(sum(parts.values()))}"
        + "".join(f"\n  {name}: {_format_bytes(size)}" for name, size in parts.items() if size)
        for title, parts in totals.items()
    ]
    title = f"Estimates for {plan.model} on {plan.world_size} x {plan.device}, {plan.batch_size:,} windows per step."
    return "\n".join([title, format_table(rows), *lines])


def _format_bytes(size: int) -> str:
    power = min(max((size.bit_length() - 1) // 10, 1), 4)
    return f"{size / 1024**power:,.1f} {' KMGT'[power]}iB"


def describe_diagnosis(result: DoctorResult) -> str:
    return format_table(
        [(check.status, check.name, ". ".join(filter(None, [check.detail, check.remedy]))) for check in result.checks]
    )


def describe_synthesis(result: SynthResult) -> str:
    return f"Wrote {result.log}: {result.events:,} events of {result.users:,} users, from {result.items:,} items."
