"""A wheel and a git install, each serving from outside the checkout with only the declared dependencies."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from support.client import whole
from support.models import SMOL
from support.server import launch

pytestmark = pytest.mark.slow
CHECKOUT = Path(__file__).parent.parent


def pip(scripts, *arguments):
    subprocess.run([scripts / "pip", "--quiet", *arguments], check=True)


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    environment = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    pip(environment / "bin", "install", f"torch=={version('torch').partition('+')[0]}")
    return environment / "bin"


@pytest.fixture(params=["wheel", "git"])
def installed(request, scripts, tmp_path):
    source = f"git+file://{CHECKOUT}"
    if request.param == "wheel":
        pip(scripts, "wheel", "--no-deps", "--wheel-dir", tmp_path, CHECKOUT)
        [source] = tmp_path.glob("*.whl")
    pip(scripts, "install", source)
    subprocess.run([scripts / "python", "-c", "from samebit import *"], check=True, cwd=scripts)
    yield scripts
    pip(scripts, "uninstall", "--yes", "samebit")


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
