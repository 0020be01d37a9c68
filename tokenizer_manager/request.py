"""The one request that every dialect builds, and the checks that it passes before it may reach the scheduler."""

import math
import struct
from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec

from samebit.base.errors import InvalidRequest
from samebit.base.generation import GenerationParams
from samebit.config.limits import Limits
from samebit.protocol.grammar import Grammar

_LONGEST_SALT = 1024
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
    """A request in no dialect's words, before it is checked or tokenized."""

    prompts: tuple[str | tuple[int, ...], ...]
    params: GenerationParams
    outputs: tuple[tuple[int, ...], ...] = ()  # each prompt's so far, if the request resumes any
    names_logprobs_mode: bool = True  # if not, --logprobs-mode comes before the route's default in `params`
    prompt_masks: Sequence[Sequence[int] | None] = ()  # for the prompt's last tokens. Empty is no mask, like None
    listed_rows: Sequence[Sequence[int]] | None = None  # the ids to report at each of the prompt's scored tokens
    listed_width: int = 0  # if the response pads those rows to one length
    truncate_to: int | None = None  # tokens of each prompt. -1 is as many as leave room for the output
    truncation_side: Literal["left", "right"] = "left"
    add_special_tokens: bool | None = None  # None adds them, but no second BOS
    echo: bool = False  # whether the reader needs each prompt's text, and where its tokens lie in it
    cache_salt: str | None = None
    grammar: Grammar | None = None
    bad_words: tuple[str, ...] = ()
    priority: int = 0  # lower goes first
    adapter: str | None = None  # a loaded one's name. None is the served model
    label: str | None = None  # the client's name for it, by which it can be aborted; it need not be unique


def checked_params(request: Request, vocab_size: int, limits: Limits) -> GenerationParams:
    """The request's params, normalised: floats are float32, so that re-encoding them on the way changes no bit."""
    params = request.params
    _check_count("n", params.n, 1, math.inf)
    _check_sizes(request, limits)
    _check_count("max_tokens", params.max_tokens, 0, math.inf)
    longest = math.inf if params.max_tokens is None else params.max_tokens
    _check_count("min_tokens", params.min_tokens, 0, longest, "min_tokens (which max_tokens limits)")
    _check_count("truncate_prompt_tokens", request.truncate_to, -1, math.inf)
    _check_count("prompt_logprob_start", params.prompt_logprobs_start, 0, math.inf)
    _check_count("top_k", params.top_k, -1, math.inf)
    _check_count("seed", params.seed, -(2**63), 2**64 - 1)
    _check_count("priority", request.priority, -(2**63), 2**63 - 1)
    if request.cache_salt is not None:
        _check_count("cache_salt", len(request.cache_salt), 1, _LONGEST_SALT, "the length of cache_salt")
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


def check_batch(prompts: int, choices: int, limits: Limits) -> None:
    limits.check("max_prompts", prompts, "the number of prompts", "prompt")
    limits.check("max_choices", choices, "n times the number of prompts", "n")


def _check_sizes(request: Request, limits: Limits) -> None:
    params = request.params
    check_batch(len(request.prompts), params.n * len(request.prompts), limits)
    for name in "logprobs", "prompt_logprobs":
        _check_count(name, getattr(params, name), 0, math.inf)
        limits.check("max_logprobs", getattr(params, name) or 0, f"the number of alternatives in {name}", name)
    limits.check("max_stop_strings", len(params.stop), "the number of stop strings", "stop")
    lists = {"stop_token_ids": params.stop_token_ids, "token_ids_logprob": params.listed_tokens}
    for name, items in [*lists.items(), ("bad_words", request.bad_words)]:
        limits.check("max_list_items", len(items), f"the number of {name}", name)
    words = [word.strip() for word in request.bad_words]
    for name, kind, texts in ("stop", "stop string", params.stop), ("bad_words", "bad word", words):
        for text in texts:
            _check_count(name, len(text), 1, math.inf, f"the length of a {kind}")
            limits.check("max_stop_length", len(text), f"the length of a {kind}", name)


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
