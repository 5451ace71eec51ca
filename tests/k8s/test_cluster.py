import json
import os
from contextlib import closing
from pathlib import Path

import pytest
import yaml
from kubernetes import client
from urllib3.exceptions import ProtocolError

import chronorec
from chronorec.trainer.run.checkpoints import CheckpointStore
from support import as_options, cli, cli_json, find_mlflow_run, wait_until
from support.processes import CHRONOREC, TRAINING_SETTINGS, JobLauncher, get_saved_step
from support.services.control_plane import EXAMPLES, Kubelet, LogEndpoint, start_control_plane

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster")]
WATCHED_KINDS = {"networking.k8s.io": "networkpolicies", "batch": "jobs"}
STRICT_DRY_RUN = ["apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors"]


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plane")
    with closing(JobLauncher(directory)) as jobs, pytest.MonkeyPatch.context() as patch:
        control_plane = start_control_plane(jobs, directory)
        patch.setenv("KUBECONFIG", str(directory / "submitter"))  # has only the example Role's permissions
        yield control_plane


def build_submit_arguments(dataset, output_directory, name, *options):
    mount_path = Path(os.path.commonpath([dataset, output_directory]))
    return [
        "submit",
        dataset,
        "--out",
        output_directory,
        "--image=chronorec",
        f"--volume=data:{mount_path}",
        f"--name={name}",
        *options,
    ]


def submit_without_running(capsys, name, *options):
    return cli(
        capsys,
        *build_submit_arguments("/data/dataset", "/data/run", name, "--tracking-uri=http://mlflow:5000", *options),
    )


def list_objects(control_plane, name, kinds="networkpolicies,jobs,services,pods"):
    return control_plane.get_object(kinds, f"--selector=app.kubernetes.io/instance={name}")["items"]


def test_two_node_job_completes_after_pod_eviction(control_plane, shop, jobs, tmp_path, capsys):
    run = tmp_path / "run $(HOME)"
    options = [
        "--nodes=2",
        "--cpus=1",
        "--retries=0",
        "--final-fit",
        *as_options(TRAINING_SETTINGS | {"train.patience": 99}),
    ]
    assert cli_json(capsys, *build_submit_arguments(shop, run, "two", *options))["submitted"]
    assert (
        control_plane.get_object("service", "two")["metadata"]["ownerReferences"][0]["uid"]
        == control_plane.get_object("job", "two")["metadata"]["uid"]
    )
    kubelet = Kubelet(control_plane, jobs, "two")
    wait_until(lambda: not kubelet.sync_pods() and len(kubelet.running_pods) == 2)
    kubelet.running_pods[min(kubelet.running_pods)].wait_for_checkpoint(run, after_step=10)
    kubelet.evict_pod(0)  # hosts the rendezvous
    assert wait_until(kubelet.sync_pods, 300)["type"] == "Complete" and len(kubelet.started_pods) == 3
    assert get_saved_step(run) == 120 and CheckpointStore(run / "final").is_finished()
    assert find_mlflow_run(run).info.status == "FINISHED"
    assert chronorec.evaluate(run).metrics["ndcg@10"] > 0

    (job_summary,) = cli_json(capsys, "jobs")["jobs"]
    assert (job_summary["name"], job_summary["state"], job_summary["failures"]) == ("two", "Complete", "0")
    assert cli(capsys, "jobs", "logs", "two", "--follow")[0] == 0
    code, _, stderr = cli(capsys, *build_submit_arguments(shop, run, "two"))
    assert code == 2 and "already exists" in stderr
    assert cli(capsys, "jobs", "cancel", "two")[0] == 0
    wait_until(lambda: not list_objects(control_plane, "two"))


def test_invalid_config_fails_without_retry(control_plane, shop, jobs, tmp_path, capsys):
    cli_json(capsys, *build_submit_arguments(shop, tmp_path / "run", "bad", "--set=evaluation.protocol=comirec"))
    kubelet = Kubelet(control_plane, jobs, "bad")
    assert wait_until(kubelet.sync_pods)["reason"] == "PodFailurePolicy" and len(kubelet.started_pods) == 1
    assert "--split users" in jobs.started[0].stderr_text and cli(capsys, "jobs", "cancel", "bad")[0] == 0


def test_api_server_validates_every_option_and_example(control_plane, capsys):
    options = """--nodes=4 --gpus-per-node=8 --memory=512Gi --cpus=64 --shared-memory=16Gi --volume=logs:/logs:ro
        --secret=s3 --pull-secret=registry --service-account=trainer --node-selector=pool=h100 --queue=research
        --toleration=nvidia.com/gpu:NoSchedule --toleration=spot=true --env=NCCL_DEBUG=WARN --namespace=default
        --tracking-uri=http://mlflow:5000 --recipe=quick --dry-run"""
    code, text, stderr = cli(capsys, "submit", "/logs/dataset", "--out=s3://shop/run", "--image=x", *options.split())
    assert code == 0, stderr
    assert control_plane.run_kubectl(*STRICT_DRY_RUN, "-f", "-", text=text).count("created") == 3
    assert "cronjob.batch/chronorec-nightly created" in control_plane.run_kubectl(*STRICT_DRY_RUN, "-k", EXAMPLES)


