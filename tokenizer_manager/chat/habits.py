"""What a chat template expects of its messages, and what it leaves out. It is found by rendering small probes."""

import functools
import itertools
import re
from dataclasses import dataclass, replace
from typing import Any, Literal

import msgspec

from samebit.base.errors import InvalidRequest
from samebit.text.markup import harmony
from samebit.text.markup.call_format import CallFormat
from samebit.text.markup.formats import CALL_FORMATS
from samebit.text.markup.think import END_THINK, THINK
from samebit.tokenizer_manager.chat.messages import THOUGHT_KEYS, Message
from samebit.tokenizer_manager.chat_template import ChatTemplate, Conversation


@dataclass(frozen=True, slots=True, kw_only=True)
class Spelling:
    """The types in which a template reads a message's fields."""

    roles_with_parts: frozenset[str] = frozenset()  # their content is a list
    arguments_as_text: bool = False
    no_content: Literal["empty", "null", "absent"] = "empty"  # beside calls
    result_role: str = "tool"

    def of(self, message: Message) -> Message:
        spelled = dict(message)
        if message["role"] in self.roles_with_parts:
            spelled["content"] = [{"type": "text", "text": message["content"]}]
        if message["role"] == "tool":
            spelled["role"] = self.result_role
        if calls := message.get("tool_calls"):
            spelled["tool_calls"] = calls if self.arguments_as_text else [*map(_with_decoded_arguments, calls)]
            if not message["content"] and self.no_content == "null":
                spelled["content"] = None
            elif not message["content"] and self.no_content == "absent":
                del spelled["content"]
        return spelled


def _with_decoded_arguments(call: dict[str, Any]) -> dict[str, Any]:
    try:
        arguments = msgspec.json.decode(call["function"]["arguments"])
    except (msgspec.DecodeError, RecursionError):  # valid JSON that no object holds, such as 1e999
        return call
    return call | {"function": call["function"] | {"arguments": arguments}}


@dataclass(frozen=True, slots=True, kw_only=True)
class Habits:
    """A template's habits. The defaults are those of one that takes everything as it comes."""

    spelling: Spelling = Spelling()
    call_format: CallFormat | None = None
    in_harmony: bool = False
    leaves_newline_to_model: bool = False  # an answer begins with one, which the generation prompt lacks
    thought_key: str | None = "reasoning_content"  # None if it reads a thought only in the content
    drops_thoughts: bool = False  # it cuts them out of the content, since its model was trained without them
    reads_thinking: bool = False  # a variable, as DeepSeek's name for enable_thinking
    refuses_no_effort: bool = False  # reasoning_effort "none", although it has a switch for thinking
    writes_messages: bool = True
    writes_system: bool = True
    takes_later_system: bool = True  # it does not fail on one after the first turn
    takes_repeated_roles: bool = True
    writes_tools: bool = True
    writes_calls: bool = True
    writes_several_calls: bool = True  # in one turn
    writes_later_calls: bool = True  # those of a second turn, with their tag
    writes_text_beside_calls: bool = True
    writes_results: bool = True
    writes_results_after_text: bool = True  # that is, after a turn without calls
    needs_descriptions: bool = False  # of tools
    needs_short_ids: bool = False
    needs_result_names: bool = False


_UNDESCRIBED_TOOL = {"name": "probe", "parameters": {"type": "object", "properties": {}}}
_TOOL = _UNDESCRIBED_TOOL | {"description": "tool0"}
_SYSTEM = {"role": "system", "content": "system0"}
_ASKED = {"role": "user", "content": "asked0"}
_SAID = {"role": "assistant", "content": "said0"}
_NAMELESS_RESULT = {"role": "tool", "content": "result0", "tool_call_id": "probe0001"}
_RESULT = _NAMELESS_RESULT | {"name": "probe"}


