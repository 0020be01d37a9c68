"""The part of a model's config that decides its logits."""

from typing import Any

from samebit.config.config_json import off_default
from samebit.config.model_config import ModelConfig

# A field that is not listed counts, so forgetting a new one cannot make two models look alike.
_LEFT_OUT = {"folder", "tokenizer_folder", "revisions", "overrides", "class_name"}  # where and how it is written
_LEFT_OUT |= {"context_length", "max_positions", "eos_token_ids", "sampling_defaults", "chat_template"}  # of requests
_LEFT_OUT |= {"dtype", "tied_embeddings", "quantization_config"}  # the weights as they are served show these
_LEFT_OUT |= {"family_keys", "details"}  # the first come to the sizes and the second, which counts by its entries


def logit_config(config: ModelConfig) -> dict[str, Any]:
    """By name, as JSON. With the same weights, two configs that agree in these are one model.

    What is at its default is left out, so that a field which a later release adds changes no digest.
    """
    return {name: value for name, value in off_default(config).items() if name not in _LEFT_OUT} | config.details
