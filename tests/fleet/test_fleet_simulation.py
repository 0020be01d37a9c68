"""A fleet whose replicas die, are cut off, drain and join at any moment, under traffic and a trainer's commands.

Every queue delays and batches at random. Each answer must equal that of its request alone, and after an update each
range of tokens must be what the weights that it names make of the tokens before it. A failure repeats with its seed.
"""

import contextlib
import random
from collections import Counter
from unittest import mock

import pytest
from msgspec.structs import replace

from samebit.base.errors import InvalidRequest, RequestError, Unavailable
from samebit.fleet.journal import Choice
from samebit.protocol.commands import Continue, Pause, ReleaseMemory, ResumeMemory, UnloadAdapter
from samebit.scheduler.control import Control

from support.adapters import load_scripted
from support.requests import alone, digest, weights
from support.scripted_fleet import ScriptedFleet
from support.simulation import CURSED, Reader, random_request

MODELS = [{}, {"window": 17, "window_pages": 12}, {"states": 12, "snapshot_interval": 32}]


class FleetReader(Reader):
    async def has_a_siblings_scores(self, number, version):
        """Its sibling's first chunk brought them, and then it was moved and the weights changed before it had one."""
        n, choice = self.sent.params.n, self.stream.choices[number]
        firsts = (chunks[0].weight_versions for chunks in self.chunks[number - number % n :][:n])
        for other in (
            {ranges[0].version for ranges in firsts if ranges} - {version} if choice.scores or choice.routes else ()
        ):
            if (await alone(self.sent, other))[0][number] == choice.scores and choice.fingerprint is None:
                return True
        return False


