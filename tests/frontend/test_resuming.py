"""`resume_token_ids` on each route: the cut part and the reply together are the calm run."""

import asyncio
import base64
import io

import numpy as np
import pytest

from samebit import training_sample
from samebit.text.markup import harmony
from samebit.tokenizer_manager.admission import is_quick

from support import toy_templates
from support.client import CHAT, COMPLETIONS, GENERATE, TOKENS, events, join_ranges, metrics, refusal, until, whole
from support.requests import request, tokens
from support.scripted import Ring
from support.toy_tokenizers import EOS, PAD, VOCAB_SIZE, byte_level, with_special

FIELD, PROMPT = "resume_token_ids", list(tokens(20))
PENALISED = {"frequency_penalty": 0.6, "top_k": 5, "logit_bias": dict.fromkeys(b"abcde", 50), "return_entropy": True}
SAMPLING = PENALISED | {"seed": 3, "max_tokens": 14, "return_sampling_mask": True, "logprobs_mode": "processed"}
MESSAGES = [{"role": "user", "content": "Sea"}]
BODIES = {
    COMPLETIONS: lambda own: SAMPLING | own | {"prompt": "Sea", "echo": True, "logprobs": 1, "return_token_ids": True},
    CHAT: lambda own: SAMPLING | own | {"messages": MESSAGES, "logprobs": True, "return_message_token_ids": True},
    TOKENS: lambda own: {"token_ids": PROMPT, "sampling_params": SAMPLING | own | {"logprobs": 1}},
}
_JOINED = {"text", "content", "token_ids", "tokens", "token_logprobs", "top_logprobs", "text_offset", "sampling_mask"}
_JOINED |= {"entropy", "reasoning", "reasoning_content", "tool_calls"}


@pytest.fixture
def ring():
    return Ring(enable_return_routed_experts=True, tool_call_parser="hermes", reasoning_parser="think")


def rows(encoded):
    return np.load(io.BytesIO(base64.b64decode(encoded))).tolist()


def joined(cut, rest):
    """Two parts of a choice as one. What is not a list or a text is as the second has it."""
    both = cut | rest
    for name in cut.keys() & rest.keys():
        if name in _JOINED and None not in (cut[name], rest[name]):
            both[name] = cut[name] + rest[name]
        elif isinstance(cut[name], dict):
            both[name] = joined(cut[name], rest[name])
    if "token_bounds" in cut:
        assert cut["token_bounds"][1] == rest["token_bounds"][0]
        both["token_bounds"] = [cut["token_bounds"][0], rest["token_bounds"][1]]
        both["weight_versions"] = join_ranges(cut["weight_versions"], rest["weight_versions"])
    return both


@pytest.mark.parametrize("route", BODIES)
async def test_a_reply_cut_anywhere_and_its_resumption_are_the_calm_one(client, route):
    async def ask(**own):
        reply = await whole(client, route, **BODIES[route](own))
        return reply["choices"][0], rows(reply["choices"][0].pop("routed_experts")), reply["usage"]

    calm, routes, usage = await ask()
    for length in range(1, 14):
        cut, before, _ = await ask(max_tokens=length)
        rest, after, own = await ask(resume_token_ids=cut["token_ids"])
        assert (joined(cut, rest), before + after) == (calm, routes)
        assert (own["prompt_tokens"], own["completion_tokens"]) == (usage["prompt_tokens"], 14 - length)
        assert own["prompt_tokens_details"]["cached_tokens"] <= own["prompt_tokens"]
    counted = await metrics(client)
    assert counted["vllm:generation_tokens_total"].value == 14 * 14


async def test_an_aborted_choice_of_a_group_is_resumed_with_its_own_seed(ring, client):
    body = {"prompt": PROMPT, "seed": 5, "n": 3, "max_tokens": 30, "logprobs": 0, "return_token_ids": True}
    body |= {"allowed_token_ids": [*"€ab".encode()], "stop": "aab", "presence_penalty": 1, "min_tokens": 20}
    calm = (await whole(client, **body))["choices"]
    ring.steps_per_turn, asking = 0, asyncio.create_task(whole(client, **body))
    await until(lambda: ring.to_scheduler)
    ring.step(12)
    ring.manager.abort(None)
    ring.steps_per_turn = 1
    for cut, expected in zip((await asking)["choices"], calm, strict=True):
        assert cut["finish_reason"] == "abort" and cut["token_ids"]
        again = body | {"n": 1, "seed": cut["seed"], FIELD: cut["token_ids"]}
        [rest] = (await whole(client, **again))["choices"]
        assert joined(cut, rest) | {name: expected[name] for name in ("index", "routed_experts")} == expected


