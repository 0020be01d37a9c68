"""The language model's part of a multimodal config.json."""

from typing import Any

import msgspec

from samebit.base.nulls import without_nulls
from samebit.config.config_json import BadConfig
from samebit.models import FAMILIES

_TIED = "tie_word_embeddings"
_OF_THE_WHOLE = "dtype", "torch_dtype", "quantization_config", "eos_token_id"
# Only these are known to run their language model on text as it would run alone.
_WRAPPERS = {
    wrapper: name
    for name, family in FAMILIES.items()
    for wrapper in vars(family).get("wrappers", ())  # not those that it inherits
}


def language_model(written: dict[str, Any]) -> dict[str, Any]:
    """As that model's own config.json. A config without a `text_config` is one already."""
    if written.get("text_config") is None:
        return written
    if (wrapper := str(written.get("model_type"))) not in _WRAPPERS:
        raise BadConfig(
            f"sets model_type: the architecture {wrapper} is not supported; "
            f"of multimodal ones, samebit has the language models of {', '.join(_WRAPPERS)}"
        )
    text, whole = _text_config(written), without_nulls(written)
    name = str(text.get("model_type") or _WRAPPERS[wrapper])
    return (
        dict(FAMILIES[name].wrapped_defaults if name in FAMILIES else {})
        | text
        | {key: whole[key] for key in _OF_THE_WHOLE if key in whole}
        | {"model_type": name, "architectures": None, _TIED: whole.get(_TIED) or _is_tied_inside(text, name)}
    )


def flat_overrides(overrides: dict[str, Any]) -> dict[str, Any]:
    """They may be in a `text_config` or not, and are for the language model either way."""
    return {key: value for key, value in overrides.items() if key != "text_config"} | _text_config(overrides)


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(text := config.get("text_config") or {}, dict):
        raise BadConfig(f"sets text_config to {text!r}, which is not a JSON object")
    return text


def _is_tied_inside(text: dict[str, Any], name: str) -> Any:
    """Older configs say so there, or leave it to the family's default.

    Some wrappers of transformers 5 default to a tied head, but their published checkpoints have one of their own.
    """
    fields = msgspec.structs.fields(FAMILIES[name]) if name in FAMILIES else ()
    return text.get(_TIED, any(field.default for field in fields if field.name == _TIED))
