"""Reads a reply's messages: `analysis` is its thought, one to a function is a call, and the others are its content."""

import msgspec

from samebit.frontend.chat_markup.calls import CallReader
from samebit.frontend.chat_markup.harmony.header import Header, read_header
from samebit.frontend.chat_markup.parts import Collector
from samebit.frontend.chat_markup.plan import ReplyPlan
from samebit.frontend.chat_markup.reader import SPACE, Reader, Reading
from samebit.text.markup import harmony

_ENDS = (harmony.END, *harmony.TURN_ENDS)
_OPENINGS = (harmony.START, harmony.CHANNEL)
_PLAIN_HEADERS = [
    role + header for role in ("", harmony.ASSISTANT) for header in (harmony.THOUGHT, harmony.PREAMBLE, harmony.ANSWER)
]


class HarmonyReply:
    """Sorts a reader's text into a collector. Text outside any message is content."""

    def __init__(self, plan: ReplyPlan, split_thought: bool, reader: Reader, out: Collector) -> None:
        self._plan = plan
        self._split_thought = split_thought
        self._reader = reader
        self._out = out
        self._finder = CallReader(reader, plan.calls.functions if plan.calls else ())
        self._in_thought = plan.thought == "open"
        self._begun = set[bool]()  # the values of `_in_thought` under which there was text
        self._gap = ""  # between two messages of one part

    def read(self) -> Reading[None]:
        reader = self._reader
        if self._plan.thought == "optional":
            yield from self._next_message(0)
        while found := (yield from reader.copy_until(_ENDS + _OPENINGS, self._keep, blanks="")):
            _, tag = found
            if tag in _ENDS and self._in_thought:
                self._thought_markup(reader.take(len(tag)))
                self._begin(in_thought=False)
                yield from self._next_message(0)
            elif not (yield from self._next_message(len(tag) if tag in _ENDS else 0)):
                self._keep(reader.take(len(tag)))

    def _next_message(self, position: int) -> Reading[bool]:
        """Takes the header there, or all of a call, with the tag before it. False if no message ends or begins."""
        reader = self._reader
        if (header := (yield from read_header(reader, self._finder, position))) is None:
            if ends := (yield from self._only_markup_is_left(position)):
                reader.take(len(reader.text))
            return ends
        self._begin(in_thought=header.channel == "analysis" and not header.recipient)
        if not (header.recipient and (yield from self._call(header))):
            written = reader.take(header.end)[header.start :]
            if header.recipient:
                self._keep(written)
            elif self._in_thought:
                self._thought_markup(written)
        return True

    def _only_markup_is_left(self, position: int) -> Reading[bool]:
        """Whether the reply ends there, or is cut off in the header of a message that is no call."""
        reader = self._reader
        if not (yield from reader.reaches(position)):
            return True
        rest = reader.text[position:]  # a header waits for more text, so the start of one is all that there is
        return rest.startswith(_OPENINGS) and any(header.startswith(rest) for header in _PLAIN_HEADERS)

    def _call(self, header: Header) -> Reading[bool]:
        reader, calls, name = self._reader, self._plan.calls, header.recipient.removeprefix(harmony.FUNCTIONS)
        is_function = name != header.recipient or name in self._finder.schemas
        if not (calls and is_function and (calls.several or not self._out.call_count)):
            return False
        start = yield from reader.after_any(SPACE, header.end)
        if (end := (yield from reader.after_object(start))) is None:
            return False
        try:
            msgspec.json.decode(reader.text[start:end], type=dict[str, msgspec.Raw])
        except (msgspec.DecodeError, RecursionError):
            return False
        self._out.call(name, reader.text[start:end])
        reader.take((yield from reader.after_any(SPACE, end)))
        return True

    def _begin(self, in_thought: bool) -> None:
        self._in_thought = in_thought
        self._gap = "\n" if in_thought in self._begun else ""

    def _keep(self, text: str) -> None:
        if text:
            keep = self._out.reasoning if self._in_thought and self._split_thought else self._out.content
            keep(self._gap + text)
            self._gap = ""
            self._begun.add(self._in_thought)

    def _thought_markup(self, text: str) -> None:
        """A thought that stays in the content keeps its tags."""
        if not self._split_thought:
            self._keep(text)
