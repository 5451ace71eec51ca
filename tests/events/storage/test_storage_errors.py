"""Missing, forbidden and temporary errors of an object store, and file systems without hard links."""

import errno
import itertools
import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
from deltalake import write_deltalake

import chronorec
from chronorec.events.errors import AccessDeniedError, StorageError, StorageUnavailableError
from chronorec.events.storage.object_store import ObjectStore
from chronorec.events.storage.paths import resolve_path
from chronorec.events.storage.records import create_exclusively
from chronorec.tools.diagnostics.probes import check_readable, check_writable
from chronorec.trainer.run.checkpoints import CheckpointStore
from support import SMALL_SETTINGS, cli, create_log
from support.processes import CHRONOREC, build_train_arguments
from support.services.storage_proxy import DISCONNECT, TRUNCATE, UNCONDITIONAL, StorageProxy

pytestmark = pytest.mark.xdist_group("object store")
DENIED, UNAVAILABLE = (403, "AccessDenied"), (503, "ServiceUnavailable")
SHORT_RUN_SETTINGS = SMALL_SETTINGS | {"train.max_steps": 4, "train.validate": False, "checkpoint.every_steps": 2}


@pytest.fixture
def proxy(store, monkeypatch):
    with StorageProxy(os.environ["AWS_ENDPOINT_URL"]) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("CHRONOREC_STORAGE_RETRY_SECONDS", "0")
        monkeypatch.setattr(ObjectStore, "retries", 2)
        ObjectStore.clear_instance_cache()
        yield server
        ObjectStore.clear_instance_cache()
        server.shutdown()


@pytest.fixture(scope="module")
def s3_prepare_result(store, shop_log):
    """A dataset on S3, and its source log as one CSV file and one Parquet file."""
    log = pd.read_csv(shop_log)
    resolve_path("s3://shop/faults/logs/1.csv").write_text(log[:6000].to_csv(index=False))
    resolve_path("s3://shop/faults/logs/2.parquet").write_bytes(log[6000:].to_parquet())
    return chronorec.prepare("s3://shop/faults/logs", "s3://shop/faults/dataset")


def fail_requests(request_indexes, fault):
    counter = itertools.count()
    return lambda request: fault if next(counter) in request_indexes else None


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ((403, "InvalidAccessKeyId"), "is denied (list_objects_v2: InvalidAccessKeyId"),
        ((403, "RequestTimeTooSkewed"), "is denied (list_objects_v2: RequestTimeTooSkewed"),
        ((400, "ExpiredToken"), "is denied (list_objects_v2: ExpiredToken"),
        (UNAVAILABLE, "temporarily unavailable"),
        (DISCONNECT, "temporarily unavailable"),
    ],
)
def test_forbidden_and_temporary_errors_exit_with_1(s3_prepare_result, proxy, capsys, tmp_path, fault, expected):
    proxy.get_fault = lambda request: fault
    for command in (["inspect", s3_prepare_result.dataset], ["prepare", "s3://shop/faults/logs", "--out", tmp_path]):
        exit_code, _, message = cli(capsys, *command)
        assert exit_code == 1 and expected in message and "damaged" not in message


@pytest.mark.parametrize("key", ["1.csv", "2.parquet", "00003.parquet", "users.parquet", "manifest.json"])
@pytest.mark.parametrize(("fault", "expected"), [(DENIED, AccessDeniedError), (TRUNCATE, StorageUnavailableError)])
def test_unreadable_file_raises_storage_error(s3_prepare_result, proxy, tmp_path, key, fault, expected):
    proxy.get_fault = lambda request: fault if request.method == "GET" and request.key.endswith(key) else None
    with pytest.raises(expected):
        if key[0] in "12":
            chronorec.prepare("s3://shop/faults/logs", tmp_path)
        else:
            chronorec.inspect(s3_prepare_result.dataset, user="1"), chronorec.inspect(s3_prepare_result.dataset)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [(DENIED, AccessDeniedError), (UNAVAILABLE, StorageUnavailableError), (DISCONNECT, StorageUnavailableError)],
)
def test_delta_client_errors_are_classified(store, proxy, tmp_path, fault, expected):
    write_deltalake(tmp_path / "table", create_log([(1, 2, 3)]))
    resolve_path("s3://shop").fs.put(f"{tmp_path}/table/", "shop/faults/delta", recursive=True)
    proxy.get_fault = lambda request: fault if request.method == "GET" and request.key.endswith(".json") else None
    with pytest.raises(expected):
        chronorec.prepare("s3://shop/faults/delta", tmp_path / "dataset")


@pytest.mark.slow
@pytest.mark.parametrize("fault", [UNAVAILABLE, TRUNCATE])
def test_outage_at_any_request_fails_prepare_or_preserves_fingerprint(s3_prepare_result, proxy, tmp_path, fault):
    requests = []
    proxy.get_fault = requests.append
    chronorec.prepare("s3://shop/faults/logs", tmp_path / "counted")
    for index in range(len(requests)):
        proxy.get_fault = fail_requests(range(index, index + (1 if fault == UNAVAILABLE else 2)), fault)
        try:
            prepared = chronorec.prepare("s3://shop/faults/logs", tmp_path / str(index))
        except StorageUnavailableError:
            assert not (tmp_path / str(index)).exists()
        else:
            assert prepared.fingerprint == s3_prepare_result.fingerprint


