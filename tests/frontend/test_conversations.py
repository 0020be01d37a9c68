"""Histories, prefills and the switches for thinking, on templates that disagree about all of them."""

import functools
import itertools
import json
import random
import re

import msgspec
import pytest
from transformers import PreTrainedTokenizerFast

from samebit.base.errors import InvalidRequest
from samebit.config.settings import Settings
from samebit.frontend.dialects.openai import ChatBody
from samebit.tokenizer_manager.chat_template import ChatTemplate

from support import toy_templates as toy
from support.client import CHAT, whole
from support.scripted import Ring
from support.toy_templates import FAMILIES, each_call, nine, turns
from support.toy_tokenizers import EOS, TOY

TOOLS = [{"type": "function", "function": {"name": "sound"}}]
LONG_ID, PIER = "call_0123456789abcdef", '{"at": "pier"}'
template_of = functools.cache(lambda source: ChatTemplate(source, {}))


def user(content):
    return {"role": "user", "content": content}


def said(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(arguments=PIER, call_id=LONG_ID):
    return {"id": call_id, "type": "function", "function": {"name": "sound", "arguments": arguments}}


def result(content, call_id=LONG_ID):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


HISTORY = [user("Q"), said(None, tool_calls=[call()]), result("R")]


def prompt(source, messages, parser="auto", **body):
    return msgspec.convert({"messages": messages} | body, ChatBody).render(
        template_of(source), Settings(model_path="", tool_call_parser=parser)
    )[1]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("{{ 'CALL ' + f.name + f.arguments }}", f"CALL sound{PIER}"),
        ("CALL {{ f.name }}{{ f.arguments }}", f"CALL sound{PIER}"),
        ("{{ f.arguments | tojson }}", PIER),
        ("{% for key, value in f.arguments.items() %}{{ key }}={{ value }}{% endfor %}", "at=pier"),
    ],
)
@pytest.mark.parametrize("arguments", [PIER, {"at": "pier"}])
def test_arguments_have_the_type_that_the_template_expects(written, expected, arguments):
    source = turns("{{ m.content }}" + each_call(written), after="")
    assert prompt(source, [user("Q"), said(None, tool_calls=[call(arguments)])]) == "Q" + expected


def test_arguments_that_no_object_holds_still_render():
    assert "1e999" in prompt(toy.THINKING, [user("Q"), said("", tool_calls=[call('{"at": 1e999}')])])


@pytest.mark.parametrize("ids", [[LONG_ID, LONG_ID + "g"], ["abcDEF123", "a"], [1, 2], [None, None]])
def test_ids_of_nine_characters_still_match(ids):
    calls = [call(call_id=own) for own in ids]
    text = prompt(toy.MISTRAL_ARGS, [user("Q"), said(None, tool_calls=calls), *(result("R", own) for own in ids)])
    called = re.findall(r"\[CALL_ID\](\w{9})\[", text)
    assert called == re.findall(r"tool (\w{9}):", text) and len(set(called)) == 2
    assert ("abcDEF123" in called) == ("abcDEF123" in ids)


def test_a_result_gets_the_name_that_a_template_needs():
    source = turns("{{ m.name + ':' if m.role == 'tool' }}{{ m.content }}" + each_call("{{ f | tojson }}"), after="")
    assert prompt(source, HISTORY).endswith("sound:R")


@pytest.mark.parametrize(
    ("parser", "written"),
    [
        ("auto", f'{{"name": "sound", "arguments": {PIER}}}'),
        ("hermes", f'<tool_call>\n{{"name": "sound", "arguments": {PIER}}}\n</tool_call>'),
        ("mistral", f'[TOOL_CALLS][{{"name": "sound", "arguments": {PIER}}}]'),
    ],
)
def test_calls_stand_in_the_text_of_a_template_that_knows_none(parser, written):
    assert prompt(toy.BARE, HISTORY, parser) == f"user:Q;assistant:{written};tool:R;assistant:"


def test_results_come_from_the_user_where_there_is_no_role_for_them():
    assert prompt(toy.ALTERNATING, [*HISTORY, user("So?")]).endswith("user:Tool result: R\n\nSo?;assistant:")


@pytest.mark.parametrize("role", ["observation", "environment"])
def test_results_take_the_templates_own_name_for_their_role(role):
    source = turns("{% if m.role in ('user', 'assistant', '" + role + "') %}{{ m.role }}:{{ m.content }};{% endif %}")
    assert prompt(source, HISTORY).endswith(f";{role}:R;assistant:")


