"""What the kernels choose their tiles and grids by."""

from typing import NamedTuple

import torch
import triton

from samebit.kernels.gpu.interpreter import INTERPRETED


class Card(NamedTuple):
    """The kind and size of a GPU."""

    generation: int  # the major part of the compute capability
    processors: int


def card_of(device: torch.device) -> Card:
    """The interpreter takes Hopper's tiles."""
    generation = 9 if INTERPRETED else triton.runtime.driver.active.get_current_target().arch // 10
    on_gpu = device.type == "cuda"
    return Card(generation, torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 1)
