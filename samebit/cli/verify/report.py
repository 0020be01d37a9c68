"""The differences between the records and what the server gives, summed up."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from samebit.cli.verify.origin import Origin
from samebit.cli.verify.records import Claim, Rollout, Unchecked

_FLOOR = -9999.0  # what the server writes for anything lower
_COLUMN = 21


@dataclass
class Report:
    """The running totals of a verification."""

    tolerance: float
    served: Origin
    replays: bool = False
    records: int = 0
    tokens: int = 0
    differing: int = 0
    skipped: Counter[str] = field(default_factory=Counter)  # tokens, by reason
    largest_gap: float = 0.0
    divergence: float = 0.0
    first_difference: str | None = None
    fingerprints: Counter[str] = field(default_factory=Counter)  # records, by how theirs compares with the server's
    causes: dict[str, None] = field(default_factory=dict)  # of the differences, in order
    replayed: int = 0  # choices, like the next
    diverging: int = 0
    first_divergence: str | None = None
    not_replayed: Counter[str] = field(default_factory=Counter)  # tokens, by reason

    def take_record(self, claims: list[Claim | Rollout | Unchecked], ignore_versions: bool) -> list[Claim | Rollout]:
        """Counts a record, compares its fingerprint, and returns those of its claims that this server can check."""
        comparisons, checkable = {}, []
        for claim in claims:
            if isinstance(claim, Unchecked):
                (self.not_replayed if claim.by_replay else self.skipped)[claim.reason] += claim.tokens
                continue
            comparisons[claim.origin.comparison(self.served)] = 1
            if reason := claim.origin.why_skipped(self.served, ignore_versions):
                (self.not_replayed if isinstance(claim, Rollout) else self.skipped)[reason] += len(claim)
            else:
                checkable.append(claim)
        self.records += 1
        self.fingerprints.update(comparisons)
        return checkable

    def compare_tokens(self, line: int, rollout: Rollout, sampled: list[int] | None) -> None:
        if sampled is None:
            self.not_replayed["whose conversation the server's template or tokenizer turns into other ids"] += len(
                rollout
            )
            return
        self.replayed += 1
        for position, (old, new) in enumerate(itertools.zip_longest(rollout.output, sampled, fillvalue="the end")):
            if old != new:
                self.diverging += 1
                self.causes.setdefault(rollout.origin.cause(self.served))
                self.first_divergence = self.first_divergence or (
                    f"line {line}, choice {rollout.choice}, output position {position}: recorded {old}, sampled {new}"
                )
                return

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
                self.causes.setdefault(claim.origin.cause(self.served))
                self.first_difference = self.first_difference or (
                    f"line {line}, choice {claim.choice}, {claim.part} position {claim.first + index} "
                    f"(token {claim.tokens[index - len(recorded)]}): recorded {old!r}, rescored {new!r}"
                )

    def __str__(self) -> str:
        rows = {
            "fingerprint": self.served.fingerprint,
            "recorded with": "; ".join(
                f"{kind}, {count} of {self.records}" for kind, count in self.fingerprints.items()
            )
            or None,
            "records": self.records,
            "tokens checked": self.tokens,
            "tokens that differ": f"{self.differing}"
            + (f" (by more than {self.tolerance:g})" if self.tolerance else ""),
            "largest gap": f"{self.largest_gap:.3g}",
            "KL estimate": f"{self.divergence / max(1, self.tokens):.3g} per token",
            "first difference": self.first_difference,
            "tokens skipped": _by_reason(self.skipped),
            "choices replayed": self.replayed if self.replays else None,
            "choices that differ": self.diverging if self.replays else None,
            "first divergence": self.first_divergence,
            "tokens not replayed": _by_reason(self.not_replayed),
            "possible cause": f"\n{'':<{_COLUMN}}".join(self.causes) or None,
        }
        return "\n".join(f"{name:<{_COLUMN}}{value}" for name, value in rows.items() if value is not None)


def _by_reason(tokens: Counter[str]) -> str | None:
    return "; ".join(f"{count} {reason}" for reason, count in tokens.items() if count) or None
