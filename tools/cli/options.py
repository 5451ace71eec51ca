"""The arguments of each command, and the groups of options that commands share.

Defaults are defined by the command functions. The help text only states them.
"""

from argparse import Action, ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import Any


class KeyValueAction(Action):
    """Collect a repeatable KEY=VALUE option into a dict."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, text: Any, option: str | None = None) -> None:
        key, separator, value = text.partition("=")
        if not separator:
            parser.error(f"argument {option}: '{text}' is not KEY=VALUE")
        setattr(namespace, self.dest, getattr(namespace, self.dest, {}) | {key.strip(): value.strip()})


def add_demo_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="DIR", help="output directory (default: chronorec-demo)")
    _add_pipeline_options(parser, default_recipe="quick")


def add_run_arguments(parser: ArgumentParser) -> None:
    _add_output_option(parser, "DIR", "output directory for the dataset, run, bundle and report")
    _add_dataset_options(parser)
    _add_pipeline_options(parser)


def add_prepare_arguments(parser: ArgumentParser) -> None:
    _add_output_option(parser, "DATASET", "dataset directory to create or append to")
    _add_dataset_options(parser)
    parser.add_argument("--append", action="store_true", help="append the log to the dataset, creating it if missing")


def add_inspect_arguments(parser: ArgumentParser) -> None:
    _add_dataset_argument(parser)
    parser.add_argument("--user", metavar="ID", help="print this user's events instead of the summary")


def add_train_arguments(parser: ArgumentParser) -> None:
    _add_training_arguments(parser)
    _add_nproc_option(parser)
    add = parser.add_argument
    add("--node-rank", type=int, metavar="N", help="0-based index of this node (default: JOB_COMPLETION_INDEX)")
    add("--rendezvous", metavar="HOST:PORT", help="address of node 0; required with several nodes")


def add_evaluate_arguments(parser: ArgumentParser) -> None:
    _add_run_argument(parser)
    _add_evaluation_options(parser, uses_stored_defaults=True)
    _add_nproc_option(parser)
    parser.add_argument("--rerank", metavar="RUN", help="run of a ranker to apply as the second stage")


def add_export_arguments(parser: ArgumentParser) -> None:
    _add_run_argument(parser)
    _add_output_option(parser, "BUNDLE", "bundle directory to write")
    _add_index_options(parser)


def add_compare_arguments(parser: ArgumentParser) -> None:
    _add_dataset_argument(parser)
    add = parser.add_argument
    add("--models", nargs="+", metavar="NAME", help="models or recipes to train (default: chrono sasrec hstu)")
    add("--out", metavar="DIR", help="output directory for the runs and the report (default: chronorec-comparison)")
    _add_config_options(parser)
    _add_nproc_option(parser)
    _add_evaluation_options(parser)


def add_tune_arguments(parser: ArgumentParser) -> None:
    _add_dataset_argument(parser)
    _add_output_option(parser, "DIR", "output directory for the trials and the best recipe")
    _add_model_options(parser)
    parser.add_argument("--budget", metavar="TIME", help="time limit of all trials together, such as 2h (default: 30m)")
    parser.add_argument("--trials", type=int, metavar="N", help="maximum number of trials (default: no limit)")


def add_recommend_arguments(parser: ArgumentParser) -> None:
    _add_request_arguments(parser, "number of items per user (default: 10)")
    _add_policy_options(parser, uses_stored_defaults=True)
    _add_read_options(parser, default="as in the training log, or detected")
    _add_rerank_option(parser)
    add = parser.add_argument
    add("--allow", metavar="FILE", help="file of the only item ids to recommend (default: all items)")
    add("--block", metavar="FILE", help="file of item ids to exclude")
    add("--out", metavar="FILE", help="output file: .csv, .csv.gz or .parquet (default: CSV on stdout)")


def add_explain_arguments(parser: ArgumentParser) -> None:
    _add_request_arguments(parser, "number of items per interest (default: 5)")
    _add_user_option(parser)


def add_when_arguments(parser: ArgumentParser) -> None:
    _add_request_arguments(parser, "number of times to list (default: 5)")
    _add_user_option(parser)
    parser.add_argument("--item", required=True, metavar="ID", help="id of the item to recommend")
    parser.add_argument("--days", type=int, metavar="N", help="number of days after --at to search (default: 7)")


def add_promote_arguments(parser: ArgumentParser) -> None:
    _add_run_argument(parser)
    add_registry_options(parser)
    _add_index_options(parser)
    parser.add_argument("--force", action="store_true", help="move the alias even if the promotion gate fails")


def add_registry_options(parser: ArgumentParser) -> None:
    parser.add_argument("--name", required=True, help="name of the registered model in MLflow")
    parser.add_argument("--alias", help="registry alias to move (default: champion)")


def add_serve_arguments(parser: ArgumentParser) -> None:
    _add_bundle_argument(parser)
    add = parser.add_argument
    add("--host", help="listen address; any but loopback needs a token in CHRONOREC_TOKEN (default: 127.0.0.1)")
    add("--port", type=int, help="TCP port to listen on (default: 8000)")
    add("--no-token", action="store_true", help="allow a non-loopback --host without authentication")
    add("--poll", type=float, metavar="SECONDS", help="interval between checks for a new version (default: 10)")
    add(
        "--idle-timeout",
        type=int,
        metavar="SECONDS",
        help="idle connection timeout; set above the proxy's (default: 620)",
    )
    _add_rerank_option(parser)


def add_report_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="run directories, at most 24")
    parser.add_argument("--out", metavar="FILE", help="HTML file to write (default: report.html)")


def add_submit_arguments(parser: ArgumentParser) -> None:
    _add_training_arguments(parser)
    _add_nproc_option(parser, default="one per GPU, or 1 without GPUs")
    _add_hardware_options(parser, default_memory="unset")
    _add_namespace_option(parser)
    add = parser.add_argument
    add("--image", required=True, help="container image, as built from k8s/Dockerfile")
    add("--name", help="name of the Job (default: derived from --out)")
    add("--cpus", type=int, metavar="N", help="CPU request per node (default: unset)")
    add("--shared-memory", metavar="SIZE", help="size of /dev/shm (default: 2Gi)")
    add(
        "--volume",
        dest="volumes",
        action="append",
        metavar="CLAIM:/PATH[:ro]",
        help="PersistentVolumeClaim to mount; repeatable",
    )
    add(
        "--env",
        dest="environment",
        action=KeyValueAction,
        metavar="KEY=VALUE",
        help="environment variable that is not a secret; repeatable",
    )
    add(
        "--secret",
        dest="secrets",
        action="append",
        metavar="NAME",
        help="Secret whose keys become environment variables; repeatable",
    )
    add("--pull-secret", dest="pull_secrets", action="append", metavar="NAME", help="image pull Secret; repeatable")
    add("--service-account", metavar="NAME", help="service account of the pods (default: the namespace's)")
    add(
        "--node-selector",
        dest="node_selectors",
        action=KeyValueAction,
        metavar="KEY=VALUE",
        help="node label that the pods require; repeatable",
    )
    add(
        "--toleration",
        dest="tolerations",
        action="append",
        metavar="KEY[=VALUE][:EFFECT]",
        help="node taint that the pods tolerate; repeatable",
    )
    add("--queue", metavar="NAME", help="Kueue queue that admits the Job")
    add("--tracking-uri", metavar="URI", help="MLflow tracking URI for the pods (default: MLFLOW_TRACKING_URI)")
    add("--retries", type=int, metavar="N", help="failures allowed per node before the Job fails (default: 3)")
    add("--grace-seconds", type=int, metavar="N", help="time to write a checkpoint after SIGTERM (default: 120)")
    add("--dry-run", action="store_true", help="print the manifests as YAML without contacting the cluster")


def add_jobs_arguments(parser: ArgumentParser) -> None:
    _add_namespace_option(parser)
    add = parser.add_argument
    add("action", nargs="?", choices=["list", "logs", "cancel"], default="list", help="operation (default: list)")
    add("name", nargs="?", metavar="NAME", help="name of the Job; required for logs and cancel")
    add("--follow", "-f", action="store_true", help="stream the logs until the job ends")
    add("--node", type=int, metavar="N", help="index of the node whose logs are printed (default: 0)")


def add_plan_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("dataset", nargs="?", metavar="DATASET", help="dataset directory; optional if --items is given")
    add("--items", type=int, metavar="N", help="number of items (default: the dataset's)")
    for name in ("users", "categories"):
        add(f"--{name}", type=int, metavar="N", help=f"number of {name} (default: the dataset's, or 1)")
    _add_model_options(parser)
    _add_nodes_option(parser)
    _add_nproc_option(parser)
    _add_hardware_options(parser, default_memory="512GiB")
    add("--gpu-memory", metavar="SIZE", help="memory per GPU (default: 80GiB)")


def add_doctor_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="*", default=[], metavar="PATH", help="logs or datasets to check for read access")
    add("--out", metavar="PATH", help="output path to check for write access")
    add("--rendezvous", metavar="HOST:PORT", help="address of node 0, to check the route to it")


def add_synth_arguments(parser: ArgumentParser) -> None:
    _add_output_option(parser, "LOG", "output file: .csv, .csv.gz or .parquet")
    add = parser.add_argument
    add("--events", type=int, metavar="N", help="number of events (default: 200000)")
    add("--users", type=int, metavar="N", help="number of users (default: --events / 40)")
    add("--items", type=int, metavar="N", help="number of items (default: --events / 50, at least 20)")
    add("--seed", type=int, metavar="N", help="random seed (default: 0)")


def _add_output_option(parser: ArgumentParser, metavar: str, help_text: str) -> None:
    parser.add_argument("--out", required=True, metavar=metavar, help=help_text)


def _add_dataset_argument(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET", help="dataset directory, as written by `prepare`")


def _add_run_argument(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="run directory, as written by `train`")


def _add_bundle_argument(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="bundle directory, or registry URI models:/NAME@ALIAS")


def _add_memory_limit(parser: ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--memory", metavar="SIZE", help=f"DuckDB's memory limit, above which it spills to disk (default: {default})"
    )


def _add_read_options(parser: ArgumentParser, default: str) -> None:
    add = parser.add_argument
    for role in ("user", "item", "time"):
        add(f"--{role}", metavar="COLUMN", help=f"name or 1-based position of the {role} column (default: {default})")
    add("--format", help="column layout of a public log without a header: taobao, movielens or amazon")
    add("--where", metavar="SQL", help="SQL condition that selects the rows to keep")
    add(
        "--time-format",
        metavar="FORMAT",
        help=f"timestamp format: s, ms, us, ns, iso, excel or a strptime pattern (default: {default})",
    )
    add("--delimiter", metavar="TEXT", help="CSV field delimiter, such as ';' or tab (default: detected)")


def _add_dataset_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("log", nargs="+", metavar="LOG", help="event log: CSV, JSON Lines or Parquet files, directories or globs")
    _add_read_options(parser, default="detected")
    add("--category", metavar="COLUMN", help="name or 1-based position of the item category column")
    add("--items", metavar="FILE", help="item metadata file that holds the category column, joined by item id")
    add("--engine", choices=["duckdb", "spark"], help="SQL engine that reads the log (default: duckdb)")
    _add_memory_limit(parser, "3GB")
    add("--timezone", metavar="ZONE", help="time zone of naive timestamps and of calendar features (default: UTC)")
    add("--min-events", type=int, metavar="N", help="filter out users and items with fewer events (default: 1)")
    add(
        "--split",
        choices=["time", "leave-one-out", "users", "none"],
        help="how validation and test events are held out (default: time)",
    )
    for part in ("validation", "test"):
        add(
            f"--{part}",
            metavar="SIZE",
            help=f"size of the {part} part: a fraction, or a duration such as 7d (default: 0.1)",
        )


def _add_pipeline_options(parser: ArgumentParser, default_recipe: str = "none") -> None:
    """Add the training, evaluation and export options of `run` and `demo`."""
    _add_model_options(parser, default_recipe)
    _add_final_fit_option(parser, default="on")
    _add_nproc_option(parser)
    _add_evaluation_options(parser)
    _add_index_options(parser)


def _add_training_arguments(parser: ArgumentParser) -> None:
    """Add the arguments that `train` and `submit` share."""
    _add_dataset_argument(parser)
    _add_output_option(parser, "RUN", "run directory to create or resume")
    parser.add_argument(
        "--warm-start", metavar="RUN", help="run to continue on the events appended since it was trained"
    )
    _add_model_options(parser)
    _add_final_fit_option(parser, default="off")
    _add_nodes_option(parser)


def _add_model_options(parser: ArgumentParser, default_recipe: str = "none") -> None:
    parser.add_argument("--model", metavar="NAME", help="model name from `chronorec models` (default: chrono)")
    _add_config_options(parser, default_recipe)


def _add_config_options(parser: ArgumentParser, default_recipe: str = "none") -> None:
    add = parser.add_argument
    add(
        "--recipe",
        metavar="NAME|FILE",
        help=f"preset of settings: a name from `chronorec recipes`, or a TOML file (default: {default_recipe})",
    )
    add(
        "--set",
        dest="settings",
        action=KeyValueAction,
        metavar="KEY=VALUE",
        help="override one setting, such as model.dim=128; repeatable",
    )


def _add_final_fit_option(parser: ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--final-fit",
        action=BooleanOptionalAction,
        help=f"also train the exported weights on the held-out events (default: {default})",
    )


def _add_nproc_option(parser: ArgumentParser, default: str = "1") -> None:
    parser.add_argument("--nproc", type=int, metavar="N", help=f"number of processes per node (default: {default})")


def _add_nodes_option(parser: ArgumentParser) -> None:
    parser.add_argument("--nodes", type=int, metavar="N", help="number of nodes (default: 1)")


def _add_policy_options(parser: ArgumentParser, uses_stored_defaults: bool) -> None:
    """Add the ranking policy options. With `uses_stored_defaults`, they default to an existing run's values."""
    default_seen = "the run's" if uses_stored_defaults else "keep if at least 5%% of training events are repeats"
    default_diversity = "the run's" if uses_stored_defaults else "0"
    add = parser.add_argument
    add(
        "--seen",
        choices=["drop", "keep"],
        help=f"whether to recommend items that are already in the user's history (default: {default_seen})",
    )
    add(
        "--diversity",
        type=float,
        metavar="PENALTY",
        help=f"score penalty per higher-ranked item of the same category (default: {default_diversity})",
    )


