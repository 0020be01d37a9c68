"""Mistral's, DeepSeek's, Granite's and OLMo's tool calls: found in the template, read whole and in pieces, forced."""

import json
import re
import typing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samebit.cli.flags import parse_flags
from samebit.config.settings import Settings
from samebit.frontend.chat_markup.parser import ReplyParser
from samebit.frontend.chat_markup.plan import Calls, Function, ReplyPlan
from samebit.text.markup import formats
from samebit.text.markup.formats import (
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    GRANITE,
    MISTRAL_ARGS,
    MISTRAL_LIST,
    MISTRAL_SPACED_LIST,
)
from samebit.tokenizer_manager.chat.habits import call_format
from samebit.tokenizer_manager.chat_template import ChatTemplate

from support import toy_templates as toy
from support.client import CHAT, streamed, whole
from support.replies import allowed, calls_of, matcher_of
from support.scripted import Ring
from support.toy_templates import CALL, CALLS, END_CALL, END_CALLS, SEP
from support.toy_tokenizers import END, with_special

PIER = '{"at": "pier"}'
BOTH = [("sound", PIER), ("now", "{}")]
SCHEMA = {"properties": {"at": {"const": "pier"}}, "required": ["at"], "additionalProperties": False}
TOOLS = [{"function": {"name": "sound", "parameters": SCHEMA}}, {"function": {"name": "now"}}]
ASKED = {"messages": [{"role": "user", "content": "Sea"}], "tools": TOOLS, "seed": 1, "enable_thinking": False}
OBJECTS = f'{{"name": "sound", "arguments": {PIER}}}, {{"name": "now", "arguments": {{}}}}'
SPACED = toy.MISTRAL_LIST.replace("[TOOL_CALLS]", "[TOOL_CALLS] ")
WRITTEN = {
    "list": (toy.MISTRAL_LIST, MISTRAL_LIST, f"[TOOL_CALLS][{OBJECTS}]"),
    "spaced list": (SPACED, MISTRAL_SPACED_LIST, f"[TOOL_CALLS] [{OBJECTS}]"),
    "granite": (toy.GRANITE, GRANITE, f"<|tool_call|>[{OBJECTS}]"),
    "olmo": (toy.OLMO3, formats.OLMO3, '<function_calls>sound(at="pier")\nnow()</function_calls>'),
    "args": (toy.MISTRAL_ARGS, MISTRAL_ARGS, f"[TOOL_CALLS]sound[ARGS]{PIER}[TOOL_CALLS]now[ARGS]{{}}"),
    "v3": (
        toy.R1,
        DEEPSEEK_V3,
        f"{CALLS}{CALL}function{SEP}sound\n```json\n{PIER}\n```{END_CALL}\n"
        f"{CALL}function{SEP}now\n```json\n{{}}\n```{END_CALL}{END_CALLS}",
    ),
    "v3.1": (toy.V31, DEEPSEEK_V31, f"{CALLS}{CALL}sound{SEP}{PIER}{END_CALL}{CALL}now{SEP}{{}}{END_CALL}{END_CALLS}"),
}
each_format = pytest.mark.parametrize(("source", "written", "text"), WRITTEN.values(), ids=WRITTEN)


def parsed(written, pieces, several=True):
    parser = ReplyParser(ReplyPlan("none", Calls(written, [Function("now"), Function("high tide")], False, several)))
    for number, piece in enumerate(pieces, start=1):
        parser.feed(piece, last=number == len(pieces))
    assert not parser.undecided
    parts = parser.take()
    return "".join(parts.content), [(call.name, call.arguments) for call in parts.calls]


@each_format
def test_a_format_is_found_in_the_template_written_and_read(source, written, text):
    template = ChatTemplate(source, {})
    assert call_format(template, "auto") == call_format(template, written.parser) == written
    assert call_format(template, "hermes") == formats.HERMES and call_format(template, "none") is None
    assert written.write(BOTH) == text
    assert parsed(written, [f"Wait.\n{text}Done"]) == parsed(written, f"Wait.\n{text}Done") == ("Wait.Done", BOTH)


