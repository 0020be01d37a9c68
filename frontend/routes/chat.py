"""POST /v1/chat/completions."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
from aiohttp import web

from samebit.base.errors import InvalidRequest
from samebit.base.generation import GenerationParams, TokenResult
from samebit.frontend.chat_markup.exact import ChatPrompt, prompt_of
from samebit.frontend.chat_markup.grammar import reply_grammar
from samebit.frontend.chat_markup.parser import ReplyParser
from samebit.frontend.chat_markup.parts import ToolCall
from samebit.frontend.chat_markup.plan import ReplyPlan, plan_reply
from samebit.frontend.chat_markup.resumption import resume_parsers
from samebit.frontend.dialects.answer import Answer, prompt_logprobs
from samebit.frontend.dialects.openai import ChatBody
from samebit.frontend.dialects.prompts import as_outputs
from samebit.frontend.dialects.sampling import to_params, to_request
from samebit.frontend.transport.context import RouteContext
from samebit.frontend.transport.responses import Json, floored, off_loop_if
from samebit.protocol.messages import Chunk, merge
from samebit.tokenizer_manager.chat.history import short_id
from samebit.tokenizer_manager.chat_template import Conversation
from samebit.tokenizer_manager.stream import OutputStream


async def chat(http: web.Request, context: RouteContext) -> web.StreamResponse:
    body = await context.read(ChatBody)
    body.check()
    template = context.manager.tokenizer.chat_template
    asked, prompt = await context.in_thread(lambda: prompt_of(body, context))
    conversation = prompt.conversation
    answer, plan = body.output_format(), plan_reply(body, conversation, prompt.text, template, context.settings)
    params = _params(
        body,
        keep_markup=plan != ReplyPlan(),
        starts_text=answer is None and not conversation.is_prefilled,  # a format holds for the text as it is spelled
        starts_in_thought=conversation.starts_in_thought(prompt.text),
    )

    head = body.head("chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion", context)
    request = to_request(
        body,
        [prompt.source],
        params,
        outputs=as_outputs(body.resume_token_ids),
        grammar=reply_grammar(plan, answer),
        add_special_tokens=body.add_special_tokens,
        cache_salt=body.cache_salt,
        label=head["id"],
        priority=body.priority,
        adapter=context.adapter(body.model, body.lora_path),
    )
    async with context.generate(request) as stream:
        reply = _Chat(stream, head, body, context, asked, prompt, plan)
        if body.resume_token_ids:
            await off_loop_if(True, reply.resume)
        return await reply.send(http, body.stream, body.stream_options)


def _params(body: ChatBody, **decoding: bool) -> GenerationParams:
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
    return to_params(
        body,
        max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        prompt_logprobs=_prompt_alternatives(body),
        **body.routing(),
        **decoding,
    )


def _prompt_alternatives(body: ChatBody) -> int | None:
    return body.top_logprobs if body.echo and body.logprobs and body.prompt_logprobs is None else body.prompt_logprobs


class _Entry(msgspec.Struct, gc=False):
    token: str
    logprob: float | None
    bytes: list[int]


class _Position(_Entry):
    top_logprobs: list[_Entry]


@dataclass(slots=True)
class _Reply:
    parser: ReplyParser
    held: list[Chunk] = field(default_factory=list)


class _Chat(Answer):
    def __init__(
        self,
        stream: OutputStream,
        head: Json,
        body: ChatBody,
        context: RouteContext,
        conversation: Conversation,
        prompt: ChatPrompt,
        plan: ReplyPlan,
    ) -> None:
        super().__init__(stream, head, sglext=body.return_routed_experts)
        self._body = body
        self._label = body.label(context)
        self._tokenizer = context.manager.tokenizer
        self._prompt = prompt
        split_thought = body.separate_reasoning and context.settings.reasoning_parser != "none"
        self._replies = [_Reply(ReplyParser(plan, split_thought)) for _ in stream.choices]
        self._opened = False
        last = conversation.messages[-1]
        self._role = "assistant" if conversation.opens_a_turn else last["role"]
        self._echo = last["content"] if body.echo and last["role"] == self._role else ""
        # Ids can be sent back only with a message that they spell all of.
        self._carries_ids = body.return_message_token_ids and conversation.opens_a_turn and not self._echo

    def resume(self) -> None:
        """Skips what the cut reply has given out."""
        self._echo = ""
        resume_parsers((reply.parser for reply in self._replies), self.stream.choices[0], self._tokenizer.vocabulary)

    def prompt_fields(self) -> Json:
        choice = self.stream.choices[0]
        return {
            "prompt_logprobs": prompt_logprobs(choice.scores, _prompt_alternatives(self._body), self._label),
            "prompt_token_ids": choice.prompt.tokens if self._body.return_token_ids else None,
            **self._prompt.fields(),
        }

    def choice(self, chunk: Chunk) -> Json:
        self._replies[chunk.choice].parser.feed(chunk.text, last=True, stop_reason=chunk.stop_reason)
        parts = self._parts(chunk.choice)
        content = self._echo + parts.pop("content", "")
        for call in parts.get("tool_calls", []):
            del call["index"]
        message = {"role": self._role, "content": None if "tool_calls" in parts and not content else content}
        return self._choice(chunk, "message", message | parts | self._carried(chunk))

    def streamed_choices(self, chunks: list[Chunk]) -> Iterator[tuple[Chunk, Json]]:
        if not self._opened:  # all at once, since the openai SDK needs to meet the choices in order
            self._opened = True
            for index, choice in enumerate(self.stream.choices):
                delta: Json = {"role": self._role, "content": self._echo}
                delta |= {"token_ids": []} if self._carries_ids else {}
                opening = {"index": index, "delta": delta, "seed": choice.seed}
                start = len(choice.resumed)
                yield Chunk(0, index, start, start), opening | {"logprobs": None, "finish_reason": None}
        for chunk in chunks:
            reply = self._replies[chunk.choice]
            reply.parser.feed(chunk.text, last=chunk.finish_reason is not None, stop_reason=chunk.stop_reason)
            reply.held.append(chunk)
            if not reply.parser.undecided:  # until then, tokens and logprobs wait with their text
                released, reply.held = merge(reply.held), []
                yield released, self._choice(released, "delta", self._parts(chunk.choice) | self._carried(released))

    def _choice(self, chunk: Chunk, name: str, message: Json) -> Json:
        logprobs = {"content": [*map(self._position, chunk.results)]} if self._body.logprobs else None
        rendered = self.end_choice({"index": chunk.choice, name: message, "logprobs": logprobs}, chunk)
        if chunk.finish_reason == "stop" and self._replies[chunk.choice].parser.call_count:
            rendered["finish_reason"] = "tool_calls"
        if self._body.return_token_ids:
            rendered["token_ids"] = chunk.tokens
        return rendered

    def _carried(self, chunk: Chunk) -> Json:
        """What a message needs to come back exact: its ids, and what they spell past its text."""
        if not self._carries_ids:
            return {}
        stop = self._tokenizer.spelled(chunk.stop_reason) if isinstance(chunk.stop_reason, int) else chunk.stop_reason
        return {"token_ids": chunk.tokens} | ({} if stop is None else {"stop": stop})

    def _parts(self, index: int) -> Json:
        """What the parser has sorted, without the parts that are empty."""
        parts = self._replies[index].parser.take()
        rendered: Json = {}
        if content := "".join(parts.content):
            rendered["content"] = content
        if reasoning := "".join(parts.reasoning):
            rendered["reasoning"] = rendered["reasoning_content"] = reasoning  # vLLM's name, and SGLang's
        if parts.calls:
            rendered["tool_calls"] = [self._call(index, call) for call in parts.calls]
        return rendered

    def _call(self, index: int, call: ToolCall) -> Json:
        # Not random, nor from a seed that may have been drawn: some templates write it into the next turn's prompt.
        prompt = self.stream.choices[index].prompt.tokens
        call_id = short_id(msgspec.msgpack.encode([prompt, call]))
        function = {"name": call.name, "arguments": call.arguments}
        return {"index": call.index, "id": call_id, "type": "function", "function": function}

    def _position(self, result: TokenResult) -> _Position:
        label, spelling = self._label, self._tokenizer.vocabulary.spelling
        top = [_Entry(label(token), floored(value), [*spelling(token)]) for token, value in result.alternatives]
        return _Position(label(result.token), floored(result.logprob), [*spelling(result.token)], top)
