"""A git install, serving with only the declared dependencies. test_deploy.py does the same with a wheel."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from support.client import whole
from support.models import SMOL
from support.server import launch

pytestmark = pytest.mark.slow
CHECKOUT = Path(__file__).parents[2]


def install(scripts, requirement):
    subprocess.run([scripts / "pip", "--quiet", "install", "--no-compile", requirement], check=True)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    monkeypatch.setenv("SKBUILD_CMAKE_DEFINE", "SAMEBIT_PORTABLE_ONLY=ON")  # the image's wheel has all the builds
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    scripts = tmp_path / "bin"
    install(scripts, f"torch=={version('torch').partition('+')[0]}")
    install(scripts, f"git+file://{CHECKOUT}")
    subprocess.run([scripts / "python", "-c", "from samebit import *"], check=True, cwd=scripts)
    return scripts


async def test_it_serves(installed):
    [packages] = installed.parent.glob("lib/python*/site-packages")
    [record] = packages.glob("samebit-*.dist-info/RECORD")
    assert {line.split("/")[0] for line in record.read_text().splitlines()} == {"..", "samebit", record.parent.name}
    from_the_checkout = {"command": [installed / "python", "-m", "samebit.launch_server"], "cwd": CHECKOUT}
    for options in {"command": [installed / "launch_server"]}, from_the_checkout:
        with launch(SMOL, **options) as server:
            async with server.client() as client:
                answer = await whole(client, prompt="The capital of France is", max_tokens=1, temperature=0)
        assert answer["choices"][0]["text"] == " Paris"
