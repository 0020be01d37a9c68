"""A model folder's config files, normalised once: each fact has several spellings there and one here."""

import logging
from pathlib import Path
from typing import Any, Literal

import msgspec

from samebit.base.errors import FatalError
from samebit.base.nulls import without_nulls
from samebit.base.spelling import nearest
from samebit.config.architectures import keys_read_by, read_architecture
from samebit.config.config_json import BadConfig, typed
from samebit.config.model_files import read_chat_template, read_json
from samebit.config.rope_config import Rope
from samebit.config.settings import DTYPE_ALIASES, Settings

_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_DTYPE_KEYS = "dtype", "torch_dtype"
# Trainers override these as a habit, and they have no bearing on a forward pass.
_IDLE_KEYS = {"bos_token_id", "pad_token_id", "use_cache", "attn_implementation", "attention_dropout"}
_log = logging.getLogger(__name__)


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
    qkv_bias: bool = False
    output_bias: bool = False  # of attention
    mlp_bias: bool = False
    head_norm: bool = False  # of queries and keys
    windows: tuple[int | None, ...] = ()  # per layer, how many positions a token sees; empty if all see all
    rope: Rope | None = None
    quantization_config: dict[str, Any] = {}  # as it is written. The weights are widened as they are loaded
    eos_token_ids: tuple[int, ...] = ()
    sampling_defaults: dict[str, int | float] = {}
    chat_template: str | None = None  # replaces the tokenizer's


class _Generation(msgspec.Struct):
    """The keys of generation_config.json. config.json may have the first too."""

    eos_token_id: int | list[int] = []
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


def read_model_config(folder: Path, settings: Settings) -> ModelConfig:
    path, overrides = folder / "config.json", settings.json_model_override_args
    written = read_json(path)
    try:
        fields = read_architecture(written, overrides)
        eos_ids = _eos_ids(_generation(written | overrides, "eos_token_id"))
    except BadConfig as error:
        raise FatalError(f"{path}{', with its overrides,' if overrides else ''} {error}") from None
    generation = _read_generation_config(folder / "generation_config.json", settings)
    if (settings.context_length or 0) > fields["max_positions"]:
        raise FatalError(
            f"--context-length {settings.context_length} is more than the model's {fields['max_positions']} positions; "
            "if its card gives a RoPE scaling for longer ones, pass that in --json-model-override-args"
        )
    fields["context_length"] = settings.context_length or fields["context_length"]
    return ModelConfig(
        **fields,
        folder=str(folder),
        tokenizer_folder=str(folder),
        revisions={settings.model_path: settings.revision} if settings.revision else {},
        overrides=_effective_overrides(overrides, written, fields["architecture"]),
        dtype=_stored_dtype(written, overrides) if settings.dtype == "auto" else settings.dtype,
        eos_token_ids=tuple(sorted({*eos_ids, *_eos_ids(generation)})),
        sampling_defaults=without_nulls({name: getattr(generation, name) for name in _SAMPLING_DEFAULTS}),
        chat_template=None if settings.chat_template is None else read_chat_template(settings.chat_template),
    )


def _effective_overrides(overrides: dict[str, Any], written: dict[str, Any], architecture: str) -> dict[str, Any]:
    """A key that is neither ours nor the file's is most likely misspelt, and would be dropped without a word."""
    read = {*keys_read_by(architecture), *_DTYPE_KEYS, "eos_token_id"}
    for key in sorted(overrides.keys() - read - _IDLE_KEYS - written.keys()):
        hint = f"; did you mean {meant}?" if (meant := nearest(key, read)) else ""
        raise FatalError(f"the overrides set {key!r}, which is no key of a {architecture} model's config.json{hint}")
    for key in sorted(overrides.keys() - read):
        _log.warning("the override of %s has no effect", key)
    return {key: value for key, value in overrides.items() if key in read}


def _stored_dtype(written: dict[str, Any], overrides: dict[str, Any]) -> Any:
    """As in transformers, `dtype` wins over its older name."""
    given = ([str(config[key]) for key in _DTYPE_KEYS if config.get(key)] for config in (overrides, written))
    spelled = next(filter(None, given), ["float32"])
    name, *others = (DTYPE_ALIASES.get(one, one) for one in (one.removeprefix("torch.") for one in spelled))
    if others and others != [name]:
        _log.warning("the model's config sets dtype to %s and torch_dtype to %s; the first counts", name, *others)
    return name if name in ("bfloat16", "float16") else "float32"


def _read_generation_config(path: Path, settings: Settings) -> _Generation:
    defaults = _SAMPLING_DEFAULTS if settings.sampling_defaults == "model" else ()
    try:
        return _generation(read_json(path) if path.exists() else {}, "eos_token_id", *defaults)
    except BadConfig as error:
        raise FatalError(f"{path} {error}") from None


def _generation(config: dict[str, Any], *keys: str) -> _Generation:
    return typed(without_nulls({key: config.get(key) for key in keys}), _Generation)


def _eos_ids(generation: _Generation) -> list[int]:
    ids = generation.eos_token_id
    return ids if isinstance(ids, list) else [ids]
