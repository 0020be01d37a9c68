"""The keys of each architecture's config.json, with transformers' defaults, and what they come to in a ModelConfig."""

import logging
import re
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from samebit.base.nulls import without_nulls
from samebit.config.config_json import BadConfig, Size, agreed, require, typed
from samebit.config.rope_config import ROPE_KEYS, read_rope, with_rope_overrides

_Epsilon = Annotated[float, msgspec.Meta(ge=0, lt=1e38)]
_log = logging.getLogger(__name__)

# Other models' arithmetic, which a config may ask for under one of our architectures. Each has its neutral values.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "attention_chunk_size"], ()),
    **dict.fromkeys(["attention_multiplier", "query_pre_attn_scalar", "llama_4_scaling"], ()),
    **dict.fromkeys(["embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"], (1,)),
    **dict.fromkeys(["rotary_pct", "rope_ratio"], (1,)),
    **dict.fromkeys(["rope_interleaved", "rope_traditional", "alibi", "add_cross_attention"], (False,)),
    "interleaved_sliding_window": (),
    "no_rope_layers": ([],),
    "is_causal": (True,),
    "transformers_weights": ("model.safetensors", "model.safetensors.index.json"),
}
# With these a null is not the default: it turns a window off, or derives a size from the others.
_NULLABLE = {"sliding_window", "num_key_value_heads", "head_dim"}
# The classes that a trainer wraps a model in. They say nothing about what is inside.
_WRAPPER = re.compile(r"PeftModel\w*|AutoModel\w*|OptimizedModule|\w*DataParallel|DeepSpeedEngine")


class _Keys(msgspec.Struct, kw_only=True):
    """What all architectures read from config.json."""

    aliases: ClassVar[dict[str, str]] = {}  # other names that transformers takes for its keys
    supported: ClassVar[dict[str, tuple[object, ...]]] = {}  # the values that we implement

    vocab_size: Size

    def model_fields(self, rope: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError


class _Llama(_Keys, kw_only=True):
    supported: ClassVar = {"hidden_act": ("silu", "swish")}

    num_hidden_layers: Size
    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: _Epsilon = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    def model_fields(self, rope: dict[str, Any]) -> dict[str, Any]:
        scaled = read_rope(rope, self.max_position_embeddings)
        stretches = scaled.rope_type in ("linear", "yarn")
        stretched = scaled.original_max_position_embeddings * scaled.factor if stretches else 0
        return {
            "context_length": self.max_position_embeddings,
            "max_positions": max(self.max_position_embeddings, int(stretched)),
            "vocab_size": self.vocab_size,
            "layers": self.num_hidden_layers,
            "hidden_size": self.hidden_size,
            "mlp_size": self.intermediate_size,
            "heads": self.num_attention_heads,
            "kv_heads": self.num_key_value_heads or self.num_attention_heads,
            "head_size": self.head_dim or self.hidden_size // self.num_attention_heads,
            "norm_epsilon": self.rms_norm_eps,
            "tied_embeddings": self.tie_word_embeddings,
            "qkv_bias": self.attention_bias,
            "output_bias": self.attention_bias,
            "mlp_bias": self.mlp_bias,
            "windows": self.windows() if any(self.windows()) else (),
            "rope": scaled,
        }

    def windows(self) -> tuple[int | None, ...]:
        return ()


class _Mistral(_Llama, kw_only=True):
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    sliding_window: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] = []

    def windows(self, first_sliding: int = 0) -> tuple[int | None, ...]:
        slides = [kind == "sliding_attention" for kind in self.layer_types]
        if slides and len(slides) != self.num_hidden_layers:
            raise BadConfig(f"has {len(slides)} layer_types, but num_hidden_layers is {self.num_hidden_layers}")
        slides = slides or [layer >= first_sliding for layer in range(self.num_hidden_layers)]
        if self.sliding_window == 0 and any(slides):
            raise BadConfig("sets sliding_window to 0; for no window, set it to null")
        return tuple(self.sliding_window if one else None for one in slides)


class _Qwen(_Mistral, kw_only=True):
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    max_window_layers: int = 28

    def windows(self, first_sliding: int = 0) -> tuple[int | None, ...]:
        return super().windows(self.max_window_layers) if self.use_sliding_window else ()


class _Qwen2(_Qwen, kw_only=True):
    def model_fields(self, rope: dict[str, Any]) -> dict[str, Any]:
        return super().model_fields(rope) | {"qkv_bias": True, "output_bias": False}


class _Qwen3(_Qwen, kw_only=True):
    head_dim: Size | None = 128

    def model_fields(self, rope: dict[str, Any]) -> dict[str, Any]:
        return super().model_fields(rope) | {"head_norm": True}


