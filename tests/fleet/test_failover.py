"""Replicas that die or drain under open requests, on the scripted model. Each test forces its moment."""

import asyncio
import contextlib

import pytest

from samebit.base.errors import RequestError, Unavailable
from samebit.protocol.commands import Continue, Pause, UnloadAdapter
from samebit.protocol.grammar import Format, Grammar
from samebit.protocol.messages import Failed

from support.adapters import load_scripted
from support.client import COMPLETIONS, metrics, whole
from support.requests import alone, answer, command, made_by, request, tokens, weights
from support.scripted_fleet import ScriptedFleet

REGEX = {"grammar": Grammar({"answer": Format("regex", "[a-z€]{9,14}", "regex")}), "ignore_eos": False}
KINDS = {
    "penalties": {"n": 3, "frequency_penalty": 1.5, "repetition_penalty": 1.3, "top_k": 4, "prompt_logprobs": 1},
    "regex": REGEX | {"n": 2},
    "stop string": {"n": 3, "allowed_token_ids": (97, 98), "stop": ("abba",), "min_tokens": 3},
    "adapter": {"adapter": "1", "return_routed_experts": True},
    "scores alone": {"max_tokens": 0, "prompt_logprobs": 2},
}
POISON = (255, 254, 253)


@contextlib.asynccontextmanager
async def opened(ring, *requests):
    """Yields their streams."""
    async with contextlib.AsyncExitStack() as stack:
        yield [await stack.enter_async_context(ring.manager.generate(one)) for one in requests]


async def outcome(stream):
    try:
        return answer(stream, await asyncio.wait_for(stream.whole(), 5))
    except RequestError as error:
        return error


@pytest.mark.parametrize("modes", [("mixed", "mixed"), ("prefill", "decode")], ids="-".join)
@pytest.mark.parametrize("kind", KINDS)
async def test_a_kill_after_any_step_changes_no_bit(kind, modes):
    """What the victim has computed in its last step never arrives."""
    sent = request(tokens(50), tokens(7, 1), **{"max_tokens": 14} | KINDS[kind])
    expected, moved = await alone(sent), 0
    options = {"enable_lora": True, "enable_return_routed_experts": True, "chunked_prefill_size": 16}
    ring = ScriptedFleet(*modes, states=24, **options)
    await command(ring, load_scripted("1", 1))
    for steps in range(100):
        assert ring.manager.flush_cache()
        async with opened(ring, sent) as [stream]:
            ring.step(steps)
            if stream.complete:
                break
            victim = [*ring.working(), *ring.replicas.values()][0 if steps % 3 else len(ring.working()) - 1]
            victim.step_scheduler()
            ring.kill(victim)
            ring.drain()
            assert await outcome(stream) == expected, steps
        ring.start(victim.mode)
        ring.drain()
        ring.assert_empty()
        moved = ring.fleet.dispatcher.moved_choices
    assert steps > 3 and moved > steps / 2


async def test_a_drain_moves_its_work_at_once_and_the_last_replica_stays_for_its_own(ring):
    sent = request(tokens(20), n=2, max_tokens=30)
    async with opened(ring, sent) as [stream]:
        for _ in range(2):
            ring.step(5)
            [replica] = ring.working()
            ring.fleet.drain(replica.member)
            assert replica.member.phase == "gone"
        ring.step(5)
        [last] = ring.working()
        ring.fleet.drain(last.member)
        ring.step(5)
        assert last.member.phase == "serving" and not stream.complete
        ring.drain()
        assert await outcome(stream) == await alone(sent)
    assert (last.member.phase, ring.fleet.losses, ring.fleet.dispatcher.moved_choices) == ("gone", 0, 4)


async def test_with_no_replica_left_requests_get_a_503_until_one_joins(ring, client):
    async with opened(ring, request(tokens(9), max_tokens=999)) as [stream]:
        for replica in list(ring.replicas.values()):
            ring.kill(replica)
        error = await outcome(stream)
    assert (
        isinstance(error, Unavailable)
        and str(error) == "no replica is serving: replica 2 was the last, and it was killed"
    )
    for path in "/ready", "/health", "/health_generate":
        assert (await client.get(path)).status == 503
    for path in COMPLETIONS, "/pause_generation":
        assert (await client.post(path, json={"prompt": "a"} if path == COMPLETIONS else {})).status == 503
    seen = await metrics(client)
    assert (seen["samebit:ready"].value, seen["samebit:replica_losses_total"].value) == (0, 3)
    ring.start()
    ring.drain()
    assert (await client.get("/ready")).status == 200 and await whole(client, prompt="a")


def strikes_at_once(span):
    return span.start == 0 and tuple(span.tokens[:3]) == POISON


def strikes_late(span):
    return span.start <= 150 < span.start + len(span.tokens)


