"""The tokens on which a reply ends."""

import logging

from samebit.base.errors import InvalidRequest
from samebit.config.model_config import ModelConfig
from samebit.tokenizer_manager.chat.prompt import chat_prompt
from samebit.tokenizer_manager.chat_template import Conversation
from samebit.tokenizer_manager.tokenizer import Tokenizer

_SAID = "said0"
_log = logging.getLogger(__name__)


def eos_tokens(config: ModelConfig, tokenizer: Tokenizer) -> set[int]:
    named = {*config.eos_token_ids, tokenizer.eos_token_id, *tokenizer.vocabulary.turn_ends}
    return {token for token in named if token is not None and 0 <= token < config.vocab_size}


def warn_of_endless_turns(config: ModelConfig, tokenizer: Tokenizer) -> None:
    """A checkpoint that was tuned from a base model often keeps that one's EOS alone, and then talks past its turn."""
    eos, token = eos_tokens(config, tokenizer), _templates_turn_end(tokenizer)
    if token is not None and token not in eos:
        _log.warning(
            "the chat template ends a turn with %s, which is no EOS of this model, so a chat's reply goes on after it; "
            """to stop there, set --hf-overrides '{"eos_token_id": %s}'""",
            tokenizer.vocabulary.tokenizer.id_to_token(token),
            sorted({*eos, token}),
        )


def _templates_turn_end(tokenizer: Tokenizer) -> int | None:
    """The special token that the template writes after an answer, if it does."""
    messages = [{"role": "user", "content": "asked0"}, {"role": "assistant", "content": _SAID}]
    try:
        prompt = chat_prompt(tokenizer.chat_template, Conversation(messages=messages, add_generation_prompt=False))
    except InvalidRequest:  # there is none, or it needs a request's variables
        return None
    after = tokenizer.encode(prompt.partition(_SAID)[2].lstrip(), add_special_tokens=False, echo=False).tokens
    return after[0] if after and after[0] in tokenizer.vocabulary.special_but_markup else None
