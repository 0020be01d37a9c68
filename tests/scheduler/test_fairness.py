"""Neither large nor small requests starve, and priority goes first. All is counted in steps."""

import asyncio
import contextlib

import pytest

from samebit import SamplingParams
from samebit.llm.inputs import Translator
from samebit.protocol.grammar import Format, Grammar
from samebit.scheduler.batching.token_budget import TokenBudget

from support.client import CHAT, COMPLETIONS, GENERATE, TOKENS, until, whole
from support.requests import alone, answer, request, tokens
from support.scripted import Ring


@pytest.fixture
async def send():
    """Opens requests for the length of the test."""
    async with contextlib.AsyncExitStack() as stack:
        yield lambda ring, *requests: stack.enter_async_context(ring.manager.generate(*requests))


def steps_until(ring, condition, most=2000):
    for steps in range(most):
        if condition():
            return steps
        ring.step()
    raise AssertionError("it starved")


PROMPTS = [tokens(5, seed) for seed in range(100)]


@pytest.mark.parametrize(
    "large",
    [
        [request(*PROMPTS, max_tokens=40)],
        [request(PROMPTS[0], n=100, max_tokens=40)],
        [request(prompt, max_tokens=40) for prompt in PROMPTS],  # as /generate and LLM send a batch
    ],
    ids=["prompts", "n", "batch"],
)
@pytest.mark.parametrize("ahead", [5, 130])
async def test_a_small_request_does_not_wait_for_a_large_one(send, large, ahead):
    ring = Ring(max_running_requests=16)
    await send(ring, *large)
    ring.step(ahead)
    for _ in range(10):
        small = await send(ring, request(tokens(3), max_tokens=2))
        assert steps_until(ring, lambda: small.complete) == 2  # noqa: B023
    assert max(map(len, ring.runner.steps)) == 16


async def test_nor_do_small_requests_that_keep_overlapping(send):
    ring = Ring(max_running_requests=16)
    await send(ring, request(*PROMPTS, max_tokens=200))
    smalls = []
    for _ in range(100):
        smalls.append(await send(ring, request(tokens(3), max_tokens=3)))
        ring.step()
    assert all(small.complete for small in smalls[:-2])


async def test_a_request_that_could_not_fit_anyway_preempts_nobody(send):
    ring = Ring(pages=12)
    await send(ring, request(tokens(90), priority=-2, max_tokens=30))
    behind = await send(ring, request(tokens(20, 1), max_tokens=10))
    ring.step(2)
    await send(ring, request(tokens(100, 2), priority=-1))
    ring.step(8)
    assert behind.complete and not ring.manager.load.preemptions


async def test_a_fork_copies_its_grammar_only_for_choices_that_run(send):
    ring = Ring(max_running_requests=4)
    grammar = Grammar({"answer": Format("regex", "[a-z]{9}", "regex")})
    await send(ring, request(tokens(3), n=500, grammar=grammar, ignore_eos=False))
    ring.step(3)
    assert len(ring.workers.orders) == 4 + 1


async def test_a_large_request_finishes_in_a_flood_of_small_ones(send):
    ring = Ring(max_running_requests=4)
    large = await send(ring, request(*PROMPTS[:20], max_tokens=3))
    for _ in range(60):
        for _ in range(3):  # more than it can serve
            await send(ring, request(tokens(3), max_tokens=3))
        ring.step()
    assert large.complete and ring.manager.load.waiting > 50


async def test_a_second_large_request_shares_with_one_that_is_far_along(send):
    ring = Ring(max_running_requests=8)
    first = await send(ring, request(*PROMPTS, max_tokens=3))
    ring.step(20)
    before, second = first.completion_tokens, await send(ring, request(*PROMPTS, max_tokens=3))
    ring.step(12)
    assert (first.completion_tokens - before, second.completion_tokens) == pytest.approx((48, 48), abs=8)


async def test_a_prompt_that_needs_the_whole_pool_is_not_overtaken_for_ever(send):
    ring = Ring(pages=8)
    await send(ring, request(tokens(3), max_tokens=6))
    large = await send(ring, request(tokens(120), max_tokens=2))
    for seed in range(12):
        await send(ring, request(tokens(3, seed), max_tokens=6))
        ring.step()
    assert large.complete and not ring.manager.load.preemptions


