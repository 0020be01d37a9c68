"""What a record comes to: claims that a server can check, and counts of the tokens that it cannot."""

from dataclasses import dataclass

from samebit.cli.verify.origin import Origin
from samebit.cli.verify.replay import Resampling

LACKS_ITS_START = (
    "it is one event of a stream, or a resumed reply; join a stream's events into one record first, "
    "and save a resumed reply with its token ids and its request"
)


class BadRecord(ValueError):
    """A record that cannot be read or rescored."""


@dataclass(frozen=True)
class Claim:
    """A record's claim that the last of `tokens` had these logprobs."""

    choice: int
    part: str  # "output", "prompt", or "sampling" for the processed logprobs that /generate gives beside the others
    first: int  # the position of the first logprob within that part
    tokens: list[int]
    logprobs: list[float | None]  # None where it claims nothing
    temperature: float | None  # None if the record does not say
    origin: Origin
    sampling_mask: list[list[int] | None] | None = None  # for each logprob, the ids that it is a share of
    tentative: bool = False  # it holds only if the sampler masked nothing, so a difference shows no fault
    decimals: int | None = None  # that the logprobs were rounded to
    doubts: tuple[str, ...] = ()  # what the record leaves open, and could explain a difference

    def __len__(self) -> int:
        return len(self.logprobs) - self.logprobs.count(None)


@dataclass(frozen=True)
class Rollout:
    """A record's claim that sampling gives these tokens."""

    choice: int
    first: int  # the position of the first of them within the choice's output
    prompt: list[int]
    output: list[int]
    request: Resampling
    origin: Origin

    def __len__(self) -> int:
        return len(self.output)


@dataclass(frozen=True)
class Unchecked:
    """Tokens that one of the two checks cannot take."""

    tokens: int
    reason: str
    by_replay: bool = False


@dataclass(frozen=True)
class Masked:
    """Tokens that the loss leaves out, such as a tool's. Nothing is claimed of them."""

    tokens: int


Entry = Claim | Rollout | Unchecked | Masked
