"""An error names the field as the client spelled it, lists what would do, and keeps the phrases that clients match."""

import re

import pytest

from samebit import SamplingParams
from samebit.llm.inputs import Translator

from support.client import CHAT, COMPLETIONS, GENERATE, TOKENS, refusal
from support.scripted import Ring

HELLO = {"messages": [{"role": "user", "content": "a"}]}
LONG = "a" * 9000


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        (COMPLETIONS, {"prompt": LONG}, "prompt"),
        (COMPLETIONS, {"prompt": LONG * 100}, "prompt"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 9000}, "max_tokens"),
        (CHAT, {"messages": [{"role": "user", "content": LONG}]}, "messages"),
        (CHAT, HELLO | {"max_completion_tokens": 9000, "stream": True}, "max_completion_tokens"),
        (GENERATE, {"input_ids": [1] * 9000}, "input_ids"),
        (TOKENS, {"token_ids": [1] * 9000, "sampling_params": {}}, "token_ids"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_prompt_that_is_too_long_gets_openais_words(client, route, body, param):
    named, message = await refusal(client, route, **body)
    assert named == param and message.startswith("This model's maximum context length is 8192 tokens")


async def test_a_small_pool_gets_the_same_words_and_its_own_flag():
    async with Ring(pages=2).serve() as client:
        message = (await refusal(client, prompt="a" * 40))[1]
    assert "This model's maximum context length is 32 tokens" in message and "--max-total-tokens" in message


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        (CHAT, HELLO | {"max_completion_tokens": -1}, "max_completion_tokens"),
        (CHAT, HELLO | {"max_tokens": -1}, "max_tokens"),
        (CHAT, HELLO | {"logprobs": True, "top_logprobs": 99}, "top_logprobs"),
        (GENERATE, {"text": "a", "sampling_params": {"max_new_tokens": -1}}, "max_new_tokens"),
        (GENERATE, {"text": ["a"], "sampling_params": [{"min_new_tokens": 999}]}, "min_new_tokens"),
        (GENERATE, {"text": "a", "sampling_params": {"sampling_seed": 2**64}}, "sampling_seed"),
        (GENERATE, {"text": "a", "return_logprob": True, "top_logprobs_num": 99}, "top_logprobs_num"),
        (GENERATE, {"input_ids": [10**6]}, "input_ids"),
        (TOKENS, {"token_ids": [10**6], "sampling_params": {}}, "token_ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_field_is_named_as_the_client_spelled_it(client, route, body, field):
    named, message = await refusal(client, route, **body)
    assert named == field and field in message.replace(",", " ").split()
    assert not re.search(r"--[\w-]*_", message)  # a flag keeps its name


@pytest.mark.parametrize(
    ("route", "body", "values"),
    [
        (COMPLETIONS, {"prompt": "a", "logprobs_mode": "x"}, ["raw", "tempered", "processed"]),
        (GENERATE, {"text": ["a"], "sampling_params": [{"logprobs_mode": "x"}]}, ["raw", "tempered", "processed"]),
        (CHAT, HELLO | {"tool_choice": "any"}, ["none", "auto", "required"]),
        (CHAT, HELLO | {"response_format": {"type": "json"}}, ["text", "json_object", "json_schema"]),
        ("/pause_generation", {"mode": "x" * 10**4}, ["abort", "retract", "in_place"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_wrong_enum_lists_the_right_values(client, route, body, values):
    message = (await refusal(client, route, **body))[1]
    assert set(values) <= set(message.partition("must be one of ")[2].split(", ")) and len(message) < 300


def test_python_lists_them_too():
    with pytest.raises(ValueError, match=r"must be one of .*tempered"):
        Translator(None, "raw").call("a", SamplingParams(logprobs_mode="x"), "0")
