"""The promise, through the real three processes. Every comparison is `==` on whole choices.

The fastest C++ kernels serve SmolLM2, and a small model with its heads. tests/kernels holds the others to their bits.
The Triton kernels serve random weights: on a GPU in the shapes of real models, and under the interpreter, which takes a
third of a second for a step, in a tiny shape and for fewer tokens.
"""

import asyncio
import contextlib
import random
from dataclasses import dataclass

import pytest
from shapes import TINY, write_shape

from support.client import metrics, streamed, until_metric, whole
from support.models import BUILDS, PASSAGE, SMOL
from support.server import launch

COMMON = {"seed": 7, "logprobs": 3, "echo": True, "return_token_ids": True, "ignore_eos": True}
PENALISED = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.2, "logprobs_mode": "processed"}
PENALISED |= {"temperature": 0.8, "top_p": 0.9, "top_k": 50}
SMALL = TINY | {"hidden_size": 198, "intermediate_size": 500, "head_dim": 64}
SMALL |= {"num_attention_heads": 9, "num_key_value_heads": 3}


@dataclass
class Subject:
    model: str
    flags: list
    probes: list  # a rollout, several penalised choices, one that ends on a stop string, and a long prompt
    tiny_pool: int
    crowd: int = 32
    slow_steps: bool = False


def ids(count, seed):
    return random.Random(seed).choices(range(256, 1100), k=count)


def real(build):
    counting = "Count with me, and keep on counting: 1, 2, 3, 4, 5, 6,"
    probes = [
        {"prompt": PASSAGE[:150], "max_tokens": 53},
        PENALISED | {"prompt": PASSAGE[:90], "n": 4, "max_tokens": 40},
        {"prompt": counting, "temperature": 0, "stop": ", 9"},
        {"prompt": random.Random(0).choices(range(1000, 40000), k=530), "max_tokens": 4},
    ]
    return Subject(SMOL, ["--kernels", build], [COMMON | probe for probe in probes], tiny_pool=112)


def made_up(folder, kernels, outputs, **changes):
    probes = [
        {"prompt": ids(27, 1), "max_tokens": outputs},
        PENALISED | {"prompt": ids(29, 2), "n": 2, "max_tokens": outputs},
        {"prompt": ids(17, 3), "temperature": 0, "min_tokens": 3, "stop": " w", "logit_bias": {300: 5}},
        {"prompt": ids(530, 4), "max_tokens": 4, "logprobs": 0},
    ]
    flags = ["--kernels", kernels, "--load-format", "dummy", "--max-total-tokens", 2**17, "--context-length", 4096]
    return Subject(folder, flags, [COMMON | probe for probe in probes], tiny_pool=29 + outputs + 32, **changes)


