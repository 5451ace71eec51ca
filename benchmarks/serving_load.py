"""Measure request latency through Python and HTTP, and under bounded load during a reload. See docs/performance.md."""

import argparse
import http.client
import itertools
import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, suppress

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import chronorec
from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.events.schema import ReadOptions
from chronorec.serving.inference.retrieval import compute_query_vectors

SETTINGS = {"train.validate": False, "model.dropout": 0, "loss.negatives": 128, "tables.backend": "local"}
History = list[dict[str, object]]


def format_percentiles(seconds: list[float]) -> str:
    return ", ".join(f"p{p} {np.percentile(seconds, p) * 1000:.2f} ms" for p in (50, 95, 99))


def time_call(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def create_runs(item_count: int, step_count: int) -> list[History]:
    """Train two runs on a log in which every item has a training event, and return some of its users' histories."""
    log = pq.read_table(
        chronorec.synth("log.parquet", events=4 * item_count, users=item_count // 25, items=item_count).log
    )
    log, all_items = log.select(["user_id", "item_id", "timestamp"]), np.arange(1, item_count + 1)
    extra_columns = [all_items // 20 + item_count, all_items, np.full(item_count, log["timestamp"][0].as_py())]
    chronorec.prepare([log, pa.table(extra_columns, names=log.column_names).cast(log.schema)], "dataset", split="none")
    for seed in range(2):
        chronorec.train(
            "dataset", f"run-{seed}", model="sasrec", settings=SETTINGS | {"seed": seed, "train.max_steps": step_count}
        )
    by_user = itertools.groupby(log.slice(0, 50_000).to_pylist(), lambda event: event["user_id"])
    return [list(events)[-50:] for _, events in by_user]


def measure_python_latency(histories: list[History]) -> None:
    torch.set_num_threads(1)
    faiss.omp_set_num_threads(1)
    recommender = chronorec.load("models:/shop@champion")
    bundle, total_seconds, search_seconds = recommender.bundle, [], []
    for history in histories * 2:
        total_seconds.append(time_call(lambda: recommender.recommend(history)))  # noqa: B023
    for history in histories * 2:
        requests, _ = bundle.map_requests(
            next(recommender._reader.read_requests(history, None, ReadOptions(), Counter()))
        )

        def encode_and_search() -> None:
            queries = compute_query_vectors(bundle.model, bundle.tables, requests, DistributedContext())[0]  # noqa: B023
            for shard in bundle.retrieval.index.shards:
                shard.search(queries, 10)

        search_seconds.append(time_call(encode_and_search))
    manifest = recommender.manifest
    print(f"{manifest.shards} x {manifest.index}, {manifest.search_effort}, recall {manifest.index_recall:.3f}")
    print(
        f"Python: {format_percentiles(total_seconds[len(histories) :])}; "
        f"tower and search alone: {format_percentiles(search_seconds)}"
    )


def send_requests(
    port: int, histories: list[History], pause_seconds: float, stop_event: threading.Event
) -> list[tuple[str, float]]:
    connection, results = http.client.HTTPConnection("127.0.0.1", port), []
    for body in itertools.cycle([json.dumps({"history": history}) for history in histories]):
        start_time = time.perf_counter()
        connection.request("POST", "/recommend", body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        text = response.read()
        seconds = time.perf_counter() - start_time
        results.append((json.loads(text)["version"] if response.status == 200 else "failed", seconds))
        if stop_event.wait(pause_seconds):
            break
    return results


def measure_http_load(
    title: str, port: int, histories: list[History], client_count: int, pause_seconds: float, run_during_load: Callable
) -> None:
    stop_event = threading.Event()
    with ThreadPoolExecutor(client_count) as pool:
        futures = [pool.submit(send_requests, port, histories, pause_seconds, stop_event) for _ in range(client_count)]
        try:
            seconds = time_call(run_during_load)
        finally:
            stop_event.set()
    versions, latencies = zip(*(result for future in futures for result in future.result()), strict=True)
    rate, max_milliseconds = len(versions) / seconds, max(latencies) * 1000
    version_counts = dict(Counter(versions))
    print(
        f"{title}: {rate:.0f} a second, {format_percentiles(latencies)}, max {max_milliseconds:.0f} ms; "
        f"by version {version_counts}"
    )


def get_served_version(port: int) -> str | None:
    with suppress(OSError):
        (connection := http.client.HTTPConnection("127.0.0.1", port)).request("GET", "/ready")
        return json.load(connection.getresponse())["version"]
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        histories = create_runs(options.items, options.steps)
        for run in ("run-0", "run-1"):
            print(f"promote: {time_call(lambda: chronorec.promote(run, 'shop', force=True)):.1f} s")  # noqa: B023
        measure_python_latency(histories)
        command = [sys.executable, "-m", "chronorec", "serve", "models:/shop@champion", f"--port={port}", "--poll=1"]
        with subprocess.Popen(command) as server:

            def wait_for_version(version: str) -> None:
                while get_served_version(port) != version and server.poll() is None:
                    time.sleep(0.1)

            def swap_version() -> None:
                chronorec.rollback("shop")
                wait_for_version("1")
                time.sleep(1)

            try:
                wait_for_version("2")
                measure_http_load("HTTP, 1 client", port, histories, 1, 0, lambda: time.sleep(options.seconds))
                measure_http_load("HTTP, 4 clients", port, histories, 4, 0, lambda: time.sleep(options.seconds))
                measure_http_load("Across a swap", port, histories, 4, 0.03, swap_version)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
