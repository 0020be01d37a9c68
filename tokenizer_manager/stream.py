"""The output of a request or a batch, from the ring to its reader. The whole response is the same chunks, merged."""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterable
from dataclasses import dataclass, field

from samebit.base.errors import RequestError
from samebit.base.generation import FinishReason, GenerationParams, TokenResult
from samebit.protocol.messages import AdapterInfo, Chunk, Generate, Prefilled, State, merge
from samebit.tokenizer_manager.entries import mask_entries, token_entries
from samebit.tokenizer_manager.route_log import RouteLog
from samebit.tokenizer_manager.tokenizer import Prompt

# In a thinned stream, a choice past its first tokens waits until it has grown by a share, but not for long.
_UNTHINNED_TOKENS = 256
_LEAST_GROWTH = 1 / 16
_LONGEST_HOLD = 1.0  # seconds


@dataclass(slots=True)
class Choice:
    """What a reader knows of one choice, apart from its chunks."""

    prompt: Prompt
    seed: int
    params: GenerationParams
    routes: RouteLog | None = None  # if they were asked for. They are whole once its last chunk has come
    resumed: tuple[int, ...] = ()  # the output that came with the request. Its chunks begin after that
    adapter: str | None = None
    prefilled: bool = False  # true before the choice's first chunk, and then the next four are set
    scores: tuple[TokenResult, ...] = ()  # of the prompt
    cached_tokens: int = 0
    weight_version: str = ""  # as in its last chunk, like the next
    fingerprint: str | None = None
    received: int = field(init=False)  # tokens, with those that it resumed from
    finish_reason: FinishReason | None = None
    last_token_at: float | None = None  # the meter's
    _token_entries: int = field(init=False)

    def __post_init__(self) -> None:
        self.received = len(self.resumed)
        self._token_entries = token_entries(self.params)

    def entries_in(self, chunk: Chunk) -> int:
        masks = mask_entries(chunk.results) if self.params.return_sampling_mask else 0
        return len(chunk.tokens) * self._token_entries + masks

    def drawn_before(self, position: int) -> int:
        """How many of the output's tokens before that position are this request's own."""
        return position - len(self.resumed)

    def begins_with(self, chunk: Chunk) -> bool:
        return chunk.start == len(self.resumed)

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def prompt_results(self) -> tuple[TokenResult, ...]:
        """Its scores, with the tokens before those too."""
        return (*map(TokenResult, self.prompt.tokens[: self.params.prompt_logprobs_start]), *self.scores)


