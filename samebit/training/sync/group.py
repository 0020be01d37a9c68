"""An update by broadcast. Each server has a group of its own with the trainer, so a failure ends only that one."""

import contextlib
import datetime
import socket
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed
from torch import Tensor

from samebit.training.sync import channels
from samebit.training.sync.servers import QUICK_SECONDS, Refused, Remote, ServerError
from samebit.training.sync.threads import in_background

dist: Any = torch.distributed  # its types lack the stores and the back ends
_Result = TypeVar("_Result")
_NAME = "send_weights"  # always the same, so that a trainer that is restarted takes its old group's place
_PATIENCE = datetime.timedelta(minutes=10)  # the server's own timeout is shorter, and it says more
_GRACE_SECONDS = 2


@dataclass(frozen=True)
class _Group:
    """A bare back end, of which torch.distributed's registry and default group know nothing."""

    kind: str
    port: int
    backend: Any


_joined: dict[str, _Group] = {}  # by URL. A group that is in use is not here


class GroupChannel:
    """Buckets between /begin_weight_update and /end_weight_update. One travels while the next is filled."""

    def __init__(self, server: Remote, kind: str, version: str | None) -> None:
        self.servers = [server]
        self._server = server
        self._kind = kind
        self._version = version
        self._group: _Group | None = None
        self._bucket: dict[str, Tensor] = {}
        self._bytes = 0
        self._sending: Future[None] | None = None

    def open(self) -> None:
        if (group := _joined.pop(self._server.name, None)) and group.kind == self._kind:
            with contextlib.suppress(Refused):  # it has left the group, or was restarted
                return self._begin(group)
        if group:
            _abort(group)
        self._begin(_join(self._server, self._kind))

    def add(self, name: str, tensor: Tensor) -> None:
        self._bucket[name] = tensor if self._kind == "nccl" else tensor.cpu()
        self._bytes += tensor.nbytes
        if self._bytes >= channels.BUCKET_BYTES:
            self._dispatch()

    def flush(self) -> None:
        self._dispatch()
        self._await_bucket()

    def commit(self, number: int) -> str:
        reply = self._server.post("/end_weight_update", weight_version=self._version)
        assert self._group
        _joined[self._server.name], self._group = self._group, None
        return str(reply["weight_version"])

    def close(self) -> None:
        if self._group is None:
            return
        with contextlib.suppress(ServerError):
            with contextlib.suppress(Refused):
                self._server.post("/destroy_weights_update_group", QUICK_SECONDS, group_name=_NAME)
            if self._sending:
                wait([self._sending], QUICK_SECONDS)
            # An empty update drops the buckets, which would take up memory, or be served at the end of a pause.
            self._server.post("/begin_weight_update", QUICK_SECONDS)
            self._server.post("/end_weight_update", QUICK_SECONDS)
        _abort(self._group)

    def _begin(self, group: _Group) -> None:
        self._server.post("/begin_weight_update", group_name=_NAME, master_port=group.port)
        self._group = group

    def _await_bucket(self) -> None:
        if self._sending:
            self._sending.result()

    def _dispatch(self) -> None:
        self._await_bucket()
        self._sending = in_background(self._send, self._bucket) if self._bucket else None
        self._bucket, self._bytes = {}, 0

    def _send(self, bucket: dict[str, Tensor]) -> None:
        def broadcast(_: object) -> None:
            assert self._group
            for tensor in bucket.values():
                self._group.backend.broadcast(tensor.view(-1), 0).wait()

        dtypes, shapes = zip(*((str(tensor.dtype), tensor.shape) for tensor in bucket.values()), strict=True)
        body = {"names": list(bucket), "dtypes": dtypes, "shapes": shapes}
        _during_call(self._server, "/update_weights_from_distributed", body, broadcast)


def _join(server: Remote, kind: str) -> _Group:
    members, (family, host) = server.info()["tp_size"], server.way_back()
    listener = socket.create_server((host, 0), family=family)
    port = listener.getsockname()[1]
    store = dist.TCPStore(host, port, is_master=True, timeout=_PATIENCE, master_listen_fd=listener.detach())

    def connect(call: Future[Any]) -> Any:
        # The server's end is made by torch's helper, which puts these prefixes before its keys.
        prefixed = store
        for prefix in _NAME, f"{_NAME}/", "cuda/" if kind == "nccl" else "cpu/":
            prefixed = dist.PrefixStore(prefix, prefixed)
        if kind == "nccl":  # it connects at the first broadcast
            return dist.ProcessGroupNCCL(prefixed, 0, 1 + members, dist.ProcessGroupNCCL.Options())
        while store.num_keys() < members:  # gloo's wait for the others cannot be broken off, so they go first
            if wait([call], 0.01).done:
                return None
        return dist.ProcessGroupGloo(prefixed, 0, 1 + members, _PATIENCE)

    body = {"master_address": host, "master_port": port, "rank_offset": 1, "world_size": 1 + members, "backend": kind}
    return _Group(kind, port, _during_call(server, "/init_weights_update_group", body, connect))


def _during_call(server: Remote, route: str, body: dict[str, Any], own: Callable[[Future[Any]], _Result]) -> _Result:
    """Does the trainer's part while the server's call is open. Each waits for the other, and either may fail alone."""
    call = in_background(lambda: server.post(route, group_name=_NAME, **body))
    part = in_background(own, call)
    both: list[Future[Any]] = [call, part]
    wait(both, return_when=FIRST_EXCEPTION)
    wait(both, _GRACE_SECONDS)
    if call.done():
        call.result()  # its error says more than a closed connection's
    if error := part.exception():
        first_line = str(error).strip().partition("\n")[0]
        raise ServerError(f"the group with {server.name} broke: {first_line}")
    return part.result()


def _abort(group: _Group) -> None:
    if group.kind == "nccl":  # or its kernels would wait for ever
        group.backend.abort()
