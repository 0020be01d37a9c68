"""The CPU image, built by buildah and run from its own root. It needs no registry: mmdebstrap makes the base."""

import ast
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import aiohttp
import psutil
import pytest

from samebit.config.settings import Settings
from samebit.engine import prepare_model

from support.client import until_status
from support.cluster import tool
from support.image import CHECKOUT
from support.load import bits, routed_requests
from support.models import SMOL
from support.network import Host, needs_root
from support.server import launch, running

pytestmark = [pytest.mark.slow, needs_root]
# What the Dockerfile counts on in python:3.11-slim-bookworm.
BASE_PACKAGES = "python-is-python3,python3-venv,libpython3-dev,ca-certificates"


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    """The start of its command, with a store of its own that has the image `samebit`."""
    folder = tmp_path_factory.mktemp("buildah")
    command = [tool("buildah"), "--root", folder / "store", "--runroot", folder / "state"]

    def run(*arguments):
        subprocess.run([*command, *arguments], check=True)

    base = folder / "base.tar"
    subprocess.run([tool("mmdebstrap"), "--variant=apt", f"--include={BASE_PACKAGES}", "bookworm", base], check=True)
    try:
        run("from", "--name=empty", "scratch")
        run("add", "empty", base, "/")
        run("config", "--env=PATH=/usr/sbin:/usr/bin:/sbin:/bin", "empty")
        run("commit", "empty", "debian-python")
        run(
            "build", "--isolation=chroot", "--pull-never", "--from=debian-python", "--build-arg=TORCH_INDEX=",
            *pip_as_here(folder), "--tag=samebit", "--file", CHECKOUT / "deploy/Dockerfile", CHECKOUT,
        )  # fmt: skip
        run("from", "--name=container", "--pull-never", "samebit")
        yield command
    finally:
        run("rm", "--all")
        run("rmi", "--all", "--force")


def pip_as_here(folder):
    """Mounts that make the build's pip find its packages where this host's does."""
    lines = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True).splitlines()
    found = {key.partition(".")[2]: ast.literal_eval(value) for key, value in (line.split("=", 1) for line in lines)}
    settings = {key: found[key] for key in ("index-url", "find-links", "cert", "proxy") if key in found}
    (folder / "pip.conf").write_text("[global]\n" + "".join(f"{key} = {value}\n" for key, value in settings.items()))
    paths = [word for value in settings.values() for word in value.split() if Path(word).exists()]
    return [f"--volume={folder}/pip.conf:/etc/pip.conf:ro", *(f"--volume={path}:{path}:ro" for path in paths)]


def inside(buildah, *command, options=()):
    """chroot, since an OCI runtime needs cgroups of a kind that not every host has."""
    return [*buildah, "run", "--isolation=chroot", *options, "container", "--", *command]


def config_of_image(buildah):
    return json.loads(subprocess.check_output([*buildah, "inspect", "samebit"]))["OCIv1"]["config"]


async def test_its_own_command_gives_the_bits_of_the_checkout_and_stops_on_sigterm(buildah, tmp_path):
    model = shutil.copytree(prepare_model(Settings(model_path=SMOL)).folder, tmp_path / "model")
    requests = routed_requests("/model")
    for file in model.iterdir():
        file.chmod(0o644)  # for the image's user
    with launch(model, "--served-model-name", "/model") as server:
        async with server.client() as client:
            expected = [await bits(client, *request) for request in requests]
    config = config_of_image(buildah)
    command = inside(buildah, *config["Entrypoint"], "--model-path=/model", options=[f"--volume={model}:/model:ro"])
    with Host("image") as host, host.visited(), running(command) as container:
        [port] = config["ExposedPorts"]
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port.removesuffix('/tcp')}") as client:
            await until_status(client, "/ready", 200)
            assert [await bits(client, *request) for request in requests] == expected
        processes = psutil.Process(container.process.pid).children(recursive=True)
        [first] = [process for process in processes if process.name() == "launch_server"]
        assert first.uids().real == 10001
        os.kill(first.pid, signal.SIGTERM)
        assert container.process.wait(30) == 0


def test_it_has_the_router_and_a_home_to_write_in_but_no_compiler(buildah):
    script = "python -c 'import sglang_router.launch_router' && touch ~/file && ! command -v g++"
    subprocess.run(inside(buildah, "sh", "-c", script), check=True)
