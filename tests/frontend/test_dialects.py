"""Every way in, on the real model through the real processes: the four routes, the openai SDK and Python."""

import asyncio
import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from samebit import LLM, AsyncEngineArgs, AsyncLLM, RequestOutputKind, SamplingParams

from support.client import CHAT, GENERATE, TOKENS, events, fold_frames, streamed, until_metric, whole
from support.models import SMOL
from support.server import launch

pytestmark = pytest.mark.slow
MESSAGES = [{"role": "user", "content": "Write one short line about the sea, in French."}]
SAMPLING = {"n": 3, "temperature": 0.9, "top_p": 0.95, "top_k": 200, "frequency_penalty": 0.2, "stop": ["."]}
SEED, LENGTH, ALTERNATIVES = 11, 24, 2


@pytest.fixture(scope="module")
def server():
    with launch(SMOL) as server:
        yield server


@pytest.fixture
async def client(server):
    async with server.client() as client:
        yield client


@pytest.fixture
def sdk(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as sdk:
        yield sdk


# Each of these gives a (text, positions) per choice. A position is the token, and the logprobs of it and the best ones.
def labelled(entries):
    return {int(label.removeprefix("token_id:")): value for label, value in entries}


def from_completion(choice):
    best = (labelled(position.items()) for position in choice["logprobs"]["top_logprobs"])
    return choice["text"], list(zip(choice["token_ids"], best, strict=True))


def from_chat(choice):
    positions = choice["logprobs"]["content"]
    best = (labelled((entry["token"], entry["logprob"]) for entry in [p, *p["top_logprobs"]]) for p in positions)
    return choice["message"]["content"], list(zip(choice["token_ids"], best, strict=True))


def from_tokens(choice):
    best = ({e["token_id"]: e["logprob"] for e in [p, *p["top_logprobs"]]} for p in choice["logprobs"]["content"])
    return choice["text"], list(zip(choice["token_ids"], best, strict=True))


def from_generate(reply):
    pairs = zip(reply["meta_info"]["output_token_logprobs"], reply["meta_info"]["output_top_logprobs"], strict=True)
    best = ({token: value for value, token, _ in [own, *others]} for own, others in pairs)
    return reply["text"], list(zip(reply["output_ids"], best, strict=True))


def from_python(*parts):
    tokens = [token for part in parts for token in part.token_ids]
    best = ({token: entry.logprob for token, entry in position.items()} for part in parts for position in part.logprobs)
    return "".join(part.text for part in parts), list(zip(tokens, best, strict=True))


async def test_one_seeded_request_gives_the_same_bits_every_way(client):
    seeded = SAMPLING | {"seed": SEED, "max_tokens": LENGTH}
    with_ids = seeded | {"return_token_ids": True, "return_tokens_as_token_ids": True}
    prompt = (await whole(client, "/tokenize", messages=MESSAGES))["tokens"]
    got = {}
    for ask in whole, streamed:
        chat = await ask(client, CHAT, messages=MESSAGES, **with_ids, logprobs=True, top_logprobs=ALTERNATIVES)
        got["chat", ask] = [from_chat(choice) for choice in chat["choices"]]
        completion = await ask(client, prompt=prompt, **with_ids, logprobs=ALTERNATIVES)
        got["completion", ask] = [from_completion(choice) for choice in completion["choices"]]
        sampling = seeded | {"logprobs": ALTERNATIVES}
        tokens = await ask(client, TOKENS, token_ids=prompt, sampling_params=sampling, output_mode="text")
        got["tokens", ask] = [from_tokens(choice) for choice in tokens["choices"]]

    native = {"input_ids": prompt, "return_logprob": True, "top_logprobs_num": ALTERNATIVES, "logprobs_mode": "raw"}
    native["sampling_params"] = SAMPLING | {"sampling_seed": SEED, "max_new_tokens": LENGTH}
    got["generate", whole] = [from_generate(reply) for reply in await whole(client, GENERATE, **native)]
    frames = await events(client, GENERATE, **native)
    got["generate", streamed] = [from_generate(reply) for reply in fold_frames(frames, cumulative=True)]

    params = SamplingParams(**seeded, logprobs=ALTERNATIVES)
    with LLM(SMOL) as llm:
        got["LLM.chat"] = [from_python(choice) for choice in llm.chat(MESSAGES, params)[0].outputs]
        got["LLM.generate"] = [from_python(choice) for choice in llm.generate(prompt, params)[0].outputs]
    with AsyncLLM.from_engine_args(AsyncEngineArgs(model=SMOL)) as engine:
        for params.output_kind in RequestOutputKind:
            outputs = [output async for output in engine.generate({"prompt_token_ids": prompt}, params, "r")]
            counted = outputs if params.output_kind is RequestOutputKind.DELTA else outputs[-1:]
            parts = [part for output in counted for part in output.outputs]
            got[params.output_kind] = [from_python(*(p for p in parts if p.index == index)) for index in range(3)]

    expected = got["chat", whole]
    assert len({len(positions) for _, positions in expected}) > 1, "the choices should end on different steps"
    assert got == dict.fromkeys(got, expected) and len(got) == 13


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    climate: Literal["dry", "wet"]
    coastal: bool


def test_the_sdks_accumulator_gives_the_whole_response(sdk):
    request = {"model": SMOL, "messages": MESSAGES, "n": 3, "seed": 1, "stop": [".", ","]}
    request |= {"logprobs": True, "top_logprobs": 2}
    expected = sdk.chat.completions.create(**request)
    with sdk.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        accumulated = stream.get_final_completion()
    assert [(c.message.role, c.message.content, c.logprobs, c.finish_reason) for c in accumulated.choices] == [
        ("assistant", c.message.content, c.logprobs, c.finish_reason) for c in expected.choices
    ]
    assert accumulated.usage.completion_tokens == sum(len(choice.logprobs.content) for choice in expected.choices)


def test_the_sdk_parses_into_a_model(sdk):
    messages = [{"role": "user", "content": "Describe the capital of France in JSON."}]
    answer = sdk.chat.completions.parse(model=SMOL, messages=messages, response_format=Place, temperature=0)
    assert answer.choices[0].message.parsed.city == "Paris"


def test_the_sdk_gets_a_tool_call_and_sends_it_back(sdk):
    messages = [{"role": "user", "content": "Look up the capital of France."}]
    request = {"model": SMOL, "tools": [openai.pydantic_function_tool(Place)], "temperature": 0, "max_tokens": 100}
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    [choice] = sdk.chat.completions.parse(messages=messages, **request, **forced).choices
    with sdk.chat.completions.stream(messages=messages, **request, **forced) as stream:
        [accumulated] = stream.get_final_completion().choices
    [call], [streamed_call] = choice.message.tool_calls, accumulated.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "Place")
    assert isinstance(call.function.parsed_arguments, Place)
    assert (streamed_call.id, streamed_call.function) == (call.id, call.function)

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "It has 2 million people."}]
    [answer] = sdk.chat.completions.create(messages=messages, **request | {"max_tokens": 4}, tool_choice="none").choices
    assert answer.message.content and answer.message.tool_calls is None


