"""A model's RoPE, gathered from its three homes in config.json: two blocks, and keys at the top."""

import logging
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from samebit.base.nulls import without_nulls
from samebit.config.config_json import BadConfig, Positive, Size, agreed, off_default, require, typed

ORIGINAL_LENGTH = "original_max_position_embeddings"
LOCAL_THETA = "rope_local_base_freq"  # where older configs have the theta of their sliding layers
_BLOCKS = "rope_parameters", "rope_scaling"
_UNSCALED = "rope_theta", "partial_rotary_factor"
ROPE_KEYS = (*_BLOCKS, *_UNSCALED, ORIGINAL_LENGTH)

# "dynamic" is the default within the trained length, and "longrope" has its short factors there. Past it, a position's
# angle depends on how long the sequence has grown, so no cache or chunking could give the same bits.
_KEYS_OF = {
    "default": "",
    "linear": "factor",
    "dynamic": "factor",
    "llama3": "factor low_freq_factor high_freq_factor",
    "yarn": "factor beta_fast beta_slow attention_factor attn_factor mscale mscale_all_dim truncate finetuned",
    "longrope": "factor attention_factor short_factor long_factor",
}
_USUAL_TYPES = "default", "linear", "dynamic", "llama3", "yarn"
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_NEUTRAL = {"factor": 1, "partial_rotary_factor": 1, "extrapolation_factor": 1, "apply_yarn_scaling": True}
# What stays in a block whose type was edited, or in a vision model's text part. It has no meaning for another type.
_LEFT_OVER = {"low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow", "mrope_section"}
_log = logging.getLogger(__name__)
_Weight = Annotated[float, msgspec.Meta(ge=0, lt=1e38)]


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    """A model's RoPE, under the names that transformers gives to `rope_parameters`."""

    rope_type: str = "default"
    rope_theta: Annotated[float, msgspec.Meta(gt=1, lt=1e38)] = 10000.0
    original_max_position_embeddings: Size
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    attention_factor: Positive | None = None
    attn_factor: Positive = 1.0  # vLLM's and SGLang's. It multiplies YaRN's scale, which attention_factor replaces
    mscale: _Weight | None = None
    mscale_all_dim: _Weight | None = None
    truncate: bool = True
    short_factor: tuple[Positive, ...] = ()
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0

    def dimensions(self, head_size: int) -> int:
        """How many of a head's it turns. They are the first."""
        return int(head_size * self.partial_rotary_factor)

    def details(self) -> dict[str, Any]:
        """What decides its angles. The trained length does in only some kinds, and `dynamic` is served unscaled."""
        rope = msgspec.structs.replace(self, rope_type="default", factor=1.0) if self.rope_type == "dynamic" else self
        return off_default(rope) | ({ORIGINAL_LENGTH: 1} if rope.rope_type in ("default", "linear") else {})


def of_full_layers(config: dict[str, Any]) -> dict[str, Any]:
    """Of a model with a RoPE for each type of layer, as a config with one. Keys that name no type are for these."""
    return {key: value for key, value in config.items() if key not in _BLOCKS} | _blocks_of(config, "full_attention")


def of_sliding_layers(config: dict[str, Any]) -> dict[str, Any]:
    return {"rope_theta": config.get(LOCAL_THETA)} | _blocks_of(config, "sliding_attention")


def _blocks_of(config: dict[str, Any], layer_type: str) -> dict[str, Any]:
    blocks: dict[str, Any] = {}
    for name in filter(config.__contains__, _BLOCKS):
        if not (isinstance(block := config[name], dict) and block and block.keys() <= _LAYER_TYPES):
            blocks |= {name: block} if layer_type == "full_attention" else {}
        elif layer_type in block:
            blocks[name] = block[layer_type]
    return blocks


def with_rope_overrides(written: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """One flat block. An overriding block replaces the file's scaling in either spelling, and keeps its theta."""
    if any(block in overrides for block in _BLOCKS):
        kept = _gathered(written, only=_UNSCALED) | without_nulls({ORIGINAL_LENGTH: written.get(ORIGINAL_LENGTH)})
    else:
        kept = _gathered(written, but=tuple(without_nulls(overrides)))
    return kept | _gathered(overrides)


def read_rope(
    block: dict[str, Any], trained_length: int, defaults: Mapping[str, float], types: tuple[str, ...] = _USUAL_TYPES
) -> Rope:
    """A key that has one of the family's `defaults` is allowed with any type."""
    require(block, "rope_type", *types)
    kind = block.get("rope_type", "default")
    for key in sorted(block.keys() - {"rope_type", "rope_theta", ORIGINAL_LENGTH, *defaults, *_KEYS_OF[kind].split()}):
        if key in _LEFT_OVER:
            _log.warning("the model's config sets RoPE's %s, which rope_type %r does not read", key, kind)
            block = {name: value for name, value in block.items() if name != key}
        elif block[key] != _NEUTRAL.get(key):
            raise BadConfig(f"sets RoPE's {key} to {block[key]!r}, which is not supported with rope_type {kind!r}")
    rope = typed({ORIGINAL_LENGTH: trained_length, **defaults} | block, Rope)
    if rope.attention_factor is not None and rope.attn_factor != 1:
        raise BadConfig("sets both attention_factor and attn_factor; remove one")
    if "factor" in block or kind in ("default", "dynamic"):
        return rope
    if kind not in ("yarn", "longrope"):
        raise BadConfig(f"has no 'factor' for rope_type {kind!r}")
    return msgspec.structs.replace(rope, factor=trained_length / rope.original_max_position_embeddings)


def _gathered(config: dict[str, Any], only: tuple[str, ...] = (), but: tuple[str, ...] = ()) -> dict[str, Any]:
    homes: dict[str, dict[str, Any]] = {key: {key: config.get(key)} for key in _UNSCALED}
    for name in _BLOCKS:
        if not isinstance(block := config.get(name) or {}, dict):
            raise BadConfig(f"sets {name} to {block!r}, which is not a JSON object")
        for key, value in block.items():
            if value != "default":  # which transformers writes for no scaling, so it gives way to a pasted one
                homes.setdefault("rope_type" if key == "type" else key, {})[f"{name}.{key}"] = value
    if config.get(ORIGINAL_LENGTH) is not None:  # transformers lets this one win
        homes[ORIGINAL_LENGTH] = {ORIGINAL_LENGTH: config[ORIGINAL_LENGTH]}
    return without_nulls({key: agreed(homes[key]) for key in only or homes if key not in but})
