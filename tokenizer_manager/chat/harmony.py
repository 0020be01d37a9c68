"""The thought of a prompt's last turn in harmony. It has the functions of `think`."""

import re
from typing import Any

from samebit.base.errors import InvalidRequest
from samebit.text.markup.harmony import ANSWER, ASSISTANT, CHANNEL, END, PREAMBLE, THOUGHT, ends_in_header
from samebit.tokenizer_manager.chat.habits import Habits
from samebit.tokenizer_manager.chat.messages import Message

_EFFORTS = ("none", "low", "medium", "high")
_TEXT_HEADER = re.compile(f"({re.escape(ASSISTANT)})?({re.escape(ANSWER)}|{re.escape(PREAMBLE)})")


def with_thought_apart(message: Message) -> Message:
    """A reply that was not parsed has its headers in its content, where the template refuses them."""
    content, thoughts = message["content"], []
    if message["role"] != "assistant" or not content.startswith(CHANNEL):
        return message
    while content.removeprefix("\n").removeprefix(ASSISTANT).startswith(THOUGHT):
        thought, _, content = content.partition(THOUGHT)[2].partition(END)
        thoughts.append(thought)
    header = _TEXT_HEADER.match(content)
    apart = message | {"content": content[header.end() :] if header else content}
    return {"reasoning_content": "\n".join(thoughts)} | apart if any(thoughts) else apart


def with_effort(variables: dict[str, Any], habits: Habits) -> dict[str, Any]:
    """The template would write any word into the prompt, and the model knows three."""
    effort = variables.get("reasoning_effort", "medium")
    if effort not in _EFFORTS:
        raise InvalidRequest(
            f"reasoning_effort is {str(effort)[:64]!r}, but this model takes {', '.join(_EFFORTS)}", "reasoning_effort"
        )
    return variables | {"reasoning_effort": "low"} if effort == "none" else variables


def without_thought(prompt: str) -> str:
    return prompt + THOUGHT + END + ASSISTANT


def continued(before: str, prefill: str, habits: Habits) -> str:
    """A prefill's own header takes the place of the template's."""
    prompt = (before.removesuffix(ANSWER) if prefill.startswith(CHANNEL) else before) + prefill
    if ends_in_header(prompt) and not prompt.endswith(ASSISTANT):
        raise InvalidRequest("a message that ends inside a header cannot be continued", "continue_final_message")
    return prompt
