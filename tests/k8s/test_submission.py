import pytest
import yaml

from chronorec.tools.cli import build_parser
from chronorec.trainer.config import build_config
from support import cli

SUBMIT_ARGUMENTS = ["submit", "s3://shop/dataset", "--out=s3://shop/run", "--image=chronorec:cuda", "--dry-run"]


@pytest.fixture(autouse=True)
def no_tracking(monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")


def render_manifests(capsys, *options):
    code, stdout, stderr = cli(capsys, *SUBMIT_ARGUMENTS, *options)
    assert code == 0, stderr
    return list(yaml.safe_load_all(stdout))


def test_manifests_configure_rendezvous_and_gpu_limits(capsys):
    _, job, service = render_manifests(capsys, "--nodes=3", "--gpus-per-node=8", "--name=shop", "--queue=research")
    template = job["spec"]["template"]
    (container,) = template["spec"]["containers"]
    assert (job["spec"]["completions"], job["spec"]["parallelism"], job["spec"]["suspend"]) == (3, 3, True)
    assert service["spec"]["selector"].items() <= template["metadata"]["labels"].items()
    assert template["spec"]["subdomain"] == service["metadata"]["name"] and service["spec"]["clusterIP"] == "None"
    assert {"--nproc=8", "--nodes=3", "--rendezvous=shop-0.shop:29400"} <= set(container["args"])
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "8"}


def test_the_network_policy_precedes_the_job_and_admits_only_its_pods(capsys):
    policy, job, _ = render_manifests(capsys, "--name=shop", "--nodes=2")
    pod_labels, other_labels = (
        manifest["spec"]["template"]["metadata"]["labels"]
        for manifest in (job, render_manifests(capsys, "--name=other")[1])
    )
    selector = {"podSelector": {"matchLabels": pod_labels}}
    assert policy["spec"] == selector | {"policyTypes": ["Ingress"], "ingress": [{"from": [selector]}]}
    assert policy["kind"] == "NetworkPolicy" and not pod_labels.items() <= other_labels.items()


@pytest.mark.parametrize(("gpu_count", "expected"), [(0, []), (1, ["1"])])
def test_pod_with_gpus_sets_require_gpu(capsys, gpu_count, expected):
    _, job, _ = render_manifests(capsys, f"--gpus-per-node={gpu_count}")
    variables = job["spec"]["template"]["spec"]["containers"][0]["env"]
    assert [variable["value"] for variable in variables if variable["name"] == "CHRONOREC_REQUIRE_GPU"] == expected


@pytest.mark.parametrize(
    ("uri", "options"), [("sqlite:////data/mlflow.db", []), ("/data/mlruns", ["--env=MLFLOW_ALLOW_FILE_STORE=true"])]
)
def test_supported_tracking_store_on_a_volume_is_accepted(capsys, uri, options):
    _, job, _ = render_manifests(capsys, "--volume=data:/data", f"--tracking-uri={uri}", *options)
    assert {"name": "MLFLOW_TRACKING_URI", "value": uri} in job["spec"]["template"]["spec"]["containers"][0]["env"]


@pytest.mark.parametrize("recipe", ["quick", "pimi-taobao", "surge-paper"])
def test_pod_arguments_reproduce_the_recipe_config(capsys, recipe):
    _, job, _ = render_manifests(capsys, f"--recipe={recipe}", "--set=evaluation.cutoffs=5,7")
    options = build_parser().parse_args(["train", *job["spec"]["template"]["spec"]["containers"][0]["args"]])
    assert build_config(settings=options.settings) == build_config(
        recipe=recipe, settings={"evaluation.cutoffs": [5, 7]}
    )


def test_environment_values_are_escaped(capsys):
    _, job, _ = render_manifests(capsys, "--env=NOTE=$(AWS_SECRET_ACCESS_KEY): no\n- x")
    assert job["spec"]["template"]["spec"]["containers"][0]["env"][-1]["value"] == "$$(AWS_SECRET_ACCESS_KEY): no\n- x"


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--out=run", "ephemeral storage"),
        ("--out=/tmp/run", "ephemeral storage"),
        ("--out=/data/../run --volume=data:/data", "ephemeral storage"),
        ("--out=/database/run --volume=data:/data", "ephemeral storage"),
        ("--out=/data/run --volume=data:/data:ro", "read-only"),
        ("--warm-start=yesterday", "ephemeral storage"),
        ("--tracking-uri=sqlite:///mlflow.db", "ephemeral storage"),
        ("--tracking-uri=./mlruns", "ephemeral storage"),
        ("--env=CHRONOREC_ARTIFACT_LOCATION=/models", "ephemeral storage"),
        ("--tracking-uri=/data/mlruns --volume=data:/data", "sqlite:////data/mlruns/mlflow.db"),
        ("--tracking-uri=file:///data/mlruns --volume=data:/data", "file store"),
        ("--tracking-uri=http://localhost:5000", "the pod itself"),
        ("--tracking-uri=postgresql://mlflow:hunter2@db/mlflow", "--secret"),
        ("--env=AWS_SECRET_ACCESS_KEY=hunter2", "--secret"),
        ("--out=s3://key:hunter2@shop/run", "--secret"),
        ("--name=My_Job", "--name"),
        (f"--name={'a' * 61} --nodes=11", "at most 60"),
        ("--memory=32GB", "32Gi"),
        ("--nodes=0", "--nodes"),
        ("--set=model.dims=32", "model.dim"),
    ],
)
def test_invalid_job_options_are_rejected(capsys, options, expected_message):
    code, stdout, stderr = cli(capsys, *SUBMIT_ARGUMENTS, *options.split())
    assert (code, stdout) == (2, "") and expected_message in stderr and "hunter2" not in stderr


@pytest.mark.parametrize("text", ["y", "n", "1e3", "089", "0o7", "no", "null", "1_000"])
def test_ambiguous_yaml_strings_are_quoted(capsys, text):
    _, stdout, _ = cli(capsys, *SUBMIT_ARGUMENTS, f"--env=A={text}", f"--node-selector={text}={text}")
    scalars = [event for event in yaml.parse(stdout) if getattr(event, "value", None) == text]
    assert len(scalars) == 3 and all(event.style == '"' for event in scalars)
