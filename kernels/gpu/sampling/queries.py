"""The host's side of scoring and drawing: queries into records, the launches, and their output into results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from samebit.base.generation import TokenResult
from samebit.base.integers import ceil_div
from samebit.kernels.gpu import UNFUSED
from samebit.kernels.gpu.sampling.draw import DrawRecord, draw_tokens
from samebit.kernels.gpu.sampling.logprobs import HEAD, LogprobRecord, log_softmax
from samebit.kernels.gpu.transfer import Uploader, Words, download
from samebit.kernels.interface import Draw, PerToken, Score, TokenResults

DRAWS_AT_ONCE = 512  # each takes a row as long as the vocabulary, and many may come from one row of logits
_BLOCK, _WARPS = 2048, 16
_UNSET = -1  # as a float it is NaN, which sorts last


class _Lists:
    """The masks and lists that records point into. What several draws share is there once."""

    def __init__(self) -> None:
        self.parts: list[Words] = [np.zeros(1, np.int32)]  # a kernel's pointer needs something to point to
        self._size = 1
        self._starts: dict[int, int] = {}

    def add(self, values: NDArray[np.uint8] | PerToken | tuple[int, ...] | None) -> int:
        if values is None or not len(values):
            return -1
        if id(values) not in self._starts:
            self._starts[id(values)] = self._size
            self.parts.append(_words(values))
            self._size += len(self.parts[-1])
        return self._starts[id(values)]


class _Report(NamedTuple):
    alternatives: int
    listed: tuple[int, ...]


class QueryResults:
    """The sampler's output, on its way to the host. Draws take its first places, and scores the rest."""

    def __init__(self, output: torch.Tensor, draws: int, reports: list[_Report | None], scored: list[int]) -> None:
        self._drawn = output[:draws]
        self._output = download(output)
        self._reports = reports
        self._scored = scored

    @property
    def tokens(self) -> torch.Tensor:
        return self._drawn.clamp(min=0)

    def wait(self) -> tuple[TokenResults, TokenResults]:
        output, draws, reports = self._output(), len(self._drawn), self._reports
        most, width = _widths(reports)
        table = output[len(output) - len(reports) * width :].reshape(len(reports), width)
        values = table.view(np.float32)
        # By value and not by logprob, which may round two values into one: that is the order that ranks follow.
        order = np.lexsort((table[:, HEAD : HEAD + most], -values[:, HEAD + most : HEAD + 2 * most]))
        with np.errstate(all="ignore"):  # a token's id may read as a signalling NaN
            logprobs = values - values[:, 2:3]
        ids, best = (
            np.take_along_axis(part[:, start : start + most], order, 1).tolist()
            for part, start in ((table, HEAD), (logprobs, HEAD + most))
        )
        ranks, own, listed = table[:, 0].tolist(), logprobs[:, 1].tolist(), logprobs[:, HEAD + 2 * most :].tolist()
        results: TokenResults = []
        for place, (token, report) in enumerate(zip(output[:draws].tolist() + self._scored, reports, strict=True)):
            if token == _UNSET or (report and ranks[place] == _UNSET):
                results.append(None)
            elif report is None:
                results.append(TokenResult(token))
            else:
                alternatives = tuple(zip(ids[place][: report.alternatives], best[place], strict=False))
                others = tuple(zip(report.listed, listed[place], strict=False))
                results.append(TokenResult(token, own[place], ranks[place], alternatives, others))
        return results[draws:], results[:draws]


