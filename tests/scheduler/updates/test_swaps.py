"""Weights that change under running requests, pauses, and the pool's memory, at forced moments on the scripted ring."""

import asyncio
import contextlib
import random

import pytest

from samebit.base.errors import InvalidRequest, Unavailable
from samebit.protocol.commands import Continue, Pause, ReleaseMemory, ResumeMemory

from support.client import CHAT, COMPLETIONS, GENERATE, TOKENS, events, fold, fold_frames, until, whole
from support.requests import (
    alone,
    answer,
    check_ranges,
    command,
    digest,
    made_by,
    request,
    run_checked,
    tokens,
    weights,
)
from support.scripted import Ring

both_schedules = pytest.mark.parametrize("overlap", [False, True])


async def finish(ring, stream):
    ring.drain()
    return await asyncio.wait_for(stream.whole(), 10)


@both_schedules
async def test_nothing_cached_outlives_its_weights(overlap):
    ring, scored = Ring(overlap=overlap), request(tokens(70), prompt_logprobs=1)
    assert await run_checked(ring, scored) == [0]
    assert await run_checked(ring, scored) == [63]
    await command(ring, weights(1))
    assert await run_checked(ring, scored) == [0]
    assert await run_checked(ring, scored) == [63]
    assert (await alone(scored, "1"))[0] != (await alone(scored))[0]


@both_schedules
@pytest.mark.parametrize("paused", [False, True])
async def test_a_running_choice_goes_on_as_a_fresh_server_would(overlap, paused):
    ring, sent = Ring(overlap=overlap), request(tokens(40), n=2, max_tokens=30, prompt_logprobs=1)
    async with ring.manager.generate(sent) as stream:
        for number in 1, 2:
            ring.step(8)
            for action in [Pause("retract"), weights(number), Continue()] if paused else [weights(number)]:
                await command(ring, action)
        chunks = await finish(ring, stream)
    for choice, chunk in zip(stream.choices, chunks, strict=True):
        assert [(part.version, part.stale_kv) for part in chunk.weight_versions] == [
            (version, False) for version in ("default", "1", "2")
        ]
        await check_ranges(sent, choice, chunk)
    # It was recomputed, so its pages are in the cache. Its old scores must not be.
    assert await run_checked(ring, sent) == [0]
    assert ring.manager.load.preemptions == 0


@both_schedules
async def test_an_update_after_every_step_throws_no_step_away(overlap):
    ring, sent = Ring(overlap=overlap, disable_speculation=True), request(tokens(20), max_tokens=5)
    async with ring.manager.generate(sent) as stream:
        for number in range(1, 6):
            await command(ring, weights(number))
        [chunk] = await finish(ring, stream)
    assert [part.version for part in chunk.weight_versions] == list("12345")


@both_schedules
@pytest.mark.parametrize("mode", [None, "in_place"])
async def test_a_prompt_that_was_half_scored_is_scored_again(overlap, mode):
    ring, sent = Ring(overlap=overlap, chunked_prefill_size=16), request(tokens(200), prompt_logprobs=0)
    await ring.run(request(tokens(200)[:20], prompt_logprobs=0))
    async with ring.manager.generate(sent) as stream:
        ring.step(5)
        for action in [Pause(mode), weights(1), Continue()] if mode else [weights(1)]:
            await command(ring, action)
        assert answer(stream, await finish(ring, stream)) == await alone(sent, "1")
    assert stream.cached_tokens == 0


@both_schedules
async def test_kept_in_place_a_choice_says_so_and_shares_nothing(overlap):
    ring, sent = Ring(overlap=overlap), request(tokens(40), n=2, max_tokens=60)
    async with ring.manager.generate(sent) as stream:
        ring.step(5)
        await command(ring, Pause("in_place"))
        ring.drain()
        before, steps = len(ring.scheduler.requests[0][0].sampler.output), len(ring.runner.steps)
        await command(ring, weights(1))
        await command(ring, Continue())
        chunks = await finish(ring, stream)
    assert {rows for step in ring.runner.steps[steps:] for rows in step} == {1}
    assert chunks[0].weight_versions == (made_by(0, 0, before), made_by(1, before, 60, True))
    again = request(tokens(40) + tuple(result.token for result in chunks[0].results), prompt_logprobs=None)
    assert await run_checked(ring, again) == [0]


