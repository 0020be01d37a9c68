"""A fleet's tokenizer manager and its replicas, on loopback, for as long as a benchmark lasts."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator

import aiohttp

SECRET = os.urandom(16).hex()  # so that the links are encrypted, as they are between hosts


def _free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return f"127.0.0.1:{taken.getsockname()[1]}"


@contextlib.contextmanager
def _running(flags: list[str], core: int | None) -> Iterator[int]:
    pinned = [] if core is None else ["taskset", "--cpu-list", str(core)]
    command = [*pinned, sys.executable, "-P", "-m", "samebit.launch_server", "--log-level", "error", *flags]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, env=os.environ | {"SAMEBIT_RING_SECRET": SECRET}
    ) as server:
        try:
            yield server.pid
        finally:
            server.kill()


@contextlib.contextmanager
def hub(flags: list[str], core: int | None = None) -> Iterator[tuple[str, str, int]]:
    """Yields its URL, the address for its replicas, and its process id."""
    http, ring = _free_address(), _free_address()
    place = ["--role", "tokenizer-manager", "--ring-listen", ring, "--port", http.rpartition(":")[2]]
    with _running([*flags, *place], core) as pid:
        yield f"http://{http}", ring, pid


def replica(manager: str, flags: list[str], core: int | None = None) -> contextlib.AbstractContextManager[int]:
    return _running(
        [*flags, "--role", "replica", "--ring-listen", _free_address(), "--ring-next", manager, "--port", "0"], core
    )


async def until_serving(url: str, count: int) -> None:
    async with asyncio.timeout(120), aiohttp.ClientSession(url) as client:
        while True:
            with contextlib.suppress(aiohttp.ClientError):
                async with client.get("/server_info", raise_for_status=True) as response:
                    if (await response.json())["dp_size"] == count:
                        return
            await asyncio.sleep(0.1)
