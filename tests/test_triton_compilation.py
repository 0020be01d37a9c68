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

pytestmark = pytest.mark.slow
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}  # the most for one block
TENSOR_CORES = {80: "mma.sync", 86: "mma.sync", 90: "wgmma.mma_async", 120: "mma.sync"}
KERNELS = {"_multiply", "_add_segments", "_attend", "_merge_parts", "_normalise", "_rotations", "_rotate_and_store"}
KERNELS |= {"_copy_page", "draw", "describe"}
CASES = [(shape, dtype, sm) for shape in SHAPES for dtype in ("bfloat16", "float16", "float32") for sm in (80, 90)]


@pytest.mark.parametrize(("shape", "dtype", "sm"), [*CASES, *(("Qwen3-0.6B", "bfloat16", sm) for sm in (86, 120))])
def test_every_kernel_compiles_before_serving_and_fits_the_card(tmp_path, shape, dtype, sm):
    folder = write_shape(shape, tmp_path, num_hidden_layers=2, tie_word_embeddings=True)
    command = [sys.executable, "-P", Path(__file__).parent / "support/ahead_of_time.py", folder, dtype, str(sm)]
    kernels = json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}))

    names = [kernel["name"] for kernel in kernels]
    sources = "".join(path.read_text() for path in Path(gpu.__file__).parent.glob("*.py"))
    assert set(names) == KERNELS == set(re.findall(r"^ +(?:\w+\.)?(\w+)\[.*\]\(", sources, re.MULTILINE))
    # These add up rows with a tree of the compiler's choosing, so no batch may get a binary of its own.
    assert [names.count(name) for name in ("_attend", "draw", "describe")] == [1, 1, 1]
    assert names.count("_normalise") == (2 if shape.startswith("Qwen3") else 1)
    for kernel in kernels:
        assert kernel["at_start"] and not kernel["reads_too_early"], kernel
        assert kernel["shared"] <= SHARED_BYTES[sm] and kernel["stack"] <= 256, kernel
        if kernel["name"] in ("_multiply", "_attend"):
            half = {"bfloat16": "bf16", "float16": "f16"}.get(dtype)
            assert kernel["tensor_cores"] == ([[TENSOR_CORES[sm], half]] if half else []), kernel
            assert kernel["prefetches"] or not half, kernel
