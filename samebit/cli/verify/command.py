"""The command: its flags, and the file's records through the server, some at a time."""

import argparse
import asyncio
import codecs
import contextlib
import gzip
import io
import json
import os
import sys
import zlib
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp

from samebit.base.errors import FatalError
from samebit.cli.parsing import number, server_url, whole_number
from samebit.cli.verify.records import BadRecord, Claim, claims_of
from samebit.cli.verify.report import Report
from samebit.cli.verify.server import Rescorer

FAILURE = 2  # the exit status when there is no verdict; 1 is a mismatch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="ROLLOUTS.jsonl", help="one response or record on each line; it may be gzipped, or - for stdin")
    add("--url", type=server_url, default="http://127.0.0.1:30000", help="of the server (default: %(default)s)")
    add("--temperature", type=number(0, 2), default=1, help="of the logprobs, where a record does not say (default: 1)")
    add("--tolerance", type=number(0, 1e4), default=0, help="the largest gap that is no difference (default: 0)")
    add("--ignore-versions", action="store_true", help="also check tokens that name other weights than the server's")
    add("--concurrency", type=whole_number(1, 1024), default=32, metavar="N", help="requests at once (default: 32)")
    add("--api-key", default=os.environ.get("SAMEBIT_API_KEY", ""), metavar="KEY", help="or set SAMEBIT_API_KEY")


def run(arguments: argparse.Namespace) -> int:
    report = asyncio.run(verify(arguments))
    print(report)
    if not report.tokens:
        hint = "; serve their weights, or pass --ignore-versions" if report.skipped else ""
        raise FatalError(f"{arguments.file} has no token that could be checked{hint}")
    return int(report.differing > 0)


async def verify(arguments: argparse.Namespace) -> Report:
    report, key = Report(arguments.tolerance), arguments.api_key.strip()
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=aiohttp.ClientTimeout(sock_connect=10),  # a paused server answers when it continues
    ) as session:
        server = Rescorer(session, arguments.url)
        served = await server.weight_version()
        underway: deque[tuple[int, Claim, asyncio.Task[tuple[list[float], str]]]] = deque()

        async def finish_until(left: int) -> None:
            while len(underway) > left:
                line, claim, rescoring = underway.popleft()
                with _at(arguments.file, line):
                    logprobs, version = await rescoring
                if version != served:
                    raise FatalError(f"the server's weights changed from {served!r} to {version!r} meanwhile")
                report.compare(line, claim, logprobs)

        try:
            for line, claims in _records(arguments.file):
                report.records += 1
                for claim in claims:
                    if reason := _why_skipped(claim, None if arguments.ignore_versions else served):
                        report.skipped[reason] += len(claim.logprobs)
                        continue
                    temperature = arguments.temperature if claim.temperature is None else claim.temperature
                    underway.append((line, claim, asyncio.create_task(server.rescore(claim, temperature))))
                    await finish_until(arguments.concurrency - 1)
            await finish_until(0)
        finally:
            for *_, rescoring in underway:
                rescoring.cancel()
            await asyncio.gather(*(rescoring for *_, rescoring in underway), return_exceptions=True)
    return report


def _why_skipped(claim: Claim, served: str | None) -> str | None:
    if claim.stale_kv:
        return "that were made on stale KV"
    return None if served is None or claim.version in (None, served) else f"of other weights than {served!r}"


def _records(name: str) -> Iterator[tuple[int, list[Claim]]]:
    try:
        with _open_text(name) as lines:
            for line, text in enumerate(lines, start=1):
                if text := text.lstrip("\ufeff").strip():  # files that were joined have a mark at each seam
                    with _at(name, line):
                        yield line, claims_of(_decoded(text))
    except (OSError, EOFError, zlib.error) as error:
        raise FatalError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


@contextlib.contextmanager
def _open_text(name: str) -> Iterator[io.TextIOWrapper]:
    with open(sys.stdin.fileno() if name == "-" else Path(name).expanduser(), "rb", closefd=name != "-") as file:
        data: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        is_utf16 = data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        yield io.TextIOWrapper(data, "utf-16" if is_utf16 else "utf-8", errors="replace")  # only the numbers matter


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadRecord(
            f"it is not JSON ({getattr(error, 'msg', error)}); each line must be one whole record"
        ) from None


@contextlib.contextmanager
def _at(name: str, line: int) -> Iterator[None]:
    try:
        yield
    except BadRecord as error:
        raise FatalError(f"{name}, line {line}: {error}") from None