def test_network_policy_exists_throughout_job_lifetime(control_plane, capsys):
    paths = (f"/apis/{group}/v1/namespaces/default/{kind}" for group, kind in WATCHED_KINDS.items())
    versions = {
        path: json.loads(control_plane.run_kubectl("get", "--raw", path))["metadata"]["resourceVersion"]
        for path in paths
    }
    assert submit_without_running(capsys, "closed")[0] == 0
    query = "watch=true&timeoutSeconds=1&labelSelector=app.kubernetes.io/instance=closed"
    events = sorted(  # with one etcd, resource versions are ordered across kinds
        (int(event["object"]["metadata"]["resourceVersion"]), event["type"], event["object"]["kind"])
        for path, version in versions.items()
        for event in map(
            json.loads,
            control_plane.run_kubectl("get", "--raw", f"{path}?{query}&resourceVersion={version}").splitlines(),
        )
    )
    assert [(event_type, kind) for _, event_type, kind in events if event_type != "MODIFIED"] == [
        ("ADDED", "NetworkPolicy"),
        ("ADDED", "Job"),
        ("ADDED", "NetworkPolicy"),
        ("DELETED", "NetworkPolicy"),
    ]

    assert submit_without_running(capsys, "closed")[0] == 2  # and the first submission stays intact
    policy, job = list_objects(control_plane, "closed", "networkpolicies,jobs")
    assert policy["metadata"]["ownerReferences"][0]["uid"] == job["metadata"]["uid"]
    (pod,) = wait_until(lambda: list_objects(control_plane, "closed", "pods"))
    assert policy["spec"]["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    control_plane.run_kubectl("delete", "job", "closed")
    wait_until(lambda: not list_objects(control_plane, "closed"))


def test_cancel_deletes_objects_created_by_kubectl_apply(control_plane, capsys):
    control_plane.run_kubectl("apply", "-f", "-", text=submit_without_running(capsys, "applied", "--dry-run")[1])
    assert cli(capsys, "jobs", "cancel", "applied")[0] == 0
    assert not list_objects(control_plane, "applied", "networkpolicies,jobs,services")


def test_submission_rolls_back_when_its_last_object_fails(control_plane, capsys):
    control_plane.run_kubectl("create", "service", "clusterip", "taken", "--tcp=80")
    code, _, stderr = submit_without_running(capsys, "taken")
    assert code == 2 and "another --name" in stderr
    wait_until(lambda: not list_objects(control_plane, "taken"))
    assert control_plane.get_object("service", "taken")["spec"]["ports"][0]["port"] == 80


def test_submission_rolls_back_when_the_response_is_lost(control_plane, capsys, monkeypatch):
    create_job = client.BatchV1Api.create_namespaced_job

    def create_job_and_disconnect(*arguments, **options):
        create_job(*arguments, **options)
        raise ProtocolError("Connection aborted")

    monkeypatch.setattr(client.BatchV1Api, "create_namespaced_job", create_job_and_disconnect)
    assert submit_without_running(capsys, "lost")[0] == 1
    wait_until(lambda: not list_objects(control_plane, "lost"))


def test_missing_network_policy_permission_error_names_the_remedy(control_plane, capsys):
    account, role, binding = yaml.safe_load_all((EXAMPLES / "rbac/rbac.yaml").read_text())
    role["rules"] = [rule for rule in role["rules"] if rule["resources"] != ["networkpolicies"]]
    binding["subjects"][0]["namespace"] = "default"
    control_plane.run_kubectl("create", "namespace", "outdated")
    control_plane.run_kubectl("apply", "--namespace=outdated", "-f", "-", text=yaml.dump_all([account, role, binding]))
    wait_until(lambda: cli(capsys, "jobs", "--namespace=outdated")[0] == 0)
    code, _, stderr = submit_without_running(capsys, "early", "--namespace=outdated")
    assert code == 2 and "networkpolicies" in stderr and "kubectl apply -k k8s/examples/rbac" in stderr
    assert not control_plane.get_object("jobs,services", "--namespace=outdated")["items"]


def test_follow_yields_each_log_line_once_across_disconnections(control_plane, jobs, capsys):
    # Some lines are equal, some share a timestamp, and one has an earlier timestamp than its predecessor.
    entries = [(1, "a"), (2, "same"), (2, "same"), (2, "same"), (4, "b"), (3, "stderr"), (5, ""), (6, "c"), (7, "d")]
    lines = [f"2024-01-01T00:00:00.{nanoseconds:09}Z {text}\n".encode() for nanoseconds, text in entries]
    rotated_log, final_log = b"".join(lines[4:8]), b"".join(lines[4:])
    responses = {
        "running": [
            (200, b"".join(lines[:3]), False),  # the idle timeout
            (200, b"".join(lines[:3]), False),
            (500, b"the kubelet is restarting", False),
            (200, b"".join(lines[:5])[:-3], True),  # aborted in mid-line
            (200, b"".join(lines[:5]), False),
            (200, rotated_log, False),
        ],
        "failed": [(200, rotated_log, True), (503, b"overloaded", False), (200, final_log, False)],
        "replacement": [(200, lines[0] + b"2024-01-01T00:01:00.000000000Z unterminated", False)],
    }

    def get_log_response(pod):
        phase = control_plane.get_object("pod", pod)["status"]["phase"].lower()
        remaining = responses[phase if pod == first_pod else "replacement"]
        return remaining.pop(0) if len(remaining) > 1 else remaining[0]

    assert submit_without_running(capsys, "followed")[0] == 0
    with closing(LogEndpoint(control_plane, get_log_response)) as endpoint:
        first_pod = endpoint.start_pending_pod("followed")
        logs_process = jobs(*CHRONOREC, "jobs", "logs", "followed", "--follow")
        wait_until(lambda: logs_process.poll() is not None or logs_process.output.endswith("c\n"))
        control_plane.restart_api_server()
        control_plane.set_status(first_pod, phase="Failed")
        control_plane.set_status(endpoint.start_pending_pod("followed"), phase="Succeeded")
        assert (
            logs_process.assert_exit_code(0).output == "".join(f"{text}\n" for _, text in entries) + "a\nunterminated"
        )
        assert cli(capsys, "jobs", "logs", "followed")[1] == "b\nstderr\n\nc\nd\na\nunterminated"
