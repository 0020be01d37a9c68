"""How a model writes thoughts and tool calls. Unless a flag says, that is read off its chat template."""

import contextlib
import functools
import re
from dataclasses import dataclass

from samebit.base.errors import InvalidRequest
from samebit.config.settings import Settings
from samebit.tokenizer_manager.chat_template import ChatTemplate, Conversation

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True, slots=True)
class CallStyle:
    """A model's way of writing a tool call.

    A call is {"name": ..., `arguments_key`: {...}}, between the tags if there are any.
    """

    arguments_key: str
    separator: str
    opening: str = ""
    closing: str = ""


HERMES = CallStyle("arguments", "\n", "<tool_call>", "</tool_call>")
LLAMA3 = CallStyle("parameters", "; ")
PLAIN = CallStyle("arguments", "; ")
"""For a model that has no style of its own, and is made to call a tool."""

_TOOL = {"name": "probe", "description": "A probe.", "parameters": {"type": "object", "properties": {}}}
_CALL = {"id": "probe0001", "type": "function", "function": {"name": "probe", "arguments": {"key": "marker"}}}
_PROBE = Conversation(
    messages=[{"role": "user", "content": "Go."}, {"role": "assistant", "content": "", "tool_calls": [_CALL]}],
    tools=[{"type": "function", "function": _TOOL}],
    add_generation_prompt=False,
)
_SIGNS = {HERMES: r'<tool_call>\s*\{[^<]*"marker"', LLAMA3: r'\{"name": "probe", "parameters": \{"key": "marker"'}


def call_style(settings: Settings, template: ChatTemplate) -> CallStyle | None:
    if settings.tool_call_parser == "auto":
        return _style_written_by(template)
    return {"hermes": HERMES, "llama3": LLAMA3, "none": None}[settings.tool_call_parser]


def thinks(settings: Settings, template: ChatTemplate) -> bool:
    if settings.reasoning_parser == "auto":
        return any(tag in (template.source() or "") for tag in (THINK, END_THINK))
    return settings.reasoning_parser == "think"


@functools.lru_cache(1)
def _style_written_by(template: ChatTemplate) -> CallStyle | None:
    """Has it write a call, since several families put different things between the same tags."""
    with contextlib.suppress(InvalidRequest):
        text = template.render(_PROBE)
        return next((style for style, sign in _SIGNS.items() if re.search(sign, text)), None)
    return None
