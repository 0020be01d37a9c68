"""Each limit lets through a request that reaches it, and names itself to one that passes it. Untidy bodies work."""

import asyncio
import codecs
import gzip
import io
import json
import math
import random
import struct

import pytest

from samebit.base.errors import InvalidRequest
from samebit.config import json_shape
from samebit.config.limits import Limits, flag
from samebit.frontend.transport import json_body
from samebit.frontend.transport.known_fields import HARMLESS, NEUTRAL

from support.client import CHAT, COMPLETIONS, GENERATE, TOKENS, events, refusal, until, whole
from support.scripted import Ring

BODY = {"prompt": "Sea", "max_tokens": 2, "seed": 1, "ignore_eos": True}


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def padded(size):
    return {"user": "x" * (size - len(json.dumps(BODY | {"user": ""})))}


# For each limit: a value for it, and the fields that come to a given size.
CASES = [
    ("max_body_bytes", 999, padded),
    ("max_json_depth", 9, lambda size: {"metadata": nested(size - 1), "logit_bias": {}, "stop": []}),
    ("max_json_items", 30, lambda size: {"metadata": [[], {}, '"[\\', *[""] * (size - 11)]}),
    ("max_prompts", 3, lambda size: {"prompt": ["a"] * size}),
    ("max_text_length", 3, lambda size: {"prompt": "€" * size}),
    ("max_choices", 3, lambda size: {"n": size}),
    ("max_logprobs", 3, lambda size: {"logprobs": size}),
    ("max_logprobs", 3, lambda size: {"prompt_logprobs": size}),
    ("max_response_entries", 9, lambda size: {"max_tokens": size - 1}),
    ("max_response_entries", 36, lambda size: {"n": 2, "prompt": [1] * (size - 32), "logprobs": 2, "echo": True}),
    ("max_stop_strings", 3, lambda size: {"stop": ["never"] * size}),
    ("max_stop_length", 3, lambda size: {"stop": "x" * size}),
    ("max_stop_length", 3, lambda size: {"bad_words": ["x" * size]}),
    ("max_list_items", 3, lambda size: {"stop_token_ids": [1] * size}),
    ("max_list_items", 3, lambda size: {"bad_words": ["x"] * size}),
    ("max_grammar_bytes", 200, lambda size: {"regex": "a" * (size - 102), "ignore_eos": False}),
]
OF_WORKERS = {"max_grammar_ms", "max_grammar_memory"}  # tests/scheduler/test_grammar_workers.py has these


def test_no_limit_is_left_out():
    assert {limit for limit, _, _ in CASES} | OF_WORKERS == set(Limits.__struct_fields__)


@pytest.mark.parametrize(("limit", "value", "fields"), CASES)
async def test_a_limit_is_exact_and_names_its_flag(limit, value, fields):
    ring = Ring(**{limit: value})
    async with ring.serve() as client:
        response = await client.post(COMPLETIONS, json=BODY | fields(value + 1))
        assert response.status == (413 if limit == "max_body_bytes" else 400)
        assert f"the limit is {value} ({flag(limit)})" in (await response.json())["error"]["message"]
        assert not ring.runner.steps
        await whole(client, **BODY | fields(value))


async def test_a_native_batch_is_limited_as_a_whole():
    async with Ring(max_choices=4, max_response_entries=20).serve() as client:
        for sampling, limit in ({"n": 3, "max_new_tokens": 1}, "choices"), ({"max_new_tokens": 10}, "response-entries"):
            await whole(client, GENERATE, text="a", sampling_params=sampling)
            assert f"--max-{limit}" in (await refusal(client, GENERATE, text=["a", "b"], sampling_params=sampling))[1]


async def test_what_a_native_batch_shares_counts_once_for_each_prompt():
    ring, sampling = Ring(max_body_bytes=5000, max_queued_bytes=2000), {"stop": "x" * 1000, "max_new_tokens": 1}
    ring.steps_per_turn = 0
    async with ring.serve() as client:
        assert "--max-body-bytes" in (await refusal(client, GENERATE, text=["a"] * 6, sampling_params=sampling))[1]
        asking = asyncio.create_task(whole(client, GENERATE, text=["a"] * 4, sampling_params=sampling))
        await until(lambda: ring.manager.requests)
        assert (await client.post(COMPLETIONS, json=BODY)).status == 429
        ring.steps_per_turn = 1
        assert len(await asking) == 4


