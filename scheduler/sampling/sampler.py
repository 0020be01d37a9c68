"""What a choice's next draw depends on besides the logits, kept up to date at constant cost per token."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable

import numpy as np

from samebit.base.generation import FinishReason
from samebit.kernels.interface import Draw, PerToken
from samebit.protocol.messages import Generate
from samebit.scheduler.sampling.grammar import Matcher
from samebit.scheduler.sampling.mask import TokenMask
from samebit.scheduler.sampling.penalties import History

_MODULUS = 2**61 - 1
_BASE = 0x0DE6_A3B1_9C47_52F5


def _roll(context_hash: int, token: int) -> int:
    return (context_hash * _BASE + token + 1) % _MODULUS


class SamplingRules:
    """What all choices of a request share. The arrays are made when first needed, so a waiting request has none."""

    def __init__(self, request: Generate, vocab_size: int, grammar: Matcher | None = None) -> None:
        self.params = params = request.params
        self.end_tokens = frozenset(request.end_tokens)
        self.penalised = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty) != (1, 0, 0)
        self.mask = TokenMask(request, vocab_size, grammar)

    @functools.cached_property
    def bias(self) -> PerToken | None:
        bias = dict(self.params.logit_bias)
        return (np.fromiter(bias, np.int32), np.fromiter(bias.values(), np.float32)) if bias else None


class Sampler:
    """One choice's sampling state, from which it makes each Draw.

    The noise is keyed by the seed and a hash of all tokens so far, whichever of them came as the prompt.
    """

    def __init__(self, rules: SamplingRules, prompt: tuple[int, ...], context_hash: int | None = None) -> None:
        self.output: list[int] = []
        self._rules = rules
        self._prompt = prompt
        self._context_hash = functools.reduce(_roll, prompt, 0) if context_hash is None else context_hash
        self._history: History | None = None
        self._start = rules.mask.grammar  # shared, so only to be copied
        self._matcher: Matcher | None = None
        self._matched = 0  # tokens

    def siblings(self, count: int) -> list[Sampler]:
        """For other choices of the same prompt, before this one accepts a token."""
        siblings = [Sampler(self._rules, self._prompt, self._context_hash) for _ in range(count)]
        start = self.matcher.copy() if self.matcher else None
        for sibling in siblings:
            sibling._start = start
        return siblings

    @property
    def matcher(self) -> Matcher | None:
        """Made and moved on only when a draw needs it. A copy can take milliseconds, and thousands may fork at once."""
        if self._start:
            self._matcher, self._start = self._start.copy(), None
        if self._matcher:
            for token in self.output[self._matched :]:
                self._matcher.accept(token)
            self._matched = len(self.output)
        return self._matcher

    def draws(self, row: int, seeds: Iterable[int]) -> list[Draw]:
        rules = self._rules
        if rules.penalised and self._history is None:
            self._history = History(self._prompt if rules.params.repetition_penalty != 1 else ())
            for token in self.output:
                self._history.count(token)
        history = self._history.view() if self._history else None
        allowed = rules.mask.after(self.output, self.matcher)
        return [Draw(row, rules.params, seed, self._context_hash, rules.bias, history, allowed) for seed in seeds]

    def draws_along(self, draft: list[int], first_row: int, seed: int) -> list[Draw]:
        """The draw that would follow each token of the draft. Not for a choice with a grammar."""
        ahead, draws = copy.copy(self), []
        ahead.output = list(self.output)
        for row, token in enumerate(draft, start=first_row):
            ahead._history = copy.copy(ahead._history)
            ahead.accept(token)
            draws += ahead.draws(row, [seed])
        return draws

    def dead_end(self) -> str:
        """Why the request itself leaves no token to draw, if it does."""
        allowed = self._rules.mask.after(self.output, self.matcher)
        if self.matcher and self.matcher.error:
            return self.matcher.error
        if allowed is None or allowed.any():
            return ""
        return "allowed_token_ids, bad_words, min_tokens and the grammar together leave no token to draw"

    def accept(self, token: int) -> FinishReason | None:
        self.output.append(token)
        self._context_hash = _roll(self._context_hash, token)
        if self._history is not None:
            self._history.count(token)
        if token in self._rules.end_tokens:
            return "stop"
        return "length" if len(self.output) == self._rules.params.max_tokens else None
