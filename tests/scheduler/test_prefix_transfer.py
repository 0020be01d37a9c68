"""Fetching a prefix from another replica, on the scripted runner. Any wrong page or slot changes the answer."""

import contextlib
import itertools
import random

import pytest

from samebit.kernels.interface import PAGE_SIZE
from samebit.protocol.commands import ReleaseMemory, ResetCache, ResumeMemory
from samebit.scheduler.transfer import prefix_pieces

from support.requests import alone, answer, command, request, run_checked, tokens, weights
from support.scripted import Ring, check_invariants
from support.transport import prefix_ends

MODELS = {"plain": {}, "sliding": {"window": 40, "window_pages": 64}, "recurrent": {"states": 32}}
every_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
PROMPT = tokens(12 * PAGE_SIZE + 5)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(prefix_pieces, "PIECE_BYTES", 2 * 8 * PAGE_SIZE)  # two of the scripted runner's pages


class Pair:
    def __init__(self, model=None, **receivers):
        self.source, self.receiver = Ring(**model or {}), Ring(**(model or {}) | receivers)
        self.giving, self.taking = prefix_ends(self.source.scheduler, self.receiver.scheduler)

    async def prefill(self, prompt=PROMPT, **params):
        await self.source.run(request(prompt, max_tokens=0, **params))
        return self

    def fetch(self, prompt=PROMPT, between=lambda: None, **options):
        def checked():
            check_invariants(self.receiver.scheduler)
            between()

        taken = self.taking.fetch(self.giving, prompt, between=checked, **options)
        check_invariants(self.receiver.scheduler)
        return taken

    def job(self, steps):
        """A fetch that has been resumed so many times, and whose questions are all answered."""
        job = self.taking.prefixes.fetch(self.giving.transport.address, (None, None), PROMPT)
        for _ in itertools.islice(job, steps):
            self.giving.serve()
        return job

    def finish(self, job):
        for _ in job:
            self.giving.serve()
        return self.taking.prefixes.tokens, self.taking.prefixes.failures


@every_model
@pytest.mark.parametrize("length", [PAGE_SIZE * 12 + extra for extra in (0, 1, 15)])
@pytest.mark.parametrize("scored", [{}, {"prompt_logprobs": 2, "return_entropy": True, "listed_tokens": (3, 4)}])
async def test_a_request_after_a_fetch_is_as_a_repeat_on_the_source(model, length, scored):
    pair, prompt = Pair(model | {"enable_return_routed_experts": True}), tokens(length)
    await pair.prefill(prompt, **scored)
    assert pair.fetch(prompt) == 12 * PAGE_SIZE
    sent = request(prompt, n=2, return_routed_experts=True, **scored)
    [cached] = await run_checked(pair.receiver, sent)
    assert cached > length - 2 * PAGE_SIZE and [cached] == await run_checked(pair.source, sent)


@every_model
async def test_only_what_is_lacking_travels(model):
    pair = await Pair(model).prefill()
    await run_checked(pair.receiver, request(PROMPT[:83]))
    assert pair.fetch() == 7 * PAGE_SIZE
    pages, slots = (sum(len(frames[part]) for frames in pair.giving.answers[1:]) for part in (2, 3))
    sizes, resumed_from = pair.source.runner.contents_bytes, 3 if "window" in model else 1
    assert (pages, slots) == (7 * sizes["pages"], resumed_from * sizes["slots"])
    pair.giving.answers.clear()
    assert pair.fetch() == 0 and len(pair.giving.answers) == 1  # the offer


@every_model
async def test_pages_that_are_here_get_the_scores_and_the_slots_that_they_lack(model):
    pair = await Pair(model).prefill(prompt_logprobs=2)
    await run_checked(pair.receiver, request(PROMPT + tokens(99), prompt_logprobs=1))
    for node in [*pair.receiver.scheduler.kv_manager.slots]:
        pair.receiver.scheduler.kv_manager.cache.drop_slot(node)
    assert pair.fetch() == 0
    [cached] = await run_checked(pair.receiver, request(PROMPT, prompt_logprobs=2))
    assert cached >= 11 * PAGE_SIZE


