"""The specification of a training job, and validation that rejects options that cannot work in a pod."""

import hashlib
import ipaddress
import posixpath
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import urlsplit

_QUANTITY_PATTERN = r"\d+(\.\d+)?([KMGT]i|[kMGT])"
_TAINT_PATTERN = r"[\w./-]+(=[\w.-]+)?(:(NoSchedule|PreferNoSchedule|NoExecute))?"
_SECRET_NAME = re.compile(r"PASSWORD|PASSWD|SECRET|TOKEN|CREDENTIAL|(ACCESS|API|PRIVATE)_?KEY", re.IGNORECASE)
_SECRET_IN_URL = re.compile(r"://[^/\s]*:[^/\s]*@|https?://[^/\s]*@|[?&][\w-]*(password|token|key|signature)=", re.I)
_SECRET_HINT = "Store it in a Kubernetes Secret, and pass the Secret's name with --secret."


class InvalidJobSpecError(Exception):
    """An invalid or rejected request. The message names the cause and the remedy."""


class ClusterUnavailableError(Exception):
    """The cluster is unreachable, overloaded or failing. The same request may succeed later."""


class Volume(NamedTuple):
    claim: str
    path: str
    read_only: bool = False

    @classmethod
    def parse(cls, text: str) -> "Volume":
        if not (match := re.fullmatch(r"([a-z0-9.-]+):(/[^:]+)(:ro)?", text)):
            raise InvalidJobSpecError(
                f"--volume is '{text}'. Give CLAIM:/PATH or CLAIM:/PATH:ro, for a PersistentVolumeClaim."
            )
        return cls(match[1], posixpath.normpath(match[2]), bool(match[3]))


@dataclass(frozen=True)
class JobSpec:
    name: str
    image: str
    arguments: Sequence[str]  # of `chronorec train`
    nodes: int = 1
    gpus_per_node: int = 0
    nproc: int | None = None  # default: one process per GPU
    cpus: int | None = None
    memory: str | None = None
    shared_memory: str = "2Gi"
    namespace: str | None = None
    volumes: Sequence[Volume] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    secrets: Sequence[str] = ()
    pull_secrets: Sequence[str] = ()
    service_account: str | None = None
    node_selectors: Mapping[str, str] = field(default_factory=dict)
    tolerations: Sequence[str] = ()
    queue: str | None = None
    retries: int = 3
    grace_seconds: int = 120

    def __post_init__(self) -> None:
        minimums = {"nodes": 1, "nproc": 1, "cpus": 1, "gpus_per_node": 0, "retries": 0, "grace_seconds": 1}
        for name, minimum in minimums.items():
            if (value := getattr(self, name)) is not None and value < minimum:
                raise InvalidJobSpecError(f"--{name.replace('_', '-')} is {value}, and must be at least {minimum}.")
        if self.gpus_per_node and self.process_count != self.gpus_per_node:
            raise InvalidJobSpecError(
                f"--nproc ({self.nproc}) must equal --gpus-per-node ({self.gpus_per_node}), "
                "since each GPU runs one process. Omit --nproc."
            )
        # The last pod's host name must be a DNS label too.
        max_name_length = 62 - len(str(self.nodes - 1))
        _require_match(
            "name",
            self.name,
            rf"[a-z]([a-z0-9-]{{0,{max_name_length - 2}}}[a-z0-9])?",
            f"at most {max_name_length} characters from a-z, 0-9 and -",
        )
        _require_match("image", self.image, r"\S+", "the name of an image")
        _require_match("memory", self.memory, _QUANTITY_PATTERN, "a size such as 32Gi")
        _require_match("shared-memory", self.shared_memory, _QUANTITY_PATTERN, "a size such as 2Gi")
        for text in self.tolerations:
            _require_match(
                "toleration", text, _TAINT_PATTERN, "KEY[=VALUE][:EFFECT], such as nvidia.com/gpu:NoSchedule"
            )
        mount_paths = ["/tmp", "/dev/shm", *(volume.path for volume in self.volumes)]
        if len(set(mount_paths)) < len(mount_paths):
            raise InvalidJobSpecError("Each --volume needs a unique mount path, other than /tmp and /dev/shm.")
        self._check_environment()

    @property
    def process_count(self) -> int:
        return self.nproc or self.gpus_per_node or 1

    def require_shared(self, option: str, location: str, writable: bool = False) -> None:
        """Raise unless `location` is on S3 or on a mounted volume, which the pods share and which outlives them."""
        if location.startswith("s3://"):
            return
        path = PurePosixPath(posixpath.normpath(location))
        containing_volumes = [volume for volume in self.volumes if path.is_relative_to(volume.path)]
        if not containing_volumes:
            raise InvalidJobSpecError(
                f"{option} is {location}, which is on a pod's ephemeral storage and is deleted with the pod. "
                "Give an s3:// path, or an absolute one on a --volume CLAIM:/PATH."
            )
        if writable and max(containing_volumes, key=lambda volume: len(volume.path)).read_only:
            raise InvalidJobSpecError(f"{option} is {location}, on a volume that is read-only.")

    def _check_environment(self) -> None:
        for name, value in self.environment.items():
            if _SECRET_NAME.search(name) or _SECRET_IN_URL.search(value):
                raise InvalidJobSpecError(
                    f"{name} contains a credential, which the manifest would expose in plain text. {_SECRET_HINT}"
                )
        if any(map(_SECRET_IN_URL.search, self.arguments)):
            raise InvalidJobSpecError(f"A URL in the options contains a credential. {_SECRET_HINT}")
        artifact_location = self.environment.get("CHRONOREC_ARTIFACT_LOCATION", "").removeprefix("file://")
        if artifact_location and ":/" not in artifact_location:
            self.require_shared("CHRONOREC_ARTIFACT_LOCATION", artifact_location, writable=True)
        if uri := self.environment.get("MLFLOW_TRACKING_URI"):
            parsed_uri = urlsplit(uri)
            if parsed_uri.scheme in ("", "file", "sqlite") and uri != "databricks":
                path = uri.removeprefix("sqlite:///") if parsed_uri.scheme == "sqlite" else parsed_uri.path
                self.require_shared("The tracking store", path, writable=True)
                allows_file_store = self.environment.get("MLFLOW_ALLOW_FILE_STORE", "").lower() in ("true", "1")
                if parsed_uri.scheme != "sqlite" and not allows_file_store:
                    raise InvalidJobSpecError(
                        f"The tracking URI is {uri}, a file store, which MLflow rejects. Give --tracking-uri a server, "
                        f"such as http://mlflow:5000, or a database, such as sqlite:///{path.rstrip('/')}/mlflow.db."
                    )
            elif _is_loopback(parsed_uri.hostname or ""):
                raise InvalidJobSpecError(
                    f"The tracking URI is {uri}, a loopback address, which in a pod refers to the pod itself. "
                    "Give --tracking-uri an address in the cluster, such as http://mlflow:5000."
                )


def build_default_name(out: str) -> str:
    """Derive a job name from the run directory `out`, so that a run cannot be submitted twice by accident."""
    slug = re.sub(r"[^a-z0-9]+", "-", PurePosixPath(out).name.lower())[:30].strip("-")
    return "-".join(filter(None, ["chronorec", slug, hashlib.sha256(out.rstrip("/").encode()).hexdigest()[:6]]))


def _require_match(option: str, value: str | None, pattern: str, expected: str) -> None:
    if value is not None and not re.fullmatch(pattern, value):
        raise InvalidJobSpecError(f"--{option} is '{value}'. Give {expected}.")


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host == "localhost"
