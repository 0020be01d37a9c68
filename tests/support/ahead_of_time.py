"""Starts real runners whose launches compile for a GPU and do not run, on tensors that have a shape and no memory.

Each line of its input is a case, and the reply lists the kernels that it launched; both are JSON. Cases share binaries.
It is a program of its own, since one process cannot hold both Triton's interpreter and its compiler.
A forward pass that brought a value to the host, as no CUDA graph may, would fail here, since the tensors have none.
"""

import functools
import gc
import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from typing import get_args
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from samebit.base.generation import GenerationParams
from samebit.config.settings import Settings
from samebit.kernels.gpu.linear import Linear
from samebit.kernels.gpu.matrices import Tile
from samebit.kernels.gpu.sampling.results import QueryResults
from samebit.kernels.interface import NO_ADAPTER, Activation, Draw, Score, Span
from samebit.models.config import model_config_of
from samebit.scheduler.devices.gpu import Cuda, Interpreter
from samebit.scheduler.runner.interface import Forward, LogitQueries, PageCopy
from samebit.scheduler.runner.runner import ModelRunner
from samebit.weights.served import ServedParameters

from support.wgmma import reads_too_early

# The kernels that take longest to compile, and their constants that are only strides and the bounds of loops.
SIZES = dict.fromkeys(["_multiply", "_add_segments"], ("INPUTS", "COLUMNS", "OUTPUTS", "SEGMENT"))
SIZES |= {"_shrink": ("INPUTS", "SEGMENT"), "_expand": ("INPUTS", "OUTPUTS")}
SIZES |= dict.fromkeys(["draw_tokens", "log_softmax", "read_support", "mask_logits"], ("SIZE",))
BINARIES = {}


class Compiling(Interpreter):
    _usual_prefill = Cuda._usual_prefill

    def kv_bytes(self, largest_step):
        largest_step()
        return 1 << 34, 1 << 34

    def record(self, forward, blanks):
        """A capture runs each pass. That matters for the twins without adapters, which start-up runs nowhere else."""
        replays = super().record(forward, blanks)
        for replay, blank in zip(replays, blanks, strict=True):
            if blank.adapted:
                replay(blank)
        return replays


class Weightless(ServedParameters):
    def _values(self, sources, shares):
        parts = [source.arrange(torch.empty(source.shape, device="meta")) for source in sources]
        return torch.cat([x.repeat(of.repeats, 1) if of.repeats else x for x, of in zip(parts, sources, strict=True)])

    def _is_tied(self, embedding):
        return True


def form_of(name, parameters):
    """What shapes a kernel's code: all but its sizes, and of those whether they are aligned and how its loops end."""
    sizes = {size: parameters[size][1] for size in SIZES.get(name, ()) if size in parameters}
    form = parameters | {size: value % 16 == 0 for size, value in sizes.items()}
    if name in ("_multiply", "_shrink"):
        segment = sizes["SEGMENT"] * parameters["STEP"][1]
        form["SEGMENT"] = sizes["INPUTS"] % segment == 0, sizes["INPUTS"] > segment
    if name == "_multiply" and parameters["SPREAD"][1]:  # which leaves these to `_add_segments`
        form |= dict.fromkeys(["bias_ptr", "residual_ptr", "ACTIVATION", "OUTPUTS"])
    return form


