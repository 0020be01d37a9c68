"""Routed experts, from the layers to each dialect's reply. The simulation has preemption, drafts and faults."""

import asyncio
import base64
import io

import numpy as np
import pytest

from samebit.protocol.commands import Continue, Pause

from support.client import CHAT, COMPLETIONS, GENERATE, TOKENS, events, refusal, until, whole
from support.requests import command, expected_routes, request, tokens, weights
from support.scripted import Ring

PROMPT = list(tokens(40))
SAMPLING = {"seed": 1, "max_tokens": 20, "ignore_eos": True, "n": 2}
NATIVE = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 20, "ignore_eos": True, "n": 2}}
OPENAI = {
    COMPLETIONS: SAMPLING | {"prompt": PROMPT, "return_token_ids": True},
    CHAT: SAMPLING | {"messages": [{"role": "user", "content": "the tide " * 4}], "return_token_ids": True},
}


@pytest.fixture
def ring():
    return Ring(enable_return_routed_experts=True, chunked_prefill_size=24)


def from_npy(text):
    return np.load(io.BytesIO(base64.b64decode(text)))


def from_int32(text):
    return np.frombuffer(base64.b64decode(text), np.int32).reshape(-1, 2, 2)


async def replies(client, route, stream, **body):
    return await events(client, route, **body) if stream else [await whole(client, route, **body)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", [COMPLETIONS, CHAT, TOKENS])
async def test_each_choice_ends_with_its_routes_in_vllms_form_whatever_was_cached(client, route, stream):
    for start in 0, 17, 40:
        offset = {"routed_experts_prompt_start": start}
        body = (
            {"token_ids": PROMPT, "sampling_params": SAMPLING | offset} if route == TOKENS else OPENAI[route] | offset
        )
        parts = await replies(client, route, stream, **body)
        prompt = parts[0].get("prompt_token_ids") or PROMPT
        assert not any("sglext" in part for part in parts)
        for index in range(2):
            *earlier, last = own = [c for part in parts for c in part["choices"] if c["index"] == index]
            output, routes = [token for c in own for token in c.get("token_ids", ())], from_npy(last["routed_experts"])
            assert routes.dtype == np.uint16 and routes.shape == (len(prompt) + 19 - start, 2, 2)
            assert routes.tolist() == expected_routes(prompt + output, start)
            assert not any("routed_experts" in choice for choice in earlier)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
async def test_sglext_has_the_first_choices_routes(client, route, stream):
    parts = await replies(
        client, route, stream, **OPENAI[route], return_routed_experts=True, routed_experts_start_len=3
    )
    [first] = [c for part in parts for c in part["choices"] if c["index"] == 0 and c["finish_reason"]]
    routes = from_int32(parts[-1]["sglext"]["routed_experts"])
    assert routes.tolist() == from_npy(first["routed_experts"]).tolist()
    assert routes.tolist()[:30] == expected_routes((parts[0].get("prompt_token_ids") or PROMPT)[:34], 3)


@pytest.mark.parametrize(("start", "first"), [(0, 0), (-1, 39)])
async def test_generate_has_them_when_asked(client, start, first):
    assert not any("routed_experts" in reply["meta_info"] for reply in await whole(client, GENERATE, **NATIVE))
    body = NATIVE | {"return_routed_experts": True, "routed_experts_start_len": start}
    ends = [frame for frame in await events(client, GENERATE, **body) if "routed_experts" in frame["meta_info"]]
    assert len(ends) == 2
    for reply in ends + await whole(client, GENERATE, **body):
        routes = from_int32(reply["meta_info"]["routed_experts"])
        assert routes.tolist() == expected_routes(PROMPT + reply["output_ids"], first)


async def test_an_abort_has_the_rows_of_what_it_returns(ring, client):
    body = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 5000, "ignore_eos": True}}
    cut = asyncio.create_task(whole(client, GENERATE, **body, return_routed_experts=True))
    await until(lambda: len(ring.runner.steps) > 8)
    await whole(client, "/pause_generation")
    reply = await cut
    assert reply["output_ids"] and reply["meta_info"]["finish_reason"]["type"] == "abort"
    assert from_int32(reply["meta_info"]["routed_experts"]).tolist() == expected_routes(PROMPT + reply["output_ids"])

    waiting = asyncio.create_task(whole(client, **OPENAI[COMPLETIONS], return_routed_experts=True))
    await until(lambda: ring.manager.load.waiting)
    ring.manager.abort(None)
    reply = await waiting
    assert (reply["choices"][0]["routed_experts"], reply["sglext"]["routed_experts"]) == (None, "")


async def test_each_row_is_that_of_the_weights_that_drew_the_next_token(ring):
    async with ring.manager.generate(request(tuple(PROMPT), max_tokens=9, return_routed_experts=True)) as stream:
        ring.step(5)
        for action in Pause("retract"), weights(1), Continue():
            await command(ring, action)
        ring.drain()
        [chunk] = await stream.whole()
    sequence, rows = PROMPT + [result.token for result in chunk.results], stream.choices[0].routes.array().tolist()
    old = 39 + chunk.weight_versions[0].end
    assert 39 < old < 48 and rows == expected_routes(sequence)[:old] + expected_routes(sequence, old, weights=1)


async def test_what_cannot_be_given_is_refused_by_name(client):
    asked = {"return_routed_experts": True}
    for route, body, cause in [
        (COMPLETIONS, OPENAI[COMPLETIONS] | {"routed_experts_prompt_start": 41}, "routed_experts_prompt_start must"),
        (GENERATE, NATIVE | asked | {"routed_experts_start_len": -2}, "routed_experts_start_len must"),
        (CHAT, OPENAI[CHAT] | {"routed_experts_prompt_start": 1, "routed_experts_start_len": 2}, "different starts"),
    ]:
        assert cause in str(await refusal(client, route, **body))
    async with Ring().serve() as plain:
        for route, body in [*OPENAI.items(), (GENERATE, NATIVE)]:
            assert "--enable-return-routed-experts" in str(await refusal(plain, route, **body | asked))
        reply = await whole(plain, **OPENAI[COMPLETIONS], routed_experts_prompt_start=7)
        assert "routed_experts" not in reply["choices"][0]
    async with Ring(enable_return_routed_experts=True, max_response_entries=500).serve() as small:
        assert "--max-response-entries" in str(await refusal(small, **OPENAI[COMPLETIONS]))
        await whole(small, GENERATE, **NATIVE)
