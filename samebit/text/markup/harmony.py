"""Harmony, gpt-oss's format. A turn is a series of messages, each with a header that names its channel.

A thought is a message in `analysis`, and an answer one in `final`. In `commentary`, a message with a recipient is a
tool call, and one without is a preamble: what the model tells the user before it calls.
"""

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END = "<|end|>"  # of a message that another follows
TURN_ENDS = ("<|call|>", "<|return|>")
TAGS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, *TURN_ENDS)

ASSISTANT = f"{START}assistant"
TO, FUNCTIONS = "to=", "functions."
THOUGHT, PREAMBLE, ANSWER = (f"{CHANNEL}{name}{MESSAGE}" for name in ("analysis", "commentary", "final"))


def is_prompt(text: str) -> bool:
    return text.startswith(START) and MESSAGE in text


def ends_in_header(text: str) -> bool:
    return max(text.rfind(START), text.rfind(CHANNEL)) > text.rfind(MESSAGE)


def ends_in_thought(text: str) -> bool:
    return text.rfind(THOUGHT) > max(map(text.rfind, (START, END, *TURN_ENDS)))
