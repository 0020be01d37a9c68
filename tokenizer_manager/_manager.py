"""The tokenizer manager, with no sockets: admits requests, and hands what comes back to their streams."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Iterable

from samebit._errors import InvalidRequest, RequestError, Unavailable
from samebit._messages import (
    Abort,
    Chunk,
    Failed,
    Generate,
    Load,
    Prefilled,
    Ready,
    StopMatched,
    ToManager,
    ToScheduler,
)
from samebit._model_config import ModelConfig
from samebit.tokenizer_manager._request import Request, check_token_ids, checked_params
from samebit.tokenizer_manager._seeds import choice_seeds
from samebit.tokenizer_manager._stream import Choice, OutputStream
from samebit.tokenizer_manager._tokenizer import Prompt, Tokenizer

_INLINE_PROMPT_SIZE = 4096  # characters or ids; less than this is prepared sooner than a thread is woken


class TokenizerManager:
    def __init__(
        self, config: ModelConfig, tokenizer: Tokenizer, ready: Ready, send: Callable[[list[ToScheduler]], None]
    ) -> None:
        self.config = config
        self.ready = ready
        self.load = Load()
        self.max_length = min(config.context_length, ready.kv_pages * ready.page_size)  # of a prompt plus its output
        self.labels = tokenizer.vocabulary.labels(config.vocab_size)
        self.streams: dict[int, OutputStream] = {}
        self._tokenizer = tokenizer
        self._send = send
        self._ids = itertools.count()
        self._shut_down: str | None = None
        eos = {*config.eos_token_ids, tokenizer.eos_token_id}
        self._eos = {token for token in eos if token is not None and 0 <= token < config.vocab_size}

    @contextlib.asynccontextmanager
    async def generate(self, request: Request) -> AsyncIterator[OutputStream]:
        """Raises InvalidRequest before anything is sent. Leaving the block aborts whatever has not finished."""
        params = checked_params(request, self.config.vocab_size)
        small = sum(map(len, request.prompts)) <= _INLINE_PROMPT_SIZE
        prompts = self._prepare(request) if small else await asyncio.to_thread(self._prepare, request)
        if self._shut_down is not None:
            raise Unavailable(self._shut_down)

        request_id = next(self._ids)
        end_tokens = tuple(sorted({*params.stop_token_ids, *(() if params.ignore_eos else self._eos)}))
        choices = [Choice(prompt, seed) for prompt in prompts for seed in choice_seeds(params.seed, params.n)]
        tokens, seeds = tuple(prompt.tokens for prompt in prompts), tuple(choice.seed for choice in choices)
        self.streams[request_id] = stream = OutputStream(choices)
        try:
            self._send([Generate(request_id, tokens, params, seeds, end_tokens, request.cache_salt)])
            yield stream
        finally:
            self._release(request_id)

    def receive(self, messages: Iterable[ToManager]) -> None:
        for message in messages:
            if isinstance(message, Load):
                self.load = message
            elif isinstance(message, Chunk | Prefilled | Failed) and (stream := self.streams.get(message.request)):
                try:
                    self._deliver(message, stream)
                except RequestError as error:
                    stream.fail(error)
                    self._release(message.request)

    def shut_down(self, reason: str) -> None:
        self._shut_down = reason
        for stream in self.streams.values():
            stream.fail(Unavailable(reason))
        self.streams.clear()

    def _deliver(self, message: Chunk | Prefilled | Failed, stream: OutputStream) -> None:
        match message:
            case Chunk():
                stream.put(message)
                if isinstance(message.stop_reason, str):
                    self._send([StopMatched(message.request, message.choice)])
                if stream.complete:
                    self._release(message.request)
            case Prefilled():
                stream.put_prefilled(message)
            # A choice that a stop string has ended can only fail in tokens that nobody will see.
            case Failed() if not stream.choices[message.choice].finished:
                raise RequestError(message.reason)

    def _release(self, request_id: int) -> None:
        stream = self.streams.pop(request_id, None)
        if stream is not None and not stream.complete:
            self._send([Abort(request_id)])

    def _prepare(self, request: Request) -> list[Prompt]:
        return [self._prepare_one(source, request) for source in request.prompts]

    def _prepare_one(self, source: str | tuple[int, ...], request: Request) -> Prompt:
        context = self.config.context_length
        if not isinstance(source, str):
            prompt = Prompt(source)
        elif len(source) > context * self._tokenizer.vocabulary.longest_piece:  # not worth tokenizing
            raise InvalidRequest(f"a prompt of {len(source)} characters cannot fit the context of {context}", "prompt")
        else:
            prompt = self._tokenizer.encode(source, request.add_special_tokens, request.echo)

        length, max_tokens = len(prompt.tokens), request.params.max_tokens
        if length == 0:
            raise InvalidRequest("a prompt is empty; it needs at least one token", "prompt")
        if length + max_tokens > self.max_length:
            limit = "context length" if self.max_length == context else "KV pool (--max-total-tokens)"
            raise InvalidRequest(
                f"the prompt's {length} tokens plus max_tokens of {max_tokens} exceed the {limit} of {self.max_length}",
                "prompt" if length > self.max_length else "max_tokens",
            )
        check_token_ids("prompt", prompt.tokens, self.config.vocab_size)
        return self._tokenizer.decode(source) if request.echo and not isinstance(source, str) else prompt
