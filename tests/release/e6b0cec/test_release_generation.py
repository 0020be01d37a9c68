"""The four routes that generate. An unknown field is ignored, so each field has to show its effect."""

import pytest

from .cases import BRIEF, GRAMMAR, ONLY_X, REGEX, SAMPLING, SCHEMA, VLLM_SAMPLING
from .client import (
    CHAT,
    CHAT_IDS,
    COMPLETIONS,
    GENERATE,
    MESSAGES,
    PROMPT,
    PROMPT_IDS,
    ROUTES,
    TOKENS,
    body_for,
    scored_body_for,
)
from .model import BOS, EOS, X, Y
from .shapes import Values, check

OPENAI = [COMPLETIONS, CHAT]
VLLM = [COMPLETIONS, CHAT, TOKENS]
VERSIONS = {"weight_version": "default", "weight_versions": ({"version": "default", "start": 0, "end": 4},)}
CHOICE = VERSIONS | {"index": 0, "finish_reason": "length", "stop_reason": None, "seed": int, "token_bounds": (0, 4)}
CHOICE |= {"token_ids": (X,) * 4}
RANKED = Values({"logprob": float, "rank": int, "decoded_token": str})
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}, "strict": True}}]


def choices_of(reply):
    """In any dialect, with `text` and `token_ids`."""
    if isinstance(reply, list):
        return [choice for one in reply for choice in choices_of(one)]
    if "meta_info" in reply:
        return [reply["meta_info"] | {"text": reply["text"], "token_ids": reply["output_ids"]}]
    return [c | {"text": c["message"]["content"]} if "message" in c else c for c in reply["choices"]]


def choice_for(server, route, sampling, **others):
    [choice] = choices_of(server.post(route, body_for(route, sampling, **others)))
    return choice


def usage(prompt):
    counts = {"prompt_tokens": len(prompt), "completion_tokens": 4, "total_tokens": len(prompt) + 4}
    return counts | {"prompt_tokens_details": {"cached_tokens": int}}


def scores_of(prompt):
    return (None, *[RANKED] * (len(prompt) - 1))


@pytest.mark.parametrize("case", SAMPLING)
@pytest.mark.parametrize("route", ROUTES)
def test_sampling_fields(plain, route, case):
    fields, text = SAMPLING[case]
    assert choice_for(plain, route, fields)["text"] == text


@pytest.mark.parametrize("case", VLLM_SAMPLING)
@pytest.mark.parametrize("route", VLLM)
def test_sampling_fields_of_vllm(plain, route, case):
    fields, text = VLLM_SAMPLING[case]
    assert choice_for(plain, route, fields)["text"] == text


@pytest.mark.parametrize(
    ("routes", "fields", "text"),
    [
        ([*OPENAI, GENERATE], {"json_schema": SCHEMA}, "7"),
        ([*OPENAI, GENERATE], {"json_schema": '{"const": 7}'}, "7"),
        ([*OPENAI, GENERATE], {"regex": REGEX}, "ZZ"),
        ([*OPENAI, GENERATE], {"ebnf": GRAMMAR}, "YZ"),
        (OPENAI, {"guided_json": SCHEMA}, "7"),
        (OPENAI, {"guided_regex": REGEX}, "ZZ"),
        (OPENAI, {"guided_choice": ["ZY"]}, "ZY"),
        (OPENAI, {"guided_grammar": GRAMMAR}, "YZ"),
        (OPENAI, ONLY_X | {"response_format": {"type": "text"}}, "XXXX"),
        (OPENAI, {"response_format": {"type": "json_object"}}, "{}"),
        (
            OPENAI,
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": SCHEMA, "name": "seven", "description": "A seven.", "strict": True},
                }
            },
            "7",
        ),
        (OPENAI, ONLY_X | {"stop": "XX", "no_stop_trim": True}, "XX"),
        (OPENAI, ONLY_X | {"best_of": 1}, "XXXX"),
        ([CHAT], ONLY_X | {"max_completion_tokens": 2}, "XX"),
    ],
)
def test_other_spellings(plain, routes, fields, text):
    for route in routes:
        assert choice_for(plain, route, BRIEF | fields)["text"] == text


@pytest.mark.parametrize("route", ROUTES)
def test_seeds_replay(plain, route):
    def sample(**fields):
        choices = choices_of(plain.post(route, body_for(route, fields | {"ignore_eos": True})))
        return [(choice["seed"], choice["token_ids"]) for choice in choices]

    first, second = sample(n=2, seed=5)
    assert first[1] != second[1]
    assert sample(n=2, seed=5) == [first, second]
    assert sample(seed=second[0]) == [second]
    assert sample(seed=-1) != sample(seed=-1)


