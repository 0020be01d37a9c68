"""POST /generate: SGLang's native route."""

import functools
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from aiohttp import web

from samebit.base.generation import Support, TokenResult
from samebit.frontend.dialects.arrays import as_int32
from samebit.frontend.dialects.provenance import provenance
from samebit.frontend.dialects.sampling_masks import sglang_flat, sglang_lists, slime_fields, supports_of
from samebit.frontend.dialects.sglang import GenerateBody, MaskSpellings, parse_generate
from samebit.frontend.transport.context import RouteContext
from samebit.frontend.transport.responses import (
    GrowingList,
    Json,
    encode_each,
    floored,
    framed,
    rendered,
    send_events,
    send_json,
)
from samebit.protocol.messages import Chunk
from samebit.protocol.weight_versions import VersionRange, joined
from samebit.tokenizer_manager.request import Request
from samebit.tokenizer_manager.stream import Choice


async def generate(http: web.Request, context: RouteContext) -> web.StreamResponse:
    body, requests, spellings, batched, repeated_bytes = await context.read_with(
        functools.partial(parse_generate, context)
    )
    context.count(repeated_bytes)
    async with context.generate(*requests) as stream:
        cumulative = body.stream and not context.settings.incremental_streaming_output
        labels = context.manager.labels if body.return_text_in_logprobs else None
        owners = (pair for pair in zip(requests, spellings, strict=True) for _ in range(pair[0].params.n))
        replies = [
            _Reply(*own, choice, body, labels, cumulative) for own, choice in zip(owners, stream.choices, strict=True)
        ]
        several = batched or len(replies) > 1
        if body.stream:
            events = functools.partial(_events, replies, several)
            return await send_events(http, framed(stream, context.record, events, thinned=cumulative))

        def whole(chunks: list[Chunk]) -> object:
            encoded = encode_each(replies[chunk.choice].frame(chunk) for chunk in chunks)
            return encoded if several else encoded[0]

        return await send_json(http, await rendered(stream, whole))


class _Reply:
    """Renders one choice. A frame is made from its chunk alone, or from the chunks up to it, never from live state."""

    def __init__(
        self,
        request: Request,
        spellings: MaskSpellings,
        choice: Choice,
        body: GenerateBody,
        labels: Sequence[str] | None,
        cumulative: bool,
    ) -> None:
        self._request = request
        self._spellings = spellings
        self._choice = choice
        self._body = body
        self._labels = labels
        self._cumulative = cumulative
        self._provenance = provenance(choice)
        self._began = time.monotonic()
        self._text = ""
        self._versions: tuple[VersionRange, ...] = ()
        self._lists: dict[str, GrowingList] = defaultdict(GrowingList)
        self._supports: list[Support] = []  # for the forms that come whole, with the last frame

    def frame(self, chunk: Chunk) -> Json:
        choice = self._choice
        first, drawn = choice.begins_with(chunk), choice.drawn_before(chunk.end)
        results = chunk.results
        lists: Json = {"output_ids": chunk.tokens, **self._logprobs("output", results)}
        if first:
            lists |= self._logprobs("input", choice.scores)
        lists |= self._masks(supports_of(results))
        text, meta = self._so_far(chunk.text, lists) if self._cumulative else (chunk.text, lists)
        frame = {"text": text, "output_ids": meta.pop("output_ids"), "meta_info": meta}
        meta |= {
            "id": self._request.label,
            "finish_reason": _finish_reason(chunk),
            "prompt_tokens": len(choice.prompt.tokens),
            "completion_tokens": drawn,
            "cached_tokens": choice.cached_tokens,
            "output_token_logprobs_length": drawn,
            "output_token_logprobs_bounds": (chunk.start, chunk.end),
            "seed": choice.seed,
            "system_fingerprint": chunk.fingerprint,
            "weight_version": chunk.weight_version,
            "weight_versions": chunk.weight_versions,
            **self._provenance,
        }
        if self._cumulative:
            meta["weight_versions"] = self._versions = joined(self._versions + chunk.weight_versions)
        if self._spellings.sglang:
            meta["output_token_sampling_mask_length"] = drawn
        if chunk.finish_reason:
            meta |= self._flat_masks()
            meta["e2e_latency"] = time.monotonic() - self._began
            meta |= {"routed_experts": as_int32(choice.routes.array())} if choice.routes else {}
        if self._body.return_prompt_token_ids and (first or self._cumulative):
            frame["prompt_token_ids"] = choice.prompt.tokens
        return frame

    def _so_far(self, text: str, lists: Json) -> tuple[str, Json]:
        """The first frame has all the lists that there will be."""
        self._text += text
        return self._text, {name: self._lists[name].extend(lists.get(name, ())) for name in self._lists or lists}

    def _logprobs(self, side: str, results: Sequence[TokenResult]) -> dict[str, list[Any]]:
        params, triples = self._request.params, self._triples
        lists: dict[str, list[Any]] = {}
        if params.return_entropy:
            lists[f"{side}_token_entropy"] = [result.entropy for result in results]
        if params.logprobs is None:
            return lists
        lists[f"{side}_token_logprobs"] = triples([(result.token, result.logprob) for result in results])
        if params.logprobs:
            lists[f"{side}_top_logprobs"] = [triples(result.alternatives) or None for result in results]
        if params.listed_tokens or (side == "input" and self._request.listed_rows is not None):
            lists[f"{side}_token_ids_logprobs"] = [triples(result.listed) or None for result in results]
        return lists

    def _masks(self, supports: list[Support]) -> dict[str, list[Any]]:
        is_flat = self._body.return_flat_raw_sampling_mask
        if self._spellings.slime or is_flat:
            self._supports += supports
        if is_flat or not self._spellings.sglang:
            return {}
        return sglang_lists(supports, self._request.params.return_support_logprobs)

    def _flat_masks(self) -> Json:
        fields, body = slime_fields(self._supports) if self._spellings.slime else {}, self._body
        if self._spellings.sglang and body.return_flat_raw_sampling_mask:
            of_support = self._request.params.return_support_logprobs
            fields |= sglang_flat(self._supports, of_support, body.return_flat_raw_sampling_mask_b64)
        return fields

    def _triples(self, pairs: Iterable[tuple[int, float | None]]) -> list[Any]:
        return [(floored(logprob), token, self._labels and self._labels[token]) for token, logprob in pairs]


def _events(replies: list[_Reply], indexed: bool, chunks: list[Chunk]) -> Iterator[Json]:
    for chunk in chunks:
        frame = replies[chunk.choice].frame(chunk)
        yield frame | {"index": chunk.choice} if indexed else frame


def _finish_reason(chunk: Chunk) -> Json | None:
    match chunk.finish_reason:
        case "stop":
            return {
                "type": "stop",
                "matched": chunk.tokens[-1] if chunk.stop_reason is None else chunk.stop_reason,
            }
        case "length":
            return {"type": "length", "length": chunk.end}
        case "abort":
            return {"type": "abort", "message": "the request was aborted"}
    return None