async def test_200_samples_under_a_schema_validate_and_repeat_under_load(client):
    tags = {"type": "array", "items": {"type": "string", "pattern": "^[a-z]{2,8}$"}, "maxItems": 2}
    fields = {"name": {"type": "string"}, "depth": {"type": "integer", "minimum": 1, "maximum": 500}, "tags": tags}
    schema = {"type": "object", "properties": fields, "required": ["name", "depth"], "additionalProperties": False}
    body = {"messages": [{"role": "user", "content": "Describe a fish in JSON."}], "max_tokens": 48, "logprobs": True}
    body |= {"response_format": {"type": "json_schema", "json_schema": {"name": "fish", "schema": schema}}}

    together = (await whole(client, CHAT, **body, n=200, seed=1))["choices"]
    ended = [choice["message"]["content"] for choice in together if choice["finish_reason"] != "length"]
    assert len(together) == 200 and len(set(ended)) > 100
    for text in ended:
        jsonschema.validate(json.loads(text), schema)

    load = asyncio.create_task(whole(client, prompt="The sea", n=16, max_tokens=4000, ignore_eos=True))
    await until_metric(client, "vllm:num_requests_running", 16)
    again = await asyncio.gather(*(streamed(client, CHAT, **body, seed=choice["seed"]) for choice in together))
    assert load.cancel()
    assert [answer["choices"] for answer in again] == [[choice | {"index": 0}] for choice in together]
