"""What a request says that its output must look like."""

import json
from typing import Any, Literal

import msgspec

# Room to indent, but an end to it: a model that is unsure what to write would otherwise write blanks for ever.
DEFAULT_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,24}"


class Format(msgspec.Struct, frozen=True):
    """A set of texts. `field` is where the client described it, for errors."""

    kind: Literal["json", "regex", "choice", "grammar", "tagged", "keywords"]
    source: Any  # a schema or its JSON text; a pattern; a list of strings; GBNF or Lark; a schema and tags; a schema
    field: str
    whitespace: str | None = DEFAULT_WHITESPACE  # a pattern for what may stand between the parts of JSON


class Grammar(msgspec.Struct, frozen=True):
    """A reply's grammar. `outline` is Lark, in which `@name` stands for one of the `parts`."""

    parts: dict[str, Format]
    outline: str = "start: @answer"

    @property
    def field(self) -> str:
        return next(iter(self.parts.values())).field

    @property
    def size(self) -> int:
        return len(self.outline) + sum(len(msgspec.json.encode(part)) for part in self.parts.values())


def param_of(field: str) -> str:
    return field.partition(".")[0]


def lark_text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
