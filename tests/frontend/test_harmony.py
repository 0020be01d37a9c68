"""gpt-oss's channels: read, forced, and written back into a history."""

import random

import msgspec
import pytest

from samebit.base.errors import InvalidRequest
from samebit.config.settings import Settings
from samebit.frontend.chat_markup.plan import Calls, Function, ReplyPlan
from samebit.frontend.dialects.openai import ChatBody
from samebit.protocol.grammar import Format
from samebit.text.markup import harmony
from samebit.text.markup.formats import HARMONY
from samebit.text.vocabulary import Vocabulary
from samebit.tokenizer_manager.chat_template import ChatTemplate

from support import toy_templates as toy
from support.client import CHAT, COMPLETIONS, events, streamed, whole
from support.replies import allowed, calls_of, cut, matcher_of, parsed
from support.scripted import Ring
from support.toy_tokenizers import with_special

ANALYSIS, COMMENTARY, FINAL = (f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final"))
NEXT = "<|end|><|start|>assistant"
THOUGHT, PIER = f"{ANALYSIS}Hm{NEXT}", '{"at": "pier"}'
CALL = f"<|channel|>commentary to=functions.sound <|constrain|>json<|message|>{PIER}"
TEMPLATES_CALL = f" to=functions.sound<|channel|>commentary json<|message|>{PIER}"
SOUND = [("sound", PIER)]
SCHEMA = {"properties": {"at": {"const": "pier"}}, "required": ["at"], "additionalProperties": False}
TOOLS = [{"function": {"name": "sound", "parameters": SCHEMA}}]
QUESTION = {"role": "user", "content": "Q"}
TOKENIZER, TEMPLATE = with_special([*harmony.TAGS]), ChatTemplate(toy.HARMONY, {})


def plan(thought="optional", required=False, several=True, strict=None):
    return ReplyPlan(thought, Calls(HARMONY, [Function("sound", SCHEMA, strict)], required, several), in_harmony=True)


NO_CALLS = ReplyPlan("optional", in_harmony=True)


def unchanged(text, own=None):
    return own or plan(), text, ("", text, [])


@pytest.mark.parametrize(
    ("plan", "text", "expected"),
    [
        (plan(), f"{ANALYSIS}\nHm <b>\n{NEXT}{FINAL}\nLow\n<|return|>", ("\nHm <b>\n", "\nLow\n", [])),
        (plan(), f"{THOUGHT}{THOUGHT}{COMMENTARY}Wait.{NEXT}{FINAL}Low", ("Hm\nHm", "Wait.\nLow", [])),
        (plan(), f"{THOUGHT}{COMMENTARY}Wait.{NEXT}{CALL}<|call|>", ("Hm", "Wait.", SOUND)),
        (plan(), f"{TEMPLATES_CALL}<|call|><|start|>assistant{CALL}", ("", "", SOUND * 2)),
        (plan(several=False), f"{CALL}{NEXT}{CALL}", ("", CALL, SOUND)),
        (
            plan(),
            '<|channel|>analysis to=sound code<|message|> {"a": "<|end|>"}',
            ("", "", [("sound", '{"a": "<|end|>"}')]),
        ),
        (plan(), "<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
        (plan(), f"{ANALYSIS}Hm{FINAL}a<|end|>b", ("Hm", "a<|end|>b", [])),
        (plan(), f"{ANALYSIS}Hm<|end|>Low", ("Hm", "Low", [])),
        (plan(), f"{THOUGHT}<|channel|>fin", ("Hm", "", [])),
        (plan(), f"{THOUGHT}{CALL[:-3]}", ("Hm", CALL[:-3], [])),
        (plan("open"), f"Hm{NEXT}{FINAL}Low", ("Hm", "Low", [])),
        (plan("none"), f" to=you{NEXT}{CALL}", ("", " to=you", SOUND)),
        unchanged(" to be"),
        unchanged("<|channel|>finally<|message|>Low"),
        unchanged("<|channel|>commentary to=functions.sou"),
        unchanged(CALL.replace(PIER, "[1]")),
        unchanged(CALL.replace(PIER, "{oops}")),
        unchanged(CALL.replace("functions.sound", "browser.open")),
        unchanged(CALL, NO_CALLS),
    ],
)
def test_a_reply_reads_the_same_whole_and_by_characters(plan, text, expected):
    assert parsed(plan, [text]) == parsed(plan, text) == parsed(plan, [*text, ""]) == expected


def test_any_cuts_give_one_result_that_loses_no_text():
    draw, found = random.Random(1), 0
    fragments = [*harmony.TAGS, ANALYSIS, FINAL, NEXT, CALL, TEMPLATES_CALL, " to=", "final", "<|", *"§§§ \n{}"]
    for _ in range(600):
        text, split = "".join(draw.choices(fragments, k=draw.randrange(10))), draw.random() < 0.8
        own = plan(draw.choice(["optional", "open", "none"]), several=draw.random() < 0.5)
        result = parsed(own, [text], split)
        assert parsed(own, cut(text, draw), split) == result
        assert [str(result).count(sign) for sign in ("§", "sound")] == [text.count(sign) for sign in ("§", "sound")]
        found += len(result[2])
    assert found > 50


WRONG = CALL.replace("pier", "sea")
JSON = Format("json", {"type": "object"}, "response_format")


@pytest.mark.parametrize(
    ("plan", "answer", "possible", "impossible"),
    [
        (
            plan(required=True),
            None,
            [CALL, TEMPLATES_CALL, f"{THOUGHT}{COMMENTARY}Wait.{NEXT}{CALL}"],
            [WRONG, f"{FINAL}Low", THOUGHT, f"{ANALYSIS}Hm{WRONG}{NEXT}{CALL}"],
        ),
        (plan(strict=True), None, [f"{THOUGHT}{FINAL}a <b>", THOUGHT + CALL], [WRONG, f"{FINAL}a{NEXT}{WRONG}"]),
        (NO_CALLS, JSON, [f"{THOUGHT}{FINAL}{{}}", f"{FINAL}{{}}"], ["{}", f"{THOUGHT}{FINAL}Low", CALL]),
        (plan(), JSON, [f"{FINAL}{{}}", WRONG], [f"{COMMENTARY}Wait.{NEXT}{FINAL}{{}}"]),
        (plan("open"), JSON, [f"m{NEXT}{FINAL}{{}}"], ["{}"]),
        (plan("none"), JSON, ["{}"], [f"{FINAL}{{}}"]),
        (plan("none", required=True), None, [NEXT + CALL], [CALL]),
    ],
)
def test_what_the_grammar_allows(plan, answer, possible, impossible):
    assert allowed(matcher_of(plan, answer), possible + impossible) == possible


def prompt(*messages, **body):
    """What follows the question."""
    asked = msgspec.convert({"messages": [QUESTION, *messages]} | body, ChatBody)
    return asked.render(TEMPLATE, Settings(model_path=""))[1].partition("Q<|end|><|start|>assistant")[2]


def said(content, **more):
    return {"role": "assistant", "content": content, **more}


def test_several_calls_become_turns_and_a_preamble_outlives_its_thought():
    calls = [{"id": own, "function": {"name": "sound", "arguments": PIER}} for own in "ab"]
    results = [{"role": "tool", "tool_call_id": own, "content": own} for own in "ba"]
    history = said("Wait.", reasoning="Hm", tool_calls=calls), *results
    rest = "".join(f"{TEMPLATES_CALL}<|call|><|start|>tool<|message|>{own}{NEXT}" for own in "ab")
    assert prompt(*history, tools=TOOLS) == f"{THOUGHT}{COMMENTARY}Wait.{NEXT}{rest}"
    assert prompt(*history, said("Low"), QUESTION).startswith(f"{COMMENTARY}Wait.{NEXT}{rest}{FINAL}Low<|end|>")


def test_a_reply_that_was_not_parsed_can_be_sent_back():
    text = f"{THOUGHT}{FINAL}Low"
    _, unsplit, _ = parsed(plan(), [text], split_thought=False)
    assert unsplit == f"{ANALYSIS}Hm<|end|>Low"
    assert {prompt(said(own), add_generation_prompt=False) for own in (text, unsplit)} == {text + "<|return|>"}


def test_the_efforts_and_the_switch_for_thinking():
    def rendered(**body):
        return msgspec.convert({"messages": [QUESTION]} | body, ChatBody).render(TEMPLATE, Settings(model_path=""))[1]

    usual = rendered()
    assert rendered(reasoning_effort="high") == usual.replace("medium", "high") != usual
    assert rendered(enable_thinking=False) == usual + ANALYSIS + NEXT
    assert rendered(reasoning_effort="none") == usual.replace("medium", "low") + ANALYSIS + NEXT
    with pytest.raises(InvalidRequest, match="reasoning_effort is 'max'"):
        rendered(reasoning_effort="max")


def test_a_later_developer_message_is_kept_and_half_a_header_is_refused():
    assert "D\n\nQ" in prompt(said("A"), {"role": "developer", "content": "D"}, QUESTION)
    with pytest.raises(InvalidRequest, match="inside a header"):
        prompt(said("<|channel|>comm"), continue_final_message=True)


def test_the_end_tag_is_markup_only_beside_the_channel_tag():
    for tags, is_skipped in (harmony.TAGS, False), (["<|end|>"], True):
        tokenizer = with_special([*tags])
        skipped = Vocabulary(tokenizer.to_str()).skipped(skip_special=True, keep_markup=True)
        assert (tokenizer.token_to_id("<|end|>") in skipped) == is_skipped


def tokens_of(text):
    return TOKENIZER.encode(text).ids


def served(**settings):
    ring = Ring(**{"template": toy.HARMONY, "tokenizer": TOKENIZER} | settings)
    ring.steps_per_turn = 9
    return ring


async def reply(ring, client, text, ask=whole, **body):
    ring.runner.script(1, tokens_of(text))
    [choice] = (await ask(client, CHAT, **{"messages": [QUESTION], "seed": 1} | body))["choices"]
    return choice


def parts_of(choice):
    return choice["message"].get("reasoning"), choice["message"]["content"], calls_of(choice), choice["finish_reason"]


@pytest.mark.parametrize(
    ("text", "body", "expected"),
    [
        (f"{THOUGHT}{FINAL}€<|return|>", {}, ("Hm", "€", [], "stop")),
        (f"{THOUGHT}{FINAL}{{}}<|return|>", {"response_format": {"type": "json_object"}}, ("Hm", "{}", [], "stop")),
        (
            f"{THOUGHT}{COMMENTARY}Wait.{NEXT}{TEMPLATES_CALL}<|call|>",
            {"tools": TOOLS, "tool_choice": TOOLS[0]},
            ("Hm", "Wait.", SOUND, "tool_calls"),
        ),
    ],
    ids=["answer", "format", "call"],
)
async def test_streamed_and_whole_agree_and_the_reply_renders_as_it_was_written(text, body, expected):
    ring, seen = served(), {"logprobs": True, "return_token_ids": True}
    async with ring.serve() as client:
        choice = await reply(ring, client, text + "unsaid", **body | seen)
        assert await reply(ring, client, text + "unsaid", streamed, **body | seen) == choice
    assert (parts_of(choice), choice["token_ids"]) == (expected, tokens_of(text))
    assert bytes(byte for entry in choice["logprobs"]["content"] for byte in entry["bytes"]) == text.encode()
    assert prompt(choice["message"], add_generation_prompt=False) == text


async def test_a_header_waits_with_its_tokens_and_a_thought_does_not():
    ring = served()
    ring.steps_per_turn = 1
    ring.runner.script(1, tokens_of(f"{ANALYSIS}Hm<|return|>"))
    async with ring.serve() as client:
        sent = await events(client, CHAT, messages=[QUESTION], seed=1, return_token_ids=True)
    shown = [(event["choices"][0]["delta"].get("reasoning"), event["choices"][0]["token_ids"]) for event in sent[1:]]
    texts = (None, ANALYSIS), ("H", "H"), ("m", "m"), (None, "<|return|>")
    assert shown == [(reasoning, tokens_of(text)) for reasoning, text in texts]


async def test_a_reply_goes_on_in_the_channel_of_its_prefill():
    ring, on = served(), f"a{NEXT}{FINAL}b<|return|>"
    async with ring.serve() as client:
        for final, ending, text, expected in (
            (said("It "), f"{FINAL}It ", "is<|return|>", (None, "is")),
            (said("It ", reasoning="Hm"), f"{THOUGHT}{FINAL}It ", "is<|return|>", (None, "is")),
            (said(None, reasoning="So "), f"{ANALYSIS}So ", on, ("a", "b")),
            (said(ANALYSIS), ANALYSIS, on, ("a", "b")),
        ):
            assert prompt(final, continue_final_message=True) == ending
            body = {"messages": [QUESTION, final], "continue_final_message": True, "stop_in_reasoning": False}
            assert parts_of(await reply(ring, client, text, **body, stop="a"))[:2] == expected


async def test_stop_strings_can_leave_the_thought_and_the_headers_alone():
    ring, text = served(), f"{ANALYSIS}a!b{NEXT}{ANALYSIS}!{NEXT}{FINAL}c!d<|return|>"
    async with ring.serve() as client:
        for said_text, body, expected in (
            (text, {"stop": ["!", "final", "assistant"]}, ("a!b\n!", "c")),
            (text, {"stop": "!", "stop_in_reasoning": True}, ("a", "")),
            (text, {"stop": "<|end|>"}, ("a!b", "")),
            ("tot!al", {"stop": "!"}, (None, "tot")),
        ):
            choice = await reply(ring, client, said_text, streamed, **{"stop_in_reasoning": False} | body)
            assert parts_of(choice)[:2] == expected
        ring.runner.script(1, tokens_of(text))
        body = {"prompt": "Q", "seed": 1, "stop": "!", "stop_in_reasoning": False, "max_tokens": 99}
        assert (await whole(client, COMPLETIONS, **body))["choices"][0]["text"].endswith("!assistantfinalc")


@pytest.mark.parametrize(
    ("settings", "body", "expected"),
    [
        ({"template": toy.BARE, "reasoning_parser": "harmony"}, {}, ("Hm", CALL, [])),
        ({"reasoning_parser": "none"}, {"tools": TOOLS}, (None, f"{ANALYSIS}Hm<|end|>", SOUND)),
        ({}, {"tools": TOOLS, "tool_choice": "none"}, ("Hm", CALL, [])),
    ],
    ids=range(3),
)
async def test_the_flags_and_tool_choice_none(settings, body, expected):
    ring = served(**settings)
    async with ring.serve() as client:
        assert parts_of(await reply(ring, client, f"{THOUGHT}{CALL}<|call|>", **body))[:3] == expected
