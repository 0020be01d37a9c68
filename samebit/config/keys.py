"""The server's keys. They are no part of its settings, which are shown to clients and sent to the children."""

import hashlib
import hmac
from dataclasses import dataclass, field


class Key:
    """An API key, kept as a digest, so that no log can show it and no comparison can depend on its length."""

    def __init__(self, text: str) -> None:
        self._digest = _digest(text)

    def matches(self, text: str) -> bool:
        return hmac.compare_digest(self._digest, _digest(text))


@dataclass(frozen=True)
class Keys:
    """The API key, the admin key and the ring's secret. Each may be unset."""

    api: Key | None = None
    admin: Key | None = None
    ring: str | None = field(default=None, repr=False)


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.strip().encode(errors="surrogateescape")).digest()  # a secret's file ends in a newline
