"""What a rank does together with the others. All of them must make the same calls, in the same order."""

from collections.abc import Sequence

from samebit.kernels.interface import Array, Experts, Linear


class Ranks:
    """The collectives of one rank alone, which need no torch. `distributed.py` has the subclass for several."""

    rank = 0
    size = 1

    def gather(self, columns: Array, shares: Sequence[range]) -> Array:
        """Each rank's columns, side by side."""
        return columns

    def joined(self, own: Linear, shares: Sequence[range]) -> Linear:
        """The whole layer, of which each rank has made some outputs."""
        return own

    def joined_experts(self, own: Experts, shares: Sequence[range]) -> Experts:
        """The same, where each rank has made some outputs of every expert."""
        return own

    def broadcast(self, array: Array) -> None:
        """Overwrites it with rank 0's."""

    def least(self, value: int) -> int:
        """Of all ranks' values. None of them returns before all have called it."""
        return value
