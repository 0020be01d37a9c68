"""What a model makes its layers with: it names their tensors, and says which rows each rank has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from samebit.config.model_config import ModelConfig
from samebit.kernels.interface import Activation, Array, Kernels, Linear, Norm, Vector
from samebit.parallel.ranks import Ranks
from samebit.parallel.shares import even_shares, head_shares, scaled, shifted
from samebit.weights.spellings import Spellings

HEAD = "lm_head.weight"

Made = TypeVar("Made")
Shares = Sequence[list[range]]
"""For each rank, its runs of a layer's rows. Without any, each rank has all."""


def as_stored(tensor: Any) -> Any:
    return tensor


def transpose(tensor: Any) -> Any:
    return tensor.T


@dataclass(frozen=True)
class Source:
    """A tensor of the checkpoint, as some rows of a layer.

    `arrange` gets a NumPy array in a server and a torch tensor in a trainer, so it may do only what both can. A vector
    comes to it in float32.
    """

    name: str
    shape: tuple[int, ...]
    arrange: Callable[[Any], Any] = as_stored
    repeats: int | None = None  # of a vector, as so many rows


@dataclass(frozen=True)
class AttentionLayer:
    """One layer's attention. Its heads are counted over all ranks."""

    number: int  # among the model's attention layers
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Callable[[Array], Array] | None = None  # from positions to rotations
    window: int | None = None
    soft_cap: float | None = None
    sinks: Vector | None = None  # of this rank's heads


@dataclass(frozen=True)
class Layout:
    """The tensors that a model consists of, under their names in a Checkpoint."""

    config: ModelConfig
    dtype: str
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # a tied head is another name for the embedding
    spellings: Spellings = field(default_factory=Spellings)


class Parameters(ABC):
    """Makes a model's layers. A subclass says where their values come from: a checkpoint, or a trainer's policy."""

    def __init__(self, config: ModelConfig, dtype: str, kernels: Kernels, ranks: Ranks) -> None:
        self.layout = Layout(config, dtype)
        self.kernels = kernels
        self.heads = head_shares(config.heads, config.kv_heads, ranks.size)
        self.attention_layers: list[AttentionLayer] = []
        self._config = config
        self._ranks = ranks

    @abstractmethod
    def _values(self, sources: list[Source], shares: Shares) -> Any:
        """This rank's rows of the sources, one after the other, as `kernels` takes them."""

    @abstractmethod
    def _made(self, layer: Any, weights: list[Source], biases: list[Source]) -> None:
        """Called with each new layer."""

    @abstractmethod
    def _is_tied(self, embedding: Source) -> bool:
        """Whether the head is this same tensor."""

    def linear(
        self,
        parts: Mapping[str, int],
        inputs: int,
        biased: bool,
        activation: Activation = "none",
        transposed: bool = False,
    ) -> Linear:
        """Projections of the same input, by name and number of outputs, as one matrix."""
        halves = 2 if activation.startswith("gated") else 1
        outputs = even_shares(width := sum(parts.values()) // halves, self._ranks.size)
        shares = [[shifted(own, half * width) for half in range(halves)] for own in outputs]
        return self._ranks.joined(self._linear(parts, inputs, biased, activation, transposed, shares), outputs)

    def qkv(self, parts: Mapping[str, int], biased: bool, transposed: bool = False) -> Linear:
        """Like `linear`, but its result is for attention alone, and has just this rank's heads."""
        shares = [[scaled(run, self._config.head_size) for run in runs] for runs in self._qkv_heads()]
        return self._linear(parts, self._config.hidden_size, biased, "none", transposed, shares)

    def attention(
        self, scale: float, rope: Callable[[Array], Array] | None = None, window: int | None = None
    ) -> AttentionLayer:
        sizes = self._config.heads, self._config.kv_heads, self._config.head_size
        self.attention_layers.append(AttentionLayer(len(self.attention_layers), *sizes, scale, rope, window))
        return self.attention_layers[-1]

    def rms_norm(self, name: str) -> Norm:
        return self._rms_norm([Source(f"{name}.weight", (self._config.hidden_size,))])

    def layer_norm(self, name: str) -> Norm:
        weights, biases = ([Source(f"{name}.{kind}", (self._config.hidden_size,))] for kind in ("weight", "bias"))
        return self._layer(lambda *values: self.kernels.layer_norm(*values, self._config.norm_epsilon), weights, biases)

    def head_norm(self, of_queries: str, of_keys: str) -> Norm:
        """For what `qkv` gives. All queries have one weight, and all keys another."""
        counts = {of_queries: self._config.heads, of_keys: self._config.kv_heads}
        weights = [Source(f"{name}.weight", (self._config.head_size,), repeats=heads) for name, heads in counts.items()]
        return self._rms_norm(weights, self._qkv_heads())

    def embedding_and_head(self, embedding: str) -> tuple[Linear, Linear]:
        source = Source(f"{embedding}.weight", (self._config.vocab_size, self._config.hidden_size))
        if not self._is_tied(source):
            return self._table(source), self._table(Source(HEAD, source.shape))
        self.layout.aliases[HEAD] = source.name
        return (layer := self._table(source)), layer

    def _linear(
        self,
        parts: Mapping[str, int],
        inputs: int,
        biased: bool,
        activation: Activation,
        transposed: bool,
        shares: Shares,
    ) -> Linear:
        weights = [
            Source(f"{name}.weight", (inputs, size), transpose)
            if transposed
            else Source(f"{name}.weight", (size, inputs))
            for name, size in parts.items()
        ]
        biases = [Source(f"{name}.bias", (size,)) for name, size in parts.items() if biased]
        whole = sum(parts.values())
        return self._layer(lambda *values: self.kernels.linear(*values, activation, whole), weights, biases, shares)

    def _table(self, source: Source) -> Linear:
        rows = even_shares(whole := source.shape[0], self._ranks.size)
        shares = [[run] for run in rows]
        layer = self._layer(lambda weight, _: self.kernels.linear(weight, whole=whole), [source], [], shares)
        return self._ranks.joined(layer, rows)

    def _rms_norm(self, weights: list[Source], shares: Shares = ()) -> Norm:
        epsilon = self._config.norm_epsilon
        return self._layer(lambda weight, _: self.kernels.rms_norm(weight, epsilon), weights, [], shares)

    def _layer(
        self, make: Callable[[Any, Any], Made], weights: list[Source], biases: list[Source], shares: Shares = ()
    ) -> Made:
        """Every layer with weights is made here. `make` gets the weight, and the bias or None."""
        self.layout.shapes.update({source.name: source.shape for source in weights + biases})
        layer = make(self._values(weights, shares), self._values(biases, shares) if biases else None)
        self._made(layer, weights, biases)
        return layer

    def _qkv_heads(self) -> Shares:
        keys, values = self._config.heads, self._config.heads + self._config.kv_heads
        return [[own.queries, shifted(own.kv, keys), shifted(own.kv, values)] for own in self.heads]
