"""Splits a reply into its thought, its content and its tool calls.

Tags, and the newlines next to them, are all that is dropped. What looks like a call and is not one stays in the
content, which is why a call is given out only once it is complete.
"""

from samebit.frontend.chat_markup.harmony.reply import HarmonyReply
from samebit.frontend.chat_markup.inline.reply import InlineReply
from samebit.frontend.chat_markup.parts import Collector, Parts
from samebit.frontend.chat_markup.plan import ReplyPlan
from samebit.frontend.chat_markup.reader import Reader


class ReplyParser:
    """One choice's parser, which is fed its text in pieces."""

    def __init__(self, plan: ReplyPlan, split_thought: bool = True) -> None:
        self._reader, self._collector = Reader(), Collector()
        reply = HarmonyReply if plan.in_harmony else InlineReply
        self._reading = reply(plan, split_thought, self._reader, self._collector).read()

    @property
    def call_count(self) -> int:
        return self._collector.call_count

    @property
    def undecided(self) -> bool:
        """Whether some of the text so far has not been sorted yet."""
        return bool(self._reader.text)

    def feed(self, text: str, last: bool, stop_reason: str | int | None = None) -> None:
        self._reader.text += text
        self._reader.ended = last
        self._reader.stop = stop_reason if isinstance(stop_reason, str) else ""
        next(self._reading, None)

    def take(self) -> Parts:
        """What has been sorted since the last time."""
        return self._collector.take()
