"""The memory that loading a model peaks at, beside the size of its weights as they are served."""

import argparse
import json
import math
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from processes import megabytes

from samebit.config.settings import Settings
from samebit.engine import prepare_model
from samebit.parallel.ranks import Ranks
from samebit.scheduler.devices.cpu import Cpu
from samebit.scheduler.runner.shard import load_model

PUBLISHED = ["ibm-granite/granite-3.1-1b-a400m-instruct", "allenai/OLMo-2-0425-1B-Instruct", "EleutherAI/pythia-160m"]
# As many layers and experts as gpt-oss-20b has, but narrower.
_NARROW: dict[str, Any] = {"dtype": "bfloat16", "vocab_size": 32768, "num_attention_heads": 8}
_NARROW |= {"num_hidden_layers": 24, "num_local_experts": 32, "hidden_size": 512}
_NARROW |= {"intermediate_size": 512, "moe_intermediate_size": 512}
MADE_UP: dict[str, dict[str, Any]] = {
    "fp8": _NARROW | {"model_type": "qwen3_moe", "quantization_config": {"quant_method": "fp8"}},
    "mxfp4": _NARROW | {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}},
}


def write_quantized(method: str, folder: Path) -> None:
    """A checkpoint of ones. Its experts are fused, which takes more memory to read than one tensor for each."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        config = AutoConfig.for_model(**MADE_UP[method])
        model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    tensors = {}
    for name, shape in ((name, tensor.shape) for name, tensor in model.state_dict().items()):
        if method == "fp8" and "_proj" in name:
            tensors[name] = torch.ones(shape, dtype=torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.ones(*shape[:-2], *(math.ceil(size / 128) for size in shape[-2:]))
        elif method == "mxfp4" and len(shape) == 3:
            blocks = shape[0], shape[2], shape[1] // 32
            tensors[f"{name}_blocks"] = torch.full((*blocks, 16), 0x22, dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.full(blocks, 127, dtype=torch.uint8)
        else:
            tensors[name] = torch.ones(shape, dtype=torch.bfloat16)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(MADE_UP[method]))


def measure(model: str, dtype: Any) -> str:
    """A process has one peak, so this needs a new one."""
    settings = Settings(model_path=model, dtype=dtype, log_format="json")  # which has no progress bar
    device = Cpu(settings, config := prepare_model(settings))
    before = megabytes(os.getpid(), "status", "VmRSS")
    _, parameters = load_model(config, settings, device.dtype, device.kernels, Ranks())
    parameters.hasher.hashes()
    peak, after = (megabytes(os.getpid(), "status", entry) - before for entry in ("VmHWM", "VmRSS"))
    size = sum(map(math.prod, parameters.layout.shapes.values())) * np.dtype(device.dtype).itemsize / 1e6
    return (
        f"{size:.0f} MB in {device.dtype}. Above the {before:.0f} MB before, "
        f"it peaks at {peak:.0f} MB ({peak / size:.2f} times), and keeps {after:.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*PUBLISHED, *MADE_UP], help="names, folders, fp8 or mxfp4")
    parser.add_argument("--dtype", choices=["auto", "bfloat16", "float32"], default="auto")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for model in arguments.models:
            with tempfile.TemporaryDirectory() as folder:
                if model in MADE_UP:
                    write_quantized(model, Path(folder))
                result = fresh.submit(measure, folder if model in MADE_UP else model, arguments.dtype).result()
            print(f"{model}: {result}", flush=True)


if __name__ == "__main__":
    main()
