"""The tokenizer manager, with no sockets: sends admitted requests on, and hands what comes back to their streams."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from samebit.base.errors import InvalidRequest, RequestError, Unavailable
from samebit.base.faults import log_fault
from samebit.config.model_config import ModelConfig
from samebit.config.settings import Settings
from samebit.fleet.fleet import Fleet
from samebit.protocol.commands import Continue, Pause, PauseMode
from samebit.protocol.messages import (
    Abort,
    AdapterInfo,
    Chunk,
    CommandResult,
    Compiled,
    Failed,
    FlushCache,
    Generate,
    Load,
    Prefilled,
    Ready,
    RunnerInfo,
    State,
    StopMatched,
    ToManager,
    ToScheduler,
)
from samebit.tokenizer_manager.adapters import adapter_for, loaded_as, origin_of
from samebit.tokenizer_manager.admission import Admission, Admitted, is_quick
from samebit.tokenizer_manager.commands import Commands
from samebit.tokenizer_manager.entries import RESPONSE_ENTRIES, prompt_entries
from samebit.tokenizer_manager.metrics import Meter
from samebit.tokenizer_manager.request import Request
from samebit.tokenizer_manager.stream import OutputStream
from samebit.tokenizer_manager.tokenizer import Tokenizer

_DRAIN_POLL_SECONDS = 0.01
_OF_REQUEST = Chunk, Compiled, Prefilled, Failed


@dataclass(slots=True)
class _Open:
    message: Generate
    adapter: AdapterInfo | None
    label: str | None
    stream: OutputStream
    unfinished: int
    batch: list[int]  # the requests that share its stream, and fail with it
    limited: bool  # by the size of one response
    metered: bool


class TokenizerManager:
    """The entry to the engine. Every dialect gives it a Request, and reads an OutputStream."""

    def __init__(
        self,
        config: ModelConfig,
        tokenizer: Tokenizer,
        ready: Ready,
        send: Callable[[list[ToScheduler]], None],
        settings: Settings,
        meter: Meter,
        fleet: Fleet | None = None,
    ) -> None:
        """If `send` leads to a `fleet`, that is asked for its figures, and whether any replica serves."""
        self.fleet = fleet
        self.config = config
        self.tokenizer = tokenizer
        self.runner_info = info = ready.runner_info
        self._load = Load()
        self.max_length = min(config.context_length, info.kv_pages * info.page_size)  # of a prompt plus its output
        self.labels = tokenizer.vocabulary.labels(config.vocab_size)
        self.requests: dict[int, _Open] = {}
        self.streams: set[OutputStream] = set()  # whose reader has not left
        self.open_choices = 0  # of those
        self.refusing = False  # new requests, which in any other pause would wait
        self.commands = Commands(ready.state, send)
        self._settings = settings
        self._meter = meter
        self._admission = Admission(config, tokenizer, self.max_length, settings, info.routes)
        self._aborts_meanwhile: dict[object, list[Container[str | None] | None]] = {}  # per admission under way
        self._verdicts: dict[OutputStream, dict[int, asyncio.Future[RequestError | None]]] = {}  # on their grammars
        self._workers = ThreadPoolExecutor()
        self._send = send
        self._ids = itertools.count()
        self._heard = asyncio.Event()
        self._shut_down: str | None = None

    @property
    def load(self) -> Load:
        return self.fleet.load if self.fleet else self._load

    @property
    def replica_loads(self) -> list[tuple[Load, RunnerInfo]]:
        if self.fleet is None:
            return [(self._load, self.runner_info)]
        return [(one.load, one.ready.runner_info) for one in self.fleet.members.in_phase("serving")]

    @property
    def outage(self) -> str:
        """Why no request can be served. Empty if one can."""
        return self._shut_down or (self.fleet.members.outage if self.fleet else "")

    @property
    def has_lora(self) -> bool:
        """The scheduler's flags decide, which on another host may not be this role's."""
        return self.runner_info.max_lora_rank > 0

    @property
    def is_halted(self) -> bool:
        """Whether a new request would get no step."""
        return self.refusing or self.commands.state.halted

    @property
    def served(self) -> AdapterInfo | State:
        """What has the weight version and the fingerprint of a request that names no adapter."""
        return loaded_as(self._settings.default_adapter, self.commands.state) or self.commands.state

    @contextlib.asynccontextmanager
    async def generate(
        self,
        *requests: Request,
        one_response: bool = True,
        metered: bool = True,
        prepare: Callable[[], Awaitable[None]] | None = None,
    ) -> AsyncIterator[OutputStream]:
        """One stream for the choices of all the requests, in order.

        Raises InvalidRequest before anything is sent. Leaving the block aborts whatever has not finished.
        A batch that is not `one_response` may be of any size. `prepare` runs once the requests have passed their
        checks, and nothing else runs between its end and their sending.
        """
        began = self._meter.clock()
        admitted, aborts = await self._admit(requests, one_response, prepare)
        self.check_serving()
        if self.refusing:
            raise Unavailable("generation is paused, and takes no new requests until /resume or /wake_up")
        adapters = [adapter_for(request.adapter, self.commands.state, self._settings) for request in requests]
        stream = OutputStream([choice for one in admitted for choice in one.choices], began)
        messages = [one.numbered(next(self._ids), adapter) for one, adapter in zip(admitted, adapters, strict=True)]
        request_ids = [message.request for message in messages]
        for message, adapter, request in zip(messages, adapters, requests, strict=True):
            self.requests[message.request] = _Open(
                message, adapter, request.label, stream, len(message.seeds), request_ids, one_response, metered
            )
            stream.entries += message.params.n * sum(prompt_entries(message.params, len(p)) for p in message.prompts)
        self._verdicts[stream] = {one.request: asyncio.Future() for one in messages if one.grammar}
        self.streams.add(stream)
        self.open_choices += len(stream.choices)
        try:
            self._send([*messages])
            for labels in aborts:
                self._abort(request_ids, labels)
            yield stream
        finally:
            self.streams.remove(stream)
            self.open_choices -= len(stream.choices)
            self._release(request_ids)
            del self._verdicts[stream]

    async def until_compiled(self, stream: OutputStream) -> None:
        """Raises if one of the stream's grammars is refused. Only the scheduler can tell, and a status cannot wait."""
        for verdict in self._verdicts[stream].values():
            if error := await verdict:
                raise error

    def abort(self, labels: Container[str | None] | None) -> None:
        """Ends the requests with these labels, or all for None. Their readers get what there is, and then `abort`."""
        for aborts in self._aborts_meanwhile.values():
            aborts.append(labels)
        self._abort(list(self.requests), labels)

    async def pause(self, mode: PauseMode, abort: bool = False, refuse: bool = False) -> str:
        """Replaces any earlier pause. New requests wait for its end, unless it is to `refuse` them."""
        self.refusing = refuse
        if abort:
            self.abort(None)
        return await self.commands.run(Pause(mode))

    async def resume(self) -> str:
        self.refusing = False
        return await self.commands.run(Continue())

    async def drain(self) -> None:
        """Lets no request in, and waits for the open ones. Another call may resume, or halt those."""
        while not (self.requests and self.commands.state.halted):
            self.refusing = True
            if not self.requests:
                return
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
            if not self.refusing:
                raise InvalidRequest("another call ended this pause before the open requests had finished")
        self.refusing = False
        raise InvalidRequest("the open requests cannot finish, since the server is paused or asleep already", "mode")

    def flush_cache(self) -> bool:
        """False if requests may hold pages. The ring keeps its order, so no later request finds anything cached."""
        state = self.commands.state
        if vacant := not self.requests or state.paused == "retract" or state.released:
            self._send([FlushCache()])
        return vacant

    async def next_message(self) -> None:
        """Returns when anything more has come round the ring."""
        await self._heard.wait()
        self.check_serving()

    def check_serving(self) -> None:
        if outage := self.outage:
            raise Unavailable(outage)

    def receive(self, messages: Sequence[ToManager]) -> None:
        now = self._meter.clock()
        for message in messages:
            if isinstance(message, _OF_REQUEST):
                if (request := self.requests.get(message.request)) is None:
                    continue
                try:
                    if isinstance(message, Chunk):
                        self._deliver_chunk(message, request, now)
                    else:
                        self._deliver(message, request)
                except Exception as error:
                    failure = error if isinstance(error, RequestError) else RequestError(log_fault(error))
                    request.stream.fail(failure)
                    self._release(request.batch, failure)
            elif isinstance(message, Load):
                self._load = message
            elif isinstance(message, CommandResult):
                self.commands.receive(message)
        if messages:
            self._wake()

    def shut_down(self, reason: str) -> None:
        self._shut_down = reason
        for request in self.requests.values():
            request.stream.fail(Unavailable(reason))
            self._give_verdict(request, Unavailable(reason))
        self.requests.clear()
        self.commands.shut_down(reason)
        self._workers.shutdown(wait=False)
        self._wake()

    async def _admit(
        self, requests: Sequence[Request], one_response: bool, prepare: Callable[[], Awaitable[None]] | None
    ) -> tuple[list[Admitted], list[Container[str | None] | None]]:
        """Also returns the aborts that came in the meantime."""
        self.check_serving()
        aborts = self._aborts_meanwhile[key := object()] = []
        try:
            if is_quick(requests):
                admitted = self._admission.admit(requests, one_response)
            else:
                admitting = self._workers.submit(self._admission.admit, requests, one_response)
                admitted = await asyncio.wrap_future(admitting)
            if prepare:
                await prepare()
            return admitted, aborts
        finally:
            del self._aborts_meanwhile[key]

    def _deliver_chunk(self, chunk: Chunk, request: _Open, now: float) -> None:
        stream = request.stream
        stream.entries += stream.choices[chunk.choice].entries_in(chunk)
        if stream.entries > self._settings.max_response_entries and request.limited:
            self._settings.check("max_response_entries", stream.entries, RESPONSE_ENTRIES, "max_tokens")
        stream.put(chunk)
        if request.metered:
            self._meter.released(stream, chunk, now)
        if chunk.finish_reason:
            if isinstance(chunk.stop_reason, str):
                self._send([StopMatched(chunk.request, chunk.choice)])
            request.unfinished -= 1
            if request.unfinished == 0:
                del self.requests[chunk.request]

    def _deliver(self, message: Compiled | Prefilled | Failed, request: _Open) -> None:
        match message:
            case Compiled():
                self._give_verdict(request, None)
            case Prefilled():
                request.stream.put_prefilled(message)
                if request.metered:
                    self._meter.prefilled(request.stream, message)
            # A choice that a stop string has ended can only fail in tokens that nobody will see.
            case Failed() if not request.stream.choices[message.choice].finished:
                kind = InvalidRequest if message.by_request else Unavailable if message.unavailable else RequestError
                raise kind(message.reason, message.param)

    def _abort(self, request_ids: Iterable[int], labels: Container[str | None] | None) -> None:
        matching = [
            i for i in request_ids if i in self.requests and (labels is None or self.requests[i].label in labels)
        ]
        for request in map(self.requests.__getitem__, matching):
            request.stream.abort(request.message, origin_of(request.adapter, self.commands.state))
            self._meter.aborted(request.unfinished * request.metered)
        self._release(matching)

    def _release(self, request_ids: Iterable[int], error: RequestError | None = None) -> None:
        released = [self.requests.pop(request_id) for request_id in request_ids if request_id in self.requests]
        for request in released:
            self._give_verdict(request, error)
        self._send([Abort(request.message.request) for request in released])

    def _give_verdict(self, request: _Open, error: RequestError | None) -> None:
        verdict = self._verdicts[request.stream].get(request.message.request)
        if verdict and not verdict.done():
            verdict.set_result(error)

    def _wake(self) -> None:
        self._heard.set()
        self._heard.clear()
