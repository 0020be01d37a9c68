"""POST /v1/completions."""

from typing import Any

import msgspec
from aiohttp import web

from samebit.frontend.dialects.answer import Answer, Label, prompt_logprobs
from samebit.frontend.dialects.openai import OpenAIBody
from samebit.frontend.dialects.prompts import as_outputs, as_prompts
from samebit.frontend.dialects.sampling import grammar_for, to_params, to_request
from samebit.frontend.transport.context import RouteContext
from samebit.frontend.transport.responses import LOGPROB_FLOOR, Json, floored, off_loop_if
from samebit.protocol.messages import Chunk
from samebit.tokenizer_manager.stream import Choice, OutputStream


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


class _Logprobs(msgspec.Struct, gc=False):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class _Completion(Answer):
    def __init__(self, stream: OutputStream, head: Json, body: _Body, label: Label) -> None:
        super().__init__(stream, head, sglext=body.return_routed_experts)
        self._body = body
        self._label = label

    def choice(self, chunk: Chunk) -> Json:
        body, choice = self._body, self.stream.choices[chunk.choice]
        prompt, first = choice.prompt, choice.begins_with(chunk)
        echoes = body.echo and chunk.start == 0  # a resumed choice has had its echo
        text = prompt.text + chunk.text if echoes else chunk.text
        logprobs = None if body.logprobs is None else self._logprobs(chunk, choice, echoes)
        rendered = self.end_choice({"index": chunk.choice, "text": text, "logprobs": logprobs}, chunk)
        if body.return_token_ids:
            rendered["token_ids"] = chunk.tokens
            rendered["prompt_token_ids"] = prompt.tokens if first else None
        if first and body.prompt_logprobs is not None:
            rendered["prompt_logprobs"] = prompt_logprobs(choice.scores, body.prompt_logprobs, self._label)
        return rendered

    def _logprobs(self, chunk: Chunk, choice: Choice, echoes: bool) -> _Logprobs:
        label, count, prompt = self._label, self._body.logprobs, choice.prompt
        lists = _Logprobs([], [], [], [*prompt.text_offsets] if echoes else [])
        for result in choice.scores + chunk.results if echoes else chunk.results:
            name, logprob, top = label(result.token), floored(result.logprob), None
            if logprob is not None:
                top = {name: logprob}  # as in `ranked`, since no two tokens have the same label
                for token, value in result.best(count):
                    top[label(token)] = value if value > LOGPROB_FLOOR else LOGPROB_FLOOR
            lists.tokens.append(name)
            lists.token_logprobs.append(logprob)
            lists.top_logprobs.append(top)
        for offset in chunk.text_offsets:
            lists.text_offset.append(len(prompt.text) + offset)
        return lists
