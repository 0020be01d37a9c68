"""Every kernel that a real model's shape or a family launches, compiled for real GPUs by the installed Triton."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from gpu_tiles import TILES
from shapes import OTHER_SHAPES, SHAPES

from samebit.kernels import gpu

from support.families import TINY, tiny_config
from support.wgmma import reads_too_early

pytestmark = pytest.mark.slow
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}  # for one block
TENSOR_CORES = {80: "mma.sync", 86: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma", 120: "mma.sync"}
KERNELS = {"_multiply", "_add_segments", "_merge_parts", "_normalise", "_rotations", "_copy_page", "_activate"}
KERNELS |= {"draw_tokens", "log_softmax", "read_support", "mask_logits"}
OF_ATTENTION, OF_LATENTS = {"_attend", "_rotate_and_store"}, {"_attend_to_latents", "_store_latents"}
OF_EXPERTS = {"_route", "_group", "_multiply_pairs", "_combine"}
OF_ADAPTERS = {"_shrink", "_expand"}
FURTHER_KERNELS = dict.fromkeys(["Qwen3-30B-A3B", "gpt-oss-20b", "GLM-4.5-Air"], OF_ATTENTION | OF_EXPERTS)
FURTHER_KERNELS |= dict.fromkeys(["GLM-4.7-Flash", "DeepSeek-V3"], OF_LATENTS | OF_EXPERTS)
FURTHER_KERNELS |= {"Gemma-2-9B": OF_ATTENTION | {"_soft_cap"}, "Qwen3.5-9B": OF_ATTENTION | {"_convolve", "_recur"}}
# What these leave out has its family's default. Their two layers are one of each kind.
REAL = SHAPES | OTHER_SHAPES | {
    "Qwen3.5-9B": {
        "model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288,
        "num_attention_heads": 16, "head_dim": 256, "full_attention_interval": 2,
    },
    "GLM-4.7-Flash": {
        "model_type": "glm4_moe_lite", "vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240,
        "num_attention_heads": 20,
    },
    "DeepSeek-V3": {
        "model_type": "deepseek_v3", "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
        "num_attention_heads": 128, "first_k_dense_replace": 1,
    },
}  # fmt: skip
# One for the rows, and one for each of these: the heads, a block's result, a delta-net's, and the two latents.
NORMS = {"Qwen3-0.6B": 2, "Qwen3-30B-A3B": 2, "Gemma-2-9B": 2}
NORMS |= dict.fromkeys(["Gemma-3-4B", "Qwen3.5-9B", "GLM-4.7-Flash", "DeepSeek-V3"], 3)
TARGETS = 80, 90, 100
CASES = [("Llama-3.1-8B", dtype, sm) for dtype in ("bfloat16", "float16", "float32") for sm in TARGETS]
CASES += [(shape, "bfloat16", sm) for shape in SHAPES | OTHER_SHAPES if shape != "Llama-3.1-8B" for sm in TARGETS]
CASES += [("Qwen3-30B-A3B", "bfloat16", sm) for sm in (86, 120)]
CASES += [("Qwen3.5-9B", "bfloat16", 90), ("GLM-4.7-Flash", "bfloat16", 90)]
# To save time, these compile only what the shapes above have nothing like.
PARTIAL_CASES = [("Qwen3.5-9B", sm, ["_convolve", "_recur"]) for sm in (80, 100)]
PARTIAL_CASES += [("GLM-4.7-Flash", sm, [*OF_LATENTS, "_multiply_pairs"]) for sm in (80, 100)]
PARTIAL_CASES += [("GLM-4.7-Flash", 86, ["_attend_to_latents"]), ("DeepSeek-V3", 90, ["_attend_to_latents", "_route"])]
PARTIAL_CASES += [("DeepSeek-V3", sm, ["_route"]) for sm in (80, 100)]


@pytest.fixture(scope="module")
def ask():
    """Returns what a case's kernels are like, once it has checked what must hold for any. The target comes first."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    command, compiler = [sys.executable, "-m", "support.ahead_of_time"], None
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[1]}

    def kernels_of(sm, *case):
        nonlocal compiler
        compiler = compiler or subprocess.Popen(command, env=environment, **options)
        print(json.dumps([sm, *case]), file=compiler.stdin, flush=True)
        if not (reply := compiler.stdout.readline()):
            compiler = compiler.communicate() and None
            pytest.fail("the compiler has ended")
        for kernel in (kernels := json.loads(reply)):
            assert kernel["shared"] <= SHARED_BYTES[sm] and kernel["early_reads"] == [] and not kernel["fused"], kernel
        return kernels

    yield kernels_of
    if compiler:
        compiler.kill()
        compiler.communicate()


