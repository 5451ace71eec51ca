"""Run with the first release's source on the path. It fills the working directory with what that release stores."""

import json
from pathlib import Path

import pandas as pd

import chronorec

SETTINGS = {"model.dim": 16, "model.max_length": 12, "train.max_steps": 60, "train.validate_every": 20}
SEARCH = {"model": "sasrec", "settings": SETTINGS | {"train.max_steps": 20}}
READING = {"where": "category <> 1", "items": "items.csv"}
BUNDLES = ["out/bundle", "pimi-bundle", "timelyrec-bundle", "warm-bundle", "models:/shop@champion"]
RUNS = ["out/run", "pimi", "timelyrec", "warm", "copies-run"]


def describe_artifacts():
    """What every later release must reproduce."""
    lists = {
        bundle: chronorec.load(bundle).recommend("history.csv", at=1_730_000_000).to_pydict() for bundle in BUNDLES
    }
    datasets = {name: chronorec.inspect(name).model_dump() for name in ("out/dataset", "dataset", "copies")}
    events = {name: chronorec.inspect(name, "3").model_dump() for name in datasets}
    metrics = {run: chronorec.evaluate(run).metrics for run in RUNS}
    return {"lists": lists, "datasets": datasets, "events": events, "metrics": metrics}


def create_artifacts():
    log = pd.read_csv(chronorec.synth("shop.csv", events=12_000, users=400, items=301).log).sort_values("timestamp")
    for name, rows in {"first": log[:8000], "second": log[8000:10_000], "third": log[10_000:]}.items():
        rows.to_csv(f"{name}.csv", index=False)
    log.query("user_id <= 20 and category != 1").to_csv("history.csv", index=False)
    log[["item_id", "category"]].drop_duplicates().to_csv("items.csv", index=False)

    chronorec.run("first.csv", "out", settings=SETTINGS, **READING)
    chronorec.promote("out/run", "shop", force=True)
    chronorec.prepare("first.csv", "dataset", category="category", timezone="Asia/Tokyo")
    for model, options in {"pimi": {"index": "IVF4,Flat", "shards": 2}, "timelyrec": {}}.items():
        chronorec.train("dataset", model, model=model, settings=SETTINGS, final_fit=True)
        chronorec.export(model, f"{model}-bundle", **options)
    chronorec.train("dataset", "two-ranks", model="ticoserec", settings=SETTINGS | {"train.max_steps": 7}, nproc=2)
    chronorec.tune("out/dataset", "search", trials=2, **SEARCH)
    chronorec.prepare("second.csv", "dataset", append=True)
    chronorec.train("dataset", "warm", warm_start="pimi", settings={"train.max_steps": 10})
    chronorec.export("warm", "warm-bundle")
    chronorec.train("out/dataset", "leaky", warm_start="out/run/final", settings={"train.max_steps": 1})
    pd.concat([log[:50], log]).to_csv("copies.csv", index=False)
    chronorec.prepare("copies.csv", "copies", split="leave-one-out")
    chronorec.train("copies", "copies-run", settings=SETTINGS)
    Path("expected.json").write_text(json.dumps(describe_artifacts()))


if __name__ == "__main__":
    assert "release" in chronorec.__file__
    create_artifacts()
