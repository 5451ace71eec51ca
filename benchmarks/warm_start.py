"""Compare a warm start on the last tenth of a log with training from scratch on all of it. See docs/performance.md."""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

import pandas as pd

import chronorec


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="a CSV file")
    parser.add_argument("--time", default="timestamp", help="its column of Unix times or ISO dates")
    parser.add_argument("--new-share", type=float, default=0.1)
    parser.add_argument("--model", help="default: the default model")
    options = parser.parse_args()
    log = pd.read_csv(options.log)
    is_new = log[options.time].rank(pct=True) > 1 - options.new_share
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        chronorec.prepare(log[~is_new], "dataset")
        chronorec.train("dataset", "earlier", model=options.model)
        chronorec.prepare(log[is_new], "dataset", append=True)
        for run, source_run in (("scratch", None), ("warm", "earlier")):
            start_time = time.perf_counter()
            trained = chronorec.train("dataset", run, model=options.model, warm_start=source_run)
            seconds = time.perf_counter() - start_time
            validation_ndcg, test_ndcg = trained.validation["ndcg@10"], chronorec.evaluate(run).metrics["ndcg@10"]
            print(
                f"{run:8}{seconds:7.1f} s, {trained.steps:5,} steps; "
                f"NDCG@10 {validation_ndcg:.4f}, on test {test_ndcg:.4f}"
            )


if __name__ == "__main__":
    main()
