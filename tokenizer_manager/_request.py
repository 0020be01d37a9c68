"""The one request that every dialect builds, and the checks that it passes before it may reach the scheduler."""

import math
import struct
from collections.abc import Iterable

import msgspec

from samebit._errors import InvalidRequest
from samebit._messages import GenerationParams
from samebit.tokenizer_manager._grammar import Grammar

MAX_CHOICES = 16384
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 1024
MAX_LISTED_TOKENS = 1024
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 1024
MAX_SALT_LENGTH = 1024

_FLOAT32_MAX = 3.4e38
# Each field's lowest and highest value, and whether the lowest itself is allowed.
_FLOAT_RANGES = {
    "temperature": (0, 2, True),
    "top_p": (0, 1, False),
    "min_p": (0, 1, True),
    "repetition_penalty": (0, _FLOAT32_MAX, False),
    "frequency_penalty": (-2, 2, True),
    "presence_penalty": (-2, 2, True),
    "prompt_logprobs_temperature": (0, 2, False),
}


class Request(msgspec.Struct, frozen=True, kw_only=True):
    prompts: tuple[str | tuple[int, ...], ...]
    params: GenerationParams
    add_special_tokens: bool = True
    echo: bool = False  # whether the reader needs each prompt's text, and where its tokens lie in it
    cache_salt: str | None = None
    grammar: Grammar | None = None
    bad_words: tuple[str, ...] = ()
    label: str | None = None  # the client's name for it, by which it can be aborted; it need not be unique


def checked_params(request: Request, vocab_size: int, max_logprobs: int) -> GenerationParams:
    """The request's params, normalised: floats are float32, so that re-encoding them on the way changes no bit."""
    params = request.params
    _check_count("n", params.n, 1, MAX_CHOICES)
    _check_count("n", params.n * len(request.prompts), 1, MAX_CHOICES, "n times the number of prompts")
    _check_count("max_tokens", params.max_tokens, 0, math.inf)
    longest = math.inf if params.max_tokens is None else params.max_tokens
    _check_count("min_tokens", params.min_tokens, 0, longest, "min_tokens (which max_tokens limits)")
    _check_count("top_k", params.top_k, -1, math.inf)
    _check_count("seed", params.seed, -(2**63), 2**64 - 1)
    for name in "logprobs", "prompt_logprobs":
        subject = f"the number of alternatives in {name} (which --max-logprobs limits)"
        _check_count(name, getattr(params, name), 0, max_logprobs, subject)
    _check_count("stop", len(params.stop), 0, MAX_STOP_STRINGS, "the number of stop strings")
    for stop in params.stop:
        _check_count("stop", len(stop), 1, MAX_STOP_LENGTH, "the length of a stop string")
    _check_count("stop_token_ids", len(params.stop_token_ids), 0, MAX_STOP_TOKENS, "the number of stop_token_ids")
    if request.cache_salt is not None:
        _check_count("cache_salt", len(request.cache_salt), 1, MAX_SALT_LENGTH, "the length of cache_salt")
    _check_count("bad_words", len(request.bad_words), 0, MAX_BAD_WORDS, "the number of bad_words")
    for word in request.bad_words:
        _check_count("bad_words", len(word.strip()), 1, MAX_BAD_WORD_LENGTH, "the length of a bad word")
    _check_count(
        "token_ids_logprob", len(params.listed_tokens), 0, MAX_LISTED_TOKENS, "the number of token_ids_logprob"
    )
    if params.allowed_token_ids is not None:
        _check_count("allowed_token_ids", len(params.allowed_token_ids), 1, math.inf, "the number of allowed_token_ids")
        check_token_ids("allowed_token_ids", params.allowed_token_ids, vocab_size)
    check_token_ids("token_ids_logprob", params.listed_tokens, vocab_size)
    check_token_ids("stop_token_ids", params.stop_token_ids, vocab_size)
    check_token_ids("logit_bias", (token for token, _ in params.logit_bias), vocab_size)
    if any(math.isnan(bias) for _, bias in params.logit_bias):
        raise InvalidRequest("logit_bias holds a NaN", "logit_bias")
    return msgspec.structs.replace(
        params,
        keep_markup=params.keep_markup or request.grammar is not None,
        top_k=params.top_k if 0 < params.top_k < vocab_size else 0,
        logit_bias=tuple((token, _to_float32(max(-100, min(bias, 100)))) for token, bias in params.logit_bias),
        **{name: _checked_float(name, getattr(params, name)) for name in _FLOAT_RANGES},
    )


def check_token_ids(name: str, tokens: Iterable[int], vocab_size: int) -> None:
    for token in tokens:
        if not 0 <= token < vocab_size:
            raise InvalidRequest(f"{name} has the token id {token}, but ids run from 0 to {vocab_size - 1}", name)


def _check_count(name: str, value: int | None, lowest: int, highest: float, subject: str | None = None) -> None:
    if value is not None and not lowest <= value <= highest:
        allowed = f"{lowest} or more" if highest == math.inf else f"from {lowest} to {highest}"
        raise InvalidRequest(f"{subject or name} must be {allowed}, not {value}", name)


def _checked_float(name: str, value: float) -> float:
    lowest, highest, lowest_allowed = _FLOAT_RANGES[name]
    if not lowest <= value <= highest or (_to_float32(value) == lowest and not lowest_allowed):
        raise InvalidRequest(
            f"{name} must be in {'[' if lowest_allowed else '('}{lowest}, {highest}], not {value}", name
        )
    return _to_float32(value)


def _to_float32(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])
