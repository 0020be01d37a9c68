"""What one request's replies may hold. The grammar forces this, and the parser reads it."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from samebit.base.errors import InvalidRequest
from samebit.config.settings import Settings
from samebit.protocol.grammar import Format
from samebit.text.markup import END_THINK, LLAMA3, PLAIN, THINK, CallFormat
from samebit.tokenizer_manager.chat_template import ChatTemplate, Conversation

Thought = Literal["none", "optional", "open"]
"""`open`: the prompt ends inside a thought. `optional`: the reply may begin with one."""


class Function(msgspec.Struct):
    """A tool that the model may call."""

    name: str
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(msgspec.Struct):
    function: Function
    type: Literal["function"] = "function"


@dataclass(frozen=True, slots=True)
class Calls:
    """Which tool calls a reply may make, and how they are written."""

    format: CallFormat
    functions: list[Function]
    required: bool
    several: bool


@dataclass(frozen=True, slots=True)
class ReplyPlan:
    """The parts that a request's replies may have."""

    thought: Thought = "none"
    calls: Calls | None = None


def thinks(settings: Settings, template: ChatTemplate) -> bool:
    if settings.reasoning_parser == "auto":
        return any(tag in (template.source() or "") for tag in (THINK, END_THINK))
    return settings.reasoning_parser == "think"


def thought_after(prompt: str, conversation: Conversation, answer: Format | None) -> Thought:
    """For a model that thinks."""
    if answer and answer.kind != "json" and "think>" in str(answer.source):
        return "none"  # the format spells out the thought too, so it is all content
    if conversation.starts_in_thought(prompt):
        return "open"
    return "none" if conversation.is_prefilled or prompt.rstrip().endswith(END_THINK) else "optional"


def plan_calls(
    tools: list[dict[str, Any]], choice: str | dict[str, Any] | None, parallel: bool, written: CallFormat | None
) -> Calls | None:
    functions = [tool.function for tool in _converted(tools, list[_Tool], "tools")]
    if isinstance(choice, dict):
        name = _converted(choice, _Tool, "tool_choice").function.name
        if not (named := [function for function in functions if function.name == name]):
            raise InvalidRequest(f"tool_choice names {name[:64]!r}, which is not among the tools", "tool_choice")
        return Calls(written or PLAIN, named, required=True, several=False)
    if choice == "required":
        if not functions:
            raise InvalidRequest("tool_choice is required, but there are no tools", "tool_choice")
        # Llama 3's templates refuse a turn with several calls, so it could not be sent back.
        return Calls(written or PLAIN, functions, required=True, several=parallel and written != LLAMA3)
    if choice == "none" or not functions:
        return None
    if written is None:
        raise InvalidRequest(
            "tool_choice is auto, but this model's chat template writes no tool calls in a format that samebit reads; "
            "name a tool, use required, or set --tool-call-parser",
            "tool_choice",
        )
    return Calls(written, functions, required=False, several=parallel)


def _converted(value: object, into: Any, name: str) -> Any:
    try:
        return msgspec.convert(value, into)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"{name}: {error}".replace("`$", f"`{name}"), name) from None
