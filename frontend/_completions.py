"""POST /v1/completions."""

import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

import msgspec
from aiohttp import web

from samebit._errors import InvalidRequest, UnknownModel
from samebit._messages import Chunk, GenerationParams, LogprobsMode, Pick
from samebit._nulls import without_nulls
from samebit.frontend._fields import parse_fields
from samebit.frontend._wire import encode_each, event_stream, floored, json_response, read_json
from samebit.tokenizer_manager._manager import TokenizerManager
from samebit.tokenizer_manager._request import Request
from samebit.tokenizer_manager._stream import OutputStream


class _StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _Body(msgspec.Struct, frozen=True, kw_only=True):
    prompt: str | list[Any]
    model: str | None = None
    echo: bool = False
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    add_special_tokens: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str | None = None
    best_of: int | None = None
    seed: int = -1
    stop: str | tuple[str, ...] = ()
    logit_bias: dict[int, float] = {}
    # From here on, each goes to GenerationParams as it is.
    n: int = 1
    max_tokens: int = 16
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    logprobs_mode: LogprobsMode = "raw"
    prompt_logprobs_temperature: float = 1.0


_REFUSED: dict[str, Sequence[object]] = {
    "suffix": [""],
    "response_format": [{}, {"type": "text"}],
    "length_penalty": [1],
    "detokenize": [True],
    **dict.fromkeys(["priority", "top_logprobs", "top_logprobs_num", "min_new_tokens"], (0,)),
    **dict.fromkeys(["use_beam_search", "no_stop_trim", "return_hidden_states", "return_logprob"], (False,)),
    **dict.fromkeys(["return_prompt_token_ids", "return_text_in_logprobs"], (False,)),
    **dict.fromkeys(["structured_outputs", "bad_words", "stop_regex", "token_ids_logprob", "tools"], ({}, [])),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"], ()),
    **dict.fromkeys(["json_schema", "regex", "ebnf", "structural_tag", "allowed_token_ids", "logits_processors"], ()),
    **dict.fromkeys(["prompt_logprobs", "truncate_prompt_tokens", "prompt_embeds", "lora_path", "messages"], ()),
    **dict.fromkeys(["max_new_tokens", "max_completion_tokens", "sampling_params", "sampling_seed"], ()),
    **dict.fromkeys(["prompt_token_ids", "token_ids", "input_ids"], ()),
    "extra_body": [{}],  # the SDK's argument, whose contents belong at the top level
}


async def complete(http: web.Request, manager: TokenizerManager, model_name: str) -> web.StreamResponse:
    fields: dict[str, Any] = manager.config.sampling_defaults | without_nulls(await read_json(http))
    body = parse_fields(fields, _Body, _REFUSED)
    parse_fields(fields.get("stream_options", {}), _StreamOptions, {})  # for its misspellings
    if body.model and body.model != model_name:
        raise UnknownModel(f"the model {body.model[:200]!r} does not exist; this server has {model_name!r}", "model")
    async with manager.generate(_to_request(body)) as stream:
        renderer = _Renderer(body, stream, manager.labels, model_name)
        return await event_stream(http, renderer.events()) if body.stream else json_response(await renderer.whole())


def _to_request(body: _Body) -> Request:
    if body.best_of not in (None, 1, body.n):
        raise InvalidRequest("best_of is not supported; ask for n choices with logprobs and pick one", "best_of")
    if not body.stream and any(msgspec.structs.astuple(body.stream_options)):
        raise InvalidRequest("stream_options needs stream to be true", "stream_options")
    shared = {name: getattr(body, name) for name in GenerationParams.__struct_fields__ if hasattr(body, name)}
    translated: dict[str, Any] = {
        "seed": None if body.seed == -1 else body.seed,
        "stop": (body.stop,) if isinstance(body.stop, str) else body.stop,
        "logit_bias": tuple(body.logit_bias.items()),
        "prompt_logprobs": body.logprobs if body.echo else None,
    }
    return Request(
        prompts=_prompts(body.prompt),
        params=GenerationParams(**shared | translated),
        add_special_tokens=body.add_special_tokens,
        echo=body.echo,
        cache_salt=body.cache_salt,
    )


