"""The promise, on the real model through the real three processes. Every comparison is `==` on whole choices."""

import asyncio
import contextlib
import random

import pytest

from support.client import metrics, streamed, until_metric, whole
from support.models import PASSAGE, REAL_MODEL_BUILDS, SMOL
from support.server import launch

COMMON = {"seed": 7, "logprobs": 3, "echo": True, "return_token_ids": True, "ignore_eos": True}
PENALISED = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.2, "logprobs_mode": "processed"}
ROLLOUT = COMMON | {"prompt": PASSAGE[:150], "max_tokens": 53}
SHORT = [
    ROLLOUT,
    COMMON
    | PENALISED
    | {"prompt": PASSAGE[:90], "n": 4, "max_tokens": 40, "temperature": 0.8, "top_p": 0.9, "top_k": 50},
    COMMON | {"prompt": "Count with me, and keep on counting: 1, 2, 3, 4, 5, 6,", "temperature": 0, "stop": ", 9"},
]
LONG = COMMON | {"prompt": random.Random(0).choices(range(1000, 40000), k=530), "max_tokens": 4}
PROBES = [*SHORT, LONG]


@pytest.fixture(scope="module", params=REAL_MODEL_BUILDS)
def build(request):
    return request.param


@contextlib.asynccontextmanager
async def serving(build, *flags):
    with launch(SMOL, "--kernels", build, "--threads", 2, *flags) as server:
        async with server.client() as client:
            yield client


@pytest.fixture(scope="module")
def server(build):
    with launch(SMOL, "--kernels", build, "--threads", 2, "--chunked-prefill-size", 512) as server:
        assert f"bfloat16, {build}, threads: 2" in server.ready_line
        yield server


@pytest.fixture
async def client(server):
    async with server.client() as client:
        yield client


@pytest.fixture(scope="module")
def expected(server):
    """Each probe's choices: alone, cold, whole."""

    async def ask_each():
        async with server.client() as client:
            return [await whole(client, **probe, cache_salt=f"cold {number}") for number, probe in enumerate(PROBES)]

    answers = asyncio.run(ask_each())
    assert cached_tokens(answers) == [0] * len(PROBES)
    assert answers[2]["choices"][0]["stop_reason"] == ", 9"
    return choices(answers)


def choices(answers):
    return [answer["choices"] for answer in answers]


def cached_tokens(answers):
    return [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers]


async def together(client, probes=PROBES, ask=whole, **extra):
    return await asyncio.gather(*(ask(client, **probe, **extra) for probe in probes))


async def test_among_32_others(client, expected):
    others = [
        asyncio.create_task(
            whole(client, prompt=list(range(900 + i, 902 + i + i % 5)), max_tokens=4000, ignore_eos=True)
        )
        for i in range(32)
    ]
    await until_metric(client, "vllm:num_requests_running", 32)
    answers = await together(client, cache_salt="crowded")
    assert not any(other.done() for other in others)
    for other in others:
        other.cancel()
    await until_metric(client, "vllm:num_requests_running", 0)
    assert choices(answers) == expected


async def test_cached(client, expected):
    answers = [await whole(client, **probe, cache_salt=f"cold {number}") for number, probe in enumerate(PROBES)]
    assert all(cached_tokens(answers)) and cached_tokens(answers)[-1] == 527
    assert choices(answers) == expected


async def test_streamed(client, expected):
    assert choices(await together(client, ask=streamed, cache_salt="streamed")) == expected


@pytest.mark.parametrize("flags", ["--chunked-prefill-size 1", "--chunked-prefill-size 7", "--threads 1"])
async def test_other_chunks_and_threads(build, expected, flags):
    async with serving(build, *flags.split()) as client:
        assert choices(await together(client)) == expected


@pytest.mark.parametrize("flags", ["", "--disable-radix-cache"])
async def test_preempted_in_a_tiny_pool(build, expected, flags):
    async with serving(build, "--max-total-tokens", 112, *flags.split()) as client:
        assert choices(await together(client, SHORT)) == expected[: len(SHORT)]
        assert (await metrics(client))["vllm:num_preemptions_total"].value >= 2


async def test_rescored_as_a_prompt_with_the_cache_off(build, expected):
    async with serving(build, "--disable-radix-cache") as client:
        for [sampled] in expected[0], expected[3]:
            everything = sampled["prompt_token_ids"] + sampled["token_ids"]
            answer = await whole(client, **COMMON, prompt=everything, max_tokens=0)
            assert cached_tokens([answer]) == [0]
            for name in "tokens", "token_logprobs", "top_logprobs":
                assert answer["choices"][0]["logprobs"][name] == sampled["logprobs"][name]


async def test_a_rollout_that_is_cut_and_sent_again_goes_on_identically(client, expected):
    [uncut] = expected[0]
    prompt = uncut["prompt_token_ids"] + uncut["token_ids"][:21]
    [rest] = (await whole(client, **ROLLOUT | {"prompt": prompt, "max_tokens": 32}, cache_salt="cut"))["choices"]
    assert rest["token_ids"] == uncut["token_ids"][21:]
    for name in "token_logprobs", "top_logprobs":
        assert rest["logprobs"][name] == uncut["logprobs"][name]