@pytest.mark.parametrize(
    ("written", "text", "expected"),
    [
        (MISTRAL_LIST, '[TOOL_CALLS] [ {"name": "now", "id": "abcDEF123"} ]', ("", BOTH[1:])),
        (GRANITE, f"<tool_call>[{OBJECTS}]", ("", BOTH)),
        (formats.PHI4_MINI, f"import functools\nfunctools[{OBJECTS}]", ("import functools", BOTH)),
        (MISTRAL_LIST, WRITTEN["args"][2], ("", BOTH)),
        (MISTRAL_ARGS, f"[TOOL_CALLS][{OBJECTS}", ("", BOTH)),
        (MISTRAL_ARGS, "[TOOL_CALLS]now[CALL_ID]abcDEF123[ARGS]{}", ("", BOTH[1:])),
        (MISTRAL_ARGS, '[TOOL_CALLS]high tide[ARGS]{"a": "[ARGS]}"}', ("", [("high tide", '{"a": "[ARGS]}"}')])),
        (MISTRAL_LIST, '[TOOL_CALLS][{"name": "now"}, {"name": 5}]', (', {"name": 5}]', BOTH[1:])),
        (DEEPSEEK_V3, f"{CALLS}{CALL}function{SEP}now\n```json\n{{}}\n```", ("", BOTH[1:])),
        *(
            (written, text, (text, []))
            for written, text in [
                (MISTRAL_LIST, "[TOOL_CALLS][]"),
                (MISTRAL_ARGS, '[TOOL_CALLS]now[ARGS]{"a": '),
                (MISTRAL_ARGS, "[TOOL_CALLS]now[ARGS][1]"),
                (DEEPSEEK_V31, f"{CALLS}{CALL}now{SEP}{{oops}}{END_CALL}{END_CALLS}"),
            ]
        ),
    ],
)
def test_variants_are_read_and_what_is_no_call_stays_text(written, text, expected):
    assert parsed(written, [text]) == parsed(written, text) == expected


FRAGMENTS = [*sorted(formats.TAGS), *(text for *_, text in WRITTEN.values()), "now", *'[]{}",\n §']


@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=8),
    st.sampled_from([MISTRAL_LIST, DEEPSEEK_V3, formats.OLMO3]),
    st.booleans(),
)
def test_any_reply_reads_the_same_by_characters_and_keeps_its_plain_text(fragments, written, several):
    text = "".join(fragments)
    content, calls = parsed(written, [text], several)
    assert parsed(written, [*text, ""], several) == (content, calls)
    assert content.count("§") == text.count("§") and (several or len(calls) < 2)


def test_a_strict_tool_is_held_to_its_schema_after_either_of_granites_tags():
    plan = ReplyPlan("none", Calls(GRANITE, [Function("sound", SCHEMA, True), Function("now")], False, True))
    possible = [f"So {tag}[{OBJECTS}]" for tag in ("<|tool_call|>", "<tool_call>")]
    assert allowed(matcher_of(plan), possible + [text.replace("pier", "sea") for text in possible]) == possible


def test_a_template_that_writes_no_calls_may_show_the_model_how():
    source = toy.GRANITE.replace("<|tool_call|>", '<tool_call>\\n{"name": NAME}')
    assert call_format(ChatTemplate(source, {}), "auto") == formats.HERMES


@each_format
@pytest.mark.parametrize("special", [False, True])
async def test_a_call_is_parsed_and_passes_its_grammar(source, written, text, special):
    tokenizer = with_special(sorted({*re.findall(r"<.+?>|\[[A-Z_]+\]", text)}) if special else [])
    ring, tokens = Ring(template=source, tokenizer=tokenizer), tokenizer.encode(text + "<eos>").ids
    strict = [{"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    async with ring.serve() as client:
        for ask, body in (
            (whole, {}),
            (streamed, {}),
            (streamed, {"tool_choice": "required"}),
            (whole, {"tools": strict}),
        ):
            ring.runner.script(1, tokens)
            [choice] = (await ask(client, CHAT, **ASKED | body, return_token_ids=True))["choices"]
            assert (calls_of(choice), choice["message"]["content"], choice["token_ids"]) == (BOTH, None, tokens)
            assert choice["finish_reason"] == "tool_calls"


@each_format
async def test_a_model_that_says_anything_is_made_to_call(source, written, text):
    body = ASKED | {"n": 6, "temperature": 2, "logit_bias": {END: -100}, "tool_choice": "required"}
    async with Ring(template=source).serve() as client:
        for parallel in True, False:
            for choice in (await whole(client, CHAT, **body, parallel_tool_calls=parallel))["choices"]:
                calls = [(name, json.dumps(json.loads(arguments))) for name, arguments in calls_of(choice)]
                assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
                assert set(calls) <= set(BOTH) and (parallel or len(calls) == 1)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (("qwen3_xml", "qwen3"), ("qwen3_coder", "think")),
        (("glm", "glm45"), ("glm45", "think")),
        (("glm47", "glm47"), ("glm47", "think")),
        (("openai", "openai_gptoss"), ("harmony", "harmony")),
        (("gpt-oss", "gpt-oss"), ("harmony", "harmony")),
    ],
)
def test_the_flags_take_vllms_and_sglangs_names(given, meant):
    settings, _ = parse_flags(["--model-path", "toy", "--tool-call-parser", given[0], "--reasoning-parser", given[1]])
    assert (settings.tool_call_parser, settings.reasoning_parser) == meant


def test_every_format_has_its_name_in_the_flag():
    names = typing.get_args(Settings.__annotations__["tool_call_parser"])
    assert {*names} == {"auto", "none", *(written.parser for written in formats.CALL_FORMATS)}
