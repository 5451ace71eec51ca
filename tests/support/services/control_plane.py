"""A real etcd, API server and Job controller on loopback, and fakes of the kubelet and its log endpoint."""

import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from support import find_free_port, wait_until

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl")
EXAMPLES = Path(__file__).parents[3] / "k8s/examples"
USERS = {"admin": "admin,1,system:masters", "submitter": "system:serviceaccount:default:chronorec-submitter,2"}


def start_control_plane(jobs, directory):
    """Start a control plane. The kubeconfig `directory`/submitter has only the permissions of the example Role."""
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{missing} are not on PATH; see docs/development.md")
    control_plane = ControlPlane(jobs, directory)
    control_plane.run_kubectl("apply", "-k", EXAMPLES / "rbac")
    return control_plane


class ControlPlane:
    def __init__(self, jobs, directory):
        self.jobs, self.directory = jobs, directory
        etcd_address, peer_address, api_address = (f"127.0.0.1:{find_free_port()}" for _ in range(3))
        subprocess.run(["openssl", "genrsa", "-out", directory / "key"], check=True, capture_output=True)
        (directory / "tokens").write_text("".join(f"dummy-{user},{identity}\n" for user, identity in USERS.items()))
        for user in USERS:
            cluster = {"server": f"https://{api_address}", "certificate-authority": str(directory / "apiserver.crt")}
            config = {
                "clusters": [{"name": "test", "cluster": cluster}],
                "users": [{"name": "test", "user": {"token": f"dummy-{user}"}}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
                "current-context": "test",
            }
            (directory / user).write_text(json.dumps({"apiVersion": "v1", "kind": "Config"} | config))
        jobs(
            *f"""etcd --data-dir={directory}/etcd
            --listen-client-urls=http://{etcd_address} --advertise-client-urls=http://{etcd_address}
            --listen-peer-urls=http://{peer_address} --initial-advertise-peer-urls=http://{peer_address}
            --initial-cluster=default=http://{peer_address} --unsafe-no-fsync""".split()
        )
        self.api_command = f"""kube-apiserver --etcd-servers=http://{etcd_address} --bind-address=127.0.0.1
            --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --secure-port={api_address.partition(":")[2]}
            --token-auth-file={directory}/tokens --authorization-mode=RBAC --service-cluster-ip-range=10.0.0.0/24
            --service-account-key-file={directory}/key --service-account-signing-key-file={directory}/key
            --service-account-issuer=https://{api_address} --cert-dir={directory}""".split()
        self._start_api_server()
        jobs(
            *f"""kube-controller-manager --kubeconfig={directory}/admin --leader-elect=false --secure-port=0
            --controllers=job,serviceaccount,garbagecollector""".split()
        )
        wait_until(lambda: self.run_kubectl("get", "serviceaccount", "default", check=False))
        self.run_kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
        self.run_kubectl("label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted")

    def _start_api_server(self):
        self.api_server = self.jobs(*self.api_command)
        wait_until(lambda: self.run_kubectl("get", "--raw=/readyz", check=False) == "ok")
        wait_until(lambda: self.run_kubectl("get", "namespace", "default", check=False))

    def restart_api_server(self):
        self.api_server.kill_process_tree()
        self._start_api_server()

    def create_object(self, manifest):
        self.run_kubectl("create", "-f", "-", text=json.dumps({"apiVersion": "v1"} | manifest))

    def run_kubectl(self, *arguments, check=True, text=None):
        command = ["kubectl", f"--kubeconfig={self.directory}/admin", f"--cache-dir={self.directory}/cache", *arguments]
        process = subprocess.run(command, input=text, capture_output=True, text=True)
        assert not check or process.returncode == 0, process.stderr
        return process.stdout

    def get_object(self, *arguments):
        return json.loads(self.run_kubectl("get", *arguments, "-o", "json"))

    def set_status(self, pod, **status):
        self.run_kubectl("patch", "pod", pod, "--subresource=status", "-p", json.dumps({"status": status}))


class Kubelet:
    """Runs each pod's command and environment locally, replacing only its DNS names and network interface."""

    def __init__(self, control_plane, jobs, job_name, secrets=None):
        self.control_plane, self.jobs, self.job_name, self.secrets = control_plane, jobs, job_name, secrets or {}
        self.running_pods, self.started_pods, self.evicted_pods, self.port = {}, set(), set(), find_free_port()

    def sync_pods(self):
        """Start new pods and report terminated ones. Return the Job's terminal condition, or None."""
        selector = f"--selector=batch.kubernetes.io/job-name={self.job_name}"
        for pod in self.control_plane.get_object("pods", selector)["items"]:
            if (name := pod["metadata"]["name"]) not in self.started_pods:
                self.started_pods.add(name)
                self.running_pods[name] = self._start_pod(pod)
                self.control_plane.set_status(name, phase="Running")
        for name, process in list(self.running_pods.items()):
            if (exit_code := process.poll()) is not None:
                del self.running_pods[name]
                state = {"terminated": {"exitCode": exit_code if exit_code >= 0 else 128 - exit_code}}
                container = {"name": "trainer", "state": state, "image": "", "imageID": "", "ready": False}
                self.control_plane.set_status(
                    name,
                    phase="Failed" if exit_code else "Succeeded",
                    containerStatuses=[container | {"restartCount": 0}],
                    conditions=[{"type": "DisruptionTarget", "status": "True"}] * (name in self.evicted_pods),
                )
        conditions = self.control_plane.get_object("job", self.job_name)["status"].get("conditions", [])
        return next((condition for condition in conditions if condition["type"] in ("Complete", "Failed")), None)

    def evict_pod(self, index):
        (name,) = (name for name in self.running_pods if name.startswith(f"{self.job_name}-{index}-"))
        self.evicted_pods.add(name)
        self.running_pods[name].kill_process_tree()

    def _start_pod(self, pod):
        (container,) = pod["spec"]["containers"]
        variables = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "PYTHONPATH": os.environ["PYTHONPATH"]}
        for source in container.get("envFrom", []):
            variables |= self.secrets[source["secretRef"]["name"]]
        for variable in container["env"]:
            field = variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath", "")
            kind, key = re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", field).groups() if field else (None, None)
            variables[variable["name"]] = pod["metadata"][kind][key] if field else variable["value"].replace("$$", "$")
        assert pod["spec"]["hostname"] == f"{self.job_name}-{variables['JOB_COMPLETION_INDEX']}"
        rendezvous_pattern = rf"{self.job_name}-0\.{pod['spec']['subdomain']}:\d+"
        command = [
            re.sub(rendezvous_pattern, f"127.0.0.1:{self.port}", argument)
            for argument in container["command"] + container["args"]
        ]
        return self.jobs(
            *(argument.replace("$$", "$") for argument in command), environment=variables, GLOO_SOCKET_IFNAME="lo"
        )


