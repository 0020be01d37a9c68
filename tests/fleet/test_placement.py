"""Where requests go: by cached prefix and load, and with prefill and decode apart."""

import asyncio

import pytest

from samebit.base.errors import Unavailable
from samebit.protocol.commands import Continue, Pause

from support.client import metrics, whole
from support.requests import alone, answer, command, request, run_checked, tokens, weights
from support.scripted_fleet import ScriptedFleet


def computed(ring):
    """The tokens that each replica has run since the last call."""
    counts = [sum(map(sum, replica.runner.steps)) for replica in ring.replicas.values()]
    for replica in ring.replicas.values():
        replica.runner.steps.clear()
    return counts


async def test_groups_are_shared_out_evenly_and_stay_whole_even_as_requests_of_their_own(ring):
    await run_checked(ring, request(*(tokens(40, seed) for seed in range(6)), n=4))
    assert computed(ring) == [2 * (40 + 4 * 3)] * 3
    await run_checked(ring, *(request(tokens(33, 10 + group), seed=seed) for group in range(3) for seed in range(8)))
    assert computed(ring) == [32 + 8 * (1 + 3)] * 3


async def test_a_next_turn_goes_to_its_prefix_unless_that_replica_is_much_busier(ring):
    prompts = [tokens(200, seed) for seed in range(3)]
    await run_checked(ring, *map(request, prompts))
    assert await run_checked(ring, *(request(prompt + tokens(9)) for prompt in reversed(prompts))) == [192] * 3
    computed(ring)
    await run_checked(ring, *(request(prompts[0] + tokens(3, seed)) for seed in range(30)))
    assert min(computed(ring)) > 0


@pytest.mark.parametrize("each", [1, 20], ids=["small requests", "one large one"])
async def test_a_replica_that_joins_takes_its_share_of_the_queue(each):
    ring, prompts = ScriptedFleet("mixed", max_running_requests=2), [tokens(9, seed) for seed in range(20)]
    sent = [request(*prompts[at : at + each], max_tokens=12) for at in range(0, 20, each)]
    running = asyncio.create_task(ring.run(*sent))
    ring.start()
    assert [answer(*one) for one in await running] == [await alone(one) for one in sent]
    first, second = computed(ring)
    assert second > first / 2 and ring.fleet.dispatcher.moved_choices == 0


async def test_a_request_goes_only_to_a_replica_whose_pool_holds_it():
    ring = ScriptedFleet("mixed")
    large, _ = ring.replicas["0"], ring.start(pages=4)
    ring.drain()
    await run_checked(ring, *(request(tokens(70, seed)) for seed in range(4)))
    assert computed(ring)[1] == 0
    ring.kill(large)
    with pytest.raises(Unavailable, match="no replica has a KV pool of 74 tokens"):
        await ring.run(request(tokens(70)))


async def test_a_drain_leaves_a_request_where_it_is_if_it_fits_nowhere_else():
    ring, sent = ScriptedFleet("mixed"), request(tokens(70))
    large, _ = ring.replicas["0"], ring.start(pages=4)
    ring.drain()
    async with ring.manager.generate(sent) as stream:
        ring.fleet.drain(large.member)
        ring.drain()
        assert answer(stream, await stream.whole()) == await alone(sent) and large.member.phase == "gone"


@pytest.mark.parametrize("model", [{}, {"window": 17}, {"states": 24}], ids=["plain", "windowed", "recurrent"])
async def test_a_decode_replica_computes_only_the_end_of_a_prompt(model):
    ring = ScriptedFleet("prefill", "decode", enable_return_routed_experts=True, **model)
    for asked in {}, {"prompt_logprobs": 2}, {"prompt_logprobs": 1, "prompt_logprobs_start": 70}:
        sent = request(tokens(300, len(asked)), n=2, return_routed_experts=True, **asked)
        assert await run_checked(ring, sent) == [0]
        on_prefill, on_decode = computed(ring)
        assert on_prefill == 300 and on_decode <= 32 + 2 * 3
    await run_checked(ring, request(tokens(300, 9), max_tokens=0, prompt_logprobs=0), request(tokens(20, 8)))
    assert computed(ring) == [300, 20 + 3]
    assert ring.fleet.load.transfer_failures == 0 < ring.fleet.load.transferred_tokens


async def test_a_lost_transfer_is_a_cache_miss(caplog):
    ring = ScriptedFleet("prefill", "decode")
    ring.network.lose = lambda: True
    await run_checked(ring, request(tokens(100), prompt_logprobs=1))
    assert (computed(ring), ring.fleet.load.transfer_failures) == ([100, 100 + 3], 1)


@pytest.mark.parametrize("side", ["prefill", "decode"])
async def test_either_side_serves_by_itself(side):
    await run_checked(ScriptedFleet(side), request(tokens(100), n=2, prompt_logprobs=1))


async def test_a_prompt_is_scored_again_if_the_weights_change_between_the_two_sides():
    ring, sent = ScriptedFleet("prefill", "decode"), request(tokens(100), prompt_logprobs=1)
    async with ring.manager.generate(sent) as stream:
        ring.step()
        assert computed(ring) == [100, 0]
        for action in Pause("retract"), weights(1), Continue():
            await command(ring, action)
        ring.drain()
        assert answer(stream, await stream.whole()) == await alone(sent, "1")


async def test_the_routes_that_describe_a_server_describe_each_replica(ring, client):
    await whole(client, prompt=["a", "b", "c", "d"], max_tokens=5, ignore_eos=True)
    info, loads = [await (await client.get(path)).json() for path in ("/server_info", "/v1/loads")]
    assert [(one["name"], one["phase"]) for one in info["replicas"]] == [(name, "serving") for name in "012"]
    assert (info["dp_size"], [load["dp_rank"] for load in loads["loads"]]) == (3, [0, 1, 2])
    assert (await (await client.get("/get_world_size")).json())["world_size"] == 1
    last = (await metrics(client))["samebit:replica_generation_tokens_total"]
    assert (last.labels["replica"], last.labels["mode"], last.value) == ("2", "mixed", 5)
