"""Takes flights through the runner, in order or overlapped, and finds out which request a failure belongs to."""

import itertools
from collections.abc import Callable, Container
from typing import Protocol

from samebit.base.faults import log_fault
from samebit.kernels.interface import TokenResults
from samebit.scheduler.batching.sequence import Sequence
from samebit.scheduler.batching.step import Flight, Work
from samebit.scheduler.runner.interface import Forward, LogitQueries, Pending, Runner
from samebit.scheduler.runner.self_check import run_blank_step


class Planner(Protocol):
    @property
    def admitted(self) -> Container[Sequence]: ...

    def plan(self, before: Flight) -> Flight: ...

    def land(
        self, sequence: Sequence, work: Work, scores: TokenResults, draws: TokenResults, along_draft: TokenResults
    ) -> None: ...

    def fail(self, sequence: Sequence, reason: str) -> None: ...


class Pipeline:
    """A fault in planning is not one request's, and leaves the pages in doubt. So it ends the process."""

    def __init__(self, runner: Runner, planner: Planner) -> None:
        self._runner = runner
        self._planner = planner
        self._flights: list[Flight] = []  # that have not landed, oldest first
        self._questions = LogitQueries()  # about the oldest
        self._pending: Pending | None = None  # their answers

    @property
    def busy(self) -> bool:
        return bool(self._flights)

    def advance(self) -> None:
        if self._runner.overlaps:
            self._advance_overlapped()
        elif (flight := self._planner.plan(before=Flight([]))).works:
            self._flights = [flight]
            self._attempt(self._fly_alone)

    def settle(self) -> None:
        """Lands all flights, and plans none."""
        while self.busy:
            self._advance_overlapped(planning=False)

    def _advance_overlapped(self, planning: bool = True) -> None:
        """While the device runs forward pass t: lands t - 1, and queues the questions about t and then pass t + 1."""
        self._attempt(self._land_oldest)
        self._attempt(self._ask)
        flying = self._flights[0] if self._flights else Flight([])
        # Where a sequence goes on depends on how much of its draft was right.
        following = self._planner.plan(before=flying) if planning and not flying.speculative else Flight([])
        self._flights += [following] if following.works else []

        def submit() -> None:
            pending = self._runner.submit(self._questions if flying.works else LogitQueries(), following.forward)
            self._pending = pending if flying.works else None

        self._attempt(submit)

    def _fly_alone(self) -> None:
        self._runner.submit(LogitQueries(), self._flights[0].forward)
        self._ask()
        self._pending = self._runner.submit(self._questions, Forward())
        self._land_oldest()

    def _ask(self) -> None:
        if self._flights:
            self._questions = self._flights[0].questions(self._planner.admitted, self._runner.heartbeat)

    def _land_oldest(self) -> None:
        if self._pending is None:
            return
        answers, self._pending = self._pending(), None
        for sequence, work, *results in self._flights.pop(0).answers(*answers):
            if sequence in self._planner.admitted:  # otherwise it ended meanwhile, or will compute the same again
                sequence.in_flight -= work.tokens
                try:
                    self._planner.land(sequence, work, *results)
                except BaseException as error:
                    self._planner.fail(sequence, log_fault(error))

    def _attempt(self, action: Callable[[], None]) -> None:
        try:
            return action()
        except BaseException as error:
            log_fault(error, "a step")
        self._fly_each_request_alone()  # outside the handler, whose traceback holds the failed step's memory

    def _fly_each_request_alone(self) -> None:
        """A row's bits do not depend on its batch, so those that pass get just what they would have got."""
        flights, self._pending = self._flights, None
        for flight in flights:
            for sequence in flight.works:
                sequence.in_flight = 0
        run_blank_step(self._runner, 1, 1)  # if even that fails, the device is at fault, and the process ends
        works = sorted(flights[0].works.items() if flights else [], key=lambda item: item[0].request_id)
        for _, own in itertools.groupby(works, key=lambda item: item[0].request_id):
            self._flights = [alone := Flight([])]
            for sequence, work in own:
                if sequence in self._planner.admitted:
                    alone.add(sequence, work.tokens, [], before=alone)
            try:
                self._fly_alone()
            except BaseException as error:
                reason, self._pending = log_fault(error), None
                for sequence in alone.works:
                    self._planner.fail(sequence, reason)
        self._flights = []
