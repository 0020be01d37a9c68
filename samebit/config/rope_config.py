"""A model's RoPE, gathered from its three homes in config.json: two blocks, and keys at the top."""

import logging
from typing import Annotated, Any

import msgspec

from samebit.base.nulls import without_nulls
from samebit.config.config_json import BadConfig, Positive, Size, agreed, require, typed

_ORIGINAL = "original_max_position_embeddings"
_BLOCKS = "rope_parameters", "rope_scaling"
_UNSCALED = "rope_theta", "partial_rotary_factor"
ROPE_KEYS = (*_BLOCKS, *_UNSCALED, _ORIGINAL)

# "dynamic" is the default within the trained length. Past it, as with "longrope", a position's angle depends on how
# long the sequence has grown, so no cache or chunking could give the same bits.
_KEYS_OF = {
    "default": "",
    "linear": "factor",
    "dynamic": "factor",
    "llama3": "factor low_freq_factor high_freq_factor",
    "yarn": "factor beta_fast beta_slow attention_factor attn_factor mscale mscale_all_dim truncate finetuned",
}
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


def with_rope_overrides(written: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """One flat block. An overriding block replaces the file's scaling in either spelling, and keeps its theta."""
    if any(block in overrides for block in _BLOCKS):
        kept = _gathered(written, only=_UNSCALED) | without_nulls({_ORIGINAL: written.get(_ORIGINAL)})
    else:
        kept = _gathered(written, but=tuple(without_nulls(overrides)))
    return kept | _gathered(overrides)


def read_rope(block: dict[str, Any], trained_length: int) -> Rope:
    require(block, "rope_type", *_KEYS_OF)
    kind = block.get("rope_type", "default")
    for key in sorted(block.keys() - {"rope_type", "rope_theta", _ORIGINAL, *_KEYS_OF[kind].split()}):
        if key in _LEFT_OVER:
            _log.warning("the model's config sets RoPE's %s, which rope_type %r does not read", key, kind)
            block = {name: value for name, value in block.items() if name != key}
        elif block[key] != _NEUTRAL.get(key):
            raise BadConfig(f"sets RoPE's {key} to {block[key]!r}, which is not supported with rope_type {kind!r}")
    rope = typed({_ORIGINAL: trained_length} | block, Rope)
    if rope.attention_factor is not None and rope.attn_factor != 1:
        raise BadConfig("sets both attention_factor and attn_factor; remove one")
    if "factor" in block or kind in ("default", "dynamic"):
        return rope
    if kind != "yarn":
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
    if config.get(_ORIGINAL) is not None:  # transformers lets this one win
        homes[_ORIGINAL] = {_ORIGINAL: config[_ORIGINAL]}
    return without_nulls({key: agreed(homes[key]) for key in only or homes if key not in but})
