"""Which weights made which tokens."""

from collections.abc import Iterable
from operator import attrgetter

import msgspec

from samebit.base.errors import InvalidRequest

_LONGEST = 256  # it goes out with every event
_origin = attrgetter("version", "stale_kv", "weights_digest")


class VersionRange(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Output tokens [start, end) of one choice. Responses have it in just this shape."""

    version: str
    start: int
    end: int
    stale_kv: bool = False  # they attended to keys and values that earlier weights had computed
    weights_digest: str = ""  # as in the fingerprint


def joined(ranges: Iterable[VersionRange]) -> tuple[VersionRange, ...]:
    """Consecutive ranges, with like neighbours as one."""
    parts: list[VersionRange] = []
    for part in ranges:
        if parts and _origin(parts[-1]) == _origin(part):
            part = VersionRange(part.version, parts.pop().start, part.end, part.stale_kv, part.weights_digest)
        parts.append(part)
    return tuple(parts)


def checked_version(version: object) -> str:
    """Trainers often pass the number of their step."""
    text = str(version)
    if not (0 < len(text) <= _LONGEST and text.isprintable()):
        raise InvalidRequest(f"a weight version must be 1 to {_LONGEST} printable characters", "weight_version")
    return text
