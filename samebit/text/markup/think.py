"""A thought between <think> tags, as most models write one."""

THINK, END_THINK = "<think>", "</think>"


def ends_in_thought(text: str) -> bool:
    return text.rfind(THINK) > text.rfind(END_THINK)
