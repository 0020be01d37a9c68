"""The scheduler's process: loads the model, answers the greeting, then steps the core."""

import gc
import signal
import threading
from pathlib import Path

from samebit._child import join_parent
from samebit._deep_stack import DeepStackPool
from samebit._errors import StartupError
from samebit._heartbeat import BEAT_SECONDS, Heartbeat
from samebit._messages import Hello, Ready, StartupFailed, ToScheduler
from samebit._ring import Link
from samebit.kernels._interface import PAGE_SIZE
from samebit.scheduler._core import Scheduler
from samebit.scheduler._grammar import GrammarCompiler
from samebit.scheduler._host import is_out_of_memory
from samebit.scheduler._runner import ModelRunner

_THREAD_POLL = 0.002  # seconds


def main() -> None:
    assignment = join_parent(signal.SIGKILL)  # deep in a kernel, it could not notice by itself
    link: Link[ToScheduler] = Link(Path(assignment.socket_folder), "scheduler")
    try:
        runner = ModelRunner(assignment.config, assignment.settings)
    except (RuntimeError, MemoryError) as error:
        out_of_memory = is_out_of_memory(error)
        if not (out_of_memory or isinstance(error, StartupError)):
            raise
        reason = "there is not enough memory for the model" if out_of_memory else str(error)
        link.send([StartupFailed(reason)])
        threading.Event().wait()  # the parent reports it and ends this process
        return
    [hello] = link.receive(timeout=None)
    assert isinstance(hello, Hello)
    grammars = GrammarCompiler(hello.tokenizer_json, runner.vocab_size, DeepStackPool())
    scheduler = Scheduler(runner, assignment.settings, grammars)
    device = runner.device
    ready = Ready(
        runner.kv_pages,
        PAGE_SIZE,
        device.kernels.name,
        device.dtype,
        device.threads,
        device.name,
        device.prefill_budget,
    )
    link.send([hello, ready])
    gc.freeze()  # otherwise each full collection walks all that was imported
    runner.pulse = beat = Heartbeat("scheduler", link.send)
    while True:
        beat()
        messages = link.receive(0 if scheduler.stepping else _THREAD_POLL if scheduler.awaits_threads else BEAT_SECONDS)
        link.send(scheduler.step(message for message in messages if not isinstance(message, Hello)))


if __name__ == "__main__":
    main()
