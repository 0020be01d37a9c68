"""Starts a real runner whose launches compile for a GPU and do not run. Prints what was compiled, as JSON.

It is a program of its own, since one process cannot hold both Triton's interpreter and its compiler.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import triton
from triton.backends.compiler import GPUTarget

from samebit.base.generation import GenerationParams
from samebit.config.settings import Settings
from samebit.engine import prepare_model
from samebit.kernels.gpu.sampling.queries import QueryResults
from samebit.kernels.interface import Draw, Score, Span
from samebit.scheduler.devices.gpu import Cuda, Interpreter
from samebit.scheduler.runner.interface import Forward, LogitQueries
from samebit.scheduler.runner.runner import ModelRunner


class Compiling(Interpreter):
    _usual_prefill = Cuda._usual_prefill

    def kv_bytes(self, largest_step):
        largest_step()
        return super().kv_bytes(largest_step)


def compile_for(capability):
    """Returns the set that each launch adds its kernel to."""
    target, kernels, run = GPUTarget("cuda", capability, 32), set(), triton.JITFunction.run
    driver = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0, "get_current_target": lambda: target}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))
    triton.JITFunction.run = lambda *args, **options: kernels.add(run(*args, **options | {"warmup": True}))
    return kernels


def serve_assorted_steps(runner):
    bias = np.int32([1, 2, 3]), np.float32([1, 2, 3])
    for length, spans in (1, 1), (1, 3), (16, 1), (17, 1), (1, 255), (100, 5), (1023, 1), (1024, 2):
        rows = length * spans
        for wanted in 0, 1, rows:
            forward = Forward(
                [(spans % 128, 16)], [Span([0] * length, 700, list(range(128)))] * spans, list(range(wanted))
            )
            runner.submit(LogitQueries(), forward)
            params = GenerationParams(logprobs=rows % 21, logprobs_mode="processed", listed_tokens=(1,) * (spans % 4))
            draws = [Draw(row, params, 0, 0, bias) for row in range(wanted)]
            runner.submit(LogitQueries([Score(row, 0, 0) for row in range(wanted)], draws), Forward())()


def facts(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": sorted(set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\b", ptx))),
        "prefetches": bool(re.search(r"async_wait .*num = [1-9]", kernel.asm["ttgir"])),
        "ir": kernel.asm["ttgir"],
    }


if __name__ == "__main__":
    folder, dtype, capability = sys.argv[1:]
    kernels = compile_for(int(capability))
    settings = Settings(model_path=folder, dtype=dtype, load_format="dummy", max_total_tokens=2048)
    config = prepare_model(settings)
    QueryResults.wait = lambda _: ([], [])  # nothing has run
    runner = ModelRunner(config, settings, Compiling("cpu", settings, config))
    at_start = set(kernels)
    serve_assorted_steps(runner)
    print(json.dumps([facts(kernel) | {"at_start": kernel in at_start} for kernel in kernels]))
