"""The three real cores in one thread, around a scripted model, so that a test decides every interleaving."""

import asyncio
import contextlib
import functools
from collections import Counter

import msgspec
import numpy as np
from aiohttp import ClientTimeout
from aiohttp.test_utils import TestClient, TestServer

from samebit.config.keys import Keys
from samebit.config.model_config import ModelConfig
from samebit.config.settings import Settings
from samebit.detokenizer.detokenizer import Detokenizer
from samebit.frontend.app import make_app
from samebit.frontend.transport.auth import Auth
from samebit.frontend.transport.load_limit import LoadLimit
from samebit.kernels.cpu.backend import CpuKernels
from samebit.kernels.interface import NO_ADAPTER, PAGE_SIZE
from samebit.protocol.messages import Hello, RouteFormat, RunnerInfo, ToDetokenizer, ToManager, ToScheduler
from samebit.scheduler.runner.fingerprint import Fingerprinter
from samebit.scheduler.runner.interface import Results
from samebit.scheduler.runner.padding import filler
from samebit.scheduler.runner.pool_sizes import Windows
from samebit.scheduler.runner.state_sizes import state_pool
from samebit.scheduler.scheduler import Scheduler
from samebit.tokenizer_manager.chat_template import ChatTemplate
from samebit.tokenizer_manager.manager import TokenizerManager
from samebit.tokenizer_manager.metrics import Meter
from samebit.tokenizer_manager.seeds import choice_seeds
from samebit.tokenizer_manager.tokenizer import Tokenizer
from samebit.weights.adapter import Target
from samebit.weights.digest import tensor_hash
from samebit.weights.parameters import Layout

from support.grammars import LocalWorkers
from support.toy_tokenizers import END, EOS, TOY, VOCAB_SIZE

CONFIG = ModelConfig(
    folder="", architecture="", dtype="float32", context_length=8192, max_positions=8192, vocab_size=VOCAB_SIZE,
    layers=1, hidden_size=1, mlp_size=1, heads=1, kv_heads=1, head_size=2, norm_epsilon=0, tied_embeddings=True,
    eos_token_ids=(EOS, END),
)  # fmt: skip
ROUTES = RouteFormat(layers=2, top_k=2, dtype="uint16")
NAN = "nan"
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


