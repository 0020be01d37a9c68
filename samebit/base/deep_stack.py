"""Threads for llguidance, which recurses once per link in a chain of rules. A long one overflows a usual stack."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_STACK_BYTES = 1 << 30  # twice what the longest grammar that we admit has needed; only what is used takes up memory
_changing_size = threading.Lock()


class DeepStackPool(ThreadPoolExecutor):
    """A thread pool whose threads have very large stacks."""

    def __init__(self) -> None:
        super().__init__(max_workers=4)  # several, so that a slow grammar holds up no quick one

    def submit(
        self, work: Callable[_Arguments, _Result], /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> Future[_Result]:
        with _changing_size:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                return super().submit(work, *args, **kwargs)  # which starts a thread if none is free
            finally:
                threading.stack_size(usual)
