"""The formats of tool calls, one row each."""

# ruff: noqa: RUF001 (DeepSeek's tags have full-width bars)

import re
from dataclasses import replace

from msgspec import structs

from samebit.text.markup import harmony
from samebit.text.markup.call_format import ArgumentTags, CallFormat, Slot
from samebit.text.markup.think import END_THINK, THINK

HERMES = CallFormat(
    parser="hermes",
    sign=r'<tool_call>\s*\{[^<]*"marker\\?"',
    hint=r'<tool_call>\s*\{"name"',
    call=("<tool_call>", "\n", Slot.OBJECT, "\n</tool_call>"),
    separator="\n",
)
LLAMA3 = CallFormat(
    parser="llama3",
    sign=r'\{"name": "probe", "parameters": \{"key": "marker"',
    call=(Slot.OBJECT,),
    separator="; ",
    arguments_key="parameters",
    one_a_turn=True,  # its templates refuse a turn with several, so that could not be sent back
)
MISTRAL_LIST = CallFormat(
    parser="mistral",
    sign=r"\[TOOL_CALLS\](?! \[|\s*probe\[)",
    opening=("[TOOL_CALLS]", "["),
    call=(Slot.OBJECT,),
    separator=", ",
    closing="]",
)
MISTRAL_SPACED_LIST = replace(MISTRAL_LIST, sign=r"\[TOOL_CALLS\] \[", opening=("[TOOL_CALLS]", " ["))
MISTRAL_ARGS = CallFormat(
    parser="mistral",
    sign=r"\[TOOL_CALLS\]\s*probe\[",
    call=("[TOOL_CALLS]", Slot.NAME, "[ARGS]", Slot.ARGUMENTS),
)
# Only ever read. Some templates write it, but their models are not made to think up ids.
_MISTRAL_ARGS_WITH_ID = replace(
    MISTRAL_ARGS, call=("[TOOL_CALLS]", Slot.NAME, "[CALL_ID]", Slot.ID, "[ARGS]", Slot.ARGUMENTS)
)
_BEGIN, _SEPARATOR, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
DEEPSEEK_V3 = CallFormat(
    parser="deepseekv3",
    sign=f"{_SEPARATOR}probe",
    opening=("<｜tool▁calls▁begin｜>",),
    call=(_BEGIN, "function", _SEPARATOR, Slot.NAME, "\n```json\n", Slot.ARGUMENTS, "\n```", _END),
    separator="\n",
    closing="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V31 = replace(
    DEEPSEEK_V3,
    parser="deepseekv31",
    sign=f"probe{_SEPARATOR}",
    call=(_BEGIN, Slot.NAME, _SEPARATOR, Slot.ARGUMENTS, _END),
    separator="",
)
GRANITE = replace(MISTRAL_LIST, parser="granite", sign=None, hint=r"<\|tool_call\|>", opening=("<|tool_call|>", "["))
_GRANITE_WITHOUT_BARS = replace(GRANITE, hint=None, opening=("<tool_call>", "["))  # as Granite 3.1 writes it
PHI4_MINI = replace(MISTRAL_LIST, parser="phi4_mini_json", sign=None, opening=("functools", "["))
QWEN_XML = CallFormat(
    parser="qwen3_coder",
    sign=r"<tool_call>\s*<function=probe>\s*<parameter=key>",
    call=("<tool_call>", "\n<function=", Slot.NAME, ">\n", Slot.ARGUMENTS, "</function>", "\n</tool_call>"),
    separator="\n",
    argument_tags=ArgumentTags(
        key="<parameter=", end_key=">", end_value="</parameter>", padding="\n", gap="\n", python_literals=True
    ),
)
# Qwen3-Coder is apt to forget the first tag.
_QWEN_XML_UNOPENED = replace(QWEN_XML, sign=None, call=("<function=", *QWEN_XML.call[2:]))
_GLM_TAGS = ArgumentTags(key="<arg_key>", end_key="</arg_key>", value="<arg_value>", end_value="</arg_value>")
GLM45 = CallFormat(
    parser="glm45",
    sign=r"<tool_call>probe\s+<arg_key>",
    call=("<tool_call>", Slot.NAME, "\n", Slot.ARGUMENTS, "</tool_call>"),
    separator="\n",
    argument_tags=structs.replace(_GLM_TAGS, gap="\n"),
)
GLM47 = CallFormat(
    parser="glm47",
    sign="<tool_call>probe<arg_key>",
    call=("<tool_call>", Slot.NAME, Slot.ARGUMENTS, "</tool_call>"),
    argument_tags=_GLM_TAGS,
)
OLMO3 = CallFormat(
    parser="olmo3",
    sign=r"<function_calls>probe\(",
    opening=("<function_calls>",),
    call=(Slot.NAME, Slot.ARGUMENTS),
    separator="\n",
    closing="</function_calls>",
    keywords=True,
)
# As its templates write a call. A reply has headers of many forms, and a reader and a grammar of its own.
HARMONY = CallFormat(
    parser="harmony",
    sign=r"to=functions\.probe",
    call=(" to=functions.", Slot.NAME, f"{harmony.CHANNEL}commentary json{harmony.MESSAGE}", Slot.ARGUMENTS),
    preamble=(harmony.PREAMBLE, harmony.END + harmony.ASSISTANT),
    one_a_turn=True,  # the token that ends a call ends the turn
)
CALL_FORMATS = (
    HERMES,
    MISTRAL_LIST,
    MISTRAL_SPACED_LIST,
    MISTRAL_ARGS,
    _MISTRAL_ARGS_WITH_ID,
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    LLAMA3,
    GRANITE,
    _GRANITE_WITHOUT_BARS,
    PHI4_MINI,
    QWEN_XML,
    _QWEN_XML_UNOPENED,
    GLM45,
    GLM47,
    OLMO3,
    HARMONY,
)
"""Where several fit a template or a flag, the first counts."""

PLAIN = replace(LLAMA3, parser="none", arguments_key="arguments", one_a_turn=False)
"""For a model that has no format of its own, and is made to call a tool."""

TAGS = {THINK, END_THINK} | {
    tag for one in CALL_FORMATS if one != HARMONY for tag in re.findall(r"<[^<>\s]+>|\[\w+\]", one.literals)
}
"""A tokenizer may have these as special tokens. Harmony has a list of its own."""


def read_with(own: CallFormat) -> list[CallFormat]:
    """The formats that a model of this one may write, since a family's models mix theirs up."""
    return [
        one
        for one in CALL_FORMATS
        if one.parser == own.parser or (one.tag == own.tag and one.sign and not one.argument_tags)
    ]
