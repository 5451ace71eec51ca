"""Real MLflow and PostgreSQL servers on loopback."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from support import find_free_port, wait_until


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class MlflowServer:
    def __init__(self, jobs, directory):
        self.jobs, self.directory, self.port = jobs, directory, find_free_port()
        self.uri = f"http://127.0.0.1:{self.port}"

    def start(self):
        self.job = self.jobs(
            Path(sys.executable).with_name("mlflow"),
            "server",
            "--host=127.0.0.1",
            f"--port={self.port}",
            "--workers=1",
            f"--backend-store-uri=sqlite:///{self.directory}/server.db",
            f"--artifacts-destination={self.directory}/files",
            MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
        )
        wait_until(lambda: self.job.poll() is not None or is_listening(self.port))
        assert self.job.poll() is None, self.job.stderr_text
        return self


@contextmanager
def run_postgres(password):
    """Yield the port of a server whose user and database are both `postgres`."""
    user, port = "nobody" if os.getuid() == 0 else None, find_free_port()  # PostgreSQL refuses to run as root
    with tempfile.TemporaryDirectory() as directory:

        def run_program(*command):
            subprocess.run(command, user=user, cwd=directory, check=True, stdout=subprocess.DEVNULL)

        if user:
            shutil.chown(directory, user)
        Path(directory, "password").write_text(password)
        run_program("initdb", "-D", "data", "-U", "postgres", "--pwfile=password", "--auth=scram-sha-256", "--no-sync")
        options = f"-h 127.0.0.1 -p {port} -k {directory} -F"
        run_program("pg_ctl", "start", "-D", "data", "-l", "log", "-o", options)
        try:
            yield port
        finally:
            run_program("pg_ctl", "stop", "-D", "data", "-m", "immediate")
