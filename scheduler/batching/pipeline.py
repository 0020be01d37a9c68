"""Takes steps through the runner, one at a time or overlapped, and finds out which request a failure belongs to.

With overlap, the host does its work for three steps while the device runs the middle one. One `advance` is:

    host     | apply results t-1 | make queries t | plan t+1 | submit |
    device   | forward pass t ................................................| queries t | forward pass t+1 ...
"""

import itertools
from collections.abc import Callable
from typing import Protocol

from samebit.base.faults import log_fault
from samebit.kernels.interface import TokenResults
from samebit.scheduler.batching.grammar_drafts import draws_under_grammars
from samebit.scheduler.batching.sequence import Sequence
from samebit.scheduler.batching.step import Step, StepEntry
from samebit.scheduler.runner.interface import Forward, LogitQueries, Pending, Results, Runner
from samebit.scheduler.runner.self_check import run_blank_step


class Planner(Protocol):
    """What the pipeline needs of the scheduler."""

    def plan(self, previous: Step | None) -> Step | None:
        """None if there is nothing to run."""

    def apply_results(self, sequence: Sequence, entry: StepEntry, results: Results) -> None:
        """The entry says which of the step's results are the sequence's."""

    def apply_draft(self, sequence: Sequence, draft: list[int], draws: TokenResults) -> None: ...

    def fail(self, sequence: Sequence, reason: str) -> None: ...


class Pipeline:
    """The steps in flight: at most two.

    A fault in planning is not one request's, and leaves the pages in doubt. So it ends the process.
    """

    def __init__(self, runner: Runner, planner: Planner) -> None:
        self._runner = runner
        self._planner = planner
        self._steps: list[Step] = []  # oldest first
        self._queries = LogitQueries()  # about the oldest
        self._pending: Pending | None = None  # their results

    @property
    def busy(self) -> bool:
        return bool(self._steps)

    def advance(self) -> None:
        if self._runner.overlaps:
            self._advance_overlapped()
        elif step := self._planner.plan(previous=None):
            self._steps = [step]
            self._attempt(self._run_unpipelined)

    def drain(self) -> None:
        """Finishes the steps in flight, and plans none."""
        while self.busy:
            self._advance_overlapped(planning=False)

    def _advance_overlapped(self, planning: bool = True) -> None:
        self._attempt(self._apply_oldest)
        self._attempt(self._make_queries)
        running = self._steps[0] if self._steps else None
        # Where a sequence goes on depends on how much of its draft was right, so a draft's results are waited for.
        following = self._planner.plan(running) if planning and not (running and running.speculative) else None
        self._steps += [following] if following else []

        def submit() -> None:
            queries = self._queries if running else LogitQueries()
            pending = self._runner.submit(queries, following.forward if following else Forward())
            self._pending = pending if running else None

        self._attempt(submit)

    def _run_unpipelined(self) -> None:
        self._runner.submit(LogitQueries(), self._steps[0].forward)
        self._make_queries()
        self._pending = self._runner.submit(self._queries, Forward())
        self._apply_oldest()

    def _make_queries(self) -> None:
        if self._steps:
            self._queries = self._steps[0].queries(self._runner.heartbeat)

    def _apply_oldest(self) -> None:
        if self._pending is None:
            return
        results, self._pending = self._pending(), None
        step = self._steps.pop(0)
        for sequence, entry in step.entries.items():
            if sequence.admitted and entry.draws is not None:  # or else it has ended, or will compute the same again
                sequence.in_flight -= entry.tokens
                try:
                    self._planner.apply_results(sequence, entry, results)
                except BaseException as error:
                    self._planner.fail(sequence, log_fault(error))
        if step.grammar_drafts:
            self._apply_grammar_drafts(step)

    def _apply_grammar_drafts(self, step: Step) -> None:
        for sequence, guess, draw in draws_under_grammars(step, self._runner):
            try:
                self._planner.apply_draft(sequence, [guess], [draw])
            except BaseException as error:
                self._planner.fail(sequence, log_fault(error))

    def _attempt(self, action: Callable[[], None]) -> None:
        try:
            return action()
        except BaseException as error:
            log_fault(error, "a step")
        self._retry_each_request()  # outside the handler, whose traceback holds the failed step's memory

    def _retry_each_request(self) -> None:
        """Runs each by itself. A row's bits do not depend on its batch, so those that pass lose nothing."""
        steps, self._pending = self._steps, None
        for step in steps:
            for sequence in step.entries:
                sequence.in_flight = 0
        run_blank_step(self._runner, 1, 1)  # if even that fails, the device is at fault, and the process ends
        entries = sorted(steps[0].entries.items() if steps else [], key=lambda item: item[0].request_id)
        for _, own in itertools.groupby(entries, key=lambda item: item[0].request_id):
            self._steps = [alone := Step([])]
            for sequence, entry in own:
                if sequence.admitted:
                    alone.add(sequence, entry.tokens, draft=[])
            try:
                self._run_unpipelined()
            except BaseException as error:
                reason, self._pending = log_fault(error), None
                for sequence in alone.entries:
                    self._planner.fail(sequence, reason)
        self._steps = []
