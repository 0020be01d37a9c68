"""The routes that abort, flush, probe, describe and tokenize, over the scripted model."""

import asyncio
import threading

import pytest

from samebit.base.generation import GenerationParams
from samebit.frontend.routes import status
from samebit.tokenizer_manager.request import Request

from support.client import CHAT, COMPLETIONS, GENERATE, TOKENS, events, fold_frames, refusal, streamed, until, whole
from support.scripted import TEMPLATE, Ring
from support.toy_tokenizers import EOS, VOCAB_SIZE, ids

PROMPT = list(range(40))
LONG = {"sampling_seed": 1, "max_new_tokens": 30, "ignore_eos": True}


async def started(ring, asking, steps):
    """The request's task, with the ring stopped after so many steps."""
    ring.steps_per_turn = 0
    task = asyncio.create_task(asking)
    await until(lambda: ring.to_scheduler)
    ring.step(steps)
    return task


async def abort(client, **body):
    response = await client.post("/abort_request", json=body)
    assert (response.status, await response.text()) == (200, "")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("steps", [0, 7])
async def test_an_aborted_prompt_returns_what_it_has_and_the_rest_of_the_batch_goes_on(ring, client, stream, steps):
    body = {
        "input_ids": [PROMPT] * 2,
        "rid": ["job", "job-2"],
        "sampling_params": LONG | {"n": 2},
        "return_logprob": True,
        "logprob_start_len": 30,
    }
    expected = await whole(client, GENERATE, **body)
    asking = await started(ring, (events if stream else whole)(client, GENERATE, **body), steps)
    for unmatched in "", "jo":
        await abort(client, rid=unmatched)
    ring.step_scheduler()  # its tokens are still on their way when the abort comes
    arrived = [choice.received for choice in next(iter(ring.manager.requests.values())).stream.choices]
    await abort(client, rid="job")
    ring.drain()
    replies = fold_frames(await asking, True) if stream else await asking
    assert [reply["meta_info"]["finish_reason"]["type"] for reply in replies] == ["abort"] * 2 + ["length"] * 2
    assert all(0 < count <= steps for count in arrived) or not steps
    for reply, full, count in zip(replies, expected, [*arrived[:2], 30, 30], strict=True):
        assert reply["meta_info"]["output_token_logprobs"] == full["meta_info"]["output_token_logprobs"][:count]
        assert [token for _, token, _ in reply["meta_info"]["input_token_logprobs"]] == PROMPT[30:]
    ring.assert_empty()


@pytest.mark.parametrize("ask", [whole, streamed])
@pytest.mark.parametrize("steps", [0, 1, 3])
@pytest.mark.parametrize(
    ("route", "body"),
    [
        (COMPLETIONS, {"prompt": PROMPT, "echo": True, "logprobs": 1, "n": 2, "seed": 1}),
        (CHAT, {"messages": [{"role": "user", "content": "Sea"}], "echo": True, "logprobs": True, "n": 2, "seed": 1}),
        (TOKENS, {"token_ids": PROMPT, "sampling_params": {"prompt_logprobs": 1, "n": 2, "seed": 1}}),
    ],
)
async def test_abort_all_ends_each_unfinished_choice_once_on_every_route(ring, client, ask, steps, route, body):
    ring.runner.script(1, list(b"abcdef"), [EOS])
    asking = await started(ring, ask(client, route, **body), steps)
    await abort(client, abort_all=True)
    await abort(client, abort_all=True)
    endings = [(choice["finish_reason"], choice["token_bounds"][1]) for choice in (await asking)["choices"]]
    assert endings == [("abort", steps), ("stop", 1) if steps else ("abort", 0)]
    ring.drain()
    ring.assert_empty()