def compile_for(capability, every_size, launched, only=()):
    """`launched` gets a binary for each that a card would need. Unless `every_size`, the first of a form stands in.

    If `only` names some kernels, the others are passed over.
    """
    target, run = GPUTarget("cuda", capability, 32), triton.JITFunction.run
    # Triton keeps binaries by device, so the capability is the device's number too.
    driver = {"get_current_device": lambda: capability, "get_current_stream": int, "get_current_target": lambda: target}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))

    def launch(kernel, *arguments, grid, warmup, **keywords):
        if only and kernel.__name__ not in only:
            return
        *_, bind = kernel.device_caches[capability]
        names, specialization, options = bind(*arguments, **keywords)
        parameters, kind = dict(zip(names, specialization, strict=True)), (capability, kernel.__name__, str(options))
        exact, form = ((*kind, str(key)) for key in (parameters, form_of(kernel.__name__, parameters)))
        if exact not in BINARIES and (every_size or form not in BINARIES):
            BINARIES[exact] = BINARIES[form] = run(kernel, *arguments, grid=grid, warmup=True, **keywords)
        launched[exact] = BINARIES.get(exact, BINARIES[form])

    return mock.patch.object(triton.JITFunction, "run", launch)


def serve_assorted_steps(runner, adapter):
    bias, pages = (np.int32([1, 2, 3]), np.float32([1, 2, 3])), list(range(128))
    for length, spans in (1, 1), (1, 3), (16, 1), (17, 1), (1, 255), (100, 5), (1023, 1), (1024, 2):
        rows, span = length * spans, Span([0] * length, 700, pages, window_pages=pages, state=0, adapter=adapter)
        for wanted in 0, 1, rows:
            copies = [PageCopy(spans % 128, 16, sliding) for sliding in (False, True)]
            runner.submit(LogitQueries(), Forward(copies, [span] * spans, list(range(wanted))))
            params = GenerationParams(logprobs=rows % 21, logprobs_mode="processed", listed_tokens=(1,) * (spans % 4))
            draws = [Draw(row, params, 0, 0, bias) for row in range(wanted)]
            runner.submit(LogitQueries([Score(row, 0, 0) for row in range(wanted)], draws), Forward())()


@functools.cache
def facts(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "fused": kernel.metadata.enable_fp_fusion,
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": sorted(set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\b", ptx))),
        "prefetches": bool(re.search(r"async_wait .*num = [1-9]", kernel.asm["ttgir"])),
        "early_reads": reads_too_early(kernel.asm["ttgir"]),
    }


def launch_a_trainers_kernels(kernels, vocab_size):
    logits = torch.empty(3, vocab_size, device="meta")
    kernels.logprobs(logits, logits[:, 0].int(), 0.7)
    for activation in get_args(Activation):
        kernels.activate(logits.new_empty(3, 28672), activation)


def compile_case(capability, keys, dtype, every_size, only, options):
    config, launched = model_config_of(keys, dtype), {}
    settings = Settings(model_path="", dtype=dtype, load_format="dummy", max_total_tokens=2048, **options)
    with compile_for(capability, every_size, launched, only):
        runner = ModelRunner(config, settings, Compiling("meta", settings, config))
        at_start = set(launched)
        for adapter in [NO_ADAPTER, 1] if settings.enable_lora else [NO_ADAPTER]:
            serve_assorted_steps(runner, adapter)
        launch_a_trainers_kernels(runner.device.kernels, config.vocab_size)
    return [facts(binary) | {"at_start": key in at_start} for key, binary in launched.items()]


def compile_tile(capability, tile, counts, shape):
    layer, launched = Linear(torch.empty(shape, dtype=torch.bfloat16, device="meta"), None, "none"), {}
    with compile_for(capability, False, launched):
        for rows in counts:
            layer.with_tile(Tile(*tile))(layer.weight.new_empty(rows, shape[1]))
    return [facts(binary) for binary in launched.values()]


if __name__ == "__main__":
    QueryResults.wait = lambda _: ([], [])  # nothing has run
    mock.patch("samebit.scheduler.runner.shard.ServedParameters", Weightless).start()
    mock.patch("samebit.scheduler.runner.fingerprint.weights_digest", return_value="0").start()
    gc.freeze()  # otherwise each full collection walks all of torch
    for line in sys.stdin:
        capability, kind, *arguments = json.loads(line)
        print(json.dumps({"model": compile_case, "tile": compile_tile}[kind](capability, *arguments)), flush=True)
