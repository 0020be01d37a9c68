"""Chunks lose, double and misalign nothing, however late they are read."""

import asyncio
import copy
import sys
import tracemalloc

import pytest

from samebit.base.errors import RequestError
from samebit.base.generation import GenerationParams
from samebit.frontend.dialects.answer import StreamOptions
from samebit.frontend.routes.completions import _Body, _Completion
from samebit.frontend.transport.request_log import Record
from samebit.protocol.messages import Chunk, Sampled
from samebit.tokenizer_manager.request import Request

from support.client import events, fold, streamed, whole
from support.scripted import NAN, Ring
from support.toy_tokenizers import EOS, ids

PROMPT = ids("Salt", " marsh", " is", " green")
LETTERS = list(b"abcdefghijklmnopqrstuvwxyz" * 200)
either_way = pytest.mark.parametrize("ask", [whole, streamed])


def request(**params):
    return Request(prompts=(tuple(PROMPT),), params=GenerationParams(**{"seed": 1, "logprobs": 2} | params))


def parts(stream):
    """Each event's text and labels, checking that it has a logprob for each token and no others."""
    choices = [event["choices"][0] for event in stream]
    for choice in choices:
        start, end = choice["token_bounds"]
        assert [len(values) for values in choice["logprobs"].values()] == [end - start] * 4
    return [(choice["text"], choice["logprobs"]["tokens"]) for choice in choices]


@pytest.mark.parametrize("max_tokens", [0, 3])
async def test_streamed_echo_with_logprobs_0_and_token_ids(ring, client, max_tokens):
    ring.runner.script(1, ids(".", " we", "ed"))
    stream = await events(client, prompt=PROMPT, echo=True, logprobs=0, max_tokens=max_tokens, seed=1)
    [choice] = fold(stream)
    logprobs, count = choice["logprobs"], 4 + max_tokens
    tokens = ["Salt", " marsh", " is", " green", ".", " we", "ed"][:count]
    assert choice["text"] == "".join(tokens)
    assert logprobs["tokens"] == tokens
    assert logprobs["text_offset"] == [0, 4, 10, 13, 19, 20, 23][:count]
    first, *rest = logprobs["token_logprobs"]
    assert first is None and all(value < 0 for value in rest)
    assert logprobs["top_logprobs"] == [None, *({label: value} for label, value in zip(tokens[1:], rest, strict=True))]


@either_way
@pytest.mark.parametrize("steps_per_turn", [1, 4, 100])
async def test_choices_that_end_on_different_steps_all_arrive(ring, client, ask, steps_per_turn):
    ring.steps_per_turn = steps_per_turn
    outputs = [[*LETTERS[index:12], EOS] for index in range(13)]  # the last ends first, on its first token
    ring.runner.script(1, *outputs)
    answer = await ask(client, prompt=PROMPT, n=13, seed=1, max_tokens=12, logprobs=0, return_token_ids=True)
    assert [choice["index"] for choice in answer["choices"]] == list(range(13))
    assert [choice["token_ids"] for choice in answer["choices"]] == [output[:12] for output in outputs]
    assert [choice["text"] for choice in answer["choices"]] == ["abcdefghijkl"[index:] for index in range(13)]
    assert [choice["finish_reason"] for choice in answer["choices"]] == ["length"] + ["stop"] * 12
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (4, 90)


@pytest.mark.parametrize("backlog", [1, 2, 27, 300])
async def test_queued_chunks_have_just_their_own_logprobs_and_bounds(ring, backlog):
    ring.runner.script(1, LETTERS)
    async with ring.manager.generate(request(max_tokens=backlog + 5)) as stream:
        for _ in range(backlog):
            ring.step_scheduler()
        results = [message.result for message in ring.to_detokenizer if isinstance(message, Sampled)]
        ring.step_detokenizer()
        queued = [message for message in ring.to_manager if isinstance(message, Chunk)]
        assert [(c.start, c.end, c.results) for c in queued] == [(i, i + 1, (results[i],)) for i in range(backlog)]

        ring.step_manager()
        updates = stream.updates()
        [taken] = await anext(updates)
        assert (taken.start, taken.end, taken.results) == (0, backlog, tuple(results))
        assert (taken.text, taken.text_offsets) == (bytes(LETTERS[:backlog]).decode(), tuple(range(backlog)))

        before = copy.deepcopy([taken, queued])
        ring.drain()
        [rest] = await anext(updates)
        assert (rest.start, rest.end, len(rest.results)) == (backlog, backlog + 5, 5)
        assert [taken, queued] == before


