"""The tokenizer's process, and the workers that fork from it. Each ends when the scheduler closes its socket."""

import contextlib
import ctypes
import faulthandler
import fcntl
import gc
import os
import resource
import signal
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import msgspec
from llguidance import LLMatcher

from samebit.base.errors import InvalidRequest
from samebit.scheduler.grammar.channel import Start, receive_order
from samebit.scheduler.grammar.interface import Fork, Refusal
from samebit.scheduler.grammar.parser import compile_grammar, load_tokens, next_mask

_PR_SET_CHILD_SUBREAPER = 36
_MOST_SHARES = 8  # of the memory limit; more choices than this each get an eighth


class _Process:
    """What a process has built so far. Its forks go on from there."""

    _parser: LLMatcher

    def __init__(self, start: Start) -> None:
        self._tokens = load_tokens(start.tokenizer_json, start.vocab_size)
        self._limits = start.limits
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # a fork takes time for each page
        gc.freeze()  # a collection in a fork would copy every page
        self._base, self._niceness = _address_space(), os.nice(0)

    def serve(self, channel: socket.socket) -> None:
        while True:
            match receive_order(channel):
                case Fork() as order, [own, unused]:
                    with own, unused, contextlib.suppress(OSError):  # the scheduler sees that it is gone
                        if os.fork() == 0:
                            channel.close()
                            self._work(own, unused, order)
                case int(token), _:
                    with self._time_limit():
                        mask = next_mask(self._parser, token)
                    channel.send(msgspec.msgpack.encode(mask))
                case _:
                    return

    def _work(self, channel: socket.socket, unused: socket.socket, order: Fork) -> NoReturn:
        try:
            _dump_faults_to(channel)
            _limit_memory(self._base + self._limits.max_grammar_memory)
            if order.choices is None:
                self._compile(channel, order)
            else:
                _end_when_closed(unused)
                self._follow(order, order.choices)
            self.serve(channel)
        except InvalidRequest as error:
            channel.send(msgspec.msgpack.encode(Refusal(str(error), error.param)))
        except MemoryError:
            os.abort()
        finally:
            os._exit(0)

    def _compile(self, channel: socket.socket, order: Fork) -> None:
        assert order.grammar is not None
        with self._time_limit():
            self._parser = compile_grammar(order.grammar, self._tokens)
            first = next_mask(self._parser)
        channel.send(msgspec.msgpack.encode(msgspec.structs.replace(first, memory=_address_space() - self._base)))
        self._lower_priority(order)

    def _follow(self, order: Fork, choices: int) -> None:
        self._lower_priority(order)
        if order.grammar is not None:  # it has met the time limit before, and has since left the cache
            self._parser = compile_grammar(order.grammar, self._tokens)
            next_mask(self._parser)
        memory = self._limits.max_grammar_memory
        _limit_memory(min(self._base + memory, _address_space() + memory // min(choices, _MOST_SHARES)))

    def _lower_priority(self, order: Fork) -> None:
        os.nice(max(0, self._niceness + order.niceness - os.nice(0)))

    @contextlib.contextmanager
    def _time_limit(self) -> Iterator[None]:
        """It counts this process's own CPU time, so waiting for a core costs a grammar nothing."""
        signal.setitimer(signal.ITIMER_PROF, self._limits.max_grammar_ms / 1000)
        yield
        signal.setitimer(signal.ITIMER_PROF, 0)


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
    _Process(start).serve(channel)
    with contextlib.suppress(ChildProcessError):
        os.wait()  # for all of them


if __name__ == "__main__":
    main()