def _add_evaluation_options(parser: ArgumentParser, uses_stored_defaults: bool = False) -> None:
    default_protocol = "the run's" if uses_stored_defaults else "full for a retriever, sampled for a ranker"
    add = parser.add_argument
    add("--part", choices=["validation", "test"], help="held-out part to evaluate on (default: test)")
    add(
        "--protocol",
        metavar="NAME",
        help="evaluation protocol: full, sampled, comirec, surge, timely-item or timely-timing "
        f"(default: {default_protocol})",
    )
    _add_policy_options(parser, uses_stored_defaults)


def _add_index_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--shards", type=int, metavar="N", help="number of index shards (default: one per 500,000 items)")
    add("--index", metavar="FACTORY", help="Faiss index factory string (default: Flat up to 100,000 items, then IVF)")


def _add_hardware_options(parser: ArgumentParser, default_memory: str) -> None:
    parser.add_argument("--gpus-per-node", type=int, metavar="N", help="number of GPUs per node (default: 0)")
    parser.add_argument("--memory", metavar="SIZE", help=f"memory per node, such as 64Gi (default: {default_memory})")


def _add_namespace_option(parser: ArgumentParser) -> None:
    parser.add_argument("--namespace", help="Kubernetes namespace (default: the current context's)")


def _add_request_arguments(parser: ArgumentParser, top_help: str) -> None:
    _add_bundle_argument(parser)
    add = parser.add_argument
    add("--history", nargs="+", required=True, metavar="LOG", help="event log with the users' histories")
    add("--top", type=int, metavar="K", help=top_help)
    add("--at", metavar="TIME", help="request time; later events are ignored (default: now)")
    _add_memory_limit(parser, "1GB")


def _add_user_option(parser: ArgumentParser) -> None:
    parser.add_argument("--user", metavar="ID", help="user id; required if --history has several users")


def _add_rerank_option(parser: ArgumentParser) -> None:
    parser.add_argument("--rerank", metavar="BUNDLE", help="bundle of a ranker that reorders the top 100 items")
