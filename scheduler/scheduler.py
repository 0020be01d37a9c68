"""The scheduler, with no sockets and no tensors: messages in, one step of the runner, messages out."""

import time
from collections.abc import Callable, Iterable

from samebit.base.errors import InvalidRequest
from samebit.base.faults import log_fault
from samebit.base.generation import TokenResult
from samebit.config.limits import Limits
from samebit.config.settings import Settings
from samebit.kernels.interface import TokenResults
from samebit.protocol.messages import (
    Abort,
    Command,
    Compiled,
    Failed,
    FlushCache,
    Generate,
    Goodbye,
    Hello,
    Load,
    Opened,
    Prefilled,
    Ready,
    RunnerInfo,
    Sampled,
    StopMatched,
    ToDetokenizer,
    ToScheduler,
)
from samebit.scheduler.adapters import Adapters, Loaded, origin
from samebit.scheduler.batching.kv_manager import KVManager
from samebit.scheduler.batching.pipeline import Pipeline
from samebit.scheduler.batching.policy import BatchPolicy
from samebit.scheduler.batching.priority import PriorityOrder
from samebit.scheduler.batching.recurrent import RecurrentKVManager
from samebit.scheduler.batching.sequence import Sequence
from samebit.scheduler.batching.sliding import SlidingKVManager
from samebit.scheduler.batching.slot_table import SlotTable
from samebit.scheduler.batching.speculation import Speculator
from samebit.scheduler.batching.step import Step, StepEntry
from samebit.scheduler.control import Control
from samebit.scheduler.grammar.compiler import CompiledGrammar, GrammarCompiler
from samebit.scheduler.grammar.interface import Refusal, Workers
from samebit.scheduler.grammar.workers import WorkerProcesses
from samebit.scheduler.kv_cache.route_store import RouteStore
from samebit.scheduler.runner.interface import Results, Runner
from samebit.scheduler.sampling.sampler import SamplingRules
from samebit.scheduler.transfer.interface import Transport
from samebit.scheduler.transfer.peers import Peers
from samebit.scheduler.transfer.prefixes import Prefixes
from samebit.scheduler.transfer.replication import Replication

_DECODING_CONTEXT = 8  # how many of the prompt's last tokens the detokenizer gets
_NO_DRAFT: list[int] = []