def _prompts(prompt: str | list[Any]) -> tuple[str | tuple[int, ...], ...]:
    is_batch = isinstance(prompt, list) and (not prompt or isinstance(prompt[0], str | list))
    try:
        return msgspec.convert(prompt if is_batch else [prompt], tuple[str | tuple[int, ...], ...], strict=False)
    except msgspec.ValidationError:
        raise InvalidRequest("prompt must be a string, a list of token ids, or a list of either", "prompt") from None


class _Renderer:
    """A streamed event's choice and a whole response's choice are the same rendering of a chunk."""

    def __init__(self, body: _Body, stream: OutputStream, labels: Sequence[str], model_name: str) -> None:
        self._body = body
        self._stream = stream
        self._label = "token_id:{}".format if body.return_tokens_as_token_ids else labels.__getitem__
        self._head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }

    async def whole(self) -> dict[str, Any]:
        choices = await encode_each(map(self._choice, await self._stream.whole()))
        return {**self._head, "choices": choices, "usage": self._total_usage()}

    async def events(self) -> AsyncIterator[list[Any]]:
        options = self._body.stream_options
        continuous = options.include_usage and options.continuous_usage_stats
        async for chunks in self._stream.updates():
            yield await encode_each(
                {
                    **self._head,
                    "choices": [self._choice(chunk)],
                    "usage": self._own_usage(chunk) if continuous else None,
                }
                for chunk in chunks
            )
        if options.include_usage:
            yield [{**self._head, "choices": [], "usage": self._total_usage()}]

    def _choice(self, chunk: Chunk) -> dict[str, Any]:
        body, choice = self._body, self._stream.choices[chunk.choice]
        assert choice.prefilled is not None
        prompt, first = choice.prompt, chunk.start == 0
        # Without an echo, the prompt has no text, offsets or scores, and this adds nothing.
        text, picks = chunk.text, chunk.picks
        offsets = [len(prompt.text) + offset for offset in chunk.text_offsets]
        if first:
            text, picks, offsets = prompt.text + text, choice.prefilled.scores + picks, [*prompt.text_offsets, *offsets]
        rendered = {
            "index": chunk.choice,
            "text": text,
            "logprobs": None if body.logprobs is None else self._logprobs(picks, offsets),
            "finish_reason": chunk.finish_reason,
            "stop_reason": chunk.stop_reason,
            "seed": choice.seed,
            "token_bounds": (chunk.start, chunk.end),
        }
        if body.return_token_ids:
            rendered["token_ids"] = [pick.token for pick in chunk.picks]
            rendered["prompt_token_ids"] = prompt.tokens if first else None
        return rendered

    def _logprobs(self, picks: Sequence[Pick], offsets: list[int]) -> dict[str, Any]:
        label = self._label
        return {
            "tokens": [label(pick.token) for pick in picks],
            "token_logprobs": [floored(pick.logprob) for pick in picks],
            "top_logprobs": [
                None
                if p.logprob is None
                else {label(t): floored(v) for t, v in ((p.token, p.logprob), *p.alternatives)}
                for p in picks
            ],
            "text_offset": offsets,
        }

    def _total_usage(self) -> dict[str, Any]:
        return _usage(self._stream.prompt_tokens, self._stream.cached_tokens, self._stream.completion_tokens)

    def _own_usage(self, chunk: Chunk) -> dict[str, Any]:
        choice = self._stream.choices[chunk.choice]
        assert choice.prefilled is not None
        return _usage(len(choice.prompt.tokens), choice.prefilled.cached_tokens, chunk.end)


def _usage(prompt_tokens: int, cached_tokens: int, completion_tokens: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
