import pytest

import chronorec
from chronorec import UserError
from support import cli, cli_json


def test_plan_shards_billion_items_row_wise_over_256_gpus(capsys):
    options = ["plan", "--items=1000000000", "--nodes=32", "--gpus-per-node=8", "--set=train.batch_size=65536"]
    assert [table["name"] for table in cli_json(capsys, *options)["tables"]] == ["item", "gap", "wait"]
    plan = cli_json(capsys, *options, "--model=sasrec")
    (table,) = plan["tables"]
    assert (table["sharding"], table["memory"], table["largest_shard"]) == ("row-wise", "device", [3_906_250, 64])
    assert plan["device_bytes"]["tables"] == 3_906_250 * 65 * 4
    assert plan["exchanged_bytes"]["rows and their gradients"] == (256 * 51 + 1024) * 2 * 64 * 4 * 255 // 256


def test_plan_moves_oversized_table_to_host_memory_or_rejects_it():
    options = {"items": 10**9, "gpus_per_node": 2, "memory": "2TiB"}
    plan = chronorec.plan(**options)
    assert plan.tables[0].memory == "host" and plan.device_bytes["tables"] < plan.host_bytes["tables"] / 10
    with pytest.raises(UserError, match="do not fit"):
        chronorec.plan(**options, settings={"tables.memory": "device"})


@pytest.mark.parametrize(
    ("sharding", "shard"), [("row-wise", "76 x 64"), ("table-wise", "301 x 64"), ("column-wise", "301 x 16")]
)
def test_plan_reports_shard_shape_for_each_sharding(shop, capsys, sharding, shard):
    exit_code, stdout, _ = cli(
        capsys, "plan", shop, "--model=pimi", "--gpus-per-node=4", f"--set=tables.sharding={sharding}"
    )
    assert exit_code == 0 and shard in stdout and "interval" in stdout


@pytest.mark.slow
def test_doctor_passes_valid_installation_and_reports_broken_library(capsys, tmp_path, monkeypatch):
    assert cli_json(capsys, "doctor")["ok"]
    (tmp_path / "fbgemm_gpu.py").write_text("raise OSError('libcuda.so.1: cannot open shared object file')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    exit_code, stdout, _ = cli(capsys, "doctor")
    (line,) = (line for line in stdout.splitlines() if line.startswith("broken"))
    assert exit_code == 1 and "libcuda" in line and "requirements/cpu.txt" in line