class Queries:
    """Scores and draws as records on the device. Calling it on the logits launches the kernels."""

    def __init__(self, scores: list[Score], draws: list[Draw], vocab_size: int, uploader: Uploader) -> None:
        lists = _Lists()
        self._scored, self._draws = [score.token for score in scores], len(draws)
        self._reports: list[_Report | None] = []
        of_logits: list[LogprobRecord] = []
        of_processed: list[list[LogprobRecord]] = [[] for _ in range(0, len(draws), DRAWS_AT_ONCE)]

        def report(row: int, token: int, alternatives: int, listed: tuple[int, ...], temperature: float) -> Any:
            self._reports.append(_Report(min(alternatives, vocab_size), listed))
            place = len(self._reports) - 1
            return LogprobRecord(
                row, place, token, min(alternatives, vocab_size), lists.add(listed), len(listed), temperature
            )

        for place, draw in enumerate(draws):
            params, (group, row) = draw.params, divmod(place, DRAWS_AT_ONCE)
            if params.logprobs is None:
                self._reports.append(None)
            elif params.logprobs_mode == "processed":
                of_processed[group].append(report(row, -1, params.logprobs, params.listed_tokens, 1))
            else:
                temperature = 1 if params.logprobs_mode == "raw" else params.temperature or 1
                of_logits.append(report(draw.row, -1, params.logprobs, params.listed_tokens, temperature))
        of_logits += [report(q.row, q.token, q.alternatives, q.listed, q.temperature) for q in scores]

        self._to_draw = uploader.add(_packed([_record(draw, lists) for draw in draws], DrawRecord))
        self._to_describe = [
            (len(part), uploader.add(_packed(part, LogprobRecord))) for part in (*of_processed, of_logits)
        ]
        self._lists = uploader.add(np.concatenate(lists.parts))

    def __call__(self, logits: torch.Tensor) -> QueryResults:
        size, lists, (most, width) = logits.shape[1], self._lists(), _widths(self._reports)
        options = _options(size)
        drawn = ceil_div(self._draws, 4) * 4  # keeps the table aligned
        output = torch.full((drawn + len(self._reports) * width,), _UNSET, dtype=torch.int32, device=logits.device)

        def report(rows: torch.Tensor, group: int) -> None:
            count, records = self._to_describe[group]
            if count:
                log_softmax[(count,)](rows, records(), lists, output, output[drawn:], most, width, **options)

        processed = logits.new_empty((min(self._draws, DRAWS_AT_ONCE), size))
        for group, first in enumerate(range(0, self._draws, DRAWS_AT_ONCE)):
            count = min(self._draws - first, DRAWS_AT_ONCE)
            draw_tokens[(count,)](logits, processed, self._to_draw(), lists, output, first, **options)
            report(processed, group)
        report(logits, -1)
        return QueryResults(output, self._draws, self._reports, self._scored)


def token_logprobs(logits: torch.Tensor, tokens: torch.Tensor, temperature: float) -> torch.Tensor:
    """What Scores would give. Their records are made on the device, as if the tokens had been drawn there."""
    count, size = logits.shape
    if tokens.shape != (count,):
        raise ValueError("the tokens do not match the logits")
    records = logits.new_zeros((count, len(LogprobRecord._fields)), dtype=torch.int32)
    fields = dict(zip(LogprobRecord._fields, records.unbind(1), strict=True))
    for name in "row", "place":
        fields[name].copy_(torch.arange(count, device=logits.device))
    fields["token"].fill_(-1)
    fields["temperature"].view(torch.float32).fill_(temperature)
    results = records.new_full((count, HEAD), _UNSET)
    log_softmax[(count,)](logits, records, records, tokens, results, 0, HEAD, **_options(size))
    values = results.view(torch.float32)
    return values[:, 1] - values[:, 2]


def _options(size: int) -> dict[str, Any]:
    return {"SIZE": size, "BLOCK": min(_BLOCK, triton.next_power_of_2(max(size, 512))), "num_warps": _WARPS, **UNFUSED}


def _widths(reports: list[_Report | None]) -> tuple[int, int]:
    """The most alternatives that any has, and the words in a row of the table."""
    most = max((report.alternatives for report in reports if report), default=0)
    return most, HEAD + 2 * most + max((len(report.listed) for report in reports if report), default=0)


def _record(draw: Draw, lists: _Lists) -> DrawRecord:
    params, key = draw.params, _mix(_mix(draw.seed) ^ draw.context_hash)
    greedy = params.temperature == 0
    return DrawRecord(
        draw.row,
        key & 0xFFFFFFFF,
        key >> 32,
        1 if greedy else params.top_k,
        lists.add(draw.allowed),
        lists.add(draw.bias),
        len(draw.bias[0]) if draw.bias else 0,
        lists.add(draw.history),
        len(draw.history[0]) if draw.history else 0,
        params.logprobs is not None and params.logprobs_mode == "processed",
        1 if greedy else params.temperature,
        math.log(params.min_p) if params.min_p > 0 else -math.inf,
        1 if greedy else params.top_p,
        params.repetition_penalty,
        params.frequency_penalty,
        params.presence_penalty,
    )


def _mix(x: int) -> int:
    """SplitMix64's output function."""
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def _packed(records: Sequence[tuple[float, ...]], kind: type) -> Words:
    """A word for each field. The integers come first, and may be unsigned."""
    types = list(kind.__annotations__.values())
    table, integers = np.array(records, np.float64).reshape(-1, len(types)), types.count(int)
    halves = (
        table[:, :integers].astype(np.int64).astype(np.int32),
        table[:, integers:].astype(np.float32).view(np.int32),
    )
    return np.hstack(halves).ravel()


def _words(values: Any) -> Words:
    if isinstance(values, np.ndarray):
        return np.frombuffer(values.tobytes() + bytes(-len(values) % 4), np.int32)
    if isinstance(values[0], np.ndarray):
        return np.concatenate([values[0], values[1].view(np.int32)])
    return np.array(values, np.int32)
