import os
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml

import chronorec
from chronorec.trainer.run.directory import Run


@pytest.mark.slow
def test_the_nightly_example_appends_warm_starts_and_promotes(shop_log, jobs, tmp_path):
    _, cron_job = yaml.safe_load_all((Path(__file__).parents[2] / "k8s/examples/nightly/nightly.yaml").read_text())
    (container,) = cron_job["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    log, log_directory = pd.read_csv(shop_log), tmp_path / "incoming"
    log_directory.mkdir()
    variables = {"DATA": str(tmp_path), "LOGS": str(log_directory), "MODEL": "nightly", "WARM_START": "yes"}
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.defpath}"
    for night, events in log.groupby(log["timestamp"] > log["timestamp"].quantile(0.85)):
        events.to_csv(log_directory / f"{night}.csv", index=False)
        jobs(*container["command"], *container["args"], JOB=f"night-{int(night)}", **variables).assert_exit_code(0, 300)
    assert chronorec.load("models:/nightly@champion").version == "2"
    assert Run.open(tmp_path / "runs/night-1").manifest.origin.run == "../night-0"
