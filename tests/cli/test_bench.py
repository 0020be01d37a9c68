"""`samebit bench` asks for the work that it says, and counts only what came back."""

import asyncio
import json
import socket
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from limit import Peaks, limit

from samebit.cli.bench.client import Event, Run, Server, WrongAnswer, count_tokens, measure
from samebit.cli.bench.command import _named_url
from samebit.cli.bench.report import Milliseconds, summarise
from samebit.cli.bench.shapes import SHAPES
from samebit.cli.bench.workloads import WORKLOADS, Workload, random_ids
from samebit.models.config import model_config_of

from support.client import until, whole
from support.models import save, tiny_llama
from support.scripted import NAN

BENCH = [Path(sys.executable).parent / "samebit", "bench"]


def count(body, answer, counts_prompts):
    return count_tokens(body, [msgspec.convert(answer, Event)], counts_prompts)


def test_the_workloads_sizes():
    def sizes(name):
        return [(len(body["prompt"]), body["max_tokens"]) for body in WORKLOADS[name].requests(random_ids(40000))]

    assert (sizes("single"), sizes("rollout"), sizes("score")) == ([(64, 128)] * 2, [(256, 128)] * 4, [(4, 1)] * 8)
    [long] = WORKLOADS["long"].requests(random_ids(40000))
    assert (sizes("long"), long["n"], long["temperature"], long["logprobs"]) == ([(3072, 256)], 8, 1, 1)
    prompts, outputs = zip(*sizes("chat"), strict=True)
    assert (sorted(prompts), sorted(outputs)) == (list(range(128, 253, 4)), list(range(64, 127, 2)))


async def test_a_short_answer_is_an_error(client):
    body = {"prompt": [[1, 2, 3], [4, 5]], "echo": True, "logprobs": 1, "max_tokens": 2, "ignore_eos": True}
    answer = await whole(client, **body)
    assert (count(body, answer, True), count(body, answer, False)) == ((5, 0), (4, 0))
    with pytest.raises(WrongAnswer, match="6 output tokens"):
        count(body | {"max_tokens": 3}, answer, False)
    with pytest.raises(WrongAnswer, match="2 choices"):
        count(body, answer | {"choices": answer["choices"][:1]}, False)
    with pytest.raises(WrongAnswer, match="7 logprobs and got 4"):
        count(body, await whole(client, **body | {"echo": False}), True)
    answer["choices"][0]["logprobs"]["token_logprobs"][1] = None
    with pytest.raises(WrongAnswer, match="7 logprobs and got 6"):
        count(body, answer, True)


async def test_more_than_a_hundred_streams_run_at_once(ring, client):
    ring.steps_per_turn = 0
    bodies = [{"prompt": [1], "max_tokens": 1}] * 120
    measuring = asyncio.create_task(measure(Server("toy", str(client.make_url(""))), Workload(None, 120), bodies))
    await until(lambda: len(ring.manager.requests) == 120)
    assert measuring.cancel()


async def test_a_few_lost_logprobs_are_counted_and_many_are_an_error(client):
    body = {"prompt": [1], "logprobs": 1, "max_tokens": 40, "ignore_eos": True}
    answer = await whole(client, **body)
    del answer["choices"][0]["logprobs"]["token_logprobs"][:10]
    assert count(body, answer, False) == (40, 10)
    del answer["choices"][0]["logprobs"]["token_logprobs"][0]
    with pytest.raises(WrongAnswer, match="got 29"):
        count(body, answer, False)


async def test_a_stream_is_timed_by_its_events_and_an_error_in_it_counts(ring, client):
    server, single = Server("toy", str(client.make_url(""))), WORKLOADS["single"]
    bodies = [body | {"max_tokens": 5, "seed": 1} for body in single.requests(lambda count: [1] * count)]
    ring.runner.script(1, [65] * 12 + [NAN])
    run = await measure(server, single, bodies)
    assert (len(run.first_tokens), len(run.gaps)) == (2, 8)
    with pytest.raises(WrongAnswer, match="NaN"):
        await measure(server, single, bodies)


def test_the_figures():
    ours = [Run(rate, [0.1, 0.2], [0.01] * 50) for rate in (30, 10, 90)]
    first, failed, peer = summarise("chat", {"ours": ours, "down": "refused", "peer": [Run(12, [1], [])]})
    assert (first.tokens_per_second, first.ratio, first.between_tokens_ms) == (30, None, Milliseconds(10, 10))
    assert (first.first_token_ms.median, first.first_token_ms.p99) == pytest.approx((150, 200))
    assert peer.row().split() == ["chat", "peer", "12.0", "12.0", "to", "12.0", "2.50x", "1000", "(p99", "1000)", "-"]
    assert failed.row().split() == ["chat", "down", "failed:", "refused"]


def test_the_machines_limit():
    def limits(*peaks):
        return [limit(one, model_config_of(SHAPES["SmolLM2-135M"]), Peaks(*peaks)) for one in WORKLOADS.values()]

    assert limits(20e9, 214e9, 214e9) == pytest.approx([72, 296, 618, 221, 2850], rel=0.01)
    # `long` has 1,200 GFLOP of matmul and 777 of attention, which dot products do not speed up.
    assert limits(20e9, 428e9, 214e9)[3] == pytest.approx(2048 / (1200 / 428 + 777 / 214), rel=0.01)


def test_urls_as_people_write_them():
    for text in "http://box:80", "box:80/", "http://box:80/v1/", "http://box:80/v1/completions":
        assert _named_url(text) == ("box:80", "http://box:80")
    assert _named_url("a peer=https://box/llm/v1") == ("a peer", "https://box/llm")


@pytest.mark.slow
def test_the_command_with_a_real_server_and_a_peer_that_is_down(tmp_path):
    folder = save(tiny_llama(vocab_size=1100, max_position_embeddings=4096), tmp_path / "a model")
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        url, flags = f"127.0.0.1:{down.getsockname()[1]}", ["--highest-id", "1099", "--runs", "2"]
        command = [*BENCH, f"down={url}", "--launch", f"--model-path '{folder}'", "--json", tmp_path / "out", *flags]
        table = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
        assert subprocess.run([*BENCH, url], capture_output=True).returncode == 1
    rows = json.loads((tmp_path / "out").read_text())
    assert [line.split()[:2] for line in table[1:]] == [[row["workload"], row["server"]] for row in rows]
    assert [(row["workload"], len(row["runs"])) for row in rows[::2]] == [(name, 2) for name in WORKLOADS]
    assert all("Cannot connect" in row["error"] for row in rows[1::2])
