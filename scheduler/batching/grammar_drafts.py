"""The draws along drafts under a grammar: one position after another, from logits that are already there.

Trying a guess on a matcher could change when it reaches llguidance's limits. So a row's mask is asked for only once the
guess before it has been drawn, and a matcher sees the very tokens that it would see without speculation.
"""

import itertools
import time
from collections.abc import Iterator

from samebit.base.generation import TokenResult
from samebit.scheduler.batching.sequence import Sequence
from samebit.scheduler.batching.step import Step
from samebit.scheduler.runner.interface import Forward, LogitQueries, Runner

_MOST_WAIT = 0.010  # seconds, for all of a step's further masks. A late one costs only the rest of its draft


def draws_under_grammars(step: Step, runner: Runner) -> Iterator[tuple[Sequence, int, TokenResult | None]]:
    """Each right guess, with the draw that follows it, which must be applied before the next is taken.

    The step's own results must have been applied, and its forward pass must be the runner's last.
    """
    drafts, wait = step.grammar_drafts, _MOST_WAIT
    for number in itertools.count():
        right = [
            sequence
            for sequence, (_, draft) in drafts.items()
            if sequence.admitted and draft[number : number + 1] == sequence.tokens[-1:]
        ]
        began = time.monotonic()
        if not (drafts := {sequence: drafts[sequence] for sequence in _with_masks(right, began + wait)}):
            return
        wait -= time.monotonic() - began
        queries = LogitQueries(kept_rows=len(step.forward.wanted))
        for sequence, (first_row, _) in drafts.items():
            queries.draws += sequence.sampler.draws(first_row + number, sequence.seeds)
        for sequence, draw in zip(drafts, runner.submit(queries, Forward())().draws, strict=True):
            yield sequence, sequence.tokens[-1], draw


def _with_masks(sequences: list[Sequence], deadline: float) -> list[Sequence]:
    """Those whose next mask is there by then. A slow grammar is not waited for."""
    matchers = {one: matcher for one in sequences if (matcher := one.sampler.matcher) and not matcher.slow}
    for matcher in matchers.values():
        matcher.ask()
    return [one for one, matcher in matchers.items() if matcher.ready(max(0, deadline - time.monotonic()))]
