"""A start without standard streams, or without a temporary folder."""

import os
import subprocess
import sys

import pytest

from samebit.base.errors import FatalError
from samebit.config.settings import Settings
from samebit.processes.ipc import IpcLink
from samebit.processes.supervisor import Supervisor

from support.client import until_status, whole
from support.models import save, tiny_llama
from support.scripted import CONFIG
from support.server import LAUNCH, children_of, free_ports, running, watching

ALL_CLOSED = "<&- >&- 2>&-"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tiny_llama(), tmp_path_factory.mktemp("model"))


def closing(streams):
    return ["sh", "-c", f'exec "$@" {streams}', "sh"]


@pytest.mark.parametrize(
    "streams", [ALL_CLOSED, *(pytest.param(one, marks=pytest.mark.slow) for one in ALL_CLOSED.split())]
)
async def test_a_server_with_closed_streams_serves_and_ends_with_status_0(folder, streams):
    [port] = free_ports(1)
    with running([*closing(streams), *LAUNCH, "--model-path", folder, "--port", port]) as server:
        server.url = f"http://127.0.0.1:{port}"
        async with server.client() as client:
            await until_status(client, "/ready", 200)
            await whole(client, prompt="Sea", max_tokens=2)
        children = children_of(server.process.pid)
        pids = [server.process.pid, *children.values()]
        outputs = {os.readlink(f"/proc/{pid}/fd/{number}") for pid in pids for number in (1, 2)}
        with watching(children) as ended:
            server.process.terminate()
            assert server.process.wait(30) == 0 and ended(30)
        assert outputs <= {os.devnull, str(server.log)}  # no socket has taken their place


@pytest.mark.slow
def test_the_python_engine_and_its_children_run_with_closed_streams(folder, tmp_path):
    script = """if True:
        import os, pathlib, psutil, sys
        from samebit import LLM, SamplingParams
        with LLM(sys.argv[1]) as llm:
            [output] = llm.generate("Sea", SamplingParams(max_tokens=3, ignore_eos=True))
            files = {os.readlink(f"/proc/{child.pid}/fd/{n}") for child in psutil.Process().children() for n in (1, 2)}
        pathlib.Path(sys.argv[2]).write_text(f"{len(output.outputs[0].token_ids)} {files}")
    """
    with running([*closing(ALL_CLOSED), sys.executable, "-c", script, folder, tmp_path / "result"]) as program:
        assert program.process.wait(120) == 0
    assert (tmp_path / "result").read_text() == "3 {'/dev/null'}"


def test_without_a_temporary_folder_one_line_says_so(folder, tmp_path):
    on_full_disks = ["prlimit", "--fsize=0"]
    command = [*on_full_disks, *LAUNCH, "--model-path", folder, "--port", "0"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith("samebit: error: no temporary folder") and "TMPDIR" in line


async def test_a_temporary_folder_that_has_gone_is_named(monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/no/such/folder")
    with pytest.raises(FatalError, match=r"/no/such/folder.*TMPDIR"):
        async with Supervisor.start(["detokenizer"], Settings(model_path="toy"), CONFIG):
            pass


def test_a_folder_that_cannot_hold_a_socket_is_named(tmp_path):
    with pytest.raises(FatalError, match=r"gone.*TMPDIR"):
        IpcLink.of("scheduler", tmp_path / "gone")
