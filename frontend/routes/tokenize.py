"""POST /tokenize and /detokenize, and GET /tokenizer_info. Where vLLM and SGLang differ, the reply suits both."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from aiohttp import web

from samebit.base.errors import InvalidRequest
from samebit.frontend.chat_markup.exact import prompt_of
from samebit.frontend.dialects.openai import ChatBody
from samebit.frontend.transport.context import RouteContext
from samebit.frontend.transport.responses import Json, encode, json_response, send_json
from samebit.tokenizer_manager.request import check_token_ids

_Parts = list[bytes]
"""JSON text in pieces. Copying a large one into a whole would hold up the other requests."""
_PARTS_AT_ONCE = 64  # in one write
_IDS_AT_ONCE = 4096


class _Text(msgspec.Struct, kw_only=True):
    prompt: str | list[str]
    model: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class _Chat(ChatBody, kw_only=True):
    return_token_strs: bool = False


class _Tokens(msgspec.Struct, kw_only=True):
    tokens: list[Any]
    model: str | None = None
    skip_special_tokens: bool | None = None


async def tokenize(http: web.Request, context: RouteContext) -> web.StreamResponse:
    def parse(fields: Json) -> _Text | _Chat:
        return context.parse(fields, _Text) if fields.get("messages") is None else context.parse(fields, _Chat)

    body, tokenizer = await context.read_with(parse), context.manager.tokenizer

    total = 0

    def in_parts(source: str | tuple[int, ...]) -> Iterable[Sequence[int]]:
        if not isinstance(source, str):
            return (source[start : start + _IDS_AT_ONCE] for start in range(0, len(source), _IDS_AT_ONCE))
        context.settings.check("max_text_length", len(source), "the length of a text", "prompt")
        return (part.ids for part in tokenizer.encode_in_parts(source, body.add_special_tokens, sys.maxsize))

    def describe(source: str | tuple[int, ...]) -> tuple[_Parts, _Parts, int]:
        """Its ids and their strings become JSON part by part, since millions would be far larger as objects."""
        nonlocal total
        before, ids, pieces = total, [], []
        for part in in_parts(source):
            if http.transport is None:  # a thread cannot be cancelled, and would go on for seconds
                raise ConnectionResetError
            total += len(part)
            context.settings.check("max_response_entries", total, "the number of tokens", "prompt")
            if part:
                ids.append([encode(part)[1:-1]])
            if part and body.return_token_strs:
                pieces.append([encode([*map(tokenizer.vocabulary.tokenizer.id_to_token, part)])[1:-1]])
        return _list_of(ids), _list_of(pieces) if body.return_token_strs else [b"null"], total - before

    def reply() -> _Parts:
        source: str | tuple[int, ...] | list[str]
        if isinstance(body, _Text):
            source, fields = body.prompt, {}
        else:
            _, prompt = prompt_of(body, context)
            source, fields = prompt.source, prompt.fields()
        count: int | list[int]
        if not isinstance(source, list):
            ids, pieces, count = describe(source)
        else:
            context.settings.check("max_prompts", len(source), "the number of prompts", "prompt")
            each = [describe(text) for text in source]
            ids, pieces = _list_of([one[0] for one in each]), _list_of([one[1] for one in each])
            count = [one[2] for one in each]
        rest = encode({"count": count, "max_model_len": context.manager.max_length} | fields)[1:]
        parts = [b'{"tokens":', *ids, b',"token_strs":', *pieces, b",", rest]
        return [b"".join(parts[start : start + _PARTS_AT_ONCE]) for start in range(0, len(parts), _PARTS_AT_ONCE)]

    return await send_json(http, *await context.in_thread(reply))


async def detokenize(http: web.Request, context: RouteContext) -> web.StreamResponse:
    body, manager = await context.read(_Tokens), context.manager
    batched = bool(body.tokens) and isinstance(body.tokens[0], list)
    context.settings.check("max_prompts", len(body.tokens) if batched else 1, "the number of lists", "tokens")

    def decode(batch: list[tuple[int, ...]], skip_by_default: bool) -> str | list[str]:
        skip = skip_by_default if body.skip_special_tokens is None else body.skip_special_tokens
        texts = [manager.tokenizer.text_of(tokens, skip) for tokens in batch]
        return texts if batched else texts[0]

    def reply() -> Json:
        try:
            batch = msgspec.convert(body.tokens if batched else [body.tokens], list[tuple[int, ...]], strict=False)
        except msgspec.ValidationError:
            raise InvalidRequest("tokens must be a list of token ids, or a list of such lists", "tokens") from None
        context.settings.check("max_text_length", max(map(len, batch)), "the length of a list", "tokens")
        check_token_ids("tokens", (token for tokens in batch for token in tokens), manager.config.vocab_size)
        return {"prompt": decode(batch, skip_by_default=False), "text": decode(batch, skip_by_default=True)}

    return await send_json(http, await context.in_thread(lambda: encode(reply())))


async def tokenizer_info(http: web.Request, context: RouteContext) -> web.Response:
    template = context.manager.tokenizer.chat_template
    unset = dict.fromkeys(["bos_token", "eos_token", "pad_token", "unk_token"])
    return json_response(unset | template.special_tokens | {"chat_template": template.source()})


def _list_of(items: list[_Parts]) -> _Parts:
    return [b"[", *[part for item in items for part in (b",", *item)][1:], b"]"]