class LogEndpoint(ThreadingHTTPServer):
    """A node whose kubelet serves only logs. `get_response(pod)` returns (status, timestamped bytes, should_abort)."""

    def __init__(self, control_plane, get_response):
        super().__init__(("127.0.0.1", 0), _LogHandler)
        self.control_plane, self.get_response, self.node = control_plane, get_response, f"node-{self.server_port}"
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(control_plane.directory / "apiserver.crt", control_plane.directory / "apiserver.key")
        self.socket = context.wrap_socket(self.socket, server_side=True)
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self.server_port}},
        }
        control_plane.create_object({"kind": "Node", "metadata": {"name": self.node}, "status": status})
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def start_pending_pod(self, job_name):
        selectors = f"--selector=batch.kubernetes.io/job-name={job_name}", "--field-selector=status.phase=Pending"
        (pod,) = wait_until(lambda: self.control_plane.get_object("pods", *selectors)["items"])
        name = pod["metadata"]["name"]
        self.control_plane.create_object({"kind": "Binding", "metadata": {"name": name}, "target": {"name": self.node}})
        self.control_plane.set_status(name, phase="Running")
        return name

    def close(self):
        self.shutdown()
        self.server_close()


class _LogHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        url = urlsplit(self.path)  # /containerLogs/NAMESPACE/POD/CONTAINER
        status, body, should_abort = self.server.get_response(url.path.split("/")[3])
        if parse_qs(url.query).get("timestamps") != ["true"]:
            body = re.sub(rb"(?m)^\S+Z ", b"", body)
        self.send_response(status)
        self.send_header("Content-Length", str(len(body) + should_abort))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
