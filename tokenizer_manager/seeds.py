"""Each choice's seed. A request with n=1 and that seed replays the choice."""

import hashlib
import secrets

_BITS = 53  # any JSON reader keeps integers of this size


def choice_seeds(seed: int | None, n: int) -> tuple[int, ...]:
    if seed is None:
        seed = secrets.randbits(_BITS)
    elif not 0 <= seed < 2**_BITS:
        seed = _hash(seed, 0)
    # Hashed, not added, so that the choices of seed 41 have nothing in common with those of seed 42.
    return (seed, *(_hash(seed, sample) for sample in range(1, n)))


def _hash(seed: int, sample: int) -> int:
    digest = hashlib.blake2b(f"{seed}/{sample}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> (64 - _BITS)
