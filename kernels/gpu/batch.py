"""A step's rows, pages, states and attention jobs as one array of words, laid out by the number of rows alone.

Kernels read all else from that array, so a recorded forward pass serves any batch of its size.
"""

from __future__ import annotations

import copy
import functools
import itertools
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from samebit.base.integers import ceil_div
from samebit.kernels import interface
from samebit.kernels.gpu.adapter_rows import AdapterRows, grouped
from samebit.kernels.gpu.transfer import Uploader, Words, aligned
from samebit.kernels.interface import NO_ADAPTER, PAGE_SIZE, QueryResults, Span

SEGMENT = 512
"""Attention adds up each run of so many positions by itself, counted from position 0."""

PARTS = 1024
"""How many segments' sums one step may hold. Rows that find no room are not spread, which changes no bit."""

_MOST_SPREAD_TOKENS = 16  # a longer span does better by reading its keys once for many tokens

_Column = NDArray[Any]  # of integers


class Job(NamedTuple):
    """The work of one program of the attention kernel, on each KV head."""

    row: int
    tokens: int
    position: int  # of the first token
    pages: int  # where the span's page table begins
    first_key: int  # a multiple of SEGMENT
    end_key: int
    part: int  # where a segment's sums go; -1 if the job has all keys and writes the result


class Merge(NamedTuple):
    """A row whose segments were spread, and where their sums are."""

    row: int
    first_part: int
    end_part: int


class StateRow(NamedTuple):
    """A row's place in a recurrence. A slot of -1 is none."""

    earlier: int  # rows of its span
    state: int  # the slot that its span starts from
    save: int  # the slot for the state after this row


_NO_JOBS = tuple(np.empty((0, len(kind._fields)), np.int32) for kind in (Job, Job, Merge))


class Pool(Protocol):
    """What a batch needs to know of a KV pool."""

    pages: int
    sliding: bool
    tokens_per_job: int


class StatePool(Protocol):
    """What a batch needs to know of a pool of recurrent states."""

    slots: int


class Inputs(NamedTuple):
    """A batch's arrays on the device."""

    counts: torch.Tensor  # of jobs and of merges; then where in `jobs` the page tables begin, and the sliding ones
    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor  # where in the pool each row's key and value go; -1 for nowhere
    window_slots: torch.Tensor  # the same, in a sliding pool
    wanted: torch.Tensor
    merges: torch.Tensor
    state_rows: torch.Tensor  # empty without a pool of states, like the next
    state_spans: torch.Tensor  # their number, and then the first row and the end of each
    adapter_rows: torch.Tensor  # empty unless the batch is adapted
    jobs: torch.Tensor  # followed by the page tables


class _Rows:
    """Where a batch's spans and rows lie, as columns."""

    def __init__(self, spans: list[Span]) -> None:
        self.lengths = np.array([len(span.tokens) for span in spans], np.int32)
        self.starts = np.array([span.start for span in spans], np.int32)
        self.ends = self.starts + self.lengths
        self.page_counts = (self.ends + (PAGE_SIZE - 1)) // PAGE_SIZE
        # The rest have an entry for each row.
        self.span, self.earlier = _runs(self.lengths)
        self.positions = self.starts[self.span] + self.earlier
        self.tables = (self.page_counts.cumsum() - self.page_counts)[self.span]  # where its page table begins


