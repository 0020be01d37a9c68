"""A padded or packed batch as the sequences that a server saw. Pad tokens get no row."""

from dataclasses import dataclass

import torch
from torch import Tensor

from samebit.config.model_config import ModelConfig


@dataclass(frozen=True)
class Sequences:
    """The real tokens of a [batch, length] input, one sequence after the other."""

    rows: Tensor  # [batch, length]: each token's row, or -1 for padding
    tokens: Tensor
    positions: Tensor
    lengths: list[int]


def find_sequences(ids: Tensor, mask: Tensor | None, position_ids: Tensor | None, config: ModelConfig) -> Sequences:
    """A sequence begins with each row of the batch, and wherever `position_ids` goes back to 0."""
    if ids.ndim != 2 or ids.is_floating_point() or not ids.numel():
        raise ValueError(f"input_ids must be integers of shape [batch, length], not {ids.dtype} {list(ids.shape)}")
    if mask is not None and (mask.shape != ids.shape or ((mask != 0) & (mask != 1)).any()):
        raise ValueError("attention_mask must be ones and zeros in the shape of input_ids; pack by position_ids")
    if position_ids is not None and position_ids.shape not in (ids.shape, (1, ids.shape[1])):
        raise ValueError(f"position_ids has shape {list(position_ids.shape)}, but input_ids has {list(ids.shape)}")
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
    counted = (real.cumsum(1) - 1)[real]
    tokens, positions = ids[real], counted if position_ids is None else position_ids.expand_as(ids)[real]
    if ((positions != 0) & ((counted == 0) | (positions != positions.roll(1) + 1))).any():
        raise ValueError("position_ids must count each sequence's tokens from 0, as the server did, and skip padding")
    if not len(tokens):  # the backward pass must still reach every parameter, or other ranks would wait for this one
        tokens = positions = ids.new_zeros(1)
    check_tokens(tokens, config.vocab_size, "input_ids")
    starts = (positions == 0).nonzero()[:, 0]
    lengths = starts.diff(append=starts.new_tensor([len(tokens)])).tolist()
    if max(lengths) > config.max_positions:
        raise ValueError(f"a sequence has {max(lengths)} tokens, but the model has {config.max_positions} positions")
    rows = torch.where(real, real.flatten().cumsum(0).view_as(real) - 1, -1)
    return Sequences(rows, tokens.int(), positions.int(), lengths)


def check_tokens(tokens: Tensor, vocab_size: int, name: str) -> None:
    if len(outside := tokens[(tokens < 0) | (tokens >= vocab_size)]):
        raise ValueError(f"{name} has {outside[0].item()}, which is outside the vocabulary of {vocab_size}")


def padded(values: Tensor, real: Tensor) -> Tensor:
    """The values in the places that are `real`, and zeros in the others."""
    shape = *real.shape, *values.shape[1:]
    return values.view(shape) if len(values) == real.numel() else values.new_zeros(shape).index_put_((real,), values)
