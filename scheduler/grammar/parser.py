"""llguidance's parser for a Grammar: compiling it, and moving it on by a token. This runs in the workers."""

import contextlib
import json
import re
import time
from collections.abc import Iterator
from typing import Any

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from samebit.base.errors import InvalidRequest
from samebit.base.faults import is_panic
from samebit.base.generation import RESUME_FIELD
from samebit.protocol.grammar import Format, Grammar, lark_text, param_of
from samebit.scheduler.grammar.interface import Mask
from samebit.scheduler.grammar.keyword_arguments import keyword_arguments
from samebit.scheduler.grammar.tagged_arguments import tagged_arguments
from samebit.text.markup.call_format import ArgumentTags
from samebit.text.vocabulary import Vocabulary

# Every token whose text fits is allowed. Otherwise llguidance would spell fixed text in one way of its own choosing.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_LONGEST_REASON = 600
_NOT_ALLOWED = re.compile("doesn't satisfy the grammar|stopped in consume_token; no error")  # or it is complete
_PANIC = "llguidance has a fault of its own on it; write it in another way"


@contextlib.contextmanager
def _refusing_on_panic() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if is_panic(error):
            raise InvalidRequest(f"the grammar cannot be followed: {_PANIC}") from None
        raise


def load_tokens(tokenizer_json: str, vocab_size: int) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Spellings(tokenizer_json, vocab_size)))


@_refusing_on_panic()
def compile_grammar(text: str, tokens: LLTokenizer) -> LLMatcher:
    """Raises InvalidRequest, with the part that is at fault."""
    grammar = msgspec.json.decode(text, type=Grammar)
    parts = {name: {"name": name} | _definition(part) for name, part in grammar.parts.items()}
    whole = json.dumps({"grammars": [{"lark_grammar": _OPTIONS + grammar.outline}, *parts.values()]})
    parser = LLMatcher(tokens, whole, log_level=0, limits=LLParserLimits(verbose_errors=False))
    if parser.is_error():
        for name, part in grammar.parts.items():
            if error := LLMatcher.validate_grammar(json.dumps({"grammars": [parts[name]]})):
                raise _invalid(part.field, error)
        if error := LLMatcher.validate_grammar(whole):
            raise _invalid(grammar.field, error)
    return parser


@_refusing_on_panic()
def consume(parser: LLMatcher, token: int) -> None:
    """Raises InvalidRequest. A token that was drawn is always allowed, so any other came with the request."""
    if not (parser.is_error() or parser.consume_token(token)) and _NOT_ALLOWED.search(parser.get_error()):
        raise InvalidRequest(f"{RESUME_FIELD} has the token {token} where the grammar does not allow it", RESUME_FIELD)


@_refusing_on_panic()
def next_mask(parser: LLMatcher, token: int | None = None) -> Mask:
    """After the token, or at the start. Raises InvalidRequest."""
    began = time.process_time()
    if token is not None:
        consume(parser, token)
    bits, may_end = parser.compute_bitmask(), parser.is_accepting()
    if error := parser.get_error():
        raise InvalidRequest(f"the grammar cannot be followed: {_reason(error).splitlines()[0]}")
    return Mask(bits, may_end, time.process_time() - began)


def _definition(part: Format) -> dict[str, Any]:
    try:
        match part.kind:
            case "json":
                return {"json_schema": _schema(part)}
            case "regex":
                return {"lark_grammar": f"start: /{regex_to_lark(part.source, use_ascii='d')}/"}
            case "choice" if not part.source:
                raise ValueError("there is nothing to choose from")
            case "choice":
                return {"lark_grammar": "start: TEXT\nTEXT: " + " | ".join(lark_text(text) for text in part.source)}
            case "grammar":
                return {"lark_grammar": any_to_lark(part.source)}
            case "tagged":
                schema, tags = _checked_schema(part, part.source[0]), msgspec.convert(part.source[1], ArgumentTags)
                return {"lark_grammar": tagged_arguments(schema, tags)}
            case "keywords":
                return {"lark_grammar": keyword_arguments(_checked_schema(part, part.source))}
    except MemoryError:
        raise
    except Exception as error:  # the GBNF reader has no error type of its own
        raise _invalid(part.field, str(error) or type(error).__name__) from None


def _schema(part: Format) -> dict[str, Any]:
    schema = json.loads(part.source) if isinstance(part.source, str) else part.source
    if not isinstance(schema, dict):
        raise TypeError("a JSON schema must be an object")
    spacing = {"whitespace_pattern": part.whitespace} if part.whitespace else {"whitespace_flexible": False}
    return {"x-guidance": spacing} | schema


def _checked_schema(part: Format, source: Any) -> dict[str, Any]:
    """For arguments that are no JSON object. It refuses every schema that is refused for one."""
    schema = _schema(msgspec.structs.replace(part, source=source))
    if error := LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]})):
        raise ValueError(error)
    return schema


def _invalid(field: str, error: str) -> InvalidRequest:
    return InvalidRequest(f"{field} is not a grammar or schema that can be enforced: {_reason(error)}", param_of(field))


def _reason(error: str) -> str:
    """llguidance catches some of its panics, and gives them out as errors that mean nothing to a client."""
    reason = _PANIC if error.startswith("panic") else error.strip()[:_LONGEST_REASON]
    return re.sub(
        r"; (either )?increase limits\..*", "; the grammar is too complex", reason
    )  # its advice is for those who call it


class _Spellings:
    """The detokenizer's own table, as llguidance reads one, so that a grammar sees just the text that a client gets."""

    bos_token_id = None

    def __init__(self, tokenizer_json: str, vocab_size: int) -> None:
        vocabulary = Vocabulary(tokenizer_json)
        # End tokens differ from request to request, so llguidance gets one that lies outside the vocabulary.
        self.eos_token_id = vocab_size
        self.tokens = [*map(vocabulary.spelling, range(vocab_size)), b"<end of the grammar>"]
        self.special_token_ids = [*(token for token in vocabulary.special_but_markup if token < vocab_size), vocab_size]

    def __call__(self, text: bytes) -> list[int]:
        """llguidance tokenizes only to force tokens, which our grammars turn off."""
        return []