@every_model
async def test_a_source_with_a_shorter_prefix_gives_what_a_resume_there_needs(model):
    pair, longer = await Pair(model).prefill(), PROMPT + tokens(300)
    assert pair.fetch(longer) == 12 * PAGE_SIZE
    assert await run_checked(pair.receiver, request(longer)) == [12 * PAGE_SIZE]


async def test_a_prefix_stays_in_its_namespace():
    pair = await Pair().prefill(cache_salt="a")
    assert (pair.fetch(), pair.fetch(namespace=("a", None))) == (0, 12 * PAGE_SIZE)
    assert await run_checked(pair.receiver, request(PROMPT), request(PROMPT, cache_salt="a")) == [0, 12 * PAGE_SIZE]


async def test_several_pieces_are_asked_for_at_once_and_one_is_taken_in_between_two_steps():
    pair, progress = await Pair().prefill(), []
    pair.fetch(between=lambda: progress.append((len(pair.giving.answers), pair.taking.prefixes.tokens)))
    assert progress == [(1, 0), *((7, pieces * 2 * PAGE_SIZE) for pieces in range(6))]


@pytest.mark.parametrize(
    "receivers", [{"weights": 1}, {"disable_radix_cache": True}, {"enable_return_routed_experts": True}], ids=str
)
async def test_nothing_comes_that_the_receiver_could_not_use(receivers):
    pair = await Pair(**receivers).prefill()
    assert pair.finish(pair.job(0)) == (0, 0) and not any(pair.giving.answers)


async def test_pools_of_another_shape_are_refused(caplog):
    pair = await Pair(MODELS["sliding"], window=None).prefill()
    assert pair.finish(pair.job(0)) == (8 * PAGE_SIZE, 1) and "not like this one's" in caplog.text


def flipped(frames, number):
    return [*frames[:number], bytes([frames[number][0] ^ 1]) + frames[number][1:], *frames[number + 1 :]]


SPOILERS = {
    "a frame is missing": lambda frames, earlier: frames[:-1],
    "only the checksum": lambda frames, earlier: frames[:1],
    "cut short": lambda frames, earlier: [frame[:-1] for frame in frames],
    "a bit of the header": lambda frames, earlier: flipped(frames, 1),
    "a bit of a page": lambda frames, earlier: flipped(frames, 2),
    "another piece": lambda frames, earlier: earlier,
}


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
async def test_a_damaged_answer_is_a_cache_miss(spoil, caplog):
    pair = await Pair().prefill()
    answers = pair.giving.answers
    pair.giving.spoil = lambda frames: spoil(frames, answers[-2]) if len(answers) == 4 else frames
    assert pair.finish(pair.job(0)) == (4 * PAGE_SIZE, 1) and "cannot fetch a prefix" in caplog.text
    assert await run_checked(pair.receiver, request(PROMPT)) == [4 * PAGE_SIZE]


@every_model
@pytest.mark.parametrize("lost", [0, 1, 4])
async def test_a_lost_answer_is_a_cache_miss(model, lost, caplog):
    pair, questions = await Pair(model).prefill(), itertools.count()
    pair.taking.transport.network.lose = lambda: next(questions) == lost
    assert pair.finish(pair.job(0)) == (max(0, lost - 1) * 2 * PAGE_SIZE, 1)
    await run_checked(pair.receiver, request(PROMPT))


async def test_a_source_that_leaves_ends_the_wait(caplog):
    pair = await Pair().prefill()
    job = pair.job(0)
    assert len([*itertools.islice(job, 5)]) == 5
    pair.taking.transport.network.leave(pair.giving.transport.address)
    assert pair.finish(job) == (0, 1)


@every_model
@pytest.mark.parametrize("action", [weights(1), ReleaseMemory(), ResetCache()], ids=["update", "release", "reset"])
@pytest.mark.parametrize(("side", "steps", "taken"), [("source", 1, 0), ("receiver", 3, 2 * PAGE_SIZE)])
async def test_a_command_in_between_ends_the_fetch(model, action, side, steps, taken):
    pair = await Pair(model).prefill()
    job = pair.job(steps)
    await command(getattr(pair, side), action)
    assert pair.finish(job) == (taken, 0)
    await command(pair.receiver, ResumeMemory())
    assert await run_checked(pair.receiver, request(PROMPT)) == [0]


