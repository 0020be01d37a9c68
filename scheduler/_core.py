"""The scheduler, with no sockets and no tensors: messages in, one step of the runner, messages out."""

import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeGuard

from samebit._messages import (
    Abort,
    Failed,
    FlushCache,
    Generate,
    Load,
    Opened,
    Pick,
    Prefilled,
    Sampled,
    StopMatched,
    ToDetokenizer,
)
from samebit._settings import Settings
from samebit.kernels._interface import Score, Span
from samebit.scheduler._grammar import GrammarCompiler, Matcher
from samebit.scheduler._memory import KVMemory
from samebit.scheduler._policy import BatchPolicy
from samebit.scheduler._sampler import SamplingRules
from samebit.scheduler._sequence import Sequence
from samebit.scheduler._speculation import Speculator
from samebit.scheduler._step import Runner, Step

_DECODING_CONTEXT = 8  # how many of the prompt's last tokens the detokenizer gets


@dataclass(slots=True)
class _Work:
    """One sequence's part in a step."""

    sequence: Sequence
    tokens: int
    scores: int
    draws: int
    draft: list[int]  # each of its tokens has one more row and one more draw


class Scheduler:
    def __init__(self, runner: Runner, settings: Settings, grammars: GrammarCompiler) -> None:
        self.memory = KVMemory(runner.kv_pages, caching=not settings.disable_radix_cache)
        self.policy = BatchPolicy(self.memory, settings.max_running_requests, settings.chunked_prefill_size)
        self.speculator = Speculator(self.memory, enabled=not settings.disable_speculation)
        self.requests: dict[int, dict[int, Sequence]] = {}
        self.compiling: dict[int, tuple[Generate, Future[Matcher]]] = {}  # requests that wait for their grammar
        self._runner = runner
        self._grammars = grammars
        self._outbox: list[ToDetokenizer] = []
        self._reported = Load()

    @property
    def idle(self) -> bool:
        return not (self.requests or self.compiling)

    def step(self, messages: Iterable[Generate | Abort | StopMatched | FlushCache]) -> list[ToDetokenizer]:
        for message in messages:
            self._receive(message)
        self._open_compiled()
        if plan := self.policy.plan():
            self._run(plan)
        self._report_load()
        outbox, self._outbox = self._outbox, []
        return outbox

    def _receive(self, message: Generate | Abort | StopMatched | FlushCache) -> None:
        match message:
            case Generate(grammar=str(grammar)):
                self.compiling[message.request] = message, self._grammars.compile(grammar)
            case Generate():
                self._open(message, None)
            case Abort():
                self.compiling.pop(message.request, None)
                for sequence in list(self.requests.get(message.request, {}).values()):
                    self._end(sequence)
                self._outbox.append(message)
            case StopMatched() if message.choice in self.requests.get(message.request, {}):
                self._end(self.requests[message.request][message.choice])
            case FlushCache():
                self.memory.cache.flush()

    def _open_compiled(self) -> None:
        for request, compiled in [entry for entry in self.compiling.values() if entry[1].done()]:
            del self.compiling[request.request]
            if error := compiled.result().error:
                self._outbox.append(Failed(request.request, request.first_choice, error, by_request=True))
            else:
                self._open(request, compiled.result())

    def _open(self, request: Generate, grammar: Matcher | None) -> None:
        self._outbox.append(Opened(request.request, len(request.seeds), request.params))
        rules = SamplingRules(request, self._runner.vocab_size, grammar)
        for number in range(len(request.prompts)):
            sequence = Sequence.first_of(request, number, rules)
            self._register(sequence)
            self.policy.enqueue(sequence)

    def _run(self, plan: dict[Sequence, int]) -> None:
        drafts = self.speculator.drafts(plan)
        step, works, row = Step(self.memory.take_copies()), [], 0
        for sequence, tokens in plan.items():
            works.append(self._add_to(step, row, sequence, tokens, drafts.get(sequence, [])))
            row += len(step.spans[-1].tokens)
        scores, draws = map(iter, self._runner.run(step))
        for work in works:
            self._apply(work.sequence, work.tokens, _take(scores, work.scores), _take(draws, work.draws))
            if work.draft:
                self._apply_draft(work.sequence, work.draft, _take(draws, len(work.draft)))

    def _add_to(self, step: Step, row: int, sequence: Sequence, tokens: int, draft: list[int]) -> _Work:
        params, start = sequence.request.params, sequence.computed
        end = start + tokens
        step.spans.append(Span(sequence.tokens[start:end] + draft, start, sequence.pages, sequence.stored))
        work = _Work(sequence, tokens, scores=0, draws=0, draft=draft)
        if params.prompt_logprobs is not None:
            # The logits at one position score the token at the next.
            for position in range(len(sequence.scores), min(end + 1, len(sequence.prompt))):
                source, target = row + position - 1 - start, sequence.prompt[position]
                step.scores.append(
                    Score(
                        source, target, params.prompt_logprobs, params.prompt_logprobs_temperature, params.listed_tokens
                    )
                )
                work.scores += 1
        if end == len(sequence.tokens) and params.max_tokens != 0:
            work.draws = sequence.choices
            step.draws += sequence.sampler.draws(row + tokens - 1, sequence.seeds)
        if draft:
            step.draws += sequence.sampler.draws_along(draft, row + tokens, *sequence.seeds)
        return work

    def _apply_draft(self, sequence: Sequence, draft: list[int], draws: list[Pick | None]) -> None:
        """While the guesses were right, each row is the very one that the next step would have computed."""
        for guess, draw in zip(draft, draws, strict=True):
            if sequence not in self.policy.admitted or sequence.tokens[-1] != guess:
                return
            self.speculator.accepted += 1
            self._apply(sequence, 1, [], [draw])

    def _apply(self, sequence: Sequence, tokens: int, scores: list[Pick | None], draws: list[Pick | None]) -> None:
        if not (_all_finite(scores) and _all_finite(draws)):
            return self._fail(sequence)
        sequence.scores += scores
        self.memory.advance(sequence, tokens)
        if sequence.uncomputed:
            return
        if sequence.in_prompt:
            self._outbox.append(
                Prefilled(
                    sequence.request_id,
                    sequence.choice,
                    sequence.choices,
                    sequence.prompt[-_DECODING_CONTEXT:],
                    sequence.cached_tokens or 0,
                    tuple(sequence.scores[sequence.request.params.prompt_logprobs_start :]),
                )
            )
        # The siblings go first, since the sequence's own token may end it and free the pages that they share.
        for number in range(1, len(draws)):
            sibling = sequence.sibling(number)
            if self._append(sibling, draws[number]):
                self._register(sibling)
                self.policy.fork(sequence, sibling)
        if not draws or not self._append(sequence, draws[0]):
            self._end(sequence)

    def _append(self, sequence: Sequence, pick: Pick) -> bool:
        """Returns whether the choice goes on."""
        position = len(sequence.sampler.output)
        sequence.tokens.append(pick.token)
        finish_reason = sequence.sampler.accept(pick.token)
        self._outbox.append(Sampled(sequence.request_id, sequence.choice, position, pick, finish_reason))
        return finish_reason is None

    def _fail(self, sequence: Sequence) -> None:
        dead_end = sequence.sampler.dead_end()
        reason = f"choice {sequence.choice}: {dead_end or 'the logits are NaN'}"
        self._outbox.append(Failed(sequence.request_id, sequence.choice, reason, by_request=bool(dead_end)))
        self._end(sequence)

    def _register(self, sequence: Sequence) -> None:
        self.requests.setdefault(sequence.request_id, {})[sequence.choice] = sequence

    def _end(self, sequence: Sequence) -> None:
        """The one way out, for every kind of ending."""
        self.policy.remove(sequence)
        self.speculator.forget(sequence)
        live = self.requests[sequence.request_id]
        del live[sequence.choice]
        if not live:
            del self.requests[sequence.request_id]

    def _report_load(self) -> None:
        used = self.memory.pool.size - self.memory.available
        load = Load(
            *self.policy.count_choices(),
            used,
            self.policy.preemptions,
            self.speculator.drafted,
            self.speculator.accepted,
        )
        if load != self._reported:
            self._outbox.append(load)
            self._reported = load


def _take(picks: Iterator[Pick | None], count: int) -> list[Pick | None]:
    return list(itertools.islice(picks, count))


def _all_finite(picks: list[Pick | None]) -> TypeGuard[list[Pick]]:
    return None not in picks
