"""What a family of models is: the keys of its config.json, and the model that they describe."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypedDict

import msgspec

from samebit.config.config_json import Size, off_default
from samebit.models.interface import Model
from samebit.weights.parameters import Parameters
from samebit.weights.spellings import Spellings

Epsilon = Annotated[float, msgspec.Meta(ge=0, lt=1e38)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Supported = Mapping[str, tuple[object, ...]]

TANH_GELUS = "gelu_new", "gelu_pytorch_tanh", "gelu_fast"
"""transformers' names for one function."""


class Sizes(TypedDict):
    """The fields of a ModelConfig that a family works out."""

    context_length: int
    max_positions: int
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float


class Family(msgspec.Struct, kw_only=True):
    """A family's fields are the keys of its config.json, with transformers' defaults.

    A null stands for the default, unless the field's type has None. A field counts in the config's digest wherever it
    is off its default, so a default may never change. Only those in `summed_up` do not.
    """

    summed_up: ClassVar[frozenset[str]] = frozenset({"vocab_size", "tie_word_embeddings"})  # by `sizes` or `details`
    supported: ClassVar[Supported] = {}  # keys of which only some values are implemented
    aliases: ClassVar[Mapping[str, str]] = {}  # other names that transformers takes for its keys
    other_names: ClassVar[tuple[str, ...]] = ()  # of the family, as a model_type or in the name of a class
    is_plain: ClassVar[bool] = False  # `sizes` and `details` say all, so two such families may describe one model
    tokenizer_class: ClassVar[str] = ""  # of transformers, for a tokenizer_config.json that names none
    wrappers: ClassVar[tuple[str, ...]] = ()  # the multimodal types that have it by default
    wrapped_defaults: ClassVar[Mapping[str, int]] = {}  # of required keys, which a `text_config` may leave out

    vocab_size: Size
    tie_word_embeddings: bool = False

    def read_rope(self, written: dict[str, Any], overrides: dict[str, Any]) -> None:
        """Sets its fields for RoPE, whose keys have several homes."""
        raise NotImplementedError

    def check(self) -> None:
        """Raises BadConfig for keys that do not go together."""

    def sizes(self) -> Sizes:
        raise NotImplementedError

    def experts(self) -> tuple[int, int]:
        """How many a sparse layer has, and how many of them a token goes through."""
        return 0, 0

    def details(self) -> dict[str, Any]:
        """All else that decides its logits. Two spellings of one model should have the same."""
        return {name: value for name, value in off_default(self).items() if name not in self.summed_up}

    def advice_on_length(self) -> str:
        """For someone who asks for more than `max_positions`."""
        return "if its card gives a RoPE scaling for longer ones, pass that in --json-model-override-args"

    def spellings(self) -> Spellings:
        return Spellings(experts=self.experts()[0])

    def build(self, make: Parameters) -> Model:
        raise NotImplementedError
