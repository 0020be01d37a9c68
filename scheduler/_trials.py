"""Made-up steps that a runner takes before it serves. Between them they also compile every kernel."""

from samebit._errors import StartupError
from samebit._messages import GenerationParams
from samebit.kernels._interface import PAGE_SIZE, Draw, Picks, Score, Span
from samebit.scheduler._step import Forward, Questions, Runner

_CHECKED_TOKENS = 600  # enough for more than one segment of attention, and for more rows than are ever padded
_PARAMS = GenerationParams(logprobs=5)


def run_largest_step(runner: Runner, rows: int, logit_rows: int) -> None:
    """Takes as much memory as a step of so many rows can. It needs one page, and writes to none."""
    spans = [Span([0], start=0, pages=[0], stored=1)] * rows
    runner.submit(Questions(), Forward([], spans, wanted=list(range(rows))))
    draws = [Draw(min(row, rows - 1), _PARAMS, seed=0, context_hash=0) for row in range(logit_rows)]
    runner.submit(Questions([], draws), Forward([], spans, wanted=list(range(rows))))()


def check_exactness(runner: Runner, most_tokens: int) -> None:
    """A position must get the same bits in a long prefill as in a decode, which spreads its sums differently."""
    tokens = [position * 7919 % runner.vocab_size for position in range(min(_CHECKED_TOKENS, most_tokens))]
    pages = list(range(-(-len(tokens) // PAGE_SIZE)))

    def last_position(start: int) -> tuple[Picks, Picks]:
        runner.submit(Questions(), Forward([], [Span(tokens[start:], start, pages)], [len(tokens) - start - 1]))
        return runner.submit(Questions([Score(0, 0, 20)], [Draw(0, _PARAMS, seed=0, context_hash=0)]), Forward())()

    if last_position(0) != last_position(len(tokens) - 1):
        raise StartupError("prefill and decode give different bits on this device; serve with --device cpu")
