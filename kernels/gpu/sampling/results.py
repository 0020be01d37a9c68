"""The sampler's output, from the device's words to token results."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from msgspec.structs import replace

from samebit.base.generation import Support, TokenResult
from samebit.kernels.gpu.sampling.logprobs import HEAD
from samebit.kernels.gpu.sampling.support import ReadRecord
from samebit.kernels.gpu.transfer import Words, download
from samebit.kernels.interface import TokenResults

UNSET = -1  # as a float it is NaN, which sorts last


class Report(msgspec.Struct, gc=False):
    """What is wanted of one token's position."""

    alternatives: int
    listed: tuple[int, ...]
    entropy: bool


class Supports(NamedTuple):
    """Some draws' supports, on their way to the host."""

    words: Callable[[], Words]
    reads: dict[int, ReadRecord]  # by the draw's place


class QueryResults:
    """The sampler's output, on its way to the host. Draws take its first places, and scores the rest.

    If there are `supports`, `heads` has a head of log_softmax's for each draw.
    """

    def __init__(
        self,
        output: torch.Tensor,
        reports: list[Report | None],
        scored: list[int],
        heads: torch.Tensor | None,
        supports: list[Supports],
    ) -> None:
        self._drawn = output[: len(reports) - len(scored)]
        self._output = download(output)
        self._reports = reports
        self._scored = scored
        self._heads = None if heads is None else download(heads)
        self._supports = supports

    @property
    def tokens(self) -> torch.Tensor:
        return self._drawn.clamp(min=0)

    def wait(self) -> tuple[TokenResults, TokenResults]:
        results, draws = self._described(), len(self._drawn)
        if self._heads:
            heads = self._heads()
            for copied, reads in self._supports:
                words = copied()
                for place, read in reads.items():
                    if result := results[place]:
                        results[place] = replace(result, support=_support(words, heads[place], read))
        return results[draws:], results[:draws]

    def _described(self) -> TokenResults:
        output, draws, reports = self._output(), len(self._drawn), self._reports
        most, width = widths(reports)
        table = output[len(output) - len(reports) * width :].reshape(len(reports), width)
        values = table.view(np.float32)
        # By value and not by logprob, which may round two values into one: that is the order that ranks follow.
        order = np.lexsort((table[:, HEAD : HEAD + most], -values[:, HEAD + most : HEAD + 2 * most]))
        with np.errstate(all="ignore"):  # a token's id may read as a signalling NaN
            logprobs, entropies = values - values[:, 2:3], (values[:, 2] - values[:, 4]).tolist()
        pairs = np.stack([table[:, HEAD : HEAD + most], logprobs.view(np.int32)[:, HEAD + most : HEAD + 2 * most]], 2)
        best = np.take_along_axis(pairs, order[:, :, None], 1)
        ranks, own, listed = table[:, 0].tolist(), logprobs[:, 1].tolist(), logprobs[:, HEAD + 2 * most :].tolist()
        results: TokenResults = []
        for place, (token, report) in enumerate(zip(output[:draws].tolist() + self._scored, reports, strict=True)):
            if token == UNSET or (report and ranks[place] == UNSET):
                results.append(None)
            elif report is None:
                results.append(TokenResult(token))
            else:
                alternatives = best[place, : report.alternatives].tobytes()
                others = tuple(zip(report.listed, listed[place], strict=False))
                entropy = entropies[place] if report.entropy else None
                results.append(TokenResult(token, own[place], ranks[place], alternatives, others, entropy))
        return results


def widths(reports: list[Report | None]) -> tuple[int, int]:
    """The most alternatives that any has, and the words in a row of the table."""
    most = max((report.alternatives for report in reports if report), default=0)
    return most, HEAD + 2 * most + max((len(report.listed) for report in reports if report), default=0)


def _support(words: Words, head: Words, read: ReadRecord) -> Support:
    kept = np.unpackbits(words[read.bits : read.values].view(np.uint8), bitorder="little")
    tokens = np.flatnonzero(kept.view(bool))  # numpy searches bools several times faster than bytes
    own, log_total = head[1:3].view(np.float32)
    values = words[read.values : read.values + min(len(tokens), read.most_values)].view(np.float32)
    return Support(tokens.astype(np.int32).tobytes(), float(own - log_total), (values - log_total).tobytes())
