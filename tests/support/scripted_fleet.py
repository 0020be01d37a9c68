"""A tokenizer manager, the real Fleet and scripted replicas in one thread, so that a test decides what comes when."""

import asyncio
import contextlib
import itertools
from concurrent.futures import Future
from unittest import mock

from samebit.fleet.fleet import Fleet
from samebit.fleet.metrics import FleetMetrics
from samebit.protocol.messages import Hello, Ready, ToManager
from samebit.scheduler.scheduler import Scheduler
from samebit.tokenizer_manager.manager import TokenizerManager

from support.scripted import Ring
from support.transport import Network

NO_FOLDER = "/nowhere/toy"


class Crash(Exception):
    """Stands for the end of a replica's process."""


class ScriptedReplica(Ring):
    """What a thread would do beside its steps is done in `work`, where another replica answers at once."""

    def __init__(self, network, name, mode, **options):
        super().__init__(**{"model_path": NO_FOLDER} | options)
        self.name, self.mode, self.network, self.jobs = name, mode, network, []
        self.transport = network.join(name)
        self.is_frozen = False
        self.member = None
        with mock.patch("samebit.scheduler.updates.job.ThreadPoolExecutor", lambda _: self):
            self.scheduler = Scheduler(self.runner, self.settings, self.workers, transport=self.transport)
        self.transport.peers = self.scheduler.peers

    def open_session(self):
        pass

    @property
    def busy(self):
        return bool(self.member) and not self.is_frozen and bool(super().busy or self.transport.questions)

    def submit(self, work):
        self.jobs.append((work, future := Future()))
        return future

    def work(self):
        ask = self.transport.ask

        def answered(address, *question):
            future = ask(address, *question)
            if not future.done():
                self.network.members[address].serve(self.network.members[address].peers._answer)
            return future

        with mock.patch.object(self.transport, "ask", answered) if self.jobs else contextlib.nullcontext():
            while self.jobs:
                work, future = self.jobs.pop(0)
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)

    def crash_on(self, is_fatal):
        """For the spans of a forward pass. The scheduler gets over any exception in one, so it is raised later."""
        compute, step, struck = self.runner._compute, self.scheduler.step, []

        def compute_and_note(forward, drawn):
            struck.extend(filter(is_fatal, forward.spans))
            compute(forward, drawn)

        def step_or_crash(messages):
            outbox = step(messages)
            if struck:
                raise Crash
            return outbox

        self.runner._compute, self.scheduler.step = compute_and_note, step_or_crash


class ScriptedFleet(Ring):
    """It can stand in for a Ring. `replicas` are those whose processes run, by name."""

    def __init__(self, *modes, **options):
        self.network, self.replicas, self.crashes = Network(), {}, 0
        self._options, self._names = options, map(str, itertools.count())
        self._modes = modes
        super().__init__(**{"model_path": NO_FOLDER} | options)

    def open_session(self):
        """As a tokenizer manager that has just started. The replicas that run join it in their order."""
        self.to_manager, self.manager = [], None
        self.fleet = Fleet(lambda messages: self.to_manager.extend(messages), quorum=len(self._modes) or 1)
        self.meter.registry.register(FleetMetrics(self.fleet, self.meter.labels))
        self.fleet.send([Hello(0, self._tokenizer.json)])
        modes, self._modes = self._modes, ()
        for replica in self.replicas.values():
            replica.member = None
        for replica in [*self.replicas.values()] or [self.start(mode, join=False) for mode in modes]:
            self.join(replica)
            self.drain()

    def start(self, mode="mixed", join=True, **options):
        name = next(self._names)
        replica = self.replicas[name] = ScriptedReplica(self.network, name, mode, **self._options | options)
        if join:
            self.join(replica)
        return replica

    def join(self, replica):
        replica.member = self.fleet.join(replica.name, replica.mode, replica.to_scheduler.extend)

    def kill(self, replica, noticed=True):
        del self.replicas[replica.name]
        self.network.leave(replica.name)
        if noticed:
            self.fleet.lose(replica.member, "it was killed")

    def cut(self, replica):
        """Its link breaks, and is made again."""
        self.fleet.lose(replica.member, "its link was broken")
        replica.to_scheduler.clear()
        self.join(replica)

    def working(self):
        """The replicas that have a request."""
        return [replica for replica in self.replicas.values() if replica.scheduler.requests]

    @property
    def busy(self):
        return bool(self.to_manager) or any(replica.busy for replica in self.replicas.values())

    def step_replica(self, replica):
        replica.work()
        try:
            replica.step_scheduler()
        except Crash:
            self.crashes += 1
            return self.kill(replica)
        replica.step_detokenizer()
        self.hear(replica)

    def hear(self, replica, most=None):
        self.fleet.receive(replica.member, replica._carry(replica.to_manager, ToManager, most))

    def step_manager(self, most=None):
        messages, self.to_manager = self.to_manager[:most], self.to_manager[len(self.to_manager[:most]) :]
        for message in messages:
            if isinstance(message, Ready):
                parts = self._config, self._tokenizer, message, self.fleet.send, self.settings, self.meter
                self.manager = TokenizerManager(*parts, self.fleet)
            else:
                self.manager.receive([message])

    def step(self, times=1):
        for _ in range(times):
            for replica in [replica for replica in self.replicas.values() if replica.busy]:
                self.step_replica(replica)
            self.step_manager()

    async def command(self, action):
        """A task for its result."""
        task = asyncio.create_task(self.manager.commands.run(action))
        await asyncio.sleep(0)
        return task

    def assert_empty(self):
        dispatcher = self.fleet.dispatcher
        assert not (self.manager.requests or dispatcher.requests or any(dispatcher._assignments.values()))
        assert not (dispatcher.router._keys or dispatcher.router._queued or dispatcher.blame._isolated)
        assert not any(one.choices or one.queued_tokens or one.prompts for one in dispatcher.router._accounts.values())
        assert (self.manager.load.running, self.manager.load.waiting, self.manager.load.used_pages) == (0, 0, 0)
        for replica in self.replicas.values():
            scheduler = replica.scheduler
            assert scheduler.idle and not (replica.detokenizer.requests or scheduler.order.arrivals)
            assert scheduler.kv_manager.usage == 0 and not scheduler.peers.replication.staged
