"""Small batches grow to one of a few sizes, so that a device can replay a recorded forward pass for each."""

from samebit.kernels._interface import Span

_LARGEST = 512  # beyond this, launching the kernels one by one is a small part of a step
_FILLER = Span([0], start=0, pages=[0], stored=1)  # it writes nothing, and nobody looks at what it computes


def padded_sizes(most_rows: int) -> list[int]:
    sizes = [1, 2, 4, 8, 16]  # one choice's draft may take that many
    while sizes[-1] < min(most_rows, _LARGEST):
        sizes.append(sizes[-1] + min(sizes[-1], 64))
    return sizes


def pad(spans: list[Span], wanted: list[int], size: int) -> tuple[list[Span], list[int]]:
    """So many rows, and as many wanted ones. What is added comes last."""
    rows = sum(len(span.tokens) for span in spans)
    return spans + [_FILLER] * (size - rows), wanted + [0] * (size - len(wanted))
