"""The first part of each frame between a tokenizer manager and a replica on another host. Messages are the second.

Every release must be able to read these, or it could not say that it refuses another's version.
"""

import msgspec

from samebit.multihost.identity import Identity


class FromReplica(msgspec.Struct, frozen=True, omit_defaults=True):
    """A replica's header. A *beat* has an identity, and the first beat on a connection joins the fleet."""

    epoch: int  # drawn anew whenever the replica drops its requests by itself
    identity: Identity | None = None
    name: str = ""
    mode: str = ""
    leaving: bool = False  # it asks to be drained
    last_words: str = ""  # why it is ending


class FromManager(msgspec.Struct, frozen=True, omit_defaults=True):
    """The tokenizer manager's header. Only its beats have a phase."""

    epoch: int  # the replica's
    phase: str = ""
    problem: str = ""
