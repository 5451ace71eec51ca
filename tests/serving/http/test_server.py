import os
import resource
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

import httpx
import pandas as pd
import pytest
from mlflow import MlflowClient

import chronorec
from chronorec.serving.http import schemas
from support import SMALL_SETTINGS, cli, find_free_port, wait_until
from support.processes import CHRONOREC, JobLauncher
from support.services.servers import is_listening

pytestmark = pytest.mark.xdist_group("server")
SHORT_TRAINING = SMALL_SETTINGS | {"train.max_steps": 60, "train.validate": False}
EVENT = {"item_id": "1", "timestamp": 1_710_000_000}


def start_server(jobs, source, *options, program=CHRONOREC, **environment):
    job = jobs(*program, "serve", source, "--port", port := find_free_port(), "--poll=0.1", *options, **environment)
    wait_until(lambda: job.poll() is not None or is_listening(port))
    assert job.poll() is None, job.stderr_text
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)


@pytest.fixture(scope="module")
def directory(shop, tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    for seed in range(2):
        chronorec.train(shop, directory / f"run-{seed}", settings=SHORT_TRAINING | {"seed": seed})
    chronorec.export(directory / "run-0", directory / "bundle")
    return directory


@pytest.fixture(scope="module")
def client(directory):
    with (
        closing(JobLauncher(directory)) as jobs,
        start_server(jobs, directory / "bundle", CHRONOREC_TOKEN="open-sesame") as client,
    ):
        client.headers["Authorization"] = "Bearer open-sesame"
        yield client


@pytest.mark.parametrize("use_iso_times", [False, True])
def test_http_results_match_python_api(client, directory, shop_log, use_iso_times):
    log = pd.read_csv(shop_log).query("user_id <= 3")[["user_id", "item_id", "timestamp"]]
    options = {"top": 4, "seen": "drop", "block": [1, "2"], "at": "2024-05-01"}
    recommender = chronorec.load(directory / "bundle")
    expected = recommender.recommend(log, **options).to_dict("records")
    if use_iso_times:
        log["timestamp"] = pd.to_datetime(log["timestamp"], unit="s").astype(str)
    response = client.post("/recommend", json={"history": log.to_dict("records"), **options}).json()
    assert response["recommendations"] == expected and response["version"] == recommender.version
    assert client.post("/explain", json={"history": [EVENT]}).json() == recommender.explain([EVENT]).model_dump()


def test_user_without_history_is_reported_in_response_and_metrics(client):
    for history in ([], [EVENT | {"item_id": "never sold"}], [{"user_id": "ada", "item_id": None}]):
        response = client.post("/recommend", json={"history": history}).json()
        assert (
            response["users_without_history"] == 1
            and [row["score"] for row in response["recommendations"]] == [None] * 10
        )
    metrics = client.get("/metrics").text
    assert "chronorec_unknown_items_total 1.0" in metrics and 'seconds_count{path="/recommend",status="200"}' in metrics


def test_token_is_required_except_for_health_and_readiness(client):
    for header in ("", "Bearer wrong", "open-sesame"):
        status_codes = [
            client.get(path, headers={"Authorization": header}).status_code
            for path in ("/health", "/ready", "/metrics")
        ]
        assert status_codes == [200, 200, 401]
        assert client.post("/recommend", json={"history": []}, headers={"Authorization": header}).status_code == 401
    assert {"/recommend", "/explain", "/when"} <= client.get("/openapi.json").json()["paths"].keys()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"history": [EVENT], "top": schemas.MAX_TOP + 1}, "top"),
        ({"history": [EVENT] * (schemas.MAX_EVENTS + 1)}, "history"),
        ({"history": [EVENT | {"user_id": n} for n in range(101)], "top": 1000}, "user count times top"),
        ({"history": [{"item_id": "1"}]}, "timestamp"),
        ({"history": [EVENT | {"timestamp": "noon"}]}, "noon"),
        ({"history": [EVENT | {"timestamp": 10**30}]}, "time"),
        ({"history": [EVENT], "at": "teatime"}, "teatime"),
        ({"history": [EVENT], "k": 3}, "k"),
        ({"history": "/etc/passwd"}, "list"),
    ],
)
def test_invalid_request_returns_short_422(client, body, message):
    response = client.post("/recommend", json=body)
    assert response.status_code == 422 and message in response.text and len(response.text) < 500


