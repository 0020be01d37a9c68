"""Turns a conversation into the prompt text that the model was trained on, just as transformers does."""

import datetime
from collections.abc import Mapping
from typing import Any

import msgspec

from samebit.base.errors import InvalidRequest
from samebit.base.nulls import without_nulls

# The arguments of transformers' renderer, which a template's variables would collide with.
_RESERVED = {"messages", "conversations", "tools", "chat_template", "return_assistant_tokens_mask", "self"}
_RESERVED |= {"add_generation_prompt", "continue_final_message"}
# The real date would make one request another prompt each day. Llama 3's templates have this one as their default.
_DATE = datetime.datetime(2024, 7, 26)
_DATE_FIELDS = "".join(f"|replace('%{code}', '{_DATE:%{code}}')" for code in [*"aAbBdeFHIjmMpSTyY", "-d", "-m"])
# A macro, since transformers lets no function be passed to a template.
_FIXED_CLOCK = "{% macro strftime_now(format) %}{{ format" + _DATE_FIELDS + " }}{% endmacro %}\n"


class _Part(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Function(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(msgspec.Struct):
    function: _Function


class _Message(msgspec.Struct):
    """What is checked of a message. A template gets its other keys too."""

    role: str
    content: str | list[_Part | str] | None = None
    tool_calls: list[_Call] | None = None


class Conversation(msgspec.Struct, frozen=True, kw_only=True):
    """What a chat template is given."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None  # None: unless the final message is continued
    continue_final_message: bool = False
    variables: dict[str, Any] = {}

    @property
    def opens_a_turn(self) -> bool:
        return not self.continue_final_message if self.add_generation_prompt is None else self.add_generation_prompt


def plain_messages(messages: list[Any]) -> list[dict[str, Any]]:
    """OpenAI's messages in the form that templates read: content is one string, and arguments are objects."""
    if not messages:
        raise InvalidRequest("messages is an empty list", "messages")
    try:
        checked = msgspec.convert(messages, list[_Message])
    except msgspec.ValidationError as error:
        raise InvalidRequest(str(error).replace("`$", "`messages"), "messages") from None
    return [_plain(without_nulls(dict(written)), message) for written, message in zip(messages, checked, strict=True)]


def _plain(written: dict[str, Any], message: _Message) -> dict[str, Any]:
    parts = message.content if isinstance(message.content, list) else [message.content or ""]
    written["content"] = "\n".join(map(_text, parts))
    if "reasoning" in written:
        written.setdefault("reasoning_content", written["reasoning"])
    calls = written.pop("tool_calls", [])  # templates test for the key, so an empty list must not be left in
    if message.tool_calls:
        written["tool_calls"] = [
            call | {"function": {"name": checked.function.name, "arguments": _arguments(checked.function.arguments)}}
            for call, checked in zip(calls, message.tool_calls, strict=True)
        ]
    return written


def _text(part: _Part | str) -> str:
    if isinstance(part, str):
        return part
    text = part.refusal if part.type == "refusal" else part.text
    if text is None:
        raise InvalidRequest(
            f"a content part of type {part.type[:64]!r} has no text, and only text is supported", "messages"
        )
    return text


def _arguments(arguments: str | dict[str, Any] | None) -> Any:
    if not arguments or isinstance(arguments, dict):
        return arguments or {}
    try:
        return msgspec.json.decode(arguments)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidRequest(f"the arguments of a tool call are not valid JSON: {error}", "messages") from None


class ChatTemplate:
    """A model's chat template, with its special tokens."""

    def __init__(self, source: str | Mapping[str, str] | None, special_tokens: Mapping[str, Any]) -> None:
        """A few models have several templates by name, of which `tool_use` is for conversations with tools."""
        self.special_tokens = dict(special_tokens)
        self._sources = {"default": source} if isinstance(source, str) else dict(source or {})

    def source(self, with_tools: bool = False) -> str | None:
        return (with_tools and self._sources.get("tool_use")) or self._sources.get("default")

    def syntax_error(self) -> str | None:
        from jinja2 import TemplateSyntaxError

        try:
            self.render(Conversation(messages=[{"role": "user", "content": ""}]))
        except InvalidRequest as error:
            if isinstance(cause := error.__cause__, TemplateSyntaxError):
                return f"line {cause.lineno}: {cause.message}"
        return None

    def render(self, conversation: Conversation) -> str:
        """transformers runs the template in Jinja's sandbox."""
        from transformers.utils.chat_template_utils import render_jinja_template

        source, messages = self.source(bool(conversation.tools)), conversation.messages
        if source is None:
            raise InvalidRequest("this model has no chat template; give it one with --chat-template", "messages")
        if conversation.add_generation_prompt and conversation.continue_final_message:
            raise InvalidRequest(
                "add_generation_prompt and continue_final_message cannot both be true", "continue_final_message"
            )
        for name in _RESERVED.intersection(conversation.variables):
            raise InvalidRequest(f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")
        if "developer" not in source:  # OpenAI's newer name for the system role
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        try:
            rendered = render_jinja_template(
                [messages],
                tools=[*conversation.tools] if conversation.tools else None,
                chat_template=_FIXED_CLOCK + source if "strftime_now" in source else source,
                add_generation_prompt=conversation.opens_a_turn,
                continue_final_message=conversation.continue_final_message,
                **self.special_tokens | conversation.variables,
            )
        except Exception as error:  # a template is a program, and fails in any way on a conversation that it dislikes
            raise InvalidRequest(f"the chat template failed: {str(error)[:500]}", "messages") from error
        return rendered[0][0]  # of the texts, the only one
