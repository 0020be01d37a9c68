"""Loads a model's tokenizer and chat template from its folder."""

from pathlib import Path
from typing import Any

from samebit.base.errors import FatalError
from samebit.config.model_files import PROCESSOR_FILES, read_json, without_byte_order_marks
from samebit.models import tokenizer_class_of
from samebit.tokenizer_manager.chat_template import ChatTemplate
from samebit.tokenizer_manager.tokenizer import Tokenizer

# What transformers' tokenizer classes assume where tokenizer_config.json is silent, as GPT-2's is.
_SPECIAL_TOKENS = {
    "gpt2": dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
    "llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "qwen2": dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>"),
}
_NO_FILES = "it has no tokenizer.json or tokenizer.model; give the base model's as --tokenizer-path"


def auto_tokenizer(folder: str, trust_remote_code: bool) -> Any:
    """transformers' tokenizer, with the ids of tokenizer.json if there is one.

    AutoTokenizer's classes rebuild that file by their own rules, which may not be the file's, and vary by version.
    For Mistral it turns to mistral-common, if that is installed, which has no backend that we could serve.
    """
    import transformers

    model, own = (_json_if_any(Path(folder, name)) for name in ("config.json", "tokenizer_config.json"))
    model_type, class_name = str(model.get("model_type")), own.get("tokenizer_class") or ""
    kind = (class_name or tokenizer_class_of(model_type)).lower().partition("tokenizer")[0]
    runs_own_code = "auto_map" in own and (trust_remote_code or not hasattr(transformers, class_name))
    with without_byte_order_marks(Path(folder)) as readable:
        if not runs_own_code and (readable / "tokenizer.json").exists():
            return _with_special_tokens(transformers.TokenizersBackend.from_pretrained(readable), kind)
        if not runs_own_code and kind == "llama":
            # `legacy` puts a space after each special token. Where it is unset, transformers does so for Mistral.
            return transformers.LlamaTokenizer.from_pretrained(
                readable, legacy=own.get("legacy", model_type != "llama")
            )
        # A blank config, since transformers reads config.json more strictly, and without the overrides.
        config = transformers.AutoConfig.for_model(kind) if kind in _SPECIAL_TOKENS else None
        return transformers.AutoTokenizer.from_pretrained(readable, config=config, trust_remote_code=trust_remote_code)


def _with_special_tokens(tokenizer: Any, kind: str) -> Any:
    for name, token in _SPECIAL_TOKENS.get(kind, {}).items():
        if name not in tokenizer.init_kwargs and tokenizer.backend_tokenizer.token_to_id(token) is not None:
            tokenizer.add_special_tokens({name: token})
    return tokenizer


def _json_if_any(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _processors_template(folder: Path) -> str | None:
    """A multimodal checkpoint may keep its template with its processor alone."""
    found = (_json_if_any(folder / name).get("chat_template") for name in PROCESSOR_FILES)
    return next((source for source in found if isinstance(source, str)), None)


def load_tokenizer(folder: str, chat_template: str | None = None, trust_remote_code: bool = False) -> Tokenizer:
    try:
        loaded = auto_tokenizer(folder, trust_remote_code)
        backend = loaded.backend_tokenizer
    except Exception as error:  # transformers and tokenizers raise every kind for a bad file
        cause = " ".join(str(error).split())[:200]
        if "trust_remote_code" in str(error):
            cause = "it has code of its own, which runs only with --trust-remote-code"
        elif not any(any(Path(folder).glob(pattern)) for pattern in ("tokenizer.*", "vocab.*", "*.model")):
            cause = _NO_FILES
        raise FatalError(f"cannot load a tokenizer from {folder}: {cause}") from None
    if backend.get_vocab_size() <= len(loaded.added_tokens_decoder):
        raise FatalError(f"cannot load a tokenizer from {folder}: {_NO_FILES}")  # transformers made up an empty one
    template = ChatTemplate(
        chat_template or loaded.chat_template or _processors_template(Path(folder)), loaded.special_tokens_map
    )
    if chat_template and (fault := template.syntax_error()):
        raise FatalError(f"the chat template is not valid Jinja: {fault}")
    return Tokenizer(backend.to_str(), loaded.eos_token_id, template)
