"""From the keys of a config.json to its family, and to the fields of a ModelConfig that describe the arithmetic."""

import logging
import re
from typing import Any, get_args

import msgspec

from samebit.base.nulls import without_nulls
from samebit.config.config_json import BadConfig, agreed, require, typed
from samebit.config.rope_config import LOCAL_THETA, ROPE_KEYS
from samebit.models import FAMILIES
from samebit.models.family import Family

_log = logging.getLogger(__name__)

# Arithmetic that a config may ask for, and that is refused unless its family has the key. Each has its neutral values.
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
_NO_KEYS = {"rope", "window_rope"}  # fields that `Family.read_rope` sets
# The classes that a trainer wraps a model in. They say nothing about what is inside.
_WRAPPER = re.compile(r"PeftModel\w*|AutoModel\w*|OptimizedModule|\w*DataParallel|DeepSpeedEngine")
# A bare base model will do if its head is tied; if not, loading names the missing tensor.
_HEADS = re.compile("(forcausallm|lmheadmodel|doubleheadsmodel|model)?(withvaluehead)?$")
_BY_NAME = {
    spelling.replace("_", ""): name for name, family in FAMILIES.items() for spelling in (name, *family.other_names)
}


def read_architecture(written: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    config = without_nulls(written | overrides)
    class_name, (name, *others) = _families(config)
    quantization = _quantization(config)
    family = _read(FAMILIES[name], written, overrides)
    fields = _fields(family)
    for other in (FAMILIES[other] for other in others):
        if not (family.is_plain and other.is_plain) or _fields(_read(other, written, overrides)) != fields:
            raise BadConfig(f"sets architectures to {class_name} and model_type to {config['model_type']}; correct one")
    if fields["heads"] % fields["kv_heads"] or fields["head_size"] % 2 or not fields["head_size"]:
        raise BadConfig(
            f"has {fields['heads']} attention heads of size {fields['head_size']}, and {fields['kv_heads']} key-value "
            "heads; they must form whole groups and have an even size"
        )
    if fields["experts_per_token"] > fields["experts"]:
        raise BadConfig(f"sets num_experts_per_tok to {fields['experts_per_token']}, of {fields['experts']} experts")
    _warn_of_idle_keys(config, keys_read_by(name), "windows" in fields["details"])
    named = {"architecture": name, "class_name": class_name}
    return fields | named | {"family_keys": _as_json(family), "quantization_config": quantization}


def keys_read_by(name: str) -> set[str]:
    family, shared = FAMILIES[name], ("architectures", "model_type", "quantization_config", *_UNSUPPORTED, *ROPE_KEYS)
    local = [LOCAL_THETA] if getattr(family, "window_theta", None) else []
    return {*family.__struct_fields__, *family.aliases, *family.supported, *shared, *local} - _NO_KEYS


def _quantization(config: dict[str, Any]) -> dict[str, Any]:
    block = config.get("quantization_config", {})
    method = block.get("quant_method") if isinstance(block, dict) else block
    if block != {} and (method not in ("fp8", "mxfp4") or not isinstance(block, dict)):
        raise BadConfig(
            f"has a quantization_config whose quant_method is {method!r}; "
            "of quantized checkpoints, samebit has 'fp8' in blocks and 'mxfp4'"
        )
    return dict(block)


def _families(config: dict[str, Any]) -> tuple[str, list[str]]:
    """The class's name, and the architectures that it and model_type stand for."""
    classes = config.get("architectures") or []
    names = [str(name) for name in (classes if isinstance(classes, list) else [classes])[:1]]
    names = [name.removeprefix("FSDP") for name in names if not _WRAPPER.fullmatch(name)]
    names += [str(config["model_type"])] if config.get("model_type") else []
    if not names:
        raise BadConfig("has no 'architectures' and no 'model_type'")
    families = []
    for name in names:
        if not (family := _BY_NAME.get(_HEADS.sub("", name.lower()).replace("_", ""))):
            key = "model_type" if name == config.get("model_type") else "architectures"
            raise BadConfig(f"sets {key}: the architecture {name} is not supported; samebit has {', '.join(FAMILIES)}")
        families.append(family)
    return names[0], [*dict.fromkeys(families)]


def _read(kind: type[Family], written: dict[str, Any], overrides: dict[str, Any]) -> Family:
    written, overrides = _without_aliases(kind, written), _without_aliases(kind, overrides)
    config, own = written | overrides, {*kind.__struct_fields__, *kind.aliases}
    refused = {key: neutral for key, neutral in _UNSUPPORTED.items() if key not in own}
    for key, supported in {**refused, **kind.supported}.items():
        require(config, key, *supported)
    nullable = {field.name for field in msgspec.structs.fields(kind) if type(None) in get_args(field.type)}
    keys = {key: config[key] for key in config.keys() - _NO_KEYS if config[key] is not None or key in nullable}
    family = typed(keys, kind)
    family.read_rope(written, overrides)
    family.check()
    return family


def _without_aliases(kind: type[Family], config: dict[str, Any]) -> dict[str, Any]:
    aliased = {alias: key for alias, key in kind.aliases.items() if alias in config}
    return config | {key: agreed({key: config.get(key), alias: config[alias]}) for alias, key in aliased.items()}


def _fields(family: Family) -> dict[str, Any]:
    experts, experts_per_token = family.experts()
    return {
        **family.sizes(),
        "vocab_size": family.vocab_size,
        "tied_embeddings": family.tie_word_embeddings,
        "experts": experts,
        "experts_per_token": experts_per_token,
        "details": _as_json(family.details()),
    }


def _as_json(value: object) -> Any:
    """So that it is the same in every process that the config is sent to."""
    return msgspec.json.decode(msgspec.json.encode(value))


def _warn_of_idle_keys(config: dict[str, Any], read: set[str], has_windows: bool) -> None:
    """Published models have these, and transformers runs them without."""
    for key in ["scale_emb", "scale_depth", "sliding_window_pattern"]:
        if config.get(key) and key not in read:
            _log.warning("the model's config sets %s, which this architecture does not read, as in transformers", key)
    idle = ["dual_chunk_attention_config"]
    if not has_windows:
        idle.append("use_sliding_window" if "use_sliding_window" in read else "sliding_window")
    for key in filter(config.get, idle):
        _log.warning("the model's config sets %s, but as in transformers, every layer sees the whole context", key)