async def test_once_it_is_recomputed_a_choice_is_no_longer_stale():
    ring, sent = Ring(), request(tokens(40), max_tokens=30)
    async with ring.manager.generate(sent) as stream:
        for actions in [Pause("in_place"), weights(1)], [Pause("retract")]:
            ring.step(5)
            for action in *actions, Continue():
                await command(ring, action)
        [chunk] = await finish(ring, stream)
    assert [(part.version, part.stale_kv) for part in chunk.weight_versions] == [
        ("default", False), ("1", True), ("1", False),
    ]  # fmt: skip
    await check_ranges(sent, stream.choices[0], chunk)


async def test_tokens_that_were_held_back_keep_their_version(ring):
    ring.runner.script(1, list(b"abcd"))
    async with ring.manager.generate(request(tokens(5), stop=("abcx",))) as stream:
        ring.step(2)
        assert stream.choices[0].received == 0
        await command(ring, weights(1))
        [chunk] = await finish(ring, stream)
    assert (chunk.weight_version, chunk.weight_versions) == (
        "1",
        (made_by(0, 0, 2), made_by(1, 2, 4)),
    )


async def test_an_aborted_choice_names_the_weights_of_its_own_tokens(ring):
    async with ring.manager.generate(request(tokens(5), max_tokens=50)) as begun:
        ring.step(3)
        for action in Pause("retract"), weights(1):
            await command(ring, action)
        async with ring.manager.generate(request(tokens(5))) as waiting:
            ring.manager.abort(None)
            [[cut], [empty]] = await begun.whole(), await waiting.whole()
    assert (cut.weight_version, cut.weight_versions) == ("default", (made_by(0, 0, 3),))
    assert (empty.weight_version, empty.weight_versions) == ("1", ())


@both_schedules
@pytest.mark.parametrize(
    "halt, resume, holds_pages",
    [
        (Pause("retract"), Continue(), False),
        (Pause("in_place"), Continue(), True),
        (ReleaseMemory(), ResumeMemory(), False),
    ],
)
async def test_a_halt_stops_old_and_new_requests_and_changes_no_bit(overlap, halt, resume, holds_pages):
    ring, sent = Ring(overlap=overlap), request(tokens(40), n=3, max_tokens=30, prompt_logprobs=0)
    async with ring.manager.generate(sent) as running:
        ring.step(6)
        await command(ring, halt)
        await command(ring, halt)
        received, steps = running.completion_tokens, len(ring.runner.steps)
        async with ring.manager.generate(sent) as new:
            ring.step(5)
            assert (running.completion_tokens, new.completion_tokens, len(ring.runner.steps)) == (received, 0, steps)
            assert not ring.busy and bool(ring.manager.load.used_pages) == holds_pages
            await command(ring, resume)
            await command(ring, resume)
            for stream in running, new:
                assert answer(stream, await finish(ring, stream)) == await alone(sent)
    ring.assert_empty()


@pytest.mark.parametrize(
    "step, action, cause",
    [
        ("restore_pool", ResumeMemory(), "free memory for the KV pool"),
        ("move_weights", ResumeMemory(), "free memory for the weights"),
        ("move_weights", ReleaseMemory(), "host memory for the weights"),
    ],
)
async def test_memory_that_does_not_fit_can_be_asked_for_again(ring, monkeypatch, step, action, cause):
    def no_memory(**_):
        raise MemoryError

    await command(ring, ReleaseMemory())
    with monkeypatch.context() as patch, pytest.raises(InvalidRequest, match=f"not enough {cause}"):
        patch.setattr(ring.runner, step, no_memory)
        await command(ring, action)
    assert ring.manager.commands.state.released
    await command(ring, ResumeMemory())
    await run_checked(ring, request(tokens(5)))


