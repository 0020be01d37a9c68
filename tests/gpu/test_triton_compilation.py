"""Every kernel that serving a real model's shape launches, compiled for real GPUs by the Triton that is installed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from shapes import SHAPES, write_shape

from samebit.kernels import gpu

from support.wgmma import reads_too_early

pytestmark = pytest.mark.slow
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}  # for one block
TENSOR_CORES = {80: "mma.sync", 86: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma", 120: "mma.sync"}
KERNELS = {"_multiply", "_add_segments", "_attend", "_merge_parts", "_normalise", "_rotations", "_rotate_and_store"}
KERNELS |= {"_copy_page", "draw_tokens", "log_softmax"}
CASES = [(shape, "bfloat16", sm) for shape in SHAPES for sm in (80, 90, 100)]
CASES += [("Llama-3.1-8B", dtype, sm) for dtype in ("float16", "float32") for sm in (80, 90, 100)]
CASES += [("Qwen3-0.6B", "bfloat16", sm) for sm in (86, 120)]


@pytest.mark.parametrize(("shape", "dtype", "sm"), CASES)
def test_every_kernel_compiles_before_serving_and_fits_the_card(tmp_path, shape, dtype, sm):
    folder = write_shape(shape, tmp_path, num_hidden_layers=2, tie_word_embeddings=True)
    command = [sys.executable, "-P", Path(__file__).parents[1] / "support/ahead_of_time.py", folder, dtype, str(sm)]
    kernels = json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}))

    names = [kernel["name"] for kernel in kernels]
    sources = "".join(path.read_text() for path in Path(gpu.__file__).parent.rglob("*.py"))
    assert set(names) == KERNELS == set(re.findall(r"^ +(?:\w+\.)?(\w+)\[.*\]\(", sources, re.MULTILINE))
    # These add up rows with a tree of the compiler's choosing, so no batch may get a binary of its own.
    assert [names.count(name) for name in ("_attend", "draw_tokens", "log_softmax")] == [1, 1, 1]
    assert names.count("_normalise") == (2 if shape.startswith("Qwen3") else 1)
    for kernel in kernels:
        assert reads_too_early(kernel.pop("ir")) == [], kernel
        assert kernel["at_start"] and kernel["shared"] <= SHARED_BYTES[sm] and kernel["stack"] <= 256, kernel
        if kernel["name"] in ("_multiply", "_attend"):
            half = dtype != "float32"
            assert kernel["tensor_cores"] == [TENSOR_CORES[sm]] * half, kernel
            assert (kernel["prefetches"] and kernel["stack"] == 0) or not half, kernel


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
