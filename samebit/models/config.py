"""A model folder's config files, normalised once: each fact has several spellings there and one here."""

import logging
from pathlib import Path
from typing import Any

import msgspec

from samebit.base.errors import FatalError
from samebit.base.nulls import without_nulls
from samebit.base.spelling import nearest
from samebit.config.config_json import BadConfig, typed
from samebit.config.model_config import ModelConfig
from samebit.config.model_files import read_chat_template, read_json
from samebit.config.settings import DTYPE_ALIASES, Settings
from samebit.models import family_of
from samebit.models.architecture import keys_read_by, read_architecture
from samebit.models.multimodal import flat_overrides, language_model

_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_DTYPE_KEYS = "dtype", "torch_dtype"
# Trainers override these as a habit, and they have no bearing on a forward pass.
_IDLE_KEYS = {"bos_token_id", "pad_token_id", "use_cache", "attn_implementation", "attention_dropout"}
_log = logging.getLogger(__name__)


class _Generation(msgspec.Struct):
    """The keys of generation_config.json. config.json may have the first too."""

    eos_token_id: int | list[int] = []
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


def model_config_of(
    written: dict[str, Any], dtype: str = "auto", overrides: dict[str, Any] | None = None
) -> ModelConfig:
    """From the keys of a config.json alone, with no folder. Raises BadConfig."""
    text, overrides = language_model(written), flat_overrides(overrides or {})
    fields = read_architecture(text, overrides)
    if text is not written and isinstance(classes := written.get("architectures"), list) and classes:
        fields["class_name"] = str(classes[0])
    fields["dtype"] = _stored_dtype(text, overrides, fields["quantization_config"]) if dtype == "auto" else dtype
    return ModelConfig(
        **fields,
        folder="",
        overrides=_effective_overrides(overrides, text, fields["architecture"]),
        eos_token_ids=tuple(_eos_ids(_generation(text | overrides, "eos_token_id"))),
    )


def read_model_config(folder: Path, settings: Settings) -> ModelConfig:
    path, overrides = folder / "config.json", settings.json_model_override_args
    written = read_json(path)
    try:
        config = model_config_of(written, settings.dtype, overrides)
    except BadConfig as error:
        raise FatalError(f"{path}{', with its overrides,' if overrides else ''} {error}") from None
    generation = _read_generation_config(folder / "generation_config.json", settings)
    if (settings.context_length or 0) > config.max_positions:
        raise FatalError(
            f"--context-length {settings.context_length} is more than the model's {config.max_positions} positions; "
            + family_of(config).advice_on_length()
        )
    return msgspec.structs.replace(
        config,
        folder=str(folder),
        tokenizer_folder=str(folder),
        revisions={settings.model_path: settings.revision} if settings.revision else {},
        context_length=settings.context_length or config.context_length,
        eos_token_ids=tuple(sorted({*config.eos_token_ids, *_eos_ids(generation)})),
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


def _stored_dtype(written: dict[str, Any], overrides: dict[str, Any], quantization: dict[str, Any]) -> Any:
    """As in transformers, `dtype` wins over its older name."""
    given = ([str(config[key]) for key in _DTYPE_KEYS if config.get(key)] for config in (overrides, written))
    is_mxfp4 = quantization.get("quant_method") == "mxfp4"  # such configs name no dtype, and bfloat16 holds it exactly
    spelled = next(filter(None, given), ["bfloat16" if is_mxfp4 else "float32"])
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
