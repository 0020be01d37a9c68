"""Batching, the prefix cache, forking, preemption and aborts. The ring checks the page counts after every step."""

import itertools

import pytest

from support.requests import alone, request, run_checked, tokens
from support.scripted import Ring


def computed_tokens(ring):
    return sum(map(sum, ring.runner.steps))


async def test_a_chunked_prompt_gets_one_score_per_token():
    ring = Ring(chunked_prefill_size=19)
    scoring = request(tokens(77), prompt_logprobs=1, max_tokens=0)
    await run_checked(ring, scoring)
    assert ring.runner.steps == [[19], [19], [19], [19], [1]]
    [scores], _ = await alone(scoring)
    assert tuple(result.token for result in scores) == tokens(77)
    assert [result.logprob is None for result in scores] == [True] + [False] * 76


async def test_decodes_go_on_while_a_prompt_is_prefilled():
    ring = Ring(chunked_prefill_size=10)
    await run_checked(ring, request(tokens(4, 1), max_tokens=5), request(tokens(25, 2), max_tokens=1))
    assert ring.runner.steps == [[4, 6], [1, 10], [1, 9], [1], [1]]


@pytest.mark.parametrize(("length", "cached"), [(15, 0), (16, 15), (17, 16), (48, 47), (50, 48)])
@pytest.mark.parametrize("prompt_logprobs", [None, 2])
async def test_a_repeated_prompt_hits_the_cache(ring, length, cached, prompt_logprobs):
    repeated = request(tokens(length), prompt_logprobs=prompt_logprobs, max_tokens=1)
    if prompt_logprobs is not None and cached and cached % 16 == 0:
        cached -= 1  # the last cached position runs again, to score the first token after it
    assert await run_checked(ring, repeated) == [0]
    assert await run_checked(ring, repeated) == [cached]
    assert computed_tokens(ring) == 2 * length - cached


async def test_cached_scores_serve_only_requests_that_they_cover(ring):
    async def cached(**params):
        return (await run_checked(ring, request(tokens(40), **params)))[0]

    assert await cached() == 0
    assert await cached(prompt_logprobs=2) == 0  # the pages are there, but not their scores
    assert await cached(prompt_logprobs=0) == 31
    assert await cached(prompt_logprobs=5) == 0
    assert await cached(prompt_logprobs=3) == 31
    assert await cached(prompt_logprobs=3, prompt_logprobs_temperature=0.5) == 0
    assert await cached() == 32


async def test_output_tokens_are_cached_for_the_next_turn(ring):
    [(_, [chunk])] = await ring.run(request(tokens(10), max_tokens=30))
    assert await run_checked(ring, request(tokens(10) + tuple(result.token for result in chunk.results))) == [32]


async def test_a_salt_partitions_the_cache(ring):
    hits = [await run_checked(ring, request(tokens(40), cache_salt=salt)) for salt in ("a", "b", None, "a", None)]
    assert hits == [[0], [0], [0], [32], [32]]


async def test_with_the_cache_off_nothing_is_reused():
    ring = Ring(disable_radix_cache=True)
    assert [await run_checked(ring, request(tokens(40))) for _ in range(2)] == [[0], [0]]


@pytest.mark.parametrize("chunk", [7, 512])
@pytest.mark.parametrize(("prompt_logprobs", "each"), [(None, 8), (1, 9)])
async def test_prompts_that_wait_together_compute_their_common_prefix_once(chunk, prompt_logprobs, each):
    ring = Ring(chunked_prefill_size=chunk)
    prompts = [tokens(400) + tokens(8, seed) for seed in range(1, 5)]
    await run_checked(ring, request(*prompts, prompt_logprobs=prompt_logprobs, max_tokens=1))
    assert computed_tokens(ring) == 408 + 3 * each


async def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    ring = Ring(pages=6)
    first, second, third = (request(tokens(33, seed), max_tokens=1) for seed in range(3))
    hits = [await run_checked(ring, prompt) for prompt in (first, second, first, third, first, second)]
    assert hits == [[0], [0], [32], [0], [32], [16]]


@pytest.mark.parametrize("length", [32, 37])
@pytest.mark.parametrize("cache_off", [False, True])
async def test_n_choices_fork_from_one_prefill_and_each_replays_alone(length, cache_off):
    ring = Ring(disable_radix_cache=cache_off)
    params = {"max_tokens": 20, "frequency_penalty": 0.5}
    [(stream, chunks)] = await ring.run(request(tokens(length), n=5, **params))
    assert ring.runner.steps == [[length]] + [[1] * 5] * 19
    assert len({chunk.results for chunk in chunks}) == 5
    for choice, chunk in zip(stream.choices, chunks, strict=True):
        _, [replay] = await alone(request(tokens(length), seed=choice.seed, **params))
        assert replay.results == chunk.results


