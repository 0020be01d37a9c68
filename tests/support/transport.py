"""The transport between replicas, in memory. A test decides when each question is answered, and which are lost."""

from concurrent.futures import Future

import msgspec

from samebit.scheduler.transfer.prefixes import Prefixes, PrefixQuestion


class Network:
    def __init__(self):
        self.members = {}
        self.lose = lambda: False  # whether to fail this question

    def join(self, address):
        assert address not in self.members
        self.members[address] = MemoryTransport(self, address)
        return self.members[address]

    def leave(self, address):
        """Open and later questions to it fail."""
        questions = self.members.pop(address).questions
        while questions:
            questions.pop(0)[1].set_exception(OSError(f"{address} has left"))


class MemoryTransport:
    def __init__(self, network, address):
        self.address = address
        self.questions = []  # to this one, each with its future
        self.network = network

    def ask(self, address, question, seconds):
        future = Future()
        future.set_running_or_notify_cancel()
        if address not in self.network.members or self.network.lose():
            future.set_exception(OSError(f"no answer from {address}"))
        else:
            self.network.members[address].questions.append((question, future))
        return future

    def serve(self, answer):
        for _ in range(len(self.questions)):
            question, future = self.questions.pop(0)
            future.set_result([bytes(frame) for frame in answer(question)])


class PrefixEnd:
    """A scheduler's end of prefix transfers, which a test drives by hand."""

    def __init__(self, scheduler, network, address):
        self.transport = network.join(address)
        parts = scheduler._runner, scheduler.kv_manager, scheduler._routes, self.transport
        self.prefixes = Prefixes(*parts, lambda: scheduler.control.state, seconds=1)
        self.answers = []
        self.spoil = lambda frames: frames  # what happens to an answer on its way

    def serve(self):
        self.transport.serve(self._answer)

    def fetch(self, source, tokens, namespace=(None, None), between=lambda: None):
        """Returns how many tokens came. Each time that the job waits, the source answers, and then `between` runs."""
        before = self.prefixes.tokens
        for _ in self.prefixes.fetch(source.transport.address, namespace, tokens):
            source.serve()
            between()
        return self.prefixes.tokens - before

    def _answer(self, question):
        self.answers.append(self.prefixes.answer(msgspec.msgpack.decode(question, type=PrefixQuestion)))
        return self.spoil([bytes(frame) for frame in self.answers[-1]])


def prefix_ends(*schedulers):
    network = Network()
    return [PrefixEnd(scheduler, network, f"replica-{number}") for number, scheduler in enumerate(schedulers)]
