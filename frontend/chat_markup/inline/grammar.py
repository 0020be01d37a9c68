"""The Lark rules of a reply with tags."""

from samebit.frontend.chat_markup.plan import Calls, ReplyPlan, Thought
from samebit.protocol.grammar import lark_text
from samebit.text.markup.call_format import CallFormat, Pieces, Slot
from samebit.text.markup.formats import read_with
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


def _formats(calls: Calls) -> list[CallFormat]:
    """One for each tag that the parser takes for the start of a call."""
    by_tag = {calls.format.tag: calls.format}
    for written in read_with(calls.format):
        by_tag.setdefault(written.tag, written)
    return [*by_tag.values()]


def _call_rules(calls: Calls) -> list[str]:
    """`opened0` is what follows the first format's tag: all the calls if it has an opening, and otherwise one."""
    formats = _formats(calls)
    begun = " | ".join(f"{_literals(written.tag)} opened{i}" for i, written in enumerate(formats))
    more = f"({_literals(calls.format.separator)} begun)*" if calls.several and not calls.format.opening else ""
    rules = [f"calls: begun {more}", f"begun: {begun}"]
    for i, written in enumerate(formats):
        if written.opening:
            more = f"({_literals(written.separator)} call{i})*" if calls.several else ""
            opened = f"{_literals(*written.opening[1:])} call{i} {more} {_literals(written.closing)}"
            rules += [f"opened{i}: {opened}", f"call{i}: {_call(written.call, calls)}"]
        else:
            rules.append(f"opened{i}: {_call(written.call[bool(written.tag) :], calls)}")
    return rules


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
    tags = dict(enumerate(written.tag for written in _formats(calls)))
    led = " | ".join(f"lead{i} opened{i}" for i in tags)
    return [
        f"body: ({led})* TEXT" if calls.several else f"body: {led} | TEXT",
        *(f"lead{i}[lazy]: TEXT {lark_text(tag)}" for i, tag in tags.items()),
        f"TEXT: {_ANYTHING}{unless_thought}",
    ]
