"""One short file per architecture, written against the kernel interface."""

from collections.abc import Callable

from samebit.config.model_config import ModelConfig
from samebit.models.gpt2 import GPT2
from samebit.models.interface import Model
from samebit.models.llama import Llama
from samebit.weights.parameters import Parameters

MODELS: dict[str, Callable[[ModelConfig, Parameters], Model]] = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], Llama),
    "gpt2": GPT2,
}