class Scheduler:
    """The scheduler's work loop: it takes messages, plans a step, runs it, and turns its results into messages.

    `workers` follow grammars beside the steps. The `clock` is only for the metrics, and decides nothing.
    With a `transport` to the others, it is a replica in a fleet.
    """

    def __init__(
        self,
        runner: Runner,
        settings: Settings,
        workers: Callable[[str, int, Limits], Workers] = WorkerProcesses,
        clock: Callable[[], float] = time.monotonic,
        transport: Transport | None = None,
    ) -> None:
        info = runner.info
        self.kv_manager = _kv_manager_for(info, caching=not settings.disable_radix_cache)
        self._routes = RouteStore(info.kv_pages, info.routes) if info.routes else None
        most_running = info.states.most_running if info.states else settings.max_running_requests
        self._slots = SlotTable(settings.max_loras, runner.load_adapter)
        self._adapters = Adapters(runner, settings, self._slots.offer)
        self.adapter_of: dict[int, Loaded] = {}  # of each open request that has one
        self.policy = BatchPolicy(self.kv_manager, most_running, info.prefill_budget, self._slots)
        self.admitted = self.policy.admitted
        self.order = PriorityOrder(settings.max_running_requests)
        self.speculator = Speculator(self.kv_manager, enabled=not settings.disable_speculation)
        self.requests: dict[int, dict[int, Sequence]] = {}
        self._runner = runner
        self._pipeline = Pipeline(runner, self)
        self.peers = self._peers_on(transport, settings) if transport else None
        replication = self.peers.replication if self.peers else None
        self.control: Control = Control(
            runner, self._pipeline, self.policy, self.kv_manager, self._adapters, settings, replication
        )
        self._workers, self._limits = workers, settings
        self.grammars = self._new_compiler("")  # until a session brings its tokenizer
        self._stalled = False  # every sequence waits for a mask
        self._clock = clock
        self._outbox: list[ToDetokenizer] = []
        self._reported = Load()

    @property
    def idle(self) -> bool:
        return not (self.stepping or self.awaits_workers)

    @property
    def stepping(self) -> bool:
        return bool((self.requests and not self._stalled) or self._pipeline.busy) and not self.control.state.halted

    @property
    def awaits_workers(self) -> bool:
        """Whether something that is done beside the steps has to be looked at again soon."""
        busy = self.grammars.busy or self.control.jobs or (self.peers and self.peers.fetching)
        return bool(busy or (self.requests and not self.control.state.halted))

    def step(self, messages: Iterable[ToScheduler]) -> list[ToDetokenizer]:
        for message in messages:
            self._receive(message)
            self._runner.heartbeat()
        for fetched in self.peers.advance() if self.peers else ():
            self._compile(fetched)
        for request, grammar in self.grammars.finished():
            self._open(request, grammar)
        self._outbox.extend(self.control.finish_jobs())
        if not self.control.state.halted:
            self._pipeline.advance()
        self._report_load()
        outbox, self._outbox = self._outbox, []
        return outbox

    def plan(self, previous: Step | None) -> Step | None:
        self._slots.begin(previous.entries if previous and self._runner.info.max_lora_rank else ())
        plan = self.policy.plan(with_adapters=bool(self.adapter_of))
        self._stalled = not (plan or previous)
        if not plan:
            return None
        if self.adapter_of:
            self._slots.place(plan)
        drafts = self.speculator.drafts(plan)
        self.kv_manager.begin_step(plan, drafts, self.policy.next_waiting)
        step = Step(self.kv_manager.take_copies())
        for source, target, sliding in step.forward.copies:
            if self._routes and not sliding:
                self._routes.copy_page(source, target)
        for sequence, tokens in plan.items():
            if sequence.first_ran is None:
                sequence.first_ran = self._clock()
            step.add(sequence, tokens, drafts.get(sequence, _NO_DRAFT), previous)
        return step

    def apply_results(self, sequence: Sequence, entry: StepEntry, results: Results) -> None:
        assert entry.draws is not None
        if sequence.decoding and not (self._routes or entry.draft) and (draw := results.draws[entry.draws.start]):
            self.kv_manager.advance(sequence, 1)  # all that the rest comes to, for nearly every token
            return None if self._append(sequence, draw, None) else self._end(sequence)
        scores, draws, routes = results
        if routes is not None and self._routes:
            end = entry.row + entry.tokens + len(entry.draft)
            self._routes.write(sequence.pages, sequence.computed, routes[entry.row : end])
        self._apply(sequence, entry.tokens, scores[entry.scores], draws[entry.draws])
        if entry.draft and not sequence.sampler.matcher:
            first = entry.draws.stop
            self.apply_draft(sequence, entry.draft, draws[first : first + len(entry.draft)])

    def fail(self, sequence: Sequence, reason: str, by_request: bool = False, param: str | None = None) -> None:
        self._outbox.append(Failed(sequence.request_id, sequence.choice, reason, by_request, param))
        self._end(sequence)

    def _receive(self, message: ToScheduler) -> None:
        match message:
            case Generate():
                self._arrive(message)
            case Abort():
                self._forget(message.request)
                self._outbox.append(message)
            case StopMatched() if message.choice in self.requests.get(message.request, {}):
                self._end(self.requests[message.request][message.choice])
            case FlushCache():
                self.kv_manager.cache.flush()
            case Command():
                self._outbox.extend(self.control.start(message))
            case Hello():
                self._end_session()
                self.grammars.close()
                self.grammars = self._new_compiler(message.tokenizer_json)
                address = self.peers.address if self.peers else ""
                self._outbox += [message, Ready(message.session, self._runner.info, self.control.state, address)]
                self._reported = Load()  # as a new session has it
            case Goodbye():
                self._end_session()
                self._outbox.append(message)

    def _arrive(self, request: Generate) -> None:
        try:
            if loaded := self._adapters.of(request):
                self.adapter_of[request.request] = loaded
        except InvalidRequest as error:  # it was unloaded while the request was on its way
            return self._outbox.append(Failed(request.request, request.first_choice, str(error), by_request=True))
        self.order.arrive(request, self.policy.serving)
        if self.peers and request.fetch_from:
            self.peers.fetch(request, request.fetch_from, loaded.adapter.digest if loaded else None)
        else:
            self._compile(request)

    def _compile(self, request: Generate) -> None:
        if request.grammar is None:
            self._open(request, None)
        else:
            self.grammars.add(request, self.order.priority_of(request, request.first_choice))

    def _peers_on(self, transport: Transport, settings: Settings) -> Peers:
        runner, seconds = self._runner, settings.watchdog_timeout  # a source answers between two steps
        prefixes = Prefixes(runner, self.kv_manager, self._routes, transport, lambda: self.control.state, seconds)
        replication = Replication(runner, self._adapters, transport, settings.weight_update_timeout)
        return Peers(transport, prefixes, replication)

    def _new_compiler(self, tokenizer_json: str) -> GrammarCompiler:
        workers = self._workers(tokenizer_json, self._runner.vocab_size, self._limits)
        return GrammarCompiler(workers, self._limits.max_grammar_memory)

    def _end_session(self) -> None:
        for request in [*self.order.arrivals]:
            self._forget(request)
        self.control.end_session()

    def _forget(self, request: int) -> None:
        self.grammars.forget(request)
        if self.peers:
            self.peers.forget(request)
        for sequence in list(self.requests.get(request, {}).values()):
            self._end(sequence)
        self.order.forget(request)
        self.adapter_of.pop(request, None)

    def _open(self, request: Generate, grammar: CompiledGrammar | None) -> None:
        """The tokenizer manager answers a failure with Abort, which clears up after it."""
        if grammar and isinstance(refusal := grammar.first, Refusal):
            failure = Failed(request.request, request.first_choice, refusal.reason, refusal.by_request, refusal.param)
            return self._outbox.append(failure)
        try:
            rules = SamplingRules(request, self._runner.vocab_size, grammar)
            adapter = loaded.adapter if (loaded := self.adapter_of.get(request.request)) else None
            sequences = [Sequence.first_of(request, i, rules, self.order, adapter) for i in range(len(request.prompts))]
        except BaseException as error:
            return self._outbox.append(Failed(request.request, request.first_choice, log_fault(error)))
        self._outbox += [Compiled(request.request)] if grammar else []
        self._outbox.append(
            Opened(request.request, len(request.seeds), request.params, request.first_choice, request.outputs)
        )
        for sequence in sequences:
            self._register(sequence)
            self.policy.enqueue(sequence)

    def apply_draft(self, sequence: Sequence, draft: list[int], draws: TokenResults) -> None:
        """While the guesses were right, each row is the very one that the next step would have computed."""
        for guess, draw in zip(draft, draws, strict=True):
            if not sequence.admitted or sequence.tokens[-1] != guess:
                return
            self.speculator.accepted += 1
            self._apply(sequence, 1, [], [draw])

    def _apply(self, sequence: Sequence, tokens: int, scores: TokenResults, draws: TokenResults) -> None:
        if not (all(draws) and all(scores)):
            cause = sequence.sampler.dead_end() or Refusal("the logits are NaN", by_request=False)
            return self.fail(sequence, f"choice {sequence.choice}: {cause.reason}", cause.by_request, cause.param)
        finite: list[TokenResult] = draws  # type: ignore[assignment]
        sequence.scores += scores  # type: ignore[arg-type]
        self.kv_manager.advance(sequence, tokens)
        if (computed := sequence.computed) < len(sequence.tokens):
            return
        routes = self._routes_of(sequence, computed - 1, computed) if self._routes else None
        if computed == sequence.given:
            self._end_prompt(sequence)
            # The siblings go first, since the sequence's own token may end it and free the pages that they share.
            if len(finite) > 1:
                self._fork(sequence, finite[1:], routes)
        if not finite or not self._append(sequence, finite[0], routes):
            self._end(sequence)

    def _end_prompt(self, sequence: Sequence) -> None:
        assert sequence.first_ran is not None
        version, fingerprint = origin(self.adapter_of.get(sequence.request_id), self.control.state)
        self._outbox.append(
            Prefilled(
                request=sequence.request_id,
                first_choice=sequence.choice,
                choices=sequence.choices,
                last_tokens=sequence.prompt[-_DECODING_CONTEXT:],
                cached_tokens=sequence.cached_tokens or 0,
                scores=tuple(sequence.scores[sequence.request.params.prompt_logprobs_start :]),
                weight_version=version,
                fingerprint=fingerprint,
                seconds=self._clock() - sequence.first_ran,
                routes=self._routes_of(sequence, 0, sequence.computed - 1),
            )
        )
        sequence.scores = []  # or recomputing it under other weights would put them in the cache

    def _routes_of(self, sequence: Sequence, start: int, end: int) -> bytes | None:
        if not (self._routes and sequence.request.params.return_routed_experts):
            return None
        return self._routes.read(sequence.pages, max(start, sequence.first_routed), end)

    def _fork(self, sequence: Sequence, draws: list[TokenResult], routes: bytes | None) -> None:
        for sibling, draw in zip(sequence.fork(self.order), draws, strict=True):
            if self._append(sibling, draw, routes):
                self._register(sibling, forked_from=sequence)
                self.policy.fork(sequence, sibling)

    def _append(self, sequence: Sequence, result: TokenResult, routes: bytes | None) -> bool:
        """Returns whether the choice goes on."""
        request, position = sequence.request_id, len(sequence.sampler.output)
        sequence.tokens.append(result.token)
        finish_reason = sequence.sampler.accept(result.token)
        version, fingerprint = origin(self.adapter_of.get(request), self.control.state)
        self._outbox.append(
            Sampled(
                request,
                sequence.choice,
                position,
                result,
                finish_reason,
                version,
                sequence.stale_kv,
                fingerprint,
                routes,
            )
        )
        return finish_reason is None

    def _register(self, sequence: Sequence, forked_from: Sequence | None = None) -> None:
        self.requests.setdefault(sequence.request_id, {})[sequence.choice] = sequence
        self.speculator.add(sequence, forked_from)

    def _end(self, sequence: Sequence) -> None:
        """The one way out, for every kind of ending."""
        self.policy.remove(sequence)
        self.speculator.forget(sequence)
        if sequence.sampler.matcher:
            sequence.sampler.matcher.close()
        live = self.requests[sequence.request_id]
        del live[sequence.choice]
        if not live:
            del self.requests[sequence.request_id]
            self.order.forget(sequence.request_id)
            self.adapter_of.pop(sequence.request_id, None)

    def _report_load(self) -> None:
        used = self.kv_manager.pool.size - self.kv_manager.available
        running, waiting = self.policy.count_choices()
        load = Load(
            running=running,
            waiting=waiting + (self.peers.waiting_choices if self.peers else 0),
            waiting_tokens=self.policy.waiting_tokens,
            used_pages=used,
            usage=self.kv_manager.usage,
            preemptions=self.policy.preemptions,
            drafted_tokens=self.speculator.drafted,
            accepted_tokens=self.speculator.accepted,
            transferred_tokens=self.peers.prefixes.tokens if self.peers else 0,
            transfer_failures=self.peers.prefixes.failures if self.peers else 0,
        )
        if load != self._reported:
            self._outbox.append(load)
            self._reported = load


def _kv_manager_for(info: RunnerInfo, caching: bool) -> KVManager:
    if info.states:
        return RecurrentKVManager(info.kv_pages, caching, info.states)
    return SlidingKVManager(info.kv_pages, caching, info.sliding) if info.sliding else KVManager(info.kv_pages, caching)
