"""Small batches grow to one of a few sizes, so that a device can replay a recorded forward pass for each."""

from samebit.kernels.interface import PAGE_SIZE, Span

_LARGEST = 2048  # beyond this, the device takes longer over a step than the host does to launch its kernels


def padded_sizes(most_rows: int) -> list[int]:
    sizes = [1, 2, 4, 8, 16]  # one choice's draft may take that many
    while sizes[-1] < min(most_rows, _LARGEST):
        sizes.append(sizes[-1] + min(sizes[-1], 64 if sizes[-1] < 1024 else 128))
    return sizes


def blank(rows: int) -> tuple[list[Span], list[int]]:
    """The most spans and wanted rows that a batch of this size can have."""
    return [filler(1)] * rows, [0] * rows


def pad(spans: list[Span], wanted: list[int], size: int) -> tuple[list[Span], list[int]]:
    """So many rows, and as many wanted ones. What is added comes last."""
    missing = size - sum(len(span.tokens) for span in spans)
    fillers = [filler(min(PAGE_SIZE, missing - first)) for first in range(0, missing, PAGE_SIZE)]
    return spans + fillers, wanted + [0] * (size - len(wanted))


def filler(rows: int) -> Span:
    """It writes nothing, and nobody looks at what it computes."""
    return Span([0] * rows, start=0, pages=[0], stored=rows, window_pages=[0])
