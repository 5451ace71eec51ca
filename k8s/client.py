"""Create, list, follow and cancel jobs through the API server."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from kubernetes import client, config

from chronorec.k8s.api_errors import REQUEST_ERRORS, translate_api_errors
from chronorec.k8s.manifests import MANAGED_BY_LABEL, MANAGER_NAME, KubernetesObject, Manifests, build_labels
from chronorec.k8s.pod_logs import PodLog
from chronorec.k8s.spec import InvalidJobSpecError

_POD_NAMESPACE_PATH = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_REQUEST_TIMEOUT_SECONDS = 30
_SUBMISSION_ANNOTATION = "chronorec/submission"
_POLL_INTERVAL_SECONDS = 1
_MAX_POLL_RETRIES = 300  # consecutive; enough to outlast a restart of the API server


class KubernetesClient:
    def __init__(self, namespace: str | None = None) -> None:
        """Use the current context of KUBECONFIG or ~/.kube/config, or else the in-cluster configuration."""
        configuration, config_path = (
            client.Configuration(),
            os.environ.get("KUBECONFIG") or str(Path.home() / ".kube/config"),
        )
        try:
            config.load_kube_config(config_path, client_configuration=configuration, persist_config=False)
            default_namespace = config.list_kube_config_contexts(config_path)[1]["context"].get("namespace", "default")
        except config.ConfigException as error:
            if not _POD_NAMESPACE_PATH.exists():
                raise InvalidJobSpecError(
                    f"No cluster is configured in {config_path} ({error}). Set KUBECONFIG, or use --dry-run."
                ) from None
            config.load_incluster_config(configuration)
            default_namespace = _POD_NAMESPACE_PATH.read_text()
        api = client.ApiClient(configuration)
        self.batch_api, self.core_api, self.namespace = (
            client.BatchV1Api(api),
            client.CoreV1Api(api),
            namespace or default_namespace,
        )
        self.networking_api = client.NetworkingV1Api(api)

    def submit_job(self, manifests: Manifests) -> None:
        """Create the Job, its NetworkPolicy and its Service, and roll back on failure.

        The policy must exist before the pods, but its owner, the Job, must exist before the policy. A temporary copy
        of the policy without an owner covers that interval.
        """
        name, policy = manifests.job["metadata"]["name"], manifests.network_policy
        create_policy = self.networking_api.create_namespaced_network_policy
        with translate_api_errors():
            temporary_policy = self._create_object(create_policy, policy, name=None, generateName=f"{name}-submission-")
            try:
                annotations = {_SUBMISSION_ANNOTATION: temporary_policy.uid}
                job = self._create_object(self.batch_api.create_namespaced_job, manifests.job, annotations=annotations)
                owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": job.uid}
                self._create_object(create_policy, policy, ownerReferences=[owner])
                self._create_object(self.core_api.create_namespaced_service, manifests.service, ownerReferences=[owner])
            except BaseException:  # without the Service, the pods would hold their GPUs and never rendezvous
                with suppress(*REQUEST_ERRORS):  # if the Job remains, so must the temporary policy
                    self._delete_submitted_job(name, temporary_policy.uid)
                    self._delete_policies(field_selector=f"metadata.name={temporary_policy.name}")
                raise
            with suppress(*REQUEST_ERRORS):  # the submission has succeeded, and `cancel_job` deletes the copy too
                self._delete_policies(field_selector=f"metadata.name={temporary_policy.name}")

    def list_jobs(self) -> list[dict[str, str]]:
        with translate_api_errors():
            job_list = self.batch_api.list_namespaced_job(
                self.namespace,
                label_selector=f"{MANAGED_BY_LABEL}={MANAGER_NAME}",
                _request_timeout=_REQUEST_TIMEOUT_SECONDS,
            )
        return [_summarize_job(job) for job in sorted(job_list.items, key=lambda job: job.metadata.creation_timestamp)]

    def cancel_job(self, name: str) -> None:
        """Delete the job. Its pods receive SIGTERM and save a checkpoint."""
        selector = ",".join(f"{key}={value}" for key, value in build_labels(name).items())
        with translate_api_errors():
            self._read_job(name)
            self._delete_job(name)
            # Objects created by `kubectl apply` have no owner reference, so the garbage collector would leave them.
            with suppress(client.ApiException):
                self.core_api.delete_namespaced_service(name, self.namespace, _request_timeout=_REQUEST_TIMEOUT_SECONDS)
            with suppress(client.ApiException):
                self._delete_policies(label_selector=selector)

    def stream_logs(self, name: str, node: int, follow: bool) -> Iterator[bytes]:
        """Yield the log lines of `node`'s pods, oldest first. `follow` includes replacement pods until the job ends."""
        pod_logs: dict[str, PodLog] = {}
        remaining_retries = 0  # until a poll has succeeded
        with translate_api_errors():
            while True:
                try:
                    has_ended = _summarize_job(self._read_job(name))["state"] in ("Complete", "Failed")
                    pods = self._list_pods(name, node)
                except REQUEST_ERRORS as error:  # a restarting API server returns 403 until it has loaded the Roles
                    if not remaining_retries or getattr(error, "status", None) == 404:
                        raise
                    remaining_retries -= 1
                else:
                    remaining_retries = _MAX_POLL_RETRIES
                    for pod in pods:
                        log = pod_logs.setdefault(pod.metadata.name, PodLog(self.core_api, pod.metadata))
                        if follow and not has_ended and pod.status.phase not in ("Succeeded", "Failed"):
                            yield from log.stream_new_lines()
                        else:
                            yield from log.read_remaining_lines(verify_end=follow)
                    if has_ended or not follow:
                        return
                time.sleep(_POLL_INTERVAL_SECONDS)

    def _list_pods(self, name: str, node: int) -> list[Any]:
        """Return the started pods with completion index `node`, oldest first."""
        selector = f"batch.kubernetes.io/job-name={name},batch.kubernetes.io/job-completion-index={node}"
        pods = self.core_api.list_namespaced_pod(
            self.namespace, label_selector=selector, _request_timeout=_REQUEST_TIMEOUT_SECONDS
        ).items
        started_pods = (pod for pod in pods if pod.status.phase != "Pending")
        return sorted(started_pods, key=lambda pod: pod.metadata.creation_timestamp)

    def _create_object(self, api_method: Callable[..., Any], manifest: KubernetesObject, **metadata: Any) -> Any:
        """Create `manifest` with the overrides in `metadata`, and return the stored metadata."""
        body = manifest | {"metadata": manifest["metadata"] | metadata}
        return api_method(self.namespace, body, _request_timeout=_REQUEST_TIMEOUT_SECONDS).metadata

    def _delete_submitted_job(self, name: str, submission_id: str) -> None:
        """Delete the Job `name` only if it is annotated with `submission_id`.

        A failed request may still have created the Job, and another submission's Job may have the same name.
        """
        selector = f"metadata.name={name}"
        for job in self.batch_api.list_namespaced_job(
            self.namespace, field_selector=selector, _request_timeout=_REQUEST_TIMEOUT_SECONDS
        ).items:
            if (job.metadata.annotations or {}).get(_SUBMISSION_ANNOTATION) == submission_id:
                self._delete_job(name)

    def _delete_job(self, name: str) -> None:
        self.batch_api.delete_namespaced_job(
            name, self.namespace, propagation_policy="Background", _request_timeout=_REQUEST_TIMEOUT_SECONDS
        )

    def _delete_policies(self, **selectors: str) -> None:
        self.networking_api.delete_collection_namespaced_network_policy(
            self.namespace, **selectors, _request_timeout=_REQUEST_TIMEOUT_SECONDS
        )

    def _read_job(self, name: str) -> Any:
        job = self.batch_api.read_namespaced_job(name, self.namespace, _request_timeout=_REQUEST_TIMEOUT_SECONDS)
        if (job.metadata.labels or {}).get(MANAGED_BY_LABEL) != MANAGER_NAME:
            raise InvalidJobSpecError(
                f"The job '{name}' was not created by Chronorec: it has no label {MANAGED_BY_LABEL}={MANAGER_NAME}."
            )
        return job


def _summarize_job(job: Any) -> dict[str, str]:
    status = job.status
    true_conditions = {condition.type for condition in status.conditions or [] if condition.status == "True"}
    state = next((name for name in ("Complete", "Failed", "Suspended") if name in true_conditions), None)
    return {
        "name": job.metadata.name,
        "state": state or ("Running" if status.ready else "Pending"),
        "ready": f"{status.ready or 0}/{job.spec.completions}",
        "failures": str(status.failed or 0),
        "created": job.metadata.creation_timestamp.isoformat(" "),
    }