@pytest.fixture
def compiled(ask):
    """The same, for all that a server of some config launches."""

    def kernels_of(keys, dtype, sm, every_size=False, only=(), **settings):
        for kernel in (kernels := ask(sm, "model", keys, dtype, every_size, only, settings)):
            assert kernel["at_start"] or kernel["name"] == "_activate", kernel  # which is the trainer's
        # These add up rows with a tree of the compiler's choosing, so no batch may get a binary of its own, nor may
        # the trainer's logprobs.
        names = [kernel["name"] for kernel in kernels]
        for name in "_attend", "_attend_to_latents", "_convolve", "_recur", "_route", "draw_tokens", "log_softmax":
            assert names.count(name) <= 1, name
        return kernels

    return kernels_of


def check_real_shape(compiled, shape, dtype, sm, every_size=False):
    kernels = compiled(REAL[shape] | {"num_hidden_layers": 2}, dtype, sm, every_size)
    names = [kernel["name"] for kernel in kernels]
    assert set(names) == KERNELS | FURTHER_KERNELS.get(shape, OF_ATTENTION)
    assert names.count("_normalise") == NORMS.get(shape, 1)
    check_speed(kernels, shape, dtype, sm)


def check_speed(kernels, shape, dtype, sm):
    for kernel in kernels:
        assert kernel["stack"] <= 256, kernel
        if kernel["name"] in ("_multiply", "_multiply_pairs", "_attend", "_attend_to_latents"):
            half, wide_heads = dtype != "float32", kernel["name"] == "_attend" and REAL[shape]["head_dim"] > 128
            short = wide_heads or kernel["name"] == "_attend_to_latents"
            # The tile for such heads has too few lines for the newer tensor cores.
            assert kernel["tensor_cores"] == ["mma.sync" if short else TENSOR_CORES[sm]] * half, kernel
            assert (kernel["prefetches"] and kernel["stack"] == 0) or not half, kernel
        if kernel["name"] in OF_ADAPTERS:
            assert (kernel["tensor_cores"], kernel["stack"]) == (["mma.sync"], 0), kernel
            assert kernel["prefetches"] or kernel["name"] == "_expand", kernel
        if kernel["name"] == "_recur":
            assert kernel["prefetches"] and kernel["stack"] == 0, kernel


@pytest.mark.parametrize("target", TARGETS)
def test_the_cases_have_every_kernel_that_there_is(target):
    sources = "".join(path.read_text() for path in Path(gpu.__file__).parent.rglob("*.py"))
    launched = re.findall(r"^ +(?:\w+\.)?(\w+)\[.*\]\(", sources, re.MULTILINE)
    whole = [FURTHER_KERNELS.get(shape, OF_ATTENTION) for shape, _, sm in CASES if sm == target]
    assert set(launched) == KERNELS.union(OF_ADAPTERS, *whole, *(only for _, sm, only in PARTIAL_CASES if sm == target))


@pytest.mark.parametrize("shape", SHAPES)
def test_every_size_of_matmul_fits_an_h100(compiled, shape):
    check_real_shape(compiled, shape, "bfloat16", 90, every_size=True)


