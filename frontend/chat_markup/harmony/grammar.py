"""The Lark rules of a reply in harmony: a thought, then an answer, or a call that may have a preamble."""

from samebit.frontend.chat_markup.plan import Calls, ReplyPlan
from samebit.protocol.grammar import lark_text
from samebit.text.markup.harmony import (
    ASSISTANT,
    CHANNEL,
    CONSTRAIN,
    END,
    FUNCTIONS,
    MESSAGE,
    PREAMBLE,
    TAGS,
    THOUGHT,
    TO,
)

_NEXT = lark_text(END + ASSISTANT)
_COMMENTARY, _TO = f"{CHANNEL}commentary", f" {TO}{FUNCTIONS}"
_TERMINALS = [
    f"TEXT: /(?s:.*)/ & ~(/(?s:.*)/ ({' | '.join(map(lark_text, TAGS))}) /(?s:.*)/)",
    f"TEXT_AND_NEXT: TEXT {_NEXT}",
    f'TYPE_AND_MESSAGE: (" json" | " "? {lark_text(CONSTRAIN + "json")})? {lark_text(MESSAGE)}',
]


def rules(plan: ReplyPlan, has_answer: bool) -> list[str]:
    calls, answer = plan.calls, "@answer" if has_answer else "TEXT"
    required = calls is not None and calls.required
    start = {
        "optional": f"({lark_text(THOUGHT)} TEXT_AND_NEXT)? last",
        "open": "TEXT_AND_NEXT last",
        "none": f"{_NEXT} call" if required else answer,  # the prompt has begun the answer
    }
    last = [] if required else [f"{lark_text(CHANNEL + 'final')} TYPE_AND_MESSAGE {answer}"]
    last += [f"({lark_text(PREAMBLE)} TEXT_AND_NEXT)? call"] if calls else []
    return [f"start: {start[plan.thought]}", f"last: {' | '.join(last)}", *_TERMINALS, *(_call(calls) if calls else ())]


def _call(calls: Calls) -> list[str]:
    """The models name the recipient after the channel, and their templates before it."""

    def functions(after_name: str) -> str:
        return " | ".join(
            f"{lark_text(function.name + after_name)} arguments{i}" for i, function in enumerate(calls.functions)
        )

    return [
        f"call: {lark_text(_COMMENTARY + _TO)} ({functions('')}) | {lark_text(_TO)} ({functions(_COMMENTARY)})",
        *(f"arguments{i}: TYPE_AND_MESSAGE @arguments{i}" for i in range(len(calls.functions))),
    ]