class ScriptedRunner:
    """Logits are a hash of the context as it is read back from the pages, so any paging mistake changes the output."""

    vocab_size = VOCAB_SIZE

    def __init__(self, kv_pages, prefill_budget, overlaps, weights=0, sliding=None, routes=None, states=None, lora=0):
        self.kv_pages, self.overlaps = kv_pages, overlaps
        self.info = RunnerInfo(
            kv_pages,
            PAGE_SIZE,
            "scripted",
            "float32",
            1,
            "cpu",
            prefill_budget,
            sliding=sliding and sliding[1],
            routes=routes,
            states=states,
            max_lora_rank=lora,
        )
        self.sliding_window = sliding and sliding[0]  # of a second layer, which has a sliding pool
        self.steps = []  # the number of tokens in each span of each step
        self.window = None  # how many positions the model reads; None for all
        self.scripts = {}
        self.layout = Layout(
            CONFIG, "float32", dict.fromkeys(["embed.weight", "a", "b"], (2,)), {"lm_head.weight": "embed.weight"}
        )
        self.layout.targets["proj"] = Target(2, 2)
        self.adapters, self.loads = {NO_ADAPTER: 0}, 0  # by slot, each one's first value
        self.weights = dict.fromkeys(self.layout.shapes, 0) | {"a": weights}  # each tensor's first value
        hashes = {name: tensor_hash(np.float32([value, 0]), "float32") for name, value in self.weights.items()}
        self.fingerprinter = Fingerprinter(self.layout, "cpu", hashes)
        self.weights_on_host = False
        self._wanted = []  # the context of each
        self._wanted_slots = []  # which are read when the logits are, as a head's adapter is
        self._drifts = []  # for each of those, how far its state is from the one that goes with its context
        self._routes = None
        self.restore_pool()
        self.contents_bytes = {"pages": 8 * PAGE_SIZE, "slots": 8 if states else 8 * PAGE_SIZE if sliding else 0}
        self._kernels = CpuKernels("auto", "float32", 1)

    def heartbeat(self):
        pass

    def write_weights(self, tensors):
        self.weights |= {name: int(tensor[0]) for name, tensor in tensors.items()}

    def load_adapter(self, slot, adapter):
        self.adapters[slot], self.loads = int(adapter.factors["proj"].down[0, 0]), self.loads + 1

    def read(self, store, places):
        return self._bytes_of(store)[places]

    def write(self, store, places, contents):
        self._bytes_of(store)[places] = contents

    def _bytes_of(self, store):
        pool = self._pages if store == "pages" else self.states if self.info.states else self.window_pages
        return pool.view(np.uint8).reshape(len(pool), self.contents_bytes[store])

    def release_pool(self):
        self._pages = self.states = None

    def move_weights(self, to_host):
        assert self._pages is None
        self.weights_on_host = to_host

    def restore_pool(self):
        assert not self.weights_on_host
        self._pages = np.full((self.kv_pages, PAGE_SIZE), -1)
        self.window_pages = np.full((self.info.sliding.pages if self.info.sliding else 0, PAGE_SIZE), -1)
        self.states = np.full(self.info.states.slots if self.info.states else 0, -1)

    def script(self, seed, *outputs):
        """Makes the choices of a request with this seed say `outputs`, one list of tokens each."""
        self.scripts |= {
            own: iter(output) for own, output in zip(choice_seeds(seed, len(outputs)), outputs, strict=True)
        }

    def submit(self, queries, forward):
        for source, target, sliding in forward.copies:
            pool = self.window_pages if sliding else self._pages
            pool[target] = pool[source]
        scores = [self._kernels.score(self._logits(query), [_first_row(query)])[0] for query in queries.scores]
        draws = [self._draw(self._logits(query), _first_row(query)) for query in queries.draws]
        results = Results(scores, draws, self._routes)
        if forward.spans:
            self._compute(forward, [result.token if result else 0 for result in draws])
        return lambda: results

    def _compute(self, forward, drawn):
        self.steps.append([len(span.tokens) for span in forward.spans])
        rows = [
            (span, span.start + i, token if i or span.drawn is None else drawn[span.drawn])
            for span in forward.spans
            for i, token in enumerate(span.tokens)
        ]
        written = [
            (span.pages[at // PAGE_SIZE], at % PAGE_SIZE, self._stored(span, token))
            for span, at, token in rows
            if at >= span.stored
        ]
        assert len({(page, slot) for page, slot, _ in written}) == len(written), "two rows write one slot"
        for page, slot, token in written:
            self._pages[page, slot] = token
        if self.sliding_window:
            self._slide(forward.spans)
        if self.info.routes:
            self._routes = np.array([routes_after(self._context(span, at)) for span, at, _ in rows])
        self._wanted = [self._context(*rows[row][:2]) for row in forward.wanted]
        self._wanted_slots = [rows[row][0].adapter for row in forward.wanted]
        drifts = self._recur(forward.spans, rows) if self.info.states else [0] * len(rows)
        self._drifts = [drifts[row] for row in forward.wanted]

    def _recur(self, spans, rows):
        """A state is a hash of all its tokens. With the right one, the logits are those of the model without states."""
        saved = [slot for span in spans for _, slot in span.saves]
        assert len({*saved} - {span.state for span in spans}) == len(saved), "a slot is written while it is in use"
        drifts = []
        for span, at, token in rows:
            if at == span.start:
                state = 0 if span.state is None else self.states[span.state]
            state += (self._stored(span, token) + 1) * _weight_at(at)
            self.states[[slot for position, slot in span.saves if position == at + 1]] = state
            drifts.append(int(state - (np.array(self._context(span, at)) + 1) @ _weight_at(np.arange(at + 1))))
        return drifts

    def _slide(self, spans):
        """A window page holds a hash of each position's whole context, and every row must find the right ones."""
        reads = []
        for span in (span for span in spans if span != filler(1)):
            end = span.start + len(span.tokens)
            context = self._pages[span.pages[: (end - 1) // PAGE_SIZE + 1]].ravel()[:end]
            hashes = np.cumsum((context + 1) * _weight_at(np.arange(end)))
            written = np.arange(max(span.start, span.stored), end)
            seen, table = np.arange(max(0, span.start - self.sliding_window + 1), end), np.array(span.window_pages)
            self.window_pages[table[written // PAGE_SIZE], written % PAGE_SIZE] = hashes[written]
            reads.append(((table[seen // PAGE_SIZE], seen % PAGE_SIZE), hashes[seen]))
        assert all((self.window_pages[slots] == hashes).all() for slots, hashes in reads), "a window page is stale"

    def _context(self, span, position):
        first = 0 if self.window is None else max(0, position - self.window)
        pages = self._pages[span.pages[first // PAGE_SIZE : position // PAGE_SIZE + 1]]
        return tuple(pages.ravel()[first % PAGE_SIZE :][: position + 1 - first].tolist())

    @property
    def _flavour(self):
        """Both the pages and the logits depend on the weights."""
        return sum(value * 1000**place for place, value in enumerate(self.weights.values()))

    def _stored(self, span, token):
        return token + VOCAB_SIZE * (self._flavour + 37 * self.adapters[span.adapter])

    def _logits(self, query):
        flavour = self._flavour + self.adapters[self._wanted_slots[query.row]]
        return _noise(abs(hash(self._wanted[query.row]) + self._drifts[query.row]) + flavour).copy()

    def _draw(self, logits, draw):
        token = next(self.scripts.get(draw.seed, iter(())), None)
        if token == NAN:
            logits[0, 7] = np.nan
        elif token is not None:
            draw = msgspec.structs.replace(draw, bias=(np.int32([token]), np.float32([1000])))
        return self._kernels.sample(logits, [draw])[0]


def _weight_at(position):
    return position * 7919 % 104729 + 1


def routes_after(context):
    """The experts of its last position."""
    return np.frombuffer(hash(tuple(context)).to_bytes(8, "little", signed=True), ROUTES.dtype).reshape(2, 2)


@functools.lru_cache(2**14)
def _noise(seed):
    return np.random.default_rng(seed).normal(0, 2, (1, VOCAB_SIZE)).astype(np.float32)


def _first_row(query):
    return msgspec.structs.replace(query, row=0)


def check_invariants(scheduler):
    memory, policy = scheduler.kv_manager, scheduler.policy
    nodes, frontier = [], list(memory.cache.roots.values())
    while frontier:
        nodes.append(frontier.pop())
        frontier += nodes[-1].children.values()
    readers = Counter(page for sequence in policy.admitted for page in sequence.pages)
    holders = readers + Counter(node.page for node in nodes)
    counts = [0] * memory.pool.size
    for page, count in holders.items():
        counts[page] = count
    assert memory.pool.holders == counts
    assert sorted([*memory.pool.free, *holders]) == list(range(memory.pool.size))
    assert set(memory.cache.idle) == {node for node in nodes if not readers[node.page]}
    age = {node: index for index, node in enumerate(memory.cache.idle)}
    assert all(age[child] < age[node] for node in age for child in node.children.values())
    assert not any(one.pages or one.window_pages or one.states or one.spare_states for one in policy.waiting)
    assert all(one.admitted for one in policy.admitted) and not any(one.admitted for one in policy.waiting)
    _check_reserved(memory, [*policy.admitted, *policy.waiting])
    if scheduler._runner.info.states:
        _check_states(memory, policy.admitted, nodes)
    if scheduler._runner.info.sliding:
        _check_windows(memory, policy.admitted, nodes, scheduler._runner.info.sliding)
    assert policy.waiting_tokens == sum(len(sequence.tokens) for sequence in policy.waiting)
    assert set(scheduler.speculator._lookups) <= {*policy.admitted, *policy.waiting}
    groups = Counter(lookup.group for lookup in scheduler.speculator._lookups.values())
    assert groups == {group: group.open for group in scheduler.speculator._groups.values()}
    assert sum(policy.count_choices()) == sum(sequence.choices for sequence in [*policy.admitted, *policy.waiting])
    assert {s for live in scheduler.requests.values() for s in live.values()} == {*policy.admitted, *policy.waiting}


def _check_reserved(memory, sequences):
    """The policy does not ask for pages for these positions."""
    for one in sequences:
        for number in {at // PAGE_SIZE for at in range(max(one.next_position, one.stored), one.reserved)}:
            assert number < len(one.window_pages or one.pages) and memory.pool.holders[one.pages[number]] == 1


def _check_windows(memory, admitted, nodes, sliding):
    readers = Counter(sequence.window_pages[number] for sequence in admitted for number in memory.held(sequence))
    _check_slots(memory.cache, memory.window_pool, readers, nodes)
    assert all(len(memory.held(sequence)) <= sliding.most_held + 1 for sequence in admitted)  # one is for a draft


def _check_states(memory, admitted, nodes):
    readers = Counter(slot for sequence in admitted for slot in [*sequence.states.values(), *sequence.spare_states])
    _check_slots(memory.cache, memory.state_pool, readers, nodes)
    assert all(min(sequence.states) == sequence.computed for sequence in admitted if sequence.computed)


def _check_slots(cache, pool, readers, nodes):
    holders = readers + Counter(cache.slots.values())
    assert pool.holders == [holders[page] for page in range(pool.size)]
    assert sorted([*pool.free, *holders]) == list(range(pool.size))
    assert cache.slots.keys() | cache._marked <= set(nodes)
    idle = Counter(node for node, page in cache.slots.items() if not readers[page])
    assert Counter([*cache.passed, *cache.protected]) == idle


class Ring:
    def __init__(
        self,
        pages=512,
        config=CONFIG,
        tokenizer=TOY,
        template=TEMPLATE,
        overlap=False,
        workers=None,
        weights=0,
        window=None,
        window_pages=0,
        states=0,
        snapshot_interval=None,
        **settings,
    ):
        """With a `window` there is a sliding pool, of `window_pages` or else of the fewest that are allowed.

        With `states`, the model also has a recurrent layer, and a pool of so many.
        """
        self.settings = Settings(**{"model_path": "toy", "disable_speculation": True} | settings)  # a token a step
        budget, sliding = self.settings.chunked_prefill_size or 512, None
        if window:
            fewest = Windows(window, config.context_length, 0, budget * (1 + overlap)).pool(pages, limit=0)
            sliding = window, msgspec.structs.replace(fewest, pages=max(window_pages, fewest.most_held + 1))
        routes = ROUTES if self.settings.enable_return_routed_experts else None
        states = state_pool(states, self.settings.max_running_requests, overlap) if states else None
        if snapshot_interval:
            states = msgspec.structs.replace(states, snapshot_interval=snapshot_interval)
        lora = (self.settings.max_lora_rank or 16) * self.settings.enable_lora
        self.runner = ScriptedRunner(pages, budget, overlap, weights, sliding, routes, states, lora)
        self.workers = LocalWorkers()
        self.now = 0.0  # the clock of the metrics
        self.scheduler = Scheduler(self.runner, self.settings, workers or self.workers, lambda: self.now)
        self.detokenizer = Detokenizer()
        self.to_scheduler, self.to_detokenizer, self.to_manager = [], [], []
        self.meter = Meter(self.settings.model_name, lambda: self.now)
        self._config = config
        self._tokenizer = Tokenizer(tokenizer.to_str(), None, ChatTemplate(template, {"eos_token": "<eos>"}))
        self.open_session()
        self.auth, self.load_limit = Auth(Keys(), on_loopback=True), LoadLimit(self.settings)
        self.checked = True
        self.wire_bytes = 0
        self.steps_per_turn = 1  # while serving HTTP: how many steps pass before the readers get to run

    def open_session(self, *before):
        ready, *rest = self.detokenizer.step(self.scheduler.step([*before, Hello(0, self._tokenizer.json)]))
        send = self.to_scheduler.extend
        self.manager = TokenizerManager(self._config, self._tokenizer, ready, send, self.settings, self.meter)
        self.manager.receive(rest)

    @property
    def busy(self):
        return bool(self.to_scheduler or self.to_detokenizer or self.to_manager or not self.scheduler.idle)

    def step_scheduler(self, most=None):
        """Each of these takes at most so many messages from its queue."""
        self.workers.run()
        self.to_detokenizer += self.scheduler.step(self._carry(self.to_scheduler, ToScheduler, most))
        if self.checked:
            check_invariants(self.scheduler)
        if self.runner.sliding_window and not (memory := self.scheduler.kv_manager)._copies:
            self.runner.window_pages[memory.window_pool.free] = -1  # so that reading a freed page never goes well
        if self.runner.info.states and self.runner.states is not None:
            self.runner.states[self.scheduler.kv_manager.state_pool.free] = -1

    def step_detokenizer(self, most=None):
        self.to_manager += self.detokenizer.step(self._carry(self.to_detokenizer, ToDetokenizer, most))

    def step_manager(self, most=None):
        self.manager.receive(self._carry(self.to_manager, ToManager, most))

    def step(self, times=1):
        for _ in range(times):
            self.step_scheduler()
            self.step_detokenizer()
            self.step_manager()

    def drain(self):
        for _ in range(20000):
            if not self.busy:
                return
            self.step()
        raise AssertionError("the ring never became idle")

    def assert_empty(self):
        assert not (self.detokenizer.requests or self.manager.requests) and self.scheduler.idle
        assert not any(worker.follows for worker in self.workers.open) and not self.scheduler.grammars.followers
        assert not (self.scheduler.order.arrivals or self.scheduler.order._batches or self.scheduler.adapter_of)
        assert self.scheduler.kv_manager.available == self.runner.kv_pages and self.scheduler.kv_manager.usage == 0
        assert (self.manager.load.running, self.manager.load.waiting, self.manager.load.used_pages) == (0, 0, 0)

    async def run(self, *requests):
        """Submits the requests together, and returns each one's stream and whole chunks."""
        async with contextlib.AsyncExitStack() as stack:
            streams = [await stack.enter_async_context(self.manager.generate(request)) for request in requests]
            self.drain()
            return [(stream, await asyncio.wait_for(stream.whole(), 10)) for stream in streams]

    @contextlib.asynccontextmanager
    async def serve(self):
        async def pump():
            while True:
                for _ in range(self.steps_per_turn):
                    if self.busy:
                        self.step()
                await asyncio.sleep(0 if self.busy else 0.001)

        server = TestServer(make_app(lambda: self.manager, self.meter, self.settings, self.auth, self.load_limit))
        async with TestClient(server, timeout=ClientTimeout(total=30)) as client:
            pumping = asyncio.create_task(pump())
            try:
                yield client
            finally:
                pumping.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await pumping

    def _carry(self, queue, kind, most):
        frame = msgspec.msgpack.encode(queue[:most])
        del queue[:most]
        self.wire_bytes += len(frame)
        return msgspec.msgpack.decode(frame, type=list[kind])
