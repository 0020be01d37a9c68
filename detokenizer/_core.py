"""The detokenizer, with no sockets: the scheduler's messages in, the tokenizer manager's out."""

from collections.abc import Iterable, Iterator

from samebit._messages import Abort, Chunk, Hello, Prefilled, Sampled, ToDetokenizer, ToManager
from samebit.detokenizer._choice import ChoiceCutter
from samebit.detokenizer._vocabulary import Vocabulary


class Detokenizer:
    _vocabulary: Vocabulary  # from Hello, which comes before any request

    def __init__(self) -> None:
        self.requests: dict[int, dict[int, ChoiceCutter]] = {}

    def step(self, messages: Iterable[ToDetokenizer]) -> list[ToManager]:
        outbox: list[ToManager] = []
        for message in messages:
            match message:
                case Sampled():
                    outbox += self._cut(message)
                case Prefilled():
                    outbox += [message, *self._open(message)]
                case Abort():
                    self.requests.pop(message.request, None)
                case Hello():
                    self._vocabulary = Vocabulary(message.tokenizer_json)
                case _:
                    outbox.append(message)
        return outbox

    def _open(self, prefilled: Prefilled) -> Iterator[Chunk]:
        request, params = prefilled.request, prefilled.params
        for choice in range(prefilled.first_choice, prefilled.first_choice + params.n):
            if params.max_tokens == 0:
                yield Chunk(request, choice, 0, 0, (), "", (), "length")
            else:
                decoder = self._vocabulary.decoder(params.skip_special_tokens, prefilled.last_tokens)
                self.requests.setdefault(request, {})[choice] = ChoiceCutter(request, choice, params, decoder)

    def _cut(self, sampled: Sampled) -> Iterator[Chunk]:
        choices = self.requests.get(sampled.request, {})
        if sampled.choice not in choices:
            return  # the scheduler ran on past a stop string before it heard of it
        if chunk := choices[sampled.choice].feed(sampled):
            if chunk.finish_reason:
                del choices[sampled.choice]
                if not choices:
                    del self.requests[sampled.request]
            yield chunk
