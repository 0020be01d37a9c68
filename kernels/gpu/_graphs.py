"""CUDA graphs: a forward pass is recorded once for each padded size, and replayed on one static buffer of inputs."""

import functools
from collections.abc import Callable
from typing import cast

import torch

from samebit.kernels import _interface
from samebit.kernels.gpu._batch import Batch

_Forward = Callable[[_interface.Batch], torch.Tensor]
_Work = Callable[[], torch.Tensor]


def record(forward: _Forward, blanks: list[_interface.Batch], context_length: int) -> list[_Forward]:
    """`blanks` are in ascending order of size."""
    batches = cast(list[Batch], blanks)
    buffer = batches[-1].words().new_empty(batches[-1].most_words(context_length))
    memory = torch.cuda.graph_pool_handle() if buffer.is_cuda else None

    def load(batch: _interface.Batch) -> None:
        words = cast(Batch, batch).words()
        buffer[: len(words)].copy_(words)

    def load_and(replay: _Work, batch: _interface.Batch) -> torch.Tensor:
        load(batch)
        return replay()

    output: list[torch.Tensor] = []  # all write to the largest's, since a graph would keep its own for good

    def compute(blank: Batch) -> torch.Tensor:
        hidden = forward(blank)
        if not output:
            output.append(torch.empty_like(hidden))
        return output[0][: len(hidden)].copy_(hidden)

    replays: list[_Forward] = []
    for blank in reversed(batches):  # the smaller ones then fit in the memory of the largest
        load(blank)
        blank.move_to(buffer)
        # Like a graph, this launches what the blank called for, whatever the buffer holds.
        work: _Work = functools.partial(compute, blank)
        replays.insert(0, functools.partial(load_and, work if memory is None else _captured(work, memory)))
    return replays


def _captured(work: _Work, memory: "torch.cuda._POOL_HANDLE") -> _Work:
    work()  # no kernel can be compiled or loaded during a capture
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog thread asks about its events meanwhile, which the usual mode would count as an error.
    with torch.cuda.graph(graph, pool=memory, capture_error_mode="thread_local"):
        output = work()

    def replay() -> torch.Tensor:
        graph.replay()
        return output

    return replay
