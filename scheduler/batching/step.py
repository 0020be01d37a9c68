"""One forward pass, from its plan to its answers.

The forward pass needs only positions and pages, so it can be queued while the one before it runs. Its questions need
each sampler to know the last token, so they are asked later. That is why overlap changes no draw, whatever the request.
"""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

from samebit.kernels.interface import Score, Span, TokenResults
from samebit.scheduler.batching.sequence import Sequence
from samebit.scheduler.runner.interface import Forward, LogitQueries


@dataclass(slots=True)
class Work:
    """One sequence's part."""

    tokens: int
    draft: list[int]  # each of its tokens has one more row and one more draw
    first_row: int  # among the wanted rows: first those that score, then those that draw
    scored: range  # positions in the prompt
    drawing: bool
    scores: slice | None = None  # its places among the questions
    draws: slice | None = None


class Flight:
    def __init__(self, copies: list[tuple[int, int]]) -> None:
        self.forward = Forward(copies)
        self.works: dict[Sequence, Work] = {}
        self._rows = 0

    @property
    def speculative(self) -> bool:
        return any(work.draft for work in self.works.values())

    def add(self, sequence: Sequence, tokens: int, draft: list[int], before: "Flight") -> None:
        params, start = sequence.request.params, sequence.next_position
        end = start + tokens
        span = Span(sequence.tokens[start:end] + draft, start, sequence.pages, sequence.stored)
        if sequence.awaits_token:
            draws = before.works[sequence].draws
            assert draws is not None
            span.tokens, span.drawn = [0, *draft], draws.start
        scored, first_row = range(0), len(self.forward.wanted)
        if sequence.needs_scores:
            scored = range(max(len(sequence.scores), start + 1), min(end + 1, len(sequence.prompt)))
            # The logits at one position score the token at the next.
            self.forward.wanted += (self._rows + position - 1 - start for position in scored)
        drawing = end >= len(sequence.tokens) and params.max_tokens != 0
        self.works[sequence] = Work(tokens, draft, first_row, scored, drawing)
        self.forward.spans.append(span)
        if drawing:
            self.forward.wanted += range(self._rows + tokens - 1, self._rows + len(span.tokens))
        self._rows += len(span.tokens)
        sequence.in_flight += tokens

    def questions(self, admitted: Container[Sequence], heartbeat: Callable[[], None]) -> LogitQueries:
        """All earlier flights must have landed."""
        questions = LogitQueries()
        for sequence, work in self.works.items():
            if sequence not in admitted:
                continue
            heartbeat()  # a grammar's mask can take a while
            params, first_score, first_draw = sequence.request.params, len(questions.scores), len(questions.draws)
            if work.scored:
                report = params.prompt_logprobs or 0, params.prompt_logprobs_temperature, params.listed_tokens
                for row, position in enumerate(work.scored, start=work.first_row):
                    questions.scores.append(Score(row, sequence.prompt[position], *report))
            row = work.first_row + len(work.scored)
            if work.drawing:
                questions.draws += sequence.sampler.draws(row, sequence.seeds)
            work.scores, work.draws = slice(first_score, len(questions.scores)), slice(first_draw, len(questions.draws))
            if work.draft:
                questions.draws += sequence.sampler.draws_along(work.draft, row + 1, *sequence.seeds)
        return questions

    def answers(
        self, scores: TokenResults, draws: TokenResults
    ) -> Iterator[tuple[Sequence, Work, TokenResults, TokenResults, TokenResults]]:
        """For each sequence that was asked about: its scores, its draws, and the draws along its draft."""
        for sequence, work in self.works.items():
            if work.scores is not None and work.draws is not None:
                along = draws[work.draws.stop : work.draws.stop + len(work.draft)]
                yield sequence, work, scores[work.scores], draws[work.draws], along
