"""A choice that is given its output so far goes on as it would have. A failover rests on that."""

import random

import pytest
from msgspec.structs import replace

from samebit.detokenizer.chunker import Chunker
from samebit.protocol.grammar import Format, Grammar
from samebit.protocol.messages import Chunk, merge

from support.requests import request, tokens
from support.scripted import CONFIG, Ring
from support.toy_tokenizers import EOS, PAD, ids, sentencepiece, wordpiece

PROMPT = tokens(27)
LETTERS, SPLIT = tuple(b"abc"), (*"€é".encode(), *b"ab", PAD, 265, 266)
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.7, "presence_penalty": 0.4}
CASES = {
    "penalties": PENALTIES | {"allowed_token_ids": (*LETTERS, *PROMPT[:4]), "logprobs_mode": "processed"},
    "min_tokens": {"min_tokens": 9, "ignore_eos": False, "logit_bias": ((EOS, 9),), "stop": ("a",)},
    "bad words": {"bad_words": ("ab", "cca"), "allowed_token_ids": LETTERS, "return_sampling_mask": True},
    "regex": {"grammar": Grammar({"answer": Format("regex", "[ab]{3}€[0-9]{4}é+", "regex")}), "ignore_eos": False},
    "stop strings": {"stop": ("abca", "bbb", "cacc"), "allowed_token_ids": LETTERS, "min_tokens": 8},
    "split characters": {"allowed_token_ids": SPLIT, "stop": ("€a€",), "return_routed_experts": True},
    "prompt logprobs": {"prompt_logprobs": 1, "return_entropy": True},
}
RINGS = {
    "plain": {},
    "overlap": {"overlap": True, "chunked_prefill_size": 16},
    "speculation": {"disable_speculation": False},
    "preemption": {"pages": 7},
    "sliding": {"window": 16, "chunked_prefill_size": 16},
    "recurrent": {"states": 24, "snapshot_interval": 16},
}


async def chunks_of(ring, *requests):
    """For each choice of the requests, its prompt's scores and its chunks as the detokenizer cut them."""
    sent = []
    async with ring.manager.generate(*requests) as stream:
        while ring.busy:
            ring.step_scheduler()
            ring.step_detokenizer()
            sent += [message for message in ring.to_manager if isinstance(message, Chunk)]
            ring.step_manager()
        await stream.whole()
    own = ([one for one in sent if one.choice == number] for number in range(len(stream.choices)))
    unnumbered = ([replace(chunk, request=0, choice=0) for chunk in chunks] for chunks in own)
    return [(choice.scores, chunks) for choice, chunks in zip(stream.choices, unnumbered, strict=True)]


def resumed(asked, results, **params):
    return replace(asked, outputs=(tuple(one.token for one in results),), params=replace(asked.params, **params))


def check_every_cut(calm, resumptions):
    """From a chunk's end, the very chunks follow. From any other token, the same results and the same ending."""
    scores, chunks = calm
    whole, starts = merge(chunks), [chunk.start for chunk in chunks]
    for cut, (own_scores, own) in enumerate(resumptions):
        rest = merge(own)
        assert (own_scores, rest.results, rest.text_offsets) == (scores, whole.results[cut:], whole.text_offsets[cut:])
        assert (rest.finish_reason, rest.stop_reason) == (whole.finish_reason, whole.stop_reason)
        assert rest.text == whole.text[rest.text_offsets[0] :]
        if cut in starts:
            assert own == chunks[starts.index(cut) :]


@pytest.mark.parametrize("kind", RINGS)
@pytest.mark.parametrize("case", CASES)
async def test_it_goes_on_from_every_position(case, kind):
    asked = request(PROMPT, max_tokens=18, seed=len(case + kind), **CASES[case])
    [calm] = await chunks_of(Ring(enable_return_routed_experts=True), asked)
    results = merge(calm[1]).results
    ring = Ring(enable_return_routed_experts=True, **RINGS[kind])
    check_every_cut(calm, await chunks_of(ring, *(resumed(asked, results[:cut]) for cut in range(len(results)))))
    ring.assert_empty()
    assert len(results) > 8