@pytest.mark.parametrize("route", ROUTES)
def test_why_a_choice_stopped(plain, route):
    for fields, reason in ({"stop": "XX"}, "XX"), ({"stop_token_ids": [X]}, X), ({"logit_bias": {EOS: 100}}, None):
        native = {"finish_reason": {"type": "stop", "matched": reason or EOS}}
        ending = native if route == GENERATE else {"finish_reason": "stop", "stop_reason": reason}
        check(choice_for(plain, route, ONLY_X | fields), ending)


@pytest.mark.parametrize("route", ROUTES)
def test_logprobs_modes(plain, route):
    def ask(**fields):
        body = scored_body_for(route, ONLY_X | {"temperature": 0.5} | fields)
        [choice] = choices_of(plain.post(route, body))
        return choice, choice["output_token_logprobs" if route == GENERATE else "logprobs"]

    (raw, of_raw), (tempered, of_tempered), (processed, of_processed) = (
        ask(logprobs_mode=mode) for mode in ("raw", "tempered", "processed")
    )
    assert "logprobs_mode" not in raw
    check(tempered, {"logprobs_mode": "tempered", "temperature": 0.5})
    check(processed, {"logprobs_mode": "processed", "temperature": 0.5})
    assert of_raw != of_tempered != of_processed != of_raw
    assert ask()[1] == (of_tempered if route == GENERATE else of_raw)


@pytest.mark.parametrize("route", ROUTES)
def test_prompt_logprobs_temperature(plain, route):
    scoring = {"return_logprob": True, "logprob_start_len": 0} if route == GENERATE else {}
    sampling = {"prompt_logprobs_temperature": 0.5} | ({} if scoring else {"prompt_logprobs": 0})
    assert choice_for(plain, route, sampling, **scoring)["prompt_logprobs_temperature"] == 0.5


@pytest.mark.parametrize("route", ROUTES)
def test_cache_salt(plain, route):
    text = "sea " * 20
    prompt = {COMPLETIONS: {"prompt": text}, CHAT: {"messages": [{"role": "user", "content": text}]}}
    prompt |= {TOKENS: {"token_ids": [*text.encode()]}, GENERATE: {"text": text}}

    def cached(salt):
        reply = plain.post(route, body_for(route, {}, cache_salt=route + salt, **prompt[route]))
        return (reply["meta_info"] if route == GENERATE else reply["usage"]["prompt_tokens_details"])["cached_tokens"]

    assert [cached(salt) > 0 for salt in "aab"] == [False, True, False]


def test_completions(plain):
    body = scored_body_for(COMPLETIONS, ONLY_X | {"prompt_logprobs": 1}, 2, model="model", request_id="r")
    logprobs = {"tokens": ["X"], "token_logprobs": [float], "top_logprobs": [Values(float)], "text_offset": [int]}
    choice = CHOICE | {"text": "XXXX", "logprobs": logprobs, "prompt_token_ids": tuple(PROMPT_IDS)}
    choice |= {"prompt_logprobs": scores_of(PROMPT_IDS)}
    head = {"id": "cmpl-r", "object": "text_completion", "created": int, "model": "model"}
    check(reply := plain.post(COMPLETIONS, body), head | {"choices": (choice,), "usage": usage(PROMPT_IDS)})
    assert len(reply["choices"][0]["logprobs"]["top_logprobs"][0]) in (2, 3)


def test_completions_score_a_prompt(plain):
    body = {"prompt": PROMPT, "add_special_tokens": False, "echo": True, "logprobs": 0, "max_tokens": 0, "rid": "r"}
    logprobs = {"tokens": tuple(f"token_id:{token}" for token in b"sea"), "text_offset": (0, 1, 2)}
    logprobs |= {"token_logprobs": (None, float, float), "top_logprobs": (None, Values(float), Values(float))}
    reply = plain.post(COMPLETIONS, body | {"return_tokens_as_token_ids": True})
    check(reply, {"id": "r", "choices": ({"text": PROMPT, "logprobs": logprobs},)})


