"""Everything that travels round the ring: tokenizer manager -> scheduler -> detokenizer -> tokenizer manager.

Messages are frozen and hold only tuples, so one that waits in a queue shares nothing that can change.
`request` is an id that the tokenizer manager made and never reuses. `choice` is the request's `first_choice`
+ prompt number * n + sample number.
"""

from collections.abc import Callable, Sequence

import msgspec

from samebit.base.generation import FinishReason, GenerationParams, TokenResult
from samebit.protocol.commands import Action, PauseMode
from samebit.protocol.weight_versions import VersionRange, joined


class _Message(msgspec.Struct, frozen=True, tag=True, array_like=True, gc=False):
    pass


class AdapterInfo(msgspec.Struct, frozen=True):
    """A loaded adapter."""

    name: str
    path: str  # empty if it came as tensors
    rank: int
    digest: str
    weight_version: str  # that its requests report, like the next
    system_fingerprint: str
    own_version: str | None = None  # None if it goes by the base model's


class State(msgspec.Struct, frozen=True):
    """What commands change."""

    weight_version: str
    model_path: str  # the last checkpoint that was read
    system_fingerprint: str
    paused: PauseMode | None = None
    released: bool = False  # the KV pool's memory
    adapters: tuple[AdapterInfo, ...] = ()
    updates: int = 0  # of the weights, since the start
    changes: int = 0  # of the weights, their version or the adapters

    @property
    def halted(self) -> bool:
        return self.released or self.paused is not None


# From the tokenizer manager


class Hello(_Message, frozen=True):
    """Opens a session, and ends any other. It gives the detokenizer the very tokenizer that encodes the prompts."""

    session: int
    tokenizer_json: str


class Goodbye(_Message, frozen=True):
    """The session is over, so all its requests are forgotten. The weights, the cache and a pause stay."""


class Generate(_Message, frozen=True):
    """An admitted request: token ids, and all else that decides its output."""

    request: int
    prompts: tuple[tuple[int, ...], ...]
    params: GenerationParams
    seeds: tuple[int, ...]  # one per choice
    end_tokens: tuple[int, ...] = ()  # stop_token_ids, and the model's EOS ids unless they are ignored
    cache_salt: str | None = None
    first_choice: int = 0  # requests that share a reader number their choices on from each other
    grammar: str | None = None  # a Grammar as JSON, which is also its name in the cache
    banned: tuple[tuple[int, ...], ...] = ()  # runs of tokens that the output must not contain
    priority: int = 0  # lower goes first
    adapter: str | None = None  # its name, which stands for the weights that it has when the scheduler gets this
    # Each prompt's output so far, if there is any. Its choices go on from there, and so do their positions.
    outputs: tuple[tuple[int, ...], ...] = ()
    # A fleet sets these.
    pinned_adapter: AdapterInfo | None = None  # in place of the name, which may have other weights by now
    fetch_from: str | None = None  # the address of a replica that has the prompts in its cache

    def output_of(self, prompt: int) -> tuple[int, ...]:
        return self.outputs[prompt] if self.outputs else ()


class Abort(_Message, frozen=True):
    """Nobody is listening any more: the scheduler and then the detokenizer forget the request."""

    request: int


class StopMatched(_Message, frozen=True):
    """The detokenizer ended this choice on a stop string, so the scheduler can stop extending it."""

    request: int
    choice: int


class FlushCache(_Message, frozen=True):
    """Drops every cached prefix that no request is reading."""


class Stage(msgspec.Struct, frozen=True, tag=True):
    """Has a replica gather what it lacks of this state. Nothing that it serves changes until Commit."""

    state: State
    source: str | None  # the address of a replica that serves the state, or has staged it
    folder_first: bool = False  # the weights have just been read from the state's `model_path`
    in_use: tuple[str, ...] = ()  # the digests of the open requests' adapters, which may have lost their names


class Commit(msgspec.Struct, frozen=True, tag=True):
    """Has a replica serve what an earlier command staged, and drop all else that is staged."""

    staged: int | None  # that command's number. None commits nothing
    in_use: tuple[str, ...] = ()  # as in Stage