@pytest.mark.parametrize(
    ("source", "start"),
    [(toy.ALTERNATING, "user:S\n\nT\n\nQ"), (toy.SYSTEM_FIRST, "S\n\nT|user:Q")],
    ids=range(2),
)
def test_turns_are_joined_for_a_template_whose_roles_alternate(source, start):
    roles = ["system", "developer", "user", "user", "assistant", "assistant", "system", "user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, "STQRABUV", strict=True)]
    assert prompt(source, messages) == start + "\n\nR;assistant:A\n\nB;user:U\n\nV;assistant:"
    assert prompt(toy.BARE, messages).count(";") == len(messages)


@pytest.mark.parametrize("kind", ["image", "image_url", "input_audio", "video_url", "file"])
def test_a_template_that_wants_parts_gets_text_and_no_other_kind(kind):
    source = turns("{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}")
    assert prompt(source, [user("Q")]) == "Qassistant:"
    with pytest.raises(InvalidRequest, match=f"'{kind}' is not supported"):
        prompt(source, [user([{"type": kind, "text": "a map"}])])


def test_tools_are_described_if_the_template_does_not_list_them():
    described = 'Tools:\n{"name": "sound"}\nTo call one, write:\n{"name": "NAME", "arguments": {...}}'
    system = {"role": "system", "content": "S"}
    assert prompt(toy.BARE, [user("Q")], tools=TOOLS) == f"system:{described};user:Q;assistant:"
    assert prompt(toy.BARE, [system, user("Q")], tools=TOOLS) == f"system:S\n\n{described};user:Q;assistant:"
    assert prompt(toy.ALTERNATING, [user("Q")], tools=TOOLS) == f"user:{described}\n\nQ;assistant:"
    assert prompt(toy.BARE, [user("Q")], tools=TOOLS, tool_choice="none") == "user:Q;assistant:"


def test_text_beside_calls_stands_where_the_model_wrote_it():
    history = [user("[TOOL_CALLS]"), said("Wait.", tool_calls=[call(call_id="abcDEF123")])]
    assert prompt(toy.MISTRAL_ARGS, history, add_generation_prompt=False) == (
        f"user:[TOOL_CALLS];Wait.[TOOL_CALLS]sound[CALL_ID]abcDEF123[ARGS]{PIER};"
    )
    assert f"assistant:Wait.{toy.CALLS}{toy.CALL}function" in prompt(toy.R1, history)


def test_each_turn_of_calls_has_its_opening():
    assert prompt(toy.R1, HISTORY + HISTORY[1:]).count(f"assistant:{toy.CALLS}") == 2


def test_several_calls_become_turns_that_each_have_their_result():
    calls = [call(f'{{"at": {number}}}', str(number)) for number in range(3)]
    results = [result(f"R{number}", str(number)) for number in (2, 0, 1)]
    text = prompt(toy.ONE_CALL, [user("Q"), said(None, tool_calls=calls), *results])
    assert re.findall(r"(\d)\}\};tool:R(\d)", text) == [("0", "0"), ("1", "1"), ("2", "2")]


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content", "thinking"])
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (turns("{{ m.reasoning }}/{{ m.content }};"), "Hm/A;"),
        (turns("{{ m.thinking }}/{{ m.content }};"), "Hm/A;"),
        (toy.THINKING, "assistant:<think>\nHm\n</think>\n\nA;"),
        (toy.BARE, "assistant:<think>\nHm\n</think>\n\nA;"),
        (toy.R1, "assistant:A;"),
    ],
)
def test_a_thought_goes_where_the_template_reads_it(key, source, expected):
    assert prompt(source, [user("Q"), said("A", **{key: "Hm"})], add_generation_prompt=False).endswith(expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("final", "ending"),
    [
        (said("<think>\nSo "), "<think>\nSo "),
        (said("<think>So</think> It "), "<think>So</think> It "),
        (said(None, reasoning="So "), "<think>\nSo "),
        (said("It ", reasoning="So"), "<think>\nSo\n</think>\n\nIt "),
    ],
)
def test_a_prefilled_thought_is_the_turns_only_one(family, final, ending):
    text = prompt(FAMILIES[family], [user("Q"), final], continue_final_message=True)
    assert text == "user:Q;assistant:" + ending


@pytest.mark.parametrize(("source", "opening"), [(toy.THINKING, "<think>\n"), (toy.R1, "<think>\n"), (toy.BARE, "")])
def test_a_closing_tag_alone_ends_a_thought_if_the_template_knows_them(source, opening):
    text = prompt(source, [user("Q"), said("So</think>It")], continue_final_message=True)
    assert text == f"user:Q;assistant:{opening}So</think>It"


