"""The detokenizer, with no sockets: the scheduler's messages in, the tokenizer manager's out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from samebit.base.faults import log_fault
from samebit.detokenizer.chunker import Chunker
from samebit.protocol.messages import (
    Abort,
    Chunk,
    Failed,
    Goodbye,
    Hello,
    Opened,
    Prefilled,
    Sampled,
    ToDetokenizer,
    ToManager,
)
from samebit.text.vocabulary import Vocabulary


@dataclass(slots=True)
class _Request:
    opened: Opened
    unfinished: int
    chunkers: dict[int, Chunker] = field(default_factory=dict)


class Detokenizer:
    """The detokenizer's work loop: a chunker for each open choice. All other messages pass through."""

    _vocabulary: Vocabulary  # from Hello, which comes before any request

    def __init__(self) -> None:
        self.requests: dict[int, _Request] = {}

    def step(self, messages: Iterable[ToDetokenizer]) -> list[ToManager]:
        outbox: list[ToManager] = []
        for message in messages:
            try:
                if not isinstance(message, Sampled):
                    outbox += self._receive(message)
                elif chunk := self._cut(message):
                    outbox.append(chunk)
            except BaseException as error:
                if not isinstance(message, Sampled | Prefilled):
                    raise
                choice = message.choice if isinstance(message, Sampled) else message.first_choice
                outbox.append(Failed(message.request, choice, log_fault(error)))
                self.requests[message.request].chunkers.pop(choice, None)  # Abort will come for the rest
        return outbox

    def _receive(self, message: ToDetokenizer) -> list[ToManager]:
        assert not isinstance(message, Sampled)
        match message:
            case Prefilled():
                return [message, *self._start(message)]
            case Opened():
                self.requests[message.request] = _Request(message, message.choices)
            case Abort():
                self.requests.pop(message.request, None)
            case Hello():
                self.requests.clear()
                self._vocabulary = Vocabulary(message.tokenizer_json)
            case Goodbye():
                self.requests.clear()
            case _:
                return [message]
        return []

    def _start(self, prefilled: Prefilled) -> Iterator[Chunk]:
        request = self.requests[prefilled.request]
        params, outputs = request.opened.params, request.opened.outputs
        output = outputs[(prefilled.first_choice - request.opened.first_choice) // params.n] if outputs else ()
        origin = prefilled.weight_version, prefilled.fingerprint

        def fresh(choice: int) -> Chunker:
            return Chunker(prefilled.request, choice, params, self._vocabulary, prefilled.last_tokens)

        stop = (replayed := fresh(prefilled.first_choice)).replay(output)
        for choice in range(prefilled.first_choice, prefilled.first_choice + prefilled.choices):
            if stop or params.max_tokens == 0:
                last = Chunk.empty(prefilled.request, choice, len(output), "stop" if stop else "length", *origin)
                yield self._finish(replace(last, stop_reason=stop))
            else:
                request.chunkers[choice] = replayed.sibling(choice) if output else fresh(choice)

    def _cut(self, sampled: Sampled) -> Chunk | None:
        request = self.requests.get(sampled.request)
        if request is None or (chunker := request.chunkers.get(sampled.choice)) is None:
            return None  # the scheduler ran on past a stop string before it heard of it
        chunk = chunker.feed(sampled)
        return self._finish(chunk) if chunk and chunk.finish_reason else chunk

    def _finish(self, last: Chunk) -> Chunk:
        request = self.requests[last.request]
        request.chunkers.pop(last.choice, None)
        request.unfinished -= 1
        if request.unfinished == 0:
            del self.requests[last.request]
        return last