@pytest.mark.parametrize(("prompt", "count"), [(PROMPT, 1), (PROMPT_IDS, 1), ([PROMPT] * 2, 2), ([PROMPT_IDS] * 2, 2)])
def test_prompts_and_default_lengths(plain, prompt, count):
    choices = tuple({"index": index, "text": "X" * 16, "logprobs": None} for index in range(2 * count))
    reply = plain.post(COMPLETIONS, ONLY_X | {"prompt": prompt, "n": 2, "temperature": None})
    check(reply, {"choices": choices, "usage": {"prompt_tokens": 4 * count}})
    name = "text" if isinstance(prompt[0], str) else "input_ids"
    one = {"text": "X" * 128, "meta_info": {"prompt_tokens": 4}}
    check(plain.post(GENERATE, {name: prompt, "sampling_params": ONLY_X}), one if count == 1 else (one, one))


def test_no_max_tokens_is_the_rest_of_the_context(tuned):
    for route in CHAT, TOKENS, GENERATE:
        reply = tuned.post(route, body_for(route, ONLY_X | {"max_tokens": None}))
        assert len(reply["prompt_token_ids"] + choices_of(reply)[0]["token_ids"]) == 512


def test_chat(plain):
    body = scored_body_for(CHAT, ONLY_X | {"prompt_logprobs": 1}, 2, model="model", request_id="r")
    alternative = {"token": str, "logprob": float, "bytes": list}
    entry = {"token": "X", "logprob": float, "bytes": (X,), "top_logprobs": (alternative,) * 2}
    choice = CHOICE | {"message": {"role": "assistant", "content": "XXXX"}, "logprobs": {"content": (entry,) * 4}}
    head = {"id": "chatcmpl-r", "object": "chat.completion", "created": int, "model": "model"}
    prompt = {"prompt_token_ids": tuple(CHAT_IDS), "prompt_logprobs": scores_of(CHAT_IDS)}
    check(plain.post(CHAT, body), head | prompt | {"choices": (choice,), "usage": usage(CHAT_IDS)})


def test_chat_echo(plain):
    body = scored_body_for(CHAT, ONLY_X, echo=True, continue_final_message=True, return_tokens_as_token_ids=True)
    choice = {"message": {"role": "user", "content": "seaXXXX"}, "logprobs": {"content": [{"token": f"token_id:{X}"}]}}
    reply = plain.post(CHAT, body | {"rid": "r"})
    check(reply, {"id": "r", "choices": (choice,), "prompt_logprobs": scores_of("user:sea")})


PARTS = [{"type": "text", "text": "a"}, {"type": "refusal", "refusal": "b"}, "c"]
CALL = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": '{"at": 6}'}}
TURNS = [
    {"role": "developer", "content": PARTS},
    {"role": "assistant", "content": None, "reasoning": "hm", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "low"},
]


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"add_generation_prompt": False}, b"user:sea;"),
        ({"continue_final_message": True}, b"user:sea"),
        ({"add_special_tokens": True}, [BOS, *CHAT_IDS]),
        ({"chat_template_kwargs": {"note": "!"}}, [*b"!", *CHAT_IDS]),
        ({"reasoning_effort": "low"}, [*b"low", *CHAT_IDS]),
        ({"documents": [{"text": "map"}]}, [*b"map", *CHAT_IDS]),
        *(({"tools": TOOLS, "tool_choice": choice}, [*b"(tide)", *CHAT_IDS]) for choice in ("none", "auto", None)),
        (
            {"messages": TURNS},
            b'system:a\nb\nc;assistant:hm<tool_call>{"name": "tide", "arguments": {"at": 6}}</tool_call>;'
            b"tool:1low;assistant:",
        ),
    ],
)
def test_chat_prompts(plain, fields, prompt):
    assert plain.post(CHAT, body_for(CHAT, fields))["prompt_token_ids"] == [*prompt]
    assert plain.post("/tokenize", {"messages": MESSAGES} | fields)["tokens"] == [*prompt]


def test_tool_calls(plain):
    eager = {"logit_bias": {ord("}"): 100, ord("\n"): 70, EOS: 40}, "max_tokens": 150, "tools": TOOLS}
    call = {"id": str, "type": "function", "function": {"name": "tide", "arguments": "{}"}}
    one_call = {"finish_reason": "tool_calls", "message": {"content": None, "tool_calls": (call,)}}
    named = {"tool_choice": {"type": "function", "function": {"name": "tide"}}}
    check(choice_for(plain, CHAT, eager | named), one_call)
    check(choice_for(plain, CHAT, eager | {"tool_choice": "required", "parallel_tool_calls": False}), one_call)
    assert len(choice_for(plain, CHAT, eager | {"tool_choice": "required"})["message"]["tool_calls"]) > 1
    deltas = [event["choices"][0]["delta"] for event in plain.stream(CHAT, body_for(CHAT, eager | named))]
    check([call for delta in deltas for call in delta.get("tool_calls", [])], (call | {"index": 0},))


