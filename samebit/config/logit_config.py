"""The part of a model's config that decides its logits."""

from typing import Any

from msgspec.structs import asdict, replace

from samebit.config.model_config import ModelConfig
from samebit.config.rope_config import Rope

# A field that is not listed counts, so forgetting a new one cannot make two models look alike.
_LEFT_OUT = {"folder", "tokenizer_folder", "revisions", "overrides", "class_name"}  # where and how it is written
_LEFT_OUT |= {"context_length", "max_positions", "eos_token_ids", "sampling_defaults", "chat_template"}  # of requests
_LEFT_OUT |= {"dtype", "tied_embeddings", "quantization_config"}  # the weights as they are served show these


def logit_config(config: ModelConfig) -> dict[str, Any]:
    """By field. With the same weights, two configs that agree in these are one model."""
    fields = {name: value for name, value in asdict(config).items() if name not in _LEFT_OUT}
    return fields | {"rope": config.rope and _effective(config.rope)}


def _effective(rope: Rope) -> Rope:
    """Every RoPE has the trained length, but it moves the angles of only two kinds. `dynamic` is served unscaled."""
    if rope.rope_type == "dynamic":
        rope = replace(rope, rope_type="default", factor=1.0)
    return rope if rope.rope_type in ("llama3", "yarn") else replace(rope, original_max_position_embeddings=1)
