"""Names in messages: the one that was probably meant, and a list that stays short."""

import difflib
from collections.abc import Iterable, Sequence

_MOST_LISTED = 8


def nearest(name: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name, sorted(known), n=1)), None)


def listed(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_LISTED
    return ", ".join(name[:200] for name in names[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")
