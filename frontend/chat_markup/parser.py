"""Splits a reply into its thought, its content and its tool calls.

Tags, and the newlines next to them, are all that is dropped. What looks like a call and is not one stays in the
content, which is why a call is given out only once it is complete.
"""

from dataclasses import dataclass, field, replace

import msgspec

from samebit.frontend.chat_markup.plan import Calls, ReplyPlan
from samebit.frontend.chat_markup.reader import Reader, Reading
from samebit.frontend.chat_markup.style import END_THINK, THINK

_SPACE = " \t\r\n"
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


class _WrittenCall(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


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
            yield from (self._tagged_calls if plan.calls.style.opening else self._bare_calls)(plan.calls)
        yield from reader.copy_rest(self._add_content)

    def _thought_opens(self) -> Reading[bool]:
        position = yield from self._reader.after_any(_SPACE)
        if opens := (yield from self._reader.has(THINK, position)):
            yield from self._drop_markup(position + len(THINK))
        return opens

    def _drop_markup(self, end: int) -> Reading[None]:
        self._reader.take(end)
        while (yield from self._reader.has("\n", 0)):
            self._reader.take(1)

    def _tagged_calls(self, calls: Calls) -> Reading[None]:
        """Anywhere in the content."""
        reader, style = self._reader, calls.style
        while calls.several or not self.call_count:
            if (tag := (yield from reader.copy_until(style.opening, self._add_content))) is None:
                return
            if found := (yield from self._call_at(tag + len(style.opening))):
                call, end = found
                end = yield from reader.after_any(_SPACE, end)
                # Models often end their turn without the closing tag, and a stop string may have taken it off.
                if (yield from reader.has(style.closing, end)) or not (yield from reader.reaches(end)):
                    yield from self._accept(call, end + len(style.closing))
                    continue
            self._add_content(reader.take(tag + len(style.opening)))

    def _bare_calls(self, calls: Calls) -> Reading[None]:
        """Only at the start. With no tags to tell a call from an answer in JSON, it has to name one of the tools."""
        reader, names = self._reader, {function.name for function in calls.functions}
        while calls.several or not self.call_count:
            position = yield from reader.after_any(_SPACE + ";," if self.call_count else _SPACE)
            if (yield from reader.has(_PYTHON_TAG, position)):
                position += len(_PYTHON_TAG)
            found = yield from self._call_at(position)
            if not (found and found[0].name in names):
                return
            yield from self._accept(*found)

    def _call_at(self, position: int) -> Reading[tuple[ToolCall, int] | None]:
        """The call, and where it ends."""
        start = yield from self._reader.after_any(_SPACE, position)
        if not (yield from self._reader.has("{", start)) or not (end := (yield from self._reader.after_object(start))):
            return None
        try:
            written = msgspec.json.decode(self._reader.text[start:end], type=_WrittenCall)
            arguments = bytes(written.arguments or written.parameters or b"{}").decode()
            if arguments.startswith('"'):  # encoded twice, as on OpenAI's wire
                arguments = msgspec.json.decode(arguments)
            msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
        except (msgspec.DecodeError, RecursionError):
            return None
        return ToolCall(self.call_count, written.name, arguments), end

    def _accept(self, call: ToolCall, end: int) -> Reading[None]:
        self._parts.calls.append(call)
        self.call_count += 1
        yield from self._drop_markup(end)
