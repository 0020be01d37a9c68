"""What to generate, and what each token came to. The API, the messages and the kernels all use these."""

from typing import Literal

import msgspec

LogprobsMode = Literal["raw", "tempered", "processed"]
WrittenLogprobsMode = Literal["raw", "tempered", "processed", "raw_logprobs", "processed_logprobs"]
"""As a client may write it. The last two are vLLM's names."""
FinishReason = Literal["stop", "length", "abort"]
Logprobs = tuple[tuple[int, float], ...]
"""(token, logprob) pairs."""


class TokenResult(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A token, and what was asked about its position. Only the token is set where nothing was, or nothing exists."""

    token: int
    logprob: float | None = None
    rank: int = 0  # from 1, in the order of the alternatives
    alternatives: Logprobs = ()  # best first; equal ones by id
    listed: Logprobs = ()  # of the request's `listed_tokens`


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
    return_routed_experts: bool | None = False  # None: if the server records them, which the tokenizer manager fills in
    routed_experts_prompt_start: int = 0  # the first position that has a row. -1 is the prompt's last
