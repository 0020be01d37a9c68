"""A step: one forward pass over a batch, the queries about its logits, and each sequence's part of their results."""

import time
from collections.abc import Callable

import msgspec

from samebit.kernels.interface import Span
from samebit.scheduler.batching.sequence import Sequence
from samebit.scheduler.grammar.matcher import Matcher, wait_for_masks
from samebit.scheduler.runner.interface import Forward, LogitQueries, PageCopy
from samebit.scheduler.sampling.scores import score_query

_NOTHING = range(0)


class StepEntry(msgspec.Struct, gc=False):
    """One sequence's part of a step."""

    tokens: int
    draft: list[int]  # each of its tokens has one more row and one more draw
    row: int  # its first in the forward pass
    first_row: int  # among the wanted rows: first those that score, then those that draw
    scored: range  # positions in the prompt
    drawing: bool
    scores: slice = slice(0)  # its places among the queries, once those are made
    draws: slice | None = None  # those along its draft follow


class Step:
    """One batch on its way through the model.

    Its forward pass needs only positions and pages, so it can be queued while the one before it runs. Its queries need
    each sampler to know the last token, so they are made later. That is why overlap changes no draw.
    """

    def __init__(self, copies: list[PageCopy]) -> None:
        self.forward = Forward(copies)
        self.entries: dict[Sequence, StepEntry] = {}
        self.speculative = False  # some sequence has a draft
        self.grammar_drafts: dict[Sequence, tuple[int, list[int]]] = {}  # with each one's first wanted row
        self._rows = 0
        self._began = time.monotonic()
        self._matchers: dict[Sequence, Matcher] = {}  # of those that draw

    def add(self, sequence: Sequence, tokens: int, draft: list[int], previous: "Step | None" = None) -> None:
        """If the sequence awaits its token, that comes from a draw of the `previous` step, on the device."""
        wanted, known, start = self.forward.wanted, len(sequence.tokens), sequence.computed + sequence.in_flight
        row, first_row, end = self._rows, len(wanted), start + tokens
        span = Span(sequence.tokens[start:end], start, sequence.pages, sequence.stored)
        span.window_pages, span.adapter = sequence.window_pages, sequence.adapter_slot
        if start == known:
            draws = previous.entries[sequence].draws if previous else None
            assert draws is not None
            span.tokens, span.drawn = [0], draws.start
        if sequence.states:
            span.state, span.saves = sequence.states.get(start), _saves(sequence, start, end + len(draft))
        scored = _NOTHING
        if sequence.scores and sequence.needs_scores:
            scored = range(max(len(sequence.scores), start + 1), min(end + 1, len(sequence.prompt)))
            # The logits at one position score the token at the next.
            wanted += range(row + scored.start - 1 - start, row + scored.stop - 1 - start)
        self._rows = row + tokens
        if drawing := end >= known and sequence.sampler.max_tokens != 0:
            wanted.append(self._rows - 1)
            if matcher := sequence.sampler.matcher:
                self._matchers[sequence] = matcher
                matcher.ask()
        if draft:
            span.tokens, self.speculative = [*span.tokens, *draft], True
            wanted += range(self._rows, self._rows + len(draft))
            self._rows += len(draft)
        self.forward.spans.append(span)
        self.entries[sequence] = StepEntry(tokens, draft, row, first_row, scored, drawing)
        sequence.in_flight += tokens

    def queries(self, heartbeat: Callable[[], None]) -> LogitQueries:
        """The results of all earlier steps must have been applied."""
        scores, draws = (queries := LogitQueries()).scores, queries.draws
        for sequence in self._late():
            sequence.in_flight -= self.entries.pop(sequence).tokens
        for sequence, entry in self.entries.items():
            if not sequence.admitted:
                continue
            if sequence.computed <= sequence.given:
                heartbeat()  # a first draw reads its whole prompt
            row, first_draw = entry.first_row, len(draws)
            if entry.scored:
                entry.scores = slice(len(scores), len(scores) + len(entry.scored))
                for position in entry.scored:
                    scores.append(score_query(row, sequence.prompt, position, sequence.request.params))
                    row += 1
            if entry.drawing:
                draws += sequence.sampler.draws(row, sequence.seeds)
            entry.draws = slice(first_draw, len(draws))
            if entry.draft and sequence.sampler.matcher:  # its masks are not known yet
                self.grammar_drafts[sequence], queries.kept_rows = (row + 1, entry.draft), len(self.forward.wanted)
            elif entry.draft:
                draws += sequence.sampler.draws_along(entry.draft, row + 1, *sequence.seeds)
        return queries

    def _late(self) -> set[Sequence]:
        """Those whose mask does not come in time. Their rows are dropped."""
        matchers = {sequence: matcher for sequence, matcher in self._matchers.items() if sequence.admitted}
        wait_for_masks(matchers.values(), self._began)
        return {sequence for sequence, matcher in matchers.items() if matcher.reply is None}


def _saves(sequence: Sequence, start: int, end: int) -> list[tuple[int, int]]:
    return sorted(item for item in sequence.states.items() if start < item[0] <= end)
