"""The grammar of a whole reply: a free thought, then tool calls or an answer in the format that was asked for."""

from samebit.frontend.chat_markup.harmony import grammar as harmony
from samebit.frontend.chat_markup.inline import grammar as inline
from samebit.frontend.chat_markup.plan import Calls, Function, ReplyPlan
from samebit.frontend.dialects.sampling import ANY_OBJECT
from samebit.protocol.grammar import Format, Grammar


def reply_grammar(plan: ReplyPlan, answer: Format | None) -> Grammar | None:
    """None if the reply is free. The rules refer to `@answer`, and to `@arguments0` and so on for the functions."""
    calls = plan.calls
    if not (answer or (calls and calls.strict)):
        return None
    parts = {"answer": answer} if answer else {}
    if calls:
        parts |= {f"arguments{i}": _arguments(function, calls) for i, function in enumerate(calls.functions)}
    rules = harmony.rules if plan.in_harmony else inline.rules
    return Grammar(parts, "\n".join(rules(plan, has_answer=answer is not None)))


def _arguments(function: Function, calls: Calls) -> Format:
    own = function.parameters or {"additionalProperties": False}
    schema, field = ANY_OBJECT | (own if calls.required or function.strict else {}), f"tools.{function.name[:64]}"
    if tags := calls.format.argument_tags:
        return Format("tagged", [schema, tags], field)
    return Format("keywords" if calls.format.keywords else "json", schema, field)
