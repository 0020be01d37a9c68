"""Finds a model's files: in a folder, or on the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

from samebit._errors import StartupError

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())  # given bytes, json detects a BOM and UTF-16
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return value


def find_model(model_path: str) -> Path:
    """The model's folder. From the Hub this fetches all but the weights, so that a bad config fails early."""
    folder = Path(model_path).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if folder.exists() or model_path.startswith((".", "/", "~")):
        raise StartupError(f"{model_path} is not a folder; --model-path takes a model's folder or its Hub name")
    return _download(model_path, _SMALL_FILES)


def fetch_weights(model_path: str, folder: Path) -> None:
    if not Path(model_path).expanduser().is_dir():
        _download(model_path, [path.name for path in weight_files(folder)], revision=folder.name)
    for path in weight_files(folder):
        if not path.is_file():
            raise StartupError(f"{model_path} has no {path.name}; samebit reads weights from safetensors files")


def weight_files(folder: Path) -> list[Path]:
    """The files that the checkpoint consists of, whether or not they exist. Like transformers, one file wins."""
    if (folder / _WEIGHTS).exists() or not (folder / _INDEX).exists():
        return [folder / _WEIGHTS]
    shards = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise StartupError(f"{folder / _INDEX} has no weight_map")
    return sorted({folder / str(name) for name in shards.values()})


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except errors.GatedRepoError:
        raise StartupError(f"{name} is gated: accept its terms on huggingface.co and set HF_TOKEN") from None
    except Exception as error:  # the Hub's client, its HTTP library and the disk each have errors of their own
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"{name!r} is not a folder, nor a model that could be fetched from the Hugging Face Hub ({cause})"
        ) from None
