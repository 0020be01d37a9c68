"""What the commands' parsers share."""

import argparse
import contextlib
import re
from collections.abc import Callable
from typing import Any, NoReturn


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one line."""

    def __init__(self, **options: Any) -> None:
        # No abbreviations: one that works today could become ambiguous when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    @property
    def flags(self) -> list[str]:
        """All spellings of those that --help shows."""
        return [name for action in self._actions if action.help != argparse.SUPPRESS for name in action.option_strings]

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"samebit: error: {message} (see {self.prog} --help)\n")


def whole_number(lowest: int, highest: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and lowest <= int(text) <= highest):
            raise argparse.ArgumentTypeError(f"expected a whole number from {lowest} to {highest}, not {text!r}")
        return int(text)

    return parse


def number(lowest: float, highest: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if lowest <= float(text) <= highest:
                return float(text)
        raise argparse.ArgumentTypeError(f"expected a number from {lowest} to {highest}, not {text!r}")

    return parse


def server_url(text: str) -> str:
    """With or without its scheme, and the route that an OpenAI client would be given."""
    given = re.fullmatch(r"(https?://)?([^/\s]+\S*?)(?:/v1(?:/completions)?)?/?", text)
    if not given:
        raise argparse.ArgumentTypeError(f"expected a URL such as http://127.0.0.1:30000, not {text!r}")
    return (given[1] or "http://") + given[2]
