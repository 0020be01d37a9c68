import contextlib
import socket
import sys

import pytest

from .client import ADMIN_KEY, API_KEY, started, started_plainly
from .flags import SETTINGS, flags_for
from .model import write_model

SECRET = "a secret that is long enough"


@pytest.fixture(scope="package")
def release_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("release") / "model")


@pytest.fixture(scope="package")
def plain(release_model):
    """A server with the default settings."""
    with started_plainly(release_model) as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="package")
def roles(release_model):
    """The three roles, with all of SETTINGS. The first has its secrets from flags, and the others from a variable."""
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        addresses = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]
    with contextlib.ExitStack() as stack:
        servers = []
        for number, role in enumerate(["tokenizer-manager", "scheduler", "detokenizer"]):
            words = [sys.executable, "-m", "samebit.launch_server", *flags_for(SETTINGS), "--role", role]
            words += ["--ring-listen", addresses[number], "--ring-next", addresses[(number + 1) % 3]]
            secrets = [] if number else ["--api-key", API_KEY, "--admin-api-key", ADMIN_KEY, "--ring-secret", SECRET]
            variables = {"SAMEBIT_RING_SECRET": SECRET} if number else {}
            servers.append(stack.enter_context(started(words + secrets, release_model.parent, **variables)))
        yield [server.wait_until_ready() for server in servers]


@pytest.fixture(scope="package")
def tuned(roles):
    """The role that has the routes."""
    return roles[0]
