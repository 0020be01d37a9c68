"""Makes a model's layers from a checkpoint, and remembers where each tensor went, so that it can be replaced there."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from samebit._model_config import ModelConfig
from samebit.kernels._interface import Activation, Kernels, Linear, Norm, Weights
from samebit.scheduler._checkpoint import Checkpoint

_HEAD = "lm_head.weight"
_WRITTEN_AT_ONCE = 1 << 24  # elements, which bounds the memory that converting them takes

_Write = Callable[[Linear | Norm, int, Weights], None]


@dataclass(frozen=True)
class Layout:
    """The tensors that a model consists of, under their names in a Checkpoint."""

    config: ModelConfig
    dtype: str
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # a tied head is another name for the embedding


@dataclass(frozen=True)
class _Place:
    write: _Write
    layer: Linear | Norm
    first: int  # row
    arrange: Callable[[Weights], Weights]


class Parameters:
    def __init__(self, config: ModelConfig, dtype: str, checkpoint: Checkpoint, kernels: Kernels) -> None:
        self.layout = Layout(config, dtype)
        self.kernels = kernels
        self._config = config
        self._checkpoint = checkpoint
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
        arrange = np.transpose if transposed else np.asarray
        weights = {
            f"{name}.weight": arrange(self._take(f"{name}.weight", *((inputs, size) if transposed else (size, inputs))))
            for name, size in parts.items()
        }
        biases = {f"{name}.bias": self._take(f"{name}.bias", size) for name, size in parts.items() if biased}
        layer = self.kernels.linear(_stacked(weights), _stacked(biases) if biased else None, activation)
        self._place(self.kernels.write_weight, layer, weights, arrange)
        self._place(self.kernels.write_bias, layer, biases)
        return layer

    def rms_norm(self, name: str) -> Norm:
        weight = {f"{name}.weight": self._take(f"{name}.weight", self._config.hidden_size)}
        layer = self.kernels.rms_norm(_stacked(weight), self._config.norm_epsilon)
        self._place(self.kernels.write_weight, layer, weight)
        return layer

    def layer_norm(self, name: str) -> Norm:
        weight, bias = ({key: self._take(key, self._config.hidden_size)} for key in (f"{name}.weight", f"{name}.bias"))
        layer = self.kernels.layer_norm(_stacked(weight), _stacked(bias), self._config.norm_epsilon)
        self._place(self.kernels.write_weight, layer, weight)
        self._place(self.kernels.write_bias, layer, bias)
        return layer

    def head_norm(self, parts: Mapping[str, int]) -> Norm:
        """For a row's first heads. Each part is a name, and how many heads in turn have its weight."""
        repeats = {f"{name}.weight": functools.partial(np.tile, reps=(heads, 1)) for name, heads in parts.items()}
        weights = {name: repeat(self._take(name, self._config.head_size)) for name, repeat in repeats.items()}
        layer, first = self.kernels.rms_norm(_stacked(weights), self._config.norm_epsilon), 0
        for name, repeat in repeats.items():
            self._places[name] = _Place(self.kernels.write_weight, layer, first, repeat)
            first += len(weights[name])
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

    def write(self, tensors: Mapping[str, Weights], pulse: Callable[[], None]) -> None:
        """They must fit the layout."""
        for name, tensor in tensors.items():
            place = self._places[name]
            rows = place.arrange(tensor)
            step = max(1, _WRITTEN_AT_ONCE // rows[0].size)
            for row in range(0, len(rows), step):
                place.write(place.layer, place.first + row, rows[row : row + step])
                pulse()

    def _take(self, name: str, *shape: int) -> Weights:
        self.layout.shapes[name] = shape
        return self._checkpoint.take(name, *shape)

    def _table(self, name: str, table: Weights) -> Linear:
        self.layout.shapes[name], layer = table.shape, self.kernels.linear(table)
        self._place(self.kernels.write_weight, layer, {name: table})
        return layer

    def _place(
        self,
        write: _Write,
        layer: Linear | Norm,
        parts: Mapping[str, Weights],
        arrange: Callable[[Weights], Weights] = np.asarray,
    ) -> None:
        first = 0
        for name, rows in parts.items():
            self._places[name] = _Place(write, layer, first, arrange)
            first += len(rows)


def _stacked(parts: Mapping[str, Weights]) -> Weights:
    first, *others = parts.values()
    return np.concatenate([first, *others]) if others else first
