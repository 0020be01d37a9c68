"""SGLang's /generate and vLLM's token route, over the scripted model."""

import pytest

from samebit.base.integers import ceil_div

from support.client import CHAT, COMPLETIONS, GENERATE, TOKENS, events, fold_frames, refusal, streamed, whole
from support.scripted import Ring
from support.toy_tokenizers import EOS, VOCAB_SIZE, ids

PROMPT = list(b"a prompt that fills more than three pages of the cache")
LETTERS = list(b"abcdefghijklmnopqrstuvwxyz")
SEEDED = {"sampling_seed": 1, "max_new_tokens": 5, "ignore_eos": True}
SCORED = {"input_ids": PROMPT, "return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [9, 3], "rid": "r"}


def steady(replies):
    """Without what may differ from run to run."""
    for reply in replies:
        del reply["meta_info"]["e2e_latency"], reply["meta_info"]["cached_tokens"]
    return replies


async def meta(client, **body):
    return (await whole(client, GENERATE, **SCORED | {"sampling_params": SEEDED} | body))["meta_info"]


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("steps_per_turn", [1, 4, 100])
async def test_backlogged_events_each_match_their_own_lists(incremental, steps_per_turn):
    ring = Ring(incremental_streaming_output=incremental)
    ring.steps_per_turn = steps_per_turn
    outputs = [LETTERS, [*LETTERS[:5], EOS], ids("Sea", 0xE2, 0x82, 0xAC, "weed", "s")]
    sampling = {"sampling_seed": 1, "n": 3, "max_new_tokens": 26, "stop": "€weeds"}
    body = SCORED | {"sampling_params": sampling, "logprob_start_len": 0, "return_prompt_token_ids": True}
    async with ring.serve() as client:
        ring.runner.script(1, *outputs)
        frames = await events(client, GENERATE, **body)
        ring.runner.script(1, *outputs)
        replies = steady(await whole(client, GENERATE, **body))
    assert steady(fold_frames(frames, cumulative=not incremental)) == replies
    assert len([frame for frame in frames if frame["index"] == 0]) == ceil_div(26, steps_per_turn)
    assert [reply["output_ids"] for reply in replies] == outputs
    assert [(reply["text"][:6], reply["meta_info"]["finish_reason"]) for reply in replies] == [
        ("abcdef", {"type": "length", "length": 26}),
        ("abcde", {"type": "stop", "matched": EOS}),
        ("Sea", {"type": "stop", "matched": "€weeds"}),
    ]


async def test_an_event_describes_itself_when_tokens_arrive_while_its_siblings_are_encoded(client, monkeypatch):
    # The ring steps on while a thread renders.
    monkeypatch.setattr("samebit.frontend.transport.responses._LARGE_ENTRIES", 0)
    body = SCORED | {"sampling_params": SEEDED | {"n": 3, "max_new_tokens": 30}}
    frames = await events(client, GENERATE, **body)
    assert steady(fold_frames(frames, cumulative=True)) == steady(await whole(client, GENERATE, **body))


async def test_a_long_cumulative_stream_sends_fewer_events_as_they_grow(ring, client, monkeypatch):
    monkeypatch.setattr("samebit.tokenizer_manager.stream._LONGEST_HOLD", 600)
    ring.checked, ring.runner.window = False, 2
    sampling = SEEDED | {"max_new_tokens": 2000, "logit_bias": {65: 100}}
    frames = await events(client, GENERATE, text="Sea", sampling_params=sampling, return_logprob=True)
    lengths = [len(frame["output_ids"]) for frame in frames]
    assert lengths[:256] == [*range(1, 257)] and sum(lengths[256:]) < 18 * 2000
    bounds = [frame["meta_info"]["output_token_logprobs_bounds"] for frame in frames]
    assert bounds == [[start, end] for start, end in zip([0, *lengths], lengths, strict=False)]
    assert frames[-1]["text"] == "A" * 2000


@pytest.mark.parametrize("mode", ["raw", "processed"])
async def test_vllms_names_for_the_logprobs_modes(client, mode):
    async def scored(written):
        fields = {"seed": 1, "temperature": 0.5, "top_k": 3, "max_tokens": 2, "logprobs": 1, "logprobs_mode": written}
        native = SEEDED | {"temperature": 0.5, "top_k": 3}
        answers = [
            await whole(client, COMPLETIONS, prompt="Sea", **fields),
            await whole(client, CHAT, messages=[{"role": "user", "content": "Sea"}], **fields | {"logprobs": True}),
            await whole(client, TOKENS, token_ids=[1], sampling_params=fields),
        ]
        metas = [
            await meta(client, sampling_params=native, logprobs_mode=written),
            await meta(client, sampling_params=native | {"logprobs_mode": written}),
        ]
        return [answer["choices"] for answer in answers] + [one["output_token_logprobs"] for one in metas]

    by_vllms_name = await scored(f"{mode}_logprobs")
    assert by_vllms_name == await scored(mode)
    assert all(one != other for one, other in zip(by_vllms_name, await scored("tempered"), strict=True))


async def test_the_defaults(client):
    reply = await whole(client, GENERATE, text="Salt marsh", sampling_params={"ignore_eos": True})
    assert (len(reply["output_ids"]), reply["meta_info"]["prompt_tokens"]) == (128, 2)
    assert "output_token_logprobs" not in reply["meta_info"]
    assert "index" not in (await events(client, GENERATE, text="Sea"))[0]
    async with Ring(pages=2).serve() as small:
        reply = await whole(small, GENERATE, text="Sea", sampling_params=SEEDED | {"max_new_tokens": None})
        assert len(reply["output_ids"]) == 31


async def test_output_logprobs_are_tempered_unless_a_mode_is_named(client):
    cool = SEEDED | {"temperature": 0.5}
    for mode, body in [
        ("tempered", {"sampling_params": cool}),
        ("raw", {"sampling_params": cool, "logprobs_mode": "raw"}),
        ("raw", {"sampling_params": cool | {"logprobs_mode": "raw"}}),
    ]:
        same = {"prompt": PROMPT, "seed": 1, "max_tokens": 5, "ignore_eos": True, "temperature": 0.5, "logprobs": 0}
        [choice] = (await whole(client, **same, logprobs_mode=mode))["choices"]
        triples = (await meta(client, **body, return_text_in_logprobs=True))["output_token_logprobs"]
        assert [(value, text) for value, _, text in triples] == list(
            zip(choice["logprobs"]["token_logprobs"], choice["logprobs"]["tokens"], strict=True)
        )


@pytest.mark.parametrize("start", [1, 15, 16, 17, 40, len(PROMPT) - 1, len(PROMPT)])
async def test_logprob_start_len_gives_the_tail_of_the_scores_and_spoils_no_cached_ones(client, start):
    async with Ring(disable_radix_cache=True).serve() as other:
        full = await meta(other, logprob_start_len=0)
    assert [token for _, token, _ in full["input_token_logprobs"]] == PROMPT
    for asked in start, start, 0, start:
        got = await meta(client, logprob_start_len=asked)
        unscored = [[None, token, None] for token in PROMPT[asked : asked + 1]]
        assert got["input_token_logprobs"] == unscored + full["input_token_logprobs"][asked + 1 :]
        for name in "input_top_logprobs", "input_token_ids_logprobs":
            assert got[name] == [None] * len(unscored) + full[name][asked + 1 :]
    assert got["cached_tokens"] >= 47
    assert (await meta(client))["input_token_logprobs"] == []


async def test_listed_tokens_have_the_logprobs_that_they_would_be_scored_with(client):
    for listed in [9, 3], [3], [], [9, 3]:  # over what the one before left in the cache
        got = await meta(client, logprob_start_len=0, token_ids_logprob=listed)
        assert ("input_token_ids_logprobs" in got) == bool(listed)
        for place, token in enumerate(listed):
            for length, triples in (
                (20, got["input_token_ids_logprobs"][20]),
                (len(PROMPT), got["output_token_ids_logprobs"][0]),
            ):
                scored = await meta(
                    client, input_ids=[*PROMPT[:length], token], logprob_start_len=0, cache_salt="apart"
                )
                assert triples[place] == scored["input_token_logprobs"][-1]


@pytest.mark.parametrize("stream", [False, True])
async def test_each_prompt_of_a_batch_has_its_own_parameters(client, stream):
    each = [
        {
            "text": "Sea",
            "rid": "a",
            "sampling_params": SEEDED | {"n": 2},
            "return_logprob": True,
            "token_ids_logprob": [1],
        },
        {
            "text": "Salt marsh",
            "rid": "b",
            "sampling_params": SEEDED | {"n": 3, "top_k": 2},
            "return_logprob": False,
            "token_ids_logprob": None,
        },
        {
            "text": "weed",
            "rid": "a",
            "sampling_params": {"n": 2, "max_new_tokens": 0, "sampling_seed": 2},
            "return_logprob": True,
            "token_ids_logprob": [2, 3],
        },
    ]
    batch = {name: [own[name] for own in each] for name in each[0]} | {"logprob_start_len": 0}
    replies = (
        fold_frames(await events(client, GENERATE, **batch), True) if stream else await whole(client, GENERATE, **batch)
    )
    assert steady(replies) == steady(
        [reply for own in each for reply in await whole(client, GENERATE, **own, logprob_start_len=0)]
    )
    assert [reply["meta_info"]["id"] for reply in replies] == list("aabbbaa")


async def test_what_routers_and_trainers_add_changes_nothing(client):
    added = dict.fromkeys(["return_hidden_states", "background", "no_logs", "return_bytes", "return_entropy"], False)
    sampling = SEEDED | {"top_k": -1, "stop": None, "spaces_between_special_tokens": False, "json_schema": None}
    got = await meta(client, **added, model=None, log_metrics=True, image_data=[], sampling_params=sampling)
    assert got["output_token_logprobs"] == (await meta(client))["output_token_logprobs"]


@pytest.mark.parametrize(
    ("route", "body", "param", "says"),
    [
        (GENERATE, {}, "text", "either"),
        (GENERATE, {"text": "a", "input_ids": [1]}, "text", "either"),
        (GENERATE, {"text": []}, "text", "empty"),
        (GENERATE, {"input_ids": [[1], [VOCAB_SIZE]]}, "input_ids", f"id {VOCAB_SIZE}"),
        (GENERATE, {"text": ["a", "b"], "sampling_params": [{}]}, "sampling_params", "1 values for 2 prompts"),
        (GENERATE, {"text": ["a", "b"], "sampling_params": {"n": 9000}}, "n", "number of prompts"),
        (GENERATE, {"text": "a", "temperature": 0}, "temperature", "belongs inside sampling_params"),
        (GENERATE, {"text": "a", "sampling_params": {"max_tokens": 5}}, "max_tokens", "not supported"),
        (GENERATE, {"text": "a", "sampling_params": {"seed": 5}}, "seed", "not supported"),
        (GENERATE, {"text": "a", "sampling_params": {"stop_regex": "a"}}, "stop_regex", "not supported"),
        (GENERATE, {"text": "a", "sampling_params": [{"max_new_token": 5}]}, "max_new_token", "did you mean"),
        (GENERATE, SCORED | {"logprob_start_len": 55}, "logprob_start_len", "past the prompt's 54"),
        (GENERATE, SCORED | {"logprob_start_len": -2}, "logprob_start_len", "-1 or more"),
        (GENERATE, SCORED | {"token_ids_logprob": [VOCAB_SIZE]}, "token_ids_logprob", f"id {VOCAB_SIZE}"),
        (GENERATE, {"text": ["a", "b"], "token_ids_logprob": [1, [2]]}, "token_ids_logprob", "per prompt"),
        (TOKENS, {"token_ids": [1]}, "sampling_params", "missing"),
        (TOKENS, {"token_ids": [[1]], "sampling_params": {}}, "token_ids", "int"),
        (TOKENS, {"token_ids": [1], "sampling_params": {}, "features": {"mm_hashes": {}}}, "features", "not supported"),
        (TOKENS, {"token_ids": [1], "sampling_params": {}, "logprobs": 0}, "logprobs", "belongs inside"),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_invalid_input_gets_a_400_and_none_of_the_batch_runs(ring, client, route, body, param, says):
    named, message = await refusal(client, route, **body)
    assert (named, says in message, ring.runner.steps) == (param, True, []), message


@pytest.mark.parametrize("ask", [whole, streamed])
@pytest.mark.parametrize("steps_per_turn", [1, 4, 100])
async def test_the_token_route_has_all_n_choices_when_they_end_on_different_steps(ring, client, ask, steps_per_turn):
    ring.steps_per_turn = steps_per_turn
    outputs = [[*LETTERS[index:12], EOS] for index in range(13)]  # the last ends first
    ring.runner.script(1, *outputs)
    sampling = {"n": 13, "seed": 1, "logprobs": 0, "output_kind": 1}
    answer = await ask(client, TOKENS, token_ids=PROMPT, sampling_params=sampling, features=None)
    assert [(choice["index"], choice["token_ids"], choice["finish_reason"]) for choice in answer["choices"]] == [
        (index, output, "stop") for index, output in enumerate(outputs)
    ]
    assert [[entry["token_id"] for entry in choice["logprobs"]["content"]] for choice in answer["choices"]] == outputs
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (len(PROMPT), 91)


@pytest.mark.parametrize("ask", [whole, streamed])
async def test_the_token_routes_logprobs_have_both_shapes_and_true_ranks(client, ask):
    sampling = {"seed": 1, "max_tokens": 30, "ignore_eos": True, "logprobs": 20, "prompt_logprobs": 0}
    answer = await ask(client, TOKENS, token_ids=PROMPT, sampling_params=sampling, return_token_ids=True)
    assert (answer["prompt_token_ids"], len(answer["prompt_logprobs"])) == (PROMPT, len(PROMPT))
    entries = answer["choices"][0]["logprobs"]["content"]
    assert min(entry["rank"] for entry in entries) <= 20 < max(entry["rank"] for entry in entries)
    for entry in entries:
        top = entry.pop("top_logprobs")
        assert top[0] == entry and entry["token"] == f"token_id:{entry['token_id']}"
        by_value = [other["rank"] for other in sorted(top, key=lambda other: -other["logprob"])]
        assert by_value == sorted({*range(1, 21), entry["rank"]})


async def test_the_token_route_in_text_mode(ring, client):
    ring.runner.script(1, ids("Sea", EOS))
    body = {
        "token_ids": PROMPT,
        "sampling_params": {"seed": 1, "logprobs": 0},
        "output_mode": "text",
        "request_id": "x",
    }
    answer = await whole(client, TOKENS, **body)
    [choice] = answer["choices"]
    entry = choice["logprobs"]["content"][0]
    assert (answer["request_id"], choice["text"], entry["token"], bytes(entry["bytes"])) == (
        "generate-tokens-x",
        "Sea",
        "Sea",
        b"Sea",
    )
