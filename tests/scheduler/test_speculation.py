"""Speculation saves steps and changes no bit."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samebit.base.errors import RequestError
from samebit.base.generation import GenerationParams
from samebit.protocol.grammar import Format, Grammar
from samebit.tokenizer_manager.request import Request

from support.client import metrics, streamed, whole
from support.models import PASSAGE, SMOL
from support.scripted import NAN, Ring
from support.server import launch
from support.toy_tokenizers import EOS

A, B = b"ab"
COPYING = {"max_tokens": 60, "allowed_token_ids": (A,)}


def speculating(**settings):
    return Ring(**settings, disable_speculation=False)


def request(prompt=(A,) * 20, grammar=None, bad_words=(), **params):
    params = GenerationParams(**{"seed": 1, "logprobs": 2} | params)
    return Request(prompts=(tuple(prompt),), params=params, grammar=grammar, bad_words=bad_words)


async def outputs(ring, *requests):
    answers = await ring.run(*requests)
    ring.drain()
    ring.assert_empty()
    return [[(chunk.results, chunk.text, chunk.finish_reason) for chunk in chunks] for _, chunks in answers]


# With two tokens to choose from, and a bias towards one, drafts are often right and often wrong.
requests = st.builds(
    request,
    prompt=st.lists(st.sampled_from([A, A, B]), min_size=1, max_size=40),
    n=st.integers(1, 3),
    seed=st.integers(0, 99),
    max_tokens=st.integers(30, 56),
    min_tokens=st.sampled_from([0, 25]),
    temperature=st.sampled_from([0, 0.7, 2]),
    frequency_penalty=st.sampled_from([0, 0.1]),
    logprobs_mode=st.sampled_from(["raw", "processed"]),
    logit_bias=st.sampled_from([((A, 2.0), (EOS, -3.0)), ((A, 7.0),)]),
    allowed_token_ids=st.just((A, B, EOS)),
    stop=st.sampled_from([(), ("aaaaaaab",)]),
    bad_words=st.sampled_from([(), ("aaaaaaaaa",)]),
)


@pytest.mark.parametrize("overlap", [pytest.param(False, marks=pytest.mark.slow), True])
def test_any_requests_give_the_same_bits_with_and_without(overlap):
    totals = {"drafted": 0, "accepted": 0, "preemptions": 0}

    @settings(max_examples=120)
    @given(st.lists(requests, min_size=1, max_size=3), st.sampled_from([6, 9, 64]), st.booleans())
    def compare(batch, pages, uncached):
        ring = speculating(pages=pages, disable_radix_cache=uncached, overlap=overlap)
        expected = asyncio.run(outputs(Ring(), *batch))
        assert asyncio.run(outputs(ring, *batch)) == expected
        # Again with the output in the prompt, which reads the pages that speculation wrote and the cache kept.
        tokens = batch[0].prompts[0] + tuple(result.token for result in expected[0][0][0])
        again = request(tokens[:-1], max_tokens=1)
        assert asyncio.run(outputs(ring, again)) == asyncio.run(outputs(Ring(), again))
        load = ring.manager.load
        for name, count in zip(totals, (load.drafted_tokens, load.accepted_tokens, load.preemptions), strict=True):
            totals[name] += count

    compare()
    assert totals["drafted"] > totals["accepted"] + 1000 > 2000 and totals["preemptions"] > 10


async def test_a_step_takes_as_many_guesses_as_it_has_spare_rows():
    for n, steps in (1, [[12]] * 4 + [[11]]), (2, [[6, 6]] * 9 + [[5, 5]]), (7, [[1] * 7] * 59):
        ring = speculating()
        await outputs(ring, request(n=n, **COPYING))
        assert ring.runner.steps[1:] == steps


async def test_there_is_no_draft_beside_a_prefill_or_under_a_grammar():
    ring = speculating(chunked_prefill_size=20)
    await outputs(ring, request(**COPYING), request(range(60), max_tokens=1))
    assert ring.runner.steps[:5] == [[20], [1, 20], [1, 20], [1, 20], [12]]
    ring = speculating()
    await outputs(ring, request(grammar=Grammar({"answer": Format("regex", "a{30}", "regex")}), max_tokens=40))
    assert ring.runner.steps[1:] == [[1]] * 30


async def test_wrong_guesses_soon_cost_nothing():
    ring = speculating()
    # Every three tokens in a row have been seen before, and were followed by another token then.
    output = list(range(100, 140))
    prompt = [token for i in range(38) for token in (*output[i : i + 3], 0)]
    ring.runner.script(1, [*output[:4], 0, 0, 0, output[4], 0, *output[5:]])  # the zeros go to the drafts' rows
    [[(results, _, _)]] = await outputs(ring, request(prompt, max_tokens=40))
    assert [result.token for result in results] == output
    assert ring.runner.steps[3:] == [[4], [2]] + [[1]] * 35


async def test_an_end_token_in_the_middle_of_a_right_guess_ends_the_choice():
    ring = speculating()
    ring.runner.script(1, [A, A, B, EOS, A, A])
    [[(results, _, finish_reason)]] = await outputs(ring, request([A, A, B, EOS] * 5))
    assert ([result.token for result in results], finish_reason, len(ring.runner.steps)) == ([A, A, B, EOS], "stop", 2)
    assert ring.manager.load.accepted_tokens == 2


async def test_nan_counts_only_in_a_row_that_is_used():
    ring = speculating()
    ring.runner.script(1, [A, B, NAN])
    assert len((await outputs(ring, request(max_tokens=4)))[0][0][0]) == 4
    ring.runner.script(1, [A, A, NAN])
    with pytest.raises(RequestError, match="NaN"):
        await outputs(ring, request(max_tokens=4))


@pytest.mark.slow
async def test_the_real_model_at_any_temperature():
    body = {"prompt": f"{PASSAGE[:95]} " * 4 + PASSAGE[:12], "max_tokens": 40, "seed": 1, "logprobs": 2}
    bodies = [body | {"temperature": t} for t in (0, 0.7, 1.1)] + [
        body | {"n": 2, "top_p": 0.5, "presence_penalty": 0.2}
    ]
    answers, accepted = [], []
    for ask, flags in (whole, ["--disable-speculation"]), (streamed, []):
        with launch(SMOL, *flags) as server:
            async with server.client() as client:
                for body in bodies:
                    answers.append((await ask(client, **body))["choices"])
                    accepted.append((await metrics(client))["vllm:spec_decode_num_accepted_tokens_total"].value)
    assert answers[4:] == answers[:4]
    assert 0 == accepted[3] < accepted[4] < accepted[5] < accepted[6] < accepted[7], accepted
