"""The grammar of a whole reply: a free thought, then tool calls or an answer in the format that was asked for."""

from samebit.frontend.chat_markup.plan import Calls, Function, ReplyPlan, Thought
from samebit.frontend.dialects.sampling import ANY_OBJECT
from samebit.protocol.grammar import Format, Grammar, lark_text
from samebit.text.markup import END_THINK, THINK, Pieces, Slot

_ANYTHING = "/(?s:.*)/"
_THOUGHTS = {"none": "", "optional": f"({lark_text(THINK)} thought)?", "open": "thought"}
_THOUGHT_RULES = [r"thought: reasoning /\n{1,2}/?", f"reasoning[lazy]: {_ANYTHING} {lark_text(END_THINK)}"]


def reply_grammar(plan: ReplyPlan, answer: Format | None) -> Grammar | None:
    """None if the reply is free."""
    calls = plan.calls
    if not (answer or (calls and (calls.required or any(function.strict for function in calls.functions)))):
        return None
    parts = {"answer": answer} if answer else {}
    rules = [f"start: {_THOUGHTS[plan.thought]} body", *_THOUGHT_RULES]
    if calls is None:
        return Grammar(parts, "\n".join([*rules, "body: @answer"]))
    parts |= {f"arguments{i}": _arguments(function, calls) for i, function in enumerate(calls.functions)}
    body = (
        ["body: calls"] if calls.required else ["body: calls | @answer"] if answer else _free_body(calls, plan.thought)
    )
    return Grammar(parts, "\n".join([*rules, *body, *_call_rules(calls)]))


def _arguments(function: Function, calls: Calls) -> Format:
    schema = function.parameters or {"additionalProperties": False}
    return Format(
        "json", ANY_OBJECT | (schema if calls.required or function.strict else {}), f"tools.{function.name[:64]}"
    )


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
