"""Made-up steps, to measure and to test a runner. On a GPU, those before it serves also compile every kernel."""

import numpy as np
from msgspec.structs import replace

from samebit.base.errors import FatalError
from samebit.base.generation import GenerationParams
from samebit.base.integers import ceil_div
from samebit.kernels.interface import NO_ADAPTER, PAGE_SIZE, Draw, Score, Span, TokenResults
from samebit.scheduler.runner.interface import Forward, LogitQueries, PageCopy, Runner
from samebit.scheduler.runner.padding import filler

_CHECKED_TOKENS = 600  # enough for more than one segment of attention
_PARAMS = GenerationParams(logprobs=5, top_k=40, return_sampling_mask=True)


def run_blank_step(runner: Runner, rows: int, logit_rows: int, adapter: int = NO_ADAPTER) -> None:
    """Takes as much memory as a step of so many rows can. It needs one page, and writes to none."""
    spans = [replace(filler(1), adapter=adapter)] * rows
    runner.submit(LogitQueries(), Forward([], spans, wanted=list(range(rows))))
    draws = [Draw(min(row, rows - 1), _PARAMS, seed=0, context_hash=0) for row in range(logit_rows)]
    runner.submit(LogitQueries([], draws), Forward([], spans, wanted=list(range(rows))))()


def check_exactness(runner: Runner, most_tokens: int, most_rows: int) -> None:
    """Positions must get the same bits in the largest step as in a small one, which spreads its sums differently."""
    tokens = [position * 7919 % runner.vocab_size for position in range(min(_CHECKED_TOKENS, most_tokens))]
    pages, last = list(range(ceil_div(len(tokens), PAGE_SIZE))), tokens[-PAGE_SIZE:]
    copies = [PageCopy(0, 0, sliding) for sliding in (False, True)]

    def last_positions(*spans: Span) -> TokenResults:
        rows = [*range(sum(len(span.tokens) for span in spans))]
        runner.submit(LogitQueries(), Forward(copies, [*spans], wanted=rows[-len(last) :] + rows[: -len(last)]))
        scored = [Score(0, 0, 0, support=np.arange(2, dtype=np.int32)), *(Score(row, 0, 0) for row in range(len(last)))]
        queries = LogitQueries(scored, [Draw(0, _PARAMS, 0, 0)])
        scores, draws, _ = runner.submit(queries, Forward())()
        return scores + draws

    fillers = [filler(len(last))] * ((most_rows - len(tokens)) // len(last))
    start = len(tokens) - len(last)
    saves, state = ([(start, 0)], 0) if start else ([], None)
    together = last_positions(*fillers, Span(tokens, 0, pages, window_pages=pages, saves=saves))
    if None in together:
        raise FatalError("the model's logits are NaN on this device; try another --dtype, or --device cpu")
    if together != last_positions(Span(last, start, pages, window_pages=pages, state=state)):
        raise FatalError("large and small steps give different bits on this device; serve with --device cpu")
