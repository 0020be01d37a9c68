"""The three cores, joined by queues that delay and batch at random, under every kind of traffic at once.

After each of the scheduler's steps the ring checks its pools' reference counts, and readers check that their chunks
tile. At the end, each answer must equal that of its request alone. A failure repeats with its seed.
"""

import contextlib
import random
from collections import Counter

import pytest

from samebit.protocol.commands import Continue, Pause, ReleaseMemory, ResumeMemory
from samebit.scheduler.batching.grammar_drafts import draws_under_grammars
from samebit.scheduler.batching.kv_manager import KVManager
from samebit.scheduler.batching.recurrent import RecurrentKVManager
from samebit.scheduler.kv_cache.hybrid_cache import HybridCache

from support.adapters import load_scripted
from support.drafts import KINDS, count_accepted_guesses
from support.requests import command, weights
from support.scripted import Ring, ScriptedRunner
from support.simulation import CURSED, Reader, random_request


def random_commands(rng, number):
    """A pause or a release of memory, with or without an update inside."""
    halts = [(), (Pause("retract"), Continue()), (Pause("in_place"), Continue()), (ReleaseMemory(), ResumeMemory())]
    halt = rng.choice(halts)
    return [*halt[:1], *[weights(number + 1)] * (rng.random() < 0.5), *halt[1:]]


async def simulate(seed, seen, model):
    rng, windowed = random.Random(seed), model == "windowed"
    sliding = {"window": rng.choice([1, 2, 16, 17, 18, 33]), "window_pages": rng.randint(0, 12)} if windowed else {}
    states = {"states": rng.choice([3, 4, 7, 12, 40]), "snapshot_interval": 32} if model == "recurrent" else {}
    ring = Ring(
        pages=rng.randint(8, 20),
        overlap=rng.random() < 0.5,
        chunked_prefill_size=rng.choice([1, 7, 16, 24 if windowed else 512]),
        max_running_requests=rng.choice([2, 5, 64]),
        disable_radix_cache=rng.random() < 0.2,
        disable_speculation=rng.random() < 0.3,
        enable_return_routed_experts=(routed := seed % 2 == 1),
        enable_lora=(adapted := seed % 4 == 2),
        max_loras=1 + seed // 4 % 2,
        **sliding | states,
    )
    for name in "123" * adapted:
        await command(ring, load_scripted(name, int(name)))
    count_accepted_guesses(ring, seen)
    compute, evict = ring.runner._compute, ring.scheduler.kv_manager.cache.evict

    def compute_or_raise(forward, drawn):
        compute(forward, drawn)
        if any(span.start == 0 and span.tokens[0] == CURSED for span in forward.spans):
            raise ValueError("cursed")

    ring.runner._compute = compute_or_raise
    ring.scheduler.kv_manager.cache.evict = lambda: seen.update(["evicted"]) or evict()
    if model != "plain":
        evict_slot = ring.scheduler.kv_manager.cache.evict_slot
        ring.scheduler.kv_manager.cache.evict_slot = lambda: seen.update(["lost a slot"]) or evict_slot()
    lateness, delays = rng.choice([0, 0.3, 0.9]), random.Random(seed)
    ring.workers.late = lambda _: delays.random() < lateness and not seen.update(["late"])
    readers = []
    for number in range(14):
        adapter = rng.choice([None, *"123"]) if adapted else None
        sent, stack = random_request(rng, str(number), routed and number % 4 > 0, adapter), contextlib.AsyncExitStack()
        readers.append(Reader(sent, await stack.enter_async_context(ring.manager.generate(sent)), stack))
        ring.workers.held = rng.random() < 0.3
        awake = rng.sample([ring.step_scheduler, ring.step_detokenizer, ring.step_manager], rng.choice([2, 3, 3]))
        for _ in range(rng.randrange(40)):
            rng.choice(awake)(most=rng.choice([0, 1, 3, None, None]))
            rng.choice(readers[::2]).read()  # the others have stalled
        if len(readers) > 1 and rng.random() < 0.15:
            await readers.pop(rng.randrange(len(readers))).stack.aclose()
        if rng.random() < 0.15:
            ring.manager.abort({rng.choice(readers).sent.label})
        if model == "recurrent" and rng.random() < 0.2:
            for action in random_commands(rng, number):
                await command(ring, action)
    ring.workers.held = False
    ring.drain()
    ring.assert_empty()
    for reader in readers:
        async with reader.stack:
            await reader.check(seen)
    seen.update(preempted=ring.manager.load.preemptions)


