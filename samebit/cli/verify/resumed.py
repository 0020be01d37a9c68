"""A resumed reply, which has only the end of its output. The rest is in its request."""

import contextlib
from typing import Any

import msgspec
from msgspec.structs import replace

from samebit.base.generation import RESUME_FIELD
from samebit.cli.verify.choice import Choice
from samebit.cli.verify.claims import LACKS_ITS_START, BadRecord
from samebit.cli.verify.replay import NotReplayable, resumed_in


def with_resumed(choice: Choice, number: int) -> Choice:
    """The choice with its whole output, in which the tokens that it was given are masked."""
    given: list[int] = []
    with contextlib.suppress(NotReplayable, LookupError, TypeError, AttributeError):  # a request may be anything
        given = msgspec.convert(resumed_in(choice.request, number), list[int], strict=False)
    if choice.start is None and given:
        raise BadRecord(
            f"its request has {RESUME_FIELD}, and it does not say whether its output includes them; "
            "save the whole output, and leave that field out"
        )
    if not choice.start:
        return choice
    if len(given) != choice.start:
        raise BadRecord(LACKS_ITS_START)

    def padded(values: list[Any] | None) -> list[Any] | None:
        return None if values is None else [None] * len(given) + values

    return replace(
        choice,
        output_ids=given + choice.output_ids,
        loss_mask=[False] * len(given) + choice.sampled(),
        logprobs=padded(choice.logprobs),
        sampling_mask=padded(choice.sampling_mask),
        sampling_logprobs=padded(choice.sampling_logprobs),
    )
