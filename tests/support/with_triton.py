"""Checks of the Triton kernels, run in a subprocess because Triton reads TRITON_INTERPRET at import time."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from chronorec.embeddings.backends import triton_update
from chronorec.embeddings.backends.local import LocalTables
from chronorec.embeddings.tables import Table, TablesConfig
from chronorec.models.kernels import triton_softmax
from chronorec.models.losses.functional import compute_chunked_margins


def check_loss():
    torch.manual_seed(0)
    for query_count, pool_size, dim in [(1, 1, 4), (70, 130, 20), (1100, 64, 64), (90, 70, 256)]:
        ids = torch.randint(pool_size, (query_count,)), torch.randint(pool_size, (pool_size,))
        inputs = (
            torch.randn(query_count),
            torch.randn(query_count, dim) / 2,
            torch.randn(pool_size, dim),
            torch.randn(pool_size),
            *ids,
        )
        (fused, *fused_gradients), (chunked, *gradients) = (
            triton_softmax.compute_fused_margins(*inputs),
            compute_chunked_margins(*inputs, False),
        )
        torch.testing.assert_close(fused.clamp(min=-100), chunked.clamp(min=-100), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(fused_gradients, gradients, rtol=1e-4, atol=1e-4)


def check_update():
    torch.manual_seed(0)
    ids, gradient = torch.randperm(200)[:90].repeat(2), torch.cat([torch.zeros(90, 20), torch.randn(90, 20)])
    for optimizer, is_halted in [("adagrad", 0.0), ("sgd", 0.0), ("adagrad", 1.0)]:
        config, halt_flag = TablesConfig(optimizer=optimizer), torch.tensor(is_halted)
        fused, reference = (
            LocalTables.create_initialized({"item": Table(200)}, 20, config, 0, ids.device) for _ in range(2)
        )
        triton_update.update_rows(fused.get_weights()["item"], fused._sums.get("item"), ids, gradient, 0.1, halt_flag)
        reference.update_occurrences("item", ids, gradient, halt_flag)
        torch.testing.assert_close((fused.get_weights(), fused._sums), (reference.get_weights(), reference._sums))


def compile_kernel(kernel, capability, options):
    argument_types = dict.fromkeys(["queries", "negatives"], "*bf16") | dict.fromkeys(
        ["targets", "pool", "ids"], "*i64"
    )
    argument_types |= dict.fromkeys(["count", "query_count", "pool_size", "tile_count"], "i32") | {
        "learning_rate": "fp32"
    }
    constexprs = {name: size for name, size in options.items() if name.isupper()}
    signature = {
        name: "constexpr" if name in constexprs else argument_types.get(name, "*fp32") for name in kernel.arg_names
    }
    alignment_hints = {
        (index,): [["tt.divisibility", 16]]
        for index, argument_type in enumerate(signature.values())
        if "*" in argument_type
    }
    source = triton.compiler.ASTSource(kernel, signature, constexprs, alignment_hints)
    launch_options = {name: value for name, value in options.items() if name not in constexprs}
    return triton.compile(source, GPUTarget("cuda", capability, 32), launch_options)


def check_compilation():
    for capability, shared_memory in [(80, 163 * 1024), (86, 99 * 1024), (90, 227 * 1024)]:
        assert compile_kernel(triton_update._update_rows, capability, {"DIM": 64, "WIDTH": 64, "ROWS": 32}).asm["cubin"]
        for kernel in (triton_softmax._reduce_over_negatives, triton_softmax._reduce_over_queries):
            for dim in (128, 256):
                compiled = compile_kernel(kernel, capability, triton_softmax.choose_tiles(dim, shared_memory))
                assert compiled.asm["cubin"] and compiled.metadata.shared <= shared_memory


globals()[f"check_{sys.argv[1]}"]()
