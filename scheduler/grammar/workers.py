"""The scheduler's ends of the grammars' processes. Nothing here waits, unless it is given a timeout."""

from __future__ import annotations

import contextlib
import os
import resource
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator

import msgspec

from samebit.config.limits import Limits
from samebit.scheduler.grammar.channel import Start, send_order, send_token, socket_pair
from samebit.scheduler.grammar.interface import Compile, Follow, Refusal, Reply

_LOST = Refusal("the grammar's process was killed, or could not start; try again", by_request=False)
_LONGEST_REPLY = 1 << 17  # bytes; a mask of a million tokens
_decode = msgspec.msgpack.Decoder(Reply).decode


class WorkerProcess:
    """A Worker in a process of its own."""

    def __init__(self, limits: Limits, channel: socket.socket, unused: socket.socket | None = None) -> None:
        """The process ends at once when `unused` closes. It would see the end of `channel` only after its work."""
        self._limits = limits
        self._channel = channel
        self._unused = unused

    def fork(self, order: Compile | Follow) -> WorkerProcess | None:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            pairs = [(ours.enter_context(a), theirs.enter_context(b)) for a, b in (socket_pair() for _ in range(2))]
            self._channel.setblocking(False)
            try:
                send_order(self._channel, order, [end for _, end in pairs])
            except BlockingIOError:
                return None
            ours.pop_all()
        return WorkerProcess(self._limits, *(end for end, _ in pairs))

    def send(self, token: int) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` says why
            send_token(self._channel, token)

    def receive(self, timeout: float) -> Reply | None:
        self._channel.settimeout(timeout)
        try:
            # A worker may answer and end during one call, which then reports the end ahead of the answer.
            packet = self._channel.recv(_LONGEST_REPLY) or self._channel.recv(_LONGEST_REPLY)
        except (BlockingIOError, TimeoutError):
            return None
        except ConnectionResetError:  # it left a token unread. Its last words, if any, come next
            return self.receive(0)
        try:
            return _decode(packet) if packet else _LOST
        except msgspec.DecodeError:  # a fault's dump. Which limit came first may vary, so the answer names both
            return Refusal(
                f"the grammar takes more than {self._limits.max_grammar_ms} ms of CPU time to compile or for one token "
                f"(--max-grammar-ms), or more than its share of {self._limits.max_grammar_memory} bytes "
                "(--max-grammar-memory)"
            )

    def close(self) -> None:
        self._channel.close()
        if self._unused:
            self._unused.close()


class WorkerProcesses:
    """The Workers of one tokenizer. Its process starts with the first grammar, so a server without any pays nothing."""

    def __init__(self, tokenizer_json: str, vocab_size: int, limits: Limits) -> None:
        self._start = Start(tokenizer_json, vocab_size, limits)
        self._root: WorkerProcess | None = None

    def fork(self, order: Compile) -> WorkerProcess | None:
        if self._root:
            with contextlib.suppress(ConnectionError):  # it was killed, so it is started again
                return self._root.fork(order)
            self.close()
        self._root = self._launch()
        return self._root.fork(order)

    def close(self) -> None:
        if self._root:
            self._root.close()
        self._root = None

    def _launch(self) -> WorkerProcess:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # two sockets for each running choice
        ours, theirs = socket_pair()
        command = [sys.executable, "-P", "-m", "samebit.scheduler.grammar.worker_process"]
        # A process with threads cannot fork safely, and a backtrace would count towards a grammar's limits.
        environment = os.environ | {"TOKENIZERS_PARALLELISM": "false", "RUST_BACKTRACE": "0"}
        # llguidance recurses once for each link in a chain of rules, so the stack may take all of the memory limit.
        with theirs, _inherited_stack(self._start.limits.max_grammar_memory):
            send_order(ours, self._start)
            process = subprocess.Popen(command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env=environment)
        threading.Thread(target=process.wait, daemon=True).start()
        return WorkerProcess(self._start.limits, ours)


@contextlib.contextmanager
def _inherited_stack(size: int) -> Iterator[None]:
    """A process cannot give itself a large stack, since its memory is laid out before it runs."""
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    resource.setrlimit(resource.RLIMIT_STACK, (size if hard == resource.RLIM_INFINITY else min(size, hard), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_STACK, (soft, hard))
