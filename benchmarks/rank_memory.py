"""Measure each rank's peak memory as a large table is sharded over more ranks. See docs/performance.md."""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa

import chronorec

CHRONOREC = [sys.executable, "-m", "chronorec"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def measure_peak_memory(command: list[str]) -> str:
    """Run `command`, and format the peak RSS in GiB of each torchrun worker, or else of the process itself."""
    job, peak_by_pid = psutil.Popen(command, stdout=subprocess.DEVNULL), {}
    while job.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):
            for process in job.children() if command[:3] == TORCHRUN[:3] else [job]:
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak_by_pid[process.pid] = int(status.split("VmHWM:")[1].split()[0]) / 2**20
        time.sleep(0.05)
    if job.returncode:
        sys.exit(f"{' '.join(command)} failed")
    return " ".join(f"{peak:.2f}" for peak in peak_by_pid.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--dim", type=int, default=256)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    settings = [
        "model.name=sasrec",
        f"model.dim={options.dim}",
        "train.max_steps=5",
        "train.batch_size=96",
        "tables.sharding=row-wise",
    ]
    settings += ["evaluation.max_events=50", "evaluation.max_events_in_training=50"]
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        # Every item has a training event, so the index is as large as the table. Then some items become popular.
        popular_items = np.random.default_rng(0).zipf(1.2, options.items // 2) % options.items
        items = np.concatenate([np.arange(options.items), popular_items])
        times = np.arange(len(items))
        log = pa.table({"user_id": times % max(options.items // 20, 1), "item_id": items, "timestamp": times})
        chronorec.prepare(log, "dataset")
        print(f"The table takes {options.items * options.dim * 4 / 2**30:.2f} GiB. Peak GiB of each process:")
        for world_size in options.ranks:
            launcher = [*TORCHRUN, f"--nproc-per-node={world_size}", "-m", "chronorec"]
            train = [
                *launcher,
                "train",
                "dataset",
                f"--out=run-{world_size}",
                *(f"--set={setting}" for setting in settings),
            ]
            evaluate = [*launcher, "evaluate", f"run-{world_size}"]
            print(f"{world_size} ranks: train {measure_peak_memory(train)}; evaluate {measure_peak_memory(evaluate)}")
        export = [*CHRONOREC, "export", f"run-{world_size}", "--out=bundle", "--index=Flat", "--shards=16"]
        print(f"export {measure_peak_memory(export)}")


if __name__ == "__main__":
    main()
