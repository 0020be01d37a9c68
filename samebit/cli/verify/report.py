"""The differences between recorded and rescored logprobs, summed up."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from samebit.cli.verify.records import Claim

_FLOOR = -9999.0  # what the server writes for anything lower


@dataclass
class Report:
    """The running totals of a verification."""

    tolerance: float
    records: int = 0
    tokens: int = 0
    differing: int = 0
    skipped: Counter[str] = field(default_factory=Counter)  # tokens, by reason
    largest_gap: float = 0.0
    divergence: float = 0.0
    first_difference: str | None = None

    def compare(self, line: int, claim: Claim, rescored: list[float]) -> None:
        """Claims come in the order of the file."""
        # Logprobs are float32, which many programs write with no more digits than that takes.
        recorded = np.clip(claim.logprobs, _FLOOR, -_FLOOR).astype(np.float32).tolist()
        for index, (old, new) in enumerate(zip(recorded, rescored, strict=True)):
            gap = new - old
            self.tokens += 1
            self.largest_gap = max(self.largest_gap, abs(gap))
            self.divergence += math.expm1(min(gap, 700)) - gap  # the k3 estimator, which is never negative
            if abs(gap) > self.tolerance:
                self.differing += 1
                self.first_difference = self.first_difference or (
                    f"line {line}, choice {claim.choice}, {claim.part} position {claim.first + index} "
                    f"(token {claim.tokens[index - len(recorded)]}): recorded {old!r}, rescored {new!r}"
                )

    def __str__(self) -> str:
        rows = {
            "records": self.records,
            "tokens checked": self.tokens,
            "tokens that differ": f"{self.differing}"
            + (f" (by more than {self.tolerance:g})" if self.tolerance else ""),
            "largest gap": f"{self.largest_gap:.3g}",
            "KL estimate": f"{self.divergence / max(1, self.tokens):.3g} per token",
            "first difference": self.first_difference,
            "tokens skipped": "; ".join(f"{count} {reason}" for reason, count in self.skipped.items()) or None,
        }
        return "\n".join(f"{name:<20}{value}" for name, value in rows.items() if value is not None)