@pytest.mark.parametrize("cause", ["time", "abort", "error"])
async def test_a_thinned_stream_does_not_keep_the_tokens_that_it_holds(ring, monkeypatch, cause):
    monkeypatch.setattr("samebit.tokenizer_manager.stream._LONGEST_HOLD", 0.01 if cause == "time" else 600)
    ring.checked = False
    ring.runner.script(1, LETTERS)
    async with ring.manager.generate(request(max_tokens=400)) as stream:
        updates = stream.updates(thinned=True)
        ring.step(300)
        [first] = await anext(updates)
        ring.step(2)
        waiting = asyncio.ensure_future(anext(updates))
        await asyncio.sleep(0)
        assert not waiting.done()
        if cause == "abort":
            ring.manager.abort(None)
        elif cause == "error":
            stream.fail(RequestError("broken"))
        [held] = await asyncio.wait_for(waiting, 30)
        assert (held.start, held.end) == (first.end, first.end + 2)


async def test_the_cost_of_a_token_does_not_grow_with_the_output(ring):
    """Counts, not time: lines of Python run, bytes sent, and bytes allocated, from the scheduler to the event."""
    ring.checked, ring.runner.window = False, 4
    ring.runner.script(1, LETTERS)
    options = {"max_tokens": 4100, "logprobs": 5, "stop": ("never",), "frequency_penalty": 0.1}
    async with ring.manager.generate(request(**options)) as stream:
        rendered = _Completion(stream, {}, _Body(prompt="", logprobs=5), ring.manager.labels.__getitem__).events(
            StreamOptions(), Record("")
        )

        async def cost_of_a_token():
            lines = 0

            def count(frame, event, arg):
                nonlocal lines
                lines += 1
                return count

            ring.wire_bytes, tracer = 0, sys.gettrace()
            tracemalloc.start()
            sys.settrace(count)
            ring.step()
            event = await anext(rendered)
            sys.settrace(tracer)
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            return lines, ring.wire_bytes, len(event), peak

        async def cost_after(steps):
            ring.step(steps)
            await anext(rendered)
            # The least of a few, since a list that grows is now and then moved.
            return [min(column) for column in zip(*[await cost_of_a_token() for _ in range(6)], strict=True)]

        early, late = await cost_after(26 * 15), await cost_after(26 * 140 - 6)
    assert late == pytest.approx(early, rel=0.1)


@pytest.mark.parametrize("steps_per_turn", [2, 5, 100])
async def test_merging_a_backlog_of_several_choices_loses_and_moves_nothing(ring, client, steps_per_turn):
    outputs = [[EOS], LETTERS[:11], [*LETTERS[3:6], EOS], ids("Sea", "weed", " tea", "weed", "s"), LETTERS[7:18]]
    body = {"prompt": PROMPT, "n": 5, "seed": 1, "max_tokens": 11, "logprobs": 2, "return_token_ids": True}
    streams = []
    for ring.steps_per_turn in 1, steps_per_turn:
        ring.runner.script(1, *outputs)
        streams.append(await events(client, **body, stop="weeds"))
    promptly, late = streams
    assert len(late) < len(promptly), "no backlog formed"
    assert fold(late) == fold(promptly)
    assert [choice["token_ids"] for choice in fold(late)] == outputs


async def test_text_held_for_a_stop_string_leaves_with_its_tokens(ring, client):
    ring.runner.script(1, ids("Sea", "weed", " tea", "."))
    body = {"prompt": PROMPT, "seed": 1, "max_tokens": 4, "logprobs": 1}
    held = await events(client, **body, stop="weeds")
    assert parts(held) == [("Sea", ["Sea"]), ("weed tea", ["weed", " tea"]), (".", ["."])]
    ring.runner.script(1, ids("Sea", "weed", " tea", "."))
    assert fold(held) == (await whole(client, **body))["choices"]