class Command(_Message, frozen=True):
    """A trainer's action or a fleet's, with the number that its result will have."""

    number: int
    action: Action | Stage | Commit
    least_counts: tuple[int, int] = (0, 0)  # a fleet's updates and changes, for a replica that lacks its weights


# From the scheduler


class CommandResult(_Message, frozen=True):
    """The answer to a Command, with the state that it left."""

    number: int  # of the command
    ok: bool
    message: str
    state: State
    staged: State | None = None  # from a replica, which changes nothing before Commit: the state that it would have
    holds_buckets: bool = False  # of an update that has not ended
    unavailable: bool = False  # from a fleet: it failed for want of a replica


class SlidingPool(msgspec.Struct, frozen=True):
    """The sizes of the pool for the layers with a window, all in pages."""

    pages: int
    reach: int  # how far before its own page a position can see
    most_held: int  # by one sequence: its window, and its chunks in flight


class StatePool(msgspec.Struct, frozen=True):
    """The sizes of the pool for the recurrent layers' states."""

    slots: int
    most_running: int  # sequences, each of which holds a few
    for_snapshots: int  # the slots that this leaves
    snapshot_interval: int  # in tokens


class RouteFormat(msgspec.Struct, frozen=True):
    """How one position's routed experts travel: as the bytes of an array of [layers, top_k]."""

    layers: int
    top_k: int
    dtype: str


class RunnerInfo(msgspec.Struct, frozen=True):
    """What the scheduler made of its settings and its machine."""

    kv_pages: int
    page_size: int
    kernels: str
    dtype: str
    threads: int
    device: str
    prefill_budget: int
    tp_size: int = 1
    card: str = ""  # the kind of GPU
    sliding: SlidingPool | None = None
    routes: RouteFormat | None = None  # if it records them
    states: StatePool | None = None
    max_lora_rank: int = 0  # 0 without --enable-lora


class Ready(_Message, frozen=True):
    """The answer to Hello."""

    session: int
    runner_info: RunnerInfo
    state: State
    address: str = ""  # at which other replicas can ask a replica for pages and weights


class Alive(_Message, frozen=True):
    """A child's work loop is getting on. The detokenizer sends its own, and passes on the scheduler's."""

    role: str


class Fatal(_Message, frozen=True):
    """A child cannot start or go on. Its parent says why, and ends it."""

    reason: str


class Load(_Message, frozen=True):
    """The scheduler's queue and pages, sent whenever they change. `running` and `waiting` count choices."""

    running: int = 0
    waiting: int = 0
    waiting_tokens: int = 0  # that those without pages have to compute, at most
    used_pages: int = 0
    usage: float = 0  # of the KV pool, or of the sliding pool if that is fuller
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    transferred_tokens: int = 0  # whose pages came from another replica
    transfer_failures: int = 0


class Compiled(_Message, frozen=True):
    """A request's grammar has compiled, so its reader can be told that the request is good."""

    request: int


class Opened(_Message, frozen=True):
    """Tells the detokenizer of a request, ahead of anything else about it."""

    request: int
    choices: int
    params: GenerationParams
    first_choice: int = 0
    outputs: tuple[tuple[int, ...], ...] = ()


class Prefilled(_Message, frozen=True):
    """A prompt is computed. Sent once, ahead of any token of its choices."""

    request: int
    first_choice: int
    choices: int
    last_tokens: tuple[int, ...]  # the prompt's end, as context for decoding
    cached_tokens: int
    # One per prompt token from prompt_logprobs_start on, or none if they were not asked for.
    scores: tuple[TokenResult, ...]
    weight_version: str
    fingerprint: str
    seconds: float = 0  # since it first ran. It is a duration, because the roles' clocks may differ
    routes: bytes | None = None  # if they were asked for. The prompt's last position goes with the first token


