"""One choice's progress through the scheduler."""

from __future__ import annotations

from dataclasses import dataclass, field

from samebit._messages import Generate, Pick
from samebit.kernels._interface import PAGE_SIZE
from samebit.scheduler._radix_cache import Node
from samebit.scheduler._sampler import Sampler


@dataclass(eq=False, slots=True)
class Sequence:
    """Until its prompt is computed, a job's first choice stands for all of them; then it forks.

    Preemption takes away `pages`, `path` and `computed`. Everything else lasts, so the choice goes on as it would have.
    """

    job: Generate
    choice: int
    tokens: list[int]  # the prompt, then the output
    sampler: Sampler
    pages: list[int] = field(default_factory=list)
    path: list[Node] = field(default_factory=list)  # the cache's nodes for the leading pages
    computed: int = 0  # the next position to run through the model
    cached_tokens: int | None = None  # how many the first admission skipped
    scores: list[Pick] = field(default_factory=list)  # of the prompt's tokens, by position

    @classmethod
    def first_of(cls, job: Generate, vocab_size: int) -> Sequence:
        scores: list[Pick] = [] if job.params.prompt_logprobs is None else [(job.prompt[0], None, ())]
        return cls(job, job.first_choice, list(job.prompt), Sampler(job, job.seeds[0], vocab_size), scores=scores)

    @property
    def in_prompt(self) -> bool:
        return len(self.tokens) == len(self.job.prompt)

    @property
    def choices(self) -> int:
        return len(self.job.seeds) if self.in_prompt else 1

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def decoding(self) -> bool:
        return self.uncomputed == 1 and not self.in_prompt

    @property
    def stored(self) -> int:
        """Positions below this are in the cache's pages, which are read-only. They run again only for their logits."""
        return len(self.path) * PAGE_SIZE

    @property
    def needs_scores(self) -> bool:
        return 0 < len(self.scores) < len(self.job.prompt)
