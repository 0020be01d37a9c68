"""The grammar of a whole reply: a free thought, then tool calls or an answer in the format that was asked for."""

from samebit.frontend.chat_markup.plan import Calls, Function, ReplyPlan, Thought
from samebit.frontend.chat_markup.style import END_THINK, THINK
from samebit.frontend.dialects.sampling import ANY_OBJECT
from samebit.tokenizer_manager.output_format import Format, Grammar, lark_text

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
    """Spaced as the templates space a call. The pieces are short so that a JSON answer can begin in the same way."""
    style = calls.style
    before, after = (lark_text("\n"), lark_text("\n" + style.closing)) if style.opening else ("", "")
    name, key = lark_text('"name"'), lark_text(f'"{style.arguments_key}"')
    functions = (f'{lark_text(lark_text(f.name))} ", " {key} ": " @arguments{i}' for i, f in enumerate(calls.functions))
    return [
        f"calls: call ({lark_text(style.separator)} call)*" if calls.several else "calls: call",
        f"call: {lark_text(style.opening) if style.opening else ''} opened",
        f'opened: {before} "{{" {name} ":" " " ({" | ".join(functions)}) "}}" {after}',
    ]


def _free_body(calls: Calls, thought: Thought) -> list[str]:
    """The model is free until it begins a call."""
    unless_thought = f" & ~({lark_text(THINK)} {_ANYTHING})" if thought == "optional" else ""
    if not calls.style.opening:
        return ["body: calls | TEXT", rf"TEXT: /\s*[^{{\s](?s:.*)/{unless_thought}"]
    return [
        "body: (lead opened)* TEXT" if calls.several else "body: lead opened | TEXT",
        f"lead[lazy]: TEXT {lark_text(calls.style.opening)}",
        f"TEXT: {_ANYTHING}{unless_thought}",
    ]
