"""One choice's progress through the scheduler."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

from samebit.base.generation import TokenResult
from samebit.kernels.interface import NO_ADAPTER, PAGE_SIZE
from samebit.protocol.messages import Generate
from samebit.scheduler.batching.priority import Priority, PriorityOrder
from samebit.scheduler.kv_cache.pages import page_table
from samebit.scheduler.kv_cache.radix_cache import Node
from samebit.scheduler.sampling.sampler import Sampler, SamplingRules
from samebit.weights.adapter import Adapter


@dataclass(eq=False, slots=True)
class Sequence:
    """One choice in the scheduler: its tokens, its pages and its sampler.

    Until it is computed, a prompt's first choice stands for all of them; then it forks. An output that was given with
    the request is computed with the prompt, and is output in all else.

    Preemption takes away its pages and how far it has computed. All else lasts, so the choice goes on as it would have.
    """

    request: Generate
    priority: Priority
    seeds: tuple[int, ...]  # of the choices that it stands for
    prompt: tuple[int, ...]
    tokens: list[int]  # the prompt, then the output
    sampler: Sampler
    given: int  # how many of its tokens came with the request
    adapter: Adapter | None = None
    adapter_slot: int = NO_ADAPTER  # in its latest step
    admitted: bool = False
    pages: array[int] = field(default_factory=page_table)
    window_pages: array[int] = field(default_factory=page_table)  # in the sliding pool, if the model has one
    reserved: int = 0  # it can go on up to this position with no new page and no copy. 0 if that is not known
    states: dict[int, int] = field(default_factory=dict)  # a recurrent model's slots, by the position after each
    spare_states: list[int] = field(default_factory=list)  # reserved for its next step
    resume_points: set[int] = field(default_factory=set)  # positions that a later request is likely to start from
    path: list[Node] = field(default_factory=list)  # the cache's nodes for the leading pages
    match: list[Node] = field(default_factory=list)  # while it waits: what the cache had for it at the last look
    computed: int = 0  # how many positions have been through the model
    in_flight: int = 0  # how many more are on their way through it
    cached_tokens: int | None = None  # how many the first admission skipped
    scores: list[TokenResult] = field(default_factory=list)  # of the prompt's tokens, by position, until they are sent
    first_ran: float | None = None  # for the metrics alone
    stale_kv: bool = False  # some of its pages were computed by earlier weights
    request_id: int = field(init=False)
    choice: int = field(init=False)

    def __post_init__(self) -> None:
        self.request_id, self.choice = self.priority.request, self.priority.choice

    @classmethod
    def first_of(
        cls, request: Generate, number: int, rules: SamplingRules, order: PriorityOrder, adapter: Adapter | None = None
    ) -> Sequence:
        params, prompt, output = request.params, request.prompts[number], request.output_of(number)
        unscored = () if params.prompt_logprobs is None else prompt[: params.prompt_logprobs_start + 1]
        choice, scores = request.first_choice + number * params.n, [TokenResult(token) for token in unscored]
        return cls(
            request,
            order.priority_of(request, choice),
            request.seeds[number * params.n : (number + 1) * params.n],
            prompt,
            [*prompt, *output],
            Sampler(rules, prompt, output),
            len(prompt) + len(output),
            adapter,
            scores=scores,
        )

    def fork(self, order: PriorityOrder) -> Iterator[Sequence]:
        """The other choices that it stood for."""
        self.seeds, seeds = self.seeds[:1], self.seeds[1:]
        samplers = self.sampler.siblings(len(seeds))
        for choice, seed, sampler in zip(itertools.count(self.choice + 1), seeds, samplers):
            priority, tokens = order.priority_of(self.request, choice), self.tokens[: self.given]
            yield Sequence(self.request, priority, (seed,), self.prompt, tokens, sampler, self.given, self.adapter)

    def restart_prompt(self) -> None:
        """Forgets what it has learnt of its prompt so far, so that all of that comes from one set of weights."""
        del self.scores[self.request.params.prompt_logprobs_start + 1 :]
        self.cached_tokens = None

    @property
    def namespace(self) -> tuple[str | None, str | None]:
        """Only sequences that have the same share cached pages."""
        return self.request.cache_salt, self.adapter.digest if self.adapter else None

    @property
    def in_prompt(self) -> bool:
        return len(self.tokens) == self.given

    @property
    def choices(self) -> int:
        return self.request.params.n if self.in_prompt else 1

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def next_position(self) -> int:
        return self.computed + self.in_flight

    @property
    def awaits_token(self) -> bool:
        """All its tokens are computed or in flight, and the next one has not been drawn."""
        return self.computed + self.in_flight == len(self.tokens)

    def awaits_mask(self) -> bool:
        """Whether its grammar is so slow that it stays out of the steps until its next mask is there."""
        matcher = self.sampler.matcher
        return matcher is not None and matcher.slow and (self.awaits_token or not matcher.ready())

    @property
    def runs_ahead(self) -> bool:
        """Whether it takes a row for the token that it awaits. Not if it is about to fork, or sure to end."""
        return self.awaits_token and self.choices == 1 and self.tokens_left > 1

    @property
    def tokens_left(self) -> int:
        assert self.sampler.max_tokens is not None
        return self.sampler.max_tokens - len(self.sampler.output)

    @property
    def decoding(self) -> bool:
        return self.given <= self.computed == len(self.tokens) - 1

    @property
    def stored(self) -> int:
        """Positions below this are in the cache's pages, which are read-only. They run again only for their logits."""
        return len(self.path) * PAGE_SIZE

    @property
    def first_routed(self) -> int:
        """The first position whose routed experts it returns."""
        start = self.request.params.routed_experts_prompt_start
        return len(self.prompt) - 1 if start == -1 else start

    @property
    def needs_scores(self) -> bool:
        return 0 < len(self.scores) < len(self.prompt)