@pytest.mark.parametrize(
    ("source", "final", "reasoning"),
    [
        (toy.THINKING, said("<think>So"), "a"),
        (toy.THINKING, said("", reasoning="So"), "a"),
        (toy.THINKING, said("So"), None),
        (turns("{{ '<think>' if m.role == 'assistant' }}{{ m.content }}"), said("So"), "a"),
    ],
    ids=range(4),
)
async def test_the_reply_goes_on_in_the_part_where_the_prefill_ends(source, final, reasoning):
    ring = Ring(template=source)
    ring.runner.script(1, [*b"a</think>b", EOS])
    async with ring.serve() as client:
        answer = await whole(client, CHAT, messages=[user("Q"), final], continue_final_message=True, seed=1)
    assert answer["choices"][0]["message"].get("reasoning") == reasoning


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("content", ["It is ", " It\n\n", "", "Q"])
def test_a_prefill_keeps_its_blanks(family, content):
    empty_thought = {"thinking": "<think>\n\n</think>\n\n", "v3.1": "</think>"}.get(family, "")
    text = prompt(FAMILIES[family], [user("Q"), said(content)], continue_final_message=True)
    assert text == f"user:Q;assistant:{empty_thought}{content}"


OFF = [
    {"reasoning_effort": "none"},
    {"enable_thinking": False},
    {"chat_template_kwargs": {"enable_thinking": False}, "enable_thinking": True},
    {"chat_template_kwargs": {"thinking": False}, "reasoning_effort": "high"},
]
ON = [{"reasoning_effort": "high"}, {"enable_thinking": True}, {"chat_template_kwargs": {"enable_thinking": True}}]
NO_EFFORT = "{% if reasoning_effort == 'none' %}{{ raise_exception('low or high') }}{% endif %}"


@pytest.mark.parametrize(
    ("source", "on", "off"),
    [
        (toy.THINKING, "", "<think>\n\n</think>\n\n"),
        (NO_EFFORT + toy.THINKING, "", "<think>\n\n</think>\n\n"),
        (toy.V31, "<think>", "</think>"),
        (toy.R1, "<think>\n", "<think>\n\n</think>\n\n"),
        (toy.BARE, "", ""),
    ],
)
def test_every_switch_for_thinking_works_on_every_template(source, on, off):
    for bodies, ending in (ON, on), (OFF, off):
        assert {prompt(source, [user("Q")], **body) for body in bodies} == {"user:Q;assistant:" + ending}


@pytest.mark.parametrize(
    ("source", "messages", "body", "says"),
    [
        (
            toy.MISTRAL_LIST.replace("!= 'system'", "== 'user'"),
            [user("Q"), said("Lost")],
            {},
            "'assistant' that begins 'Lost'",
        ),
        ("{{ messages[-1].content }}", [user("Q"), said("A"), user("Q")], {}, "role 'user'"),
        (toy.BARE, [user("Q")], {"documents": [{"text": "map"}]}, "documents"),
        (toy.BARE, [user("Q"), said("", function_call={"name": "sound"})], {}, "function_call"),
        (toy.THINKING, HISTORY[:2], {"continue_final_message": True}, "cannot be continued"),
    ],
    ids=range(5),
)
def test_what_would_vanish_is_refused(source, messages, body, says):
    with pytest.raises(InvalidRequest, match=says):
        prompt(source, messages, **body)


def test_a_refusal_and_a_system_message_do_not_vanish():
    assert "assistant:No.;" in prompt(toy.BARE, [user("Q"), said(None, refusal="No.")])
    assert prompt(toy.MISTRAL_LIST, [{"role": "system", "content": "S"}, user("Q")]) == "user:S|Q;assistant:"
    assert prompt(toy.MISTRAL_LIST, [{"role": "system", "content": "S"}, *HISTORY]).startswith("user:S\n\nQ;")


def random_history(draw):
    """Rounds of a question, some turns of calls with their results, and an answer. Each text is another word."""
    words, messages = (f"w{number}é" for number in itertools.count()), []
    for _ in range(draw.randint(1, 3)):
        messages.append(user(next(words)))
        for _ in range(draw.randrange(3)):
            text = draw.choice(["", next(words)])
            ids = [f"id{draw.randrange(10**7):07}" for _ in range(draw.randint(1, 3))]
            messages.append(said(text, tool_calls=[call(f'{{"at": "{next(words)}"}}', own) for own in ids]))
            messages += [result(next(words), own) for own in ids]
        messages.append(said(next(words)))
    return messages[:-1]


