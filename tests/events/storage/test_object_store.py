import pandas as pd
import pytest

import chronorec
from chronorec import UserError
from chronorec.events.storage.paths import resolve_path
from chronorec.events.storage.records import create_exclusively
from chronorec.trainer.run.attempts import Attempt, AttemptSupersededError
from support import SMALL_SETTINGS

pytestmark = pytest.mark.xdist_group("object store")


def test_pipeline_on_s3_matches_local_disk(store, shop_log, tmp_path):
    log = pd.read_csv(shop_log)
    rows_by_file = {"day=1/part.csv.gz": log[:5000], "day=2/part.csv.gz": log[5000:8000], "later.parquet": log[8000:]}
    for name, rows in rows_by_file.items():
        (path := tmp_path / "logs" / name).parent.mkdir(parents=True, exist_ok=True)
        rows.to_parquet(path) if name.endswith("parquet") else rows.to_csv(path, index=False)
        store.upload_file(str(path), "shop", f"logs/{name}")
    results = []
    for root in (str(tmp_path), "s3://shop"):
        chronorec.prepare(f"{root}/logs/day=*/*.csv.gz", f"{root}/dataset")
        prepared = chronorec.prepare(f"{root}/logs/later.parquet", f"{root}/dataset", append=True)
        trained = chronorec.train(prepared.dataset, f"{root}/run", settings=SMALL_SETTINGS | {"train.max_steps": 20})
        exported = chronorec.export(trained.run, f"{root}/bundle")
        assert len(chronorec.load(exported.bundle).recommend(log[:1])) == 10
        results.append((prepared.events, prepared.fingerprint, trained.loss, exported.fingerprint))
    assert results[0] == results[1] and results[0][0] == len(log)
    with pytest.raises(UserError, match="already holds something else"):
        chronorec.prepare(shop_log, "s3://shop/logs")


def test_missing_s3_log_and_dataset_are_reported(store, tmp_path):
    with pytest.raises(UserError, match=r"s3://shop/none\.csv does not exist"):
        chronorec.prepare("s3://shop/none.csv", tmp_path / "out")
    with pytest.raises(UserError, match="Expected a dataset"):
        chronorec.inspect("s3://shop/none")


def test_run_on_s3_resumes_prunes_checkpoints_and_fences_attempts(store, shop):
    settings = SMALL_SETTINGS | {"train.validate": False, "checkpoint.every_steps": 2}
    chronorec.train(shop, "s3://shop/resumed", settings=settings | {"train.max_steps": 5})
    trained = chronorec.train(shop, "s3://shop/resumed", settings=settings | {"train.max_steps": 9}, final_fit=True)
    assert (trained.run, trained.resumed_from, trained.steps) == ("s3://shop/resumed", 5, 9) and trained.final_steps
    run = resolve_path(trained.run)
    assert len(list((run / "checkpoints").iterdir())) == 2 and not create_exclusively(run / "attempts/000002", "")
    with pytest.raises(AttemptSupersededError):
        Attempt(run, 1).check_current()