@pytest.mark.parametrize(("shape", "dtype", "sm"), CASES)
def test_a_real_shape_compiles_before_serving_and_fits_the_card(compiled, shape, dtype, sm):
    check_real_shape(compiled, shape, dtype, sm)


@pytest.mark.parametrize(("shape", "sm", "only"), PARTIAL_CASES)
def test_the_kernels_that_set_a_real_shape_apart_fit_the_card(compiled, shape, sm, only):
    kernels = compiled(REAL[shape] | {"num_hidden_layers": 2}, "bfloat16", sm, only=only)
    assert {kernel["name"] for kernel in kernels} == set(only)
    check_speed(kernels, shape, "bfloat16", sm)


@pytest.mark.parametrize("sm", TARGETS)
@pytest.mark.parametrize("disable_cuda_graph", [False, True])
def test_the_adapters_kernels_compile_before_serving_and_fit_the_card(compiled, disable_cuda_graph, sm):
    """With a dense layer, and one with experts."""
    keys = REAL["Qwen3-30B-A3B"] | {"num_hidden_layers": 2, "mlp_only_layers": [0]}
    only = [*OF_ADAPTERS, "_multiply", "_multiply_pairs", "_add_segments"]
    kernels = compiled(keys, "bfloat16", sm, only=only, enable_lora=True, disable_cuda_graph=disable_cuda_graph)
    assert {kernel["name"] for kernel in kernels} == set(only)
    check_speed(kernels, "Qwen3-30B-A3B", "bfloat16", sm)


@pytest.mark.parametrize("tile", TILES, ids=lambda tile: f"{tile.rows}x{tile.columns}")
def test_a_tile_that_is_only_measured_fits_an_h100(ask, tile):
    kernels = ask(90, "tile", tile, TILES[tile], (4096, 14336))
    [tensor_cores] = {tuple(kernel["tensor_cores"]) for kernel in kernels if kernel["name"] == "_multiply"}
    assert tensor_cores == ("mma.sync" if tile.rows < 64 else TENSOR_CORES[90],)


@pytest.mark.parametrize("family", TINY)
def test_a_family_compiles_before_serving(compiled, family):
    """Its sizes are not aligned, so it is not held to a real shape's speed."""
    names = {kernel["name"] for kernel in compiled(tiny_config(family), "bfloat16", 90)}
    assert names > {"_multiply", "_normalise", "draw_tokens", "log_softmax"}
    assert names > OF_ATTENTION or names > OF_LATENTS


DOT = "%new = ttng.warp_group_dot %a, %b, %sums {isAsync = true} : tensor"
WAIT = "%done:2 = ttng.warp_group_dot_wait %new, %a {{pendings = {} : i32}} : tensor"
READ = "%total = arith.addf %other, {} : tensor"


@pytest.mark.parametrize(
    ("body", "after", "faults"),
    [
        ([DOT, WAIT.format(0), READ.format("%done#0")], [READ.format("%loop#1")], 0),
        ([DOT, READ.format("%new"), WAIT.format(0)], [], 1),
        ([DOT, WAIT.format(1), READ.format("%done#0")], [], 1),
        ([READ.format("%sums"), DOT, WAIT.format(1)], [], 1),
        ([DOT, WAIT.format(1)], [READ.format("%loop#1")], 1),
        ([DOT, WAIT.format(1)], [WAIT.format(0), READ.format("%loop#1")], 0),
    ],
)
def test_the_guard_follows_an_accumulator_through_partial_waits_and_loops(body, after, faults):
    loop = "%loop:2 = scf.for %i = %c0 to %c9 step %c1 iter_args(%p = %q, %sums = %zero) -> (i32, tensor) {"
    lines = [loop, *(f"  {line}" for line in body), "  scf.yield %p, %done#0 : i32, tensor", "}", *after]
    assert len(reads_too_early("\n".join(lines))) == faults
