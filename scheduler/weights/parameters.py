"""Makes a rank's layers from a checkpoint, and remembers where each tensor went, so that it can be replaced there."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from samebit.config.model_config import ModelConfig
from samebit.kernels.interface import Activation, Kernels, Linear, Norm, Weights
from samebit.scheduler.parallel.ranks import Ranks
from samebit.scheduler.parallel.shares import even_shares, head_shares, scaled, shifted
from samebit.scheduler.weights.checkpoint import Checkpoint
from samebit.scheduler.weights.digest import Hasher

_HEAD = "lm_head.weight"
_WRITTEN_AT_ONCE = 1 << 24  # elements, which bounds the memory that converting them takes

_Write = Callable[[Linear | Norm, int, Weights], None]
_Arrange = Callable[[Weights], Weights]
_AS_STORED: Iterable[_Arrange] = itertools.repeat(np.asarray)
_Shares = Sequence[list[range]]
"""For each rank, its runs of a layer's rows."""


@dataclass(frozen=True)
class Layout:
    """The tensors that a model consists of, under their names in a Checkpoint."""

    config: ModelConfig
    dtype: str
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # a tied head is another name for the embedding


@dataclass(frozen=True)
class _Cut:
    """From a tensor as it is stored to a rank's rows of it."""

    arrange: _Arrange
    rows: list[NDArray[np.intp]] | None  # by rank; None if each has all

    def __call__(self, tensor: Weights, rank: int) -> Weights:
        return self.arrange(tensor) if self.rows is None else self.arrange(tensor)[self.rows[rank]]


@dataclass(frozen=True)
class _Place:
    write: _Write
    layer: Linear | Norm
    first: int  # row


