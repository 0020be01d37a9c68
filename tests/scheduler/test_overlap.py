"""Overlap and padding change no bit. Neither depends on the device, so both are tested without a GPU."""

import pytest

from samebit.base.errors import RequestError
from samebit.base.generation import GenerationParams
from samebit.config.settings import Settings
from samebit.engine import prepare_model
from samebit.kernels.interface import Span
from samebit.protocol.grammar import Format, Grammar
from samebit.protocol.messages import Generate, Load, Opened
from samebit.scheduler.devices.cpu import Cpu
from samebit.scheduler.runner.interface import Forward, LogitQueries
from samebit.scheduler.runner.padding import padded_sizes
from samebit.scheduler.runner.runner import ModelRunner
from samebit.scheduler.scheduler import Scheduler
from samebit.tokenizer_manager.request import Request

from support.models import save, tiny_gpt2, tiny_mistral
from support.scripted import NAN, Ring, check_invariants
from support.toy_tokenizers import EOS


def request(prompt=b"a tide", grammar=None, bad_words=(), **params):
    params = GenerationParams(**{"seed": 1, "logprobs": 2, "max_tokens": 30} | params)
    return Request(prompts=(tuple(prompt),), params=params, grammar=grammar, bad_words=bad_words)


async def outputs(ring, *requests):
    answers = await ring.run(*requests)
    ring.drain()
    ring.assert_empty()
    return [
        ([c.scores for c in stream.choices], [(c.results, c.finish_reason) for c in chunks])
        for stream, chunks in answers
    ]


async def test_the_next_forward_pass_is_queued_before_anything_waits_for_this_one():
    ring, events = Ring(overlap=True, chunked_prefill_size=4), []
    submit = ring.runner.submit

    def recording(queries, forward):
        asked, pending = len(ring.runner.steps), submit(queries, forward)
        events.extend([f"queue {asked + 1}"] * bool(forward.spans))
        return lambda: events.append(f"wait {asked}") or pending()

    ring.runner.submit = recording
    await outputs(ring, request(max_tokens=3, ignore_eos=True))
    assert ring.runner.steps == [[4], [2], [1], [1]]  # and no row past max_tokens
    assert events == ["queue 1", "queue 2", "wait 1", "queue 3", "wait 2", "queue 4", "wait 3", "wait 4"]


@pytest.mark.parametrize(
    "sent",
    [
        request(grammar=Grammar({"answer": Format("regex", "(ab|ba|c){9}", "regex")})),
        request(allowed_token_ids=tuple(b"ab"), bad_words=("aa", "bbb")),
        request(frequency_penalty=2, repetition_penalty=1.5, logprobs_mode="processed", ignore_eos=True),
        request(min_tokens=9, logit_bias=((EOS, 100),)),
    ],
)
async def test_draws_that_depend_on_the_last_token_still_overlap(sent):
    ring = Ring(overlap=True)
    async with ring.manager.generate(sent):
        ring.step(7)
    assert len(ring.runner.steps) == (6 if sent.grammar else 7)  # a grammar takes one to compile
    assert await outputs(Ring(overlap=True), sent) == await outputs(Ring(), sent)


async def test_a_row_that_ran_past_the_end_is_dropped_and_not_cached():
    ring = Ring(overlap=True)
    ring.runner.script(1, [5, EOS, 7])
    [(_, [(results, finish_reason)])] = await outputs(ring, request(range(14)))
    assert ([result.token for result in results], finish_reason, ring.runner.steps) == (
        [5, EOS],
        "stop",
        [[14], [1], [1]],
    )
    assert not ring.scheduler.kv_manager.cache.roots


async def test_a_failed_draw_fails_its_request_alone():
    ring, other = Ring(overlap=True), request(seed=2, ignore_eos=True)
    ring.runner.script(1, [5, NAN])
    async with ring.manager.generate(request()) as failing:
        assert await outputs(ring, other) == await outputs(Ring(), other)
        with pytest.raises(RequestError, match="NaN"):
            await failing.whole()


async def test_a_shared_prefix_is_still_computed_once():
    ring = Ring(overlap=True)
    await outputs(ring, *(request([*range(64), last], max_tokens=1) for last in range(3)))
    assert ring.runner.steps == [[65], [1, 1]]


async def test_drafts_are_still_made():
    ring = Ring(overlap=True, disable_speculation=False)
    await outputs(ring, request(b"a" * 20, allowed_token_ids=tuple(b"a"), max_tokens=60))
    assert len(ring.runner.steps) < 15


class QueueingCpu(Cpu):
    """The C++ kernels, driven as a GPU is."""

    queues = True

    def record(self, forward, blanks):
        self.sizes = []
        return [lambda batch: self.sizes.append((len(batch.tokens), len(batch.wanted))) or forward(batch)] * len(blanks)


def traffic(folder, device_type, **settings):
    settings = Settings(model_path=str(folder), max_total_tokens=176, chunked_prefill_size=40, **settings)
    config = prepare_model(settings)
    device = device_type(settings, config)
    device.logit_rows = 3  # so that the draws that fill a batch come from several slices
    scheduler = Scheduler(ModelRunner(config, settings, device), settings)
    params = GenerationParams(
        n=2, max_tokens=45, logprobs=2, prompt_logprobs=1, presence_penalty=-2, allowed_token_ids=(1, 2)
    )
    arrivals, answers = [Generate(i, (tuple(range(i, 5 + 20 * i)),), params, seeds=(i, 9)) for i in range(4)], {}
    while arrivals or not scheduler.idle:
        for message in scheduler.step([arrivals.pop()] if arrivals else []):
            if not isinstance(message, Load | Opened):
                choice = getattr(message, "choice", None)
                answers.setdefault((message.request, choice), []).append(message.scores if choice is None else message)
        check_invariants(scheduler)
    assert scheduler.policy.preemptions and scheduler.speculator.accepted
    return answers, device


@pytest.mark.parametrize("make", [tiny_mistral, tiny_gpt2])
@pytest.mark.parametrize("off", [None, "disable_cuda_graph", "disable_overlap_schedule"])
def test_a_real_model_gives_the_same_bits(tmp_path, make, off):
    expected, _ = traffic(save(make(), tmp_path), Cpu)
    answers, device = traffic(tmp_path, QueueingCpu, **{off: True} if off else {})
    assert answers == expected and len(answers) == 12
    if off != "disable_cuda_graph":
        assert {(8, 8), (64, 64)} < set(device.sizes) <= {(size, size) for size in padded_sizes(256 + 40)}


def test_all_running_choices_and_a_prefill_beside_them_are_one_recorded_pass(tmp_path):
    settings = Settings(model_path=str(save(tiny_gpt2(), tmp_path)), max_total_tokens=256)
    config = prepare_model(settings)
    runner = ModelRunner(config, settings, device := QueueingCpu(settings, config))
    device.sizes.clear()
    decodes = [Span([0], 0, [0], stored=1)] * settings.max_running_requests
    runner.submit(LogitQueries(), Forward([], [*decodes, Span([0] * 250, 0, [*range(16)])], wanted=[0]))
    assert device.sizes == [(512, 512)]
