"""The parts into which a reply is sorted."""

from dataclasses import dataclass, field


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


class Collector:
    """Gathers a reply's parts as they are read."""

    def __init__(self) -> None:
        self.call_count = 0
        self._parts = Parts()

    def reasoning(self, text: str) -> None:
        self._parts.reasoning.append(text)

    def content(self, text: str) -> None:
        self._parts.content.append(text)

    def call(self, name: str, arguments: str) -> None:
        self._parts.calls.append(ToolCall(self.call_count, name, arguments))
        self.call_count += 1

    def take(self) -> Parts:
        parts, self._parts = self._parts, Parts()
        return parts