class Parameters:
    """What a model makes its layers with. It reads their tensors, cuts this rank's part, and can replace it."""

    def __init__(self, config: ModelConfig, dtype: str, checkpoint: Checkpoint, kernels: Kernels, ranks: Ranks) -> None:
        self.layout = Layout(config, dtype)
        self.hasher = Hasher(dtype)  # of the checkpoint's tensors, whole
        self.kernels = kernels
        self.heads = head_shares(config.heads, config.kv_heads, ranks.size)
        self._config = config
        self._checkpoint = checkpoint
        self._ranks = ranks
        self._cuts: dict[str, _Cut] = {}
        self._places: dict[str, _Place] = {}

    def linear(
        self,
        parts: Mapping[str, int],
        inputs: int,
        biased: bool,
        activation: Activation = "none",
        transposed: bool = False,
    ) -> Linear:
        """Projections of the same input, by name and number of outputs, as one matrix."""
        halves = 2 if activation == "gated_silu" else 1
        outputs = even_shares(width := sum(parts.values()) // halves, self._ranks.size)
        shares = [[shifted(own, half * width) for half in range(halves)] for own in outputs]
        return self._ranks.joined(self._linear(parts, inputs, biased, activation, transposed, shares), outputs)

    def qkv(self, parts: Mapping[str, int], biased: bool, transposed: bool = False) -> Linear:
        """Like `linear`, but its result is for attention alone, and has just this rank's heads."""
        shares = [[scaled(run, self._config.head_size) for run in runs] for runs in self._qkv_heads()]
        return self._linear(parts, self._config.hidden_size, biased, "none", transposed, shares)

    def rms_norm(self, name: str) -> Norm:
        weight = self._own({f"{name}.weight": self._take(f"{name}.weight", self._config.hidden_size)})
        layer = self.kernels.rms_norm(_stacked(weight), self._config.norm_epsilon)
        self._place(self.kernels.write_weight, layer, weight)
        return layer

    def layer_norm(self, name: str) -> Norm:
        keys = f"{name}.weight", f"{name}.bias"
        weight, bias = (self._own({key: self._take(key, self._config.hidden_size)}) for key in keys)
        layer = self.kernels.layer_norm(_stacked(weight), _stacked(bias), self._config.norm_epsilon)
        self._place(self.kernels.write_weight, layer, weight)
        self._place(self.kernels.write_bias, layer, bias)
        return layer

    def head_norm(self, of_queries: str, of_keys: str) -> Norm:
        """For what `qkv` gives. All queries have one weight, and all keys another."""
        counts = {f"{of_queries}.weight": self._config.heads, f"{of_keys}.weight": self._config.kv_heads}
        repeats = [functools.partial(np.tile, reps=(heads, 1)) for heads in counts.values()]
        weights = self._own(
            {key: self._take(key, self._config.head_size) for key in counts}, self._qkv_heads(), repeats
        )
        layer = self.kernels.rms_norm(_stacked(weights), self._config.norm_epsilon)
        self._place(self.kernels.write_weight, layer, weights)
        return layer

    def embedding_and_head(self, embedding: str) -> tuple[Linear, Linear]:
        """Tied weights may be stored under either name or both. As in transformers, two that differ stay apart."""
        name, shape = f"{embedding}.weight", (self._config.vocab_size, self._config.hidden_size)
        stored = [name, _HEAD]
        if self._config.tied_embeddings:
            stored = [one for one in stored if one in self._checkpoint] or [name]
        tables = [self._checkpoint.take(one, *shape) for one in stored]
        if self._config.tied_embeddings and (len(tables) == 1 or np.array_equal(tables[0], tables[1])):
            self.layout.aliases[_HEAD] = name
            return (layer := self._table(name, tables[0])), layer
        return self._table(name, tables[0]), self._table(_HEAD, tables[1])

    def cut(self, name: str, tensor: Weights, rank: int) -> Weights:
        """A rank's part of a tensor that fits the layout."""
        return self._cuts[name](tensor, rank)

    def write(self, name: str, part: Weights, heartbeat: Callable[[], None]) -> None:
        place, step = self._places[name], max(1, _WRITTEN_AT_ONCE // part[0].size)
        for row in range(0, len(part), step):
            place.write(place.layer, place.first + row, part[row : row + step])
            heartbeat()

    def move(self, to_host: bool, heartbeat: Callable[[], None]) -> None:
        for place in self._places.values():
            self.kernels.move_weight(place.layer, to_host)
            heartbeat()

    def _linear(
        self,
        parts: Mapping[str, int],
        inputs: int,
        biased: bool,
        activation: Activation,
        transposed: bool,
        shares: _Shares,
    ) -> Linear:
        stored = {
            f"{name}.weight": self._take(f"{name}.weight", *((inputs, size) if transposed else (size, inputs)))
            for name, size in parts.items()
        }
        weights = self._own(stored, shares, itertools.repeat(np.transpose) if transposed else _AS_STORED)
        stored = {f"{name}.bias": self._take(f"{name}.bias", size) for name, size in parts.items() if biased}
        biases = self._own(stored, shares)
        bias = _stacked(biases) if biased else None
        layer = self.kernels.linear(_stacked(weights), bias, activation, whole=sum(parts.values()))
        self._place(self.kernels.write_weight, layer, weights)
        self._place(self.kernels.write_bias, layer, biases)
        return layer

    def _table(self, name: str, table: Weights) -> Linear:
        rows = even_shares(len(table), self._ranks.size)
        own = self._own({name: self._noted(name, table)}, [[run] for run in rows])
        layer = self.kernels.linear(own[name], whole=len(table))
        self._place(self.kernels.write_weight, layer, own)
        return self._ranks.joined(layer, rows)

    def _qkv_heads(self) -> _Shares:
        keys, values = self._config.heads, self._config.heads + self._config.kv_heads
        return [[own.queries, shifted(own.kv, keys), shifted(own.kv, values)] for own in self.heads]

    def _take(self, name: str, *shape: int) -> Weights:
        return self._noted(name, self._checkpoint.take(name, *shape))

    def _noted(self, name: str, tensor: Weights) -> Weights:
        self.layout.shapes[name] = tensor.shape
        self.hasher.add(name, tensor)
        self.hasher.catch_up()
        return tensor

    def _own(
        self, tensors: Mapping[str, Weights], shares: _Shares = (), arranges: Iterable[_Arrange] = _AS_STORED
    ) -> dict[str, Weights]:
        """This rank's rows of each tensor of a fused layer. Without `shares`, that is all of them.

        `shares` counts through the rows of the fused layer. Say that gate and up have 4 rows each, so they are its rows
        0-3 and 4-7, and that there are two ranks. Rank 1's share is [range(2, 4), range(6, 8)], which comes to rows 2
        and 3 of each tensor. The cut is remembered, so that an update's tensor is cut in the same way.
        """
        rows = range(0)
        for (name, tensor), arrange in zip(tensors.items(), arranges, strict=False):
            rows = shifted(range(len(arrange(tensor))), rows.stop)
            self._cuts[name] = _Cut(arrange, [_among(rows, runs) for runs in shares] if len(shares) > 1 else None)
        return {name: self.cut(name, tensor, self._ranks.rank) for name, tensor in tensors.items()}

    def _place(self, write: _Write, layer: Linear | Norm, parts: Mapping[str, Weights]) -> None:
        first = 0
        for name, rows in parts.items():
            self._places[name] = _Place(write, layer, first)
            first += len(rows)


def _among(rows: range, runs: list[range]) -> NDArray[np.intp]:
    """The places in `rows` of those that are in the runs."""
    overlaps = [np.arange(max(run.start, rows.start), min(run.stop, rows.stop)) for run in runs]
    return np.concatenate(overlaps) - rows.start


def _stacked(parts: Mapping[str, Weights]) -> Weights:
    first, *others = parts.values()
    return np.concatenate([first, *others]) if others else first
