"""What the fleet keeps of each open request, which is all that another replica needs to go on with it."""

from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from samebit.fleet.replica import Replica
from samebit.protocol.messages import Chunk, Generate, Prefilled

Standing = Literal["clear", "suspect", "isolated"]
"""What the death of a choice's last replica says of it (see blame.py)."""

_FIRST_PRIORITY = -(2**63)


@dataclass(eq=False, slots=True)
class Choice:
    """One choice, as far as its reader has been given it."""

    number: int  # as the tokenizer manager counts
    prompt: int  # which of its request's
    seed: int
    output: list[int]
    started: bool = False  # it has had a chunk
    prefilled: bool = False  # as far as its reader knows
    fingerprint: str | None = (
        ""  # of all that the reader has. Empty while that is nothing, and None if it is of several
    )
    cached_on: Replica | None = None  # the prefill replica that computed its prompt
    held: Prefilled | None = None  # until a sibling has a chunk, so that it and the first token are of the same weights
    moved: bool = False
    standing: Standing = "clear"
    clear_at: int = 0  # the length of output that makes it clear again

    @property
    def needs_prefill(self) -> bool:
        """Whether what its request asks about the prompt is still unknown."""
        return not (self.prefilled or self.held)

    def release_held(self) -> None:
        assert self.held is not None
        if self.held.scores or self.held.routes:
            self.fingerprint = self.held.fingerprint
        self.prefilled, self.held = True, None

    def take_chunk(self, chunk: Chunk, request: int) -> Chunk:
        """As the tokenizer manager is to get it. A replica's fingerprint speaks only for that replica's tokens."""
        self.output += chunk.tokens
        self.fingerprint = chunk.fingerprint if self.fingerprint in ("", chunk.fingerprint) else None
        self.started = True
        return replace(chunk, request=request, choice=self.number, fingerprint=self.fingerprint)


@dataclass(eq=False, slots=True)
class Request:
    """An open request, and where its choices are."""

    message: Generate
    length: int  # the most tokens that one of its choices may come to, with its prompt
    assignments: dict[int, "Assignment"] = field(default_factory=dict)
    unplaced: list[Choice] = field(default_factory=list)
    cleared: int = 0  # choices, since it last saw a replica die
    retried: bool = False  # after a fault that was not its own

    @classmethod
    def of(cls, message: Generate) -> "Request":
        n, first = message.params.n, message.first_choice
        choices = [
            Choice(first + i, i // n, seed, [*message.output_of(i // n)]) for i, seed in enumerate(message.seeds)
        ]
        return cls(message, max(map(len, message.prompts)) + (message.params.max_tokens or 0), unplaced=choices)

    def take_unplaced(self, standing: Standing) -> list[list[Choice]]:
        """Those of this standing, as the siblings of each prompt."""
        groups: dict[int, list[Choice]] = {}
        for choice in sorted((one for one in self.unplaced if one.standing == standing), key=lambda one: one.number):
            groups.setdefault(choice.prompt, []).append(choice)
        self.unplaced = [choice for choice in self.unplaced if choice.standing != standing]
        return list(groups.values())


@dataclass(eq=False, slots=True)
class Assignment:
    """Some choices of a request, which one replica has as a request of its own, under another id and other numbers.

    Each group is one prompt there. Its choices have the same output so far, and all groups are of one size.
    """

    id: int
    request: Request
    replica: Replica
    first_choice: int
    groups: list[list[Choice]]
    prefill_only: bool  # the replica has one choice for each group, and it draws nothing
    open: dict[Choice, None] = field(init=False)  # those that the replica still works on, in order

    def __post_init__(self) -> None:
        self.open = {choice: None for group in self.groups for choice in group}

    @property
    def n(self) -> int:
        return 1 if self.prefill_only else len(self.groups[0])

    def group_of(self, number: int) -> list[Choice]:
        """For a choice's number on the replica, like the next."""
        return self.groups[(number - self.first_choice) // self.n]

    def choice_of(self, number: int) -> Choice:
        return self.group_of(number)[(number - self.first_choice) % self.n]

    def message(self) -> Generate:
        whole, firsts = self.request.message, [group[0] for group in self.groups]
        first, params = firsts[0], replace(whole.params, n=self.n)
        if not first.needs_prefill:
            params = replace(params, prompt_logprobs=None, routed_experts_prompt_start=-1)
            params = replace(params, prompt_listed_tokens=(), prompt_supports=())
        if self.prefill_only:
            params, whole = replace(params, max_tokens=0, min_tokens=0), replace(whole, grammar=None, banned=())
        source = first.cached_on if first.cached_on is not self.replica else None
        return replace(
            whole,
            request=self.id,
            prompts=tuple(whole.prompts[choice.prompt] for choice in firsts),
            params=params,
            seeds=tuple(choice.seed for group in self.groups for choice in group[: self.n]),
            first_choice=self.first_choice,
            priority=max(_FIRST_PRIORITY, whole.priority - first.moved),  # it has queued once
            outputs=tuple(tuple(choice.output) for choice in firsts),
            fetch_from=source.ready.address if source and source.phase != "gone" else None,
        )
