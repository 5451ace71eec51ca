"""The `submit` and `jobs` commands."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chronorec.events.errors import OperationalError, UserError
from chronorec.events.storage.records import Record
from chronorec.k8s.manifests import build_manifests
from chronorec.k8s.spec import ClusterUnavailableError, InvalidJobSpecError, JobSpec, Volume, build_default_name
from chronorec.k8s.yaml_format import format_manifests

if TYPE_CHECKING:
    from chronorec.k8s.client import KubernetesClient

# Environment variables that are copied from the submitting process to the pods. None is a secret.
_FORWARDED_VARIABLES = ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "CHRONOREC_ARTIFACT_LOCATION")


class SubmitResult(Record):
    name: str
    namespace: str | None
    run: str
    submitted: bool
    yaml: str


class JobsResult(Record):
    jobs: list[dict[str, str]]


def submit(
    dataset: str,
    out: str,
    image: str,
    *,
    model: str | None = None,
    recipe: Path | str | None = None,
    settings: Mapping[str, Any] | None = None,
    warm_start: str | None = None,
    final_fit: bool = False,
    name: str | None = None,
    volumes: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
    tracking_uri: str | None = None,
    dry_run: bool = False,
    **resources: Any,
) -> SubmitResult:
    """Submit a training job to Kubernetes. `resources` are the other options, such as `nodes` and `gpus_per_node`."""
    variables = {key: os.environ[key] for key in _FORWARDED_VARIABLES if os.environ.get(key)} | dict(environment or {})
    variables |= {} if tracking_uri is None else {"MLFLOW_TRACKING_URI": tracking_uri}
    path_arguments = [f"--out={out}", *([f"--warm-start={warm_start}"] if warm_start else []), dataset]
    with _translate_cluster_errors():
        spec = JobSpec(
            name or build_default_name(out),
            image,
            path_arguments,
            volumes=[Volume.parse(text) for text in volumes],
            environment={key: value for key, value in variables.items() if value},
            **resources,
        )
        spec.require_shared("--out", out, writable=True)
        spec.require_shared("The dataset", dataset)
        if warm_start:
            spec.require_shared("--warm-start", warm_start)
        setting_arguments = _build_setting_arguments(spec, model, recipe, settings or {}, bool(warm_start))
        manifests = build_manifests(
            replace(spec, arguments=[*setting_arguments, *["--final-fit"] * final_fit, *path_arguments])
        )
        namespace = spec.namespace
        if not dry_run:
            client = _create_client(namespace)
            client.submit_job(manifests)
            namespace = client.namespace
    if "MLFLOW_TRACKING_URI" not in spec.environment:
        print("No --tracking-uri: unless a --secret sets one, metrics stay in the run directory.", file=sys.stderr)
    return SubmitResult(
        name=spec.name, namespace=namespace, run=out, submitted=not dry_run, yaml=format_manifests(manifests)
    )


def _build_setting_arguments(
    spec: JobSpec, model: str | None, recipe: Path | str | None, settings: Mapping[str, Any], is_warm_start: bool
) -> list[str]:
    """Return the pod's `--set` arguments, validated before anything is scheduled.

    `recipe` is expanded into settings, because its file does not exist in the pod.
    """
    from chronorec.trainer.config import build_config
    from chronorec.trainer.launch.launcher import MAX_NODES, MAX_PROCESSES
    from chronorec.trainer.recipes import flatten_settings, read_recipe

    if spec.nodes > MAX_NODES or spec.process_count > MAX_PROCESSES:
        raise UserError(
            f"--nodes ({spec.nodes}) must be at most {MAX_NODES:,}, and the processes per node ({spec.process_count}) "
            f"at most {MAX_PROCESSES}."
        )
    merged_settings = (read_recipe(recipe).settings if recipe else {}) | flatten_settings(settings)
    merged_settings |= {"model.name": model} if model else {}
    # Only the pod can validate a model from a package in the image, or one inherited from a warm-start run.
    if ":" not in str(merged_settings.get("model.name")) and ("model.name" in merged_settings or not is_warm_start):
        config, world_size = build_config(settings=merged_settings), spec.nodes * spec.process_count
        config.tables.check_layout(config.model.dim, world_size, "cuda" if spec.gpus_per_node else "cpu")
    formatted_settings = {
        key: ",".join(map(str, value)) if isinstance(value, list) else value for key, value in merged_settings.items()
    }
    return [f"--set={key}={'none' if value is None else value}" for key, value in formatted_settings.items()]


def jobs(
    action: str = "list", name: str | None = None, *, namespace: str | None = None, node: int = 0, follow: bool = False
) -> JobsResult:
    """List the submitted jobs, print the `logs` of job `name` to stdout, or `cancel` it."""
    if action != "list" and not name:
        raise UserError(f"jobs {action} requires a job name: chronorec jobs {action} NAME.")
    with _translate_cluster_errors():
        client = _create_client(namespace)
        matching_jobs = [job for job in client.list_jobs() if name in (None, job["name"])]
        if name and action == "cancel":
            client.cancel_job(name)
            return JobsResult(jobs=[job | {"state": "Cancelled"} for job in matching_jobs])
        if name and action == "logs":
            for line in client.stream_logs(name, node, follow):
                sys.stdout.buffer.write(line)
                sys.stdout.flush()
            matching_jobs = [job for job in client.list_jobs() if job["name"] == name]
        return JobsResult(jobs=matching_jobs)


def _create_client(namespace: str | None) -> "KubernetesClient":
    try:
        from chronorec.k8s.client import KubernetesClient
    except ImportError:
        raise UserError("Cluster access needs the k8s extra: from a checkout, run `pip install '.[k8s]'`.") from None
    logging.getLogger("urllib3").setLevel(logging.ERROR)
    return KubernetesClient(namespace)


@contextmanager
def _translate_cluster_errors() -> Iterator[None]:
    try:
        yield
    except InvalidJobSpecError as error:
        raise UserError(str(error)) from None
    except ClusterUnavailableError as error:
        raise OperationalError(str(error)) from None
