"""Time RePlay's SASRec on its fastest path, with length buckets and shared negatives, in RePlay's environment.

Arguments: EVENTS.csv SETTINGS_AS_JSON. With `goal`, it trains until test NDCG@10 reaches that value.
With `gpu`, it trains in bf16, where its length buckets fail; it first prints "ready" and waits for a line.
"""

import json
import sys
import time
from typing import Any

import lightning
import numpy as np
import pandas as pd
import torch
from replay.data import FeatureHint, FeatureSource, FeatureType
from replay.data.nn import ParquetModule, TensorFeatureInfo, TensorFeatureSource, TensorSchema
from replay.nn.lightning import LightningModule
from replay.nn.lightning.callback import TorchTopItemsCallback
from replay.nn.lightning.optimizer import OptimizerFactory
from replay.nn.lightning.postprocessor import SeenItemsFilter
from replay.nn.loss import CESampled
from replay.nn.sequential import LengthBucketedQueryEncoder, SasRec
from replay.nn.transform import UniformNegativeSamplingTransform
from replay.nn.transform.template import make_default_sasrec_transforms

BUCKETS_PER_BATCH = 8
GPU_WARMUP_STEPS = 30
DISABLED_FEATURES = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)


class ReplayBenchmark(lightning.Callback):
    """Counts every loss term, and starts timing after the first step to exclude RePlay's start-up."""

    def __init__(self, events_path: str, settings: dict[str, Any]) -> None:
        self.settings, self.item_count = settings, settings["items"]
        histories = pd.read_csv(events_path).groupby("user")["item"].agg(list).tolist()
        pd.DataFrame({"item_id": [items[:-2] for items in histories if len(items) > 3]}).to_parquet("train.parquet")
        test_histories, self.test_targets = (
            [items[:-1] for items in histories],
            torch.tensor([items[-1] for items in histories]),
        )
        pd.DataFrame(
            {"user_id": range(len(test_histories)), "item_id": test_histories, "seen": test_histories}
        ).to_parquet("test.parquet")
        self.max_history_length = max(map(len, test_histories))
        self.last_step_time: float | None = None
        self.result = {"targets": 0, "seconds": 0.0}

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        if self.settings.get("gpu") and trainer.global_step <= GPU_WARMUP_STEPS:
            if trainer.global_step == GPU_WARMUP_STEPS:
                print("ready", flush=True)
                input()
            return
        if self.last_step_time is not None:
            self.result["targets"] += batch["target_padding_mask"].sum()  # on the device, to avoid a sync
            self.result["seconds"] += time.perf_counter() - self.last_step_time
        self.last_step_time = time.perf_counter()

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if "goal" in self.settings and trainer.current_epoch + 1 >= self.settings["first_look"]:
            self.evaluate_full_ranking()
            self.result["epochs"] = trainer.current_epoch + 1
            trainer.should_stop = self.result["ndcg"] >= self.settings["goal"]
            self.model.train()
            self.last_step_time = time.perf_counter()

    def evaluate_full_ranking(self) -> None:
        start_time, top_items = (
            time.perf_counter(),
            TorchTopItemsCallback(10, "user_id", [SeenItemsFilter(self.item_count, "seen")]),
        )
        shapes = {
            "user_id": {},
            "item_id": self.get_padding_spec(0),
            "seen": {"shape": self.max_history_length, "padding": self.item_count},
        }
        data_module = ParquetModule(256, {"predict": shapes}, self.transforms, predict_path="test.parquet")
        with torch.random.fork_rng():
            predictor = lightning.Trainer(accelerator="cpu", callbacks=[top_items], **DISABLED_FEATURES)
            predictor.predict(LightningModule(self.model), datamodule=data_module, return_predictions=False)
        users, top_k, _ = top_items.get_result()
        target_ranks = (top_k == self.test_targets[users, None]).nonzero()[:, 1].numpy()
        self.result |= {
            "ndcg": (1 / np.log2(target_ranks + 2)).sum() / len(users),
            "ranking": time.perf_counter() - start_time,
        }

    def get_padding_spec(self, extra_length: int) -> dict[str, int]:
        return {"shape": self.settings["model.max_length"] + extra_length, "padding": self.item_count}

    def train_model(self) -> None:
        settings, dim = self.settings, self.settings["model.dim"]
        item_feature = TensorFeatureInfo(
            "item_id",
            feature_type=FeatureType.CATEGORICAL,
            feature_hint=FeatureHint.ITEM_ID,
            feature_sources=[TensorFeatureSource(FeatureSource.INTERACTIONS, "item_id")],
            is_seq=True,
            cardinality=self.item_count,
            padding_value=self.item_count,
            embedding_dim=dim,
        )
        schema = TensorSchema([item_feature])
        body = SasRec.from_params(
            schema,
            embedding_dim=dim,
            num_heads=settings["model.heads"],
            num_blocks=settings["model.layers"],
            max_sequence_length=settings["model.max_length"],
            dropout=settings["model.dropout"],
        ).body
        device_options = {"accelerator": "auto", "devices": 1, "precision": "bf16-mixed"}
        if not settings.get("gpu"):
            device_options = {"accelerator": "cpu"}
            body.encoder = LengthBucketedQueryEncoder(body.encoder, settings["train.batch_size"] // BUCKETS_PER_BATCH)
        self.model, self.transforms = SasRec(body=body, loss=CESampled()), make_default_sasrec_transforms(schema)
        self.transforms["train"].append(UniformNegativeSamplingTransform(self.item_count, settings["loss.negatives"]))
        shapes = {"train": {"item_id": self.get_padding_spec(1)}}
        limits = {"max_steps": settings["train.max_steps"], "max_epochs": -1, "limit_val_batches": 0}
        lightning.Trainer(callbacks=[self], **device_options, **limits, **DISABLED_FEATURES).fit(
            LightningModule(self.model, OptimizerFactory(learning_rate=settings.get("train.learning_rate", 0.001))),
            datamodule=ParquetModule(settings["train.batch_size"], shapes, self.transforms, train_path="train.parquet"),
        )


if __name__ == "__main__":
    torch.manual_seed(0)
    benchmark = ReplayBenchmark(sys.argv[1], json.loads(sys.argv[2]))
    benchmark.train_model()
    benchmark.result["targets"] = int(benchmark.result["targets"])
    if benchmark.settings.get("rank"):
        benchmark.evaluate_full_ranking()
    print(
        json.dumps(benchmark.result | {"targets_per_second": benchmark.result["targets"] / benchmark.result["seconds"]})
    )
