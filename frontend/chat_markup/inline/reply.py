"""Reads a reply that has its thought between tags at the start, and its calls among its content."""

from samebit.frontend.chat_markup.calls import CallReader, Found
from samebit.frontend.chat_markup.parts import Collector
from samebit.frontend.chat_markup.plan import Calls, ReplyPlan
from samebit.frontend.chat_markup.reader import SPACE, Reader, Reading
from samebit.text.markup.call_format import CallFormat
from samebit.text.markup.formats import read_with
from samebit.text.markup.think import END_THINK, THINK

_PYTHON_TAG = "<|python_tag|>"  # Llama 3 may put it before a call; it shows if special tokens are not skipped


class InlineReply:
    """Sorts a reader's text into a collector."""

    def __init__(self, plan: ReplyPlan, split_thought: bool, reader: Reader, out: Collector) -> None:
        self._plan = plan
        self._thought = plan.thought if split_thought else "none"
        self._reader = reader
        self._out = out

    def read(self) -> Reading[None]:
        reader, calls = self._reader, self._plan.calls
        if self._plan.after_newline and (yield from reader.has("\n", 0)):
            reader.take(1)
        if self._thought == "open" or (self._thought == "optional" and (yield from self._thought_opens())):
            if (closing := (yield from reader.copy_until([END_THINK], self._out.reasoning))) is None:
                return
            yield from self._drop_markup(closing[0] + len(END_THINK))
        if calls:
            finder = CallReader(reader, calls.functions)
            yield from (self._tagged_calls if calls.format.tag else self._bare_calls)(calls, finder)
        yield from reader.copy_rest(self._out.content)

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
        """Anywhere in the content."""
        reader, formats = self._reader, read_with(calls.format)
        tags = [*dict.fromkeys(written.tag for written in formats)]
        while calls.several or not self._out.call_count:
            if (begun := (yield from reader.copy_until(tags, self._out.content))) is None:
                return
            position, tag = begun
            for written in (written for written in formats if written.tag == tag):
                start = yield from reader.after(written.opening, position)
                if start is not None and (found := (yield from finder.call(written, start))):
                    yield from self._accept(found)
                    yield from self._rest_of_list(written, calls.several, finder)
                    break
            else:
                self._out.content(reader.take(position + len(tag)))

    def _rest_of_list(self, written: CallFormat, several: bool, finder: CallReader) -> Reading[None]:
        """The calls that share the first one's opening, and their closing."""
        if not written.opening:
            return
        while several and (start := (yield from self._reader.after([written.separator], 0))) is not None:
            if not (found := (yield from finder.call(written, start))):
                break
            yield from self._accept(found)
        if end := (yield from self._reader.after([written.closing], 0)):
            yield from self._drop_markup(end)

    def _bare_calls(self, calls: Calls, finder: CallReader) -> Reading[None]:
        """Only at the start. With no tags to tell a call from an answer in JSON, it has to name one of the tools."""
        reader = self._reader
        while calls.several or not self._out.call_count:
            position = yield from reader.after_any(SPACE + ";," if self._out.call_count else SPACE)
            if (yield from reader.has(_PYTHON_TAG, position)):
                position += len(_PYTHON_TAG)
            found = yield from finder.call(calls.format, position)
            if not (found and found.name in finder.schemas):
                return
            yield from self._accept(found)

    def _accept(self, found: Found) -> Reading[None]:
        self._out.call(found.name, found.arguments)
        yield from self._drop_markup(found.end)