class Batch:
    """One step's inputs, built on the host and uploaded in one piece."""

    def __init__(
        self,
        spans: list[Span],
        wanted: Sequence[int],
        pools: Sequence[Pool],
        state_pools: Sequence[StatePool],
        uploader: Uploader,
        adapted: bool = False,
    ) -> None:
        rows, tokens = _Rows(spans), [token for span in spans for token in span.tokens]
        slots, pages = _places(spans, rows, pools, sliding=False)
        window_slots, window_pages = _places(spans, rows, pools, sliding=True)
        whole, parts, merges = _jobs(rows, min(pool.tokens_per_job for pool in pools)) if pools else _NO_JOBS
        states = _states(spans, len(tokens), state_pools)
        adapter_rows = grouped([span.adapter for span in spans for _ in span.tokens]) if adapted else array("i")

        self.adapted, self.highest_slot = adapted, max([span.adapter for span in spans], default=NO_ADAPTER)
        self.pools, self.state_pools = list(pools), list(state_pools)
        self.rows, self.spans, self.segment = len(tokens), len(spans), SEGMENT
        self.independent_jobs = len(whole) + len(merges)
        jobs = np.concatenate([whole, parts])
        counts = [len(jobs), len(merges), jobs.size, jobs.size + len(pages)]
        by_row: list[Sequence[int] | Words] = [tokens, rows.positions, slots, window_slots]
        self._sizes = [len(counts), *map(len, by_row), len(wanted), self.rows * len(Merge._fields)]
        self._sizes += [*map(len, states), len(adapter_rows)]
        self._starts = [0, *itertools.accumulate(map(aligned, self._sizes))]
        fields = [counts, *by_row, wanted, merges.ravel(), *states, adapter_rows, jobs.ravel(), pages, window_pages]
        starts = [*self._starts, *(self._starts[-1] + count for count in counts[2:])]
        words = np.zeros(starts[-1] + len(window_pages), np.int32)
        for start, field in zip(starts, fields, strict=True):
            words[start : start + len(field)] = field
        self.words: Callable[[], torch.Tensor] = uploader.add(words)
        first_rows = (rows.lengths.cumsum() - rows.lengths).tolist()
        drawn = {row: span.drawn for row, span in zip(first_rows, spans, strict=True) if span.drawn is not None}
        self._drawn = uploader.add(np.array([*drawn, *drawn.values()], np.int32)) if drawn else None

    def most_words(self, context_length: int) -> int:
        """Of any batch with this one's layout."""
        tables = len({pool.sliding for pool in self.pools}) * self.rows
        return self._starts[-1] + (self.rows + PARTS) * len(Job._fields) + tables * ceil_div(context_length, PAGE_SIZE)

    def move_to(self, buffer: torch.Tensor) -> None:
        """From now on, its inputs are whatever the buffer holds."""
        self.words = lambda: buffer
        vars(self).pop("inputs", None)

    def without_adapters(self) -> Batch:
        """With the same inputs, in the same layout."""
        plain = copy.copy(self)
        plain.adapted = False
        return plain

    @functools.cached_property
    def inputs(self) -> Inputs:
        words = self.words()
        sized = (words[start : start + size] for start, size in zip(self._starts, self._sizes, strict=False))
        return Inputs(*sized, jobs=words[self._starts[-1] :])  # type: ignore[misc]

    @property
    def tokens(self) -> torch.Tensor:
        return self.inputs.tokens

    @property
    def positions(self) -> torch.Tensor:
        return self.inputs.positions

    @property
    def wanted(self) -> torch.Tensor:
        return self.inputs.wanted

    @property
    def adapters(self) -> AdapterRows | None:
        return AdapterRows(lambda: self.inputs.adapter_rows, self.rows, self.highest_slot) if self.adapted else None

    def fill(self, results: list[QueryResults]) -> None:
        if self._drawn:
            rows, draws = self._drawn().chunk(2)
            self.tokens[rows] = torch.cat([part.tokens for part in results])[draws]


def batch_for(pool: Pool | StatePool, batch: interface.Batch) -> Batch:
    assert isinstance(batch, Batch)
    if pool not in batch.pools and pool not in batch.state_pools:
        raise ValueError("the batch was not made for this pool")
    return batch


def _states(spans: list[Span], rows: int, pools: Sequence[StatePool]) -> tuple[array[int], array[int]]:
    """`state_rows` and `state_spans`. The latter has room for a span for each row."""
    if not pools:
        return array("i"), array("i")
    slots = range(min(pool.slots for pool in pools))
    records: list[tuple[int, int, int]] = []  # of StateRow's fields
    bounds: list[tuple[int, int]] = []
    for span in spans:
        _check_states(span, slots)
        state, saves, length = -1 if span.state is None else span.state, dict(span.saves), len(span.tokens)
        if length:
            bounds.append((len(records), len(records) + length))
        records += [(earlier, state, saves.get(span.start + earlier + 1, -1)) for earlier in range(length)]
    bounds.sort(key=lambda bound: bound[0] - bound[1])  # the longest start first
    return _flat(records), _flat([(len(bounds),), *bounds]) + array("i", [0, 0]) * (rows - len(bounds))