async def test_the_first_event_of_a_resumed_stream_has_what_concerns_the_prompt(client):
    body = {"prompt": PROMPT, "seed": 1, "return_token_ids": True, "prompt_logprobs": 0}
    body |= {"allowed_token_ids": [97], FIELD: [97] * 30, "max_tokens": 33}
    options = {"include_usage": True, "continuous_usage_stats": True}
    *stream, last = await events(client, **body, stream_options=options)
    first, [calm] = stream[0]["choices"][0], (await whole(client, **body | {FIELD: []}))["choices"]
    assert first["token_bounds"][0] == 30 and calm["token_bounds"] == [0, 33]
    assert (first["prompt_token_ids"], first["prompt_logprobs"]) == (PROMPT, calm["prompt_logprobs"])
    assert stream[-1]["usage"]["completion_tokens"] == last["usage"]["completion_tokens"] == 3
    usage = (await whole(client, **body | {"prompt_logprobs": None}))["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] == 20
    counted = await metrics(client)
    assert counted["vllm:prefix_cache_hits_total"].value <= counted["vllm:prefix_cache_queries_total"].value


@pytest.mark.parametrize("stream", [False, True])
async def test_generate_resumes_each_prompt_of_a_batch(client, stream):
    sampling = {"sampling_seed": 2, "max_new_tokens": 9, "frequency_penalty": 2, "regex": "[a-d]{12}"}
    body = {"input_ids": [PROMPT, PROMPT[:5], PROMPT[:7]], "sampling_params": sampling, "return_logprob": True}
    calm, cuts = await whole(client, GENERATE, **body, logprob_start_len=0), (4, 0, 8)
    body |= {FIELD: [one["output_ids"][:cut] for one, cut in zip(calm, cuts, strict=True)], "logprob_start_len": 0}
    if stream:
        last = {frame["index"]: frame for frame in await events(client, GENERATE, **body)}
    replies = [last[index] for index in range(3)] if stream else await whole(client, GENERATE, **body)
    for expected, cut, rest in zip(calm, cuts, replies, strict=True):
        meta, calm_meta = rest["meta_info"], expected["meta_info"]
        assert (rest["output_ids"], rest["text"]) == (expected["output_ids"][cut:], expected["text"][cut:])
        assert meta["output_token_logprobs"] == calm_meta["output_token_logprobs"][cut:]
        assert all(meta[name] == calm_meta[name] for name in ("finish_reason", "input_token_logprobs", "prompt_tokens"))
        assert meta["completion_tokens"] == meta["output_token_logprobs_length"] == 9 - cut
        assert [(part["start"], part["end"]) for part in meta["weight_versions"]] == [(cut, 9)]


async def test_completions_resume_each_prompt_of_a_batch_and_branch(client):
    body = {"prompt": ["Sea", "Salt"], "seed": 1, "n": 2, "max_tokens": 8, "return_token_ids": True, "ignore_eos": True}
    calm = [choice["token_ids"] for choice in (await whole(client, **body))["choices"]]
    rest = [one["token_ids"] for one in (await whole(client, **body, **{FIELD: [calm[0][:2], calm[3][:5]]}))["choices"]]
    assert (rest[0], rest[3]) == (calm[0][2:], calm[3][5:]) and rest[0] != rest[1] and rest[2] != rest[3]


@pytest.mark.parametrize(("said", "length", "given_out"), [("a€b.", 2, "a\ufffd"), ("a€ST!b.", 5, "a€S")])
async def test_after_a_cut_by_max_tokens_the_first_offset_says_where_the_text_goes_on(
    ring, client, said, length, given_out
):
    async def ask(start, **own):
        ring.runner.script(1, said.encode()[start:])
        return (await whole(client, prompt="Sea", seed=1, stop=["ST!", "."], logprobs=0, **own))["choices"][0]

    calm, cut = await ask(0), await ask(0, max_tokens=length)
    rest = await ask(length, resume_token_ids=list(said.encode()[:length]))
    assert cut["text"] == given_out
    assert cut["text"][: rest["logprobs"]["text_offset"][0]] + rest["text"] == calm["text"]


CALL = '<tool_call>{"name": "now"}</tool_call>'
HARMONY_CALL = "<|channel|>commentary to=functions.now<|message|>{}"
NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("own", "said"),
    [
        ({"tool_call_parser": "hermes", "reasoning_parser": "think"}, f"<think>a\n€</think>\nb{CALL}c<{CALL}"),
        (
            {"tokenizer": with_special([*harmony.TAGS]), "template": toy_templates.HARMONY},
            f"<|channel|>analysis<|message|>a€{NEXT}<|channel|>commentary<|message|>bc{NEXT}{HARMONY_CALL}",
        ),
    ],
    ids=["inline", "harmony"],
)
async def test_a_message_goes_on_from_each_events_end_and_is_refused_where_it_cannot(own, said):
    ring, output = Ring(**own), [*own.get("tokenizer", byte_level()).encode(said).ids, EOS]
    body = {"messages": MESSAGES, "seed": 1, "tools": [{"function": {"name": "now"}}], "return_token_ids": True}
    async with ring.serve() as client:

        async def ask(start, **more):
            ring.runner.script(1, output[start:])
            async with client.post(CHAT, json=body | more | {FIELD: output[:start]}) as response:
                reply = await response.json()
            return reply["choices"][0] if response.ok else (response.status, reply["error"]["param"])

        calm, refused = await ask(0), set()
        for length in range(1, len(output)):
            cut, rest = await ask(0, max_tokens=length), await ask(length)
            if rest == (400, FIELD):
                refused.add(length)
                continue
            both = joined(cut, rest)["message"]
            both["content"] = (cut["message"]["content"] or "") + (rest["message"]["content"] or "")
            both |= {name: both[name].replace("\ufffd", "") for name in ("reasoning", "reasoning_content")}
            assert (both, rest["finish_reason"]) == (calm["message"], "tool_calls")
        ring.runner.script(1, output)
        ends = {event["choices"][0]["token_bounds"][1] for event in (await events(client, CHAT, **body))[1:]}
        await until(lambda: not ring.busy)
    assert len(output) - 2 in refused and len(ends) > 4 and refused.isdisjoint(ends)
    ring.assert_empty()


