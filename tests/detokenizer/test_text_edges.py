"""Stop strings that are special tokens or fall inside a thought, and the space at the start of a reply."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samebit.detokenizer.stop_strings import StopMatcher

from support.client import CHAT, COMPLETIONS, GENERATE, TOKENS, streamed, whole
from support.scripted import CONFIG, TEMPLATE, Ring
from support.toy_tokenizers import EOS, PAD, ids, sentencepiece, with_special

ASKED = [{"role": "user", "content": "Sea"}]
either_way = pytest.mark.parametrize("ask", [whole, streamed])


@either_way
@pytest.mark.parametrize(
    ("body", "text", "count", "reason"),
    [
        ({"stop": "<pad>"}, "Sea", 2, "<pad>"),
        ({"stop": "<pad>", "skip_special_tokens": False}, "Sea", 2, "<pad>"),
        ({"stop": "<pad>", "skip_special_tokens": False, "include_stop_str_in_output": True}, "Sea<pad>", 2, "<pad>"),
        ({"stop": "a<pad>we"}, "Se", 3, "a<pad>we"),
        ({"stop": "a<pad>we", "include_stop_str_in_output": True}, "Seawe", 3, "a<pad>we"),
        ({"stop": "<pad>s"}, "Seaweed", 5, "<pad>s"),
        ({"stop": "<pad>", "min_tokens": 2}, "Seaweed", 4, "<pad>"),
        ({"stop": "awe"}, "Se", 3, "awe"),
        ({"stop": ["pad", ">", "<pad>!"]}, "Seaweeds", 6, None),
    ],
)
async def test_a_stop_string_may_name_a_special_token(ring, client, ask, body, text, count, reason):
    ring.runner.script(1, ids("Sea", PAD, "weed", PAD, "s", EOS))
    answer = await ask(client, prompt="Salt", seed=1, **body)
    [choice] = answer["choices"]
    assert (choice["text"], answer["usage"]["completion_tokens"], choice["stop_reason"]) == (text, count, reason)


@given(st.lists(st.text("ab🌊", min_size=1, max_size=6), min_size=1, max_size=5), st.lists(st.text("ab🌊", max_size=4)))
def test_the_matcher_finds_every_stop_and_holds_back_no_more_than_it_must(stops, pieces):
    matcher, text = StopMatcher(tuple(stops)), ""
    for piece in pieces:
        old, text = len(text), text + piece
        found = [(i, s, i + len(s)) for s in stops for i in range(len(text)) if text.startswith(s, i)]
        assert sorted(matcher.feed(piece)) == sorted(match for match in found if match[2] > old)
        growing = (i for i in range(len(text)) for s in stops if s.startswith(text[i:]) and s != text[i:])
        assert matcher.decided == min(growing, default=len(text))


@either_way
@pytest.mark.parametrize(
    ("ending", "said", "body", "reasoning", "content"),
    [
        ("", "<think>a!!b</think>c!!d", {}, "a!!b", "c"),
        ("", "<think>a!!b</think>c!!d", {"stop_in_reasoning": True}, "a", ""),
        ("<think>\n", "a!!b</think>c!!d", {}, "a!!b", "c"),
        ("", "a!!b</think>c", {}, None, "a"),
        ("", "\n<think>a\n\nb</think>\n\nc\n\nd", {"stop": ["\n"]}, "a\n\nb", "c"),
        ("", "\n<thud>", {"stop": ["\n"]}, None, ""),
        ("", "<th", {"stop": ["t"]}, None, "<"),
        ("", "<think>a!!b</think>c", {"stop": ["!!", "</think>"]}, "a!!b", ""),
        ("", "<think>a!</think>!c", {}, "a!", "!c"),
    ],
)
async def test_stop_strings_can_leave_the_thought_alone(ask, ending, said, body, reasoning, content):
    ring = Ring(template=TEMPLATE + ending, reasoning_parser="think")
    ring.runner.script(1, [*said.encode(), EOS])
    async with ring.serve() as client:
        answer = await ask(client, CHAT, messages=ASKED, seed=1, **{"stop": "!!", "stop_in_reasoning": False} | body)
    message = answer["choices"][0]["message"]
    assert (message.get("reasoning"), message["content"]) == (reasoning, content)


@pytest.mark.parametrize(("own", "text"), [(None, "<think>a!!</think>b"), (True, "<think>a")])
async def test_the_servers_default_for_stops_in_a_thought_gives_way_to_a_request(own, text):
    ring, fields = Ring(stop_in_reasoning=False), {"stop": "!!", "stop_in_reasoning": own}
    async with ring.serve() as client:
        for route, body in (
            (COMPLETIONS, {"prompt": "Sea", "seed": 1, "max_tokens": 30} | fields),
            (GENERATE, {"text": "Sea", "sampling_params": fields | {"sampling_seed": 1}}),
        ):
            ring.runner.script(1, b"<think>a!!</think>b!!c")
            answer = await whole(client, route, **body)
            assert answer.get("choices", [answer])[0]["text"] == text


@pytest.mark.parametrize(("prompt", "said"), [("Sea", "<think>a!!</think>b!!c"), ("Sea<think>\n", "a!!</think>b!!c")])
async def test_the_other_routes_leave_it_alone_too_although_its_tags_are_skipped(prompt, said):
    tokenizer = with_special(["<think>", "</think>"])
    ring, tokens = Ring(tokenizer=tokenizer), tokenizer.encode(prompt).ids
    fields = {"stop": "!!", "stop_in_reasoning": False}
    async with ring.serve() as client:
        for route, body in (
            (COMPLETIONS, {"prompt": prompt, "seed": 1} | fields),
            (TOKENS, {"token_ids": tokens, "sampling_params": fields | {"seed": 1}, "output_mode": "text"}),
            (GENERATE, {"text": prompt, "sampling_params": fields | {"sampling_seed": 1}}),
        ):
            ring.runner.script(1, tokenizer.encode(said).ids)
            answer = await whole(client, route, **body)
            assert answer.get("choices", [answer])[0]["text"] == "a!!b"


@either_way
async def test_a_chat_reply_starts_a_text_and_a_continuation_keeps_its_space(ask):
    tokenizer = sentencepiece()
    oak, end = map(tokenizer.token_to_id, ["▁oak", "</s>"])
    ring = Ring(tokenizer=tokenizer, config=msgspec.structs.replace(CONFIG, eos_token_ids=(end,)))

    def prefilled(content):
        return {"messages": [*ASKED, {"role": "assistant", "content": content}], "continue_final_message": True}

    async with ring.serve() as client:
        for route, body, text in (
            (CHAT, {"messages": ASKED}, "oak oak"),
            (CHAT, prefilled(""), "oak oak"),
            (CHAT, prefilled("Salt"), " oak oak"),
            (CHAT, {"messages": ASKED, "guided_choice": [" oak oak"]}, " oak oak"),
            (COMPLETIONS, {"prompt": "Salt"}, " oak oak"),
        ):
            ring.runner.script(1, [oak, oak, end])
            [choice] = (await ask(client, route, seed=1, **body))["choices"]
            assert (choice["message"]["content"] if route == CHAT else choice["text"]) == text
