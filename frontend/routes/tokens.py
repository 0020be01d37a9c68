"""POST /inference/v1/generate: vLLM's route for tokens in and tokens out."""

import functools
import time
import uuid
from typing import Literal

import msgspec
from aiohttp import web

from samebit.base.generation import TokenResult
from samebit.frontend.dialects.answer import Answer, StreamOptions, id_label, prompt_logprobs
from samebit.frontend.dialects.arrays import as_npy
from samebit.frontend.dialects.listed_logprobs import listed_logprobs
from samebit.frontend.dialects.logprobs import ranked
from samebit.frontend.dialects.sampling import TokenSamplingFields, to_token_request
from samebit.frontend.transport.context import RouteContext
from samebit.frontend.transport.responses import Json, floored, off_loop_if
from samebit.protocol.messages import Chunk
from samebit.tokenizer_manager.manager import TokenizerManager
from samebit.tokenizer_manager.stream import OutputStream


class _Sampling(TokenSamplingFields, kw_only=True):
    return_token_ids: bool = False  # prime-rl puts it here


class _Body(msgspec.Struct, kw_only=True):
    token_ids: tuple[int, ...]
    sampling_params: _Sampling
    model: str | None = None
    lora_path: str | None = None
    request_id: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    cache_salt: str | None = None
    priority: int = 0
    output_mode: Literal["tokens", "text"] = "tokens"


async def generate_tokens(http: web.Request, context: RouteContext) -> web.StreamResponse:
    body = await context.read(_Body)
    body.stream_options.check(body.stream)
    request_id = f"generate-tokens-{body.request_id or uuid.uuid4().hex}"
    translate = functools.partial(
        to_token_request,
        body.sampling_params,
        body.token_ids,
        cache_salt=body.cache_salt,
        label=request_id,
        priority=body.priority,
        adapter=context.adapter(body.model, body.lora_path),
    )
    request = await off_loop_if(context.is_large, translate)
    head = {"request_id": request_id, "model": context.settings.model_name, "created": int(time.time())}
    async with context.generate(request) as stream:
        answer = _Tokens(stream, head | {"output_mode": body.output_mode}, body, context.manager)
        return await answer.send(http, body.stream, body.stream_options)


class _Entry(msgspec.Struct, omit_defaults=True, gc=False):
    """Clients read `token_id` or `token`, according to the version of vLLM that they were written for."""

    token_id: int
    token: str
    logprob: float | None
    rank: int
    bytes: list[int] | None = None
    top_logprobs: "list[_Entry] | None" = None


class _Tokens(Answer):
    def __init__(self, stream: OutputStream, head: Json, body: _Body, manager: TokenizerManager) -> None:
        super().__init__(stream, head)
        self._body = body
        self._manager = manager

    def prompt_fields(self) -> Json:
        choice, sampling, label = self.stream.choices[0], self._body.sampling_params, self._manager.labels.__getitem__
        fields = {
            "prompt_logprobs": prompt_logprobs(choice.prompt_results, sampling.prompt_logprobs, label),
            "prompt_token_ids": choice.prompt.tokens
            if self._body.return_token_ids or sampling.return_token_ids
            else None,
        }
        rows = sampling.prompt_logprob_token_ids
        return fields | (
            {} if rows is None else {"prompt_token_id_logprobs": as_npy(listed_logprobs(choice.scores, rows))}
        )

    def choice(self, chunk: Chunk) -> Json:
        fields: Json = {"index": chunk.choice, "token_ids": chunk.tokens}
        if self._body.output_mode == "text":
            fields["text"] = chunk.text
        scored = self._body.sampling_params.logprobs is not None
        fields["logprobs"] = {"content": [*map(self._position, chunk.results)]} if scored else None
        return self.end_choice(fields, chunk)

    def _position(self, result: TokenResult) -> _Entry:
        entries = [_Entry(token, id_label(token), floored(logprob), rank) for token, logprob, rank in ranked(result)]
        if self._body.output_mode == "text":
            labels, spelling = self._manager.labels, self._manager.tokenizer.vocabulary.spelling
            for entry in entries:
                entry.token, entry.bytes = labels[entry.token_id], [*spelling(entry.token_id)]
        return msgspec.structs.replace(entries[0], top_logprobs=entries)
