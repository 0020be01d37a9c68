"""A model's chat template, run just as transformers runs it."""

import datetime
from collections.abc import Mapping
from typing import Any

import msgspec

from samebit.base.errors import InvalidRequest
from samebit.text.markup import harmony
from samebit.text.markup.think import THINK, ends_in_thought

# The arguments of transformers' renderer, which a template's variables would collide with.
_RESERVED = {"messages", "conversations", "tools", "chat_template", "return_assistant_tokens_mask", "self"}
_RESERVED |= {"add_generation_prompt", "continue_final_message"}
# The real date would make one request another prompt each day. Llama 3's templates have this one as their default.
_DATE = datetime.datetime(2024, 7, 26)
_DATE_FIELDS = "".join(f"|replace('%{code}', '{_DATE:%{code}}')" for code in [*"aAbBdeFHIjmMpSTyY", "-d", "-m"])
# A macro, since transformers lets no function be passed to a template.
_FIXED_CLOCK = "{% macro strftime_now(format) %}{{ format" + _DATE_FIELDS + " }}{% endmacro %}\n"


class Conversation(msgspec.Struct, frozen=True, kw_only=True):
    """A chat's messages, and all else that decides its prompt."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    may_call: bool = True  # whether the reply may call the tools
    add_generation_prompt: bool | None = None  # None: unless the final message is continued
    continue_final_message: bool = False
    variables: dict[str, Any] = {}

    @property
    def opens_a_turn(self) -> bool:
        return not self.continue_final_message if self.add_generation_prompt is None else self.add_generation_prompt

    @property
    def is_prefilled(self) -> bool:
        """Whether the reply goes on from some text."""
        final = self.messages[-1]
        return self.continue_final_message and bool(final["content"] or final.get("reasoning_content"))

    def starts_in_thought(self, prompt: str) -> bool:
        """Whether the reply to its prompt does. Tags in earlier messages are just text."""
        if harmony.is_prompt(prompt):
            return harmony.ends_in_thought(prompt)
        begun = self.messages[-1]["content"] if self.is_prefilled else ""
        if self.is_prefilled and not begun:  # the prefill is a thought alone
            return True
        opened = prompt.removesuffix(begun).rstrip().endswith(THINK)
        return ends_in_thought(THINK + begun if opened else begun)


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
        """The messages as they are, and all of the final one. transformers runs the template in Jinja's sandbox."""
        from transformers.utils.chat_template_utils import render_jinja_template

        source = self.source(bool(conversation.tools))
        if source is None:
            raise InvalidRequest("this model has no chat template; give it one with --chat-template", "messages")
        for name in _RESERVED.intersection(conversation.variables):
            raise InvalidRequest(f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")
        try:
            rendered = render_jinja_template(
                [conversation.messages],
                tools=[*conversation.tools] if conversation.tools else None,
                chat_template=_FIXED_CLOCK + source if "strftime_now" in source else source,
                add_generation_prompt=conversation.opens_a_turn,
                **self.special_tokens | conversation.variables,
            )
        except Exception as error:  # a template is a program, and fails in any way on a conversation that it dislikes
            raise InvalidRequest(f"the chat template failed: {str(error)[:500]}", "messages") from error
        return rendered[0][0]  # of the texts, the only one
