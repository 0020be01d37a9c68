"""Cuts one choice's tokens into chunks. A token is held back, and released, together with its text and logprob."""

from collections import deque
from dataclasses import dataclass

from samebit.base.generation import FinishReason, GenerationParams
from samebit.detokenizer.stop_strings import StopMatcher
from samebit.protocol.messages import Chunk, Sampled
from samebit.protocol.weight_versions import VersionRange, joined
from samebit.text.decoders import Decoder


@dataclass(slots=True)
class _Held:
    sampled: Sampled
    offset: int
    text: str


class Chunker:
    """One choice's held-back tokens, which it releases as chunks once their text is certain."""

    def __init__(self, request: int, choice: int, params: GenerationParams, decoder: Decoder) -> None:
        self._request = request
        self._choice = choice
        self._params = params
        self._decoder = decoder
        self._matcher = StopMatcher(params.stop)
        self._held: deque[_Held] = deque()
        self._cuts: deque[tuple[int, int]] = deque()  # (tokens, characters) so far, wherever no character is split
        self._length = 0

    def feed(self, sampled: Sampled) -> Chunk | None:
        """The tokens that this one lets go, if any. Nothing may follow a chunk with a finish reason."""
        params, token = self._params, sampled.result.token
        is_end_token = sampled.finish_reason == "stop"
        if is_end_token and not params.include_stop_str_in_output:
            broken, text = self._decoder.flush(), ""
        else:
            broken, text = self._decoder.feed(token)
        if sampled.finish_reason:
            text += self._decoder.flush()
        if broken:
            self._held[-1].text += broken
            self._length += len(broken)
            self._cuts.append((sampled.position, self._length))
        self._held.append(_Held(sampled, self._length, text))
        self._length += len(text)
        if not self._decoder.pending:
            self._cuts.append((sampled.position + 1, self._length))

        end = sampled.position + 1
        match = self._matcher.feed(broken + text)
        if is_end_token:
            return self._release(end, self._length, "stop", token if token in params.stop_token_ids else None)
        if match and sampled.position >= params.min_tokens:
            kept = match.start + (len(match.stop) if params.include_stop_str_in_output else 0)
            return self._release(end, kept, "stop", match.stop)
        if sampled.finish_reason:
            return self._release(end, self._length, sampled.finish_reason)

        cut = None
        while self._cuts and self._cuts[0][1] <= self._length - len(self._matcher.undecided):
            cut = self._cuts.popleft()
        return self._release(*cut) if cut else None

    def _release(
        self, end: int, text_end: int, finish_reason: FinishReason | None = None, stop_reason: str | int | None = None
    ) -> Chunk:
        released = []
        while self._held and self._held[0].sampled.position < end:
            released.append(self._held.popleft())
        tokens = [held.sampled for held in released]
        return Chunk(
            request=self._request,
            choice=self._choice,
            start=tokens[0].position,
            end=end,
            results=tuple(token.result for token in tokens),
            text="".join(held.text for held in released)[: text_end - released[0].offset],
            text_offsets=tuple(min(held.offset, text_end) for held in released),
            finish_reason=finish_reason,
            stop_reason=stop_reason,
            weight_version=tokens[-1].weight_version,
            weight_versions=joined(
                [VersionRange(t.weight_version, t.position, t.position + 1, t.stale_kv) for t in tokens]
            ),
        )
