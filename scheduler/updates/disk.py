"""A whole checkpoint as an update."""

import contextlib
from pathlib import Path

from samebit.base.errors import InvalidRequest
from samebit.config.logit_config import logit_config
from samebit.config.model_config import ModelConfig
from samebit.config.model_files import fetch_weights, find_model
from samebit.config.settings import Settings
from samebit.models.config import read_model_config
from samebit.scheduler.updates.staging import Staging
from samebit.weights.checkpoint import FolderCheckpoint
from samebit.weights.parameters import Layout
from samebit.weights.quantization import Quantization


def read_checkpoint(model_path: str, layout: Layout) -> Staging:
    try:
        folder = find_model(model_path, needs_weights=True, revision=layout.config.revisions.get(model_path))
        config = _same_model(folder, layout.config) if (folder / "config.json").exists() else layout.config
        fetch_weights(model_path, folder)
    except (OSError, ValueError, RuntimeError) as error:  # pathlib has each of these for some path that makes no sense
        raise InvalidRequest(str(error)) from None
    staging = Staging(layout)
    quantization = Quantization(config.quantization_config, layout.config.dtype)
    with contextlib.closing(FolderCheckpoint(folder, layout.spellings, quantization)) as checkpoint:
        for name, shape in layout.shapes.items():
            names = [name, *(alias for alias, meant in layout.aliases.items() if meant == name)]
            for present in [one for one in names if one in checkpoint] or [name]:
                tensor = checkpoint.take(present, *shape)
                staging.put(checkpoint.stored_names[present], present, tensor)
        checkpoint.finish()
    staging.hasher.hashes()  # here, where no step has to wait for them
    return staging


def _same_model(folder: Path, served: ModelConfig) -> ModelConfig:
    """The folder's config. Tensors of the right shapes are not enough: with another RoPE, they are another model."""
    other = read_model_config(folder, Settings(model_path=str(folder), json_model_override_args=served.overrides))
    ours, theirs = logit_config(served), logit_config(other)
    for name in ours | theirs:
        if theirs.get(name) != ours.get(name):
            raise InvalidRequest(
                f"{folder / 'config.json'} describes another model: its {name} is {theirs.get(name, 'the default')}, "
                f"and the server's is {ours.get(name, 'the default')}"
            )
    return other
