"""A step: one forward pass over a batch, the queries about its logits, and each sequence's part of their results."""

import time
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from samebit.kernels.interface import Span, TokenResults
from samebit.scheduler.batching.sequence import Sequence
from samebit.scheduler.grammar.matcher import Matcher, wait_for_masks
from samebit.scheduler.runner.interface import Forward, LogitQueries, PageCopy, Results
from samebit.scheduler.sampling.scores import score_query


@dataclass(slots=True)
class StepEntry:
    """One sequence's part of a step."""

    tokens: int
    draft: list[int]  # each of its tokens has one more row and one more draw
    rows: slice  # of the forward pass
    first_row: int  # among the wanted rows: first those that score, then those that draw
    scored: range  # positions in the prompt
    drawing: bool
    scores: slice | None = None  # its places among the queries, once those are made
    draws: slice | None = None
    routes: NDArray[Any] | None = None  # of its rows, once they have run, if they are recorded


class Step:
    """One batch on its way through the model.

    Its forward pass needs only positions and pages, so it can be queued while the one before it runs. Its queries need
    each sampler to know the last token, so they are made later. That is why overlap changes no draw.
    """

    def __init__(self, copies: list[PageCopy]) -> None:
        self.forward = Forward(copies)
        self.entries: dict[Sequence, StepEntry] = {}
        self.grammar_drafts: dict[Sequence, tuple[int, list[int]]] = {}  # with each one's first wanted row
        self._rows = 0
        self._began = time.monotonic()
        self._matchers: dict[Sequence, Matcher] = {}  # of those that draw

    @property
    def speculative(self) -> bool:
        return any(entry.draft for entry in self.entries.values())

    def add(self, sequence: Sequence, tokens: int, draft: list[int], previous: "Step | None" = None) -> None:
        """If the sequence awaits its token, that comes from a draw of the `previous` step, on the device."""
        params, start = sequence.request.params, sequence.next_position
        end = start + tokens
        span = Span(sequence.tokens[start:end] + draft, start, sequence.pages, sequence.stored)
        span.window_pages, span.adapter = sequence.window_pages, sequence.adapter_slot
        if sequence.awaits_token:
            draws = previous.entries[sequence].draws if previous else None
            assert draws is not None
            span.tokens, span.drawn = [0, *draft], draws.start
        if states := sequence.states:
            span.state = states.get(start)
            span.saves = sorted(item for item in states.items() if start < item[0] <= end + len(draft))
        scored, first_row = range(0), len(self.forward.wanted)
        if sequence.needs_scores:
            scored = range(max(len(sequence.scores), start + 1), min(end + 1, len(sequence.prompt)))
            # The logits at one position score the token at the next.
            self.forward.wanted += (self._rows + position - 1 - start for position in scored)
        drawing = end >= len(sequence.tokens) and params.max_tokens != 0
        rows = slice(self._rows, self._rows + len(span.tokens))
        self.entries[sequence] = StepEntry(tokens, draft, rows, first_row, scored, drawing)
        self.forward.spans.append(span)
        if drawing and (matcher := sequence.sampler.matcher):
            self._matchers[sequence] = matcher
            matcher.ask()
        if drawing:
            self.forward.wanted += range(self._rows + tokens - 1, rows.stop)
        self._rows = rows.stop
        sequence.in_flight += tokens

    def queries(self, admitted: Container[Sequence], heartbeat: Callable[[], None]) -> LogitQueries:
        """The results of all earlier steps must have been applied."""
        scores, draws = (queries := LogitQueries()).scores, queries.draws
        for sequence in self._late(admitted):
            sequence.in_flight -= self.entries.pop(sequence).tokens
        for sequence, entry in self.entries.items():
            if sequence not in admitted:
                continue
            heartbeat()  # a first draw reads its whole prompt
            params, first_score, first_draw = sequence.request.params, len(scores), len(draws)
            for row, position in enumerate(entry.scored, start=entry.first_row):
                scores.append(score_query(row, sequence.prompt, position, params))
            row = entry.first_row + len(entry.scored)
            if entry.drawing:
                draws += sequence.sampler.draws(row, sequence.seeds)
            entry.scores, entry.draws = slice(first_score, len(scores)), slice(first_draw, len(draws))
            if entry.draft and sequence.sampler.matcher:  # its masks are not known yet
                self.grammar_drafts[sequence], queries.kept_rows = (row + 1, entry.draft), len(self.forward.wanted)
            elif entry.draft:
                draws += sequence.sampler.draws_along(entry.draft, row + 1, *sequence.seeds)
        return queries

    def split_results(
        self, results: Results
    ) -> Iterator[tuple[Sequence, StepEntry, TokenResults, TokenResults, TokenResults]]:
        """For each sequence that was queried: its scores, its draws, and the draws along its draft."""
        scores, draws, routes = results
        for sequence, entry in self.entries.items():
            if entry.scores is not None and entry.draws is not None:
                entry.routes = None if routes is None else routes[entry.rows]
                along = draws[entry.draws.stop : entry.draws.stop + len(entry.draft)]
                yield sequence, entry, scores[entry.scores], draws[entry.draws], along

    def _late(self, admitted: Container[Sequence]) -> set[Sequence]:
        """Those whose mask does not come in time. Their rows are dropped."""
        matchers = {sequence: matcher for sequence, matcher in self._matchers.items() if sequence in admitted}
        wait_for_masks(matchers.values(), self._began)
        return {sequence for sequence, matcher in matchers.items() if matcher.reply is None}
