"""What a request says that its output must look like, and the llguidance grammar for that."""

import json
from typing import Any, Literal

import msgspec
from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from samebit.base.errors import InvalidRequest
from samebit.config.limits import Limits

# Room to indent, but an end to it: a model that is unsure what to write would otherwise write blanks for ever.
DEFAULT_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,24}"
# Every token whose text fits is allowed. Otherwise llguidance would spell fixed text in one way of its own choosing.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_LONGEST_REASON = 600


class Format(msgspec.Struct, frozen=True):
    """A set of texts. `field` is where the client described it, for errors."""

    kind: Literal["json", "regex", "choice", "grammar"]
    source: Any  # a schema or its JSON text; a pattern; a list of strings; GBNF or Lark
    field: str
    whitespace: str | None = DEFAULT_WHITESPACE  # a pattern for what may stand between the parts of JSON


class Grammar(msgspec.Struct, frozen=True):
    """A reply's grammar. `outline` is Lark, in which `@name` stands for one of the `parts`."""

    parts: dict[str, Format]
    outline: str = "start: @answer"

    def checked(self, limits: Limits) -> str:
        """In llguidance's JSON form. To be called in a DeepStackPool."""
        field = next(iter(self.parts.values())).field
        size = len(self.outline) + sum(len(msgspec.json.encode(part)) for part in self.parts.values())
        limits.check("max_grammar_bytes", size, f"the size of {field} in bytes", field.partition(".")[0])
        parts = {name: {"name": name} | _definition(part) for name, part in self.parts.items()}
        whole = json.dumps({"grammars": [{"lark_grammar": _OPTIONS + self.outline}, *parts.values()]})
        if not (error := LLMatcher.validate_grammar(whole)):
            return whole
        for name, part in self.parts.items():
            if own_error := LLMatcher.validate_grammar(json.dumps({"grammars": [parts[name]]})):
                raise _invalid(part.field, own_error)
        raise _invalid(field, error)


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
    except Exception as error:  # the GBNF reader has no error type of its own
        raise _invalid(part.field, str(error) or type(error).__name__) from None


def lark_text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _schema(part: Format) -> dict[str, Any]:
    schema = json.loads(part.source) if isinstance(part.source, str) else part.source
    if not isinstance(schema, dict):
        raise TypeError("a JSON schema must be an object")
    spacing = {"whitespace_pattern": part.whitespace} if part.whitespace else {"whitespace_flexible": False}
    return {"x-guidance": spacing} | schema


def _invalid(field: str, reason: str) -> InvalidRequest:
    return InvalidRequest(
        f"{field} is not a grammar or schema that can be enforced: {reason.strip()[:_LONGEST_REASON]}",
        field.partition(".")[0],
    )
