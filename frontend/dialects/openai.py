"""OpenAI's request bodies: what both of its routes have, and that of a chat, which /tokenize takes too."""

import time
import uuid
from typing import Any, Literal

import msgspec

from samebit.base.errors import InvalidRequest
from samebit.base.nulls import without_nulls
from samebit.config.settings import Settings
from samebit.frontend.dialects.answer import Label, StreamOptions, id_label
from samebit.frontend.dialects.sampling import ANY_OBJECT, SamplingFields, formats, only_format
from samebit.frontend.transport.context import RouteContext
from samebit.frontend.transport.responses import Json
from samebit.protocol.grammar import Format
from samebit.tokenizer_manager.chat.messages import plain_messages
from samebit.tokenizer_manager.chat.prompt import chat_prompt
from samebit.tokenizer_manager.chat_template import ChatTemplate, Conversation


class _NamedSchema(msgspec.Struct):
    schema: dict[str, Any] | None = None
    name: str = ""
    description: str = ""
    strict: bool = True  # a schema is enforced either way


class _ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _NamedSchema | None = None

    def schema(self) -> dict[str, Any] | None:
        schema = self.json_schema.schema if self.json_schema else None
        if (schema is not None) != (self.type == "json_schema"):
            raise InvalidRequest(
                "response_format needs both or neither of the type json_schema and json_schema.schema",
                "response_format",
            )
        return ANY_OBJECT if self.type == "json_object" else schema


class OpenAIBody(SamplingFields, kw_only=True):
    """The fields that both of OpenAI's routes have."""

    model: str | None = None
    lora_path: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str | None = None
    priority: int = 0
    best_of: int | None = None
    request_id: str | None = None
    rid: str | None = None
    no_stop_trim: bool = False
    return_routed_experts: bool = False
    routed_experts_start_len: int = 0
    response_format: _ResponseFormat | None = None
    # SGLang's spellings of structured output, and vLLM's older ones.
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    def __post_init__(self) -> None:
        self.include_stop_str_in_output |= self.no_stop_trim  # SGLang's name for it

    def check(self) -> None:
        self.stream_options.check(self.stream)
        if self.best_of not in (None, 1, self.n):
            raise InvalidRequest("best_of is not supported; ask for n choices with logprobs and pick one", "best_of")

    def routing(self) -> Json:
        """The params for routed experts, between vLLM's spelling and SGLang's."""
        starts = {self.routed_experts_prompt_start, self.routed_experts_start_len} - {0}
        if len(starts) > 1:
            raise InvalidRequest("the routed experts have two different starts; set one", "routed_experts_start_len")
        return {"return_routed_experts": self.return_routed_experts or None, "routed_experts_prompt_start": sum(starts)}

    def output_format(self) -> Format | None:
        return only_format(
            [
                Format("json", self.response_format.schema() if self.response_format else None, "response_format"),
                *formats(self.structured_outputs),
                *(Format("json", getattr(self, name), name) for name in ("json_schema", "guided_json")),
                *(Format("regex", getattr(self, name), name) for name in ("regex", "guided_regex")),
                *(Format("grammar", getattr(self, name), name) for name in ("ebnf", "guided_grammar")),
                Format("choice", self.guided_choice, "guided_choice"),
            ]
        )

    def head(self, id_prefix: str, kind: str, context: RouteContext) -> Json:
        """The id is also what /abort_request knows the request by."""
        answer_id = self.rid or f"{id_prefix}-{self.request_id or uuid.uuid4().hex}"
        return {"id": answer_id, "object": kind, "created": int(time.time()), "model": context.settings.model_name}

    def label(self, context: RouteContext) -> Label:
        return id_label if self.return_tokens_as_token_ids else context.manager.labels.__getitem__


class ChatBody(OpenAIBody, kw_only=True):
    """The body of a chat request."""

    messages: list[Any]
    tools: list[dict[str, Any]] = msgspec.field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    separate_reasoning: bool = True
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    add_special_tokens: bool = False  # the template writes them
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    resume_token_ids: list[int] | None = None
    # Not part of return_token_ids, since a client that edits a message and sends it back would then be refused.
    return_message_token_ids: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.return_token_ids |= self.return_message_token_ids

    def render(self, template: ChatTemplate, settings: Settings) -> tuple[Conversation, str]:
        named = {name: getattr(self, name) for name in ("documents", "reasoning_effort", "enable_thinking")}
        conversation = Conversation(
            messages=plain_messages(self.messages, settings),
            tools=self.tools,
            may_call=self.tool_choice != "none",
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            variables=without_nulls(named) | self.chat_template_kwargs,
        )
        return conversation, chat_prompt(template, conversation, settings.tool_call_parser)
