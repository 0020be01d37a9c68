"""The models that the GPU benchmarks run, by their command line. Under Triton's interpreter there is one, and tiny."""

import argparse
import gc
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import triton
from shapes import SHAPES, TINY, write_shape

from samebit.config.model_config import ModelConfig
from samebit.config.settings import Settings
from samebit.engine import prepare_model
from samebit.kernels.gpu.interpreter import INTERPRETED


def each_model(description: str | None) -> Iterator[tuple[Settings, ModelConfig]]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--shape", choices=SHAPES, action="append", help="default: all")
    shapes = parser.parse_args().shape or list(SHAPES)
    if not (INTERPRETED or torch.cuda.is_available()):
        parser.exit(1, f"torch {torch.__version__} finds no GPU\n")
    card = "Triton's interpreter, whose figures mean nothing" if INTERPRETED else torch.cuda.get_device_name()
    print(f"{card}; torch {torch.__version__}, Triton {triton.__version__}")
    for shape in shapes[:1] if INTERPRETED else shapes:
        print(f"{shape}, bfloat16", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            write_shape(shape, Path(folder), **TINY if INTERPRETED else {})
            settings = Settings(model_path=folder, load_format="dummy", kernels="triton", disable_speculation=True)
            yield settings, prepare_model(settings)
        gc.collect()
        torch.cuda.empty_cache()