def test_reasoning(tuned):
    check(choice_for(tuned, CHAT, ONLY_X)["message"], {"content": "", "reasoning": "XXXX", "reasoning_content": "XXXX"})
    assert choice_for(tuned, CHAT, ONLY_X, separate_reasoning=False)["text"] == "XXXX"
    deltas = [event["choices"][0]["delta"] for event in tuned.stream(CHAT, body_for(CHAT, ONLY_X))]
    for name in "reasoning", "reasoning_content":
        assert "".join(delta.get(name, "") for delta in deltas) == "XXXX"


@pytest.mark.parametrize("mode", [None, "tokens", "text"])
def test_the_token_route(plain, mode):
    body = scored_body_for(TOKENS, ONLY_X | {"prompt_logprobs": 1}, 1, model="model", request_id="r", output_mode=mode)
    entry = {"token_id": X, "logprob": float, "rank": int}
    entry |= {"token": "X", "bytes": (X,)} if mode == "text" else {"token": f"token_id:{X}"}
    entry["top_logprobs"] = [{"token_id": int, "token": str, "logprob": float, "rank": int}]
    choice = CHOICE | {"logprobs": {"content": (entry,) * 4}} | ({"text": "XXXX"} if mode == "text" else {})
    head = {"request_id": "generate-tokens-r", "model": "model", "created": int, "output_mode": mode or "tokens"}
    prompt = {"prompt_token_ids": tuple(PROMPT_IDS), "prompt_logprobs": scores_of(PROMPT_IDS)}
    check(plain.post(TOKENS, body), head | prompt | {"choices": (choice,), "usage": usage(PROMPT_IDS)})


def test_generate(plain):
    body = scored_body_for(GENERATE, ONLY_X, 2, logprob_start_len=1, token_ids_logprob=[Y], rid="r")
    body |= {"return_text_in_logprobs": True, "logprobs_mode": "processed", "prompt_logprobs_temperature": 0.5}
    best, listed = ((float, int, str),) * 2, ((float, Y, "Y"),)
    meta = VERSIONS | {
        "id": "r",
        "finish_reason": {"type": "length", "length": 4},
        "prompt_tokens": 4,
        "completion_tokens": 4,
        "cached_tokens": int,
        "seed": int,
        "e2e_latency": float,
        "logprobs_mode": "processed",
        "temperature": 1,
        "prompt_logprobs_temperature": 0.5,
        "output_token_logprobs_length": 4,
        "output_token_logprobs_bounds": (0, 4),
        "output_token_logprobs": ((float, X, "X"),) * 4,
        "output_top_logprobs": (best,) * 4,
        "output_token_ids_logprobs": (listed,) * 4,
        "input_token_logprobs": ((None, ord("s"), "s"), (float, ord("e"), "e"), (float, ord("a"), "a")),
        "input_top_logprobs": (None, best, best),
        "input_token_ids_logprobs": (None, listed, listed),
    }
    reply = {"text": "XXXX", "output_ids": (X,) * 4, "prompt_token_ids": tuple(PROMPT_IDS), "meta_info": meta}
    check(plain.post(GENERATE, body), reply)


def test_generate_takes_a_value_for_each_prompt(plain):
    body = {
        "text": [PROMPT, PROMPT],
        "sampling_params": [{"max_new_tokens": 0}, ONLY_X | {"max_new_tokens": 1}],
        "rid": ["a", "b"],
        "cache_salt": ["salt", None],
        "priority": [0, 1],
        "return_logprob": [False, True],
        "logprob_start_len": [-1, 2],
        "top_logprobs_num": [0, 1],
        "token_ids_logprob": [None, [Y]],
    }
    second = {"id": "b", "input_token_logprobs": (list, list), "output_top_logprobs": (((float, int, None),),)}
    second["output_token_ids_logprobs"] = (((float, Y, None),),)
    check(plain.post(GENERATE, body), ({"text": "", "meta_info": {"id": "a"}}, {"text": "X", "meta_info": second}))
    assert {event["index"] for event in plain.stream(GENERATE, body)} == {0, 1}


