"""The Lark rules of a reply with tags."""

from samebit.frontend.chat_markup.plan import Calls, ReplyPlan, Thought
from samebit.protocol.grammar import lark_text
from samebit.text.markup.call_format import Pieces, Slot
from samebit.text.markup.think import END_THINK, THINK

_ANYTHING = "/(?s:.*)/"
_THOUGHTS = {"none": "", "optional": f"({lark_text(THINK)} thought)?", "open": "thought"}
_THOUGHT_RULES = [r"thought: reasoning /\n{1,2}/?", f"reasoning[lazy]: {_ANYTHING} {lark_text(END_THINK)}"]


def rules(plan: ReplyPlan, has_answer: bool) -> list[str]:
    newline = lark_text("\n") if plan.after_newline else ""
    calls, start = plan.calls, [f"start: {newline} {_THOUGHTS[plan.thought]} body", *_THOUGHT_RULES]
    if calls is None:
        return [*start, "body: @answer"]
    if calls.required or has_answer:
        return [*start, "body: calls" if calls.required else "body: calls | @answer", *_call_rules(calls)]
    return [*start, *_free_body(calls, plan.thought), *_call_rules(calls)]


def _call_rules(calls: Calls) -> list[str]:
    """`opened` is what follows the tag: all the calls if the format has an opening, and otherwise one."""
    written = calls.format
    tag, separator = _literals(written.tag), _literals(written.separator)
    if written.opening:
        more = f"({separator} call)*" if calls.several else ""
        opened = f"{_literals(*written.opening[1:])} call {more} {_literals(written.closing)}"
        return [f"calls: {tag} opened", f"opened: {opened}", f"call: {_call(written.call, calls)}"]
    more = f"({separator} {tag} opened)*" if calls.several else ""
    return [f"calls: {tag} opened {more}", f"opened: {_call(written.call[bool(tag) :], calls)}"]


def _call(pieces: Pieces, calls: Calls) -> str:
    """One call of any of the functions. What comes before its name and after its arguments is written once."""
    quoted = Slot.OBJECT in pieces
    if quoted:  # in short pieces, so that a JSON answer can begin in the same way
        at, key = pieces.index(Slot.OBJECT), f'"{calls.format.arguments_key}"'
        inside = "{", '"name"', ":", " ", Slot.NAME, ", ", key, ": ", Slot.ARGUMENTS, "}"
        pieces = *pieces[:at], *inside, *pieces[at + 1 :]
    name, arguments = pieces.index(Slot.NAME), pieces.index(Slot.ARGUMENTS)
    functions = (
        f"{_literals(lark_text(f.name) if quoted else f.name, *pieces[name + 1 : arguments])} @arguments{i}"
        for i, f in enumerate(calls.functions)
    )
    return f"{_literals(*pieces[:name])} ({' | '.join(functions)}) {_literals(*pieces[arguments + 1 :])}"


def _literals(*pieces: str | Slot) -> str:
    return " ".join(lark_text(str(piece)) for piece in pieces if piece)


def _free_body(calls: Calls, thought: Thought) -> list[str]:
    """The model is free until it begins a call."""
    unless_thought = f" & ~({lark_text(THINK)} {_ANYTHING})" if thought == "optional" else ""
    if not calls.format.tag:
        return ["body: calls | TEXT", rf"TEXT: /\s*[^{{\s](?s:.*)/{unless_thought}"]
    return [
        "body: (lead opened)* TEXT" if calls.several else "body: lead opened | TEXT",
        f"lead[lazy]: TEXT {lark_text(calls.format.tag)}",
        f"TEXT: {_ANYTHING}{unless_thought}",
    ]
