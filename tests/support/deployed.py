"""Run the command line of a separate installation, such as a wheel or an image."""

import json

import httpx

from support import find_free_port, wait_until
from support.services.servers import is_listening


def run_json(jobs, *command, **options):
    return json.loads(jobs(*command, "--json", **options).assert_exit_code(0, 600).output)


def request_recommendations(jobs, *serve_command, **options):
    """Start a server, and return its response to one history."""
    server = jobs(*serve_command, f"--port={(port := find_free_port())}", **options)
    wait_until(lambda: server.poll() is not None or is_listening(port))
    assert server.poll() is None, server.stderr_text
    request = {"history": [{"item_id": "1", "timestamp": "2024-03-09T16:00:00Z"}], "top": 3}
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as client:
        response = client.post("/recommend", json=request).raise_for_status().json()
        assert "chronorec_" in client.get("/metrics").raise_for_status().text
    server.kill_process_tree()
    assert len(response["recommendations"]) == 3 and response["users_without_history"] == 0
    return response
