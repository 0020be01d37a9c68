"""What `samebit bench` launches: a model's shape, and other commits. These are stand-ins, with no C++ to compile."""

import json
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from shapes import TINY

from samebit.base.errors import FatalError
from samebit.cli.bench.commits import find_commit, python_for
from samebit.cli.bench.shapes import SHAPES, read_shape, write_model

BENCH = [Path(sys.executable).parent / "samebit", "bench"]
PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]

[project]
name = "samebit"
"""
BACKEND = """
import pathlib, zipfile

def build_wheel(folder, *args, **kwargs):
    with zipfile.ZipFile(f"{folder}/samebit-0-py3-none-any.whl", "w") as wheel:
        for path in pathlib.Path("samebit").iterdir():
            wheel.write(path)
        metadata = "Metadata-Version: 2.1\\nName: samebit\\nVersion: 0\\nRequires-Dist: torch<0"
        wheel.writestr("samebit-0.dist-info/METADATA", metadata)
        wheel.writestr("samebit-0.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
        wheel.writestr("samebit-0.dist-info/RECORD", "")
    return "samebit-0-py3-none-any.whl"
"""
SERVER = """
import asyncio, sys
from aiohttp import web

async def refuse(request):
    return web.Response(status=418, text=" ".join(sys.argv[5:]))

async def serve():
    await (runner := web.ServerRunner(web.Server(refuse))).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(f"samebit is ready at http://127.0.0.1:{runner.addresses[0][1]} as of old. Try: it", flush=True)
    await asyncio.Future()

asyncio.run(serve())
"""


def commit(tag, files):
    for name, text in files.items():
        Path(name).write_text(text)
    git = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com"]
    for arguments in ["init", "-q"], ["add", "."], ["commit", "-qm", tag], ["tag", tag]:
        subprocess.run([*git, *arguments], check=True)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    (folder := tmp_path / "a checkout" / "samebit").mkdir(parents=True)
    monkeypatch.chdir(folder.parent)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    commit("foreign", {"backend.py": BACKEND})
    package = {"samebit/__init__.py": "AGE = 'old'", "samebit/launch_server.py": SERVER}
    commit("old", {"pyproject.toml": PYPROJECT} | package)
    commit("broken", {"backend.py": "raise SystemExit(1)", "samebit/__init__.py": "AGE = 'new'"})
    return folder.parent


def test_a_commit_runs_its_own_code_on_our_packages_and_is_built_once(checkout, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir("samebit")
    monkeypatch.setenv("PYTHONPATH", str(checkout))
    report = "import samebit, msgspec; print(samebit.AGE, msgspec.__file__)"
    in_a_child = f"import subprocess, sys; subprocess.run([sys.executable, '-P', '-c', {report!r}])"
    for number in range(2):
        python = python_for(find_commit("HEAD~"), tmp_path / str(number))
        assert subprocess.check_output([python, "-P", "-c", in_a_child], text=True) == f"old {msgspec.__file__}\n"
    assert capfd.readouterr().err.count("building") == 1


def test_a_failed_build_leaves_nothing_in_the_cache(checkout, tmp_path):
    with pytest.raises(FatalError, match="cannot build"):
        python_for(find_commit("broken"), tmp_path / "environment")
    assert not [*(tmp_path / "a cache/samebit/commits").iterdir()]


def test_revisions_that_are_none_of_samebits(checkout, monkeypatch):
    for revision, message in ("none", "has no commit none"), ("--all", "has no commit"), ("foreign", "not one of sam"):
        with pytest.raises(FatalError, match=message):
            find_commit(revision)
    monkeypatch.chdir("..")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(Path.cwd().parent))
    with pytest.raises(FatalError, match="needs a git checkout"):
        find_commit("old")
    alone = subprocess.run([*BENCH, "--commit", "old"], capture_output=True, text=True)
    assert alone.returncode == 1 and "needs --launch or --shape" in alone.stderr


def test_a_shape_is_a_name_a_file_or_a_folder(tmp_path):
    keys = read_shape("Qwen3-0.6B") | TINY
    write_model(keys, tmp_path)
    assert read_shape(str(tmp_path)) == read_shape(str(tmp_path / "config.json")) == keys
    with pytest.raises(FatalError, match=r"Llama-9 is neither a config\.json nor one of SmolLM2-135M"):
        read_shape("Llama-9")
    with pytest.raises(FatalError, match=r"tokenizer_config\.json "):
        read_shape(str(tmp_path / "tokenizer_config.json"))


@pytest.mark.slow
def test_the_command_with_a_shape_and_a_commit(checkout):
    Path("tiny.json").write_text(json.dumps(SHAPES["Llama-3.1-8B"] | TINY))
    flags = ["--shape", "tiny.json", "--launch", "--threads 1", "--commit", "old"]
    table = subprocess.check_output([*BENCH, *flags, "--workload", "long", "--runs", "1"], text=True)
    _, ours, peer = table.splitlines()
    assert ours.split()[:2] == ["long", "samebit"] and float(ours.split()[2]) > 0
    assert peer.split()[:5] == ["long", "old", "failed:", "status", "418"]
    assert "--threads 1 --model-path" in peer and "--load-format dummy" in peer
