"""The log and the ready line, where they cannot be written. A limit on a file's size stands for a full disk."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

from support.client import until_status
from support.cluster import eventually
from support.models import save, tiny_llama
from support.server import LAUNCH, free_ports, running

PRELUDE = """if True:
    import logging, os, resource, sys
    from samebit.config.settings import Settings
    from samebit.processes.log import log_to_stderr
    handler = log_to_stderr(Settings(model_path="", log_format=sys.argv[1]), in_background=sys.argv[2] == "parent")
    def log(*lines):
        for line in lines:
            logging.getLogger("samebit").warning(line)
    def leave_room(size):
        handler.flush()
        resource.setrlimit(resource.RLIMIT_FSIZE, (os.fstat(2).st_size + size, resource.RLIM_INFINITY))
"""


def logged(script, form, process):
    with running([sys.executable, "-c", f"{PRELUDE}\n{script}", form, process]) as program:
        assert program.process.wait(60) == 0
        return program.log.read_text().splitlines()


@pytest.mark.parametrize("process", ["parent", "child"])
def test_the_log_goes_on_after_a_full_disk_and_counts_the_lines_that_were_lost_or_cut(process):
    script = """
log("first"); leave_room(0); log("lost", "lost"); leave_room(999); log("second", "third")
leave_room(11); log("cut short", "lost", "lost"); leave_room(999); log("fourth")
leave_room(0); log("lost"); leave_room(999); handler.close()
"""
    assert [line.removeprefix("samebit: ") for line in logged(script, "text", process)] == [
        "first",
        "second dropped_before=2",
        "third",
        "cu",
        "fourth dropped_before=3",
        "the log ends dropped_before=1",
    ]


def test_a_line_that_is_cut_short_does_not_spoil_the_next_ones_json():
    script = 'leave_room(5); log("cut"); leave_room(1); log("lost"); leave_room(999); log("next"); handler.close()'
    cut, whole = logged(script, "json", "parent")
    assert (cut, json.loads(whole)["message"], json.loads(whole)["dropped_before"]) == ('{"tim', "next", 2)


def test_a_child_has_written_its_line_when_it_is_killed():
    assert logged('log("last words"); os._exit(0)', "text", "child") == ["samebit: last words"]


@contextlib.contextmanager
def full_pipe():
    reader, writer = os.pipe2(os.O_NONBLOCK)
    with open(reader, "rb"), open(writer, "wb", buffering=0) as pipe:
        while pipe.write(bytes(4096)):
            pass
        os.set_blocking(writer, True)
        yield pipe


def test_a_log_that_nobody_reads_does_not_hold_a_child_up():
    command = [sys.executable, "-c", f"{PRELUDE}\nlog(*range(1000)); os._exit(0)", "text", "child"]
    with full_pipe() as pipe:
        assert subprocess.run(command, stderr=pipe, timeout=20).returncode == 0


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tiny_llama(), tmp_path_factory.mktemp("model"))


@contextlib.contextmanager
def detokenizer(folder, stdout):
    """The role that starts soonest."""
    port, inbox, following = free_ports(3)
    place = ["--role", "detokenizer", "--ring-listen", f"127.0.0.1:{inbox}", "--ring-next", f"127.0.0.1:{following}"]
    with running(
        [*LAUNCH, "--model-path", folder, "--port", port, "--drain-timeout", 0, *place], stdout=stdout
    ) as server:
        server.url = f"http://127.0.0.1:{port}"
        yield server
        server.process.terminate()
        assert server.process.wait(20) == 0


def test_a_ready_line_that_cannot_be_written_goes_to_the_log(folder):
    with open("/dev/full", "w") as full, detokenizer(folder, full) as server:
        eventually(lambda: "(No space left on device): samebit is ready at" in server.log.read_text(), 20)


async def test_a_ready_line_that_nobody_reads_holds_nothing_up(folder):
    with full_pipe() as pipe, detokenizer(folder, pipe) as server:
        async with server.client() as client:
            await until_status(client, "/ready", 200)
