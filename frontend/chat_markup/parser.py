"""Splits a reply into its thought, its content and its tool calls.

Tags, and the newlines next to them, are all that is dropped. What looks like a call and is not one stays in the
content, which is why a call is given out only once it is complete.
"""

from dataclasses import dataclass, field, replace

from samebit.frontend.chat_markup.calls import CallReader, Found
from samebit.frontend.chat_markup.plan import Calls, ReplyPlan
from samebit.frontend.chat_markup.reader import SPACE, Reader, Reading
from samebit.text.markup import CALL_FORMATS, END_THINK, THINK, CallFormat

_PYTHON_TAG = "<|python_tag|>"  # Llama 3 may put it before a call; it shows if special tokens are not skipped


@dataclass(slots=True)
class ToolCall:
    """A tool call that was read from a reply."""

    index: int
    name: str
    arguments: str  # as the model wrote them


@dataclass(slots=True)
class Parts:
    """What a piece of text adds to the thought, the content and the calls."""

    reasoning: list[str] = field(default_factory=list)
    content: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """One choice's parser, which is fed its text in pieces."""

    def __init__(self, plan: ReplyPlan, split_thought: bool = True) -> None:
        self.call_count = 0
        self._parts = Parts()
        self._reader = Reader()
        self._reading = self._reply(plan if split_thought else replace(plan, thought="none"))

    @property
    def undecided(self) -> bool:
        """Whether some of the text so far has not been sorted yet."""
        return bool(self._reader.text)

    def feed(self, text: str, last: bool) -> None:
        self._reader.text += text
        self._reader.ended = last
        next(self._reading, None)

    def take(self) -> Parts:
        """What has been sorted since the last time."""
        parts, self._parts = self._parts, Parts()
        return parts

    def _add_reasoning(self, text: str) -> None:
        self._parts.reasoning.append(text)

    def _add_content(self, text: str) -> None:
        self._parts.content.append(text)

    def _reply(self, plan: ReplyPlan) -> Reading[None]:
        reader = self._reader
        if plan.thought == "open" or (plan.thought == "optional" and (yield from self._thought_opens())):
            if (tag := (yield from reader.copy_until(END_THINK, self._add_reasoning))) is None:
                return
            yield from self._drop_markup(tag + len(END_THINK))
        if plan.calls:
            finder = CallReader(reader, (function.name for function in plan.calls.functions))
            yield from (self._tagged_calls if plan.calls.format.tag else self._bare_calls)(plan.calls, finder)
        yield from reader.copy_rest(self._add_content)

    def _thought_opens(self) -> Reading[bool]:
        position = yield from self._reader.after_any(SPACE)
        if opens := (yield from self._reader.has(THINK, position)):
            yield from self._drop_markup(position + len(THINK))
        return opens

    def _drop_markup(self, end: int) -> Reading[None]:
        self._reader.take(end)
        while (yield from self._reader.has("\n", 0)):
            self._reader.take(1)

    def _tagged_calls(self, calls: Calls, finder: CallReader) -> Reading[None]:
        """Anywhere in the content, and in any format with the model's tag, since a family's models mix theirs up."""
        reader, tag = self._reader, calls.format.tag
        formats = [written for written in CALL_FORMATS if written.tag == tag]
        while calls.several or not self.call_count:
            if (position := (yield from reader.copy_until(tag, self._add_content))) is None:
                return
            for written in formats:
                start = yield from finder.after(written.opening, position)
                if start is not None and (found := (yield from finder.call(written, start))):
                    yield from self._accept(found)
                    yield from self._rest_of_list(written, calls.several, finder)
                    break
            else:
                self._add_content(reader.take(position + len(tag)))

    def _rest_of_list(self, written: CallFormat, several: bool, finder: CallReader) -> Reading[None]:
        """The calls that share the first one's opening, and their closing."""
        if not written.opening:
            return
        while several and (start := (yield from finder.after([written.separator], 0))) is not None:
            if not (found := (yield from finder.call(written, start))):
                break
            yield from self._accept(found)
        if end := (yield from finder.after([written.closing], 0)):
            yield from self._drop_markup(end)

    def _bare_calls(self, calls: Calls, finder: CallReader) -> Reading[None]:
        """Only at the start. With no tags to tell a call from an answer in JSON, it has to name one of the tools."""
        reader, names = self._reader, {function.name for function in calls.functions}
        while calls.several or not self.call_count:
            position = yield from reader.after_any(SPACE + ";," if self.call_count else SPACE)
            if (yield from reader.has(_PYTHON_TAG, position)):
                position += len(_PYTHON_TAG)
            found = yield from finder.call(calls.format, position)
            if not (found and found.name in names):
                return
            yield from self._accept(found)

    def _accept(self, found: Found) -> Reading[None]:
        self._parts.calls.append(ToolCall(self.call_count, found.name, found.arguments))
        self.call_count += 1
        yield from self._drop_markup(found.end)