@pytest.mark.parametrize("route", VLLM)
def test_streams(plain, route):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *events, last = plain.stream(route, scored_body_for(route, ONLY_X, stream_options=options))
    head = {"created": int, "model": "model"} | {
        COMPLETIONS: {"id": str, "object": "text_completion"},
        CHAT: {"id": str, "object": "chat.completion.chunk"},
        TOKENS: {"request_id": str, "output_mode": "text"},
    }[route]
    prompt = CHAT_IDS if route == CHAT else PROMPT_IDS
    check(last, head | {"choices": (), "usage": usage(prompt)})
    check(events[0]["choices"][0] if route == COMPLETIONS else events[0], {"prompt_token_ids": tuple(prompt)})
    if route == CHAT:
        opening = {"index": 0, "delta": {"role": "assistant", "content": ""}, "seed": int}
        check(events.pop(0), head | {"choices": (opening | {"logprobs": None, "finish_reason": None},)})
    choice = {"index": 0, "seed": int, "logprobs": dict, "token_bounds": (int, int), "stop_reason": None}
    choice |= {"weight_version": "default", "weight_versions": [{"version": "default", "start": int, "end": int}]}
    check(
        events,
        [head | {"choices": (choice,), "usage": usage(prompt) | {"completion_tokens": int, "total_tokens": int}}],
    )
    choices = [event["choices"][0] for event in events]
    assert "".join(one["delta"]["content"] if route == CHAT else one["text"] for one in choices) == "XXXX"
    assert [token for one in choices for token in one["token_ids"]] == [X] * 4
    assert [at for one in choices for at in range(*one["token_bounds"])] == [0, 1, 2, 3]
    assert [one["finish_reason"] for one in choices] == [None] * (len(choices) - 1) + ["length"]


@pytest.mark.parametrize(("server", "incremental"), [("plain", False), ("tuned", True)])
def test_streams_of_generate(request, server, incremental):
    events = request.getfixturevalue(server).stream(GENERATE, scored_body_for(GENERATE, ONLY_X | {"max_tokens": 100}))
    start = 0
    for event in events:
        end = event["meta_info"]["completion_tokens"]
        count = end - start if incremental else end
        meta = {"output_token_logprobs": ((float, X, None),) * count, "output_token_logprobs_length": end}
        meta |= {"output_token_logprobs_bounds": (start, end), "finish_reason": dict if end == 100 else None}
        check(event, {"text": "X" * count, "output_ids": (X,) * count, "meta_info": meta})
        start = end
    assert start == 100


HARMLESS = {"user": "u", "metadata": {"a": "b"}, "store": True, "service_tier": "auto", "safety_identifier": "s"}
HARMLESS |= {"prompt_cache_key": "k", "prediction": {"type": "content", "content": "Y"}, "model": "model", "rid": "r"}
HARMLESS |= {"request_id": "r", "log_metrics": True, "no_logs": True, "spaces_between_special_tokens": True}
HARMLESS |= {"stream_reasoning": True, "output_kind": 2, "detokenize": True, "flat_logprobs": False}
HARMLESS |= {"skip_clone": True, "skip_reading_prefix_cache": True, "a_field_of_the_users_own": 1}

# Values that ask for nothing, of fields that some or all routes would otherwise refuse.
NEUTRAL = [
    (None, "prompt_token_ids prompt_embeds input_embeds chat_template truncate_prompt_tokens verbosity audio schema"),
    (None, "web_search_options thinking_token_budget custom_logit_processor lora_path extra_key session_params"),
    (None, "structural_tag guided_decoding guided_whitespace_pattern"),
    ([], "image_data audio_data video_data tools functions documents stop stop_token_ids stop_regex bad_words"),
    ([], "logits_processors token_ids_logprob logprob_token_ids"),
    ({}, "chat_template_kwargs mm_processor_kwargs features custom_params extra_args vllm_xargs extra_body"),
    ({}, "structured_outputs response_format stream_options"),
    (True, "parallel_tool_calls separate_reasoning include_reasoning skip_special_tokens"),
    (False, "ignore_eos include_stop_str_in_output no_stop_trim use_beam_search continue_final_message stream echo"),
    (False, "disable_additional_properties return_logprob return_text_in_logprobs return_tokens_as_token_ids"),
    (False, "return_token_strs return_hidden_states return_routed_experts return_bytes return_entropy background"),
    (1, "n best_of temperature top_p repetition_penalty length_penalty prompt_logprobs_temperature"),
    (0, "min_tokens min_new_tokens min_p frequency_penalty presence_penalty priority top_logprobs top_logprobs_num"),
    (-1, "top_k logprob_start_len"),
    ("none", "tool_choice function_call"),
    (["text"], "modalities"),
    ("", "suffix"),
]


@pytest.mark.parametrize("route", ROUTES)
def test_fields_that_change_nothing(plain, route):
    neutral = {name: value for value, names in NEUTRAL for name in names.split()}
    assert choice_for(plain, route, ONLY_X, **HARMLESS | neutral)["text"] == "XXXX"
