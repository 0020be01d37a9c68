"""Cuts one choice's tokens into chunks. A token is held back, and released, together with its text and logprob."""

import copy
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from samebit.base.generation import FinishReason, GenerationParams, TokenResult
from samebit.detokenizer.stop_strings import Match, StopMatcher
from samebit.detokenizer.thought import HarmonyTracker, ThinkTracker, ThoughtTracker
from samebit.protocol.fingerprint import weights_digest_in
from samebit.protocol.messages import Chunk, Sampled, joined_routes
from samebit.protocol.weight_versions import VersionRange, joined
from samebit.text.vocabulary import Vocabulary


@dataclass(slots=True)
class _Held:
    sampled: Sampled
    offset: int
    text: str


class Chunker:
    """One choice's held-back tokens, which it releases as chunks once their text is certain."""

    def __init__(
        self, request: int, choice: int, params: GenerationParams, vocabulary: Vocabulary, context: Sequence[int]
    ) -> None:
        """`context` is the end of the prompt."""
        self._request = request
        self._choice = choice
        self._params = params
        self._spelling = vocabulary.spelling
        self._skipped = vocabulary.skipped(params.skip_special_tokens, params.keep_markup)
        self._decoder = vocabulary.decoder(
            params.skip_special_tokens, () if params.starts_text else context, params.keep_markup
        )
        self._matcher = StopMatcher(params.stop)
        self._thought = None if params.stop_in_reasoning else self._tracker(vocabulary, context)
        self._matches: list[Match] = []  # they wait here while it is open whether they lie in a thought
        self._held: deque[_Held] = deque()
        self._cuts: deque[tuple[int, int]] = deque()  # (tokens, characters) so far, wherever no character is split
        self._length = 0
        self._fingerprint: str | None = None  # of all the tokens that were released
        self._given = 0  # tokens that the reader has already

    def replay(self, output: Sequence[int]) -> str | int | None:
        """Takes in the output so far, which no chunk will repeat. Returns its stop string, if it has ended on one."""
        self._given = len(output)
        for position, token in enumerate(output):
            if last := self.feed(Sampled(self._request, self._choice, position, TokenResult(token), None, "")):
                return last.stop_reason
        return None

    def sibling(self, choice: int) -> "Chunker":
        """Another choice's, which goes on from the same tokens. However many they are, this costs the same."""
        twin = copy.copy(self)
        twin._choice, twin._held = choice, deque(map(copy.copy, self._held))
        twin._decoder, twin._matcher = copy.copy(self._decoder), copy.copy(self._matcher)
        twin._thought, twin._matches, twin._cuts = copy.copy(self._thought), self._matches.copy(), self._cuts.copy()
        return twin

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
        if is_end_token and not self._matches:
            return self._release(end, self._length, "stop", token if token in params.stop_token_ids else None)
        if params.stop and (match := self._find_stop(sampled, broken + text)):
            kept = match.end if params.include_stop_str_in_output else match.start
            return self._release(end, kept, "stop", match.stop)
        if sampled.finish_reason:
            return self._release(end, self._length, sampled.finish_reason)

        cut, decided = None, 0 if self._matches else self._matcher.decided if params.stop else self._length
        while self._cuts and self._cuts[0][1] <= decided:
            cut = self._cuts.popleft()
        return self._release(*cut) if cut else None

    def _tracker(self, vocabulary: Vocabulary, context: Sequence[int]) -> ThoughtTracker:
        tracker = HarmonyTracker if vocabulary.has_harmony else ThinkTracker
        if self._params.starts_in_thought is not None:
            return tracker(self._params.starts_in_thought)
        return tracker(tracker.is_open_after(b"".join(map(self._spelling, context)).decode(errors="replace")))

    def _find_stop(self, sampled: Sampled, text: str) -> Match | None:
        """Of the stop strings that count, the one that starts first."""
        token, thought = sampled.result.token, self._thought
        skipped = self._spelling(token).decode(errors="replace") if token in self._skipped else ""
        matches = self._matcher.feed(text) + (self._matcher.feed_skipped(skipped) if skipped else [])
        if sampled.position >= self._params.min_tokens:
            self._matches += matches
        if thought:
            thought.feed(text + (skipped if skipped in thought.tags else ""), self._length)
            if thought.undecided and not sampled.finish_reason:
                return None
        matches, self._matches = self._matches, []
        return min((match for match in matches if not (thought and thought.covers(match))), default=None)

    def _release(
        self, end: int, text_end: int, finish_reason: FinishReason | None = None, stop_reason: str | int | None = None
    ) -> Chunk | None:
        released = []
        while self._held and self._held[0].sampled.position < end:
            if (held := self._held.popleft()).sampled.position >= self._given:
                released.append(held)
        if not released:  # they were all given
            nothing = self._request, self._choice, end, end, (), "", ()
            return Chunk(*nothing, finish_reason, stop_reason) if finish_reason else None
        tokens = [held.sampled for held in released]
        for token in tokens:
            is_first = token.position == self._given
            is_unmixed = not token.stale_kv and (is_first or token.fingerprint == self._fingerprint)
            self._fingerprint = token.fingerprint if is_unmixed else None
        return Chunk(
            request=self._request,
            choice=self._choice,
            start=tokens[0].position,
            end=end,
            results=tuple(token.result for token in tokens),
            text="".join(held.text for held in released)[: max(0, text_end - released[0].offset)],
            text_offsets=tuple(min(held.offset, text_end) for held in released),
            finish_reason=finish_reason,
            stop_reason=stop_reason,
            weight_version=tokens[-1].weight_version,
            weight_versions=joined(map(_range_of, tokens)),
            fingerprint=self._fingerprint,
            routes=joined_routes(tokens),
        )


def _range_of(token: Sampled) -> VersionRange:
    digest = weights_digest_in(token.fingerprint)
    return VersionRange(token.weight_version, token.position, token.position + 1, token.stale_kv, digest)
