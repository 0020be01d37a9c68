"""What a choice's next draw depends on besides the logits, kept up to date at constant cost per token."""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from samebit._messages import FinishReason, Generate
from samebit.kernels._interface import Draw

_MODULUS = 2**61 - 1
_BASE = 0x0DE6_A3B1_9C47_52F5


def _roll(context_hash: int, token: int) -> int:
    return (context_hash * _BASE + token + 1) % _MODULUS


class Sampler:
    """The noise is keyed by the seed and a hash of all tokens so far, whichever of them came as the prompt."""

    def __init__(self, job: Generate, seed: int, vocab_size: int, sibling: "Sampler | None" = None) -> None:
        """`sibling` is a sampler for the same job that has not drawn yet, whose work this one reuses."""
        params = job.params
        self.generated = 0
        self._job = job
        self._seed = seed
        self._vocab_size = vocab_size
        self._context_hash: int = sibling._context_hash if sibling else functools.reduce(_roll, job.prompt, 0)
        self._penalised = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty) != (1, 0, 0)
        self._history: NDArray[np.int32] | None = None

    def draw(self, row: int) -> Draw:
        params = self._job.params
        bias = params.logit_bias
        if self.generated < params.min_tokens:
            bias += tuple((token, -math.inf) for token in self._job.end_tokens)
        if self._penalised and self._history is None:
            self._history = np.zeros(self._vocab_size, np.int32)
            self._history[list(self._job.prompt)] = 1
        return Draw(row, params, self._seed, self._context_hash, bias, self._history)

    def accept(self, token: int) -> FinishReason | None:
        self.generated += 1
        self._context_hash = _roll(self._context_hash, token)
        if self._history is not None:
            self._history[token] += 2
        if token in self._job.end_tokens:
            return "stop"
        return "length" if self.generated == self._job.params.max_tokens else None
