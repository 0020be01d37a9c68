"""Brings a reply's parser to where it stood when the reply was cut."""

from collections.abc import Iterable

from samebit.base.errors import InvalidRequest
from samebit.base.generation import RESUME_FIELD
from samebit.frontend.chat_markup.parser import ReplyParser
from samebit.text.vocabulary import Vocabulary
from samebit.tokenizer_manager.stream import Choice

_CONTEXT = 8  # of the prompt's last tokens, for decoding
_PIECE = 1024  # characters. The reader copies what is left of its text at each mark


def resume_parsers(parsers: Iterable[ReplyParser], choice: Choice, vocabulary: Vocabulary) -> None:
    """They are those of the choice and its siblings. What they sort now is dropped, since the client has it.

    Text that they cannot sort yet is refused: a reply that ended there gave it out as plain text.
    """
    text = _text_so_far(choice, vocabulary)
    for parser in parsers:
        for start in range(0, len(text), _PIECE):
            parser.feed(text[start : start + _PIECE], last=False)
        if parser.undecided:
            raise InvalidRequest(
                f"{RESUME_FIELD} ends inside a tool call, in what may become a tag, or in the blanks before one, so "
                "the message cannot go on exactly. Resume from the end of a streamed event that has no finish reason, "
                "or send prompt_token_ids to /v1/completions",
                RESUME_FIELD,
            )
        parser.take()


def _text_so_far(choice: Choice, vocabulary: Vocabulary) -> str:
    params = choice.params
    context = () if params.starts_text else choice.prompt.tokens[-_CONTEXT:]
    decoder = vocabulary.decoder(params.skip_special_tokens, context, params.keep_markup)
    return "".join(piece for token in choice.resumed for piece in decoder.feed(token))
