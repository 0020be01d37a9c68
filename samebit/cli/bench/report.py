"""A server's figures on one workload, as the JSON file has them and as a row of the table."""

import statistics
from collections.abc import Sequence

import msgspec
import numpy as np

from samebit.cli.bench.client import Run

_ROW = "{:<9}{:<14}{:>10}  {:<22}{:>6}  {:>20}  {:>20}"
HEADING = _ROW.format("workload", "server", "tokens/s", "range", "ratio", "first token, ms", "between, ms")


class Milliseconds(msgspec.Struct):
    """A latency's percentiles."""

    median: float
    p99: float


class Figures(msgspec.Struct, omit_defaults=True):
    """One server's results on one workload. Either `error` is set, or the rest are."""

    workload: str
    server: str
    error: str | None = None
    tokens_per_second: float | None = None  # the median of the runs
    runs: list[float] = []
    ratio: float | None = None  # how many times as fast the first server is
    first_token_ms: Milliseconds | None = None
    between_tokens_ms: Milliseconds | None = None
    lost_logprobs: int = 0

    def row(self) -> str:
        if self.error:
            return f"{self.workload:<9}{self.server:<13} failed: {self.error}"
        times = (
            f"{t.median:.0f} (p99 {t.p99:.0f})" if t else "-" for t in (self.first_token_ms, self.between_tokens_ms)
        )
        speeds = f"{self.tokens_per_second:.1f}", f"{min(self.runs):.1f} to {max(self.runs):.1f}"
        row = _ROW.format(self.workload, self.server, *speeds, f"{self.ratio:.2f}x" if self.ratio else "-", *times)
        return f"{row}  lost {self.lost_logprobs} logprobs" if self.lost_logprobs else row


def summarise(workload: str, results: dict[str, list[Run] | str]) -> list[Figures]:
    """`results` has each server's runs, or why it failed."""
    rows: list[Figures] = []
    for server, runs in results.items():
        if isinstance(runs, str):
            rows.append(Figures(workload, server, error=runs))
            continue
        rates = [run.tokens_per_second for run in runs]
        median, baseline = statistics.median(rates), rows[0].tokens_per_second if rows else None
        first_tokens, gaps = [t for run in runs for t in run.first_tokens], [t for run in runs for t in run.gaps]
        ratio, lost = baseline and baseline / median, sum(run.lost_logprobs for run in runs)
        rows.append(Figures(workload, server, None, median, rates, ratio, _spread(first_tokens), _spread(gaps), lost))
    return rows


def _spread(seconds: Sequence[float]) -> Milliseconds | None:
    return Milliseconds(*(1000 * np.percentile(seconds, [50, 99])).tolist()) if seconds else None
