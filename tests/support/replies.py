"""Chat replies read and held to their grammar without a server."""

import functools

import msgspec

from samebit.frontend.chat_markup.grammar import reply_grammar
from samebit.frontend.chat_markup.parser import ReplyParser
from samebit.scheduler.grammar.parser import compile_grammar, load_tokens

from support.toy_tokenizers import TOY, VOCAB_SIZE


def parsed(plan, pieces, split_thought=True):
    """The thought, the content and the calls."""
    parser = ReplyParser(plan, split_thought)
    for number, piece in enumerate(pieces, start=1):
        parser.feed(piece, last=number == len(pieces))
    assert not parser.undecided
    parts = parser.take()
    return "".join(parts.reasoning), "".join(parts.content), [(call.name, call.arguments) for call in parts.calls]


def cut(text, draw):
    cuts = sorted(draw.choices(range(len(text) + 1), k=draw.randrange(12)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def calls_of(choice):
    return [tuple(call["function"].values()) for call in choice["message"].get("tool_calls", [])]


_tokens = functools.cache(lambda: load_tokens(TOY.to_str(), VOCAB_SIZE))


def matcher_of(plan, answer=None):
    """Its tokens 0 to 255 are the bytes."""
    return compile_grammar(msgspec.json.encode(reply_grammar(plan, answer)).decode(), _tokens())


def allowed(matcher, texts):
    """Those of the texts that are a whole reply."""

    def is_whole(text):
        own = matcher.deep_copy()
        for byte in text.encode():
            if not own.compute_logit_bias()[byte]:
                assert not own.is_error(), own.get_error()
                return False
            own.consume_token(byte)
        return own.is_accepting()

    return [*filter(is_whole, texts)]
