"""All that the scheduler asks of a runner, as plain data: a forward pass, and then queries about its logits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from numpy.typing import NDArray

from samebit.kernels.interface import Contents, Draw, Score, Span, TokenResults, Weights
from samebit.protocol.messages import RunnerInfo
from samebit.scheduler.runner.fingerprint import Fingerprinter
from samebit.weights.adapter import Adapter
from samebit.weights.parameters import Layout

Store = Literal["pages", "slots"]
"""The pools that share one numbering: those of the full pages, or else those of the window pages or of the states."""


class PageCopy(NamedTuple):
    """A page to copy, in the full pools or in the sliding ones."""

    source: int
    target: int
    sliding: bool = False


@dataclass(slots=True)
class Forward:
    """One forward pass's inputs."""

    copies: list[PageCopy] = field(default_factory=list)  # in this order, before anything is written
    spans: list[Span] = field(default_factory=list)
    wanted: list[int] = field(default_factory=list)  # the rows that get logits, counted through the spans' tokens


@dataclass(slots=True)
class LogitQueries:
    """The scores and draws that are wanted from a forward pass's logits.

    A `row` is a place in the forward pass's `wanted`. Each list is in order of rows.
    """

    scores: list[Score] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    kept_rows: int = 0  # if further queries may follow: the number of wanted rows, whose logits are then kept


class Results(NamedTuple):
    """What came of a forward pass: one result per score, and one per draw."""

    scores: TokenResults
    draws: TokenResults
    routes: NDArray[Any] | None = None  # [rows, layers, top_k] for all of the spans' tokens, if they are recorded


Pending = Callable[[], Results]
"""Waits for them."""


class Runner(Protocol):
    """What runs the scheduler's steps: the real model, or a scripted one in tests."""

    layout: Layout
    fingerprinter: Fingerprinter  # whoever writes weights gives it their hashes
    vocab_size: int
    info: RunnerInfo
    contents_bytes: Mapping[Store, int]  # of one page or slot. It is 0 if the model has no such layers
    overlaps: bool  # whether to plan a forward pass while the one before it runs
    heartbeat: Callable[[], None]  # to be called again and again while a step gets on

    def submit(self, queries: LogitQueries, forward: Forward) -> Pending:
        """Queues the queries about the last forward pass, and then the next one. Either may be empty.

        The pages are copied even if it raises. It keeps nothing of what it is given, so the caller may change that.
        """

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        """Into a slot that no step in flight uses. The adapter must fit the layout."""

    def read(self, store: Store, places: list[int]) -> Contents:
        """Some pages or slots, the same on any kernels and number of ranks. It comes after all that was submitted."""

    def write(self, store: Store, places: list[int], contents: Contents) -> None:
        """The reverse. It too comes after all that was submitted, and before all that will be."""

    # For the rest, all that was submitted must have been answered.
    def write_weights(self, tensors: Mapping[str, Weights]) -> None:
        """They must fit the layout. If it raises, nobody knows what the weights are."""

    def release_pool(self) -> None:
        """Frees the KV pages. Nothing may be submitted until `restore_pool`."""

    def restore_pool(self) -> None: ...

    def move_weights(self, to_host: bool) -> None:
        """Off the device or back onto it, while the pool is released. They can be written in either place."""
