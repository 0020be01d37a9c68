"""The body of SGLang's /generate, and the requests that it stands for."""

import functools
import uuid
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from samebit.base.errors import InvalidRequest
from samebit.base.generation import GenerationParams, WrittenLogprobsMode, logprobs_mode, truncates
from samebit.base.nulls import without_nulls
from samebit.frontend.dialects.prompts import as_outputs, as_prompts, is_batch
from samebit.frontend.dialects.sampling import grammar_for, only_format, stop_strings
from samebit.frontend.dialects.sampling_masks import slime_asks
from samebit.frontend.transport.context import RouteContext
from samebit.frontend.transport.responses import Json
from samebit.protocol.grammar import Format
from samebit.tokenizer_manager.request import Request, check_batch
from samebit.tokenizer_manager.resumption import one_for_each

_MaskLogprobs = Literal["selected", "support"]
_NEEDS = {
    "sampling_logprobs_mode": "return_sampling_mask",
    "return_flat_raw_sampling_mask": "return_sampling_mask",
    "return_flat_raw_sampling_mask_b64": "return_flat_raw_sampling_mask",
}


class MaskSpellings(NamedTuple):
    """In whose fields a request has asked for its sampling masks."""

    sglang: bool
    slime: bool


class _Sampling(msgspec.Struct, kw_only=True, omit_defaults=True):
    max_new_tokens: int | None = 128  # null is the rest of the context
    min_new_tokens: int = 0
    sampling_seed: int | None = None
    stop: str | list[str] | None = None
    stop_in_reasoning: bool = True
    no_stop_trim: bool = False
    logit_bias: dict[int, float] = {}
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    logprobs_mode: WrittenLogprobsMode | None = None
    prompt_logprobs_temperature: float | None = None
    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    custom_params: dict[str, Any] = {}


class GenerateBody(msgspec.Struct, kw_only=True):
    """In a batch, each field that takes a list has one value for all prompts, or a list with one for each."""

    text: str | list[str] | None = None
    input_ids: list[Any] | None = None
    resume_token_ids: list[Any] | None = None
    sampling_params: _Sampling | list[_Sampling]
    rid: str | list[str] | None = None
    cache_salt: str | list[str | None] | None = None
    model: str | None = None
    lora_path: str | list[str | None] | None = None
    priority: int | list[int] = 0  # higher goes first here
    return_logprob: bool | list[bool] = False
    logprob_start_len: int | list[int] = -1
    top_logprobs_num: int | list[int] = 0
    token_ids_logprob: list[int | list[int] | None] = []
    token_ids_logprob_rows: list[list[int]] | None = None
    logprobs_mode: WrittenLogprobsMode | None = None
    prompt_logprobs_temperature: float = 1.0
    prompt_sampling_mask: list[list[int] | None] | None = None
    return_sampling_mask: bool | list[bool] = False
    sampling_logprobs_mode: _MaskLogprobs | list[_MaskLogprobs | None] | None = None
    return_flat_raw_sampling_mask: bool = False
    return_flat_raw_sampling_mask_b64: bool = False
    return_entropy: bool = False
    return_text_in_logprobs: bool = False
    return_prompt_token_ids: bool = False
    return_routed_experts: bool = False
    routed_experts_start_len: int = 0
    stream: bool = False

    def check(self, prompts: int) -> None:
        for name in "token_ids_logprob_rows", "prompt_sampling_mask":
            if getattr(self, name) is not None and prompts > 1:
                raise InvalidRequest(f"{name} is for one prompt, and not for a batch", name)
        for name, needed in _NEEDS.items():
            if getattr(self, name) and not getattr(self, needed):
                raise InvalidRequest(f"{name} needs {needed}", name)


class Parsed(NamedTuple):
    """A body, and a request for each of its prompts."""

    body: GenerateBody
    requests: list[Request]
    spellings: list[MaskSpellings]
    batched: bool
    repeated_bytes: int  # of the fields that each request has a copy of


def parse_generate(context: RouteContext, fields: Json) -> Parsed:
    unread = {} if context.manager.has_lora else {"model": None}  # with one model, any name will do here
    body = context.parse({"sampling_params": {}} | without_nulls(fields) | unread, GenerateBody)
    source = body.text if body.input_ids is None else body.input_ids
    if source is None or (body.text is not None and body.input_ids is not None):
        raise InvalidRequest("give either text or input_ids", "text")
    prompts = as_prompts(source, "text" if body.input_ids is None else "input_ids", context.settings)
    # Each prompt becomes a request of its own, with a copy of what they share.
    shared = [value for value in (body.sampling_params, body.rid, body.cache_salt) if not isinstance(value, list)]
    shared_listing = body.token_ids_logprob if all(isinstance(item, int) for item in body.token_ids_logprob) else []
    repeated_bytes = (len(prompts) - 1) * len(msgspec.json.encode([shared, shared_listing]))
    context.settings.check("max_body_bytes", repeated_bytes, "the size of the shared fields, once for each prompt,")
    body.check(len(prompts))
    return Parsed(body, *_requests(body, prompts, context), is_batch(source), repeated_bytes)


