"""Finds a model's files: in a folder, or on the Hugging Face Hub."""

import contextlib
import json
import logging
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samebit.base.errors import FatalError

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = {_INDEX, "generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model"}
_SMALL_FILES |= {"vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"}
_SMALL_FILES |= {"additional_chat_templates/tool_use.jinja"}
_HUB_TIMEOUT_SECONDS = 10
_log = logging.getLogger(__name__)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())  # given bytes, json detects a BOM and UTF-16
    except OSError as error:
        raise FatalError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise FatalError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise FatalError(f"{path} does not hold a JSON object")
    return value


def read_chat_template(file_or_template: str) -> str:
    if "{{" in file_or_template or "{%" in file_or_template:
        return file_or_template
    try:
        template = _read_text(Path(file_or_template).expanduser())
    except (OSError, UnicodeError) as error:
        raise FatalError(f"cannot read the chat template {file_or_template}: {error}") from None
    # A JSON file that holds a template would pass for one, with its quotes and escapes in every prompt.
    if "messages" not in template or re.match(r'\s*\{\s*"', template):
        raise FatalError(f"{file_or_template} is not a Jinja template that reads `messages`")
    return template


@contextlib.contextmanager
def without_byte_order_marks(folder: Path) -> Iterator[Path]:
    """The folder, or a stand-in for it. transformers refuses a mark in JSON, and puts a template's in every prompt."""
    texts = [folder / name for name in (*_SMALL_FILES, "config.json") if not name.endswith(".model")]
    marked = [path for path in texts if path.is_file() and json.detect_encoding(path.read_bytes()) != "utf-8"]
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory() as stand_in:
        for path in filter(Path.is_file, {*texts, *folder.iterdir()}):
            copy = Path(stand_in, path.relative_to(folder))
            copy.parent.mkdir(exist_ok=True)
            if path in marked:
                copy.write_text(_read_text(path), "utf-8")
            else:
                copy.symlink_to(path)
        yield Path(stand_in)


def _read_text(path: Path) -> str:
    return (data := path.read_bytes()).decode(json.detect_encoding(data))


def find_model(model_path: str, needs_weights: bool = False, with_code: bool = False) -> Path:
    """The model's folder. From the Hub this fetches all but the weights, so that a bad config fails early."""
    folder = Path(model_path).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if folder.exists() or model_path.startswith((".", "/", "~")):
        raise FatalError(f"{model_path} is not a folder; give a model's folder or its Hub name")
    return _find_on_hub(model_path, needs_weights, with_code)


def fetch_weights(model_path: str, folder: Path) -> None:
    for path in weight_files(folder):
        if path.is_file():
            continue
        if Path(model_path).expanduser().is_dir():
            raise FatalError(f"{model_path} has no {path.name}; samebit reads weights from safetensors files")
        _log.info("downloading %s", path.name)  # the Hub's own progress bar shows only on a terminal
        _download(model_path, str(path.relative_to(folder)), revision=folder.name)


def weight_files(folder: Path) -> list[Path]:
    """The files that the checkpoint consists of, whether or not they exist. Like transformers, one file wins."""
    if (folder / _WEIGHTS).exists() or not (folder / _INDEX).exists():
        return [folder / _WEIGHTS]
    shards = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise FatalError(f"{folder / _INDEX} has no weight_map")
    return sorted({folder / str(name) for name in shards.values()})


# The Hub's client, its HTTP library and the disk each have errors of their own, hence the broad catches below.
def _find_on_hub(name: str, needs_weights: bool, with_code: bool) -> Path:
    import huggingface_hub

    try:
        listing = huggingface_hub.model_info(name, timeout=_HUB_TIMEOUT_SECONDS).siblings or []
    except Exception as error:
        if cached := _cached_copy(name, needs_weights):
            _log.warning("using the cached copy of %s (%s)", name, _first_line(error))
            return cached
        raise FatalError(
            f"{name!r} is not a folder, nor a model that could be found on the Hugging Face Hub ({_first_line(error)})"
        ) from None
    folder = _download(name, "config.json").parent
    for file in sorted(entry.rfilename for entry in listing):
        if file in _SMALL_FILES or (with_code and file.endswith(".py")):
            _download(name, file, revision=folder.name)  # the folder is named after its commit
    return folder


def _cached_copy(name: str, needs_weights: bool) -> Path | None:
    """Weights are fetched last, so a copy without them may also lack a small file, such as the one with the EOS ids."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json")
    except ValueError:  # not even a valid name
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    return folder if not needs_weights or all(path.is_file() for path in weight_files(folder)) else None


def _download(name: str, file: str, revision: str | None = None) -> Path:
    """File by file, since snapshot_download draws its progress bar also into a log that is no terminal."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.GatedRepoError:
        raise FatalError(f"{name} is gated: accept its terms on huggingface.co and set HF_TOKEN") from None
    except Exception as error:
        raise FatalError(f"cannot fetch {file} of {name} ({_first_line(error)})") from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
