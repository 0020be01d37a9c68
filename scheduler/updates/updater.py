"""The three ways for weights to come in: from disk, from Python, and from a trainer's group."""

import functools
import logging
import math
from collections.abc import Iterable

from samebit.base.errors import InvalidRequest
from samebit.base.spelling import listed
from samebit.protocol.commands import (
    BeginUpdate,
    EndUpdate,
    JoinGroup,
    LeaveGroup,
    RefuseBucket,
    Tensor,
    Update,
    UpdateFromDisk,
    UpdateFromGroup,
    UpdateFromTensors,
)
from samebit.scheduler.updates.buckets import Buckets, Served
from samebit.scheduler.updates.disk import read_checkpoint
from samebit.scheduler.updates.group import Group
from samebit.scheduler.updates.job import Job, Reader, in_thread
from samebit.scheduler.updates.shared import stage_tensors
from samebit.scheduler.updates.staging import Staging
from samebit.weights.names import is_extra_head
from samebit.weights.parameters import Layout

_MOST_GROUPS = 64  # a trainer has one for each stage of its pipeline
_log = logging.getLogger(__name__)


class Updater:
    """Carries out the commands that bring weights, and holds the groups that the server has joined."""

    def __init__(self, layout: Layout, served: Served, timeout: float) -> None:
        self._layout = layout
        self._served = served
        self._timeout = timeout
        self._reader = Reader()
        self._groups: dict[str, Group] = {}
        self._left_out: set[str] = set()
        self.buckets = Buckets(layout, served)

    def forget_trainers(self) -> None:
        for group in list(self._groups.values()):
            self._leave(group)
        self.buckets.drop()

    def carry_out(self, action: Update) -> Job:
        match action:
            case UpdateFromDisk():
                read = functools.partial(read_checkpoint, action.model_path, self._layout)
                staging = yield from self._reader.run(read)
                return self._swap_in(staging, action.version, action.model_path)
            case UpdateFromTensors():
                return (yield from self._take_tensors(action))
            case JoinGroup():
                return (yield from self._join(action))
            case LeaveGroup():
                self._leave(self._group(action.group))
                return "Left the group."
            case UpdateFromGroup():
                return (yield from self._take_bucket(action))
            case RefuseBucket():
                self.buckets.fail()
                for group in list(self._groups.values()):
                    self._leave(group)
                return ""
            case BeginUpdate():
                if action.group is not None:
                    self._group(action.group).check(action.port)
                return self.buckets.begin()
            case EndUpdate():
                return self.buckets.end(action.version)

    def _swap_in(self, staging: Staging, version: str | None, path: str = "") -> str:
        self.buckets.supersede()
        return self._served.swap(staging, version, path=path)

    def _take_tensors(self, update: UpdateFromTensors) -> Job:
        self._warn_of_extra_heads(update.tensors)
        stage = functools.partial(stage_tensors, update, self._layout)
        staging = (yield from self._reader.run(stage)) if update.address else stage()
        return self._swap_in(staging, update.version)

    def _join(self, terms: JoinGroup) -> Job:
        if terms.group in self._groups:  # its trainer was restarted
            self._leave(self._groups[terms.group])
        if len(self._groups) == _MOST_GROUPS:
            raise InvalidRequest(f"the server is in {_MOST_GROUPS} groups already; destroy some")
        try:
            group = self._groups[terms.group] = Group(terms, self._timeout)
        except OSError as error:
            raise InvalidRequest(f"cannot start a process for the group: {error}") from None
        try:
            yield from in_thread(group.thread, group.join)
        except InvalidRequest:
            self._leave(group)
            raise
        return "Joined the group."

    def _take_bucket(self, bucket: UpdateFromGroup) -> Job:
        if bucket.group not in self._groups:
            self.buckets.fail()
        group = self._group(bucket.group)
        self.buckets.arriving += 1
        try:
            self._check_size(bucket)
            # Even a bucket that will be refused is received first, so that the trainer's broadcasts return.
            named = yield from in_thread(group.thread, functools.partial(group.receive, bucket.tensors))
        except InvalidRequest as error:
            self.buckets.lose((tensor.name for tensor in bucket.tensors), bucket.version)
            self._leave(group)  # it is out of step
            raise InvalidRequest(f"{error}. The old weights still serve, and the server has left the group") from None
        finally:
            self.buckets.arriving -= 1
        self._warn_of_extra_heads(bucket.tensors)
        return self.buckets.add(named, bucket.version)

    def _warn_of_extra_heads(self, tensors: Iterable[Tensor]) -> None:
        """Once, since a trainer sends them at every step."""
        if new := sorted({tensor.name for tensor in tensors if is_extra_head(tensor.name)} - self._left_out):
            _log.warning("an update has tensors that the language model does not use: %s", listed(new))
            self._left_out.update(new)

    def _check_size(self, bucket: UpdateFromGroup) -> None:
        """Twice the model leaves room for a tied head, and for buffers."""
        elements = sum(math.prod(size or 1 for size in tensor.shape) for tensor in bucket.tensors)
        if elements > 2 * sum(map(math.prod, self._layout.shapes.values())):
            raise InvalidRequest("the bucket's shapes come to more than twice the model")

    def _group(self, name: str) -> Group:
        if name not in self._groups:
            raise InvalidRequest(
                f"the server is in no group {name[:200]!r}; call /init_weights_update_group first, "
                "or /init_weight_transfer_engine for vLLM's routes"
            )
        return self._groups[name]

    def _leave(self, group: Group) -> None:
        for name in [name for name, other in self._groups.items() if other is group]:
            self._groups.pop(name).close()
            self.buckets.group_left()
