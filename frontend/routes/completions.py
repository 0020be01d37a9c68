"""POST /v1/completions."""

from collections.abc import Sequence
from typing import Any

from aiohttp import web

from samebit.base.generation import TokenResult
from samebit.frontend.dialects.answer import Answer, Label, prompt_logprobs
from samebit.frontend.dialects.logprobs import ranked
from samebit.frontend.dialects.openai import OpenAIBody
from samebit.frontend.dialects.prompts import as_outputs, as_prompts
from samebit.frontend.dialects.sampling import grammar_for, to_params, to_request
from samebit.frontend.transport.context import RouteContext
from samebit.frontend.transport.responses import Json, floored, off_loop_if
from samebit.protocol.messages import Chunk
from samebit.tokenizer_manager.stream import OutputStream


class _Body(OpenAIBody, kw_only=True):
    prompt: str | list[Any]
    max_tokens: int = 16
    logprobs: int | None = None
    add_special_tokens: bool | None = None
    resume_token_ids: list[Any] | None = None

    def scored_alternatives(self) -> int | None:
        """How many the prompt needs, between prompt_logprobs and an echo with logprobs."""
        if not self.echo or self.logprobs is None:
            return self.prompt_logprobs
        return (
            self.prompt_logprobs
            if self.prompt_logprobs and not 0 <= self.prompt_logprobs <= self.logprobs
            else self.logprobs
        )


async def complete(http: web.Request, context: RouteContext) -> web.StreamResponse:
    body = await context.read(_Body)
    body.check()
    head, scored = body.head("cmpl", "text_completion", context), body.scored_alternatives()
    request = to_request(
        body,
        await off_loop_if(context.is_large, lambda: as_prompts(body.prompt, "prompt", context.settings)),
        to_params(body, max_tokens=body.max_tokens, logprobs=body.logprobs, prompt_logprobs=scored, **body.routing()),
        outputs=await off_loop_if(context.is_large, lambda: as_outputs(body.resume_token_ids)),
        grammar=grammar_for(body.output_format()),
        add_special_tokens=body.add_special_tokens,
        echo=body.echo,
        cache_salt=body.cache_salt,
        label=head["id"],
        priority=body.priority,
        adapter=context.adapter(body.model, body.lora_path),
    )
    async with context.generate(request) as stream:
        return await _Completion(stream, head, body, body.label(context)).send(http, body.stream, body.stream_options)


class _Completion(Answer):
    def __init__(self, stream: OutputStream, head: Json, body: _Body, label: Label) -> None:
        super().__init__(stream, head, sglext=body.return_routed_experts)
        self._body = body
        self._label = label

    def choice(self, chunk: Chunk) -> Json:
        body, choice = self._body, self.stream.choices[chunk.choice]
        prompt, first = choice.prompt, choice.begins_with(chunk)
        text, results = chunk.text, chunk.results
        offsets = [len(prompt.text) + offset for offset in chunk.text_offsets]
        if body.echo and chunk.start == 0:  # a resumed choice has had its echo
            text, results, offsets = prompt.text + text, choice.scores + results, [*prompt.text_offsets, *offsets]
        logprobs = None if body.logprobs is None else self._logprobs(results, offsets)
        rendered = {"index": chunk.choice, "text": text, "logprobs": logprobs} | self.ending(chunk)
        if body.return_token_ids:
            rendered["token_ids"] = [result.token for result in chunk.results]
            rendered["prompt_token_ids"] = prompt.tokens if first else None
        if first and body.prompt_logprobs is not None:
            rendered["prompt_logprobs"] = prompt_logprobs(choice.scores, body.prompt_logprobs, self._label)
        return rendered

    def _logprobs(self, results: Sequence[TokenResult], offsets: list[int]) -> Json:
        label, count = self._label, self._body.logprobs
        return {
            "tokens": [label(result.token) for result in results],
            "token_logprobs": [floored(result.logprob) for result in results],
            "top_logprobs": [
                None if result.logprob is None else {label(t): floored(value) for t, value, _ in ranked(result, count)}
                for result in results
            ],
            "text_offset": offsets,
        }