async def test_a_short_prompt_does_not_wait_for_a_long_prefill(send):
    ring = Ring(chunked_prefill_size=20)
    await send(ring, request(tokens(400)))
    await send(ring, request(tokens(400, 1)))
    ring.step(2)
    await send(ring, request(tokens(14, 2), max_tokens=1))
    ring.step(4)
    assert ring.runner.steps == [[20], [20], [10, 10], [16, 4], [20], [20]]


async def test_lower_priority_values_go_first_and_equal_ones_in_order(send):
    ring, priorities = Ring(max_running_requests=1), [0, 5, -3, 0, -3]
    streams = [await send(ring, request(tokens(3), priority=priority, max_tokens=1)) for priority in priorities]
    order = []
    for _ in streams:
        ring.step()
        order += [number for number, stream in enumerate(streams) if stream.complete and number not in order]
    assert order == [2, 4, 0, 3, 1]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("scarce", "preemptions"), [({"max_running_requests": 1}, 0), ({"pages": 5}, 1)])
async def test_priority_takes_rows_and_pages_from_running_requests_and_changes_no_bit(
    send, scarce, preemptions, overlap
):
    ring, ordinary = Ring(**scarce, overlap=overlap), request(tokens(50), max_tokens=25)
    running = await send(ring, ordinary)
    ring.step(5)
    urgent = await send(ring, request(tokens(40, 1), priority=-1, max_tokens=3))
    assert steps_until(ring, lambda: urgent.complete) == 3 + 2 * overlap
    ring.drain()
    assert ring.manager.load.preemptions == preemptions
    assert answer(running, await running.whole()) == await alone(ordinary)


@pytest.mark.parametrize(
    ("route", "body", "sent"),
    [
        (COMPLETIONS, {"prompt": "a", "priority": 7}, [7]),
        (CHAT, {"messages": [{"role": "user", "content": "a"}], "priority": -7}, [-7]),
        (TOKENS, {"token_ids": [1], "sampling_params": {}, "priority": 7}, [7]),
        (GENERATE, {"text": ["a", "b"], "priority": [7, -2]}, [-7, 2]),
    ],
)
async def test_each_route_passes_priority_on_with_its_dialects_sign(ring, client, route, body, sent):
    ring.steps_per_turn = 0
    asking = asyncio.create_task(whole(client, route, **body))
    await until(lambda: ring.to_scheduler)
    assert [message.priority for message in ring.to_scheduler] == sent
    asking.cancel()


def test_the_python_engine_passes_it_on_too():
    assert Translator(None, "raw").call("a", SamplingParams(), "id", priority=7).request.priority == 7


class Counted(list):
    """Tokens that count how many of them are read."""

    reads = 0

    def __getitem__(self, where):
        found = super().__getitem__(where)
        self.reads += len(found) if isinstance(where, slice) else 1
        return found


@pytest.mark.parametrize("waits_for", ["pages", "pages, ahead of one that shares its prefix", "a prefill"])
async def test_a_waiting_request_costs_a_step_nothing_that_grows_with_its_length(send, waits_for):
    async def work_in_ten_steps(length):
        ring, prefix = Ring(pages=length // 16 + 20, chunked_prefill_size=16), tokens(length)
        await ring.run(request(prefix, prompt_logprobs=0))
        if waits_for == "a prefill":
            await send(ring, request(prefix + tokens(240, 1)))
            await send(ring, request(prefix + tokens(240, 1), priority=1))
            monkeypatch.setattr(TokenBudget, "has_room_for", lambda *_: True)  # or it would not even be looked up
        else:
            await send(ring, request(tokens(150, 1), max_tokens=30, priority=-2))
            await send(ring, request(prefix + tokens(3, 2), max_tokens=30)) if "ahead" in waits_for else None
            ring.step(12)
            await send(ring, request(prefix + tokens(250, 3), priority=-1))
        ring.step(2)
        [waiting], pool, holds = ring.scheduler.policy.waiting, ring.scheduler.kv_manager.pool, []
        assert len(waiting.match) >= length // 16
        waiting.tokens, hold = Counted(waiting.tokens), pool.hold
        pool.hold = lambda page: holds.append(page) or hold(page)
        ring.step(10)
        assert waiting in ring.scheduler.policy.waiting
        return waiting.tokens.reads, len(holds)

    with pytest.MonkeyPatch.context() as monkeypatch:
        short = await work_in_ten_steps(160)
    with pytest.MonkeyPatch.context() as monkeypatch:
        assert await work_in_ten_steps(1600) == short