def as_some_client_writes(message, draw):
    text, written = message["content"], dict(message)
    written["content"] = draw.choice([text, [{"type": "text", "text": text}]] if text else ["", None, []])
    if written["content"] is None and draw.random() < 0.5:
        del written["content"]
    if thought := written.pop("reasoning_content", None):
        written |= dict.fromkeys(draw.sample(["reasoning", "reasoning_content"], draw.randint(1, 2)), thought)
    if calls := message.get("tool_calls"):
        either = (draw.choice([one, with_object(one)]) for one in calls)
        written["tool_calls"] = [one | draw.choice([{}, {"type": None}]) for one in either]
    elif message["role"] == "assistant":
        written |= draw.choice([{}, {"tool_calls": []}, {"tool_calls": None, "refusal": None, "function_call": None}])
    return written


def with_object(one):
    return call(json.loads(one["function"]["arguments"]), one["id"])


WITH_OTHER_TURNS = {"glm": toy.GLM45, "harmony": toy.HARMONY}


@pytest.mark.parametrize("family", FAMILIES | WITH_OTHER_TURNS)
def test_any_history_renders_whole(family):
    draw, source = random.Random(family), (FAMILIES | WITH_OTHER_TURNS)[family]
    for _ in range(25):
        history = random_history(draw)
        text = prompt(source, [as_some_client_writes(m, draw) for m in history], tools=TOOLS)
        words = re.findall(r"w\d+é", json.dumps(history, ensure_ascii=False))
        order = sorted if family in ("one call", "harmony") else list  # there each result moves up to its call
        assert order(re.findall(r"w\d+é", text)) == order(words) and "sound" in text.partition(words[0])[0]


def random_template(draw):
    """Its source, and what turns a message into the only form that it reads."""
    parts, as_text, null, short_ids = (draw.random() < 0.5 for _ in range(4))
    key = draw.choice(["reasoning_content", "reasoning", "thinking"])
    content = "{% for part in m.content or [] %}{{ part.text }}{% endfor %}" if parts else "{{ m.content or '' }}"
    arguments = "{{ '=' + f.arguments }}" if as_text else "{{ f.arguments.items() | list | tojson }}"
    calls = each_call(nine("c.id") * short_ids + "<{{ c.type + c.id + f.name }}" + arguments + ">")
    calls = "{% if m.content is none %}" + calls + "{% endif %}" if null else calls
    source = turns("{{ m.role }}{{ m.tool_call_id }}[{{ m." + key + " }}]" + content + calls + ";")

    def native(message):
        form = {key if name == "reasoning_content" else name: value for name, value in message.items()}
        if parts:
            form["content"] = [{"type": "text", "text": message["content"]}]
        if "tool_calls" in message and not as_text:
            form["tool_calls"] = [*map(with_object, message["tool_calls"])]
        return form

    # transformers drops a null content, so its template has to test for that in another way.
    return source, source.replace("m.content is none", "m.tool_calls"), native, null


@pytest.mark.parametrize("seed", range(24))
def test_any_spelling_gives_what_transformers_gives_for_the_templates_own(seed):
    draw, theirs = random.Random(seed), PreTrainedTokenizerFast(tokenizer_object=TOY)
    source, their_source, native, no_text_beside_calls = random_template(draw)
    for _ in range(8):
        history = [
            message
            | ({"content": ""} if no_text_beside_calls and "tool_calls" in message else {})
            | ({"reasoning_content": "Hm."} if message["role"] == "assistant" and draw.random() < 0.5 else {})
            for message in random_history(draw)
        ]
        options = draw.choice([{"add_generation_prompt": True}, {"continue_final_message": True}])
        options["tools"] = draw.choice([None, TOOLS])
        history += [said("It is ")] * ("continue_final_message" in options)
        expected = theirs.apply_chat_template(
            [*map(native, history)], chat_template=their_source, tokenize=False, **options
        )
        written = [as_some_client_writes(message, draw) for message in history]
        assert prompt(source, written, **options | {"tools": options["tools"] or []}) == expected


@pytest.mark.parametrize("family", FAMILIES)
async def test_our_own_reply_can_be_sent_back_on_both_routes(family):
    ring = Ring(template=FAMILIES[family], tool_call_parser="hermes" if family == "bare" else "auto")
    body = {"tools": TOOLS, "tool_choice": "required", "enable_thinking": False, "return_token_ids": True, "seed": 1}
    async with ring.serve() as client:
        answer = await whole(client, CHAT, messages=[user("Q")], **body, parallel_tool_calls=False)
        message = answer["choices"][0]["message"]
        history = [user("Q"), message, result("Low", message["tool_calls"][0]["id"])]
        ring.runner.script(1, [EOS])
        tokens = (await whole(client, CHAT, messages=history, **body, max_tokens=1))["prompt_token_ids"]
        assert (await whole(client, "/tokenize", messages=history, **body))["tokens"] == tokens
    assert re.search("Q.*sound.*Low", TOY.decode(tokens), re.DOTALL)