class _GPT2(_Keys, kw_only=True):
    aliases: ClassVar = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    supported: ClassVar = {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    }

    n_positions: Size
    n_layer: Size
    n_embd: Size
    n_head: Size
    n_inner: Size | None = None
    layer_norm_epsilon: _Epsilon = 1e-5
    tie_word_embeddings: bool = True

    def model_fields(self, rope: dict[str, Any]) -> dict[str, Any]:
        if rope:
            raise BadConfig(f"sets RoPE's {', '.join(rope)}, but GPT-2 has no RoPE")
        return {
            "context_length": self.n_positions,
            "max_positions": self.n_positions,
            "vocab_size": self.vocab_size,
            "layers": self.n_layer,
            "hidden_size": self.n_embd,
            "mlp_size": self.n_inner or 4 * self.n_embd,
            "heads": self.n_head,
            "kv_heads": self.n_head,
            "head_size": self.n_embd // self.n_head,
            "norm_epsilon": self.layer_norm_epsilon,
            "tied_embeddings": self.tie_word_embeddings,
        }


_KEYS_OF: dict[str, type[_Keys]] = {
    "llama": _Llama,
    "mistral": _Mistral,
    "qwen2": _Qwen2,
    "qwen3": _Qwen3,
    "gpt2": _GPT2,
}


def read_architecture(written: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The fields of a ModelConfig that describe the arithmetic."""
    config = without_nulls(written | overrides)
    class_name, (family, *others) = _families(config)
    for key, supported in _UNSUPPORTED.items():
        require(config, key, *supported)
    fields = _read(_KEYS_OF[family], written, overrides)
    if any(_read(_KEYS_OF[other], written, overrides) != fields for other in others):
        raise BadConfig(f"sets architectures to {class_name} and model_type to {config['model_type']}; correct one")
    if fields["heads"] % fields["kv_heads"] or fields["head_size"] % 2 or not fields["head_size"]:
        raise BadConfig(
            f"has {fields['heads']} attention heads of size {fields['head_size']}, and {fields['kv_heads']} key-value "
            "heads; they must form whole groups and have an even size"
        )
    _warn_of_idle_keys(config, family, fields)
    return fields | {"architecture": family, "class_name": class_name, "quantization_config": _quantization(config)}


def _quantization(config: dict[str, Any]) -> dict[str, Any]:
    block = config.get("quantization_config", {})
    method = block.get("quant_method") if isinstance(block, dict) else block
    if block != {} and (method not in ("fp8", "mxfp4") or not isinstance(block, dict)):
        raise BadConfig(
            f"has a quantization_config whose quant_method is {method!r}; "
            "of quantized checkpoints, samebit has 'fp8' in blocks and 'mxfp4'"
        )
    return dict(block)


def keys_read_by(family: str) -> set[str]:
    keys = _KEYS_OF[family]
    shared = "architectures", "model_type", "quantization_config", *_UNSUPPORTED, *ROPE_KEYS
    return {*keys.__struct_fields__, *keys.aliases, *keys.supported, *shared}


def _families(config: dict[str, Any]) -> tuple[str, list[str]]:
    """The class's name, and the architectures that it and model_type stand for."""
    classes = config.get("architectures") or []
    names = [str(name) for name in (classes if isinstance(classes, list) else [classes])[:1]]
    names = [name.removeprefix("FSDP") for name in names if not _WRAPPER.fullmatch(name)]
    names += [str(config["model_type"])] if config.get("model_type") else []
    if not names:
        raise BadConfig("has no 'architectures' and no 'model_type'")
    # A bare base model will do if its head is tied; if not, loading names the missing tensor.
    heads = "(forcausallm|lmheadmodel|doubleheadsmodel|model)?(withvaluehead)?$"
    families = [re.sub(heads, "", name.lower()).replace("ministral", "mistral") for name in names]
    for name, family in zip(names, families, strict=True):
        if family not in _KEYS_OF:
            key = "model_type" if name == config.get("model_type") else "architectures"
            raise BadConfig(f"sets {key}: the architecture {name} is not supported; samebit has {', '.join(_KEYS_OF)}")
    return names[0], [*dict.fromkeys(families)]


def _read(keys: type[_Keys], written: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    config = _without_aliases(keys, written) | _without_aliases(keys, overrides)
    for key, supported in keys.supported.items():
        require(config, key, *supported)
    config = {key: value for key, value in config.items() if value is not None or key in _NULLABLE}
    return typed(config, keys).model_fields(with_rope_overrides(written, overrides))


def _without_aliases(keys: type[_Keys], config: dict[str, Any]) -> dict[str, Any]:
    aliased = {alias: key for alias, key in keys.aliases.items() if alias in config}
    return config | {key: agreed({key: config.get(key), alias: config[alias]}) for alias, key in aliased.items()}


def _warn_of_idle_keys(config: dict[str, Any], family: str, fields: dict[str, Any]) -> None:
    """Published models have these, and transformers runs them without."""
    for key in filter(config.get, ["scale_emb", "scale_depth", "sliding_window_pattern"]):
        _log.warning("the model's config sets %s, which this architecture does not read, as in transformers", key)
    idle = ["dual_chunk_attention_config"]
    if not fields.get("windows"):
        idle.append("use_sliding_window" if issubclass(_KEYS_OF[family], _Qwen) else "sliding_window")
    for key in filter(config.get, idle):
        _log.warning("the model's config sets %s, but as in transformers, every layer sees the whole context", key)
