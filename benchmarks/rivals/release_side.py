"""Measure the first release's training rate with its defaults. gpu.py puts that release's source on PYTHONPATH.

Arguments: DATASET SETTINGS_AS_JSON. It warms up, prints "ready", and measures once it reads a line.
"""

import json
import sys
import tempfile

import torch

import chronorec

WARMUP_STEPS, MEASURED_STEPS = (20, 80) if torch.cuda.is_available() else (1, 1)

with tempfile.TemporaryDirectory() as run_directory:
    settings = json.loads(sys.argv[2]) | {"train.validate": False}
    before = chronorec.train(sys.argv[1], run_directory, settings=settings | {"train.max_steps": WARMUP_STEPS})
    print("ready", flush=True)
    input()
    after = chronorec.train(
        sys.argv[1], run_directory, settings=settings | {"train.max_steps": WARMUP_STEPS + MEASURED_STEPS}
    )
    print(json.dumps({"targets_per_second": (after.targets - before.targets) / (after.seconds - before.seconds)}))
