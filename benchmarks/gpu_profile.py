"""Where a decode step's time goes on a GPU: each kernel's share, and how long the card waits for the scheduler."""

import gc
import random
import time
from collections import defaultdict

import torch
from gpu_models import each_model
from torch.profiler import ProfilerActivity, profile

from samebit.base.generation import GenerationParams
from samebit.config.model_config import ModelConfig
from samebit.config.settings import Settings
from samebit.kernels.gpu.interpreter import INTERPRETED
from samebit.protocol.messages import Abort, Generate
from samebit.scheduler.devices import open_device
from samebit.scheduler.runner.runner import ModelRunner
from samebit.scheduler.scheduler import Scheduler

# The streams, the length of their prompts, and how they sample.
LOADS = [
    (1, 64, GenerationParams(temperature=0, max_tokens=999)),
    (256, 250, GenerationParams(logprobs=1, max_tokens=999)),
]
STEPS, SHOWN = 1 if INTERPRETED else 30, 10


def microseconds_of_a_step(scheduler: Scheduler) -> float:
    start = time.perf_counter()
    for _ in range(STEPS):
        scheduler.step([])
    return 1e6 * (time.perf_counter() - start) / STEPS


def kernel_microseconds(scheduler: Scheduler) -> dict[str, float]:
    """In a step. A kernel may start while the one before it ends, and that time counts for the earlier one."""
    torch.cpu.synchronize() if INTERPRETED else torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU if INTERPRETED else ProfilerActivity.CUDA]) as profiler:
        microseconds_of_a_step(scheduler)
    events = [event for event in profiler.events() if INTERPRETED or event.device_type.name == "CUDA"]
    times: dict[str, float] = defaultdict(float)
    reached = 0.0
    for event in sorted(events, key=lambda event: event.time_range.start):
        times[event.name] += max(0, event.time_range.end - max(reached, event.time_range.start)) / STEPS
        reached = max(reached, event.time_range.end)
    return times


def report(settings: Settings, config: ModelConfig) -> None:
    scheduler = Scheduler(ModelRunner(config, settings, open_device(settings, config)), settings)
    gc.freeze()  # as a server does
    for number, (streams, length, params) in enumerate([(2, 4, LOADS[1][2])] if INTERPRETED else LOADS):
        prompts = tuple(tuple(random.choices(range(config.vocab_size), k=length)) for _ in range(streams))
        scheduler.step([Generate(number, prompts, params, seeds=tuple(range(streams)))])
        while sum(sequence.decoding for sequence in scheduler.admitted) < streams:
            scheduler.step([])
        # The profiler slows the host, so steps are timed before it starts. Their contexts are a little shorter.
        _, step = microseconds_of_a_step(scheduler), microseconds_of_a_step(scheduler)
        times = kernel_microseconds(scheduler)
        print(f"  {streams} streams: {step:.0f} µs a step, and {sum(times.values()):.0f} µs of kernels")
        for name, microseconds in sorted(times.items(), key=lambda item: -item[1])[:SHOWN]:
            print(f"    {name[:60]:<60}{microseconds:9.0f} µs", flush=True)
        scheduler.step([Abort(number)])
    gc.unfreeze()


if __name__ == "__main__":
    for model in each_model(__doc__):
        report(*model)
