"""One short file per architecture, written against the kernel interface."""

from collections.abc import Callable
from typing import Protocol

from samebit.config.model_config import ModelConfig
from samebit.kernels.interface import Array, Batch
from samebit.scheduler.models.gpt2 import GPT2
from samebit.scheduler.models.llama import Llama
from samebit.scheduler.weights.parameters import Parameters


class Model(Protocol):
    """A model's forward pass, on any back end."""

    def forward(self, batch: Batch, attention: Callable[..., Array]) -> Array:
        """The last layer's output for the wanted rows. The others go only as far as their keys and values need."""

    def logits(self, hidden: Array) -> Array:
        """[rows, vocab_size], for some rows of that output."""


MODELS: dict[str, Callable[[ModelConfig, Parameters], Model]] = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], Llama),
    "gpt2": GPT2,
}
