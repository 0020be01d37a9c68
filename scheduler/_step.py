"""One forward pass as plain data: all that the scheduler asks of a runner."""

from dataclasses import dataclass, field
from typing import Protocol

from samebit._messages import Pick
from samebit.kernels._interface import Draw, Score, Span


@dataclass(slots=True)
class Step:
    """A query's `row` counts through the spans' tokens. Each list of queries is in order of rows."""

    copies: list[tuple[int, int]]
    spans: list[Span] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)


class Runner(Protocol):
    vocab_size: int
    kv_pages: int

    def run(self, step: Step) -> tuple[list[Pick | None], list[Pick | None]]:
        """One result per score, and one per draw. None where the logits were not finite."""
