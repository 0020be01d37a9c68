"""Queries as the kernels read them: records of words, and the lists that those point into."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebit.kernels.gpu.sampling.draw import DrawRecord
from samebit.kernels.gpu.transfer import Words
from samebit.kernels.interface import Draw, PerToken


class Lists:
    """The masks and lists that records point into. What several draws share is there once."""

    def __init__(self) -> None:
        self.parts: list[Words] = [np.zeros(1, np.int32)]  # a kernel's pointer needs something to point to
        self._size = 1
        self._starts: dict[int, int] = {}

    def add(self, values: NDArray[np.uint8 | np.int32] | PerToken | tuple[int, ...] | None) -> int:
        if values is None or not len(values):
            return -1
        if id(values) not in self._starts:
            self._starts[id(values)] = self._size
            self.parts.append(_words(values))
            self._size += len(self.parts[-1])
        return self._starts[id(values)]


def is_described(draw: Draw) -> bool:
    return draw.params.logprobs is not None or draw.params.return_entropy


def draw_records(draws: list[Draw], lists: Lists) -> Words:
    """A DrawRecord for each."""
    seeds = np.array([draw.seed for draw in draws], np.uint64)
    keys = _mix(_mix(seeds) ^ np.array([draw.context_hash for draw in draws], np.uint64))
    records = []
    for draw, (key_low, key_high) in zip(draws, keys.view(np.uint32).reshape(-1, 2).tolist(), strict=True):
        params, bias, history = draw.params, draw.bias, draw.history
        greedy = params.temperature == 0
        records.append((
            draw.row,
            key_low,
            key_high,
            1 if greedy else params.top_k,
            -1 if draw.allowed is None else lists.add(draw.allowed),
            lists.add(bias) if bias else -1,
            len(bias[0]) if bias else 0,
            lists.add(history) if history else -1,
            len(history[0]) if history else 0,
            bool(params.return_sampling_mask) or (params.logprobs_mode == "processed" and is_described(draw)),
            1 if greedy else params.temperature,
            math.log(params.min_p) if params.min_p > 0 else -math.inf,
            1 if greedy else params.top_p,
            params.repetition_penalty,
            params.frequency_penalty,
            params.presence_penalty,
        ))  # fmt: skip
    return packed(records, DrawRecord)


def _mix(x: Any) -> Any:
    """SplitMix64's output function, on an array of uint64."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31


def packed(records: Sequence[tuple[float, ...]], kind: type) -> Words:
    """A word for each of the kind's fields. The integers come first, and may be unsigned.

    Plain tuples will do, and take a fraction of the time that named ones take to make.
    """
    types = list(kind.__annotations__.values())
    doubles = b"".join(itertools.starmap(struct.Struct(f"{len(types)}d").pack, records))
    table, integers = np.frombuffer(doubles).reshape(-1, len(types)), types.count(int)
    halves = (
        table[:, :integers].astype(np.int64).astype(np.int32),
        table[:, integers:].astype(np.float32).view(np.int32),
    )
    return np.hstack(halves).ravel()


def _words(values: Any) -> Words:
    if isinstance(values, np.ndarray):
        return np.frombuffer(values.tobytes() + bytes(-values.nbytes % 4), np.int32)
    if isinstance(values[0], np.ndarray):
        return np.concatenate([values[0], values[1].view(np.int32)])
    return np.array(values, np.int32)
