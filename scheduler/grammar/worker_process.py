"""The tokenizer's process, and the workers that fork from it. Each ends when the scheduler closes its socket."""

import contextlib
import ctypes
import faulthandler
import fcntl
import functools
import gc
import os
import resource
import select
import signal
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
from llguidance import LLMatcher
from msgspec.structs import replace

from samebit.base.errors import InvalidRequest
from samebit.processes.memory_file import memory_file
from samebit.scheduler.grammar.channel import Start, receive_order
from samebit.scheduler.grammar.interface import SLOW_SECONDS, Compile, Follow, Mask, Refusal
from samebit.scheduler.grammar.parser import compile_grammar, consume, load_tokens, next_mask

_PR_SET_CHILD_SUBREAPER = 36
_COMPILING_AT_ONCE = 2  # one slow grammar holds up no other, and many leave the steps their cores
_REPLAYED_IN_A_TURN = 256  # tokens
_CACHE_SHARE = 1 / 8  # of the memory limit, that a choice's masks may add before its worker is replaced


class _Process:
    """What a process has built so far. Its forks go on from there."""

    _first: Mask  # in a grammar's worker and its forks, like the next
    _locks: int

    def __init__(self, start: Start) -> None:
        self._tokens = load_tokens(start.tokenizer_json, start.vocab_size)
        self._limits = start.limits
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # a fork takes time for each page
        gc.freeze()  # a collection in a fork would copy every page
        self._base, self._niceness = _address_space(), os.nice(0)

    def serve_grammars(self, channel: socket.socket) -> None:
        turns: list[socket.socket] = []  # each closes when its grammar has compiled, or its worker has died
        while isinstance(order := (received := receive_order(channel))[0], Compile):
            if len(turns) == _COMPILING_AT_ONCE:
                turns.remove(ended := select.select(turns, [], [])[0][0])
                ended.close()
            own, unused = received[1]
            ours, turn = socket.socketpair()
            turns.append(ours)
            with own, unused, turn:
                _fork(own, channel, functools.partial(self._serve_grammar, order, own, turn))

    def _serve_grammar(self, order: Compile, channel: socket.socket, turn: socket.socket) -> None:
        _limit_memory(self._base + self._limits.max_grammar_memory)
        with turn, self._time_limit() if order.timed else contextlib.nullcontext():
            parser = compile_grammar(order.grammar, self._tokens)
            first = next_mask(parser)
        channel.send(msgspec.msgpack.encode(replace(first, memory=_address_space() - self._base)))
        self._lower_priority(order.niceness)
        self._first, self._locks = first, memory_file()
        while isinstance(follow := (received := receive_order(channel))[0], Follow):
            own, unused = received[1]
            with own, unused:
                _fork(own, channel, functools.partial(self._serve_choice, follow, parser, own, unused))

    def _serve_choice(self, order: Follow, parser: LLMatcher, channel: socket.socket, unused: socket.socket) -> None:
        """A mask leaves a state in the lexer for each token that it tried. Replaying the tokens leaves far fewer."""
        self._lower_priority(order.niceness)
        _end_when_closed(unused)
        self._replay(parser, order.tokens)
        mask, bloated = self._first, _address_space() + _CACHE_SHARE * self._limits.max_grammar_memory
        while isinstance(latest := receive_order(channel)[0], int):
            with self._turn_if(mask.seconds > SLOW_SECONDS), self._time_limit():
                mask = next_mask(parser, latest)
            channel.send(msgspec.msgpack.encode(replace(mask, bloated=_address_space() > bloated)))

    def _replay(self, parser: LLMatcher, tokens: tuple[int, ...]) -> None:
        """A client may have chosen them, so each has the time limit of a mask, and many choices take turns."""
        for start in range(0, len(tokens), _REPLAYED_IN_A_TURN):
            with self._turn_if(len(tokens) > _REPLAYED_IN_A_TURN):
                for token in tokens[start : start + _REPLAYED_IN_A_TURN]:
                    with self._time_limit():
                        consume(parser, token)

    def _lower_priority(self, niceness: int) -> None:
        os.nice(max(0, self._niceness + niceness - os.nice(0)))

    @contextlib.contextmanager
    def _turn_if(self, slow: bool) -> Iterator[None]:
        """A grammar's slow choices share half of the cores. Dozens of busy processes hold up a step at any niceness."""
        if not slow:
            yield
            return
        byte = os.getpid() % max(1, len(os.sched_getaffinity(0)) // 2)
        fcntl.lockf(self._locks, fcntl.LOCK_EX, 1, byte)  # the system unlocks it if this process dies
        yield
        fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, byte)

    @contextlib.contextmanager
    def _time_limit(self) -> Iterator[None]:
        """It counts this process's own CPU time, so waiting for a core costs a grammar nothing."""
        signal.setitimer(signal.ITIMER_PROF, self._limits.max_grammar_ms / 1000)
        yield
        signal.setitimer(signal.ITIMER_PROF, 0)


def _fork(channel: socket.socket, parents: socket.socket, serve: Callable[[], None]) -> None:
    with contextlib.suppress(OSError):  # the scheduler sees that there is no worker
        if os.fork():
            return
        try:
            parents.close()
            _dump_faults_to(channel)
            serve()
        except InvalidRequest as error:
            channel.send(msgspec.msgpack.encode(Refusal(str(error), error.param)))
        except MemoryError:
            os.abort()
        finally:
            os._exit(0)


def _end_when_closed(unused: socket.socket) -> None:
    """Nothing is ever sent on it, so SIGIO means that the choice is over. That stops even native code."""
    fcntl.fcntl(unused, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(unused, fcntl.F_SETFL, os.O_ASYNC)


def _dump_faults_to(channel: socket.socket) -> None:
    """Either limit ends the process by a signal. The dump tells the scheduler that it was no kill from outside."""
    faulthandler.enable(channel, all_threads=False)
    faulthandler.register(signal.SIGPROF, channel, all_threads=False, chain=True)
    with open(os.devnull, "wb") as nowhere:  # Rust's last words may quote the grammar, which the log must not
        os.dup2(nowhere.fileno(), 2)


def _address_space() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()


def _limit_memory(size: int) -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (size if hard == resource.RLIM_INFINITY else min(size, hard), hard))


def main() -> None:
    # It adopts the workers whose parent has ended, and the system clears them all away.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # when the machine runs out of memory, these go before the server
        Path("/proc/self/oom_score_adj").write_text("1000")
    channel = socket.socket(fileno=0)
    start, _ = receive_order(channel)
    assert isinstance(start, Start)
    _Process(start).serve_grammars(channel)
    with contextlib.suppress(ChildProcessError):
        os.wait()  # for all of them


if __name__ == "__main__":
    main()
