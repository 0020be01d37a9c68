"""The pages behind a sliding window are freed, and the prefix cache still hits. The simulation has the rest."""

import pytest

from samebit.base.errors import FatalError
from samebit.protocol.commands import Continue, Pause
from samebit.scheduler.runner.pool_sizes import TokenBytes, Windows, size_pools

from support.requests import alone, answer, command, request, run_checked, tokens, weights
from support.scripted import Ring

GIB = 1 << 30


def windowed(**settings):
    """A window of 2 pages, and a sliding pool of 20."""
    return Ring(**{"window": 33, "window_pages": 20, "chunked_prefill_size": 32} | settings)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("caching", [False, True])
async def test_long_sequences_run_side_by_side_in_a_few_pages_each(overlap, caching):
    ring = windowed(overlap=overlap, disable_radix_cache=not caching, window_pages=26)
    await run_checked(ring, *(request(tokens(300, seed), max_tokens=50) for seed in range(4)))
    assert [1, 1, 1, 1] in ring.runner.steps and not ring.scheduler.policy.preemptions


async def test_a_second_turn_hits_the_cache_after_a_longer_prompt_has_passed_through_the_pool():
    ring, first = windowed(), request(tokens(400), max_tokens=100)
    [(_, [reply])] = await ring.run(first)
    said = tuple(result.token for result in reply.results)
    assert await run_checked(ring, request(tokens(900, 1))) == [0]
    assert await run_checked(ring, request(tokens(400) + said + tokens(9, 2))) == [496]
    assert await run_checked(ring, request(tokens(397) + tokens(9, 3))) == [384]  # its template drops the thought
    assert await run_checked(ring, first) == [399]


@pytest.mark.parametrize("overlap", [False, True])
async def test_siblings_compute_their_prompt_once(overlap):
    ring = windowed(overlap=overlap)
    await ring.run(request(tokens(900, 1)))  # so no page is free
    assert await run_checked(ring, *(request(tokens(405), n=2, seed=seed) for seed in range(3))) == [0, 400, 400]
    assert await run_checked(ring, *(request(tokens(200, 2) + tokens(99, own)) for own in range(2))) == [0, 192]


async def test_a_hit_goes_back_to_the_last_whole_window_and_the_next_one_finds_more():
    ring = windowed()
    await ring.run(request(tokens(100)))
    await ring.run(request(tokens(900)))
    assert await run_checked(ring, request(tokens(500) + tokens(400, 1))) == [96]
    assert await run_checked(ring, request(tokens(500) + tokens(9, 2))) == [496]


async def test_cached_positions_run_again_for_their_scores_in_a_pool_smaller_than_the_prompt():
    ring = windowed()
    await ring.run(request(tokens(400)))
    assert await run_checked(ring, request(tokens(400), prompt_logprobs=1, prompt_logprobs_start=390)) == [390]
    assert await run_checked(ring, request(tokens(400), prompt_logprobs=1)) == [0]
    assert await run_checked(ring, request(tokens(400), prompt_logprobs=1)) == [399]


async def test_a_choice_keeps_its_window_through_an_update_in_place():
    async def interrupted(ring):
        async with ring.manager.generate(request(tokens(100), n=2, max_tokens=80)) as stream:
            ring.step(20)
            for action in Pause("in_place"), weights(1), Continue():
                await command(ring, action)
            ring.drain()
            ring.assert_empty()
            return answer(stream, await stream.whole())

    assert await interrupted(windowed()) == await interrupted(Ring(chunked_prefill_size=32))


async def test_an_urgent_request_takes_window_pages_and_the_load_names_the_fuller_pool():
    ring, slow, urgent = (
        windowed(window_pages=7),
        request(tokens(200), max_tokens=60),
        request(tokens(99, 1), priority=-1),
    )
    async with ring.manager.generate(slow) as stream:
        ring.step(12)
        assert (ring.manager.load.used_pages, ring.manager.load.usage) == (13, 3 / 7)
        async with ring.manager.generate(urgent) as overtaking:
            ring.step(9)
            assert overtaking.complete and ring.manager.load.preemptions == 1
        ring.drain()
        assert answer(stream, await stream.whole()) == await alone(slow)


@pytest.mark.parametrize(
    ("layers", "window", "gain"),
    [((10, 52), 1024, 2.3), ((12, 12), 128, 1.77), ((0, 32), 4096, 8)],
    ids=["gemma-3", "gpt-oss", "mistral"],
)
def test_both_pools_share_one_budget(layers, window, gain):
    costs, windows = TokenBytes(*(4096 * count for count in layers)), Windows(window, 2**17, 256, 8192)
    pages, sliding = size_pools(costs, windows, (40 * GIB, 41 * GIB), None)
    unfreed, _ = size_pools(TokenBytes(sum(costs), 0), None, (40 * GIB, 41 * GIB), None)
    assert 16 * (pages * costs.full + sliding.pages * costs.sliding) == pytest.approx(40 * GIB, rel=1e-3)
    assert pages / unfreed == pytest.approx(gain, abs=0.01)
    assert sliding.pages >= min(3 * unfreed // 4 - 1, 256 * (window // 16 + 1))


def test_a_number_of_tokens_holds_for_short_sequences_too():
    costs, room = TokenBytes(1, 5), (0, 10**5)
    assert size_pools(costs, Windows(1024, 2**17, 256, 512), room, 16000)[1].pages == 1000
    assert size_pools(costs, Windows(1024, 2**17, 4, 512), room, 16000)[1].pages == 4 * 67 + 64
    with pytest.raises(FatalError, match="tokens would fit"):
        size_pools(costs, Windows(1024, 2**17, 256, 512), room, 17000)