@pytest.fixture(
    scope="module",
    params=[
        BUILDS[0],
        pytest.param("SmolLM2", marks=pytest.mark.slow),
        pytest.param("interpreter", marks=pytest.mark.slow),
        *(pytest.param(shape, marks=pytest.mark.gpu) for shape in ("Qwen3-0.6B", "Llama-3.1-8B")),
    ],
)
def subject(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    if request.param == "SmolLM2":
        return real(BUILDS[0])
    if request.param in BUILDS:
        return made_up(write_shape("Llama-3.1-8B", folder, **SMALL), request.param, outputs=53)
    if request.param == "interpreter":
        return made_up(write_shape("Qwen3-0.6B", folder, **TINY), "triton", outputs=9, crowd=8, slow_steps=True)
    # Four layers, since a start for each test adds up.
    return made_up(write_shape(request.param, folder, num_hidden_layers=4), "triton", outputs=53)


@contextlib.asynccontextmanager
async def serving(subject, *flags):
    with launch(subject.model, *subject.flags, "--threads", 2, *flags) as server:
        async with server.client() as client:
            yield client


@pytest.fixture(scope="module")
def server(subject):
    with launch(subject.model, *subject.flags, "--threads", 2, "--chunked-prefill-size", 512) as server:
        assert f"bfloat16, {subject.flags[1]}, " in server.ready_line
        yield server


@pytest.fixture
async def client(server):
    async with server.client() as client:
        yield client


@pytest.fixture(scope="module")
def expected(subject, server):
    """Each probe's choices: alone, cold, whole."""

    async def ask_each():
        async with server.client() as client:
            return await one_by_one(client, subject.probes)

    answers = asyncio.run(ask_each())
    assert cached_tokens(answers) == [0] * len(answers)
    assert answers[2]["choices"][0]["stop_reason"] == subject.probes[2]["stop"]
    return choices(answers)


def choices(answers):
    return [answer["choices"] for answer in answers]


def cached_tokens(answers):
    return [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers]


async def one_by_one(client, probes):
    return [await whole(client, **probe, cache_salt=f"cold {number}") for number, probe in enumerate(probes)]


async def together(client, probes, ask=whole, **extra):
    return await asyncio.gather(*(ask(client, **probe, **extra) for probe in probes))


async def in_order(client, probes):
    """Together too, but all are in the queue before the first step, and as they are listed."""
    await whole(client, "/pause_generation")
    asking, waiting = [], 0
    for probe in probes:
        asking.append(asyncio.create_task(whole(client, **probe)))
        waiting += probe.get("n", 1)
        await until_metric(client, "vllm:num_requests_waiting", waiting)
    await whole(client, "/continue_generation")
    return await asyncio.gather(*asking)


async def test_in_a_crowd(subject, client, expected):
    others = [
        asyncio.create_task(
            whole(client, prompt=list(range(900 + i, 902 + i + i % 5)), max_tokens=4000, ignore_eos=True)
        )
        for i in range(subject.crowd)
    ]
    await until_metric(client, "vllm:num_requests_running", subject.crowd)
    answers = await together(client, subject.probes, cache_salt="crowded")
    assert not any(other.done() for other in others)
    for other in others:
        other.cancel()
    await until_metric(client, "vllm:num_requests_running", 0)
    assert choices(answers) == expected


async def test_cached(subject, client, expected):
    answers = await one_by_one(client, subject.probes)
    assert all(cached_tokens(answers)) and cached_tokens(answers)[-1] == 527
    assert choices(answers) == expected


async def test_streamed(subject, client, expected):
    assert choices(await together(client, subject.probes, ask=streamed, cache_salt="streamed")) == expected


@pytest.mark.parametrize(
    "flags",
    [
        "--chunked-prefill-size 1",
        "--chunked-prefill-size 7",
        "--threads 1 --disable-cuda-graph --disable-overlap-schedule",
    ],
)
async def test_other_chunks_threads_and_launches(subject, expected, flags):
    # A step for each token of the long prompt would take the interpreter ten minutes.
    count = 3 if subject.slow_steps and flags == "--chunked-prefill-size 1" else 4
    async with serving(subject, *flags.split()) as client:
        assert choices(await together(client, subject.probes[:count])) == expected[:count]


@pytest.mark.parametrize("flags", ["", "--disable-radix-cache"])
async def test_preempted_in_a_tiny_pool(subject, expected, flags):
    async with serving(subject, "--max-total-tokens", subject.tiny_pool, *flags.split()) as client:
        assert choices(await in_order(client, subject.probes[:3])) == expected[:3]  # in some orders they would all fit
        assert (await metrics(client))["vllm:num_preemptions_total"].value >= 2


async def test_rescored_as_a_prompt_with_the_cache_off(subject, expected):
    async with serving(subject, "--disable-radix-cache") as client:
        for number in 0, 3:
            [sampled] = expected[number]
            everything = sampled["prompt_token_ids"] + sampled["token_ids"]
            answer = await whole(client, **subject.probes[number] | {"prompt": everything, "max_tokens": 0})
            assert cached_tokens([answer]) == [0]
            for name in "tokens", "token_logprobs", "top_logprobs":
                assert answer["choices"][0]["logprobs"][name] == sampled["logprobs"][name]


async def test_a_rollout_that_is_cut_and_sent_again_goes_on_identically(subject, client, expected):
    [uncut], rollout = expected[0], subject.probes[0]
    cut = 2 * rollout["max_tokens"] // 5
    again = {"prompt": uncut["prompt_token_ids"] + uncut["token_ids"][:cut], "max_tokens": rollout["max_tokens"] - cut}
    [rest] = (await whole(client, **rollout | again, cache_salt="cut"))["choices"]
    assert rest["token_ids"] == uncut["token_ids"][cut:]
    for name in "token_logprobs", "top_logprobs":
        assert rest["logprobs"][name] == uncut["logprobs"][name]
