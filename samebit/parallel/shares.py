"""Which rank has which outputs and heads. Nothing has to divide evenly."""

from typing import NamedTuple


class Heads(NamedTuple):
    """One rank's query heads and KV heads."""

    queries: range
    kv: range


def even_shares(count: int, ranks: int) -> list[range]:
    return [range(count * rank // ranks, count * (rank + 1) // ranks) for rank in range(ranks)]


def head_shares(heads: int, kv_heads: int, ranks: int) -> list[Heads]:
    """With more ranks than KV heads, several ranks each keep a copy of one, and share out its queries."""
    group = heads // kv_heads
    if ranks <= kv_heads:
        return [Heads(scaled(kv, group), kv) for kv in even_shares(kv_heads, ranks)]
    return [
        Heads(shifted(queries, kv * group), range(kv, kv + 1))
        for kv, holders in enumerate(even_shares(ranks, kv_heads))
        for queries in even_shares(group, len(holders))
    ]


def scaled(share: range, factor: int) -> range:
    return range(share.start * factor, share.stop * factor)


def shifted(share: range, offset: int) -> range:
    return range(share.start + offset, share.stop + offset)
