"""The command: its flags, and the servers in alternation, so that a slow minute on the machine slows them all."""

import argparse
import asyncio
import contextlib
import re
import shlex
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError

from samebit.base.errors import FatalError
from samebit.cli.bench.client import Run, Server, WrongAnswer, measure
from samebit.cli.bench.commits import find_commit, python_for
from samebit.cli.bench.launched import launched
from samebit.cli.bench.report import HEADING, Figures, summarise
from samebit.cli.bench.shapes import SHAPES, read_shape, vocabulary_size, write_model
from samebit.cli.bench.workloads import LOWEST_ID, WORKLOADS, Ids, Workload, random_ids
from samebit.cli.parsing import server_url, whole_number

FAILURE = 1  # the exit status
_HIGHEST_ID = 40000
_SETTLE_SECONDS = 1.5  # a server may keep its cores spinning after its last request, which would slow the next


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("servers", nargs="*", type=_named_url, metavar="[NAME=]URL", help="ratios are against the first")
    add("--launch", type=shlex.split, metavar="'FLAGS'", help="start launch_server with these, as the first server")
    add("--shape", metavar="NAME_OR_FILE", help=f"launch with random weights: a config.json, {', '.join(SHAPES)}")
    add("--commit", action="append", default=[], metavar="REVISION", help="launch this one of the checkout too")
    add("--workload", choices=list(WORKLOADS), action="append", help="may be repeated (default: all)")
    add("--runs", type=whole_number(1), default=3, metavar="N", help="after a warm-up (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="write the figures here too")
    add("--api-key", type=str.strip, metavar="KEY", help="sent to every server")
    add("--highest-id", type=whole_number(LOWEST_ID), metavar="N", help="of the prompts' random tokens")


def run(arguments: argparse.Namespace) -> int:
    """The exit status is 1 if the first server failed. Another may well lack what a workload needs."""
    launches = bool(arguments.launch or arguments.shape)
    if arguments.commit and not launches:
        raise FatalError("--commit needs --launch or --shape, since it is launched with the same flags")
    names = [*(["samebit"] if launches else []), *arguments.commit, *(name for name, _ in arguments.servers)]
    if not names or len(set(names)) < len(names):
        raise FatalError("give --launch, --shape or at least one URL, and each server a name of its own")
    shape = read_shape(arguments.shape) if arguments.shape else None
    highest_id = arguments.highest_id or min(_HIGHEST_ID, vocabulary_size(shape) - 1 if shape else _HIGHEST_ID)
    if highest_id < LOWEST_ID:
        raise FatalError(f"the prompts' ids start at {LOWEST_ID}, but the shape's end at {highest_id}")
    figures: list[Figures] = []
    _write(arguments.json, figures)  # now, so that a bad path costs no run
    with contextlib.ExitStack() as stack:
        urls = [*(_launch(arguments, shape, stack) if launches else ()), *(url for _, url in arguments.servers)]
        servers = [Server(name, url, arguments.api_key) for name, url in zip(names, urls, strict=True)]
        print(HEADING, flush=True)
        for name in arguments.workload or WORKLOADS:
            results = alternate(servers, WORKLOADS[name], arguments.runs, random_ids(highest_id))
            rows = summarise(name, results)
            print(*(row.row() for row in rows), sep="\n", flush=True)
            _write(arguments.json, figures := figures + rows)
    return int(any(row.error for row in figures if row.server == names[0]))


def alternate(servers: list[Server], workload: Workload, runs: int, ids: Ids) -> dict[str, list[Run] | str]:
    """Each server's runs, or why it failed. In one round, all get the same requests."""
    results: dict[str, list[Run] | str] = {server.name: [] for server in servers}
    for warming_up in [True] + [False] * runs:
        bodies = workload.requests(ids)[: 1 if warming_up else None]
        for server in servers:
            if isinstance(own := results[server.name], str):
                continue
            if len(servers) > 1 and not warming_up:
                time.sleep(_SETTLE_SECONDS)
            try:
                measured = asyncio.run(measure(server, workload, bodies))
            except (WrongAnswer, aiohttp.ClientError, HttpProcessingError, TimeoutError, ValueError) as error:
                results[server.name] = (
                    str(error) if isinstance(error, WrongAnswer) else f"{type(error).__name__}: {error}"
                )
            else:
                own += [] if warming_up else [measured]
    return results


def _launch(arguments: argparse.Namespace, shape: dict[str, Any] | None, stack: contextlib.ExitStack) -> Iterator[str]:
    """The URL of this samebit, and then each commit's. They run until the stack closes."""
    commits = [find_commit(revision) for revision in arguments.commit]
    folder, flags = Path(stack.enter_context(tempfile.TemporaryDirectory())), arguments.launch or []
    if shape:
        model = write_model(shape, folder / "model")
        flags = [*flags, "--model-path", str(model), "--load-format", "dummy"]
    yield stack.enter_context(launched(flags))[0]
    for commit in commits:
        yield stack.enter_context(launched(flags, python_for(commit, folder / commit.hash)))[0]


def _named_url(text: str) -> tuple[str, str]:
    name = re.match(r"([^=/]+)=", text)
    url = server_url(text[name.end() :] if name else text)
    return name[1] if name else re.sub(r"^https?://([^/]*@)?", "", url), url


def _write(path: Path | None, figures: list[Figures]) -> None:
    try:
        if path and figures:
            path.write_bytes(msgspec.json.format(msgspec.json.encode(figures)) + b"\n")
        elif path:
            path.open("a").close()  # what an earlier run wrote stays until there is something new
    except OSError as error:
        raise FatalError(f"cannot write {path}: {error.strerror}") from None
