"""Prefixes that move between real models, on different builds and numbers of ranks. Every comparison is `==`."""

import contextlib
import functools
import itertools
import queue

import msgspec
import numpy as np
import pytest

from samebit.base.generation import GenerationParams
from samebit.protocol.messages import Generate, Prefilled, Sampled
from samebit.scheduler.runner.rank_sync import Order, follow

from support.families import tiny_model
from support.models import BUILDS, load, save
from support.ranks import on_ranks
from support.requests import tokens
from support.transport import prefix_ends

FAMILIES = {
    "plain": "qwen3_moe",
    "only sliding": "mistral",
    "sliding": "gpt_oss",
    "latent": "deepseek_v3",
    "recurrent": "qwen3_5_text",
    "one key head": "qwen3_5_moe_text",
}
WITH_EXPERTS = {"qwen3_moe", "gpt_oss", "deepseek_v3", "qwen3_5_moe_text"}
PROMPT = tokens(100)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda family: save(tiny_model(family), tmp_path_factory.mktemp(family)))


def rollout(scheduler, max_tokens=4):
    """All that a client gets, and how many tokens were cached."""
    routed = scheduler._runner.info.routes is not None
    params = GenerationParams(max_tokens=max_tokens, prompt_logprobs=2, logprobs=2, return_routed_experts=routed)
    messages = scheduler.step([Generate(0, (PROMPT,), params, seeds=(0,))])
    while not scheduler.idle:
        messages += scheduler.step([])
    [prompt] = [message for message in messages if isinstance(message, Prefilled)]
    output = [message for message in messages if isinstance(message, Sampled)]
    return (prompt.scores, prompt.routes, output), prompt.cached_tokens


def hand_over(source, receiver):
    """Returns the source's answers."""
    giving, taking = prefix_ends(source, receiver)
    assert taking.fetch(giving, PROMPT) == 96
    return [[bytes(frame) for frame in frames] for frames in giving.answers]


def resumed_at(family):
    """The last cached position runs for the first score that is not cached, or from the snapshot before it."""
    return 80 if family.startswith("qwen3_5") else 95


def settings_for(family, dtype):
    return {"dtype": dtype, "threads": 1, "enable_return_routed_experts": family in WITH_EXPERTS}


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_prefix_goes_from_build_to_build(folder_of, family, dtype):
    def replica(build):
        return load(folder_of(family), kernels=build, max_total_tokens=256, **settings_for(family, dtype))

    expected, _ = rollout(replica(BUILDS[0]))
    source, *receivers = chain = [replica(build) for build in [BUILDS[-1], *BUILDS]]
    rollout(source, max_tokens=0)
    answers = [hand_over(*pair) for pair in itertools.pairwise(chain)]
    assert answers == answers[:1] * len(BUILDS)
    assert [rollout(receiver) for receiver in receivers] == [(expected, resumed_at(family))] * len(BUILDS)


class _Inbox(queue.SimpleQueue):
    def send(self, orders):
        self.put(msgspec.msgpack.encode(orders))

    def receive(self, timeout):
        if (frame := self.get(timeout=60)) is None:
            raise EOFError
        return msgspec.msgpack.decode(frame, type=list[Order])


def on_leader(size, folder, work, **settings):
    """What `work(scheduler)` gives on rank 0, which the others follow as they do in a server."""
    inboxes = [_Inbox() for _ in range(1, size)]

    def on_one(scheduler, runner, rank):
        if rank:
            with contextlib.suppress(EOFError):
                follow(runner.shard, inboxes[rank - 1])
            return None
        try:
            runner.lead([inbox.send for inbox in inboxes])
            return work(scheduler)
        finally:
            for inbox in inboxes:
                inbox.put(None)

    return on_ranks(size, folder, on_one, **settings)[0]


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
@pytest.mark.parametrize(("size", "dtype"), [(2, "float32"), (3, "bfloat16")])
def test_a_prefix_goes_to_several_ranks_and_back(folder_of, family, size, dtype):
    """Three ranks are more than these models have KV heads."""
    folder, settings = folder_of(family), settings_for(family, dtype)
    first, last = (load(folder, max_total_tokens=256, **settings) for _ in range(2))
    expected, _ = rollout(first)

    def work(scheduler):
        assert hand_over(first, scheduler) == hand_over(scheduler, last)
        return rollout(scheduler)

    assert on_leader(size, folder, work, **settings) == rollout(last) == (expected, resumed_at(family))


def test_contents_may_start_at_any_address(folder_of):
    runner = load(folder_of("mistral"), max_total_tokens=256)._runner
    frame = np.random.default_rng(0).integers(256, size=1 + runner.contents_bytes["slots"], dtype=np.uint8)
    runner.write("slots", [1], frame[None, 1:])
    assert (runner.read("slots", [1]) == frame[1:]).all()