async def test_an_abort_reaches_a_request_that_is_still_being_tokenized(ring, monkeypatch):
    tokenizing, go_on, encode = threading.Event(), threading.Event(), ring.manager.tokenizer.encode
    monkeypatch.setattr(
        ring.manager.tokenizer, "encode", lambda *args: tokenizing.set() or (go_on.wait() and encode(*args))
    )
    running = asyncio.create_task(ring.run(Request(prompts=("x" * 5000,), params=GenerationParams(), label="job")))
    await until(tokenizing.is_set)
    ring.manager.abort({"job"})
    go_on.set()
    [(_, [chunk])] = await running
    assert (chunk.finish_reason, ring.runner.steps) == ("abort", [])


async def test_flush_cache_waits_for_open_requests_and_then_forgets_everything(ring, client):
    async def cached():
        return (await whole(client, GENERATE, input_ids=PROMPT, sampling_params=LONG))["meta_info"]["cached_tokens"]

    assert [await cached(), await cached()] == [0, 32]
    asking = await started(ring, cached(), 1)
    flushing = asyncio.ensure_future(client.post("/flush_cache?timeout=20"))
    for query in "", "?timeout=0.03", "?timeout=nan", "?timeout=soon":
        assert (await client.get(f"/flush_cache{query}")).status == 400
    assert not flushing.done()
    ring.steps_per_turn = 1
    assert (await asking, (await flushing).status, await cached()) == (32, 200, 0)


async def test_health_generate_needs_a_scheduler_that_moves_but_no_room_in_its_batch(monkeypatch):
    ring = Ring(max_running_requests=1)
    async with ring.serve() as client:
        assert ((await client.get("/health_generate")).status, ring.runner.steps) == (200, [[1]])
        async with ring.manager.generate(
            Request(prompts=((1,),), params=GenerationParams(max_tokens=8000, ignore_eos=True))
        ) as busy:
            assert ((await client.get("/health_generate")).status, busy.complete) == (200, False)
        ring.steps_per_turn = 0
        monkeypatch.setattr(status, "_PROBE_SECONDS", 0.05)
        assert (await client.get("/health_generate")).status == 503
    ring.drain()
    ring.assert_empty()


@pytest.mark.parametrize("prefix", ["/", "/get_"])
async def test_the_info_routes(prefix):
    async with Ring(pages=4, served_model_name="named").serve() as client:
        model, server = [await (await client.get(f"{prefix}{name}_info")).json() for name in ("model", "server")]
    assert (model["model_path"], model["served_model_name"], model["is_generation"]) == ("toy", "named", True)
    assert (server["model_path"], server["max_total_num_tokens"], server["dp_size"], server["dtype"]) == (
        "toy",
        64,
        1,
        "float32",
    )


async def test_tokenize_and_detokenize(client):
    tokens = ids("Salt", " marsh", EOS)
    reply = await whole(client, "/tokenize", prompt="Salt marsh<eos>", return_token_strs=True)
    assert reply == {"tokens": tokens, "count": 3, "token_strs": ["Salt", "Ġmarsh", "<eos>"], "max_model_len": 8192}
    assert (await whole(client, "/tokenize", prompt=["Salt", ""]))["tokens"] == [tokens[:1], []]
    chat = {"messages": [{"role": "user", "content": "Sea"}], "max_tokens": 1, "return_token_ids": True}
    assert (await whole(client, "/tokenize", **chat))["tokens"] == (await whole(client, CHAT, **chat))[
        "prompt_token_ids"
    ]

    assert await whole(client, "/detokenize", tokens=tokens) == {"prompt": "Salt marsh<eos>", "text": "Salt marsh"}
    assert (await whole(client, "/detokenize", tokens=[tokens, []], skip_special_tokens=False))["text"] == [
        "Salt marsh<eos>",
        "",
    ]
    for bad in [VOCAB_SIZE], ["Sea"]:
        assert (await refusal(client, "/detokenize", tokens=bad))[0] == "tokens"
    info = await (await client.get("/tokenizer_info")).json()
    assert (info["eos_token"], info["bos_token"], info["chat_template"]) == ("<eos>", None, TEMPLATE)