async def test_a_command_outlives_its_caller_but_not_the_server(ring):
    left = asyncio.create_task(ring.manager.commands.run(weights(1)))
    await asyncio.sleep(0)
    left.cancel()
    ring.drain()
    assert ring.manager.commands.state.weight_version == "1"
    waiting = asyncio.create_task(ring.manager.commands.run(weights(2)))
    await asyncio.sleep(0)
    ring.manager.shut_down("gone")
    for answered in waiting, ring.manager.commands.run(Continue()):
        with pytest.raises(Unavailable, match="gone"):
            await asyncio.wait_for(answered, 10)


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 30))])
async def test_any_mix_of_commands_and_requests(seed):
    rng = random.Random(seed)
    ring = Ring(
        pages=rng.randint(8, 24),
        overlap=rng.random() < 0.5,
        chunked_prefill_size=rng.choice([7, 512]),
        max_running_requests=rng.choice([3, 64]),
        disable_speculation=rng.random() < 0.5,
    )
    async with contextlib.AsyncExitStack() as stack:
        streams = []
        for number in range(1, 12):
            guessable = {"allowed_token_ids": (97, 98), "logit_bias": ((97, 4.0),)} if rng.random() < 0.4 else {}
            sent = request(
                tokens(rng.choice([16, 31, 32, 50]), rng.randrange(2)),
                n=rng.choice([1, 3]),
                max_tokens=rng.choice([1, 17, 40]),
                prompt_logprobs=rng.choice([None, 1]),
                **guessable,
            )
            streams.append((sent, await stack.enter_async_context(ring.manager.generate(sent))))
            halts = [Pause("retract"), Pause("in_place"), Pause("in_place"), ReleaseMemory()]
            actions = [rng.choice(halts), weights(number), ResumeMemory(), Continue()]
            for action in (action for action in actions if rng.random() < 0.8):
                await command(ring, action)
                ring.step(rng.randrange(6))
        for action in Continue(), ResumeMemory():
            await command(ring, action)
        for sent, stream in streams:
            for choice, chunk in zip(stream.choices, await finish(ring, stream), strict=True):
                assert chunk.end == sent.params.max_tokens
                await check_ranges(sent, choice, chunk)
    ring.assert_empty()


SAMPLING = {"seed": 1, "max_tokens": 6, "ignore_eos": True}
NATIVE = {"input_ids": [1, 2], "sampling_params": {"sampling_seed": 1, "max_new_tokens": 6, "ignore_eos": True}}


