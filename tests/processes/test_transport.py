"""The transport between replicas, on loopback."""

import contextlib
import gc
import signal
import socket
import subprocess
import sys
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import psutil
import pytest
import zmq

from samebit.base.errors import FatalError
from samebit.multihost.address import Address
from samebit.multihost.transfer import ZmqTransport

SECRET = "sixteen characters or more"
PATIENCE = 60  # seconds, which no passing test waits for
NEVER = 3600

PEER = """
import sys, threading
from samebit.multihost.address import Address
from samebit.multihost.transfer import ZmqTransport

woken = threading.Event()
transport = ZmqTransport(Address("127.0.0.1", 0), None, 3600, woken.set)
print(transport.address, flush=True)
if sys.argv[1:]:
    transport.ask(sys.argv[1], b"", 3600)
woken.wait()
print("woken", flush=True)
sys.stdin.read()
"""


class Replica(ZmqTransport):
    def __init__(self, host="127.0.0.1", port=0, secret=None, silence=NEVER):
        self.wakes, self.wakers = threading.Semaphore(0), set()
        super().__init__(Address(host, port), secret, silence, self.wake)

    def wake(self):
        self.wakers.add(threading.current_thread())
        self.wakes.release()

    def wait(self, times=1):
        assert all(self.wakes.acquire(timeout=PATIENCE) for _ in range(times))


@pytest.fixture
def replica():
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(contextlib.closing(Replica(**options)))


@contextlib.contextmanager
def peer_process(*to_ask):
    """A replica that never answers."""
    command = [sys.executable, "-c", PEER, *to_ask]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


def exchange(asker, giver, answer=lambda question: [question], address=None):
    future = asker.ask(address or giver.address, b"tide", NEVER)
    giver.wait()
    giver.serve(answer)
    asker.wait()
    return future.result(PATIENCE)


def failure(future):
    error = future.exception(PATIENCE)
    assert isinstance(error, OSError)
    return str(error)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("secret", [None, SECRET])
def test_an_answer_arrives_frame_for_frame(replica, secret):
    asker, giver = replica(secret=secret), replica(secret=secret)
    numbers = np.arange(5_000_001, dtype=np.int32)
    for frames in [], [b""], [b"a", b"", numbers.data, numbers[: 2 << 20].data, b"z"]:
        received = exchange(asker, giver, lambda _, frames=frames: frames)
        assert list(map(bytes, received)) == list(map(bytes, frames))


def test_a_frame_is_not_copied_to_be_sent_and_is_put_together_once(replica):
    asker, giver, frame = replica(), replica(), bytes(32 << 20)
    tracemalloc.start()
    try:
        exchange(asker, giver, lambda _: [frame])
        assert tracemalloc.get_traced_memory()[1] < 1.1 * len(frame)
    finally:
        tracemalloc.stop()


def test_questions_from_many_threads_get_their_own_answers_and_one_thread_wakes(replica):
    both, questions = replica(), [b"%d" % number for number in range(50)]
    with ThreadPoolExecutor(4) as pool:
        futures = list(pool.map(lambda question: both.ask(both.address, question, NEVER), questions))
    both.wait(len(questions))
    both.serve(lambda question: [question, threading.current_thread().name.encode()])
    both.wait(len(questions))
    assert [future.result(0) for future in futures] == [[question, b"MainThread"] for question in questions]
    assert len(both.wakers) == 1 and threading.current_thread() not in both.wakers


