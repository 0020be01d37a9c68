"""A reply names the fingerprint that made it, and none if no single one did."""

import asyncio

import pytest
from msgspec.structs import replace

from samebit.kernels.interface import ARITHMETIC
from samebit.protocol.commands import Continue, Pause
from samebit.protocol.fingerprint import Fingerprint

from support.client import CHAT, COMPLETIONS, GENERATE, TOKENS, events, until, whole
from support.requests import command, digest, request, tokens, weights
from support.scripted import Ring


def body_for(route, length):
    sampling = {"max_tokens": length, "ignore_eos": True}
    return {
        COMPLETIONS: sampling | {"prompt": "Sea"},
        CHAT: sampling | {"messages": [{"role": "user", "content": "Sea"}]},
        TOKENS: {"token_ids": [1, 2], "sampling_params": sampling},
        GENERATE: {"text": "Sea", "sampling_params": {"max_new_tokens": length, "ignore_eos": True}},
    }[route]


async def named(client, route, length, stream):
    """By each event, or by the whole response."""
    body = body_for(route, length)
    body |= {"stream_options": {"include_usage": True}} if stream and route != GENERATE else {}
    replies = await events(client, route, **body) if stream else [await whole(client, route, **body)]
    return [reply.get("meta_info", reply)["system_fingerprint"] for reply in replies]


def current(ring):
    return ring.manager.commands.state.system_fingerprint


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT, TOKENS, GENERATE])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_has_it_until_an_update_cuts_in(ring, client, route, stream):
    old = current(ring)
    assert set(await named(client, route, 3, stream)) == {old}
    asking = asyncio.create_task(named(client, route, 100, stream))
    await until(lambda: len(ring.runner.steps) > 20)
    await ring.manager.commands.run(weights(1))
    cut = await asking
    before = cut.count(old)
    assert cut == [old] * before + [None] * (len(cut) - before) and cut[-1] is None and bool(before) == stream
    assert set(await named(client, route, 3, stream)) == {current(ring)} != {old}


async def test_choices_of_different_weights_make_a_response_without_one():
    ring = Ring(max_running_requests=1)
    ring.steps_per_turn = 0
    async with ring.serve() as client:
        asking = asyncio.create_task(whole(client, prompt=["Sea", "Salt"], max_tokens=2, ignore_eos=True))
        await until(lambda: ring.to_scheduler)
        ring.step(2)
        await command(ring, weights(1))
        ring.drain()
        reply = await asking
    digests = [[part["weights_digest"] for part in choice["weight_versions"]] for choice in reply["choices"]]
    assert digests == [[digest(0)], [digest(1)]] and reply["system_fingerprint"] is None


@pytest.mark.parametrize(
    "actions, keeps",
    [
        ([weights(0)], True),  # the same weights under another name
        ([weights(1), weights(0)], False),
        ([replace(weights(1), version="default")], False),
        ([Pause("in_place"), weights(0), Continue()], False),
    ],
)
async def test_it_goes_by_the_weights_and_not_by_their_name(ring, actions, keeps):
    old = current(ring)
    async with ring.manager.generate(request(tokens(5), max_tokens=20)) as stream:
        for action in actions:
            ring.step(2)
            await command(ring, action)
        ring.drain()
        [chunk] = await stream.whole()
    assert chunk.fingerprint == (old if keeps else None) and len(chunk.weight_versions) > 1


async def test_a_score_and_an_aborted_choice_name_their_own_weights(ring):
    old = current(ring)
    async with ring.manager.generate(request(tokens(5), max_tokens=0), request(tokens(5), max_tokens=50)) as begun:
        ring.step(3)
        for action in Pause("retract"), weights(1):
            await command(ring, action)
        async with ring.manager.generate(request(tokens(5))) as waiting:
            ring.manager.abort(None)
            chunks = await begun.whole() + await waiting.whole()
    assert [chunk.fingerprint for chunk in chunks] == [old, old, current(ring)]


async def test_server_info_spells_it_out(ring, client):
    await ring.manager.commands.run(weights(2))
    info = await (await client.get("/server_info")).json()
    expected = {"arithmetic": ARITHMETIC, "device": "cpu", "dtype": "float32", "weights_digest": digest(2)}
    assert info["fingerprint"].items() > expected.items()
    assert str(Fingerprint(**info["fingerprint"])) == info["system_fingerprint"] == current(ring)
