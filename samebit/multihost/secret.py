"""The shared secret, as keys for ZeroMQ's CURVE: links are encrypted, and both ends prove that they have it."""

import hashlib
import hmac
from typing import Any

import zmq
from zmq.auth.asyncio import AsyncioAuthenticator
from zmq.utils import z85


class RingSecret:
    """The CURVE keys that come from --ring-secret."""

    def __init__(self, text: str) -> None:
        # Whoever records a handshake can try guesses against it, so each guess is made slow.
        keys = hashlib.scrypt(text.strip().encode(errors="surrogateescape"), salt=b"samebit ring", n=2**14, r=8, p=1)
        self._server, self._client = z85.encode(keys[:32]), z85.encode(keys[32:])

    def guard(self, inbox: zmq.Socket[Any]) -> AsyncioAuthenticator:
        """Without the authenticator that this starts, CURVE would take any client's key."""
        authenticator = AsyncioAuthenticator(inbox.context)
        authenticator.start()
        authenticator.configure_curve_callback(credentials_provider=self)
        inbox.curve_server, inbox.curve_secretkey = True, self._server
        return authenticator

    def callback(self, domain: str, key: bytes) -> bool:
        """For the authenticator."""
        return hmac.compare_digest(key, zmq.curve_public(self._client))

    def present(self, outbox: zmq.Socket[Any]) -> None:
        outbox.curve_serverkey = zmq.curve_public(self._server)
        outbox.curve_publickey, outbox.curve_secretkey = zmq.curve_public(self._client), self._client
