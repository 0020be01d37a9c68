"""Cuts one choice's tokens into chunks. A token is held back, and released, together with its text and logprob."""

import copy
from collections.abc import Sequence

from msgspec.structs import replace

from samebit.base.generation import FinishReason, GenerationParams, TokenResult
from samebit.detokenizer.stop_strings import Match, StopMatcher
from samebit.detokenizer.thought import HarmonyTracker, ThinkTracker, ThoughtTracker
from samebit.protocol.fingerprint import weights_digest_in
from samebit.protocol.messages import Chunk, Sampled, merge, pack_result
from samebit.text.vocabulary import Vocabulary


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
        self._held: list[Chunk] = []  # one for each token
        self._cuts: list[tuple[int, int]] = []  # (tokens, characters) so far, wherever no character is split
        self._length = 0
        self._fingerprint: str | None = None  # of all the tokens so far, but for the given ones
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
        twin._choice, twin._held = choice, self._held.copy()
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
        if not (broken or self._held or params.stop or sampled.finish_reason or self._decoder.pending):
            # The usual case: there is nothing to wait for.
            chunk = self._chunk_of(sampled, text) if sampled.position >= self._given else None
            self._length += len(text)
            return chunk
        if broken:
            if self._held:
                self._held[-1] = replace(self._held[-1], text=self._held[-1].text + broken)
            self._length += len(broken)
            self._cuts.append((sampled.position, self._length))
        if sampled.position >= self._given:
            self._held.append(self._chunk_of(sampled, text))
        self._length += len(text)
        end = sampled.position + 1
        if not self._decoder.pending:
            self._cuts.append((end, self._length))

        if is_end_token and not self._matches:
            return self._finish(end, self._length, "stop", token if token in params.stop_token_ids else None)
        if params.stop and (match := self._find_stop(sampled, broken + text)):
            kept = match.end if params.include_stop_str_in_output else match.start
            return self._finish(end, kept, "stop", match.stop)
        if sampled.finish_reason:
            return self._finish(end, self._length, sampled.finish_reason)
        return self._release(0 if self._matches else self._matcher.decided if params.stop else self._length)

    def _chunk_of(self, token: Sampled, text: str) -> Chunk:
        start, fingerprint = token.position, token.fingerprint
        is_unmixed = not token.stale_kv and (start == self._given or fingerprint == self._fingerprint)
        self._fingerprint = fingerprint if is_unmixed else None
        return Chunk(  # by position, which takes half as long as by name
            self._request,
            self._choice,
            start,
            start + 1,
            (token.result.token,),
            (pack_result(token.result),),
            text,
            (self._length,),
            token.weight_version,
            weights_digest_in(fingerprint),
            token.stale_kv,
            self._fingerprint,
            token.routes,
        )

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

    def _release(self, decided: int) -> Chunk | None:
        """The tokens up to the last cut in the first so many characters."""
        held, cuts, end = self._held, self._cuts, 0
        while cuts and cuts[0][1] <= decided:
            end = cuts.pop(0)[0]
        if not held or (count := end - held[0].start) <= 0:
            return None
        released = merge(held[:count])
        del held[:count]
        return released

    def _finish(self, end: int, text_end: int, reason: FinishReason, stop_reason: str | int | None = None) -> Chunk:
        """All the tokens that are left, with the text cut off at `text_end`."""
        if not self._held:  # they were all given
            return Chunk(self._request, self._choice, end, end, finish_reason=reason, stop_reason=stop_reason)
        last = merge(self._held)
        return replace(
            last,
            text=last.text[: max(0, text_end - last.text_offsets[0])],
            text_offsets=tuple(min(offset, text_end) for offset in last.text_offsets),
            finish_reason=reason,
            stop_reason=stop_reason,
        )
