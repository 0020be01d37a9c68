"""The matmul with tiles that do not serve: whether each is faster than the one that does, and gives the same bits."""

import functools

import torch
from gpu_models import each_model
from gpu_speed import DEVICE, copies, seconds
from shapes import matrices
from triton.runtime.errors import OutOfResources

from samebit.config.model_config import ModelConfig
from samebit.kernels.gpu.interpreter import INTERPRETED
from samebit.kernels.gpu.linear import Linear
from samebit.kernels.gpu.matrices import Tile

# Each with the numbers of rows that it may suit.
TILES = {
    Tile(rows=16, columns=128, step=64, stages=5, warps=4): [1, 16],
    Tile(rows=64, columns=128, step=64, stages=4, warps=4): [1, 64, 256],
    Tile(rows=128, columns=256, step=64, stages=3, warps=8): [1024, 4096],
}


def compare(layers: list[Linear], tile: Tile, x: torch.Tensor) -> str:
    others = [layer.with_tile(tile) for layer in layers]
    try:
        same = torch.equal(others[0](x).view(torch.uint8), layers[0](x).view(torch.uint8))
    except OutOfResources:
        return "too large for this card"
    serving, other = seconds(*([functools.partial(layer, x) for layer in own] for own in (layers, others)))
    return f"{1e6 * other:9.1f} µs {serving / other:5.2f}x the serving tile's speed, {'same' if same else 'OTHER'} bits"


def report(config: ModelConfig) -> None:
    """With no activation, since rounding its result would hide most differences in the sums."""
    for name, (outputs, inputs) in matrices(config).items():
        weights = (torch.randn(outputs, inputs, device=DEVICE).bfloat16() for _ in copies(2 * outputs * inputs))
        layers = [Linear(weight, None, "none") for weight in weights]
        for tile, counts in TILES.items():
            for rows in [3] if INTERPRETED else counts:
                x = torch.randn(rows, inputs, device=DEVICE, dtype=torch.bfloat16)
                case = f"{name}, {rows} rows, tile {tile.rows} x {tile.columns}"
                print(f"  {case:<38}{compare(layers, tile, x)}", flush=True)


if __name__ == "__main__":
    for _, model in each_model(__doc__):
        report(model)