def _calling(*values: str, call_id: str = "probe0001") -> Message:
    functions = ({"name": "probe", "arguments": f'{{"key": "{value}"}}'} for value in values)
    calls = [{"id": call_id, "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}


_CALLING = _calling("marker")


@dataclass(frozen=True, slots=True)
class _Probe:
    template: ChatTemplate
    tool: dict[str, Any] | None
    spelling: Spelling = Spelling()

    def __call__(self, *messages: Message, **variables: Any) -> str:
        """The prompt, or nothing if the template fails."""
        conversation = Conversation(
            messages=[*map(self.spelling.of, messages)],
            tools=[{"type": "function", "function": self.tool}] if self.tool else None,
            add_generation_prompt=messages[-1]["role"] != "assistant",
            variables=variables,
        )
        try:
            return self.template.render(conversation)
        except InvalidRequest:
            return ""

    def spelled(self, **changes: Any) -> "_Probe":
        return replace(self, spelling=replace(self.spelling, **changes))


@functools.lru_cache(8)
def habits_of(template: ChatTemplate, with_tools: bool) -> Habits:
    probe = _with_result_role(_with_content_spelled(_Probe(template, _TOOL if with_tools else None)))
    calling = _with_calls_spelled(probe)
    probe = calling or probe
    call_format, asked = _written_format(calling) if calling else _hinted_format(probe), probe(_ASKED)
    if "asked0" not in asked:  # it needs a variable, or is no ordinary template: the probes say little
        return Habits(spelling=probe.spelling, call_format=call_format, writes_messages=False)

    before_result = _CALLING if calling else _SAID
    thoughtful = _SAID | {"content": f"{THINK}thought0{END_THINK}said0"}
    with_system = probe(_SYSTEM, _ASKED)
    has_switch = _reads_switch(probe, "enable_thinking") or _reads_switch(probe, "thinking")
    return Habits(
        spelling=probe.spelling,
        call_format=call_format,
        in_harmony=harmony.is_prompt(asked),
        leaves_newline_to_model=probe(_ASKED, _SAID).startswith(asked + "\n") and not asked.endswith("\n"),
        thought_key=next((key for key in THOUGHT_KEYS if _reads_thought(probe, key)), None),
        drops_thoughts="thought0" not in probe(_ASKED, thoughtful),
        reads_thinking=_reads_switch(probe, "thinking"),
        refuses_no_effort=has_switch and not probe(_ASKED, reasoning_effort="none"),
        writes_system="system0" in with_system and "asked0" in with_system,
        takes_later_system=bool(with_system and probe(_ASKED, _SAID, _SYSTEM, _ASKED)),
        takes_repeated_roles=bool(probe(_ASKED, _ASKED)),
        writes_tools=any(sign in asked for sign in ("probe", "tool0")),
        writes_calls=calling is not None,
        writes_several_calls="second0" in probe(_ASKED, _calling("marker", "second0")),
        writes_later_calls=not (call_format and _loses_later_tags(probe, call_format.tag)),
        writes_text_beside_calls=all(sign in probe(_ASKED, _CALLING | _SAID) for sign in ("said0", "marker")),
        writes_results="result0" in probe(_ASKED, before_result, _RESULT, _SAID),
        writes_results_after_text="result0" in probe(_ASKED, _SAID, _RESULT, _SAID),
        needs_descriptions=with_tools and not replace(probe, tool=_UNDESCRIBED_TOOL)(_ASKED),
        needs_short_ids=_needs_short_ids(probe),
        needs_result_names=not probe(_ASKED, before_result, _NAMELESS_RESULT),
    )


def call_format(template: ChatTemplate, parser: str) -> CallFormat | None:
    """The format that --tool-call-parser means for this template."""
    own = habits_of(template, True).call_format
    if parser == "auto" or (own and own.parser == parser):
        return own
    return next((one for one in CALL_FORMATS if one.parser == parser), None)


def _written_format(probe: _Probe) -> CallFormat | None:
    written = probe(_ASKED, _CALLING)
    return next((one for one in CALL_FORMATS if one.sign and re.search(one.sign, written)), None)


def _hinted_format(probe: _Probe) -> CallFormat | None:
    prompt = probe(_ASKED)
    return next((one for one in CALL_FORMATS if one.hint and re.search(one.hint, prompt)), None)


def _with_result_role(probe: _Probe) -> _Probe:
    """GLM-4 and some of OLMo 3's templates have another name for it."""
    for role in "tool", "observation", "environment":
        named = probe.spelled(result_role=role)
        if any("result0" in named(_ASKED, turn, _RESULT, _SAID) for turn in (_SAID, _CALLING)):
            return named
    return probe


def _with_content_spelled(probe: _Probe) -> _Probe:
    """A role's content is a string, unless the template writes it only as parts."""
    turns = {"user": [_ASKED], "assistant": [_ASKED, _SAID], "system": [_SYSTEM, _ASKED]}
    turns["tool"] = [_ASKED, _SAID, _RESULT]
    for role, messages in turns.items():
        sign = next(message["content"] for message in messages if message["role"] == role)
        as_parts = probe.spelled(roles_with_parts=probe.spelling.roles_with_parts | {role})
        if sign not in probe(*messages) and sign in as_parts(*messages):
            probe = as_parts
    return probe


def _with_calls_spelled(probe: _Probe) -> _Probe | None:
    """None if the template writes no call in any spelling."""
    for no_content, as_text in itertools.product(("empty", "null", "absent"), (False, True)):
        spelled = probe.spelled(no_content=no_content, arguments_as_text=as_text)
        written = spelled(_ASKED, _CALLING)
        if "marker" in written and "{'key'" not in written:  # that is Python's way of printing an object
            return spelled
    return None


def _reads_thought(probe: _Probe, key: str) -> bool:
    return any("thought0" in probe(_ASKED, turn | {key: "thought0"}) for turn in (_SAID, _CALLING))


def _reads_switch(probe: _Probe, name: str) -> bool:
    return probe(_ASKED, **{name: True}) != probe(_ASKED, **{name: False})


def _loses_later_tags(probe: _Probe, tag: str) -> bool:
    """DeepSeek R1's templates take the calls of all turns for one list."""
    once = _ASKED, _CALLING, _RESULT
    return 0 < probe(*once, _CALLING, _RESULT).count(tag) <= probe(*once).count(tag)


def _needs_short_ids(probe: _Probe) -> bool:
    long_id = "call_0123456789abcdef"
    with_long_ids = probe(_ASKED, _calling("marker", call_id=long_id), _RESULT | {"tool_call_id": long_id})
    return bool(probe(_ASKED, _CALLING, _RESULT)) and not with_long_ids
