"""Rewrites a history's tools, calls, results and thoughts into turns that a template writes whole."""

import base64
import hashlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

from samebit.text.markup.call_format import CallFormat
from samebit.text.markup.think import END_THINK, THINK
from samebit.tokenizer_manager.chat.habits import Habits
from samebit.tokenizer_manager.chat.messages import Message
from samebit.tokenizer_manager.chat.turns import joined, with_system_in_user_turns


def short_id(data: bytes) -> str:
    """Nine letters or digits, since Mistral's templates take no other id."""
    return base64.b32encode(hashlib.blake2b(data, digest_size=10).digest()).decode()[:9]


def fitted(messages: list[Message], habits: Habits, call_format: CallFormat) -> list[Message]:
    """What the template writes as it is stays as it is. `call_format` is for the calls that it would leave out."""
    messages = [_with_thought(message, habits) for message in _with_results_matched(messages, habits)]
    if habits.writes_calls and not habits.writes_several_calls:
        messages = [*_one_call_a_turn(messages)]
    messages = [*_with_calls(messages, habits, call_format)]
    return messages if habits.writes_results else [*_with_results_from_the_user(messages)]


def with_tools_described(
    messages: list[Message], tools: list[dict[str, Any]], habits: Habits, call_format: CallFormat
) -> list[Message]:
    """For a template that does not list the tools itself."""
    listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False, default=str) for tool in tools)
    text = f"Tools:\n{listed}\nTo call one, write:\n{call_format.example}"
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": joined(first["content"], text)}, *rest]
    described = [{"role": "system", "content": text}, *messages]
    return described if habits.writes_system else with_system_in_user_turns(described, {0})


def with_descriptions(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that fails on a tool without one."""
    return [
        tool | {"function": own | {"description": ""}}
        if isinstance(own := tool.get("function"), dict) and own.get("description") is None
        else tool
        for tool in tools
    ]


def splices_text(habits: Habits) -> bool:
    """Whether the text beside a turn's calls has to be put into the finished prompt, ahead of their tag.

    Mistral's templates take it neither in that turn, nor in one of its own, nor with the calls written out.
    Harmony's would take it for a thought.
    """
    if habits.call_format and habits.call_format.preamble:
        return True
    needs_calls = habits.needs_short_ids or not habits.writes_results_after_text
    return needs_calls and not habits.writes_text_beside_calls and bool(habits.call_format and habits.call_format.tag)


def _with_results_matched(messages: list[Message], habits: Habits) -> Iterator[Message]:
    """Gives calls and their results the ids and names that the template needs. Without ids, they pair up in order."""
    unanswered: dict[object, dict[str, Any]] = {}
    for number, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            ids = [call.get("id", (number, place)) for place, call in enumerate(calls)]
            if habits.needs_short_ids:
                calls = [call | {"id": _shortened(own)} for own, call in zip(ids, calls, strict=True)]
            unanswered = dict(zip(ids, calls, strict=True))
            yield message | {"tool_calls": calls}
        elif message["role"] == "tool":
            own = message.get("tool_call_id", next(iter(unanswered), None))
            call, result = unanswered.pop(own, None), dict(message)
            if habits.needs_short_ids:
                result["tool_call_id"] = _shortened(own)
            if habits.needs_result_names and call:
                result.setdefault("name", call["function"]["name"])
            yield result
        else:
            yield message


def _shortened(call_id: object) -> str:
    text = str(call_id)
    return text if len(text) == 9 and text.isascii() and text.isalnum() else short_id(text.encode())


def _with_thought(message: Message, habits: Habits) -> Message:
    rest = dict(message)
    if not (thought := rest.pop("reasoning_content", None)):
        return message
    if habits.thought_key or habits.drops_thoughts:
        return rest | {habits.thought_key or "reasoning_content": thought}
    return rest | {"content": written_thought(thought, message["content"])}


def written_thought(thought: str, content: str) -> str:
    return f"{THINK}\n{thought}\n{END_THINK}\n\n{content}"


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each call is followed by its result."""
    later_calls: list[dict[str, Any]] = []
    for are_results, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            places = {call.get("id"): place for place, call in enumerate(later_calls, start=1) if "id" in call}
            first, *results = sorted(group, key=lambda result: places.get(result.get("tool_call_id"), 0))
            pairs = itertools.zip_longest(map(_calling, later_calls), results)
            yield from filter(None, [first, *itertools.chain.from_iterable(pairs)])
            later_calls = []
            continue
        for message in group:
            yield from map(_calling, later_calls)
            calls = message.get("tool_calls", [])
            yield message | {"tool_calls": calls[:1]} if calls else message
            later_calls = calls[1:]
    yield from map(_calling, later_calls)


def _calling(*calls: dict[str, Any]) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [*calls]}


def _with_calls(messages: list[Message], habits: Habits, call_format: CallFormat) -> Iterator[Message]:
    writes_calls, takes_text = habits.writes_calls, habits.writes_text_beside_calls or splices_text(habits)
    for message in messages:
        text_only, text = dict(message), message["content"]
        if not (calls := text_only.pop("tool_calls", None)):
            yield message
            continue
        if writes_calls and (takes_text or not text):
            yield message
        elif writes_calls and not (habits.call_format and habits.call_format.tag):
            yield from (text_only, _calling(*calls))
        else:
            written = call_format.write([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
            gap = "\n" if text and not text.endswith("\n") and not call_format.opening else ""
            yield text_only | {"content": text + gap + written}
        writes_calls &= habits.writes_later_calls


def _with_results_from_the_user(messages: list[Message]) -> Iterator[Message]:
    """Results, and what the user says next to them, make one turn, since the roles may have to alternate."""
    for _, run in itertools.groupby(messages, lambda message: message["role"] in ("tool", "user")):
        turns = list(run)
        if any(turn["role"] == "tool" for turn in turns):
            texts = (("Tool result: " if turn["role"] == "tool" else "") + turn["content"] for turn in turns)
            turns = [{"role": "user", "content": joined(*texts)}]
        yield from turns
