"""The fields that hold one prompt or a batch of them, and what each has as its output so far."""

from typing import Any

import msgspec

from samebit.base.errors import InvalidRequest
from samebit.base.generation import RESUME_FIELD
from samebit.config.limits import Limits


def is_batch(value: str | list[Any]) -> bool:
    return isinstance(value, list) and (not value or isinstance(value[0], str | list))


def as_prompts(value: str | list[Any], name: str, limits: Limits) -> tuple[str | tuple[int, ...], ...]:
    if value == []:
        raise InvalidRequest(f"{name} is an empty list", name)
    limits.check("max_prompts", len(value) if is_batch(value) else 1, "the number of prompts", name)
    try:
        return msgspec.convert(value if is_batch(value) else [value], tuple[str | tuple[int, ...], ...], strict=False)
    except msgspec.ValidationError:
        raise InvalidRequest(f"{name} must be a string, a list of token ids, or a list of either", name) from None


def as_outputs(value: list[Any] | None) -> tuple[tuple[int, ...], ...]:
    if not value:
        return ()
    try:
        return msgspec.convert(value if is_batch(value) else [value], tuple[tuple[int, ...], ...], strict=False)
    except msgspec.ValidationError:
        shape = "a list of token ids, or one such list for each prompt"
        raise InvalidRequest(f"{RESUME_FIELD} must be {shape}", RESUME_FIELD) from None
