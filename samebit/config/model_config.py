"""What every process knows of the model. samebit/models/config.py reads it from a folder."""

from typing import Any, Literal

import msgspec


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    """A model's architecture, sizes and defaults, as they are served."""

    folder: str
    tokenizer_folder: str = ""
    revisions: dict[str, str] = {}  # --revision, under the model's name. It holds for an update from that name too
    overrides: dict[str, Any] = {}  # of config.json. They hold for an update's too
    architecture: str
    class_name: str = ""  # as config.json spells the architecture
    dtype: Literal["bfloat16", "float16", "float32"]  # as asked for or stored; a device may widen it
    context_length: int
    max_positions: int
    vocab_size: int
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    tied_embeddings: bool
    experts: int = 0  # in a sparse layer; 0 for a dense model
    experts_per_token: int = 0
    details: dict[str, Any] = {}  # all else that decides the logits, such as RoPE, in the family's own terms
    family_keys: dict[str, Any] = {}  # the family's struct, which its layers are made from
    quantization_config: dict[str, Any] = {}  # as it is written. The weights are widened as they are loaded
    eos_token_ids: tuple[int, ...] = ()
    sampling_defaults: dict[str, int | float] = {}
    chat_template: str | None = None  # replaces the tokenizer's
