"""The benchmark asks for the work that it says, and counts only what came back."""

import random

import pytest
from serving import WrongAnswer, count_tokens
from workloads import WORKLOADS

from support.client import whole


def test_the_workloads_sizes():
    def sizes(name):
        return [(len(body["prompt"]), body["max_tokens"]) for body in WORKLOADS[name].requests(random.Random())]

    assert (sizes("single"), sizes("rollout"), sizes("score")) == ([(64, 128)] * 2, [(256, 128)] * 4, [(4, 1)] * 8)
    prompts, outputs = zip(*sizes("chat"), strict=True)
    assert (sorted(prompts), sorted(outputs)) == (list(range(128, 253, 4)), list(range(64, 127, 2)))


async def test_a_short_answer_is_an_error(client):
    body = {"prompt": [[1, 2, 3], [4, 5]], "echo": True, "logprobs": 1, "max_tokens": 2, "ignore_eos": True}
    answer = await whole(client, **body)
    assert (count_tokens(body, [answer], True), count_tokens(body, [answer], False)) == (5, 4)
    with pytest.raises(WrongAnswer, match="6 output tokens"):
        count_tokens(body | {"max_tokens": 3}, [answer], False)
    with pytest.raises(WrongAnswer, match="9 logprobs"):
        count_tokens(body, [await whole(client, **body | {"echo": False})], True)