@pytest.mark.parametrize(("is_fatal", "others"), [(strikes_at_once, 9), (strikes_late, 0)])
async def test_a_request_that_has_killed_two_replicas_fails_and_no_other_does(is_fatal, others):
    ring = ScriptedFleet(*["mixed"] * 4, chunked_prefill_size=16)
    for replica in ring.replicas.values():
        replica.crash_on(is_fatal)
    innocent = [request(tokens(30, seed), n=2, max_tokens=60) for seed in range(others)]
    async with opened(ring, *innocent[:6]) as streaming:
        ring.step(12)
        async with opened(ring, request(POISON + tokens(120), max_tokens=60), *innocent[6:]) as [poison, *new]:
            ring.drain()
            error = await outcome(poison)
            assert [await outcome(stream) for stream in streaming + new] == [await alone(one) for one in innocent]
    assert (error.status, ring.crashes) == (500, 2) and "two replicas have died" in str(error)
    ring.assert_empty()


async def test_one_that_strikes_late_beside_other_streams_is_found_at_the_third_death():
    ring = ScriptedFleet(*["mixed"] * 4)
    for replica in ring.replicas.values():
        replica.crash_on(strikes_late)
    innocent = [request(tokens(9, seed), max_tokens=90) for seed in range(60)]
    async with opened(ring, request(tokens(140), max_tokens=60), *innocent) as [poison, *streams]:
        ring.drain()
        assert "two replicas have died" in str(await outcome(poison)) and ring.crashes == 3
        assert [await outcome(stream) for stream in streams] == [await alone(one) for one in innocent]


async def test_replicas_that_die_together_are_one_death(ring):
    """The second is noticed only after the first one's work could have gone to it."""
    sent = request(tokens(40))
    async with opened(ring, sent) as [stream]:
        ring.step()
        first, second, _ = ring.replicas.values()
        assert ring.working() == [first]
        ring.kill(second, noticed=False)
        ring.kill(first)
        ring.step()
        ring.fleet.lose(second.member, "it was killed")
        ring.drain()
        assert await outcome(stream) == await alone(sent)


async def test_a_frozen_replica_does_not_hold_up_the_work_of_a_dead_one(ring):
    sent = request(tokens(9), max_tokens=20)
    async with opened(ring, sent) as [stream]:
        ring.step(5)
        first, second, _ = ring.replicas.values()
        second.is_frozen = True
        ring.kill(first)
        for _ in range(2):
            ring.fleet.tick()
        ring.drain()
        assert await outcome(stream) == await alone(sent)


@pytest.mark.parametrize("sent", [request(tokens(9), max_tokens=200), request(*[tokens(3)] * 900, max_tokens=1)])
async def test_a_long_request_outlives_any_number_of_deaths_that_are_far_apart(sent):
    ring = ScriptedFleet("mixed", max_running_requests=8)
    async with opened(ring, sent) as [stream]:
        for _ in range(2):
            ring.step(3)
            [victim] = ring.working()
            late = ring.start()
            while late.member.phase == "joining":
                ring.step()
            ring.kill(victim)
            ring.step(35)
        assert not stream.complete
        ring.drain()
        assert await outcome(stream) == await alone(sent)


async def test_a_moved_stream_goes_ahead_of_its_new_replicas_queue():
    ring = ScriptedFleet("mixed", "mixed", max_running_requests=1)
    async with opened(ring, *(request(tokens(5, seed), max_tokens=500) for seed in range(4))) as streams:
        ring.step(5)
        ring.kill(ring.replicas["0"])
        before = streams[0].completion_tokens
        ring.step(9)
        assert streams[0].completion_tokens > before > 0


async def test_a_fault_that_is_not_the_requests_own_gets_one_more_try(ring):
    sent = request(tokens(9), max_tokens=20)
    for faults, is_served in (1, True), (2, False):
        async with opened(ring, sent) as [stream]:
            for _ in range(faults):
                ring.step(4)
                [replica] = ring.working()
                [number] = replica.scheduler.requests
                ring.fleet.receive(replica.member, [Failed(number, 0, "the grammar's process was killed")])
            ring.drain()
            got = await outcome(stream)
        assert got == await alone(sent) if is_served else got.status == 500


@pytest.mark.parametrize("change", [load_scripted("1", 2), UnloadAdapter("1")], ids=["replaced", "unloaded"])
async def test_a_moved_request_keeps_its_adapter_even_on_a_replica_that_joined_later(ring, change):
    await command(ring, load_scripted("1", 1))
    sent, first = request(tokens(9), max_tokens=150, adapter="1"), list(ring.replicas.values())
    async with opened(ring, sent) as [stream]:
        ring.step(3)
        await command(ring, change)
        late = ring.start()
        ring.step(20)
        for replica in first:
            ring.fleet.drain(replica.member)
        ring.step(3)
        assert ring.working() == [late]
        ring.drain()
        assert await outcome(stream) == await alone(sent)


async def test_a_choice_that_is_moved_across_an_update_names_both_weights_and_no_fingerprint(ring):
    async with opened(ring, request(tokens(9), max_tokens=20)) as [stream]:
        ring.step(4)
        await command(ring, Pause("retract"))
        cut = stream.completion_tokens
        await command(ring, weights(1))
        ring.kill(*ring.working())
        await command(ring, Continue())
        ring.drain()
        [chunk] = await stream.whole()
    assert (chunk.weight_versions, chunk.fingerprint) == ((made_by(0, 0, cut), made_by(1, cut, 20)), None)
