"""Time RecTools's HSTU with sampled softmax, in RecTools's environment. Arguments: EVENTS.csv SETTINGS_AS_JSON"""

import json
import sys
import time
from typing import Any

import pandas as pd
import pytorch_lightning as lightning
from rectools.dataset import Dataset
from rectools.models import HSTUModel

DISABLED_FEATURES = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)
steps: list[tuple[float, int]] = []
settings = json.loads(sys.argv[2])


class StepTimer(lightning.Callback):
    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        steps.append((time.perf_counter(), int(batch["y"].count_nonzero())))


def create_trainer() -> lightning.Trainer:
    return lightning.Trainer(
        accelerator="cpu", max_steps=settings["train.max_steps"], callbacks=[StepTimer()], **DISABLED_FEATURES
    )


events = pd.read_csv(sys.argv[1]).rename(columns={"user": "user_id", "item": "item_id"})
events = events[events.groupby("user_id").cumcount(ascending=False) >= 2]
HSTUModel(
    n_factors=settings["model.dim"],
    n_blocks=settings["model.layers"],
    n_heads=settings["model.heads"],
    session_max_len=settings["model.max_length"],
    dropout_rate=settings["model.dropout"],
    batch_size=settings["train.batch_size"],
    loss="sampled_softmax",
    n_negatives=settings["loss.negatives"],
    get_trainer_func=create_trainer,
).fit(Dataset.construct(events.assign(datetime=pd.to_datetime(events["time"]), weight=1.0).drop(columns="time")))
print(json.dumps({"targets_per_second": sum(targets for _, targets in steps[1:]) / (steps[-1][0] - steps[0][0])}))
