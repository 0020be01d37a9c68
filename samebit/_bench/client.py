"""One run of a workload against one server. Work is counted from what came back, and a short answer is an error."""

import asyncio
import itertools
import time
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from samebit._bench.workloads import Body, Workload

_REQUEST_SECONDS = 1800


class WrongAnswer(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Server:
    name: str
    url: str  # without /v1
    api_key: str | None = None


@dataclass(frozen=True, slots=True)
class Run:
    """Times are in seconds. A response that is not streamed has its first token when it is whole, and no gaps."""

    tokens_per_second: float
    first_tokens: list[float]
    gaps: list[float]  # between the events of a stream, whether or not a server put several tokens in one
    lost_logprobs: int = 0  # of output tokens that did come


async def measure(server: Server, workload: Workload, bodies: list[Body]) -> Run:
    headers = {"Authorization": f"Bearer {server.api_key}"} if server.api_key else {}
    slots = asyncio.Semaphore(workload.concurrency)
    # A new connection each time, since some servers close theirs after a stream without saying so.
    connector, timeout = aiohttp.TCPConnector(force_close=True), aiohttp.ClientTimeout(total=_REQUEST_SECONDS)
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


def count_tokens(body: Body, events: list[Body], counts_prompts: bool) -> tuple[int, int]:
    """The work, and how many logprobs it lacks. `events` is the one response, or a stream's events."""
    prompts = body["prompt"] if isinstance(body["prompt"][0], list) else [body["prompt"]]
    expected: int = len(prompts) * body.get("n", 1) * body["max_tokens"]
    generated = (events[-1].get("usage") or {}).get("completion_tokens")
    if generated != expected:
        raise WrongAnswer(f"expected {expected} output tokens and got {generated}")
    if "logprobs" not in body:
        return expected, 0
    prompt_tokens = sum(map(len, prompts)) if body.get("echo") else 0
    logprobs = [choice.get("logprobs") or {} for event in events for choice in event["choices"]]
    scored = sum(len(entry.get("token_logprobs") or entry.get("content") or ()) for entry in logprobs)
    lost = prompt_tokens + expected - scored
    # Where they are not the work itself, a few may be missing: llama.cpp drops about one in a hundred.
    if not 0 <= lost <= (0 if counts_prompts else expected // 20):
        raise WrongAnswer(f"expected {prompt_tokens + expected} logprobs and got {scored}")
    return prompt_tokens if counts_prompts else expected, lost


async def _model_name(session: aiohttp.ClientSession, url: str) -> str:
    async with session.get(f"{url}/v1/models") as response:
        await _check(response)
        match _decode(await response.read()):
            case {"data": [{"id": str(name)}, *_]}:
                return name
    raise WrongAnswer("/v1/models lists no model")


async def _complete(session: aiohttp.ClientSession, url: str, body: Body) -> tuple[list[Body], list[float]]:
    """The events, and how long after the request each one with a choice came."""
    start, events, times = time.perf_counter(), [], []

    def add(data: bytes) -> None:
        events.append(_decode(data))
        if events[-1].get("choices"):
            times.append(time.perf_counter() - start)

    async with session.post(f"{url}/v1/completions", json=body) as response:
        await _check(response)
        if body.get("stream"):
            async for line in response.content:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    add(line[5:])
        else:
            add(await response.read())
    if not times:
        raise WrongAnswer("the answer has no choices")
    return events, times


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise WrongAnswer(f"status {response.status} from {response.url.path}: {(await response.read())[:200]!r}")


def _decode(data: bytes) -> Body:
    try:
        value = msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError):
        raise WrongAnswer(f"not a JSON object: {data[:200]!r}") from None
    if value.get("error"):
        raise WrongAnswer(f"an error: {data[:200]!r}")
    return value
