"""One choice's place in its grammar.

A mask is computed while the forward pass runs. If it is not there soon after, the step goes on without that choice,
whose row is computed again in a later step. That changes when a token comes, and never which.
"""

import time
from collections.abc import Iterable, Sequence

from samebit.scheduler.grammar.compiler import CompiledGrammar
from samebit.scheduler.grammar.interface import SLOW_SECONDS, Mask, Refusal, Reply, Worker

_LEAST_WAIT = 0.010  # seconds


class Matcher:
    """The scheduler's side of one choice's grammar. It gets a worker only when it first needs one."""

    def __init__(self, grammar: CompiledGrammar, output: Sequence[int]) -> None:
        """`output` is the choice's own list, which grows."""
        self.reply: Reply | None = None  # for the tokens so far
        self.slow = False  # whether it is kept out of the steps until its mask is there
        self._grammar = grammar
        self._output = output
        self._worker: Worker | None = None
        self._asked = True
        self._receive(grammar.first)
        if output:
            self.advance()

    def advance(self) -> None:
        """After the output has got another token."""
        self.reply, self._asked = None, False

    def ask(self) -> None:
        """Has the worker start on the next mask."""
        if not self._asked and (worker := self._worker or self._start()):
            worker.send(self._output[-1])
            self._asked = True

    def ready(self, timeout: float = 0) -> bool:
        """Whether `reply` is there, after waiting at most so many seconds."""
        self.ask()
        if self.reply is None and self._worker:
            self._receive(self._worker.receive(timeout))
        return self.reply is not None

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._grammar.compiler.followers -= 1
        self._worker = None

    def _start(self) -> Worker | None:
        started = self._grammar.compiler.follow(self._grammar, self._output[:-1])
        if isinstance(started, Refusal):
            self.reply, self._asked = started, True
        elif started:
            self._worker = started
            self._grammar.compiler.followers += 1
        return self._worker

    def _receive(self, reply: Reply | None) -> None:
        self.reply = reply
        if isinstance(reply, Mask):
            self.slow = reply.seconds > SLOW_SECONDS
            if reply.bloated:
                self.close()


def wait_for_masks(matchers: Iterable[Matcher], since: float) -> None:
    """For half as long again as the step has taken `since` it began. Those left without a reply count as slow."""
    now, waiting = time.monotonic(), list(matchers)
    deadline = now + _LEAST_WAIT + (now - since) / 2
    for matcher in waiting:
        matcher.ask()
    for matcher in waiting:
        if not matcher.ready(max(0, deadline - time.monotonic())):
            matcher.slow = True
