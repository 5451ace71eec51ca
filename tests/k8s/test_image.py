import os
import shutil
from contextlib import closing
from functools import partial

import pytest

import chronorec
from support import SMALL_SETTINGS
from support.deployed import request_recommendations, run_json
from support.services.images import PROGRAMS, ImageBuilder, run_command

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("image")]

# Finds the compiler and the headers as triton/runtime/build.py does.
COMPILE_EXTENSION = """
import pathlib, subprocess, sys, sysconfig
compiler, source = sys.argv[1:]
pathlib.Path(source).write_text('''
    #include <Python.h>
    static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "extension", "compiled"};
    PyMODINIT_FUNC PyInit_extension(void) { return PyModule_Create(&module); }
''')
include_directory = sysconfig.get_path("include")
subprocess.run([compiler, source, "-shared", "-fPIC", f"-I{include_directory}", "-o", "extension.so"], check=True)
import extension
print(extension.__doc__)
"""


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    if os.geteuid() != 0 or not all(map(shutil.which, PROGRAMS)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Building the image needs root and {PROGRAMS}")
    with closing(ImageBuilder(tmp_path_factory.mktemp("images"))) as builder:
        builder.build_base()
        yield builder


@pytest.fixture(scope="module")
def image(builder):
    return builder.build_target("cpu")


@pytest.fixture
def volume(tmp_path):
    (tmp_path / "volume").mkdir()
    (tmp_path / "volume").chmod(0o777)
    return tmp_path / "volume"


def test_end_to_end_workflow_runs_unprivileged_on_a_read_only_root(image, volume, shop_log, jobs):
    shutil.copy(shop_log, volume / "shop.csv")
    tracking_variable = "MLFLOW_TRACKING_URI=sqlite:////mnt/mlflow.db"
    command = image.wrap_command(tracking_variable, *image.config["Entrypoint"], volume=volume)
    options = ["--recipe=quick", "--nproc=2", "--set=train.max_epochs=2", "--out=/mnt/out"]
    result = run_json(jobs, *command, "run", "/mnt/shop.csv", *options)
    assert result["trained"]["tables"] == "torchrec" and result["metrics"]["hr@10"] > result["baseline"]["hr@10"]
    assert (volume / "out/bundle").stat().st_uid == 1000 == int(image.config["User"])
    run_json(jobs, *command, "promote", "/mnt/out/run", "--name=shop")
    assert request_recommendations(jobs, *command, "serve", "models:/shop@champion")["version"] == "1"


def test_a_bundle_that_another_user_exported_is_served(image, volume, shop, jobs, tmp_path):
    bundle = volume / "bundle"
    chronorec.export(
        chronorec.train(shop, tmp_path / "run", settings=SMALL_SETTINGS | {"train.max_steps": 5}).run, bundle
    )
    command = image.wrap_command("chronorec", "serve", "/mnt/bundle", volume=volume)
    assert request_recommendations(jobs, *command)["version"] == chronorec.load(bundle).version


def test_image_has_its_extras_and_no_build_files(image, volume):
    wrap_command = partial(image.wrap_command, volume=volume)
    script = (
        "import boto3, deltalake, getpass, os, s3fs; print(getpass.getuser(), os.statvfs('/').f_flag & os.ST_RDONLY)"
    )
    assert (
        run_command(*wrap_command("python", "-c", script, user=12345)) == "chronorec 1"
    )  # a user id with no passwd entry
    assert run_command(*wrap_command("pip", "check")) == "No broken requirements found."
    assert run_command(*wrap_command("pip", "config", "list")) == ":env:.no-cache-dir='1'"
    build_file_patterns = ("etc/xdg/*", "etc/apt/sources.list*", "root/.cache", "source", "tmp/*")
    assert [path for pattern in build_file_patterns for path in image.root.glob(pattern)] == []


def test_cuda_base_image_compiles_python_extensions(builder, volume):
    image = builder.build_target("compiler")
    for arguments in (("gcc", "extension.c"), ("g++", "extension.cpp")):
        command = image.wrap_command("python", "-c", COMPILE_EXTENSION, *arguments, volume=volume)
        assert run_command(*command) == "compiled"
