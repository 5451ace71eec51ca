"""The command line. A command's module is imported only when it runs, which keeps `--help` fast."""

import os
import sys
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pkgutil import resolve_name
from typing import Any

from chronorec.events.errors import OperationalError, UserError, translate_resource_errors
from chronorec.tools.cli import formatting, options
from chronorec.tools.cli.demo_summary import describe_demo
from chronorec.tools.preparation_summary import describe_preparation

_EXIT_FAILURE, _EXIT_USER_ERROR, _EXIT_INTERRUPTED, _EXIT_BROKEN_PIPE = 1, 2, 130, 141


def build_parser() -> ArgumentParser:
    parser = ArgumentParser("chronorec", description="Train time-aware sequential recommenders on an event log.")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)

    def add_command(
        function: str,
        summary: str,
        add_arguments: Callable[[ArgumentParser], None] | None,
        describe: Callable[..., str],
    ) -> None:
        """Add the subcommand for `function`, given as MODULE:NAME. `describe` formats its result as text."""
        # Omitted options are not passed, so each default is defined only in the function's signature.
        subparser = subparsers.add_parser(
            function.partition(":")[2],
            help=summary,
            description=summary,
            argument_default=SUPPRESS,
            allow_abbrev=False,
        )
        subparser.set_defaults(function=f"chronorec.tools.commands.{function}", describe=describe)
        if add_arguments:
            add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", default=False, help="print the result as one JSON object")

    add_command(
        "runs:demo", "run the whole pipeline on a synthetic shop log", options.add_demo_arguments, describe_demo
    )
    add_command("runs:run", "prepare, train, evaluate and export", options.add_run_arguments, formatting.describe_run)
    add_command("datasets:prepare", "convert a log to a dataset", options.add_prepare_arguments, describe_preparation)
    add_command(
        "datasets:inspect", "summarise a dataset", options.add_inspect_arguments, formatting.describe_inspection
    )
    add_command(
        "runs:train", "train a model, or resume a run", options.add_train_arguments, formatting.describe_training
    )
    add_command(
        "runs:evaluate",
        "evaluate a run against popularity",
        options.add_evaluate_arguments,
        formatting.describe_evaluation,
    )
    add_command("runs:export", "write a run's serving bundle", options.add_export_arguments, formatting.describe_export)
    add_command(
        "compare:compare",
        "train and rank several models",
        options.add_compare_arguments,
        formatting.describe_comparison,
    )
    add_command(
        "tune:tune", "search hyperparameters on validation", options.add_tune_arguments, formatting.describe_tuning
    )
    add_command(
        "recommend:recommend",
        "print each user's top items",
        options.add_recommend_arguments,
        formatting.describe_recommendations,
    )
    add_command(
        "recommend:explain", "show a user's interests", options.add_explain_arguments, formatting.describe_explanation
    )
    add_command(
        "recommend:when",
        "find the best hours to recommend an item to a user",
        options.add_when_arguments,
        formatting.describe_best_times,
    )
    add_command(
        "promotion:promote",
        "register a run, and move an alias if it passes the gate",
        options.add_promote_arguments,
        formatting.describe_promotion,
    )
    add_command(
        "promotion:rollback",
        "move an alias back to its previous version",
        options.add_registry_options,
        formatting.describe_rollback,
    )
    add_command("serve:serve", "serve a bundle over HTTP", options.add_serve_arguments, formatting.describe_shutdown)
    add_command(
        "report:report",
        "write an HTML report on one or more runs",
        options.add_report_arguments,
        formatting.describe_report,
    )
    add_command(
        "jobs:submit",
        "submit a training job to Kubernetes",
        options.add_submit_arguments,
        formatting.describe_submission,
    )
    add_command(
        "jobs:jobs", "list, follow or cancel submitted jobs", options.add_jobs_arguments, formatting.describe_listing
    )
    add_command(
        "plan:plan",
        "estimate sharding, memory and traffic on a cluster",
        options.add_plan_arguments,
        formatting.describe_plan,
    )
    add_command(
        "doctor:doctor",
        "check the installation and a job's storage and network",
        options.add_doctor_arguments,
        formatting.describe_diagnosis,
    )
    add_command("listings:models", "list the built-in models", None, formatting.describe_listing)
    add_command("listings:recipes", "list the built-in recipes", None, formatting.describe_listing)
    add_command("synth:synth", "write a synthetic shop log", options.add_synth_arguments, formatting.describe_synthesis)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        with translate_resource_errors():
            _execute_command(**vars(build_parser().parse_args(arguments)))
    except (UserError, OperationalError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_EXIT_USER_ERROR if isinstance(error, UserError) else _EXIT_FAILURE)
    except KeyboardInterrupt:
        sys.exit(_EXIT_INTERRUPTED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes stdout again at exit
        sys.exit(_EXIT_BROKEN_PIPE)


def _execute_command(function: str, describe: Callable[..., str], json: bool, **arguments: Any) -> None:
    # `recommend` and `jobs logs` stream their output to stdout, so their summary goes to stderr.
    if not json and function.endswith(":recommend") and "out" not in arguments:
        print(describe(resolve_name(function)(**arguments, print_csv=True)), file=sys.stderr)
        return
    if not json and arguments.get("action") == "logs":
        print(describe(resolve_name(function)(**arguments)), file=sys.stderr)
        return
    with redirect_stdout(sys.stderr):  # keep anything that a library prints out of the result
        result = resolve_name(function)(**arguments)
    if os.environ.get("RANK", "0") == "0":
        print(result.model_dump_json() if json else describe(result), flush=True)
    if exit_code := getattr(result, "exit_code", 0):
        sys.exit(exit_code)