class OutputStream:
    """The chunks that have come for one reader, who takes them as they arrive or all at the end."""

    def __init__(self, choices: list[Choice], began: float = 0) -> None:
        self.choices = choices
        self.began = began  # by the meter's clock, like the next
        self.first_token_at: float | None = None
        self.prompt_tokens = 0
        self.cached_tokens = 0
        # Tokens and alternatives so far, with each choice's prompt.
        self.entries = sum(len(choice.resumed) for choice in choices)
        self._unfinished = len(choices)
        self._backlog: dict[int, list[Chunk]] = {}
        self._streamed = False
        self._error: RequestError | None = None
        self._waiter: asyncio.Future[None] | None = None  # the reader's, while it waits

    @property
    def complete(self) -> bool:
        return self._unfinished == 0

    @property
    def completion_tokens(self) -> int:
        return sum(choice.drawn_before(choice.received) for choice in self.choices)

    @property
    def unread_tokens(self) -> int:
        """A whole response has none, since its reader does not want them yet."""
        return sum(chunks[-1].end - chunks[0].start for chunks in self._backlog.values()) if self._streamed else 0

    def put_prefilled(self, prefilled: Prefilled) -> None:
        """Only the prompt counts, though a resumed output was computed with it."""
        first = prefilled.first_choice
        length = len(self.choices[first].prompt.tokens)
        cached = min(prefilled.cached_tokens, length)
        for choice in self.choices[first : first + prefilled.choices]:
            choice.prefilled, choice.scores, choice.cached_tokens = True, prefilled.scores, cached
            choice.weight_version, choice.fingerprint = prefilled.weight_version, prefilled.fingerprint
            if choice.routes:
                choice.routes.add(b"" if choice.resumed else prefilled.routes)  # the reader has those rows
        self.prompt_tokens += length
        self.cached_tokens += cached

    def put(self, chunk: Chunk) -> None:
        """Raises if the chunk is not the next piece of its choice, so that a loss never looks like a short answer."""
        choice = self.choices[chunk.choice]
        follows = choice.prefilled and choice.finish_reason is None and chunk.start == choice.received
        if not follows or len(chunk.packed_results) != chunk.end - chunk.start:
            raise RequestError(
                f"internal error: choice {chunk.choice} got {len(chunk.packed_results)} tokens "
                f"for [{chunk.start}, {chunk.end}) after {choice.received}"
            )
        choice.received, choice.finish_reason = chunk.end, chunk.finish_reason
        choice.weight_version, choice.fingerprint = chunk.weight_version, chunk.fingerprint
        if choice.routes:
            choice.routes.add(chunk.routes)
        if chunk.finish_reason:
            self._unfinished -= 1
        self._backlog.setdefault(chunk.choice, []).append(chunk)
        if self._waiter and (self._streamed or not self._unfinished):
            self._wake()

    def abort(self, request: Generate, source: AdapterInfo | State) -> None:
        """Ends the request's choices where they stand. A prompt that was not computed yet has no logprobs."""
        params = request.params
        for number in range(request.first_choice, request.first_choice + len(request.seeds)):
            choice = self.choices[number]
            if not choice.prefilled:
                unscored = (
                    () if params.prompt_logprobs is None else choice.prompt.tokens[params.prompt_logprobs_start :]
                )
                scores = tuple(map(TokenResult, unscored))
                self.put_prefilled(
                    Prefilled(
                        request=request.request,
                        first_choice=number,
                        choices=params.n,
                        last_tokens=(),
                        cached_tokens=0,
                        scores=scores,
                        weight_version=source.weight_version,
                        fingerprint=source.system_fingerprint,
                    )
                )
            if not choice.finished:
                origin = choice.weight_version, choice.fingerprint
                self.put(Chunk.empty(request.request, number, choice.received, "abort", *origin))

    def fail(self, error: RequestError) -> None:
        self._error = error
        self._wake()

    async def updates(self, thinned: bool = False) -> AsyncIterator[list[Chunk]]:
        """Each time, all that has come since the last: one chunk per choice that advanced. Errors come after them.

        `thinned` is for a reader that sends all of a choice each time, so that its total stays about linear.
        """
        self._streamed = True
        loop, deadline = asyncio.get_running_loop(), None
        while True:
            due: Collection[int] = self._backlog
            if thinned:
                holds = self._error is None and (deadline is None or loop.time() < deadline)
                due = [*filter(self._is_due, due)] if holds else due
                deadline = None if len(due) == len(self._backlog) else deadline or loop.time() + _LONGEST_HOLD
            if due:
                yield self._take(due)
            elif self._ended():
                return
            elif deadline is None:
                await self._change(loop)
            else:
                await asyncio.wait([self._change(loop)], timeout=deadline - loop.time())

    async def whole(self) -> list[Chunk]:
        """One chunk per choice."""
        while not self._ended():
            await self._change(asyncio.get_running_loop())
        return self._take(self._backlog)

    def _change(self, loop: asyncio.AbstractEventLoop) -> asyncio.Future[None]:
        """A bare future, since a stream waits once for each token, and an Event costs twice as much."""
        self._waiter = loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.cancelled():
            waiter.set_result(None)

    def _ended(self) -> bool:
        if self._error is not None:
            raise self._error
        return self._unfinished == 0

    def _take(self, choices: Iterable[int]) -> list[Chunk]:
        return [merge(self._backlog.pop(choice)) for choice in sorted(choices)]

    def _is_due(self, choice: int) -> bool:
        first, last = self._backlog[choice][0], self._backlog[choice][-1]
        sent, waiting = self.choices[choice].drawn_before(first.start), last.end - first.start
        return last.finish_reason is not None or sent < _UNTHINNED_TOKENS or waiting >= sent * _LEAST_GROWTH