async def test_a_resumed_choice_is_preempted_and_gets_drafts():
    asked = request(PROMPT, max_tokens=60, allowed_token_ids=LETTERS[:2], frequency_penalty=0.1)
    [(_, calm)] = await chunks_of(Ring(), asked)
    ring = Ring(pages=8, disable_speculation=False)
    again = [replace(resumed(asked, merge(calm).results[:cut]), cache_salt=str(cut)) for cut in (3, 4)]
    assert [chunks for _, chunks in await chunks_of(ring, *again)] == [calm[3:], calm[4:]]
    assert ring.scheduler.policy.preemptions and ring.scheduler.speculator.accepted


@pytest.mark.parametrize("tokenizer", [sentencepiece(), wordpiece()])
async def test_other_tokenizers_go_on_from_every_position(tokenizer):
    pieces = ["<0xE2>", "<0x82>", "<0xAC>", "▁oak", "oak", "▁", "<s>", "sea", "##weed", "tea", "."]
    allowed = tuple({*map(tokenizer.token_to_id, pieces)} - {None})
    ring = Ring(tokenizer=tokenizer, config=replace(CONFIG, eos_token_ids=()))
    asked = request((3, 4), max_tokens=24, allowed_token_ids=allowed, starts_text=True)
    [calm] = await chunks_of(ring, asked)
    again = (resumed(asked, merge(calm[1]).results[:cut], n=2) for cut in range(24))
    check_every_cut(calm, (await chunks_of(ring, *again))[::2])


async def test_a_stop_string_still_does_not_count_in_a_thought(ring):
    output = list(b" <think>a.b</think>\nc.d")
    asked = request(PROMPT, max_tokens=40, stop=(".", " <t"), stop_in_reasoning=False)
    ring.runner.script(1, output)
    [calm] = await chunks_of(ring, asked)
    whole, resumptions = merge(calm[1]), []
    assert whole.text == " <think>a.b</think>\nc"
    for cut in range(whole.end):
        ring.runner.script(1, output[cut:])
        resumptions += await chunks_of(ring, resumed(asked, whole.results[:cut]))
    check_every_cut(calm, resumptions)


@pytest.mark.parametrize("case", CASES)
async def test_siblings_branch_as_each_would_alone(case):
    ring = Ring(enable_return_routed_experts=True)
    asked = request(PROMPT, max_tokens=18, **CASES[case])
    [(_, calm)] = await chunks_of(ring, asked)
    for cut in random.Random(0).sample(range(1, 8), 3):
        branching = resumed(asked, merge(calm).results[:cut], n=3)
        [(stream, _)] = await ring.run(branching)
        alone = (replace(branching, params=replace(asked.params, seed=choice.seed)) for choice in stream.choices)
        assert await chunks_of(ring, branching) == await chunks_of(ring, *alone)
    ring.assert_empty()


async def test_siblings_share_one_replay_of_the_text(ring, monkeypatch):
    fed, feed = [], Chunker.feed
    monkeypatch.setattr(Chunker, "feed", lambda self, sampled: fed.append(sampled) or feed(self, sampled))
    await ring.run(request(PROMPT, n=20, max_tokens=101, outputs=(tokens(100),)))
    assert len(fed) == 100 + 20


async def test_scores_that_are_cached_past_the_prompt_are_not_the_prompts(ring):
    asked = request(PROMPT, max_tokens=40, prompt_logprobs=0, outputs=(tokens(30, seed=1),))
    calm = await chunks_of(Ring(), asked)
    await ring.run(request(PROMPT + asked.outputs[0], max_tokens=0, prompt_logprobs=0))
    assert await chunks_of(ring, asked) == calm


async def test_an_output_with_a_stop_string_ends_at_once(ring):
    [(_, chunks)] = await ring.run(request(PROMPT, n=2, stop=("Sea",), outputs=(tuple(ids("s", "Sea", ".")),)))
    assert [(one.start, one.end, one.finish_reason, one.stop_reason) for one in chunks] == [(3, 3, "stop", "Sea")] * 2
    ring.assert_empty()
