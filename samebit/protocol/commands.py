"""What a trainer can tell the scheduler to do. Each action goes round the ring in a Command.

A `version` of None leaves it to the scheduler to name the new weights.
"""

from typing import Literal

import msgspec

PauseMode = Literal["retract", "in_place"]


class _Action(msgspec.Struct, frozen=True, tag=True):
    pass


class Ping(_Action, frozen=True):
    """A command that does nothing, to see that the scheduler answers."""


class Pause(_Action, frozen=True):
    """Stops the steps until Continue."""

    mode: PauseMode


class Continue(_Action, frozen=True):
    """Ends a pause."""


class EndPause(_Action, frozen=True):
    """The part of Continue that may swap in buckets, which a fleet has to commit before any replica steps."""


class ResetCache(_Action, frozen=True):
    """Empties the cache even while requests run. They give up their pages, and are computed again."""


class ReleaseMemory(_Action, frozen=True):
    """Frees the KV pool. Only while that is released do the weights leave a GPU, for host memory."""

    pool: bool = True
    weights: bool = True


class ResumeMemory(_Action, frozen=True):
    """The pool is of no use without the weights, so they come back with it."""

    pool: bool = True
    weights: bool = True


class SetVersion(_Action, frozen=True):
    """Gives the weights another name."""

    version: str


class GetHashes(_Action, frozen=True):
    """Is answered with a JSON object, of each tensor's hash as it went into the weights' digest."""


class UpdateFromDisk(_Action, frozen=True):
    """Swaps in the weights of a checkpoint."""

    model_path: str
    version: str | None = None


class Tensor(msgspec.Struct, frozen=True):
    """A named tensor, or without `data` the announcement of one."""

    name: str  # as transformers has it
    dtype: str  # as torch and NumPy spell it
    shape: tuple[int, ...]
    data: bytes = b""  # empty if it comes by broadcast, or in shared memory
    offset: int = 0  # in shared memory


class UpdateFromTensors(_Action, frozen=True):
    """Swaps in these tensors."""

    address: str  # at which their memory is handed over; empty if each has its `data`
    tensors: tuple[Tensor, ...]
    version: str | None = None


class JoinGroup(_Action, frozen=True):
    """Joins a trainer's torch.distributed group."""

    group: str
    host: str
    port: int
    rank: int
    world_size: int
    backend: Literal["gloo", "nccl"]
    members: int = 1  # trainers count one for each tensor-parallel rank, from `rank` on


class LeaveGroup(_Action, frozen=True):
    """Leaves a trainer's group."""

    group: str


class UpdateFromGroup(_Action, frozen=True):
    """One bucket: rank 0 broadcasts these tensors, in this order."""

    group: str
    tensors: tuple[Tensor, ...]
    version: str | None = None


class RefuseBucket(_Action, frozen=True):
    """A bucket's call made no sense. Its broadcasts, in whichever group, must not be taken for the next bucket's."""


class BeginUpdate(_Action, frozen=True):
    """With EndUpdate, an optional pair around a group's buckets."""

    group: str | None = None  # it is refused unless the server is in this group,
    port: int | None = None  # and joined it at this port


class EndUpdate(_Action, frozen=True):
    """Swaps in the buckets that have come."""

    version: str | None = None


class LoadAdapter(_Action, frozen=True):
    """Reads a PEFT adapter from `path`, or else from `config` and `tensors`, and serves it under this name."""

    name: str
    path: str = ""
    config: str = ""  # adapter_config.json's text
    address: str = ""  # as in UpdateFromTensors
    tensors: tuple[Tensor, ...] = ()
    replace: bool = False  # whether the name may be in use
    version: str | None = None  # its requests report this as their weight version. None leaves them the base model's


class UnloadAdapter(_Action, frozen=True):
    """Frees the name. Open requests keep the weights that they began with, as they do if it is replaced."""

    name: str


Update = (
    UpdateFromDisk
    | UpdateFromTensors
    | JoinGroup
    | LeaveGroup
    | UpdateFromGroup
    | RefuseBucket
    | BeginUpdate
    | EndUpdate
)
Action = (
    Ping
    | Pause
    | Continue
    | EndPause
    | ResetCache
    | ReleaseMemory
    | ResumeMemory
    | SetVersion
    | GetHashes
    | Update
    | LoadAdapter
    | UnloadAdapter
)
