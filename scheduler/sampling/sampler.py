"""What a choice's next draw depends on besides the logits, kept up to date at constant cost per token."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable

import msgspec
import numpy as np
from numpy.typing import NDArray

from samebit.base.generation import FinishReason, GenerationParams
from samebit.kernels.interface import Draw, PerToken
from samebit.protocol.messages import Generate
from samebit.scheduler.grammar.compiler import CompiledGrammar
from samebit.scheduler.grammar.interface import Refusal
from samebit.scheduler.grammar.matcher import Matcher
from samebit.scheduler.sampling.mask import TokenMask
from samebit.scheduler.sampling.penalties import History

_MODULUS = 2**61 - 1
_BASE = 0x0DE6_A3B1_9C47_52F5
_DRAWING_FIELDS = ["temperature", "top_p", "top_k", "min_p", "repetition_penalty", "frequency_penalty"]
_DRAWING_FIELDS += ["presence_penalty", "logprobs", "logprobs_mode", "listed_tokens", "return_entropy"]
_DRAWING_FIELDS += ["return_sampling_mask", "return_support_logprobs"]


def _roll(context_hash: int, token: int) -> int:
    return (context_hash * _BASE + (token + 1)) % _MODULUS


def _drawing_part(params: GenerationParams) -> GenerationParams:
    """Only the fields that a kernel reads. Requests that agree in those share one object, which a step reads once."""
    return _shared_params(msgspec.msgpack.encode({name: getattr(params, name) for name in _DRAWING_FIELDS}))


@functools.lru_cache(64)  # by bytes, since 0.0 equals -0.0
def _shared_params(encoded: bytes) -> GenerationParams:
    return msgspec.msgpack.decode(encoded, type=GenerationParams)


class SamplingRules:
    """What all choices of a request share. The arrays are made when first needed, so a waiting request has none."""

    def __init__(self, request: Generate, vocab_size: int, grammar: CompiledGrammar | None = None) -> None:
        self.params = params = request.params
        self.drawing = _drawing_part(params)
        self.end_tokens = frozenset(request.end_tokens)
        self.penalised = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty) != (1, 0, 0)
        self.mask = TokenMask(request, vocab_size)
        self.masked = bool(grammar) or self.mask.restricts
        self.grammar = grammar

    @functools.cached_property
    def bias(self) -> PerToken | None:
        bias = dict(self.params.logit_bias)
        return (np.fromiter(bias, np.int32), np.fromiter(bias.values(), np.float32)) if bias else None


class Sampler:
    """One choice's sampling state, from which it makes each Draw.

    The noise is keyed by the seed and a hash of all tokens so far, whichever of them came as the prompt.
    """

    __slots__ = ("_context_hash", "_history", "_prompt", "_rules", "matcher", "max_tokens", "output")

    def __init__(self, rules: SamplingRules, prompt: tuple[int, ...], output: Iterable[int] = ()) -> None:
        self.output = list(output)
        self.max_tokens = rules.params.max_tokens  # so that a step need not reach for each request's own params
        self.matcher = Matcher(rules.grammar, self.output) if rules.grammar else None
        self._rules = rules
        self._prompt = prompt
        self._history: History | None = None
        self._context_hash: int | None = None

    def siblings(self, count: int) -> list[Sampler]:
        """For other choices of the same prompt, before this one accepts a token."""
        siblings = [Sampler(self._rules, self._prompt, self.output) for _ in range(count)]
        for sibling in siblings:
            sibling._context_hash = self._hash_of_context()
        return siblings

    def draws(self, row: int, seeds: Iterable[int]) -> list[Draw]:
        rules = self._rules
        if rules.penalised and self._history is None:
            self._history = History(self._prompt if rules.params.repetition_penalty != 1 else (), self.output)
        history = self._history.view() if self._history else None
        allowed = self._allowed() if rules.masked else None
        context_hash, draws = self._context_hash or self._hash_of_context(), []
        for seed in seeds:  # mostly one, for which a comprehension would take twice as long
            draws.append(Draw(row, rules.drawing, seed, context_hash, rules.bias, history, allowed))
        return draws

    def draws_along(self, draft: list[int], first_row: int, seed: int) -> list[Draw]:
        """The draw that would follow each token of the draft. Not for a choice with a grammar."""
        ahead, draws = copy.copy(self), []
        ahead.output = list(self.output)
        for row, token in enumerate(draft, start=first_row):
            ahead._history = copy.copy(ahead._history)
            ahead.accept(token)
            draws += ahead.draws(row, [seed])
        return draws

    def dead_end(self) -> Refusal | None:
        """Why there is no token to draw, if the logits are not to blame."""
        if self.matcher and isinstance(self.matcher.reply, Refusal):
            return self.matcher.reply
        if (allowed := self._allowed()) is None or allowed.any():
            return None
        return Refusal("allowed_token_ids, bad_words, min_tokens and the grammar together leave no token to draw")

    def accept(self, token: int) -> FinishReason | None:
        self._context_hash = _roll(self._context_hash or self._hash_of_context(), token)
        self.output.append(token)
        if self.matcher:
            self.matcher.advance()
        if self._history is not None:
            self._history.count(token)
        if token in self._rules.end_tokens:
            return "stop"
        return "length" if len(self.output) == self.max_tokens else None

    def _hash_of_context(self) -> int:
        """Not before the first draw, so that a large batch's prompts are hashed over many steps and not in one."""
        if self._context_hash is None:
            self._context_hash = functools.reduce(_roll, (*self._prompt, *self.output), 0)
        return self._context_hash

    def _allowed(self) -> NDArray[np.uint8] | None:
        return self._rules.mask.after(self.output, self.matcher.reply if self.matcher else None)
