"""Text that arrives in pieces, read as if it were all there.

Each way of reading is a generator that yields whenever it needs more, so where the text was cut cannot matter.
"""

import re
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TypeVar

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]

SPACE = " \t\r\n"
_JSON_MARK = re.compile(r'[{}"\\]')


class Reader:
    """A buffer of text, for a parser that waits until enough has come.

    Positions count from the start of `text`, which is what has not been taken yet.
    """

    def __init__(self) -> None:
        self.text = ""
        self.ended = False
        self.stop = ""  # the stop string that ended it

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def reaches(self, position: int) -> Reading[bool]:
        while position >= len(self.text) and not self.ended:
            yield
        return position < len(self.text)

    def after_any(self, characters: str, position: int = 0) -> Reading[int]:
        while (yield from self.reaches(position)) and self.text[position] in characters:
            position += 1
        return position

    def has(self, literal: str, position: int) -> Reading[bool]:
        for at, character in enumerate(literal, start=position):
            if not ((yield from self.reaches(at)) and self.text[at] == character):
                return False
        return True

    def which(self, literals: Iterable[str], position: int) -> Reading[str | None]:
        """The first of the literals that stands there."""
        for literal in literals:
            if (yield from self.has(literal, position)):
                return literal
        return None

    def after(self, literals: Iterable[str], position: int) -> Reading[int | None]:
        """Where the literals end, if they come next. Blanks do not count."""
        for word in (word for literal in literals for word in literal.split()):
            position = yield from self.after_any(SPACE, position)
            if not (yield from self.has(word, position)):
                return None
            position += len(word)
        return position

    def after_object(self, position: int) -> Reading[int | None]:
        """Where the braces that open at `position` close, or None if there are no such braces."""
        if not (yield from self.has("{", position)):
            return None
        depth, in_string = 0, False
        while (yield from self.reaches(position)):
            mark = _JSON_MARK.search(self.text, position)
            position = mark.end() if mark else len(self.text)
            match mark and mark[0]:
                case "\\" if in_string:
                    position += 1
                case '"':
                    in_string = not in_string
                case "{" | "}" as brace if not in_string:
                    depth += 1 if brace == "{" else -1
                    if depth == 0:
                        return position
        return None

    def find(self, literal: str, position: int) -> Reading[int | None]:
        while (found := self.text.find(literal, position)) < 0 and not self.ended:
            position = max(position, len(self.text) - len(literal) + 1)
            yield
        return found if found >= 0 else None

    def copy_until(
        self, tags: Sequence[str], keep: Callable[[str], None], blanks: str = "\n"
    ) -> Reading[tuple[int, str] | None]:
        """Hands text to `keep` up to a tag and the `blanks` before it. Returns where the tag is, and which."""
        candidate = re.compile(f"[{re.escape(blanks + ''.join(tag[0] for tag in tags))}]")
        while (yield from self.reaches(0)):
            found = candidate.search(self.text)
            keep(self.take(found.start() if found else len(self.text)))
            if found:
                position = yield from self.after_any(blanks)
                if tag := (yield from self.which(tags, position)):
                    return position, tag
                keep(self.take(position or 1))
        return None

    def copy_rest(self, keep: Callable[[str], None]) -> Reading[None]:
        while (yield from self.reaches(0)):
            keep(self.take(len(self.text)))