def test_temporary_errors_are_retried(s3_prepare_result, proxy, monkeypatch):
    monkeypatch.setenv("CHRONOREC_STORAGE_RETRY_SECONDS", "60")
    faults = iter([UNAVAILABLE, (500, "InternalError"), None, DISCONNECT, DISCONNECT, None, (429, "TooManyRequests")])
    proxy.get_fault = lambda request: next(faults, None)
    assert chronorec.inspect(s3_prepare_result.dataset).events == s3_prepare_result.events and not list(faults)


def test_missing_file_or_bucket_exits_with_2_and_creates_no_bucket(store, shop, shop_log, capsys):
    for command in (["prepare", shop_log], ["train", shop]):
        exit_code, _, message = cli(capsys, *command, "--out=s3://shpo/out")
        assert exit_code == 2 and "The bucket of s3://shpo/out" in message
    assert "shpo" not in [bucket["Name"] for bucket in store.list_buckets()["Buckets"]]
    dataset = resolve_path(chronorec.prepare(shop_log, "s3://shop/incomplete").dataset)
    next(dataset.glob("*/events/*.parquet")).unlink()
    exit_code, _, message = cli(capsys, "inspect", dataset)
    assert exit_code == 2 and "missing or damaged" in message


def test_permissions_on_prefix_are_sufficient(store, shop_log, proxy):
    def apply_policy(request):
        is_missing = (
            request.method == "HEAD" and not store.list_objects_v2(Bucket="shop", Prefix=request.key)["KeyCount"]
        )
        return DENIED if is_missing or not (request.key.startswith("team/") or request.method == "DELETE") else None

    proxy.get_fault = apply_policy
    result = chronorec.run(shop_log, "s3://shop/team/job", settings=SHORT_RUN_SETTINGS, final_fit=False)
    assert result.trained.steps == 4 and chronorec.load(result.exported.bundle).bundle.manifest.step == 4
    with pytest.raises(AccessDeniedError):
        chronorec.train(result.prepared.dataset, "s3://shop/other/run")


def test_denied_checkpoint_listing_raises_storage_error(shop, proxy):
    run = resolve_path(chronorec.train(shop, "s3://shop/listed", settings=SHORT_RUN_SETTINGS).run)
    proxy.get_fault = lambda request: DENIED if request.is_listing and "attempt" in request.key else None
    with pytest.raises(StorageError):
        CheckpointStore(run).read_latest_state()


def test_failed_conditional_write_is_detected_by_status_code(proxy, monkeypatch):
    path = resolve_path(f"s3://shop/{uuid.uuid4().hex}")
    proxy.get_fault = lambda request: (412, "PreconditionFailed")  # MinIO's response names no condition
    assert not create_exclusively(path, "lost")
    monkeypatch.setenv("CHRONOREC_STORAGE_RETRY_SECONDS", "60")
    proxy.get_fault = fail_requests([0], (409, "ConditionalRequestConflict"))
    assert create_exclusively(path, "first")
    proxy.get_fault = fail_requests([0], (409, "ConditionalRequestConflict"))
    assert not create_exclusively(path, "second") and path.read_text() == "first"


@pytest.mark.slow
def test_outage_during_two_rank_training_exits_without_traceback_and_resumes(s3_prepare_result, proxy, jobs):
    command = [
        *CHRONOREC,
        *build_train_arguments(s3_prepare_result.dataset, "s3://shop/outage", **{"train.max_steps": 9}),
        "--nproc=2",
    ]
    proxy.get_fault = lambda request: UNAVAILABLE if "step-000000006/rank-00001" in request.key else None
    message = jobs(*command).assert_exit_code(1).stderr_text
    assert "temporarily unavailable" in message and "Traceback" not in message
    proxy.get_fault = lambda request: None
    assert "Resuming from step 3" in jobs(*command).assert_exit_code(0).stderr_text


def test_doctor_probes_detect_missing_permissions(s3_prepare_result, store, proxy):
    assert check_readable(s3_prepare_result.dataset) and check_writable("s3://shop/probed")
    assert not store.list_objects_v2(Bucket="shop", Prefix="probed")["KeyCount"]
    for method in ("PUT", "GET", "DELETE"):
        proxy.get_fault = lambda request: DENIED if request.method == method else None  # noqa: B023
        with pytest.raises(AccessDeniedError):
            check_writable("s3://shop/probed")
    proxy.get_fault = lambda request: DENIED if request.method == "GET" and not request.is_listing else None
    with pytest.raises(AccessDeniedError):
        check_readable(s3_prepare_result.dataset)
    proxy.get_fault = lambda request: UNCONDITIONAL
    with pytest.raises(chronorec.OperationalError, match="ignores conditional writes"):
        check_writable("s3://shop/probed")


def test_exclusive_create_and_training_work_without_hard_links(shop_log, tmp_path, monkeypatch):
    def reject_link(*_, **__):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(os, "link", reject_link)
    with ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(lambda index: create_exclusively(tmp_path / "file", str(index)), range(8)))
    assert sum(outcomes) == 1 and (tmp_path / "file").read_text() == str(outcomes.index(True))
    assert list(tmp_path.iterdir()) == [Path(tmp_path, "file")]
    dataset = chronorec.prepare(shop_log, tmp_path / "dataset").dataset
    assert chronorec.train(dataset, tmp_path / "run", settings=SHORT_RUN_SETTINGS).steps == 4