async def test_the_tokenizers_routes_and_the_context_name_their_flags():
    async with Ring(max_prompts=2, max_text_length=3).serve() as client:
        for route, body, named in [
            ("/tokenize", {"prompt": ["a"] * 3}, "--max-prompts"),
            ("/tokenize", {"prompt": "abcd"}, "--max-text-length"),
            ("/detokenize", {"tokens": [[1]] * 3}, "--max-prompts"),
            ("/detokenize", {"tokens": [1] * 4}, "--max-text-length"),
            (COMPLETIONS, BODY | {"max_tokens": 9000}, "--context-length"),
        ]:
            assert named in (await refusal(client, route, **body))[1]


async def test_a_response_with_no_max_tokens_is_limited_as_it_grows():
    ring = Ring(max_response_entries=50)
    async with ring.serve() as client:
        body = {"token_ids": [1], "sampling_params": {"logprobs": 4, "ignore_eos": True, "seed": 1}}
        assert "--max-response-entries" in (await refusal(client, TOKENS, **body))[1]
        *parts, last = await events(client, TOKENS, **body)
        assert "--max-response-entries" in last["error"]["message"]
        assert not any(part["choices"][0]["finish_reason"] for part in parts)
    ring.drain()
    ring.assert_empty()
    assert len(ring.runner.steps) < 100


async def test_a_body_is_measured_as_it_comes_and_after_it_is_unpacked():
    async def endless():
        for _ in range(1000):
            yield b" " * 1000

    async with Ring(max_body_bytes=5000).serve() as client:
        for options in (
            {"data": endless()},
            {"data": gzip.compress(b" " * 10**6), "headers": {"Content-Encoding": "gzip"}},
        ):
            assert (await client.post(COMPLETIONS, **options)).status == 413
        assert (await client.post(COMPLETIONS, data=b"no gzip", headers={"Content-Encoding": "gzip"})).status == 400


def shape(value):
    """Its lists, objects and strings, and its depth."""
    if not isinstance(value, list | dict):
        return isinstance(value, str), 0
    inner = [shape(item) for item in ([*value, *value.values()] if isinstance(value, dict) else value)]
    return 1 + sum(items for items, _ in inner), 1 + max((depth for _, depth in inner), default=0)


def test_a_bodys_shape_is_measured_exactly_wherever_its_pieces_end(monkeypatch):
    rng = random.Random(0)

    def value(depth):
        text = "".join(rng.choices('\\\\"[]{}a€\n', k=rng.randrange(6)))
        items = [value(depth - 1) for _ in range(rng.randrange(4))] if depth else []
        return rng.choice([text, 1, items, items, {f"{text}{at}": item for at, item in enumerate(items)}])

    for _ in range(200):
        monkeypatch.setattr(json_shape, "_PIECE_BYTES", rng.randint(1, 9))
        items, depth = shape(body := {"a": value(5), "b": value(2)})
        data = json.dumps(body, ensure_ascii=rng.random() < 0.5).encode(rng.choice(["utf-8", "utf-16"]))
        assert json_body.decode_body(data, Limits(max_json_items=items, max_json_depth=depth)) == body
        for limit, most in ("max_json_items", items - 1), ("max_json_depth", depth - 1):
            with pytest.raises(InvalidRequest, match=flag(limit)):
                json_body.decode_body(data, Limits(**{limit: most}))


@pytest.mark.parametrize("item", [b"[]", b"{}", b'""'])
async def test_a_body_of_tiny_items_is_refused_before_it_is_decoded(client, item, monkeypatch):
    monkeypatch.setattr(json_body, "_decode", None)
    response = await client.post(COMPLETIONS, data=io.BytesIO(b'{"prompt": [%b1]}' % ((item + b",") * 600_000)))
    assert "--max-json-items" in (await response.json())["error"]["message"]