async def test_a_resumed_chat_does_not_echo_again_and_counts_from_nothing(client):
    body = {"messages": [{"role": "assistant", "content": "So"}], "continue_final_message": True, "echo": True}
    body |= {"max_tokens": 3, "allowed_token_ids": [97], FIELD: [98]}
    *stream, _ = await events(
        client, CHAT, **body, stream_options={"include_usage": True, "continuous_usage_stats": True}
    )
    assert "".join(event["choices"][0]["delta"].get("content", "") for event in stream) == "aa"
    assert [event["usage"]["completion_tokens"] for event in (stream[0], stream[-1])] == [0, 2]


async def test_a_cut_reply_and_its_resumptions_make_the_calm_ones_training_sample(client):
    async def ask(**own):
        return await whole(client, CHAT, **BODIES[CHAT](own))

    output = (calm := await ask())["choices"][0]["token_ids"]
    parts = [await ask(max_tokens=end, resume_token_ids=output[:start]) for start, end in [(0, 4), (4, 9), (9, 14)]]
    sample, expected = training_sample(parts), training_sample([calm])
    assert [(part["start"], part["end"]) for part in sample["weight_versions"]] == [(0, 4), (4, 9), (9, 14)]
    assert sample | {"weight_versions": None} == expected | {"weight_versions": None}
    for lacking in parts[1:], parts[::2]:
        with pytest.raises(ValueError, match="which the replies before it do not have"):
            training_sample(lacking)


@pytest.mark.parametrize(
    ("route", "body", "saying"),
    [
        (COMPLETIONS, {FIELD: [1, VOCAB_SIZE]}, "ids run from 0"),
        (COMPLETIONS, {FIELD: [-1, 1]}, "ids run from 0"),
        (COMPLETIONS, {FIELD: [1, EOS, 1]}, f"the end token {EOS}"),
        (COMPLETIONS, {FIELD: [1, 7], "stop_token_ids": [7]}, "the end token 7"),
        (COMPLETIONS, {FIELD: [1, 2], "max_tokens": 2}, "already ended"),
        (COMPLETIONS, {FIELD: [1], "max_tokens": 0}, "already ended"),
        (COMPLETIONS, {FIELD: [[1], [2]]}, "so 1 and not 2"),
        (COMPLETIONS, {FIELD: [1], "prompt": ["a", "b"]}, "so 2 and not 1"),
        (COMPLETIONS, {FIELD: [1, [2]]}, "a list of token ids"),
        (COMPLETIONS, {FIELD: ["a"]}, "a list of token ids"),
        (COMPLETIONS, {FIELD: "a"}, "array"),
        (GENERATE, {FIELD: [[1]], "text": ["a", "b"]}, "so 2 and not 1"),
        (CHAT, {FIELD: [[1]], "messages": MESSAGES}, "int"),
        (CHAT, {FIELD: [1] * 8192, "messages": MESSAGES}, "already ended"),
        (TOKENS, {FIELD: [1], "token_ids": [1], "sampling_params": {}}, "belongs inside sampling_params"),
    ],
)
async def test_bad_input_is_refused_before_anything_runs(ring, client, route, body, saying):
    param, message = await refusal(client, route, **({"prompt": "Sea"} if route == COMPLETIONS else {}) | body)
    assert param == FIELD and FIELD in message and saying in message
    assert not ring.runner.steps


@pytest.mark.parametrize("given", [[49, 97], [97, 49], [97, 97, 97], [97, PAD], [VOCAB_SIZE - 1]])
async def test_a_token_that_the_grammar_does_not_allow_is_refused(ring, client, given):
    _, message = await refusal(client, prompt="Sea", n=2, regex="[a-z]{2}", resume_token_ids=given)
    assert f"{FIELD} has the token {49 if 49 in given else given[-1]} where the grammar does not" in message
    await until(lambda: not ring.busy)
    ring.assert_empty()


async def test_the_limits_count_the_given_tokens():
    assert is_quick([request((1,))]) and not is_quick([request((1,), outputs=((1,) * 5000,))])
    async with Ring(max_response_entries=100).serve() as client:
        body = {"messages": MESSAGES, FIELD: [97] * 45}
        assert "--max-response-entries" in (await refusal(client, CHAT, **body, n=2, regex="a{46}"))[1]
        assert "--max-response-entries" in (await refusal(client, CHAT, **body, regex="a{99}"))[1]
        await whole(client, CHAT, **body, regex="a{46}")
