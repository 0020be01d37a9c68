"""A model folder's config files, normalised once: each fact has several spellings there and one here."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from samebit.base.errors import FatalError
from samebit.base.nulls import without_nulls
from samebit.config.model_files import read_chat_template, read_json
from samebit.config.settings import Settings

_Size = Annotated[int, msgspec.Meta(gt=0)]
_Window = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    """A model's RoPE, under the names that transformers gives to `rope_parameters`."""

    rope_type: str
    rope_theta: float
    original_max_position_embeddings: _Size
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    """A model's architecture, sizes and defaults, as they are served."""

    folder: str
    architecture: str
    class_name: str = ""  # as config.json spells the architecture
    dtype: Literal["bfloat16", "float16", "float32"]  # as asked for or stored; a device may widen it
    context_length: _Size
    max_positions: _Size
    vocab_size: _Size
    layers: _Size
    hidden_size: _Size
    mlp_size: _Size
    heads: _Size
    kv_heads: _Size
    head_size: _Size
    norm_epsilon: float
    tied_embeddings: bool
    qkv_bias: bool = False
    output_bias: bool = False  # of attention
    mlp_bias: bool = False
    head_norm: bool = False  # of queries and keys
    windows: tuple[_Window | None, ...] = ()  # per layer, how many positions a token sees; empty if all see all
    rope: Rope | None = None
    eos_token_ids: tuple[int, ...] = ()
    sampling_defaults: dict[str, int | float] = {}
    chat_template: str | None = None  # replaces the tokenizer's


