"""Time torch-rechub's models with its trainers and loaders, in its environment. Arguments: EVENTS.csv SETTINGS_AS_JSON

The examples are built here with NumPy and are not timed, since torch-rechub's helpers take minutes.
"""

import json
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from torch.utils.data import DataLoader
from torch_rechub.basic.features import SequenceFeature, SparseFeature
from torch_rechub.models.matching import MIND, ComirecSA, YoutubeDNN
from torch_rechub.models.ranking import DIEN
from torch_rechub.trainers import CTRTrainer, MatchTrainer
from torch_rechub.utils.data import TorchDataset

events, settings, rng = pd.read_csv(sys.argv[1]), json.loads(sys.argv[2]), np.random.default_rng(0)
model_name, dim, max_length = settings["model.name"], settings["model.dim"], settings["model.max_length"]
users, items, item_row_count = events["user"].to_numpy(), events["item"].to_numpy() + 1, settings["items"] + 1
positions = events.groupby("user").cumcount().to_numpy()
targets = rng.choice(np.flatnonzero(positions), settings["train.max_steps"] * settings["train.batch_size"])
lengths = np.minimum(positions[targets], max_length)[:, None]
windows = np.where(
    np.arange(max_length) < lengths, items.take(targets[:, None] - lengths + np.arange(max_length), mode="clip"), 0
)
examples = {"user": users[targets], "history": windows, "item": items[targets]}


def build_sequence_features(column: str, pooling: str = "concat", **options: int) -> list[SequenceFeature]:
    return [SequenceFeature(column, item_row_count, dim, pooling=pooling, shared_with="item", **options)]


user_features, labels, rows_per_target = [SparseFeature("user", users.max() + 1, dim)], np.zeros(len(targets), int), 1
if model_name == "dien":  # a target is two rows: itself, and its negative
    labels, rows_per_target = np.arange(len(targets)) % 2, 2
    examples["item"] = np.where(labels, items[targets], rng.integers(1, item_row_count, len(targets)))
    examples["others"] = rng.integers(1, item_row_count, windows.shape) * (windows > 0)
    histories = [build_sequence_features(column, padding_idx=0) for column in ("history", "others")]
    model = DIEN(
        user_features, *histories, [SparseFeature("item", item_row_count, dim, padding_idx=0)], {"dims": [100, 64]}
    )
    trainer = CTRTrainer(model, loss_mode=False)
else:
    examples["others"] = rng.integers(1, item_row_count, (len(targets), settings["loss.negatives"]))
    candidate_features = ([SparseFeature("item", item_row_count, dim)], build_sequence_features("others"))
    model = {
        "youtube-dnn": lambda: YoutubeDNN(
            build_sequence_features("history", "mean", padding_idx=0), *candidate_features, {"dims": [dim]}
        ),
        "comirec-sa": lambda: ComirecSA(user_features, build_sequence_features("history"), *candidate_features),
        "mind": lambda: MIND(user_features, build_sequence_features("history"), *candidate_features, max_length),
    }[model_name]()
    trainer = MatchTrainer(model, mode=2)
step_end_times: list[float] = []


def time_batches(batches: Iterable[Any]) -> Iterator[Any]:
    for batch in batches:
        yield batch
        step_end_times.append(time.perf_counter())


trainer.train_one_epoch(time_batches(DataLoader(TorchDataset(examples, labels), settings["train.batch_size"])))
rate = (
    (len(step_end_times) - 1)
    * settings["train.batch_size"]
    / rows_per_target
    / (step_end_times[-1] - step_end_times[0])
)
print(json.dumps({"targets_per_second": rate}))
