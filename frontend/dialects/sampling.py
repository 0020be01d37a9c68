"""vLLM's sampling fields, which the OpenAI routes, the token route and the Python engine all have."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

import msgspec

from samebit.base.errors import InvalidRequest
from samebit.base.generation import GenerationParams, WrittenLogprobsMode, logprobs_mode
from samebit.frontend.dialects.prompts import as_outputs
from samebit.protocol.grammar import DEFAULT_WHITESPACE, Format, Grammar
from samebit.tokenizer_manager.request import Request

ANY_OBJECT = {"type": "object"}


class StructuredOutputsParams(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The format of the output: one of a JSON schema, a regex, a list of choices, a grammar, or any JSON object."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None


class SamplingFields(msgspec.Struct, kw_only=True):
    """The sampling fields, as a client writes them."""

    n: int = 1
    seed: int | None = None
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: int | None = None
    prompt_logprobs_temperature: float = 1.0
    logprobs_mode: WrittenLogprobsMode | None = None
    stop_in_reasoning: bool = True
    routed_experts_prompt_start: int = 0
    return_entropy: bool = False
    return_sampling_mask: bool | None = None
    prompt_sampling_mask: list[list[int] | None] | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None


class TokenSamplingFields(SamplingFields, kw_only=True):
    """Those of the token route and the Python engine, where a request has one prompt."""

    max_tokens: int | None = None
    logprobs: int | None = None
    prompt_logprob_token_ids: list[list[int]] | None = None
    prompt_logprob_start: int | None = None
    resume_token_ids: list[int] | None = None


_IN_REQUEST = {"bad_words", "structured_outputs", "prompt_sampling_mask", "truncate_prompt_tokens", "truncation_side"}
_IN_PARAMS = set(SamplingFields.__struct_fields__) - _IN_REQUEST
PADDING = -1  # in a row of prompt_logprob_token_ids


def to_params(fields: SamplingFields, **own: Any) -> GenerationParams:
    """`own` has what each dialect spells in its own way, such as max_tokens and logprobs.

    Every field is passed on by its name, so one that GenerationParams lacks is a TypeError, and is never dropped.
    """
    translated: dict[str, Any] = {
        "seed": None if fields.seed == -1 else fields.seed,
        "stop": stop_strings(fields.stop),
        "stop_token_ids": tuple(fields.stop_token_ids or ()),
        "logit_bias": tuple((fields.logit_bias or {}).items()),
        "allowed_token_ids": None if fields.allowed_token_ids is None else tuple(fields.allowed_token_ids),
        "logprobs_mode": logprobs_mode(fields.logprobs_mode or "raw"),
        "return_sampling_mask": bool(fields.return_sampling_mask),
        "return_routed_experts": None,  # in vLLM the server's flag alone decides
    }
    return GenerationParams(**{name: getattr(fields, name) for name in _IN_PARAMS} | translated | own)


def to_request(
    fields: SamplingFields, prompts: Iterable[str | tuple[int, ...]], params: GenerationParams, **own: Any
) -> Request:
    own.setdefault("grammar", grammar_for(only_format(formats(fields.structured_outputs))))
    return Request(
        prompts=tuple(prompts),
        params=params,
        names_logprobs_mode=fields.logprobs_mode is not None,
        prompt_masks=fields.prompt_sampling_mask or (),
        truncate_to=fields.truncate_prompt_tokens,
        truncation_side=fields.truncation_side or "left",
        bad_words=tuple(fields.bad_words or ()),
        **own,
    )


def to_token_request(fields: TokenSamplingFields, prompt: str | tuple[int, ...], **own: Any) -> Request:
    rows, scored = fields.prompt_logprob_token_ids, fields.prompt_logprobs
    if fields.prompt_logprob_start is not None and rows is None and scored is None:
        name = "prompt_logprob_start"
        raise InvalidRequest(f"{name} needs prompt_logprobs or prompt_logprob_token_ids", name)
    params = to_params(
        fields,
        max_tokens=fields.max_tokens,
        logprobs=fields.logprobs,
        prompt_logprobs=scored if rows is None else scored or 0,
        prompt_logprobs_start=fields.prompt_logprob_start or 0,
        return_sampling_mask=fields.return_sampling_mask,  # vLLM's server flag acts on these two alone
    )
    listed = None if rows is None else [[token for token in row if token != PADDING] for row in rows]
    width = max(map(len, rows or ()), default=0)
    outputs = as_outputs(fields.resume_token_ids)
    return to_request(fields, [prompt], params, outputs=outputs, listed_rows=listed, listed_width=width, **own)


def stop_strings(stop: str | list[str] | None) -> tuple[str, ...]:
    return (stop,) if isinstance(stop, str) else tuple(stop or ())


def formats(asked: StructuredOutputsParams | None) -> Iterator[Format]:
    if asked is None:
        return
    whitespace = None if asked.disable_any_whitespace else asked.whitespace_pattern or DEFAULT_WHITESPACE
    yield Format("json", asked.json, "structured_outputs.json", whitespace)
    yield Format("json", ANY_OBJECT if asked.json_object else None, "structured_outputs.json_object", whitespace)
    yield Format("regex", asked.regex, "structured_outputs.regex")
    yield Format("choice", asked.choice, "structured_outputs.choice")
    yield Format("grammar", asked.grammar, "structured_outputs.grammar")


def only_format(candidates: Iterable[Format]) -> Format | None:
    """The one whose source is set, if there is one."""
    match [candidate for candidate in candidates if candidate.source is not None]:
        case [first, second, *_]:
            raise InvalidRequest(f"{first.field} and {second.field} cannot both be set", second.field.partition(".")[0])
        case given:
            return given[0] if given else None


def grammar_for(answer: Format | None) -> Grammar | None:
    return Grammar({"answer": answer}) if answer else None
