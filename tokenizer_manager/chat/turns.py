"""Rewrites a history's turns for a template that takes them only in certain places."""

from samebit.tokenizer_manager.chat.habits import Habits
from samebit.tokenizer_manager.chat.messages import Message

SYSTEM_ROLES = ("system", "developer")


def joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def in_order(messages: list[Message], habits: Habits) -> list[Message]:
    """Without the system messages and the repeated roles on which the template would fail."""
    if not habits.takes_repeated_roles:
        messages = _merged(messages)
    first = 1 if habits.writes_system else 0
    misplaced = {number for number, message in enumerate(messages) if message["role"] == "system" and number >= first}
    if misplaced and not habits.takes_later_system:
        return in_order(with_system_in_user_turns(messages, misplaced), habits)
    return messages


def _merged(messages: list[Message]) -> list[Message]:
    runs: list[list[Message]] = []
    for message in messages:
        if runs and _is_plain(message) and _is_plain(runs[-1][0]) and message["role"] == runs[-1][0]["role"]:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[0] | {"content": joined(*(message["content"] for message in run))} for run in runs]


def _is_plain(message: Message) -> bool:
    return message["role"] != "tool" and not (message.get("tool_calls") or message.get("reasoning_content"))


def with_system_in_user_turns(messages: list[Message], numbers: set[int]) -> list[Message]:
    """Each of these system messages joins the next user turn, or else the last one."""
    kept: list[Message] = []
    waiting: list[str] = []
    for number, message in enumerate(messages):
        if number in numbers:
            waiting.append(message["content"])
        elif message["role"] == "user":
            kept.append(message | {"content": joined(*waiting, message["content"])})
            waiting = []
        else:
            kept.append(message)
    if last := next((message for message in reversed(kept) if message["role"] == "user"), None):
        last["content"] = joined(last["content"], *waiting)
        return kept
    return [{"role": "user", "content": joined(*waiting)}, *kept]
