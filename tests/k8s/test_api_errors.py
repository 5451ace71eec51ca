import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from support import cli, find_free_port

COMMANDS = (
    ["jobs"],
    ["jobs", "cancel", "shop"],
    ["jobs", "logs", "shop", "--follow"],
    ["submit", "s3://shop/dataset", "--out=s3://shop/run", "--image=chronorec", "--tracking-uri=http://mlflow:5000"],
)


class FailingHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_error(self.server.status)

    do_POST = do_GET


@pytest.fixture
def configure_cluster(tmp_path, monkeypatch):
    def write_config(port):
        config = {
            "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{port}"}}],
            "users": [{"name": "test", "user": {"token": "dummy"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (tmp_path / "config").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))

    return write_config


def test_unreachable_cluster_exits_with_code_1(configure_cluster, capsys):
    configure_cluster(find_free_port())
    for command in COMMANDS:
        code, _, stderr = cli(capsys, *command)
        assert code == 1 and "cannot be reached" in stderr


@pytest.mark.parametrize(("status", "expected_code"), [(401, 2), (403, 2), (429, 1), (500, 1), (503, 1)])
def test_only_a_rejected_request_is_a_user_error(configure_cluster, capsys, status, expected_code):
    with HTTPServer(("127.0.0.1", 0), FailingHandler) as server:
        server.status = status
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        configure_cluster(server.server_port)
        results = [cli(capsys, *command) for command in COMMANDS]
        server.shutdown()
    assert all(code == expected_code and "returned an error" in stderr for code, _, stderr in results), results