async def test_so_is_an_endless_list_of_ids_and_so_are_tiny_items_in_a_calls_arguments(monkeypatch):
    call = {"id": "a", "function": {"name": "f", "arguments": json.dumps([[]] * 60)}}
    turn = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [call]}]
    async with Ring(max_json_items=100, max_text_length=10**5).serve() as client:
        await whole(client, "/tokenize", messages=turn)
        assert "--max-json-items" in (await refusal(client, "/tokenize", messages=turn * 2))[1]
        assert "maximum context length" in (await refusal(client, prompt="," * 400_000))[1]
        monkeypatch.setattr(json_body, "_decode", None)
        assert "--max-text-length" in (await refusal(client, prompt=[1] * 250_000))[1]


CLEAN = {"prompt": "Sea\r\n€", "n": 2, "max_tokens": 5, "seed": 1, "logprobs": 1, "logit_bias": {"7": -100}}
TEXT = json.dumps(CLEAN, indent=2, ensure_ascii=False)


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode() + b"\r\n",
        TEXT.encode("utf-16"),
        json.dumps(CLEAN | {"n": 2.0, "max_tokens": 5.0, "seed": 1.0, "logprobs": 1.0}).encode(),
        json.dumps(dict.fromkeys([*NEUTRAL, *HARMLESS]) | CLEAN).encode(),
        json.dumps(CLEAN | {"logit_bias": {7: float("-inf")}}).encode(),
    ],
    ids=["BOM", "CRLF", "UTF-16", "2.0", "nulls", "-Infinity"],
)
@pytest.mark.parametrize("content_type", [None, "application/x-www-form-urlencoded", "text/plain; charset=latin-1"])
async def test_a_body_as_people_write_it_gets_the_clean_ones_answer(client, data, content_type):
    headers = {"Content-Type": content_type} if content_type else {}
    response = await client.post(COMPLETIONS, data=data, headers=headers, skip_auto_headers=["Content-Type"])
    assert (await response.json()).get("choices") == (await whole(client, **CLEAN))["choices"]


WORDS = ["json", "regex", "choice", "grammar", "type", "function", "name", "parameters", "role", "content", "text"]
WORDS += ["schema", "tool_calls", "arguments"]
NUMBERS = [0, 1, 2, 3, -1, -2, 2**31, 2**63, -(2**63), 2**64, 10**30, 0.5, 2.0, 1e-60, 1e300, "7", "nan"]
NUMBERS += [-0.0, 5e-324, math.nan, math.inf, -math.inf]
TEXTS = [*WORDS, "user", "auto", "required", "json_schema", "raw", "(", "{", "", "\x00", "\ud83d", "€"]
NAMES = sorted({*NEUTRAL, *HARMLESS, "tokens", "abort_all"})
VALID = {
    COMPLETIONS: BODY,
    CHAT: {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2},
    GENERATE: {"text": "a", "sampling_params": {"max_new_tokens": 2}},
    TOKENS: {"token_ids": [1], "sampling_params": {"max_tokens": 2}},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [1]},
    "/abort_request": {"rid": "a"},
}


def any_value(rng, depth):
    if depth == 0 or rng.random() < 0.6:
        any_float = struct.unpack("d", rng.randbytes(8))
        return rng.choice(rng.choice([[None, True, False], NUMBERS, TEXTS, any_float]))
    items = [any_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return items if rng.random() < 0.5 else {rng.choice([*WORDS, "1"]): item for item in items}


def any_fields(rng):
    return {name: any_value(rng, depth=3) for name in rng.sample(NAMES, rng.randint(0, 2))}


@pytest.mark.parametrize("route", VALID)
async def test_any_fields_get_an_answer_or_a_4xx(route):
    ring, statuses, rng = Ring(pages=2), set(), random.Random(route)
    async with ring.serve() as client:
        for _ in range(600):
            body = VALID[route] | any_fields(rng)
            if isinstance(body.get("sampling_params"), dict):
                body["sampling_params"] = body["sampling_params"] | any_fields(rng)
            async with client.post(route, json=body) as response:
                text = await response.text()
            statuses.add(response.status)
            assert response.status in (200, 400, 404) and "internal error" not in text, (body, text)
    ring.drain()
    ring.assert_empty()
    assert {200, 400} <= statuses
