"""Structured output on llguidance: grammars compile beside the steps, and each choice then has its own matcher."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import Executor, Future

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from samebit.text.vocabulary import Vocabulary

_CACHED_GRAMMARS = 32


class Matcher:
    """One choice's place in a grammar."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size

    def copy(self) -> Matcher:
        # A shallow copy would share the lexer's tables, and then its limits would be hit at a time that others decide.
        return Matcher(self._matcher.deep_copy(), self._vocab_size)

    @property
    def error(self) -> str:
        cause = self._matcher.get_error().partition("\n")[0]
        return cause and f"the grammar cannot be followed: {cause}"

    @property
    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    def next_tokens(self) -> NDArray[np.bool_]:
        """Per token id, whether its text may come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)


class GrammarCompiler:
    """Compiles grammars for one tokenizer in threads, and caches them. Its matchers may only be copied."""

    def __init__(self, tokenizer_json: str, vocab_size: int, executor: Executor) -> None:
        self._tokenizer_json = tokenizer_json
        self._vocab_size = vocab_size
        self._executor = executor
        self.compile: Callable[[str], Future[Matcher]] = functools.lru_cache(_CACHED_GRAMMARS)(self._start)

    @functools.cached_property
    def _tokenizer(self) -> Future[LLTokenizer]:
        """Made for the first grammar, so that a server that sees none pays nothing."""
        return self._executor.submit(
            lambda: LLTokenizer(TokenizerWrapper(_Spellings(self._tokenizer_json, self._vocab_size)))
        )

    def _start(self, grammar: str) -> Future[Matcher]:
        tokenizer, limits = self._tokenizer, LLParserLimits(verbose_errors=False)
        return self._executor.submit(
            lambda: Matcher(LLMatcher(tokenizer.result(), grammar, log_level=0, limits=limits), self._vocab_size)
        )


class _Spellings:
    """The detokenizer's own table, as llguidance reads one, so that a grammar sees just the text that a client gets."""

    bos_token_id = None

    def __init__(self, tokenizer_json: str, vocab_size: int) -> None:
        vocabulary = Vocabulary(tokenizer_json)
        # End tokens differ from request to request, so llguidance gets one that lies outside the vocabulary.
        self.eos_token_id = vocab_size
        self.tokens = [*map(vocabulary.spelling, range(vocab_size)), b"<end of the grammar>"]
        self.special_token_ids = [*(token for token in vocabulary.special_but_markup if token < vocab_size), vocab_size]

    def __call__(self, text: bytes) -> list[int]:
        """llguidance tokenizes only to force tokens, which our grammars turn off."""
        return []
