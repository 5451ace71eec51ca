"""Installations outside the checkout and without TorchRec: at every lower bound, with Petastorm, and for ARM."""

import os
import shutil
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
import torch
from deltalake import write_deltalake
from packaging.requirements import Requirement

import chronorec
from support.deployed import request_recommendations, run_json
from support.services.control_plane import LogEndpoint, start_control_plane

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("installation")]
ROOT = Path(__file__).parents[1]
UV = [sys.executable, "-m", "uv", "--no-cache"]
EXCLUDED_EXTRAS = ("cuda", "petastorm", "dev")  # the first two have exact versions, not lower bounds


def run_command(*command, check=True, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, **options)
    assert not check or process.returncode == 0, process.stderr
    return process


def create_environment(directory):
    """Create a virtual environment and return its bin directory. pip installs torch: it may have a CPU-only index."""
    run_command(sys.executable, "-m", "venv", directory)
    run_command(
        directory / "bin/pip", "install", "--no-deps", "--no-compile", f"torch=={torch.__version__.partition('+')[0]}"
    )
    return directory / "bin"


def write_lower_bounds(requirements, path):
    """Write each lower bound as an exact pin, so that an uninstallable bound fails instead of resolving upwards."""
    pins = [
        f"{requirement.name}=={specifier.version}"
        for requirement in map(Requirement, requirements)
        for specifier in requirement.specifier
        if specifier.operator == ">="
    ]
    path.write_text("\n".join(pins))
    return path


@pytest.fixture(scope="module")
def bin_directory(tmp_path_factory):
    """The bin directory of an environment with the wheel (built from the sdist) and its extras at the lower bounds."""
    directory = tmp_path_factory.mktemp("lower-bounds")
    run_command("git", "clone", ROOT, directory / "clone")
    pyproject = tomllib.loads((directory / "clone/pyproject.toml").read_text())
    optional_dependencies = pyproject["project"]["optional-dependencies"]
    extras = [name for name in optional_dependencies if name not in EXCLUDED_EXTRAS]
    requirements = pyproject["project"]["dependencies"] + [
        line for name in extras for line in optional_dependencies[name]
    ]
    build_pins = write_lower_bounds(pyproject["build-system"]["requires"], directory / "build.txt")
    run_command(*UV, "build", directory / "clone", f"--build-constraints={build_pins}", f"--out-dir={directory}/dist")
    shutil.rmtree(directory / "clone")

    bin_directory, (wheel,) = create_environment(directory / "environment"), directory.glob("dist/*.whl")
    pins = write_lower_bounds(requirements, directory / "pins.txt")
    run_command(
        *UV,
        "pip",
        "install",
        f"--python={bin_directory}/python",
        f"--constraints={pins}",
        f"{wheel}[{','.join(extras)}]",
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH")
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{directory}/mlflow.db")
        yield bin_directory
    shutil.rmtree(directory)


def test_end_to_end_workflow_runs_on_local_tables(bin_directory, jobs, tmp_path):
    (site_packages,) = bin_directory.parent.glob("lib/*/site-packages")
    assert (site_packages / "chronorec/py.typed").exists() and not (site_packages / "models").exists()

    executable, log = bin_directory / "chronorec", tmp_path / "shop.csv"
    run_json(jobs, executable, "synth", "--out", log, "--events=12000", "--users=400", "--items=301")
    run_arguments = [executable, "run", log, "--recipe", "quick", "--out"]
    result = run_json(jobs, *run_arguments, tmp_path / "out")
    assert result["trained"]["tables"] == "local" and result["metrics"]["hr@10"] > result["baseline"]["hr@10"]
    recommendations = run_command(executable, "recommend", tmp_path / "out/bundle", "--history", log).stdout
    assert len(recommendations.splitlines()) == 1 + 10 * result["prepared"]["users"]

    run_json(jobs, executable, "promote", tmp_path / "out/run", "--name=shop")
    assert request_recommendations(jobs, executable, "serve", "models:/shop@champion")["version"] == "1"
    tune_options = ["--trials=2", "--recipe=quick", "--set=train.max_steps=5", "--out", tmp_path / "search"]
    assert run_json(jobs, executable, "tune", tmp_path / "out/dataset", *tune_options)["trials"] == 2

    rejected = run_command(*run_arguments, tmp_path / "two", "--nproc", 2, check=False)
    assert rejected.returncode == 2 and "pip install -r requirements/cpu.txt" in rejected.stderr
    assert not (tmp_path / "two").exists()


def test_delta_s3_and_spark_prepare_the_same_dataset(bin_directory, store, shop_log, jobs, tmp_path):
    expected = chronorec.prepare(shop_log, tmp_path / "expected").fingerprint
    write_deltalake(tmp_path / "table", events := pd.read_csv(shop_log))
    events.to_parquet(tmp_path / "shop.parquet")
    prepare_command = [bin_directory / "chronorec", "prepare"]
    assert (
        run_json(jobs, *prepare_command, tmp_path / "table", "--out=s3://shop/lower-bounds")["fingerprint"] == expected
    )
    spark_command = [*prepare_command, tmp_path / "shop.parquet", "--engine=spark", "--out", tmp_path / "spark"]
    assert run_json(jobs, *spark_command, SPARK_LOCAL_IP="127.0.0.1")["fingerprint"] == expected


def test_the_kubernetes_client_submits_lists_and_cancels(bin_directory, jobs, tmp_path):
    control_plane = start_control_plane(jobs, tmp_path)
    executable, variables = bin_directory / "chronorec", {"KUBECONFIG": str(control_plane.directory / "submitter")}
    submit_arguments = ["submit", "s3://shop/dataset", "--out=s3://shop/run", "--image=chronorec", "--name=old"]
    assert run_json(jobs, executable, *submit_arguments, "--tracking-uri=http://mlflow:5000", **variables)["submitted"]
    with closing(LogEndpoint(control_plane, lambda pod: (200, b"2024-01-01T00:00:00Z step 1\n", False))) as endpoint:
        control_plane.set_status(endpoint.start_pending_pod("old"), phase="Succeeded")
        assert jobs(executable, "jobs", "logs", "old", "--follow", **variables).assert_exit_code(0).output == "step 1\n"
    run_json(jobs, executable, "jobs", "cancel", "old", **variables)
    assert not control_plane.get_object("networkpolicies,jobs")["items"]


def test_petastorm_works_in_a_separate_environment(tmp_path):
    """Install with pip, from a git URL."""
    bin_directory = create_environment(tmp_path / "environment")
    run_command(bin_directory / "pip", "install", "--no-compile", f"chronorec[petastorm] @ git+file://localhost{ROOT}")
    run_command(bin_directory / "python", ROOT / "tests/support/with_petastorm.py", cwd=tmp_path)
    shutil.rmtree(tmp_path / "environment")


@pytest.mark.parametrize(
    ("machine", "requirements", "has_torchrec"),
    [
        ("aarch64", ".[cuda,dev]", False),
        ("aarch64", "-r requirements/cpu.txt\n.[dev]", True),
        ("x86_64", ".[cuda,dev]", True),
    ],
)
def test_makefile_requirements_resolve_on_each_architecture(machine, requirements, has_torchrec):
    target = [f"--python-platform={machine}-manylinux_2_28", "--python-version=3.11"]
    resolved = run_command(*UV, "pip", "compile", "-", *target, input=requirements, cwd=ROOT).stdout
    assert "\ntorch==2.13.0" in resolved and ("\ntorchrec==" in resolved) == has_torchrec
