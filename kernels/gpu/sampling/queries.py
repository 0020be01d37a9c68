"""The host's side of scoring and drawing: from queries to launches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import triton

from samebit.base.integers import ceil_div
from samebit.kernels.gpu import UNFUSED
from samebit.kernels.gpu.sampling.draw import draw_tokens
from samebit.kernels.gpu.sampling.logprobs import HEAD, LogprobRecord, log_softmax
from samebit.kernels.gpu.sampling.records import Lists, draw_records, is_described, packed
from samebit.kernels.gpu.sampling.results import UNSET, QueryResults, Report, Supports, widths
from samebit.kernels.gpu.sampling.support import MaskRecord, ReadRecord, mask_logits, read_support
from samebit.kernels.gpu.transfer import Uploader, aligned, download
from samebit.kernels.interface import Draw, Score

DRAWS_AT_ONCE = 512  # each takes a row as long as the vocabulary, and many may come from one row of logits
_BLOCK, _WARPS = 2048, 16


@dataclass(slots=True)
class _Launch:
    """One launch's records, one for each program."""

    kind: type = LogprobRecord
    records: list[tuple[float, ...]] = field(default_factory=list)
    sent: Callable[[], torch.Tensor] | None = None

    def upload(self, uploader: Uploader) -> None:
        if self.records:
            self.sent = uploader.add(packed(self.records, self.kind))


@dataclass(slots=True)
class _Reading(_Launch):
    """One launch of `read_support`, which has an output of its own."""

    kind: type = ReadRecord
    reads: dict[int, ReadRecord] = field(default_factory=dict)  # by the draw's place
    words: int = 0

    def __call__(self, processed: torch.Tensor) -> Supports:
        """The output is free for the next launch once its copy is queued."""
        assert self.sent is not None
        output = processed.new_empty(self.words, dtype=torch.int32)
        read_support[(len(self.records),)](processed, self.sent(), output, **_options(processed.shape[1]))
        return Supports(download(output), self.reads)


class _Group:
    """The launches for as many draws, and as many masked scores, as have rows of their own at once."""

    def __init__(self) -> None:
        self.of_processed, self.of_supports, self.of_masked = _Launch(), _Launch(), _Launch()
        self.masks = _Launch(MaskRecord)
        self.readings: list[_Reading] = []

    @property
    def launches(self) -> list[_Launch]:
        return [self.of_processed, self.of_supports, *self.readings, self.masks, self.of_masked]

    def read(self, place: int, mask_words: int, most_values: int) -> None:
        """With logprobs, a launch gives no more than a full group's masks would, which start-up has set aside."""
        if not self.readings or self.readings[-1].words + mask_words + most_values > DRAWS_AT_ONCE * mask_words:
            self.readings.append(_Reading())
        last = self.readings[-1]
        last.reads[place] = ReadRecord(place % DRAWS_AT_ONCE, last.words, last.words + mask_words, most_values)
        last.records.append(last.reads[place])
        last.words += mask_words + most_values