async def test_a_split_character_leaves_with_all_of_its_tokens(ring, client):
    ring.runner.script(1, ids("Sea", 0xE2, 0x82, 0xAC, "."))
    stream = await events(client, prompt=PROMPT, seed=1, max_tokens=5, logprobs=0)
    assert parts(stream) == [("Sea", ["Sea"]), ("€", [r"bytes:\xe2", r"bytes:\x82", r"bytes:\xac"]), (".", ["."])]
    assert fold(stream)[0]["logprobs"]["text_offset"] == [0, 3, 3, 3, 4]


@pytest.mark.parametrize(("last", "text"), [("weed", "weed"), (0xE2, "\ufffd")])
async def test_held_text_is_released_when_max_tokens_ends_the_choice(ring, client, last, text):
    ring.runner.script(1, ids("Sea", last))
    stream = await events(client, prompt=PROMPT, seed=1, max_tokens=2, logprobs=0, stop="weeds")
    assert [text for text, _ in parts(stream)] == ["Sea", text]
    assert fold(stream)[0]["finish_reason"] == "length"


@either_way
@pytest.mark.parametrize(("include", "text"), [(False, "Seawe"), (True, "Seaweed t")])
async def test_a_stop_string_trims_only_the_text(ring, client, ask, include, text):
    ring.runner.script(1, ids("Sea", "weed", " tea", "."))
    answer = await ask(client, prompt=PROMPT, seed=1, logprobs=0, stop="ed t", include_stop_str_in_output=include)
    [choice] = answer["choices"]
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (text, "stop", "ed t")
    assert choice["logprobs"]["tokens"] == ["Sea", "weed", " tea"]
    assert answer["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize("run_ahead", [0, 1, 20])
async def test_how_far_the_scheduler_ran_past_a_stop_string_never_shows(ring, run_ahead):
    ring.runner.script(1, [*ids("Sea", "weed", "s", "."), NAN], LETTERS)
    async with ring.manager.generate(request(n=2, max_tokens=30, stop=("weed",))) as stream:
        for _ in range(2 + run_ahead):
            ring.step_scheduler()
        ring.step(2)
        assert ring.manager.load.running == 1
        ring.drain()
        assert [(chunk.end, chunk.text[:4]) for chunk in await stream.whole()] == [(2, "Sea"), (30, "abcd")]
    ring.assert_empty()


@pytest.mark.parametrize("fault", ["lost token", "lost chunk", "doubled chunk"])
async def test_a_gap_or_an_overlap_is_an_error_and_not_a_short_answer(ring, fault):
    ring.runner.script(1, LETTERS)
    async with ring.manager.generate(request(max_tokens=9)) as stream:
        ring.step(2)
        ring.step_scheduler()
        if fault == "lost token":
            ring.to_detokenizer.clear()
        ring.step_detokenizer()
        ring.to_manager *= 2 if fault == "doubled chunk" else 0
        ring.drain()
        with pytest.raises(RequestError, match="internal error: choice 0"):
            await stream.whole()
    ring.assert_empty()


async def test_nan_fails_its_own_request_and_no_other(ring):
    [(_, expected)] = await Ring().run(request(seed=2, ignore_eos=True))
    ring.runner.script(1, LETTERS, [*LETTERS[:3], NAN])
    async with (
        ring.manager.generate(request(seed=2, ignore_eos=True)) as neighbour,
        ring.manager.generate(request(n=2)) as poisoned,
    ):
        ring.drain()
        assert await neighbour.whole() == expected
        with pytest.raises(RequestError, match="NaN"):
            await poisoned.whole()
    ring.assert_empty()


async def test_an_error_in_a_stream_is_an_event_after_the_tokens_so_far(ring, client):
    ring.runner.script(1, [*ids("Sea", "weed"), NAN])
    *before, last = await events(client, prompt=PROMPT, seed=1)
    assert [(event["choices"][0]["text"], event["choices"][0]["finish_reason"]) for event in before] == [
        ("Sea", None),
        ("weed", None),
    ]
    assert (last["error"]["code"], last["error"]["type"]) == (500, "InternalServerError")