def _check_states(span: Span, slots: range) -> None:
    if span.state is None and span.start:
        raise ValueError("a span that goes on from a position needs its state")
    if span.state is not None and span.state not in slots:
        raise ValueError("a slot is outside the pool")
    last = span.start
    for position, slot in span.saves:
        if not last < position <= span.start + len(span.tokens):
            raise ValueError("the saves must rise within their span")
        if slot not in slots:
            raise ValueError("a slot is outside the pool")
        if slot == span.state:
            raise ValueError("a span cannot save over the state that it reads")
        last = position


def _places(spans: list[Span], rows: _Rows, pools: Sequence[Pool], sliding: bool) -> tuple[Words, Words]:
    """The rows' slots and the spans' page tables, for the pools of one kind. Both are empty if there is none."""
    if not (sizes := [pool.pages for pool in pools if pool.sliding == sliding]):
        return np.empty(0, np.int32), np.empty(0, np.int32)
    joined = array("i")
    for span, count in zip(spans, rows.page_counts.tolist(), strict=True):
        joined.extend((span.window_pages if sliding else span.pages)[:count])
    if rows.starts.min() < 0 or len(joined) != rows.page_counts.sum():
        raise ValueError("a span lies outside its pages")
    pages = np.frombuffer(joined, np.int32)
    if pages.min() < 0 or pages.max() >= min(sizes):
        raise ValueError("a page is outside the pool")
    numbers, within = np.divmod(rows.positions, PAGE_SIZE)
    written = rows.positions >= np.array([span.stored for span in spans])[rows.span]
    return np.where(written, pages[rows.tables + numbers] * PAGE_SIZE + within, -1), pages


def _jobs(rows: _Rows, tokens_per_job: int) -> tuple[Words, Words, Words]:
    """The Jobs that have all their keys, those that have one segment, and the Merges of the latter."""
    segments = rows.positions // SEGMENT + 1
    spread, room = np.zeros(len(rows.lengths), bool), PARTS
    candidates = np.flatnonzero((rows.lengths <= _MOST_SPREAD_TOKENS) & (rows.ends > SEGMENT))
    needs = np.bincount(rows.span, segments, len(spread))[candidates]
    for span, needed in zip(candidates.tolist(), needs.tolist(), strict=True):
        if needed <= room:
            spread[span], room = True, room - needed
    spread = spread[rows.span]
    first_rows = np.flatnonzero(~spread & (rows.earlier % tokens_per_job == 0))
    return _whole(rows, first_rows, tokens_per_job), *_spread(rows, np.flatnonzero(spread), segments[spread])


def _whole(rows: _Rows, first_rows: _Column, tokens_per_job: int) -> Words:
    positions = rows.positions[first_rows]
    ends = np.minimum(positions + tokens_per_job, rows.ends[rows.span[first_rows]])
    jobs = _records(first_rows, ends - positions, positions, rows.tables[first_rows], 0, ends, -1)
    return jobs[np.argsort(-ends, kind="stable")]  # the longest start first


def _spread(rows: _Rows, spread_rows: _Column, segments: _Column) -> tuple[Words, Words]:
    """A job for each segment of each row, so that a long decode has the whole GPU."""
    places, numbers = _runs(segments)
    own, keys, end_parts = spread_rows[places], numbers * SEGMENT, segments.cumsum()
    positions = rows.positions[own]
    end_keys = np.minimum(keys + SEGMENT, positions + 1)
    parts = _records(own, 1, positions, rows.tables[own], keys, end_keys, np.arange(len(own)))
    return parts, _records(spread_rows, end_parts - segments, end_parts)


def _runs(lengths: _Column) -> tuple[_Column, _Column]:
    """For runs of these lengths, one after the other: each element's run, and its place in that."""
    runs = np.arange(len(lengths)).repeat(lengths)
    return runs, np.arange(len(runs)) - (lengths.cumsum() - lengths)[runs]


def _records(first: _Column, *others: _Column | int) -> Words:
    """A row for each record, from a column or a constant for each field."""
    records = np.empty((len(first), 1 + len(others)), np.int32)
    for field, values in enumerate((first, *others)):
        records[:, field] = values
    return records


def _flat(records: Sequence[tuple[int, ...]]) -> array[int]:
    return array("i", itertools.chain.from_iterable(records))