class Sampled(_Message, frozen=True):
    """One output token of one choice."""

    request: int
    choice: int
    position: int  # among the choice's output tokens
    result: TokenResult
    finish_reason: FinishReason | None
    weight_version: str
    stale_kv: bool = False
    fingerprint: str = ""
    routes: bytes | None = None  # of the position before it, whose logits it was drawn from


class Failed(_Message, frozen=True):
    """A choice could not go on, which fails its request."""

    request: int
    choice: int
    reason: str
    by_request: bool = False  # whether the fault lies with what was asked
    param: str | None = None
    unavailable: bool = False  # from a fleet: no replica can take it


# From the detokenizer


pack_result: Callable[[TokenResult], bytes] = msgspec.msgpack.Encoder().encode
_unpack_result = msgspec.msgpack.Decoder(TokenResult).decode


class Chunk(_Message, frozen=True):
    """Exactly the tokens [start, end) of a choice, and their text.

    A choice's chunks tile its output with no gap or overlap. The last one, and no other, has a finish reason.
    Thousands may wait for their readers, so a chunk is few objects, and its properties make the rest when asked.
    """

    request: int
    choice: int
    start: int
    end: int
    tokens: tuple[int, ...] = ()
    packed_results: tuple[bytes, ...] = ()
    text: str = ""
    text_offsets: tuple[int, ...] = ()  # where each token begins in the choice's whole text, in characters
    weight_version: str = ""  # of the choice's last token so far, or else of its prompt
    weights_digest: str = ""  # this and the next hold only without `mixed_versions`, so read `weight_versions`
    stale_kv: bool = False
    # Of the choice's prompt and all its tokens up to `end`. None if no one set of weights made them.
    fingerprint: str | None = None
    routes: bytes | None = None  # those of its tokens, if they were asked for
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    mixed_versions: tuple[VersionRange, ...] = ()  # empty if the fields above hold for all its tokens

    @property
    def results(self) -> tuple[TokenResult, ...]:
        return tuple(map(_unpack_result, self.packed_results))

    @property
    def weight_versions(self) -> tuple[VersionRange, ...]:
        """They tile [start, end)."""
        if self.mixed_versions or not self.tokens:
            return self.mixed_versions
        return (VersionRange(self.weight_version, self.start, self.end, self.stale_kv, self.weights_digest),)

    @classmethod
    def empty(
        cls,
        request: int,
        choice: int,
        at: int,
        finish_reason: FinishReason,
        weight_version: str,
        fingerprint: str | None,
    ) -> "Chunk":
        """Ends a choice that has `at` tokens, and adds none."""
        return cls(
            request, choice, at, at, finish_reason=finish_reason, weight_version=weight_version, fingerprint=fingerprint
        )


def merge(chunks: Sequence[Chunk]) -> Chunk:
    """Joins consecutive chunks of one choice."""
    first, last = chunks[0], chunks[-1]
    if first is last:
        return first
    tokens: list[int] = []
    results: list[bytes] = []
    texts: list[str] = []
    offsets: list[int] = []
    origin, is_mixed = (last.weight_version, last.weights_digest, last.stale_kv, ()), False
    for chunk in chunks:
        tokens += chunk.tokens
        results += chunk.packed_results
        texts.append(chunk.text)
        offsets += chunk.text_offsets
        if (chunk.weight_version, chunk.weights_digest, chunk.stale_kv, chunk.mixed_versions) != origin:
            is_mixed = True
    return msgspec.structs.replace(
        last,
        start=first.start,
        tokens=tuple(tokens),
        packed_results=tuple(results),
        text="".join(texts),
        text_offsets=tuple(offsets),
        routes=None if first.routes is None else b"".join([chunk.routes or b"" for chunk in chunks]),
        mixed_versions=joined(part for chunk in chunks for part in chunk.weight_versions) if is_mixed else (),
    )


_Session = Hello | Goodbye
ToScheduler = _Session | Generate | Abort | StopMatched | FlushCache | Command
_PassedOn = Ready | Alive | Fatal | Load | CommandResult | Compiled | Prefilled | Failed
ToDetokenizer = _Session | _PassedOn | Abort | Opened | Sampled
ToManager = _PassedOn | Chunk
