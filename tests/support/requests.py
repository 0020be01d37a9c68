"""Requests for the scripted ring, and the answer that each must get however it is run."""

import random

from msgspec.structs import replace

from samebit._messages import GenerationParams
from samebit.tokenizer_manager._request import Request

from support.scripted import Ring


def tokens(count, seed=0):
    return tuple(random.Random(seed).choices(range(256), k=count))


def request(*prompts, **params):
    params = {"seed": 1, "logprobs": 2, "max_tokens": 4, "ignore_eos": True} | params
    own = {name: params.pop(name) for name in Request.__struct_fields__ if name in params}
    return Request(prompts=prompts, params=GenerationParams(**params), **own)


def answer(stream, chunks):
    return [choice.scores for choice in stream.choices], [replace(chunk, request=0) for chunk in chunks]


async def alone(request):
    [result] = await Ring(disable_radix_cache=True).run(request)
    return answer(*result)


async def run_checked(ring, *requests):
    """Runs the requests together, checks each against its run alone, and returns their cached tokens."""
    results = await ring.run(*requests)
    assert [answer(*result) for result in results] == [await alone(request) for request in requests]
    ring.assert_empty()
    return [stream.cached_tokens for stream, _ in results]
