"""Text that arrives in pieces, read as if it were all there.

Each way of reading is a generator that yields whenever it needs more, so where the text was cut cannot matter.
"""

import re
from collections.abc import Callable, Generator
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

    def after_object(self, position: int) -> Reading[int | None]:
        """Where the braces that open at `position` close, or None if they never do."""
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

    def copy_until(self, tag: str, keep: Callable[[str], None]) -> Reading[int | None]:
        """Hands text to `keep` up to the tag and the newlines before it. Returns where the tag is, if it comes."""
        candidate = re.compile(f"[\n{re.escape(tag[0])}]")
        while (yield from self.reaches(0)):
            found = candidate.search(self.text)
            keep(self.take(found.start() if found else len(self.text)))
            if found:
                position = yield from self.after_any("\n")
                if (yield from self.has(tag, position)):
                    return position
                keep(self.take(position or 1))
        return None

    def copy_rest(self, keep: Callable[[str], None]) -> Reading[None]:
        while (yield from self.reaches(0)):
            keep(self.take(len(self.text)))
