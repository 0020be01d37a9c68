"""Speculation saves steps and changes no bit."""

import asyncio
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samebit.base.errors import RequestError
from samebit.base.generation import GenerationParams
from samebit.config.settings import Settings
from samebit.engine import prepare_model
from samebit.protocol.grammar import Format, Grammar
from samebit.scheduler.batching import lookup
from samebit.scheduler.devices.cpu import Cpu
from samebit.scheduler.grammar.interface import Refusal
from samebit.scheduler.runner.runner import ModelRunner
from samebit.scheduler.scheduler import Scheduler
from samebit.tokenizer_manager.request import Request

from support.client import metrics, streamed, whole
from support.drafts import KINDS, count_accepted_guesses
from support.grammars import LocalWorker
from support.models import PASSAGE, SMOL, save, tiny_llama
from support.scripted import NAN, Ring
from support.server import launch
from support.toy_tokenizers import EOS, VOCAB_SIZE

A, B = b"ab"
COPYING = {"max_tokens": 60, "allowed_token_ids": (A,)}


def speculating(**settings):
    return Ring(**settings, disable_speculation=False)


def regex(source):
    return Grammar({"answer": Format("regex", source, "regex")})


def request(prompt=(A,) * 20, grammar=None, bad_words=(), cache_salt=None, **params):
    params = GenerationParams(**{"seed": 1, "logprobs": 2} | params)
    return Request(prompts=(tuple(prompt),), params=params, grammar=grammar, bad_words=bad_words, cache_salt=cache_salt)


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
    grammar=st.sampled_from([None, None, regex("(a*ba)*")]),
)


@pytest.mark.parametrize("overlap", [pytest.param(False, marks=pytest.mark.slow), True])
def test_any_requests_give_the_same_bits_with_and_without(overlap):
    totals = {"drafted": 0, "accepted": 0, "preemptions": 0}
    seen = Counter()

    @settings(max_examples=120)
    @given(st.lists(requests, min_size=1, max_size=3), st.sampled_from([6, 9, 64]), st.booleans(), st.booleans())
    def compare(batch, pages, uncached, chunked):
        ring = speculating(
            pages=pages, disable_radix_cache=uncached, overlap=overlap, chunked_prefill_size=5 if chunked else 512
        )
        count_accepted_guesses(ring, seen)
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
    assert all(seen[kind] > 10 for kind in KINDS), seen


async def test_a_step_takes_as_many_guesses_as_it_has_spare_rows():
    for n, rows in (1, [12]), (2, [6, 6]), (7, [2] * 5 + [1] * 2), (12, [1] * 12):
        ring = speculating()
        await outputs(ring, request(n=n, **COPYING))
        assert [sorted(step, reverse=True) for step in ring.runner.steps[1:4]] == [rows] * 3


async def test_the_spare_rows_go_to_the_choice_that_repeats_itself():
    ring = speculating()
    await outputs(ring, request(**COPYING), request(range(20), max_tokens=9, temperature=2))
    assert ring.runner.steps[2:4] == [[11, 1]] * 2


async def test_a_prefill_leaves_its_spare_rows_to_drafts():
    for chunk, beside in (4, 8), (20, 1):
        ring = speculating(chunked_prefill_size=chunk)
        await outputs(ring, request(**COPYING), request(range(80), max_tokens=1))
        assert [beside, chunk] in ring.runner.steps


UNIQUE = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"  # nothing in it repeats, so only another choice can tell what follows


@pytest.mark.parametrize(
    ("second", "settings", "shares"),
    [
        ({}, {}, True),
        ({"cache_salt": "other"}, {}, False),
        ({"prompt": b"ac"}, {}, False),
        ({}, {"disable_radix_cache": True}, False),
    ],
)
async def test_requests_share_guesses_only_with_one_prompt_and_one_cache(second, settings, shares):
    ring = speculating(max_running_requests=1, **settings)
    first = {"prompt": b"ab", "grammar": regex(UNIQUE), "max_tokens": 50, "allowed_token_ids": (*range(256), EOS)}
    both = request(**first), request(**first | second | {"seed": 2})
    assert await outputs(ring, *both) == await outputs(Ring(), *both)
    assert ring.manager.load.accepted_tokens > 25 if shares else not ring.manager.load.drafted_tokens


