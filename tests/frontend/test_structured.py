"""Structured output, over the scripted model, which left to itself says anything at all."""

import json
import re

import jsonschema
import pytest

from samebit.base.generation import GenerationParams
from samebit.protocol.commands import Continue, Pause
from samebit.protocol.grammar import Format, Grammar
from samebit.scheduler.grammar.interface import Compile
from samebit.tokenizer_manager.request import Request

from support import toy_tokenizers
from support.client import CHAT, GENERATE, TOKENS, refusal, streamed, whole
from support.requests import alone, answer, command
from support.scripted import Ring
from support.toy_tokenizers import EOS, ids

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "depths": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["name", "depths"],
    "additionalProperties": False,
}
SEEDED = {"prompt": "Salt marsh", "seed": 1, "n": 8, "max_tokens": 400, "logprobs": 1, "return_token_ids": True}
GBNF = 'root ::= word (" " word)?\nword ::= "Sea" | [x-z]'


def as_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema, "strict": True}}}


def validates(text):
    return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))


def matches(pattern):
    return re.compile(pattern).fullmatch


async def texts(client, **body):
    choices = (await whole(client, **SEEDED | body))["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    return [choice["text"] for choice in choices]


@pytest.mark.parametrize(
    ("body", "fits"),
    [
        (as_schema(SCHEMA), validates),
        ({"structured_outputs": {"json": json.dumps(SCHEMA)}}, validates),
        ({"guided_json": SCHEMA}, validates),
        ({"structured_outputs": {"json": {"const": [1, {}]}, "disable_any_whitespace": True}}, "[1,{}]".__eq__),
        (
            {"response_format": {"type": "json_object"}, "logit_bias": {ord("}"): 9}},
            lambda text: type(json.loads(text)) is dict,
        ),
        ({"structured_outputs": {"regex": r"^\d{2}/(Sea|€)$"}}, matches("[0-9]{2}/(Sea|€)")),
        ({"regex": "a\n?b"}, matches("a\n?b")),
        (
            {"structured_outputs": {"choice": ["Sea", "Seaweed", '"🌊\x7f\\', ""]}},
            ["Sea", "Seaweed", '"🌊\x7f\\', ""].__contains__,
        ),
        ({"structured_outputs": {"grammar": GBNF}}, matches("(Sea|[x-z])( (Sea|[x-z]))?")),
        ({"ebnf": 'start: "(" start? ")"'}, lambda text: text == "(" * (len(text) // 2) + ")" * (len(text) // 2)),
    ],
    ids=lambda value: "" if callable(value) else str(value)[:50],  # no addresses: workers must agree on the names
)
async def test_every_choice_fits(client, body, fits):
    assert [text for text in await texts(client, **body) if not fits(text)] == []


async def test_the_other_routes_give_the_same_constrained_tokens(client):
    chat = await whole(
        client, CHAT, messages=[{"role": "user", "content": "Sea"}], seed=1, return_token_ids=True, **as_schema(SCHEMA)
    )
    prompt, [choice] = chat["prompt_token_ids"], chat["choices"]
    assert validates(choice["message"]["content"])
    native = await whole(
        client, GENERATE, input_ids=prompt, sampling_params={"json_schema": json.dumps(SCHEMA), "sampling_seed": 1}
    )
    tokens = await whole(
        client, TOKENS, token_ids=prompt, sampling_params={"structured_outputs": {"json": SCHEMA}, "seed": 1}
    )
    assert native["output_ids"] == tokens["choices"][0]["token_ids"] == choice["token_ids"]


async def test_a_choice_is_the_same_forked_preempted_streamed_or_alone(client):
    body = SEEDED | as_schema(SCHEMA) | {"max_tokens": 90}
    crowded = Ring(pages=6)
    async with crowded.serve() as other:
        choices = (await streamed(other, **body))["choices"]
    assert crowded.scheduler.policy.preemptions > 0
    for choice in choices:
        assert (await whole(client, **body | {"n": 1, "seed": choice["seed"]}))["choices"] == [choice | {"index": 0}]


async def test_raw_logprobs_are_the_models_and_processed_ones_the_masks(client):
    body = SEEDED | {"n": 1, "regex": "Sea|x", "logprobs": 4}
    [raw] = (await whole(client, **body))["choices"]
    [scored] = (
        await whole(client, prompt=raw["prompt_token_ids"] + raw["token_ids"], echo=True, logprobs=4, max_tokens=0)
    )["choices"]
    assert raw["logprobs"]["top_logprobs"] == scored["logprobs"]["top_logprobs"][2:]
    [processed] = (await whole(client, **body, logprobs_mode="processed"))["choices"]
    assert {label for label, value in processed["logprobs"]["top_logprobs"][0].items() if value > -9999} == {
        "S",
        "Sea",
        "x",
    }


async def test_how_a_grammar_ends(client):
    eager = {"regex": "a{2,5}", "logit_bias": {EOS: 100}}
    assert set(await texts(client, **eager)) == {"aa"}
    assert set(await texts(client, **eager, min_tokens=4)) == {"aaaa"}
    assert set(await texts(client, **eager, min_tokens=9)) == {"aaaaa"}
    assert set(await texts(client, regex="a{2}", ignore_eos=True, stop_token_ids=ids("."))) == {"aa"}


async def test_blanks_come_to_an_end(client):
    assert set(await texts(client, json_schema={"const": []}, logit_bias={ord(" "): 100})) == {"[" + " " * 24 + "]"}


async def test_a_sentencepiece_grammar_sees_the_spaces_that_the_client_gets():
    async with Ring(tokenizer=toy_tokenizers.sentencepiece()).serve() as client:
        assert set(await texts(client, guided_choice=["oak", " oak €"])) == {"oak", " oak €"}


def constrained(pattern, **params):
    grammar = Grammar({"answer": Format("regex", pattern, "regex")})
    return Request(prompts=((1,),), params=GenerationParams(**params), grammar=grammar)


@pytest.mark.parametrize("overlap", [False, True])
async def test_a_late_mask_delays_its_own_choice_alone_and_changes_no_bit(overlap):
    ring = Ring(overlap=overlap)
    shaped = constrained("[a-z]{9}", n=2, seed=1, logprobs=2)
    plain = Request(prompts=((1,),), params=GenerationParams(ignore_eos=True))
    stuck = []
    ring.workers.late = lambda worker: worker is (stuck or stuck.append(worker) or stuck)[0]
    async with ring.manager.generate(shaped) as stream, ring.manager.generate(plain) as running:
        ring.step(20)
        assert running.complete and [choice.finished for choice in stream.choices] == [False, True]
        assert stream.choices[0].received == 1
        steps = len(ring.runner.steps)
        ring.step(3)
        assert len(ring.runner.steps) == steps and not (ring.scheduler.stepping or ring.scheduler.idle)
        ring.workers.late = lambda _: False
        ring.drain()
        assert answer(stream, await stream.whole()) == await alone(shaped)
    ring.assert_empty()


async def test_a_batch_of_grammars_takes_turns_with_a_later_one():
    ring = Ring(max_running_requests=8)
    async with ring.manager.generate(*(constrained(f"a{{{count}}}") for count in range(1, 81))):
        ring.step(2)
        async with ring.manager.generate(constrained("later")):
            ring.drain()
    compiled = [order.grammar for order in ring.workers.orders if isinstance(order, Compile) and order.timed]
    assert len(compiled) == 81 and any("later" in grammar for grammar in compiled[:34])


async def test_a_grammar_that_has_left_the_cache_gives_the_same_bits(ring):
    requests = [constrained(f"[a-z]{{3,{most}}}", seed=1, n=2, logprobs=1) for most in range(4, 44)]
    await command(ring, Pause("in_place"))
    async with ring.manager.generate(requests[0]) as stream, ring.manager.generate(*requests[1:]):
        ring.drain()
        await command(ring, Continue())
        ring.drain()
        assert answer(stream, await stream.whole()) == await alone(requests[0])
    again = [order.timed for order in ring.workers.orders if isinstance(order, Compile) and "{3,4}" in order.grammar]
    assert again == [True, False]  # once for both of its choices
    assert len(ring.workers.open) == 32


async def test_steps_go_on_while_a_grammar_compiles_and_an_abort_then_leaves_nothing(ring):
    ring.workers.held = True
    plain = Request(prompts=((1,),), params=GenerationParams(ignore_eos=True))
    async with ring.manager.generate(constrained("a")) as waiting, ring.manager.generate(plain) as running:
        async with ring.manager.generate(constrained("b")):
            ring.step(16)
        ring.step()
        assert (running.complete, waiting.completion_tokens, len(ring.scheduler.grammars.waiting)) == (True, 0, 1)
        ring.workers.held = False
        ring.drain()
        assert [chunk.text for chunk in await waiting.whole()] == ["a"]
    ring.assert_empty()


@pytest.mark.parametrize(
    ("body", "param", "says"),
    [
        (as_schema({"type": "colour"}), "response_format", "colour"),
        (as_schema({"type": "array", "uniqueItems": True}), "response_format", "uniqueItems"),
        (as_schema({"$ref": "#/nowhere"}), "response_format", "nowhere"),
        (as_schema({"type": "string", "minLength": 3, "maxLength": 1}), "response_format", "Unsatisfiable"),
        (as_schema({"description": "x" * 600000}), "response_format", "limit is 524288"),
        (as_schema(None), "response_format", "json_schema.schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"shema": {}}}}, "shema", "did you mean"),
        ({"structured_outputs": {"schema": SCHEMA}}, "schema", "not supported"),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, "schema", "inside json_schema"),
        ({"json_schema": "{"}, "json_schema", "line 1"),
        ({"json_schema": "[]"}, "json_schema", "must be an object"),
        ({"regex": "(?=a)"}, "regex", "look-around"),
        ({"guided_choice": []}, "guided_choice", "nothing to choose"),
        ({"ebnf": "root ::= missing"}, "ebnf", "missing"),
        ({"ebnf": "start: <|no such token|>"}, "ebnf", "enforced"),
        ({"ebnf": 'start: %regex {"substring_chunks": ["", ""]}'}, None, "has a fault of its own"),
        ({"ebnf": "start: <|unknown|>"}, None, "the grammar cannot be followed"),
        ({"regex": "[a-z]?" * 1000 + "!"}, None, "too complex"),
        ({"regex": "a", "structured_outputs": {"choice": ["a"]}}, "regex", "both"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag", "not supported"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos", "end on"),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_a_bad_grammar_gets_a_400_even_in_a_stream(ring, client, body, param, says):
    named, message = await refusal(client, **SEEDED | body, stream=True)
    assert (named, says in message, ring.runner.steps) == (param, True, []), message
    assert "limits." not in message


async def test_a_fault_that_shows_only_after_some_tokens_is_a_400_too(ring, client):
    grammar = 'start: "a" endless\nendless: endless "b"'
    assert "the grammar cannot be followed" in (await refusal(client, **SEEDED, ebnf=grammar))[1]
    ring.drain()
    ring.assert_empty()


@pytest.mark.parametrize(
    "body",
    [
        {"allowed_token_ids": [EOS], "min_tokens": 2},
        {"allowed_token_ids": [97], "regex": "b"},
        {"bad_words": ["b"], "guided_choice": ["b"]},
    ],
)
async def test_constraints_that_leave_no_token_get_a_400(client, body):
    assert "leave no token to draw" in (await refusal(client, **SEEDED | body))[1]


async def test_schemas_in_one_batch_that_python_finds_equal_stay_apart(client):
    orders = ({"properties": {key: {"const": 0} for key in names}, "required": ["a", "b"]} for names in ("ab", "ba"))
    schemas = [{"const": 1}, {"const": True}, *(o | {"type": "object", "additionalProperties": False} for o in orders)]
    each = [{"json_schema": schema, "sampling_seed": 1} for schema in schemas]
    replies = await whole(client, GENERATE, text=["Sea"] * 4, sampling_params=each)
    assert ["".join(reply["text"].split()) for reply in replies] == ["1", "true", '{"a":0,"b":0}', '{"b":0,"a":0}']
