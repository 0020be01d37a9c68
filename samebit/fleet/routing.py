"""Which replica takes a prompt: by what it is likely to have cached, and by its load."""

import bisect
import itertools
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from samebit.fleet.journal import Choice
from samebit.fleet.replica import Replica
from samebit.kernels.interface import PAGE_SIZE
from samebit.protocol.messages import Generate

_CHOICE_COST = 64  # an open choice weighs as much as so many tokens to prefill
_MOST_SIBLINGS = 16  # how many choices ahead of the least loaded replica one may be, and still take a prompt's siblings
_MOST_PAGES = 1 << 15  # that are remembered for each replica
_LOCAL_PREFILL = 2 * PAGE_SIZE  # tokens. A decode replica computes about so many after a transfer anyway


class Route(NamedTuple):
    """Where the choices of one prompt go next."""

    replica: Replica
    prefill_only: bool
    siblings: list[Choice]


class _Prompt:
    """A prompt as the router sees it: a hash of the whole, and one of the prefix that ends with each page."""

    def __init__(self, namespace: Hashable, tokens: tuple[int, ...]) -> None:
        pages = (tokens[end - PAGE_SIZE : end] for end in range(PAGE_SIZE, len(tokens) + 1, PAGE_SIZE))
        self.length = len(tokens)
        self.key = hash((namespace, tokens))
        self.prefixes = [
            *itertools.accumulate(pages, lambda before, page: hash((before, page)), initial=hash(namespace))
        ][1:]


@dataclass
class _Account:
    cached: OrderedDict[int, None] = field(default_factory=OrderedDict)  # prefixes, least recently used first
    prompts: Counter[int] = field(default_factory=Counter)  # of its open choices
    choices: int = 0
    queued_tokens: int = 0

    def uncached(self, prompt: _Prompt) -> int:
        pages = bisect.bisect_left(prompt.prefixes, True, key=lambda prefix: prefix not in self.cached)
        return prompt.length - pages * PAGE_SIZE


class Router:
    """The fleet's own account of what it has sent to each replica.

    That is never late, as a replica's report would be when a thousand requests come at once. What is cached is a guess,
    and a wrong one costs only time.
    """

    def __init__(self) -> None:
        self._accounts: defaultdict[Replica, _Account] = defaultdict(_Account)
        self._keys: dict[Choice, int] = {}  # of each placed choice's prompt
        self._queued: dict[Choice, int] = {}  # for the first of some siblings: the tokens to compute before they start

    def choices_on(self, replica: Replica) -> int:
        return self._accounts[replica].choices

    def route(
        self, request: Generate, siblings: list[Choice], decoders: list[Replica], prefillers: list[Replica]
    ) -> Route:
        """Chooses, and counts the siblings as placed. A request that only scores needs no decode replica."""
        params, adapter = request.params, request.pinned_adapter
        prompt = _Prompt((request.cache_salt, adapter and adapter.digest), request.prompts[siblings[0].prompt])
        route = Route(self._choose(decoders, prompt), False, siblings)
        if prefillers and route.replica.mode == "decode" and siblings[0].needs_prefill:
            is_long = self._accounts[route.replica].uncached(prompt) > _LOCAL_PREFILL
            if is_long or params.prompt_logprobs is not None:
                route = Route(self._choose(prefillers, prompt), params.max_tokens != 0, siblings)
        self._place(route.replica, prompt, siblings)
        return route

    def prefilled(self, replica: Replica, choice: Choice) -> None:
        self._accounts[replica].queued_tokens -= self._queued.pop(choice, 0)

    def remove(self, replica: Replica, choice: Choice) -> None:
        self.prefilled(replica, choice)
        account, key = self._accounts[replica], self._keys.pop(choice)
        account.choices -= 1
        account.prompts[key] -= 1
        if not account.prompts[key]:
            del account.prompts[key]

    def forget_caches(self) -> None:
        for account in self._accounts.values():
            account.cached.clear()

    def forget(self, replica: Replica) -> None:
        self._accounts.pop(replica, None)

    def _choose(self, replicas: Sequence[Replica], prompt: _Prompt) -> Replica:
        """A group's rollouts often come as requests of their own. They join each other, to share their pages."""
        most = min(map(self.choices_on, replicas)) + _MOST_SIBLINGS

        def cost(replica: Replica) -> tuple[bool, int]:
            account = self._accounts[replica]
            has_siblings = prompt.key in account.prompts and account.choices < most
            return not has_siblings, account.uncached(prompt) + account.queued_tokens + _CHOICE_COST * account.choices

        return min(replicas, key=cost)

    def _place(self, replica: Replica, prompt: _Prompt, siblings: Sequence[Choice]) -> None:
        account = self._accounts[replica]
        self._keys |= dict.fromkeys(siblings, prompt.key)
        self._queued[siblings[0]] = account.uncached(prompt)
        account.queued_tokens += self._queued[siblings[0]]
        account.choices += len(siblings)
        account.prompts[prompt.key] += len(siblings)
        for prefix in reversed(prompt.prefixes):  # so that a prefix outlasts its continuations, as in the cache
            account.cached[prefix] = None
            account.cached.move_to_end(prefix)
        while len(account.cached) > min(_MOST_PAGES, replica.ready.runner_info.kv_pages):
            account.cached.popitem(last=False)