@pytest.mark.parametrize("stream, incremental", [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize(
    "route, body",
    [
        (COMPLETIONS, SAMPLING | {"prompt": "a"}),
        (CHAT, SAMPLING | {"messages": [{"role": "user", "content": "a"}]}),
        (TOKENS, {"token_ids": [1], "sampling_params": SAMPLING}),
        (GENERATE, NATIVE),
    ],
)
async def test_every_route_says_which_weights_made_which_tokens(route, body, stream, incremental):
    ring = Ring(incremental_streaming_output=incremental)
    ring.runner.script(1, list(b"abcdef"))
    ring.steps_per_turn = 0
    async with ring.serve() as client:
        asking = asyncio.create_task((events if stream else whole)(client, route, **body))
        await until(lambda: ring.manager.requests)
        ring.step(2)
        await asyncio.sleep(0.01)  # the reader takes these, and finds the rest as one backlog
        for action in Pause("in_place"), weights(1), Continue(), weights(2):
            await command(ring, action)
        ring.drain()
        reply = await asking
    if route == GENERATE:
        choice = (fold_frames(reply, cumulative=not incremental)[0] if stream else reply)["meta_info"]
    else:
        [choice] = fold(reply) if stream else reply["choices"]
    assert choice["weight_version"] == "2"
    assert choice["weight_versions"] == [
        {"version": "default", "start": 0, "end": 2, "weights_digest": digest(0)},
        {"version": "1", "start": 2, "end": 3, "stale_kv": True, "weights_digest": digest(1)},
        {"version": "2", "start": 3, "end": 6, "weights_digest": digest(2)},
    ]


async def test_a_score_names_its_weights(ring, client):
    await whole(client, "/pause_generation", mode="retract")
    asking = asyncio.create_task(whole(client, prompt="abc", echo=True, logprobs=0, max_tokens=0))
    await until(lambda: ring.manager.load.waiting)
    await ring.manager.commands.run(weights(7))
    await whole(client, "/continue_generation")
    [choice] = (await asking)["choices"]
    assert (choice["weight_version"], choice["weight_versions"]) == ("7", [])
    for route in "/get_weight_version", "/model_info", "/server_info":
        assert (await (await client.get(route)).json())["weight_version"] == "7"


async def test_a_pause_aborts_by_default_and_then_the_cache_can_be_flushed(ring, client):
    long = NATIVE | {"sampling_params": NATIVE["sampling_params"] | {"max_new_tokens": 5000}, "return_logprob": True}
    cut = asyncio.create_task(whole(client, GENERATE, **long))
    await until(lambda: len(ring.runner.steps) > 8)
    assert (await client.post("/pause_generation")).status == 200  # with no body at all
    meta = (await cut)["meta_info"]
    assert (
        meta["finish_reason"]["type"] == "abort" and len(meta["output_token_logprobs"]) == meta["completion_tokens"] > 0
    )

    waiting = asyncio.create_task(whole(client, GENERATE, **NATIVE))
    await until(lambda: ring.manager.load.waiting)
    [load], [old] = (
        (await (await client.get("/v1/loads?include=core")).json())["loads"],
        await (await client.get("/get_load")).json(),
    )
    assert (load["num_running_reqs"], load["num_waiting_reqs"], load["num_used_tokens"]) == (0, 1, 0)
    assert (old["num_reqs"], old["num_tokens"]) == (1, len(NATIVE["input_ids"]))
    for route in "/flush_cache", "/health_generate", "/ready":
        assert (await client.get(route)).status == 200
    assert not waiting.done()
    assert (await whole(client, "/continue_generation"))["status"] == "ok"
    assert (await waiting)["output_ids"] == (await cut)["output_ids"][:6]


@pytest.mark.parametrize("halt", ["/pause_generation", "/release_memory_occupation"])
async def test_a_halted_server_is_probed_without_a_request(ring, client, monkeypatch, halt):
    """A request could only wait there, and would be answered by nothing but a change in the load."""
    await whole(client, halt)
    monkeypatch.setattr(ring.scheduler, "_report_load", lambda: None)
    monkeypatch.setattr("samebit.frontend.routes.status._PROBE_SECONDS", 5)
    assert (await client.get("/health_generate")).status == 200


async def test_memory_is_released_and_resumed_by_tag(ring, client):
    for route, tags, released in [
        ("release", ["weights"], []),
        ("release", None, ["pool", "weights"]),
        ("resume", ["cuda_graph"], ["pool", "weights"]),
        ("resume", ["weights"], ["pool"]),
        ("resume", ["kv_cache", "cuda_graph"], []),
        ("release", ["kv_cache"], ["pool"]),
        ("release", ["weights"], ["pool", "weights"]),
        ("resume", ["kv_cache"], []),
    ]:
        await whole(client, f"/{route}_memory_occupation", tags=tags)
        assert ["pool"] * (ring.runner._pages is None) + ["weights"] * ring.runner.weights_on_host == released
    assert (await client.post("/release_memory_occupation", json={"tags": ["kv"]})).status == 400
