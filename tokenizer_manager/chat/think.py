"""The thought of a prompt's last turn, where thoughts stand between <think> tags."""

from typing import Any

from samebit.text.markup.think import END_THINK, THINK
from samebit.tokenizer_manager.chat.habits import Habits
from samebit.tokenizer_manager.chat.messages import Message


def with_thought_apart(message: Message) -> Message:
    """These templates find a thought in the content themselves."""
    return message


def with_effort(variables: dict[str, Any], habits: Habits) -> dict[str, Any]:
    if variables.get("reasoning_effort") == "none" and habits.refuses_no_effort:
        return {name: value for name, value in variables.items() if name != "reasoning_effort"}
    return variables


def without_thought(prompt: str) -> str:
    """Some templates have no switch, and always open a thought."""
    return f"{prompt}\n{END_THINK}\n\n" if prompt.rstrip().endswith(THINK) else prompt


def continued(before: str, prefill: str, habits: Habits) -> str:
    """A prefill's thought takes the place of the empty one that templates put ahead of an answer."""
    has_opening = prefill.lstrip().startswith(THINK)
    if not (has_opening or (END_THINK in prefill and (habits.thought_key or habits.drops_thoughts))):
        return before + prefill
    for tag in END_THINK, THINK:
        before = before.rstrip().removesuffix(tag) if before.rstrip().endswith(tag) else before
    return before + ("" if has_opening else f"{THINK}\n") + prefill