class Queries:
    """Scores and draws as records on the device. Calling it on the logits launches the kernels."""

    def __init__(self, scores: list[Score], draws: list[Draw], vocab_size: int, uploader: Uploader) -> None:
        self._scored, self._draws, self._vocab_size = [score.token for score in scores], len(draws), vocab_size
        self._own_rows = max(len(draws), sum(score.support is not None for score in scores))
        self._groups = [_Group() for _ in range(0, self._own_rows, DRAWS_AT_ONCE)]
        self._of_logits, self._lists = _Launch(), Lists()
        self._reports: list[Report | None] = []
        for place, draw in enumerate(draws):
            self._add_draw(place, draw)
        self._add_scores(scores)

        self._to_draw = uploader.add(draw_records(draws, self._lists))
        for launch in self._of_logits, *(launch for group in self._groups for launch in group.launches):
            launch.upload(uploader)
        self._sent_lists = uploader.add(np.concatenate(self._lists.parts))

    def __call__(self, logits: torch.Tensor) -> QueryResults:
        size, lists, (most, width) = logits.shape[1], self._sent_lists(), widths(self._reports)
        options, drawn = _options(size), aligned(self._draws)
        output = logits.new_full((drawn + len(self._reports) * width,), UNSET, dtype=torch.int32)
        heads = output.new_full((self._draws, HEAD), UNSET) if any(group.readings for group in self._groups) else None
        supports: list[Supports] = []
        own = logits.new_empty((min(self._own_rows, DRAWS_AT_ONCE), size))

        def describe(rows: torch.Tensor, launch: _Launch, *table: Any) -> None:
            if launch.sent:
                table = table or (output[drawn:], most, width)
                log_softmax[(len(launch.records),)](rows, launch.sent(), lists, output, *table, **options)

        for first, group in zip(range(0, self._own_rows, DRAWS_AT_ONCE), self._groups, strict=True):
            if (count := min(self._draws - first, DRAWS_AT_ONCE)) > 0:
                draw_tokens[(count,)](logits, own, self._to_draw(), lists, output, first, **options)
                describe(own, group.of_processed)
            describe(own, group.of_supports, heads, 0, HEAD)
            supports += [reading(own) for reading in group.readings]
            if group.masks.sent:
                mask_logits[(len(group.masks.records),)](logits, own, group.masks.sent(), lists, **options)
                describe(own, group.of_masked)
        describe(logits, self._of_logits)
        return QueryResults(output, self._reports, self._scored, heads, supports)

    def _add_draw(self, place: int, draw: Draw) -> None:
        params, group, row = draw.params, self._groups[place // DRAWS_AT_ONCE], place % DRAWS_AT_ONCE
        if is_described(draw):
            processed = params.logprobs_mode == "processed"
            launch, described = (group.of_processed, row) if processed else (self._of_logits, draw.row)
            temperature = params.temperature or 1 if params.logprobs_mode == "tempered" else 1
            report = Report(params.logprobs or 0, params.listed_tokens, params.return_entropy)
            self._describe(launch, described, -1, temperature, report)
        else:
            self._reports.append(None)
        if params.return_sampling_mask:
            most = min(params.top_k or self._vocab_size, self._vocab_size) * params.return_support_logprobs
            group.read(place, ceil_div(self._vocab_size, 32), most)
            group.of_supports.records.append(LogprobRecord(row, place, -1, 0, -1, 0, 1))

    def _add_scores(self, scores: Sequence[Score]) -> None:
        masked = 0
        for score in scores:
            launch, row = self._of_logits, score.row
            if score.support is not None:
                group, row = self._groups[masked // DRAWS_AT_ONCE], masked % DRAWS_AT_ONCE
                group.masks.records.append(MaskRecord(score.row, self._lists.add(score.support), len(score.support)))
                launch, masked = group.of_masked, masked + 1
            self._describe(
                launch, row, score.token, score.temperature, Report(score.alternatives, score.listed, score.entropy)
            )

    def _describe(self, launch: _Launch, row: int, token: int, temperature: float, report: Report) -> None:
        """Adds a LogprobRecord."""
        if report.alternatives > self._vocab_size:
            report.alternatives = self._vocab_size
        place, listed = len(self._reports), self._lists.add(report.listed) if report.listed else -1
        launch.records.append((row, place, token, report.alternatives, listed, len(report.listed), temperature))
        self._reports.append(report)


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
    results = records.new_full((count, HEAD), UNSET)
    log_softmax[(count,)](logits, records, records, tokens, results, 0, HEAD, **_options(size))
    values = results.view(torch.float32)
    return values[:, 1] - values[:, 2]


def _options(size: int) -> dict[str, Any]:
    return {"SIZE": size, "BLOCK": min(_BLOCK, triton.next_power_of_2(max(size, 512))), "num_warps": _WARPS, **UNFUSED}
