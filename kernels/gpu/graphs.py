"""CUDA graphs: a forward pass is recorded once for each padded size, and replayed on one static buffer of inputs."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch

from samebit.kernels import interface
from samebit.kernels.gpu.batch import Batch

_Forward = Callable[[interface.Batch], torch.Tensor]
_Work = Callable[[], torch.Tensor]


def record(
    forward: _Forward, blanks: list[interface.Batch], context_length: int, twins: bool = False
) -> list[_Forward]:
    """`blanks` are in ascending order of size.

    With `twins`, an adapted one is also recorded without adapters, for the batches in which no row has one.
    """
    batches = cast(list[Batch], blanks)
    buffer = batches[-1].words().new_empty(batches[-1].most_words(context_length))
    capture = _Capture() if buffer.is_cuda else None

    def load(batch: interface.Batch) -> None:
        words = cast(Batch, batch).words()
        buffer[: len(words)].copy_(words)

    def recorded(blank: Batch) -> _Work:
        # Like a graph, this launches what the blank called for, whatever the buffer holds.
        work: _Work = functools.partial(forward, blank)
        return capture(work) if capture else work

    def load_and(replay: _Work, plain: _Work, batch: interface.Batch) -> torch.Tensor:
        load(batch)
        return plain() if cast(Batch, batch).highest_slot == interface.NO_ADAPTER else replay()

    replays: list[_Forward] = []
    for blank in reversed(batches):  # the smaller ones then fit in the memory of the largest
        load(blank)
        blank.move_to(buffer)
        replay = recorded(blank)
        plain = recorded(blank.without_adapters()) if twins and blank.adapted else replay
        replays.insert(0, functools.partial(load_and, replay, plain))
    return replays


@contextlib.contextmanager
def capturing(graph: torch.cuda.CUDAGraph, memory: Any = None) -> Iterator[None]:
    """Records what is launched inside. Garbage waits, since destroying an older graph would spoil the capture."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        # NCCL's watchdog thread asks about its events meanwhile, which the usual mode would count as an error.
        with torch.cuda.graph(graph, pool=memory, capture_error_mode="thread_local"):
            yield
    finally:
        if collecting:
            gc.enable()


class _Capture:
    """Makes graphs that share their memory and their output. The largest must come first."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()
        self._output: torch.Tensor | None = None

    def __call__(self, work: _Work) -> _Work:
        hidden = work()  # no kernel can be compiled or loaded during a capture
        self._output = hidden if self._output is None else self._output
        graph, output = torch.cuda.CUDAGraph(), self._output[: len(hidden)]
        with capturing(graph, self._memory):
            output.copy_(work())

        def replay() -> torch.Tensor:
            graph.replay()
            return output

        return replay
