"""One saved choice, which is what all the shapes of a record come to."""

import contextlib
import itertools
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from samebit.cli.verify.claims import BadRecord
from samebit.cli.verify.origin import Origin
from samebit.cli.verify.replay import NotReplayable, names_in, sampling_in
from samebit.protocol.fingerprint import Fingerprint
from samebit.protocol.weight_versions import VersionRange

NAMES = ("lora_path", "model")
_Json = dict[str, Any]


class Part(NamedTuple):
    """Output tokens [start, end), which one set of weights made."""

    start: int
    end: int
    origin: Origin


class Choice(msgspec.Struct, kw_only=True):
    """Its lists run over the output, unless their names say otherwise."""

    prompt_ids: list[int]
    output_ids: list[int]
    start: int | None = None  # where a response says that its tokens begin in the output
    logprobs: list[float | None] | None = None
    loss_mask: list[bool] | None = None
    sampling_mask: list[list[int] | None] | None = None
    sampling_logprobs: list[float | None] | None = None  # processed ones, beside `logprobs` of another mode
    prompt_logprobs: list[float | None] = []  # of the prompt's last tokens
    temperature: float | None = None
    prompt_logprobs_temperature: float = 1.0
    logprobs_mode: str | None = None
    decimals: int | None = None
    doubts: tuple[str, ...] = ()
    weight_version: str | int | None = None
    weight_versions: list[VersionRange] = []
    turn_versions: list[str | int] = []  # one for each request that added to the output
    system_fingerprint: Any = None  # another engine's may be anything, and so may the rest
    seed: Any = None
    request: Any = None
    lora_path: Any = None
    model: Any = None

    @classmethod
    def of(cls, fields: _Json) -> "Choice":
        choice = msgspec.convert({name: one for name, one in fields.items() if one is not None}, cls, strict=False)
        if not choice.prompt_ids:
            raise BadRecord("its prompt is empty")
        for name, values in [
            ("logprobs", choice.logprobs),
            ("sampling logprobs", choice.sampling_logprobs),
            ("sampling masks", choice.sampling_mask),
        ]:
            if values is not None and len(values) != len(choice.output_ids):
                raise BadRecord(f"it has {len(values)} {name} for {len(choice.output_ids)} output ids")
        return choice

    def sampled(self) -> list[bool]:
        """Which output tokens count as the model's. Without a loss mask, a null logprob marks one that does not."""
        if self.loss_mask is not None:
            return self.loss_mask
        return [True] * len(self.output_ids) if self.logprobs is None else [one is not None for one in self.logprobs]

    def turns(self) -> list[tuple[int, int]]:
        """Where each run of those tokens starts and ends."""
        pairs = itertools.pairwise([False, *self.sampled(), False])
        edges = [position for position, (before, here) in enumerate(pairs) if before != here]
        return list(zip(edges[::2], edges[1::2], strict=True))

    def sampling(self, number: int) -> _Json | None:
        """The sampling fields that it was asked with, if they were saved."""
        with contextlib.suppress(NotReplayable, LookupError, TypeError, AttributeError):  # rescoring needs no request
            return sampling_in(self.request, number)
        return None

    def prompt_masks(self, number: int) -> list[list[int] | None]:
        """Those that the prompt's last tokens were scored under. Only the request has them."""
        beside = self.request if isinstance(self.request, dict) else {}  # on /generate
        masks = (beside | (self.sampling(number) or {})).get("prompt_sampling_mask")
        return msgspec.convert(masks or [], list[list[int] | None])

    def parts(self, number: int) -> list[Part]:
        """In order. An empty output has one too, which tells of the prompt."""
        ranges, fingerprint = self._ranges(), Fingerprint.parse(self.system_fingerprint)
        adapter, model = self._names(number)

        def origin(version: str | None, digest: str = "", stale_kv: bool = False, mixed: bool = False) -> Origin:
            # A program that joins several replies may have kept the fingerprint of just one.
            own = fingerprint and (
                replace(fingerprint, weights_digest=digest) if digest and len(ranges) > 1 else fingerprint
            )
            return Origin(version, own, own.weights_digest if own else digest, stale_kv, adapter, model, mixed)

        if ranges:
            return [Part(one.start, one.end, origin(one.version, one.weights_digest, one.stale_kv)) for one in ranges]
        versions = {str(one) for one in (*self.turn_versions, self.weight_version) if one is not None}
        return [Part(0, len(self.output_ids), origin(min(versions, default=None), mixed=len(versions) > 1))]

    def _ranges(self) -> list[VersionRange]:
        if len(set(self.turn_versions)) > 1 and len(turns := self.turns()) == len(self.turn_versions):
            return [VersionRange(str(version), *turn) for version, turn in zip(self.turn_versions, turns, strict=True)]
        if ranges := self.weight_versions:
            edges = [0, *(edge for part in ranges for edge in (part.start, part.end)), len(self.output_ids)]
            sampled, gaps = self.sampled(), zip(edges[::2], edges[1::2], strict=True)
            if edges != sorted(edges) or any(any(sampled[start:end]) for start, end in gaps):
                raise BadRecord("its weight_versions do not cover its output")
        return ranges

    def _names(self, number: int) -> list[str | None]:
        """Its adapter and its model, as it names them itself, or else as its request does."""
        asked: _Json = {}
        with contextlib.suppress(NotReplayable, LookupError, TypeError, AttributeError):
            asked = names_in(self.request, number)
        given = ([getattr(self, field), asked.get(field)] for field in NAMES)
        return [next((name for name in names if name and isinstance(name, str)), None) for names in given]