@pytest.mark.parametrize(
    ("model", "first"),
    [
        pytest.param(model, first, marks=[pytest.mark.slow] if first else [])
        for model, seeds in {"plain": 300, "windowed": 300, "recurrent": 120}.items()
        for first in range(0, seeds, 20)
    ],
)
async def test_each_request_gets_its_solo_answer_or_an_error(first, model, caplog):
    seen = Counter()
    for seed in range(first, first + (8 if model != "plain" and not first else 20)):
        try:
            await simulate(seed, seen, model)
        except BaseException as error:
            error.add_note(f"the seed was {seed}")
            raise
    assert {record.getMessage().split()[-1] for record in caplog.records} == {"ValueError"}
    assert (bool(seen.pop("lost a slot", 0)), bool(seen.pop("updated", 0))) == (model != "plain", model == "recurrent")
    assert set(+seen) - KINDS == {"stop", "length", "abort", "failed", "evicted", "preempted", "late", "routed"}
    assert seen["guessed from itself"] if first else set(+seen) >= KINDS  # some kinds are too rare for every 20 seeds


def overwrite_the_accepted_state(monkeypatch):
    """As a kernel that works in place would, whether or not the step's tokens are accepted."""
    recur = ScriptedRunner._recur

    def in_place(self, spans, rows):
        drifts = recur(self, spans, rows)
        for span in (span for span in spans if span.state is not None and span.state not in shared(spans, span)):
            self.states[span.state] = self.states[span.saves[-1][1]]
        return drifts

    def shared(spans, span):
        return {other.state for other in spans if other is not span}

    monkeypatch.setattr(ScriptedRunner, "_recur", in_place)


def accept_a_whole_draft(monkeypatch):
    advance = RecurrentKVManager.advance

    def to_the_last(self, sequence, tokens):
        states, end = sequence.states, sequence.computed + tokens
        if not sequence.in_flight:
            states[end], states[max(states)] = states[max(states)], states[end]
        advance(self, sequence, tokens)

    monkeypatch.setattr(RecurrentKVManager, "advance", to_the_last)


def resume_from_another_snapshot(monkeypatch):
    hold = HybridCache.hold_slot

    def swapped(self, node):
        if others := [other for other in self.passed if other is not node and self.is_slot_idle(node)]:
            self.slots[node], self.slots[others[0]] = self.slots[others[0]], self.slots[node]
        return hold(self, node)

    monkeypatch.setattr(HybridCache, "hold_slot", swapped)


@pytest.mark.parametrize("plant", [overwrite_the_accepted_state, accept_a_whole_draft, resume_from_another_snapshot])
async def test_a_stale_state_shows_in_the_answers(plant, monkeypatch, caplog):
    """None of these upsets a reference count."""
    plant(monkeypatch)
    with pytest.raises(AssertionError) as failure:
        for seed in range(8):
            await simulate(seed, Counter(), "recurrent")
    assert "check" in [entry.name for entry in failure.traceback]


async def test_a_grammars_draft_on_the_wrong_rows_shows_in_the_answers(monkeypatch, caplog):
    def a_row_early(step, *arguments):
        step.grammar_drafts = {sequence: (row - 1, draft) for sequence, (row, draft) in step.grammar_drafts.items()}
        return draws_under_grammars(step, *arguments)

    monkeypatch.setattr("samebit.scheduler.batching.pipeline.draws_under_grammars", a_row_early)
    with pytest.raises(AssertionError) as failure:
        for seed in range(8):
            await simulate(seed, Counter(), "plain")
    assert "check" in [entry.name for entry in failure.traceback]


@pytest.mark.parametrize("event", ["share", "release"], ids=["fork", "preemption"])
async def test_a_stale_reservation_is_found(event, monkeypatch, caplog):
    carry_out = getattr(KVManager, event)

    def keeping_the_reservation(self, sequence, *others):
        reserved = sequence.reserved
        carry_out(self, sequence, *others)
        sequence.reserved = reserved

    monkeypatch.setattr(KVManager, event, keeping_the_reservation)
    with pytest.raises(AssertionError) as failure:
        for seed in range(8):
            await simulate(seed, Counter(), "plain")
    assert "_check_reserved" in [entry.name for entry in failure.traceback]
