"""The prefix cache: a radix tree with one full page per node, which also keeps the page's prompt logprobs."""

from __future__ import annotations

import bisect
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from samebit.base.generation import GenerationParams, TokenResult
from samebit.kernels.interface import PAGE_SIZE
from samebit.scheduler.kv_cache.pages import PagePool

_Key = tuple[Hashable, tuple[int, ...]]  # a sequence's namespace, and a page's tokens


class Scoring(NamedTuple):
    """What each of some scores has besides its token's logprob, and at which temperature."""

    alternatives: int
    temperature: float
    listed: tuple[int, ...]
    entropy: bool

    @classmethod
    def of(cls, params: GenerationParams) -> Scoring:
        alternatives = params.prompt_logprobs or 0
        return cls(alternatives, params.prompt_logprobs_temperature, params.listed_tokens, params.return_entropy)


@dataclass(eq=False, slots=True)
class Node:
    """One cached page, and the scores of its tokens if a request has asked for them."""

    page: int
    key: _Key
    siblings: dict[_Key, Node]  # the table that leads to this node
    children: dict[_Key, Node] = field(default_factory=dict)
    dropped: bool = False  # from the tree
    # A token's score depends only on the tokens up to it, which the path to its node spells out.
    scores: Sequence[TokenResult] = ()
    scoring: Scoring | None = None

    def has_scores(self, wanted: Scoring) -> bool:
        return (
            self.scoring is not None
            and self.scoring.alternatives >= wanted.alternatives
            and self.scoring.temperature == wanted.temperature
            and wanted.listed in ((), self.scoring.listed)
            and self.scoring.entropy >= wanted.entropy
        )

    def keep_scores(self, scores: Sequence[TokenResult], scoring: Scoring) -> None:
        self.scores, self.scoring = scores, scoring


class RadixCache:
    """The tree of cached prefixes.

    A sequence holds a whole path from the root and lets go of it leaf first, so the longest idle node is a leaf.
    """

    def __init__(self, pool: PagePool) -> None:
        self.roots: dict[_Key, Node] = {}
        self.idle: OrderedDict[Node, None] = OrderedDict()  # held by no sequence, least recently used first
        self._pool = pool

    def match(self, path: list[Node], namespace: Hashable, tokens: Sequence[int]) -> None:
        """Brings `path` up to date as the longest cached prefix, at the cost of what has changed. It holds nothing."""
        while path and path[-1].dropped:  # leaves go first
            path.pop()
        while node := self._children(path).get(_key(namespace, tokens, len(path))):
            path.append(node)

    def in_use(self, path: list[Node]) -> int:
        """How many of its nodes some sequence holds. Those are its first ones."""
        return bisect.bisect_left(path, True, key=self.idle.__contains__)

    def hold(self, path: list[Node]) -> None:
        for node in path:
            self._hold(node)

    def extend(self, path: list[Node], namespace: Hashable, tokens: Sequence[int], page: int) -> Node:
        """The node for the page that follows `path`, which the caller has just filled.

        If another sequence got there first, the caller's hold moves to that copy. The bits are the same.
        """
        children, key = self._children(path), _key(namespace, tokens, len(path))
        node = children.get(key)
        if node is None:
            node = children[key] = Node(page, key, children)
        self._hold(node)
        if node.page != page:
            self._pool.release(page)
        return node

    def release(self, path: list[Node]) -> None:
        for node in reversed(path):
            self._pool.release(node.page)
            if self._pool.holders[node.page] == 1:
                self.idle[node] = None

    def evict(self) -> None:
        node, _ = self.idle.popitem(last=False)
        del node.siblings[node.key]
        self._drop(node)

    def flush(self) -> None:
        while self.idle:
            self.evict()

    def clear(self) -> None:
        """Also lets go of the pages that sequences hold. Those must then drop their paths."""
        nodes = list(self.roots.values())
        while nodes:
            node = nodes.pop()
            nodes += node.children.values()
            node.children.clear()  # it is in a cycle with each of them
            self._drop(node)
        self.roots.clear()
        self.idle.clear()

    def _drop(self, node: Node) -> None:
        node.dropped = True
        self._pool.release(node.page)

    def _hold(self, node: Node) -> None:
        self._pool.hold(node.page)
        self.idle.pop(node, None)

    def _children(self, path: list[Node]) -> dict[_Key, Node]:
        return path[-1].children if path else self.roots


def common_length(path: list[Node], other: list[Node]) -> int:
    """How many nodes they share. In a tree, paths that have parted never meet again."""
    return bisect.bisect_left(range(min(len(path), len(other))), True, key=lambda at: path[at] is not other[at])


def _key(namespace: Hashable, tokens: Sequence[int], page_number: int) -> _Key:
    return namespace, tuple(tokens[page_number * PAGE_SIZE : (page_number + 1) * PAGE_SIZE])
