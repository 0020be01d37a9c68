"""Speculation: a small step's spare rows go to the likeliest guesses at its choices' next tokens.

A draft only adds rows to a step. Each token is still drawn as it would be without, and a row is used only if the draws
before it gave the draft's tokens. So speculation changes no bit, at any temperature.
"""

import heapq
from collections.abc import Hashable, Iterator
from operator import itemgetter

from samebit.scheduler.batching.kv_manager import KVManager
from samebit.scheduler.batching.lookup import Group, Lookup
from samebit.scheduler.batching.sequence import Sequence

_MOST_ROWS = 12  # up to about so many rows, a step mostly waits for the weights, and one more costs little
_STEP_COST = 8  # of that wait, in such rows


class Speculator:
    """The source of draft tokens for the sequences of a small step."""

    def __init__(self, kv_manager: KVManager, enabled: bool) -> None:
        self.drafted = 0  # tokens
        self.accepted = 0
        self._kv_manager = kv_manager
        self._enabled = enabled
        self._lookups: dict[Sequence, Lookup] = {}
        self._groups: dict[Hashable, Group] = {}

    def add(self, sequence: Sequence, forked_from: Sequence | None = None) -> None:
        if not self._enabled:
            return
        group = self._lookups[forked_from].group if forked_from else self._group_of(sequence)
        group.open += 1
        self._lookups[sequence] = Lookup(sequence, group)

    def drafts(self, plan: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """For a step that has rows to spare. The sequences get the pages for them."""
        if not self._enabled or (spare := _MOST_ROWS - sum(plan.values())) <= 0:
            return {}
        wanted: dict[Sequence, list[int]] = {}
        for _, sequence, token in heapq.nlargest(spare, self._guesses(plan, spare), key=itemgetter(0)):
            wanted.setdefault(sequence, []).append(token)  # in order, since a draft's chances only fall
        reserve = self._kv_manager.reserve
        drafts = {one: draft for one, draft in wanted.items() if reserve(one, spare=len(plan), ahead=len(draft))}
        self.drafted += sum(map(len, drafts.values()))
        return drafts

    def forget(self, sequence: Sequence) -> None:
        if not (lookup := self._lookups.pop(sequence, None)):
            return
        group = lookup.group
        group.open -= 1
        if not group.open:
            del self._groups[group.key]
        elif not sequence.in_prompt:
            group.keep(sequence)

    def _group_of(self, sequence: Sequence) -> Group:
        # A choice's speed tells of its group's outputs, so requests share a group only where they share cached pages.
        key = sequence.namespace if self._kv_manager.caching else sequence.request_id, sequence.prompt
        return self._groups.setdefault(key, Group(key))

    def _guesses(self, plan: dict[Sequence, int], spare: int) -> Iterator[tuple[float, Sequence, int]]:
        """Those that are worth a row, with their chances. A right one saves a row, and its choice's share of a step."""
        least_chance = 1 / (1 + _STEP_COST / len(plan))
        lookups = {sequence: self._lookups[sequence] for sequence in plan if sequence.decoding}
        for lookup in lookups.values():
            lookup.catch_up()
        for sequence, lookup in lookups.items():
            awaited = int(sequence.awaits_token)  # the first guess is for that one, which has its row already
            guesses = lookup.guesses(lookups.values(), min(spare + awaited, sequence.tokens_left - 1))
            for number, (token, chance) in enumerate(guesses):
                if chance < least_chance:
                    break
                if number >= awaited:
                    yield chance, sequence, token
