"""What to generate, and what each token came to. The API, the messages and the kernels all use these."""

import struct
from collections.abc import Iterator
from typing import Literal, Protocol, cast

import msgspec

LogprobsMode = Literal["raw", "tempered", "processed"]
WrittenLogprobsMode = Literal["raw", "tempered", "processed", "raw_logprobs", "processed_logprobs"]
"""As a client may write it. The last two are vLLM's names."""
FinishReason = Literal["stop", "length", "abort"]
Logprobs = tuple[tuple[int, float], ...]
"""(token, logprob) pairs."""
PAIR = struct.Struct("if")
"""One of those, packed."""
RESUME_FIELD = "resume_token_ids"
"""In which a client gives a choice's output so far, in every dialect."""


def logprobs_mode(written: str) -> LogprobsMode:
    """samebit's name for a mode that may be written in vLLM's way. It does not check that there is such a mode."""
    return cast(LogprobsMode, written.removesuffix("_logprobs"))


class _Truncation(Protocol):
    @property
    def temperature(self) -> float: ...
    @property
    def top_k(self) -> int: ...
    @property
    def top_p(self) -> float: ...
    @property
    def min_p(self) -> float: ...


def truncates(sampling: _Truncation) -> bool:
    """Whether a draw with these fields rules out the less likely tokens."""
    return sampling.temperature == 0 or sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0


class Support(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The tokens that a draw could have given: its sampling mask. They are bytes, since there may be very many."""

    packed_tokens: bytes  # int32, rising
    logprob: float  # the drawn token's, among them
    packed_logprobs: bytes = b""  # float32: each one's, if they were asked for

    @property
    def tokens(self) -> memoryview:
        return memoryview(self.packed_tokens).cast("i")

    @property
    def logprobs(self) -> "memoryview[float]":
        return memoryview(self.packed_logprobs).cast("f")


class TokenResult(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A token, and what was asked about its position. Only the token is set where nothing was, or nothing exists."""

    token: int
    logprob: float | None = None
    rank: int = 0  # from 1, in the order of the alternatives
    packed_alternatives: bytes = b""  # a PAIR for each, since so many objects would be much of a token's cost
    listed: Logprobs = ()  # of the tokens that the request lists for this position
    entropy: float | None = None  # in nats, of the distribution that the logprobs come from
    support: Support | None = None

    @property
    def alternatives(self) -> Logprobs:
        """Best first; equal ones by id."""
        return tuple(self.best(None))

    def best(self, count: int | None) -> Iterator[tuple[int, float]]:
        """The first so many alternatives, or all for None."""
        return PAIR.iter_unpack(self.packed_alternatives[: count and count * PAIR.size])


class GenerationParams(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What to generate from a prompt, in no dialect's words. Only None means "not asked for"."""

    n: int = 1
    seed: int | None = None
    max_tokens: int | None = 16  # None is the rest of the context, which the tokenizer manager fills in
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    allowed_token_ids: tuple[int, ...] | None = None
    stop: tuple[str, ...] = ()
    stop_in_reasoning: bool = True  # whether `stop` counts inside a thought
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    keep_markup: bool = False  # the tags of thoughts and tool calls are text, even where they are special tokens
    starts_text: bool = False  # the output is decoded as a text of its own, not as the prompt's continuation
    starts_in_thought: bool | None = None  # None: if the prompt's last tokens open one
    logprobs: int | None = None  # how many alternatives go with each output token's logprob
    logprobs_mode: LogprobsMode = "raw"
    prompt_logprobs: int | None = None  # the same for the prompt's tokens
    prompt_logprobs_start: int = 0  # the position of the first entry, which has no logprob
    prompt_logprobs_temperature: float = 1.0
    listed_tokens: tuple[int, ...] = ()  # their logprobs go with each other logprob
    return_entropy: bool = False  # of each output token, and of each prompt token that is scored
    return_sampling_mask: bool | None = False  # None: as the server's flag says, which the tokenizer manager fills in
    return_support_logprobs: bool = False
    # These two have an entry for each of the prompt's last tokens.
    prompt_listed_tokens: tuple[tuple[int, ...], ...] = ()  # in place of `listed_tokens`
    prompt_supports: tuple[bytes, ...] = ()  # int32: the token is scored among just these. Empty is all tokens
    return_routed_experts: bool | None = False  # None: if the server records them, which the tokenizer manager fills in
    routed_experts_prompt_start: int = 0  # the first position that has a row. -1 is the prompt's last

    @property
    def scores_by_position(self) -> bool:
        """Whether a prompt token's score depends on more than the tokens up to it."""
        return bool(self.prompt_listed_tokens or self.prompt_supports)
