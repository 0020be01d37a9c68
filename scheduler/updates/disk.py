"""A whole checkpoint as an update."""

import contextlib
from pathlib import Path

from msgspec.structs import replace

from samebit.base.errors import InvalidRequest
from samebit.config.model_config import ModelConfig, read_model_config
from samebit.config.model_files import fetch_weights, find_model
from samebit.config.rope_config import Rope
from samebit.config.settings import Settings
from samebit.scheduler.updates.staging import Staging
from samebit.scheduler.weights.checkpoint import FolderCheckpoint
from samebit.scheduler.weights.parameters import Layout

# These have no bearing on the logits, and stay as the server started.
_MAY_DIFFER = {"folder", "class_name", "dtype", "context_length", "max_positions", "tied_embeddings"}
_MAY_DIFFER |= {"eos_token_ids", "sampling_defaults", "chat_template", "tokenizer_folder", "revisions", "overrides"}


def read_checkpoint(model_path: str, layout: Layout) -> Staging:
    try:
        folder = find_model(model_path, needs_weights=True, revision=layout.config.revisions.get(model_path))
        if (folder / "config.json").exists():
            _check_same_model(folder, layout.config)
        fetch_weights(model_path, folder)
    except (OSError, ValueError, RuntimeError) as error:  # pathlib has each of these for some path that makes no sense
        raise InvalidRequest(str(error)) from None
    staging = Staging(layout)
    with contextlib.closing(FolderCheckpoint(folder)) as checkpoint:
        for name, shape in layout.shapes.items():
            spellings = [name, *(alias for alias, meant in layout.aliases.items() if meant == name)]
            stored = [spelling for spelling in spellings if spelling in checkpoint] or [name]
            staging.add((spelling, checkpoint.take(spelling, *shape)) for spelling in stored)
        checkpoint.finish()
    return staging


def _check_same_model(folder: Path, served: ModelConfig) -> None:
    """Tensors of the right shapes are not enough: with another RoPE, say, they are another model."""
    other = read_model_config(folder, Settings(model_path=str(folder), json_model_override_args=served.overrides))
    for name in ModelConfig.__struct_fields__:
        if name not in _MAY_DIFFER and _effective(getattr(other, name)) != _effective(getattr(served, name)):
            raise InvalidRequest(
                f"{folder / 'config.json'} describes another model: its {name} is {getattr(other, name)}, "
                f"and the server's is {getattr(served, name)}"
            )


def _effective(value: object) -> object:
    """Every RoPE has the trained length, but it moves the angles of only two kinds."""
    if isinstance(value, Rope) and value.rope_type not in ("llama3", "yarn"):
        return replace(value, original_max_position_embeddings=1)
    return value
