"""The NetworkPolicy, Indexed Job and headless Service of one training job."""

import re
from dataclasses import dataclass
from typing import Any

from chronorec.k8s.spec import JobSpec, Volume

MANAGED_BY_LABEL = "app.kubernetes.io/managed-by"
MANAGER_NAME = "chronorec"
CONTAINER_NAME = "trainer"
RENDEZVOUS_PORT = 29400
_USER_ERROR_EXIT_CODE, _INTERRUPTED_EXIT_CODE = 2, 130  # of `chronorec train`
_USER_ID = 1000

KubernetesObject = dict[str, Any]


@dataclass(frozen=True)
class Manifests:
    network_policy: KubernetesObject
    job: KubernetesObject
    service: KubernetesObject


def build_labels(job_name: str) -> dict[str, str]:
    return {MANAGED_BY_LABEL: MANAGER_NAME, "app.kubernetes.io/instance": job_name}


def build_manifests(spec: JobSpec) -> Manifests:
    labels = build_labels(spec.name)
    metadata: KubernetesObject = {"name": spec.name, "labels": labels} | (
        {"namespace": spec.namespace} if spec.namespace else {}
    )
    # The rendezvous, Gloo and NCCL authenticate no peer. Gloo and NCCL use ephemeral ports, so the rule lists none.
    policy = {
        "podSelector": {"matchLabels": labels},
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [{"podSelector": {"matchLabels": labels}}]}],
    }
    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": labels,
        "ports": [{"name": "rendezvous", "port": RENDEZVOUS_PORT}],
    }
    job = {
        "completionMode": "Indexed",
        "completions": spec.nodes,
        "parallelism": spec.nodes,
        "backoffLimit": spec.retries * spec.nodes,  # counts pod failures; a persistent fault fails every pod
        "podFailurePolicy": {
            "rules": [
                {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
                _build_exit_code_rule(_USER_ERROR_EXIT_CODE, "FailJob"),
                _build_exit_code_rule(_INTERRUPTED_EXIT_CODE, "Ignore"),
            ]
        },
        "template": {"metadata": {"labels": labels}, "spec": _build_pod_spec(spec)},
    }
    job_metadata = metadata
    if spec.queue:  # Kueue resumes the Job when there is quota for all of its pods
        job_metadata = metadata | {"labels": labels | {"kueue.x-k8s.io/queue-name": spec.queue}}
        job["suspend"] = True
    policy_metadata = metadata | {"name": f"{spec.name}-peers"}
    return Manifests(
        {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": policy_metadata, "spec": policy},
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": job_metadata, "spec": job},
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
    )


def _build_exit_code_rule(exit_code: int, action: str) -> KubernetesObject:
    return {"action": action, "onExitCodes": {"containerName": CONTAINER_NAME, "operator": "In", "values": [exit_code]}}


def _build_pod_spec(spec: JobSpec) -> KubernetesObject:
    # NCCL needs more than the default 64 MB of /dev/shm, and the root file system is read-only.
    ephemeral_sources: KubernetesObject = {
        "/dev/shm": {"emptyDir": {"medium": "Memory", "sizeLimit": spec.shared_memory}},
        "/tmp": {"emptyDir": {}},
    }
    sources = ephemeral_sources | {volume.path: _build_volume_source(volume) for volume in spec.volumes}
    pod: KubernetesObject = {
        "restartPolicy": "Never",
        "subdomain": spec.name,
        "terminationGracePeriodSeconds": spec.grace_seconds,
        "serviceAccountName": spec.service_account,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "nodeSelector": dict(spec.node_selectors),
        "tolerations": [parse_toleration(text) for text in spec.tolerations],
        "imagePullSecrets": [{"name": name} for name in spec.pull_secrets],
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER_ID,
            "runAsGroup": _USER_ID,
            "fsGroup": _USER_ID,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [_build_container(spec, list(sources))],
        "volumes": [{"name": f"volume-{index}", **source} for index, source in enumerate(sources.values())],
    }
    return {key: value for key, value in pod.items() if value not in (None, {}, [])}


def _build_volume_source(volume: Volume) -> KubernetesObject:
    return {"persistentVolumeClaim": {"claimName": volume.claim} | ({"readOnly": True} if volume.read_only else {})}


def _build_container(spec: JobSpec, mount_paths: list[str]) -> KubernetesObject:
    launch_options = [f"--nproc={spec.process_count}"]
    if spec.nodes > 1:
        launch_options += [f"--nodes={spec.nodes}", f"--rendezvous={spec.name}-0.{spec.name}:{RENDEZVOUS_PORT}"]
    # A tracking store in the working directory would be deleted with the pod.
    environment = {"HOME": "/tmp", "CHRONOREC_LOCAL_TRACKING": "off", **spec.environment}
    if spec.gpus_per_node:  # with an unusable driver, training would otherwise fall back to the CPU
        environment["CHRONOREC_REQUIRE_GPU"] = "1"
    if spec.cpus:  # libraries size their thread pools by the node's cores, not the pod's CPU request
        environment.setdefault("OMP_NUM_THREADS", str(max(spec.cpus // spec.process_count, 1)))
    limits = {"memory": spec.memory, "nvidia.com/gpu": spec.gpus_per_node}
    requests = limits | {"cpu": spec.cpus}
    return {
        "name": CONTAINER_NAME,
        "image": spec.image,
        "command": ["python", "-m", "chronorec", "train"],
        "args": [_escape_variables(argument) for argument in (*launch_options, *spec.arguments)],
        "workingDir": "/tmp",
        "env": [{"name": name, "value": _escape_variables(value)} for name, value in environment.items()],
        "envFrom": [{"secretRef": {"name": name}} for name in spec.secrets],
        "ports": [{"name": "rendezvous", "containerPort": RENDEZVOUS_PORT}],
        "resources": {
            kind: {name: str(amount) for name, amount in amounts.items() if amount}
            for kind, amounts in (("requests", requests), ("limits", limits))
        },
        "volumeMounts": [{"name": f"volume-{index}", "mountPath": path} for index, path in enumerate(mount_paths)],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }


def _escape_variables(text: str) -> str:
    """Escape `$`, or the kubelet would expand `$(NAME)` to an environment variable, which may be a secret."""
    return text.replace("$", "$$")


def parse_toleration(text: str) -> KubernetesObject:
    """Parse `KEY[=VALUE][:EFFECT]`, the syntax of `kubectl taint`."""
    match = re.fullmatch(r"([^=:]*)(?:=([^:]*))?(?::(.*))?", text, re.DOTALL)
    assert match
    key, value, effect = match.groups()
    fields = {"key": key, "operator": "Equal" if value else "Exists", "value": value, "effect": effect}
    return {name: field for name, field in fields.items() if field}