class Simulation:
    def __init__(self, seed, size, seen):
        self.rng, self.size, self.seen = (rng := random.Random(seed)), size, seen
        self.modes = ["prefill", "decode", "decode"] if seed % 2 else ["mixed"]
        self.routed, self.adapted = seed % 4 == 1, seed % 4 > 1
        options = {"enable_return_routed_experts": self.routed, "enable_lora": self.adapted, "max_loras": 2}
        options |= {"chunked_prefill_size": 24, "max_running_requests": rng.choice([3, 64]), "pages": 20}
        options |= {"overlap": rng.random() < 0.5, "disable_speculation": rng.random() < 0.5}
        self.ring = ScriptedFleet(*(self.modes * size)[:size], **options | MODELS[seed % 3])
        self.ring.network.lose = lambda: rng.random() < 0.03 and not seen.update(["lost a transfer"])
        self.readers, self.commands, self.unnoticed, self.deaths = [], [], [], Counter()
        self.adapters = {}  # by digest, the number that the oracle knows each by
        self.updates = 0

    def run_a_little(self):
        """One process of one replica, or the tokenizer manager."""
        ring, rng = self.ring, self.rng
        most = rng.choice([0, 1, 3, None, None, None])
        if busy := [replica for replica in ring.replicas.values() if replica.busy]:
            replica = rng.choice(busy)
            for part in rng.sample([replica.step_scheduler, replica.step_detokenizer], 2):
                part(most)
            if rng.random() < 0.5:
                replica.work()
            ring.hear(replica, most)
            for one in replica.scheduler._adapters.by_digest.values():
                self.adapters[one.digest] = str(int(one.factors["proj"].down[0, 0]))
        if rng.random() < 0.3:
            ring.step_manager(most)
        if rng.random() < 0.1 / self.size:
            ring.fleet.tick()
        if self.unnoticed and rng.random() < 0.05:
            self.lose(self.unnoticed.pop(0))

    def lose(self, member):
        assignments = self.ring.fleet.dispatcher._assignments.get(member, {}).values()
        self.deaths.update({assignment.request.message.request for assignment in assignments})
        self.ring.fleet.lose(member, "it was killed")

    def disturb(self):
        """The last one that has the weights is spared."""
        ring, rng = self.ring, self.rng
        for replica in [one for one in ring.replicas.values() if one.member.phase == "gone"]:
            ring.kill(replica, noticed=False)
        steady = [one for one in ring.replicas.values() if one.member.phase == "serving" and not one.member.leaving]
        victim = rng.choice([*ring.replicas.values(), *ring.working() * 8, *[steady[0]] * (len(ring.replicas) // 4)])
        match rng.choice(["kill", "kill", "cut", "drain", "join", "join"]):
            case "join" if len(ring.replicas) <= self.size:
                ring.start(rng.choice(self.modes))
            case _ if steady == [victim] or len(ring.replicas) < self.size * 0.9:
                ring.start(rng.choice(self.modes))
            case "kill":
                ring.kill(victim, noticed=False)
                self.unnoticed.append(victim.member)
            case "cut":
                self.lose(victim.member)
                ring.cut(victim)
            case "drain":
                ring.fleet.drain(victim.member)

    async def train(self):
        rng, self.updates = self.rng, self.updates + 1
        halt = rng.choice([(), (), (Pause("retract"), Continue()), (Pause("in_place"), Continue())])
        halt = rng.choice([halt, halt, halt, (ReleaseMemory(), ResumeMemory())])
        name = rng.choice("ab")
        changes = [load_scripted(name, self.updates), load_scripted(name, self.updates), UnloadAdapter(name)]
        for action in *halt[:1], rng.choice([weights(self.updates), *changes * self.adapted]), *halt[1:]:
            self.commands.append((action, await self.ring.command(action)))

    async def send(self, label):
        ring, rng = self.ring, self.rng
        names = {one.name for one in ring.manager.commands.state.adapters}
        pinned = rng.choice([None, *(one for one in ring.fleet.members.state.adapters if one.name in names)])
        sent, stack = random_request(rng, label, self.routed, pinned and pinned.name), contextlib.AsyncExitStack()
        sent = replace(sent, prompts=tuple(prompt for prompt in sent.prompts if prompt[0] != CURSED))
        with mock_quick_admission():
            stream = await stack.enter_async_context(ring.manager.generate(sent))
        reader = FleetReader(replace(sent, adapter=pinned and self.adapters[pinned.digest]), stream, stack)
        reader.id = max(ring.manager.requests)
        self.readers.append(reader)

    async def run(self, requests):
        ring, rng = self.ring, self.rng
        for number in range(requests):
            await self.send(str(number))
            for _ in range(rng.randrange(40)):
                self.run_a_little()
                if rng.random() < 0.02:
                    self.disturb()
                if rng.random() < 0.15 / requests:
                    await self.train()
            rng.choice(self.readers).read()
            if rng.random() < 0.05:
                await self.readers.pop(rng.randrange(len(self.readers))).stack.aclose()
            if self.readers and rng.random() < 0.05:
                ring.manager.abort({rng.choice(self.readers).sent.label})
        await self.settle()
        await self.check()

    async def settle(self):
        ring = self.ring
        ring.network.lose = lambda: False
        while self.unnoticed:
            self.lose(self.unnoticed.pop())
        for _ in range(300):  # the longest wait before a replica tries to join again
            ring.fleet.tick()
            ring.drain()
            for replica in [one for one in ring.replicas.values() if one.member.phase == "gone"]:
                ring.kill(replica)
        ring.assert_empty()

    async def check(self):
        ring, seen = self.ring, self.seen
        state, version = ring.manager.commands.state, "default"
        assert {(one.member.phase, one.scheduler.control.state) for one in ring.replicas.values()} == {
            ("serving", state)
        }
        for action, task in self.commands:
            try:
                await task
                version = action.version if hasattr(action, "address") and not hasattr(action, "name") else version
            except (InvalidRequest, Unavailable) as error:
                assert "may have taken effect" not in str(error) or not seen.update(["lost a command"])
                seen.update(["refused a command"])
        assert state.weight_version == version
        assert {one.runner.weights["a"] for one in ring.replicas.values()} == {
            0 if version == "default" else int(version)
        }
        for reader in self.readers:
            async with reader.stack:
                if isinstance(error := reader.stream._error, RequestError):
                    assert "two replicas have died" in str(error) and self.deaths[reader.id] >= 2
                    continue
                await reader.check(seen)
                for part in (part for chunks in reader.chunks for chunk in chunks for part in chunk.weight_versions):
                    number = 0 if part.version == "default" else int(part.version)
                    assert reader.sent.adapter or part.weights_digest == digest(number)
        load, dispatcher = ring.fleet.load, ring.fleet.dispatcher
        seen.update(moved=dispatcher.moved_choices, transferred=load.transferred_tokens, lost=ring.fleet.losses)


def mock_quick_admission():
    """A thread would let other tasks run at a moment that no seed decides."""
    return mock.patch("samebit.tokenizer_manager.manager.is_quick", lambda _: True)


async def simulate(seeds, size, requests):
    seen = Counter()
    for seed in seeds:
        try:
            await Simulation(seed, size, seen).run(requests)
        except BaseException as error:
            error.add_note(f"the seed was {seed}")
            raise
    return set(+seen)


EXPECTED = {"stop", "length", "abort", "updated", "routed", "moved", "transferred", "lost", "lost a transfer"}


@pytest.mark.parametrize(
    ("size", "requests", "seeds"),
    [
        (3, 20, range(12)),
        pytest.param(3, 20, range(12, 60), marks=pytest.mark.slow),
        pytest.param(64, 150, range(6), marks=pytest.mark.slow),
    ],
)
async def test_every_token_is_made_by_the_weights_that_it_names(size, requests, seeds):
    assert await simulate(seeds, size, requests) >= EXPECTED


def forget_a_chunk(monkeypatch):
    take = Choice.take_chunk

    def forgetful(self, chunk, request):
        taken = take(self, chunk, request)
        self.output[-1:] = [97] * bool(self.output)
        return taken

    monkeypatch.setattr(Choice, "take_chunk", forgetful)


def name_weights_without_writing_them(monkeypatch):
    write = Control._write_weights

    def only_on_even_replicas(self, staging):
        if int(self._replication._transport.address) % 2 == 0:
            return write(self, staging)
        self._runner.fingerprinter.update(staging.hasher.hashes())

    monkeypatch.setattr(Control, "_write_weights", only_on_even_replicas)


@pytest.mark.parametrize("plant", [forget_a_chunk, name_weights_without_writing_them])
async def test_a_planted_fault_shows(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError) as failure:
        await simulate(range(12), 3, 20)
    assert "check" in [entry.name for entry in failure.traceback]
