"""Tests of the GPU code path without a GPU. A `meta` tensor has no values, so reading one on the host fails."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from chronorec.embeddings.tables import Vectors
from chronorec.events.batch import Batch
from chronorec.events.tensors import move_tensors
from chronorec.models.attention import CausalAttention
from chronorec.models.losses.functional import NegativeSamples
from chronorec.trainer.config import build_config
from chronorec.trainer.step.objective import Objective, StepInputs
from support import create_histories, create_untrained_model, generate_sequences

META = torch.device("meta")


def create_meta_histories(lengths, every_token=True):
    histories = create_histories(generate_sequences(lengths), every_token)
    meta_histories = move_tensors(histories, META)
    meta_histories.__dict__["host_offsets"] = histories.host_offsets
    return meta_histories


@pytest.mark.parametrize("name", ["chrono", "sasrec", "hstu", "tisasrec", "tiseqrec", "comirec-sa", "youtube-dnn"])
def test_forward_and_backward_do_not_synchronize_with_device(name):
    model = create_untrained_model(name)[0].train().to(META)
    histories, pool = create_meta_histories([3, 12, 7]), torch.arange(8, device=META)
    tables = {
        table: torch.empty(spec.rows, 16, device=META, requires_grad=True) for table, spec in model.tables().items()
    }
    vectors = Vectors({table: torch.arange(len(rows), device=META) for table, rows in tables.items()}, tables)
    step_inputs = StepInputs(
        Batch(histories, histories.items), NegativeSamples(pool, pool.float(), histories.items.float()), None
    )
    Objective(model, build_config(name))(step_inputs, vectors).backward()
    assert all(weights.grad is not None for weights in [*model.parameters(), *tables.values()])


def test_fused_attention_block_compiles_once_for_all_batch_sizes():
    block, compiler = create_untrained_model("sasrec")[0].train().to(META, torch.bfloat16).blocks[0], CompileCounter()
    block.compile(dynamic=True, fullgraph=True, backend=compiler)
    for lengths in ([3, 12, 7], [5, 5], [12] * 9):
        x = torch.empty(sum(lengths), 16, device=META, dtype=torch.bfloat16, requires_grad=True)
        block(x, CausalAttention(create_meta_histories(lengths), 2, 12)).sum().backward()
        assert x.grad.shape == x.shape
    assert compiler.frame_count == 1


@pytest.fixture(scope="module")
def triton_environment(tmp_path_factory):
    """Environment variables for a temporary Triton installation. PyTorch's CPU builds do not include Triton."""
    directory = tmp_path_factory.mktemp("triton")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--target", directory, "triton>=3.4"], check=True
    )
    return {
        "PYTHONPATH": f"{os.environ['PYTHONPATH']}{os.pathsep}{directory}",
        "TRITON_CACHE_DIR": str(directory / "cache"),
    }


@pytest.mark.slow
@pytest.mark.xdist_group("triton")
@pytest.mark.parametrize(("check", "interpret_flag"), [("loss", "1"), ("update", "1"), ("compilation", "0")])
def test_triton_kernels_match_torch_and_compile_for_gpus(triton_environment, check, interpret_flag):
    script = Path(__file__).parents[2] / "support" / "with_triton.py"
    environment = os.environ | triton_environment | {"TRITON_INTERPRET": interpret_flag}
    process = subprocess.run([sys.executable, script, check], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