def test_a_host_may_be_a_name(replica, monkeypatch):
    look_up = socket.getaddrinfo

    def resolver(host, *more, **options):
        if host == "unknown.test":
            raise socket.gaierror("no such name")
        return look_up(host.replace("giver.test", "127.0.0.1"), *more, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    asker, giver = replica(), replica(host="giver.test")
    assert "no such name" in failure(asker.ask("unknown.test:1", b"", NEVER))
    assert exchange(asker, giver, address=giver.address.replace("127.0.0.1", "giver.test")) == [b"tide"]


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_replicas_may_differ_in_their_address_family(replica):
    four, six = replica(), replica(host="::1")
    assert six.address.startswith("[::1]:")
    assert exchange(four, six) == exchange(six, four) == [b"tide"]


def test_a_port_in_use_names_the_flag(replica):
    with pytest.raises(FatalError, match=r"cannot listen on 127.0.0.1:\d+ \(--ring-listen\)"):
        replica(port=Address.parse(replica().address).port)


@pytest.mark.parametrize(("asker_has", "giver_has"), [(None, SECRET), (SECRET, None), (SECRET.upper(), SECRET)])
def test_a_replica_with_another_secret_is_not_heard(replica, asker_has, giver_has):
    asker, giver = replica(secret=asker_has), replica(secret=giver_has)
    assert "--ring-secret" in failure(asker.ask(giver.address, b"", NEVER))
    assert not giver.wakers


def test_the_givers_public_key_does_not_admit_an_asker(replica):
    asker, giver = replica(secret=SECRET), replica(secret=SECRET)
    asker._secret._client = zmq.curve_keypair()[1]
    assert "--ring-secret" in failure(asker.ask(giver.address, b"", NEVER))
    assert not giver.wakers


def test_a_bad_address_or_question_fails_alone(replica):
    asker, giver = replica(), replica()
    assert "expected HOST:PORT" in failure(asker.ask("ipc:///nowhere", b"", NEVER))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "refused" in failure(asker.ask(f"127.0.0.1:{deaf.getsockname()[1]}", b"", NEVER))
    with pytest.raises(OSError, match="it failed with ValueError"):
        exchange(asker, giver, int)
    assert exchange(asker, giver) == [b"tide"]


def test_a_fatal_error_reaches_the_scheduler(replica):
    def answer(question):
        raise FatalError("a rank has died")

    with pytest.raises(FatalError):
        exchange(replica(), replica(), answer)


def test_garbled_messages_harm_nothing_else(replica):
    asker, giver, pack = replica(), replica(), msgspec.msgpack.encode
    with zmq.Context() as context, context.socket(zmq.ROUTER) as garbler, context.socket(zmq.DEALER) as stray:
        address = f"127.0.0.1:{garbler.bind_to_random_port('tcp://127.0.0.1')}"
        for messages in [b"\xc1"], [pack({})], [pack([-1])], [pack([2**62])], [pack([3]), b"ab"], [pack([3]), b"abcd"]:
            future = asker.ask(address, b"", NEVER)
            name, _ = garbler.recv_multipart()
            for message in messages:
                garbler.send_multipart([name, message])
            assert address in failure(future)
        stray.connect(f"tcp://{giver.address}")
        stray.send_multipart([b"two", b"parts"])
        stray.send(b"one")
        giver.wait()
        heard = []
        giver.serve(lambda question: heard.append(question) or [])
    assert heard == [b"one"]
    assert exchange(asker, giver) == [b"tide"]


def test_a_busy_replica_is_not_silent_so_its_asker_waits_its_own_time(replica):
    asker, giver = replica(silence=0.5), replica(silence=0.5)
    assert "1.2 s have passed" in failure(asker.ask(giver.address, b"", 1.2))


@pytest.mark.parametrize(("blow", "silence"), [(signal.SIGKILL, NEVER), (signal.SIGSTOP, 0.5)])
def test_a_question_fails_when_its_peer_dies_or_freezes(replica, blow, silence):
    asker = replica(silence=silence)
    with peer_process() as (process, address):
        future = asker.ask(address, b"", NEVER)
        assert process.stdout.readline() == "woken\n"
        process.send_signal(blow)
        assert "broke, or fell silent" in failure(future)
        assert address in failure(asker.ask(address, b"", NEVER))


def test_an_answer_that_a_frozen_asker_does_not_read_is_let_go(replica):
    giver, frames = replica(silence=0.5), [np.zeros(64 << 20, np.uint8)]
    frame = weakref.ref(frames[0])
    with peer_process(giver.address) as (process, _):
        giver.wait()
        process.send_signal(signal.SIGSTOP)
        giver.serve(lambda _: [frames.pop().data])
        until(lambda: frame() is None)


def test_closing_fails_questions_at_both_ends(replica):
    leaving, staying = replica(), replica()
    own, others = leaving.ask(staying.address, b"", NEVER), staying.ask(leaving.address, b"", NEVER)
    leaving.wait()
    leaving.close()
    leaving.serve(lambda question: [question])
    assert "closed" in failure(own) and "closed" in failure(leaving.ask(staying.address, b"", NEVER))
    assert "broke" in failure(others)


def test_no_sockets_pile_up_as_peers_come_and_go(replica):
    def meet():
        with contextlib.closing(Replica()) as passing:
            assert exchange(staying, passing) == [b"tide"]
            passing.ask(staying.address, b"", NEVER)
            staying.wait()
        staying.serve(lambda question: [question])

    staying = replica()
    meet()
    gc.collect()
    before = psutil.Process().num_fds()
    for _ in range(30):
        meet()
    until(lambda: psutil.Process().num_fds() <= before)