async def test_no_step_has_more_choices_than_max_running_requests():
    ring = Ring(max_running_requests=3)
    await run_checked(ring, request(tokens(20), n=8), request(tokens(5, 1), tokens(5, 2), n=2))
    assert max(map(len, ring.runner.steps)) == 3


async def test_choices_that_find_no_room_in_the_batch_keep_their_prefill():
    ring = Ring(max_running_requests=4, disable_radix_cache=True)
    await run_checked(ring, request(tokens(500), n=16, max_tokens=20))
    assert computed_tokens(ring) == 500 + 16 * 19


async def test_a_large_n_does_not_wait_for_an_empty_batch():
    ring = Ring(max_running_requests=4)
    async with (
        ring.manager.generate(request(tokens(3), max_tokens=100)),
        ring.manager.generate(request(tokens(4), n=9, max_tokens=2)) as large,
        ring.manager.generate(request(tokens(5), max_tokens=1)) as behind,
    ):
        ring.step(5)
        assert large.complete and behind.complete


async def test_a_requests_parameters_are_not_copied_for_each_prompt_or_choice(ring):
    draws, submit = [], ring.runner.submit
    ring.runner.submit = lambda queries, forward: draws.extend(queries.draws) or submit(queries, forward)
    stop = tuple(str(number) * 500 for number in range(60))
    params = {"n": 3, "min_tokens": 1, "max_tokens": 1, "logit_bias": ((5, 1.0),), "presence_penalty": 1, "stop": stop}
    await ring.run(request(*[(1,)] * 50, **params))
    assert ring.wire_bytes < 4 * len("".join(stop))  # a copy for each of two hops, and what 150 choices say
    assert len(draws) == 150
    assert (len({id(draw.bias) for draw in draws}), len({id(draw.history) for draw in draws})) == (1, 50)


async def test_requests_that_draw_alike_share_their_draws_params(ring):
    draws, submit = [], ring.runner.submit
    ring.runner.submit = lambda queries, forward: draws.extend(queries.draws) or submit(queries, forward)
    for fields in {"seed": 1}, {"seed": 2, "stop": ("x",)}, {"presence_penalty": 0.0}, {"presence_penalty": -0.0}:
        await ring.run(request((1,), **{"max_tokens": 1, "presence_penalty": 1.0} | fields))
    assert [one.params is other.params for one, other in itertools.pairwise(draws)] == [True, False, False]


@pytest.mark.parametrize("cache_off", [False, True])
async def test_preempted_choices_go_on_as_they_would_have(cache_off):
    ring = Ring(pages=6, disable_radix_cache=cache_off)
    params = {"max_tokens": 70, "prompt_logprobs": 1, "repetition_penalty": 1.3, "presence_penalty": 0.5}
    await run_checked(ring, request(tokens(20), n=3, **params), request(tokens(26, 1), **params))
    assert ring.manager.load.preemptions >= 3


@pytest.mark.parametrize("cache_off", [False, True])
async def test_a_prompt_preempted_midway_keeps_each_score_once(cache_off):
    ring = Ring(pages=7, chunked_prefill_size=2, disable_radix_cache=cache_off)
    await run_checked(ring, request(tokens(1, 1), max_tokens=60), request(tokens(80), prompt_logprobs=1, max_tokens=0))
    assert ring.manager.load.preemptions == 1


async def test_a_request_that_needs_the_whole_pool_finishes():
    await run_checked(Ring(pages=3), request(tokens(21), n=4, max_tokens=27), request(tokens(48, 1), max_tokens=0))


@pytest.mark.parametrize("steps", [0, 1, 3, 7, 8])
async def test_an_abort_frees_everything_whether_queued_prefilling_decoding_or_just_finished(steps):
    ring = Ring(chunked_prefill_size=10, max_running_requests=4)
    async with ring.manager.generate(request(tokens(15), tokens(15, 1), n=3, max_tokens=3)):
        ring.step(max(0, steps - 1))
        for _ in range(min(1, steps)):
            ring.step_scheduler()  # its output is still on the way when the reader leaves
    before = len(ring.runner.steps)
    ring.drain()
    assert len(ring.runner.steps) == before
    ring.assert_empty()
