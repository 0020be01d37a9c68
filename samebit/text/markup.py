"""How models write thoughts and tool calls. A call format is one row here, which is read, forced and written as is."""

# ruff: noqa: RUF001 (DeepSeek's tags have full-width bars)

import enum
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

THINK, END_THINK = "<think>", "</think>"


class Slot(enum.Enum):
    """A part of a tool call that varies."""

    NAME = enum.auto()
    ID = enum.auto()  # read and dropped, since a call gets an id of our own
    ARGUMENTS = enum.auto()  # a JSON object
    OBJECT = enum.auto()  # {"name": NAME, `arguments_key`: ARGUMENTS}


Pieces = tuple[str | Slot, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class CallFormat:
    """A model's way of writing tool calls: the opening, the calls with the separator between them, and the closing.

    The pieces are spaced as the templates space them. Any blanks may stand between them in a reply.
    """

    parser: str  # its name in --tool-call-parser
    sign: str  # a pattern, found where a template has written the call probe({"key": "marker"})
    opening: tuple[str, ...] = ()
    call: Pieces
    separator: str = ""
    closing: str = ""
    arguments_key: str = "arguments"

    @property
    def tag(self) -> str:
        """What the calls begin with. Without one, they stand at the start of the reply."""
        first = (*self.opening, *self.call)[0]
        return first if isinstance(first, str) else ""

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        """Each call is a name and the JSON text of its arguments."""
        return "".join([*self.opening, self.separator.join(self._write_one(*call) for call in calls), self.closing])

    def _write_one(self, name: str, arguments: str) -> str:
        whole = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": {arguments}}}'
        slots = {Slot.NAME: name, Slot.ARGUMENTS: arguments, Slot.OBJECT: whole}
        return "".join(piece if isinstance(piece, str) else slots[piece] for piece in self.call)


HERMES = CallFormat(
    parser="hermes",
    sign=r'<tool_call>\s*\{[^<]*"marker\\?"',
    call=("<tool_call>", "\n", Slot.OBJECT, "\n</tool_call>"),
    separator="\n",
)
LLAMA3 = CallFormat(
    parser="llama3",
    sign=r'\{"name": "probe", "parameters": \{"key": "marker"',
    call=(Slot.OBJECT,),
    separator="; ",
    arguments_key="parameters",
)
MISTRAL_LIST = CallFormat(
    parser="mistral",
    sign=r"\[TOOL_CALLS\](?! \[|\s*probe\[)",
    opening=("[TOOL_CALLS]", "["),
    call=(Slot.OBJECT,),
    separator=", ",
    closing="]",
)
MISTRAL_SPACED_LIST = replace(MISTRAL_LIST, sign=r"\[TOOL_CALLS\] \[", opening=("[TOOL_CALLS]", " ["))
MISTRAL_ARGS = CallFormat(
    parser="mistral",
    sign=r"\[TOOL_CALLS\]\s*probe\[",
    call=("[TOOL_CALLS]", Slot.NAME, "[ARGS]", Slot.ARGUMENTS),
)
# Only ever read. Some templates write it, but their models are not made to think up ids.
_MISTRAL_ARGS_WITH_ID = replace(
    MISTRAL_ARGS, call=("[TOOL_CALLS]", Slot.NAME, "[CALL_ID]", Slot.ID, "[ARGS]", Slot.ARGUMENTS)
)
_BEGIN, _SEPARATOR, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
DEEPSEEK_V3 = CallFormat(
    parser="deepseekv3",
    sign=f"{_SEPARATOR}probe",
    opening=("<｜tool▁calls▁begin｜>",),
    call=(_BEGIN, "function", _SEPARATOR, Slot.NAME, "\n```json\n", Slot.ARGUMENTS, "\n```", _END),
    separator="\n",
    closing="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V31 = replace(
    DEEPSEEK_V3,
    parser="deepseekv31",
    sign=f"probe{_SEPARATOR}",
    call=(_BEGIN, Slot.NAME, _SEPARATOR, Slot.ARGUMENTS, _END),
    separator="",
)
CALL_FORMATS = (
    HERMES,
    MISTRAL_LIST,
    MISTRAL_SPACED_LIST,
    MISTRAL_ARGS,
    _MISTRAL_ARGS_WITH_ID,
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    LLAMA3,
)
"""Where several fit a template or a flag, the first counts."""

PLAIN = replace(LLAMA3, parser="none", arguments_key="arguments")
"""For a model that has no format of its own, and is made to call a tool."""

TAGS = {THINK, END_THINK} | {
    tag
    for one in CALL_FORMATS
    for tag in re.findall(r"<[^<>]+>|\[\w+\]", " ".join(map(str, [*one.opening, *one.call, one.closing])))
}
"""A tokenizer may have these as special tokens."""


def ends_in_thought(text: str) -> bool:
    return text.rfind(THINK) > text.rfind(END_THINK)
