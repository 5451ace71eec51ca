import os
from contextlib import closing
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import chronorec
from support.processes import JobLauncher

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
os.environ.update(OMP_NUM_THREADS="1", MLFLOW_DISABLE_TELEMETRY="true")
if not os.environ.get("CHRONOREC_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Child processes import `support`, and this checkout's source.
os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), str(Path(__file__).parents[1] / "src")])
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def tracking_store(tmp_path_factory):
    """One MLflow store per test process, since creating one takes seconds."""
    directory = tmp_path_factory.mktemp("tracking")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{directory}/mlflow.db")
        yield


@pytest.fixture(scope="session")
def shop_log(tmp_path_factory):
    return chronorec.synth(tmp_path_factory.mktemp("shop") / "shop.csv", events=12_000, users=400, items=301).log


@pytest.fixture(scope="session")
def shop(shop_log):
    return chronorec.prepare(shop_log, shop_log.parent / "dataset", category="category").dataset


@pytest.fixture(scope="session")
def store():
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "testing")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        client = boto3.client("s3")
        client.create_bucket(Bucket="shop")
        yield client
    server.stop()


@pytest.fixture
def jobs(tmp_path):
    """A `JobLauncher` whose remaining processes are killed at teardown."""
    with closing(JobLauncher(tmp_path)) as launcher:
        yield launcher