def test_oversized_body_returns_413_with_or_without_content_length(client):
    for content in (bytes(schemas.MAX_BODY_BYTES + 1), iter([bytes(2**20)] * 5)):
        assert (
            client.post("/recommend", content=content, headers={"Content-Type": "application/json"}).status_code == 413
        )


def open_connection(client, data=b""):
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60)
    connection.sendall(data)
    return connection


def start_limited_server(jobs, bundle, setup, *options):
    """Start a server whose process first executes the statements `setup`, which lower some limits."""
    program = (
        f"import resource; from chronorec.serving.http import schemas; {setup}; "
        "from chronorec.tools import cli; cli.main()"
    )
    return start_server(jobs, bundle, *options, program=[sys.executable, "-c", program])


def test_idle_connections_block_no_request_and_the_oldest_are_evicted(directory, jobs):
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)  # for the clients
    setup = "resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1024))"
    with start_limited_server(jobs, directory / "bundle", setup) as client, ExitStack() as stack:
        connections = []
        for _ in range(103):
            connections += [stack.enter_context(open_connection(client)) for _ in range(10)]
            assert client.get("/health", headers={"Connection": "close"}).status_code == 200
        assert client.post("/recommend", json={"history": [EVENT]}).status_code == 200
        assert connections[0].recv(1) == b""
        connections[-500].sendall(b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n")
        assert connections[-500].recv(12) == b"HTTP/1.1 200"
    assert "Too many open files" not in jobs.started[0].stderr_text


@pytest.mark.slow
def test_stalled_clients_time_out_and_only_model_requests_are_limited(directory, jobs):
    setup = "schemas.MAX_ACTIVE_REQUESTS = 1; schemas.BODY_TIMEOUT_SECONDS = 3"
    headers = b"POST /recommend HTTP/1.1\r\nHost: test\r\nContent-Length: 9\r\nExpect: 100-continue\r\n\r\n"
    with (
        start_limited_server(jobs, directory / "bundle", setup, "--idle-timeout=1") as client,
        open_connection(client) as idle_connection,
        open_connection(client, headers[:20]) as incomplete_headers,
        open_connection(client, headers) as missing_body,
    ):
        assert missing_body.recv(1024).startswith(b"HTTP/1.1 100")
        assert client.post("/recommend", json={"history": [EVENT]}).status_code == 503
        assert [client.get(path).status_code for path in ("/health", "/ready", "/metrics")] == [200] * 3
        assert idle_connection.recv(1) == incomplete_headers.recv(1) == b""
        assert missing_body.recv(12) == b"HTTP/1.1 408"  # the idle timeout spares a request in progress
        wait_until(lambda: client.post("/recommend", json={"history": [EVENT]}).status_code == 200)


@pytest.mark.slow
def test_keep_alive_exceeds_uvicorn_default_of_five_seconds(client):
    with closing(HTTPConnection("127.0.0.1", client.base_url.port, timeout=7)) as connection:
        connection.request("GET", "/health")
        connection.getresponse().read()
        with pytest.raises(TimeoutError):
            connection.sock.recv(1)


def test_non_loopback_host_requires_token(directory, capsys, monkeypatch):
    monkeypatch.delenv("CHRONOREC_TOKEN", raising=False)
    exit_code, _, stderr = cli(capsys, "serve", directory / "bundle", "--host=0.0.0.0", "--port=0")
    assert exit_code == 2 and "CHRONOREC_TOKEN" in stderr


def test_server_reloads_alias_under_load_and_keeps_serving_if_new_version_is_corrupt(directory, jobs):
    chronorec.promote(directory / "run-0", "followed")
    client, stop = start_server(jobs, "models:/followed@champion"), threading.Event()

    def send_requests():
        results = []
        while not stop.wait(0.01):
            response = client.post("/recommend", json={"history": [EVENT]}).raise_for_status().json()
            results.append((response["version"], response["recommendations"][0]["score"]))
        return results

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(send_requests) for _ in range(2)]
        try:
            chronorec.promote(directory / "run-1", "followed", force=True)
            wait_until(lambda: client.get("/ready").json()["version"] == "2")
            first_version_path = MlflowClient().get_model_version("followed", "1").source.removeprefix("file://")
            for index_path in Path(first_version_path).rglob("*.faiss"):
                os.truncate(index_path, 10)
            chronorec.rollback("followed")
            wait_until(lambda: "index-00000.faiss is missing, damaged" in jobs.started[0].stderr_text)
            assert client.get("/ready").json()["version"] == "2"
        finally:
            stop.set()
    results = {result for future in futures for result in future.result()}
    assert sorted(version for version, _ in results) == ["1", "2"]