async def test_a_group_keeps_only_its_latest_outputs(monkeypatch):
    monkeypatch.setattr(lookup, "_MOST_FINISHED", 100)
    ring, kept, keep = speculating(), [], lookup.Group.keep
    monkeypatch.setattr(lookup.Group, "keep", lambda group, one: keep(group, one) or kept.append(len(group.finished)))
    await outputs(ring, request(n=5, max_tokens=19, ignore_eos=True))
    assert kept == [40, 80, 100, 100] and not ring.scheduler.speculator._groups


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("late", [False, True])
async def test_a_matcher_sees_the_same_tokens_with_and_without(overlap, late, monkeypatch):
    """So it reaches a limit at the same token, as this one does at its 50th."""
    send, receive, sent, masks = LocalWorker.send, LocalWorker.receive, [], iter(range(10**6))
    monkeypatch.setattr(LocalWorker, "send", lambda worker, token: sent[-1].append(token) or send(worker, token))
    monkeypatch.setattr(
        LocalWorker, "receive", lambda *given: Refusal("a limit") if len(sent[-1]) == 50 else receive(*given)
    )
    for ring in Ring(), speculating(overlap=overlap):
        sent.append([])
        ring.workers.late = lambda _: late and next(masks) % 5 == 0
        with pytest.raises(RequestError, match="a limit"):
            await outputs(ring, request(grammar=regex("([ab]0123){99}"), max_tokens=99))
    assert sent[0] == sent[1] and len(sent[0]) == 50
    assert ring.scheduler.speculator.drafted > ring.scheduler.speculator.accepted > 15


@pytest.mark.parametrize("overlap", [False, True])
async def test_a_fault_in_a_grammars_further_draws_costs_only_the_draft(overlap, caplog):
    ring, sent = speculating(overlap=overlap), request(grammar=regex("([ab]0123){99}"), max_tokens=40)
    submit = ring.runner.submit

    def submit_or_raise(queries, forward):
        if queries.kept_rows and queries.draws[0].row == 2:
            raise ValueError
        return submit(queries, forward)

    ring.runner.submit = submit_or_raise
    assert await outputs(ring, sent) == await outputs(Ring(), sent)
    assert caplog.records and ring.scheduler.speculator.accepted


@pytest.mark.parametrize(("overlap", "logit_rows"), [(False, 64), (True, 5)])
async def test_a_real_model_under_a_grammar_computes_each_logit_once(tmp_path, overlap, logit_rows):
    folder, answers, asked = str(save(tiny_llama(vocab_size=VOCAB_SIZE), tmp_path)), [], Counter()
    sampled = {"max_tokens": 50, "top_k": 3, "frequency_penalty": 0.1, "logprobs_mode": "processed"}
    batch = request(grammar=regex("([ab]0123){99}"), n=2, **sampled), request(**COPYING)
    for disabled in True, False:
        settings = Settings(model_path=folder, max_total_tokens=512, disable_speculation=disabled)
        device = Cpu(settings, config := prepare_model(settings))
        device.logit_rows = logit_rows
        ring, runner = Ring(pages=32), ModelRunner(config, settings, device)
        runner.overlaps = overlap
        ring.scheduler = Scheduler(runner, settings, ring.workers)
        ring.open_session()
        count_accepted_guesses(ring, seen := Counter())
        count_logit_rows(runner.shard, asked)
        answers.append(await outputs(ring, *batch))
    assert answers[0] == answers[1] and seen["guessed under a grammar"] > 20
    assert set(asked.values()) == {1}


def count_logit_rows(shard, asked):
    forward, logits, passes = shard.forward, shard.logits, []
    shard.forward = lambda prepared: passes.append(object()) or forward(prepared)
    shard.logits = lambda first, end: asked.update((passes[-1], row) for row in range(first, end)) or logits(first, end)


async def test_wrong_guesses_soon_cost_nothing():
    # Every three tokens in a row have been seen before, and were followed by another token then.
    output = list(UNIQUE.encode())
    prompt = [token for i in range(34) for token in (*output[i : i + 3], 0)]
    ring = speculating()
    [[(results, _, _)]] = await outputs(
        ring, request(prompt, regex(UNIQUE), allowed_token_ids=tuple(output), max_tokens=36)
    )
    assert [result.token for result in results] == output
    assert ring.runner.steps[3] > [1] and ring.runner.steps[-10:] == [[1]] * 10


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
