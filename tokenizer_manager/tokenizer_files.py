"""Loads a model's tokenizer and chat template from its folder."""

from pathlib import Path
from typing import Any

from samebit.base.errors import FatalError
from samebit.config.model_files import without_byte_order_marks
from samebit.tokenizer_manager.chat_template import ChatTemplate
from samebit.tokenizer_manager.tokenizer import Tokenizer


def auto_tokenizer(folder: str, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    with without_byte_order_marks(Path(folder)) as readable:
        return AutoTokenizer.from_pretrained(readable, trust_remote_code=trust_remote_code)


def load_tokenizer(folder: str, chat_template: str | None = None, trust_remote_code: bool = False) -> Tokenizer:
    """Through AutoTokenizer, which amends tokenizer.json from the other files, so that ids match the trainer's."""
    try:
        loaded = auto_tokenizer(folder, trust_remote_code)
        backend = loaded.backend_tokenizer
    except Exception as error:  # transformers and tokenizers raise every kind for a bad file
        cause = " ".join(str(error).split())[:200]
        if "trust_remote_code" in str(error):
            cause = "it has code of its own, which runs only with --trust-remote-code"
        raise FatalError(f"cannot load a tokenizer from {folder}: {cause}") from None
    if backend.get_vocab_size() <= len(loaded.added_tokens_decoder):
        raise FatalError(f"{folder} has no tokenizer files")  # transformers made up an empty one
    template = ChatTemplate(chat_template or loaded.chat_template, loaded.special_tokens_map)
    if chat_template and (fault := template.syntax_error()):
        raise FatalError(f"the chat template is not valid Jinja: {fault}")
    return Tokenizer(backend.to_str(), loaded.eos_token_id, template)
