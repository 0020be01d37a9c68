"""The fleet's requests: it places their choices on replicas, passes their output on, and moves them when it must."""

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, get_args

from msgspec.structs import replace

from samebit.fleet.blame import Blame
from samebit.fleet.journal import Assignment, Choice, Request, Standing
from samebit.fleet.replica import Replica
from samebit.fleet.routing import Route, Router
from samebit.protocol.messages import Abort, Chunk, Compiled, Failed, Generate, Prefilled, StopMatched, ToManager

OfRequest = Compiled | Prefilled | Chunk | Failed


class Dispatcher:
    """The open requests. Each choice is in one replica's Assignment, or else among its request's `unplaced`.

    What a replica says of a choice counts only while it has the assignment, and a new one begins with the output that
    has been passed on. So no token is doubled or missing, whenever the choice is moved.
    """

    def __init__(self, serving: Callable[[], list[Replica]], deliver: Callable[[ToManager], None]) -> None:
        self.requests: dict[int, Request] = {}
        self.router = Router()
        self.blame = Blame()
        self.moved_choices = 0
        self.crashing_requests = 0
        self._serving = serving
        self._deliver = deliver
        self._assignments: defaultdict[Replica, dict[int, Assignment]] = defaultdict(dict)
        # The requests with unplaced choices of each standing.
        self._queues: dict[Standing, OrderedDict[Request, None]] = {one: OrderedDict() for one in get_args(Standing)}
        self._ids = itertools.count()

    @property
    def unplaced_choices(self) -> int:
        return sum(len(request.unplaced) for request in self.requests.values())

    def adapters_in_use(self) -> tuple[str, ...]:
        pinned = (request.message.pinned_adapter for request in self.requests.values())
        return tuple({adapter.digest for adapter in pinned if adapter})

    def has_work_for(self, replica: Replica) -> bool:
        return bool(self._assignments.get(replica) or any(self._queues.values()))

    def longest_on(self, replica: Replica) -> int:
        return max((assignment.request.length for assignment in self._assignments[replica].values()), default=0)

    def add(self, message: Generate) -> None:
        request = self.requests[message.request] = Request.of(message)
        self._queues["clear"][request] = None

    def abort(self, request: Request) -> None:
        for assignment in list(request.assignments.values()):
            self._withdraw(assignment)
        for queue in self._queues.values():
            queue.pop(request, None)
        del self.requests[request.message.request]

    def fail(self, request: Request, reason: str, unavailable: bool = False) -> None:
        choices = itertools.chain(request.unplaced, *(assignment.open for assignment in request.assignments.values()))
        self._deliver(Failed(request.message.request, next(choices).number, reason, unavailable=unavailable))
        self.abort(request)

    def receive(self, replica: Replica, message: OfRequest) -> None:
        if (assignment := self._assignments[replica].get(message.request)) is None:
            return
        match message:
            case Chunk() if not assignment.prefill_only:
                self._take_chunk(assignment, message)
            case Prefilled():
                self._take_prefilled(assignment, message)
            case Compiled():
                self._deliver(Compiled(assignment.request.message.request))
            case Failed():
                self._take_failure(assignment, message)

    def take_from(self, replica: Replica, died: bool) -> None:
        """Moves all its work. It must no longer be among those that serve."""
        assignments = list(self._assignments[replica].values())
        if died and (culprit := self.blame.culprit_among(assignments, self._serving())):
            self.crashing_requests += 1
            self.fail(culprit, "two replicas have died while they ran this request, so it is not tried again")
        for assignment in list(self._assignments[replica].values()):
            self._move(assignment)
        del self._assignments[replica]
        self.router.forget(replica)

    def share_with(self, newcomer: Replica) -> None:
        """Takes back the last of each longer queue, so that a replica that was added for a backlog gets some of it."""
        serving = [replica for replica in self._serving() if replica.mode == newcomer.mode]
        share = sum(map(self.router.choices_on, serving)) // len(serving)
        for replica in serving:
            excess = min(replica.load.waiting, self.router.choices_on(replica) - share)
            for assignment in reversed([*self._assignments[replica].values()]):
                queued = sum(not choice.started for choice in assignment.open)
                if excess > 0 and 2 * queued > len(assignment.open):
                    excess -= queued
                    self._give_back(assignment)

    def place(self) -> None:
        """All unplaced choices that may go now."""
        batches: defaultdict[Replica, list[Generate]] = defaultdict(list)
        for standing, queue in self._queues.items():
            while queue and (routes := self._route(request := next(iter(queue)), standing)) is not None:
                queue.pop(request, None)
                self._assign(request, routes, batches)
        for replica, messages in batches.items():
            replica.send([*messages])

    def _route(self, request: Request, standing: Standing) -> list[Route] | None:
        """None if its choices of this standing have to wait."""
        if not (replicas := [replica for replica in self._serving() if replica.pool_tokens >= request.length]):
            reason = f"no replica has a KV pool of {request.length} tokens (--max-total-tokens)"
            self.fail(request, reason, unavailable=True)
            return []
        prefillers = [replica for replica in replicas if replica.mode == "prefill"]
        decoders = [replica for replica in replicas if replica.mode != "prefill"] or prefillers
        if not (decoders := self.blame.open_to(standing, decoders)):
            return None
        routes = []
        for siblings in request.take_unplaced(standing):
            routes.append(
                self.router.route(request.message, siblings, decoders, prefillers if standing == "clear" else [])
            )
            if standing == "isolated":
                decoders = [routes[-1].replica]  # so that it can kill only one more
                self.blame.isolate(routes[-1].replica, siblings)
        return routes

    def _assign(self, request: Request, routes: list[Route], batches: defaultdict[Replica, list[Generate]]) -> None:
        """A scheduler takes requests whose choices are numbered on from each other for one batch."""
        for (replica, prefill_only, *_), groups in _alike(request, routes).items():
            batch, first = batches[replica], 0
            if batch and (request.message.first_choice or batch[-1].request in request.assignments):
                first = batch[-1].first_choice + len(batch[-1].seeds)
            assignment = Assignment(next(self._ids), request, replica, first, groups, prefill_only)
            request.assignments[assignment.id] = self._assignments[replica][assignment.id] = assignment
            batch.append(assignment.message())

    def _take_prefilled(self, assignment: Assignment, prefilled: Prefilled) -> None:
        group = assignment.group_of(prefilled.first_choice)
        self.router.prefilled(assignment.replica, group[0])
        if group[0].prefilled:
            return
        held = group[0].held or prefilled
        if (held.scores or held.routes) and held.fingerprint != prefilled.fingerprint:
            for choice in group:  # the weights have changed since another replica scored the prompt
                choice.cached_on = choice.held = None
            return self._give_back(assignment)
        held = replace(held, weight_version=prefilled.weight_version, fingerprint=prefilled.fingerprint)
        for choice in group:
            choice.held = held
        if assignment.prefill_only:
            for choice in group:
                choice.cached_on = assignment.replica
            self._unplace(assignment.request, group)
            self._close(assignment, group)

    def _take_chunk(self, assignment: Assignment, chunk: Chunk) -> None:
        request, replica = assignment.request.message.request, assignment.replica
        if held := (choice := assignment.choice_of(chunk.choice)).held:
            group = assignment.group_of(chunk.choice)
            self._deliver(replace(held, request=request, first_choice=group[0].number, choices=len(group)))
            for sibling in group:
                sibling.release_held()
        self._deliver(choice.take_chunk(chunk, request))
        replica.output_tokens += len(chunk.tokens)
        if choice.standing != "clear":
            self.blame.note_progress(assignment, choice, chunk.finish_reason is not None)
        if isinstance(chunk.stop_reason, str):
            replica.send([StopMatched(chunk.request, chunk.choice)])
        if chunk.finish_reason:
            self._close(assignment, [choice])

    def _take_failure(self, assignment: Assignment, failed: Failed) -> None:
        """A fault that is not the request's own gets a second try, since it may be no more than a killed process."""
        request, choice = assignment.request, assignment.choice_of(failed.choice)
        if choice not in assignment.open:  # a stop string has ended it
            return
        if not (failed.by_request or request.retried):
            request.retried = True
            return self._move(assignment)
        reason = failed.reason.replace(f"choice {failed.choice}:", f"choice {choice.number}:", 1)
        self._deliver(replace(failed, request=request.message.request, choice=choice.number, reason=reason))
        self.abort(request)

    def _move(self, assignment: Assignment) -> None:
        self.moved_choices += len(assignment.open)
        for choice in assignment.open:
            choice.moved = True
        self._give_back(assignment)

    def _give_back(self, assignment: Assignment) -> None:
        self._unplace(assignment.request, assignment.open)
        self._withdraw(assignment)

    def _unplace(self, request: Request, choices: Iterable[Choice]) -> None:
        for choice in choices:
            request.unplaced.append(choice)
            self._queues[choice.standing][request] = None

    def _withdraw(self, assignment: Assignment) -> None:
        if assignment.replica.phase != "gone":
            assignment.replica.send([Abort(assignment.id)])
        self._remove(assignment, [*assignment.open])

    def _close(self, assignment: Assignment, choices: Sequence[Choice]) -> None:
        """The replica has done its part for these."""
        self._remove(assignment, choices)
        if not ((request := assignment.request).assignments or request.unplaced):
            del self.requests[request.message.request]

    def _remove(self, assignment: Assignment, choices: Sequence[Choice]) -> None:
        for choice in choices:
            del assignment.open[choice]
            self.router.remove(assignment.replica, choice)
            self.blame.release(assignment.replica, choice)
        if not assignment.open:
            del assignment.request.assignments[assignment.id], self._assignments[assignment.replica][assignment.id]


def _alike(request: Request, routes: Iterable[Route]) -> dict[tuple[Any, ...], list[list[Choice]]]:
    """The groups that can share an Assignment. Siblings that have parted are a group each."""
    alike: dict[tuple[Any, ...], list[list[Choice]]] = {}
    for replica, prefill_only, siblings in routes:
        is_whole = len(siblings) == request.message.params.n and not any(choice.started for choice in siblings)
        for group in [siblings] if is_whole else [[choice] for choice in siblings]:
            key = replica, prefill_only, len(group), group[0].needs_prefill, group[0].cached_on, group[0].moved
            alike.setdefault(key, []).append(group)
    return alike