def _requests(
    body: GenerateBody, prompts: Sequence[str | tuple[int, ...]], context: RouteContext
) -> tuple[list[Request], list[MaskSpellings]]:
    def each(name: str) -> list[Any]:
        value = getattr(body, name)
        is_one_list = name == "token_ids_logprob" and all(isinstance(item, int) for item in value)
        if is_one_list or not isinstance(value, list):
            return [value] * len(prompts)
        if len(value) != len(prompts):
            raise InvalidRequest(f"{name} has {len(value)} values for {len(prompts)} prompts", name)
        return value

    check_batch(len(prompts), sum(abs(sampling.n) for sampling in each("sampling_params")), context.settings)
    scoring = map(
        _scoring, *map(each, ["return_logprob", "logprob_start_len", "top_logprobs_num", "token_ids_logprob"])
    )
    of_slime = (slime_asks(sampling.custom_params) and truncates(sampling) for sampling in each("sampling_params"))
    spellings = list(map(MaskSpellings, each("return_sampling_mask"), of_slime))
    params = map(
        functools.partial(_params, body), each("sampling_params"), scoring, spellings, each("sampling_logprobs_mode")
    )
    outputs = one_for_each(as_outputs(body.resume_token_ids), len(prompts))
    named = map(each, ["sampling_params", "cache_salt", "rid", "priority", "lora_path"])
    requests = [
        Request(
            prompts=(prompt,),
            params=own,
            outputs=(output,),
            names_logprobs_mode=bool(sampling.logprobs_mode or body.logprobs_mode or spelled.slime),
            prompt_masks=body.prompt_sampling_mask or (),
            listed_rows=body.token_ids_logprob_rows,
            grammar=grammar_for(only_format(_formats(sampling))),
            cache_salt=salt,
            priority=-priority,
            adapter=context.adapter(body.model, lora_path),
            label=rid or uuid.uuid4().hex,
        )
        for prompt, output, own, spelled, sampling, salt, rid, priority, lora_path in zip(
            prompts, outputs, params, spellings, *named, strict=True
        )
    ]
    if body.token_ids_logprob_rows is not None and (
        requests[0].params.prompt_logprobs is None or body.token_ids_logprob
    ):
        name = "token_ids_logprob_rows"
        raise InvalidRequest(f"{name} needs return_logprob and a logprob_start_len, and no token_ids_logprob", name)
    return requests, spellings


def _scoring(wanted: bool, start: int, alternatives: int, listed: int | list[int] | None) -> dict[str, Any]:
    if start < -1:
        raise InvalidRequest(f"logprob_start_len must be -1 or more, not {start}", "logprob_start_len")
    if isinstance(listed, int):
        raise InvalidRequest(
            "token_ids_logprob must be a list of ids, or one such list per prompt", "token_ids_logprob"
        )
    if not wanted:
        return {}
    of_prompt = {"prompt_logprobs": alternatives, "prompt_logprobs_start": start} if start >= 0 else {}
    return {"logprobs": alternatives, "listed_tokens": tuple(listed or ())} | of_prompt


def _params(
    body: GenerateBody,
    sampling: _Sampling,
    scoring: dict[str, Any],
    spelled: MaskSpellings,
    of_mask: _MaskLogprobs | None,
) -> GenerationParams:
    """What is not translated goes on by its name, so a field that GenerationParams lacks is a TypeError."""
    fields = msgspec.structs.asdict(sampling)
    del fields["json_schema"], fields["regex"], fields["ebnf"]  # they become the request's grammar
    del fields["custom_params"]
    mode: WrittenLogprobsMode = "processed" if spelled.slime else "tempered"  # slime's trainer scores under the masks
    translated: Json = {
        "max_tokens": fields.pop("max_new_tokens"),
        "min_tokens": fields.pop("min_new_tokens"),
        "seed": None if (seed := fields.pop("sampling_seed")) == -1 else seed,
        "stop": stop_strings(fields.pop("stop")),
        "include_stop_str_in_output": fields.pop("no_stop_trim"),
        "logit_bias": tuple(fields.pop("logit_bias").items()),
        # These two are samebit's own, and may stand beside the other logprob fields or among the sampling ones.
        "logprobs_mode": logprobs_mode(fields.pop("logprobs_mode") or body.logprobs_mode or mode),
        "prompt_logprobs_temperature": (
            body.prompt_logprobs_temperature if (own := fields.pop("prompt_logprobs_temperature")) is None else own
        ),
        "return_entropy": body.return_entropy,
        "return_sampling_mask": any(spelled),
        "return_support_logprobs": of_mask == "support",
        "return_routed_experts": body.return_routed_experts,
        "routed_experts_prompt_start": body.routed_experts_start_len,
    }
    return GenerationParams(**fields, **translated, **scoring)


def _formats(sampling: _Sampling) -> list[Format]:
    return [
        Format("json", sampling.json_schema, "json_schema"),
        Format("regex", sampling.regex, "regex"),
        Format("grammar", sampling.ebnf, "ebnf"),
    ]