def read_model_config(folder: Path, settings: Settings) -> ModelConfig:
    path = folder / "config.json"
    written = read_json(path)
    raw = without_nulls(written)
    generation_path = folder / "generation_config.json"
    generation = without_nulls(read_json(generation_path)) if generation_path.exists() else {}
    try:
        architecture, class_name = _architecture(raw)
        fields = _READERS[architecture](without_nulls(_WHEN_ABSENT.get(architecture, {}) | written))
        stored_dtype = raw.get("dtype", raw.get("torch_dtype"))
        stored_dtype = stored_dtype if stored_dtype in ("bfloat16", "float16") else "float32"
        defaults = generation if settings.sampling_defaults == "model" else {}
        fields |= {
            "folder": str(folder),
            "architecture": architecture,
            "class_name": class_name,
            "chat_template": None if settings.chat_template is None else read_chat_template(settings.chat_template),
            "dtype": stored_dtype if settings.dtype == "auto" else settings.dtype,
            "context_length": settings.context_length or fields["context_length"],
            "vocab_size": raw["vocab_size"],
            "eos_token_ids": sorted({*_eos_ids(raw), *_eos_ids(generation)}),
            "sampling_defaults": {name: defaults[name] for name in _SAMPLING_DEFAULTS if name in defaults},
        }
        config = msgspec.convert(fields, ModelConfig, strict=False)
    except KeyError as error:
        raise FatalError(f"{path} has no {error}") from None
    except (msgspec.ValidationError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise FatalError(f"{path} has a value that makes no sense: {error}") from None
    if config.heads % config.kv_heads or config.head_size % 2:
        raise FatalError(f"{path}: attention heads must form whole groups and have an even size")
    if config.context_length > config.max_positions:
        raise FatalError(
            f"--context-length {config.context_length} is more than the model's {config.max_positions} positions"
        )
    return config


def _eos_ids(config: dict[str, Any]) -> list[int]:
    ids = config.get("eos_token_id", [])
    return ids if isinstance(ids, list) else [ids]


def _architecture(raw: dict[str, Any]) -> tuple[str, str]:
    name = raw.get("architectures") or raw["model_type"]
    name = name if isinstance(name, str) else name[0]
    # A bare base model will do if its head is tied; if not, loading names the missing tensor.
    family = re.sub("(forcausallm|lmheadmodel|model)$", "", name.lower())
    if family not in _READERS:
        raise FatalError(f"the architecture {name} is not supported; samebit serves {', '.join(_READERS)}")
    if "quantization_config" in raw:
        raise FatalError("quantized checkpoints are not supported")
    return family, name


def _require(raw: dict[str, Any], name: str, *supported: object) -> None:
    """The first supported value is also the default."""
    if raw.get(name, supported[0]) not in supported:
        raise FatalError(f"config.json sets {name} to {raw[name]!r}, which is not supported")


def _read_llama(raw: dict[str, Any]) -> dict[str, Any]:
    _require(raw, "hidden_act", "silu", "swish")
    heads, trained_length = raw["num_attention_heads"], raw.get("max_position_embeddings", 2048)
    rope = _read_rope(raw, trained_length)
    stretched = rope.original_max_position_embeddings * rope.factor if rope.rope_type in ("linear", "yarn") else 0
    return {
        "context_length": trained_length,
        "max_positions": max(trained_length, int(stretched)),
        "layers": raw["num_hidden_layers"],
        "hidden_size": raw["hidden_size"],
        "mlp_size": raw["intermediate_size"],
        "heads": heads,
        "kv_heads": raw.get("num_key_value_heads", heads),
        "head_size": raw.get("head_dim", raw["hidden_size"] // heads),
        "norm_epsilon": raw.get("rms_norm_eps", 1e-6),
        "tied_embeddings": raw.get("tie_word_embeddings", False),
        "qkv_bias": raw.get("attention_bias", False),
        "output_bias": raw.get("attention_bias", False),
        "mlp_bias": raw.get("mlp_bias", False),
        "rope": rope,
    }


def _read_mistral(raw: dict[str, Any]) -> dict[str, Any]:
    return _read_llama(raw) | {"windows": _read_windows(raw, first_sliding=0)}


def _read_qwen2(raw: dict[str, Any]) -> dict[str, Any]:
    return _read_qwen3(raw) | {"qkv_bias": True, "output_bias": False, "head_norm": False}


def _read_qwen3(raw: dict[str, Any]) -> dict[str, Any]:
    windows = _read_windows(raw, raw.get("max_window_layers", 28)) if raw.get("use_sliding_window") else []
    return _read_llama(raw) | {"head_norm": True, "windows": windows}


def _read_windows(raw: dict[str, Any], first_sliding: int) -> list[int | None]:
    layers, by_kind = (
        int(raw["num_hidden_layers"]),
        {"full_attention": None, "sliding_attention": raw.get("sliding_window")},
    )
    kinds = raw.get("layer_types") or [
        "sliding_attention" if at >= first_sliding else "full_attention" for at in range(layers)
    ]
    if len(kinds) != layers or not set(kinds) <= set(by_kind):
        raise FatalError(f"config.json's layer_types must name one of {', '.join(by_kind)} for each layer")
    return [by_kind[kind] for kind in kinds]


def _read_rope(raw: dict[str, Any], trained_length: int) -> Rope:
    rope = without_nulls(raw.get("rope_scaling") or raw.get("rope_parameters") or {})
    rope.setdefault("rope_type", rope.get("type", "default"))
    rope.setdefault("rope_theta", raw.get("rope_theta", 10000.0))
    rope.setdefault("original_max_position_embeddings", raw.get("original_max_position_embeddings", trained_length))
    if rope["rope_type"] == "yarn":
        rope.setdefault("factor", trained_length / rope["original_max_position_embeddings"])
    # "dynamic" is the default within the trained length. Past it, as with "longrope", a position's angle depends on
    # how long the sequence has grown, so no cache or chunking could give the same bits.
    _require(rope, "rope_type", "default", "linear", "dynamic", "yarn", "llama3")
    _require(raw | rope, "partial_rotary_factor", 1)
    return msgspec.convert(rope, Rope, strict=False)


def _read_gpt2(raw: dict[str, Any]) -> dict[str, Any]:
    _require(raw, "activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
    _require(raw, "scale_attn_weights", True)
    _require(raw, "scale_attn_by_inverse_layer_idx", False)
    return {
        "context_length": raw["n_positions"],
        "max_positions": raw["n_positions"],
        "layers": raw["n_layer"],
        "hidden_size": raw["n_embd"],
        "mlp_size": raw.get("n_inner", 4 * raw["n_embd"]),
        "heads": raw["n_head"],
        "kv_heads": raw["n_head"],
        "head_size": raw["n_embd"] // raw["n_head"],
        "norm_epsilon": raw.get("layer_norm_epsilon", 1e-5),
        "tied_embeddings": raw.get("tie_word_embeddings", True),
    }


_READERS = {
    "llama": _read_llama,
    "mistral": _read_mistral,
    "qwen2": _read_qwen2,
    "qwen3": _read_qwen3,
    "gpt2": _read_gpt2,
}

# What transformers assumes where Llama's default does not hold. Null is not absent here: it turns a window off.
_QWEN = {"sliding_window": 4096, "num_key_value_heads": 32, "max_position_embeddings": 32768}
_WHEN_ABSENT = {
    "mistral": {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
