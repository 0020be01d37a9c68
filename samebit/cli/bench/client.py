"""One run of a workload against one server. Work is counted from what came back, and a short answer is an error."""

import asyncio
import itertools
import time
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import aiohttp
import msgspec

from samebit.cli.bench.workloads import Body, Workload

_REQUEST_SECONDS = 1800
_Reply = TypeVar("_Reply")


class WrongAnswer(Exception):
    """A response that is not what the workload asked for."""


@dataclass(frozen=True, slots=True)
class Server:
    """A server under test, and its name in the report."""

    name: str
    url: str  # without /v1
    api_key: str | None = None


@dataclass(frozen=True, slots=True)
class Run:
    """One run's measurements.

    Times are in seconds. A response that is not streamed has its first token when it is whole, and no gaps.
    """

    tokens_per_second: float
    first_tokens: list[float]
    gaps: list[float]  # between the events of a stream, whether or not a server put several tokens in one
    lost_logprobs: int = 0  # of output tokens that did come


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float | None] = []
    content: list[msgspec.Raw] = []  # llama.cpp's are in a chat's shape


class _Choice(msgspec.Struct):
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int


class Event(msgspec.Struct):
    """The fields that are read of a streamed event, or of a whole response."""

    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: Annotated[list[_Model], msgspec.Meta(min_length=1)]


async def measure(server: Server, workload: Workload, bodies: list[Body]) -> Run:
    headers = {"Authorization": f"Bearer {server.api_key}"} if server.api_key else {}
    slots = asyncio.Semaphore(workload.concurrency)
    # A new connection each time, since some servers close theirs after a stream without saying so.
    connector = aiohttp.TCPConnector(force_close=True, limit=0)
    timeout = aiohttp.ClientTimeout(total=_REQUEST_SECONDS)
    async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout) as session:
        model = await _model_name(session, server.url)

        async def send(body: Body) -> tuple[int, int, list[float]]:
            async with slots:
                events, times = await _complete(session, server.url, body | {"model": model})
            return *count_tokens(body, events, workload.counts_prompts), times

        start = time.perf_counter()
        answers = await asyncio.gather(*map(send, bodies))
        seconds = time.perf_counter() - start
    return Run(
        sum(tokens for tokens, _, _ in answers) / seconds,
        [times[0] for *_, times in answers],
        [later - earlier for *_, times in answers for earlier, later in itertools.pairwise(times)],
        sum(lost for _, lost, _ in answers),
    )


def count_tokens(body: Body, events: list[Event], counts_prompts: bool) -> tuple[int, int]:
    """The work, and how many logprobs it lacks. Only `usage` says how many tokens a plain stream had."""
    prompts = body["prompt"] if isinstance(body["prompt"][0], list) else [body["prompt"]]
    parts, choices = [part for event in events for part in event.choices], len(prompts) * body.get("n", 1)
    expected: int = choices * body["max_tokens"]
    generated = next((event.usage.completion_tokens for event in reversed(events) if event.usage), "no usage")
    if generated != expected:
        raise WrongAnswer(f"expected {expected} output tokens and got {generated}")
    if (finished := sum(part.finish_reason == "length" for part in parts)) != choices:
        raise WrongAnswer(f"expected {choices} choices of full length and got {finished}")
    if "logprobs" not in body:
        return expected, 0
    echoed = prompts if body.get("echo") else []
    wanted = expected + sum(len(prompt) - 1 for prompt in echoed)  # a prompt's first token has none
    entries = (entry for p in parts if p.logprobs for entry in (*p.logprobs.token_logprobs, *p.logprobs.content))
    lost = wanted - sum(entry is not None for entry in entries)
    # Where they are not the work itself, some may be missing: llama.cpp drops several in a hundred.
    if not 0 <= lost <= (0 if counts_prompts else expected // 4):
        raise WrongAnswer(f"expected {wanted} logprobs and got {wanted - lost}")
    return sum(map(len, echoed)) if counts_prompts else expected, lost


async def _model_name(session: aiohttp.ClientSession, url: str) -> str:
    async with session.get(f"{url}/v1/models") as response:
        await _check(response)
        return _decode(await response.read(), _Models).data[0].id


async def _complete(session: aiohttp.ClientSession, url: str, body: Body) -> tuple[list[Event], list[float]]:
    """The events, and how long after the request each one with a choice came."""
    start, events, times = time.perf_counter(), [], []

    def add(data: bytes) -> None:
        events.append(event := _decode(data, Event))
        if event.error:
            raise WrongAnswer(f"an error: {data[:200]!r}")
        if event.choices:
            times.append(time.perf_counter() - start)

    async with session.post(f"{url}/v1/completions", json=body) as response:
        await _check(response)
        if body.get("stream"):
            async for line in response.content:
                if line.startswith(b"data:") and line[5:].strip() not in (b"", b"[DONE]"):
                    add(line[5:])
        else:
            add(await response.read())
    return events, times


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise WrongAnswer(f"status {response.status} from {response.url.path}: {(await response.read())[:200]!r}")


def _decode(data: bytes, into: type[_Reply]) -> _Reply:
    try:
        return msgspec.json.decode(data, type=into)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise WrongAnswer(f"{error}: {data[:200]!r}") from None