async def test_a_first_piece_from_the_old_weights_is_not_taken_in():
    pair = await Pair().prefill()
    job = pair.job(2)
    await command(pair.receiver, weights(1))
    assert pair.finish(job) == (0, 0)


@every_model
async def test_a_fetch_that_is_closed_holds_nothing(model):
    pair = await Pair(model).prefill()
    pair.job(4).close()
    assert pair.taking.prefixes.tokens == 4 * PAGE_SIZE
    pair.receiver.assert_empty()


@every_model
async def test_pages_that_were_computed_meanwhile_are_skipped(model):
    pair = await Pair(model).prefill()
    job = pair.job(2)
    await pair.receiver.run(request(PROMPT[: 3 * PAGE_SIZE + 1], max_tokens=0))
    assert pair.finish(job) == (9 * PAGE_SIZE, 0)
    assert await run_checked(pair.receiver, request(PROMPT)) == [12 * PAGE_SIZE]


@every_model
async def test_a_full_pool_gives_up_idle_pages_but_none_of_a_running_sequence(model):
    pair, running = await Pair(model, pages=13).prefill(), request(tokens(7 * PAGE_SIZE, seed=1), max_tokens=8)
    await run_checked(pair.receiver, request(tokens(5 * PAGE_SIZE, seed=2)))
    async with pair.receiver.manager.generate(running) as stream:
        pair.receiver.step(3)
        assert pair.fetch() == 5 * PAGE_SIZE
        pair.receiver.drain()
        assert answer(stream, await stream.whole()) == await alone(running)
    assert pair.receiver.scheduler.policy.preemptions == pair.taking.prefixes.failures == 0


async def test_a_copy_that_is_still_to_be_made_does_not_land_on_a_fetched_page():
    pair = await Pair().prefill()
    scheduler = pair.receiver.scheduler
    async with pair.receiver.manager.generate(request(tokens(5, seed=1), n=2)):
        pair.receiver.step()
        assert scheduler.kv_manager.reserve(scheduler.admitted[0])  # as in a plan that then has nothing to run
    pair.receiver.step()
    assert scheduler.kv_manager._copies
    pair.fetch()
    assert await run_checked(pair.receiver, request(PROMPT)) == [12 * PAGE_SIZE]


@pytest.mark.parametrize("failing", ["pages", "slots"])
async def test_what_the_runner_fails_to_write_does_not_enter_the_cache(failing):
    pair = await Pair(MODELS["recurrent"]).prefill()

    def write(store, places, contents, real=pair.receiver.runner.write):
        if store == failing and places:
            raise MemoryError
        real(store, places, contents)

    pair.receiver.runner.write = write
    with pytest.raises(MemoryError):
        pair.fetch()
    assert await run_checked(pair.receiver, request(PROMPT)) == [0]


@pytest.mark.parametrize("model", [{}, {"window": 40, "window_pages": 20}, {"states": 12}], ids=MODELS)
@pytest.mark.parametrize("seed", range(3))
async def test_fetches_between_the_overlapped_steps_of_two_crowded_replicas(model, seed):
    rng = random.Random(seed)
    pair = Pair(
        model | {"pages": 30, "overlap": True, "chunked_prefill_size": 32, "enable_return_routed_experts": True}
    )
    prompts = [PROMPT[: rng.randrange(150)] + tokens(rng.randrange(1, 60), seed=own) for own in range(1, 7)]
    sent = [request(one, n=2, prompt_logprobs=rng.choice([None, 1]), return_routed_experts=True) for one in prompts]
    async with contextlib.AsyncExitStack() as stack:
        streams = []
        for own, prompt in zip(sent, prompts, strict=True):
            streams.append(await stack.enter_async_context(pair.source.manager.generate(own)))
            pair.source.step(rng.randrange(3, 9))
            pair.fetch(prompt, between=lambda: rng.choice([pair.source, pair.receiver]).step())
            streams.append(await stack.enter_async_context(pair.receiver.manager.generate(own)))
        pair.source.drain()
        pair.receiver.drain()
        answers = [answer(stream, await stream.whole()) for stream in streams]
    assert answers[::2] == answers[1::2] == [await alone(own) for own in sent]
    assert pair.taking.prefixes.tokens and not pair.taking.prefixes.failures
    pair.receiver.assert_empty()
