"""The metrics and the log's line for each request, on the scripted ring and its clock."""

import asyncio
import json
import logging
import select
import subprocess
import sys

import pytest
from prometheus_client import Histogram

from samebit.processes.log import FIELDS
from samebit.tokenizer_manager.token_metrics import TokenMetrics

from support.client import CHAT, COMPLETIONS, GENERATE, TOKENS, events, metrics, open_request, until, whole
from support.models import save, tiny_llama
from support.requests import request, tokens
from support.scripted import NAN, Ring
from support.server import launch


def value(ring, name, **labels):
    return ring.meter.registry.get_sample_value(name, ring.meter.labels | labels)


def timing(ring, name):
    return value(ring, f"vllm:{name}_seconds_count"), value(ring, f"vllm:{name}_seconds_sum")


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "samebit")
    return lambda: [getattr(record, FIELDS) for record in caplog.records if record.msg == "request"]


async def test_each_wait_is_timed_where_it_belongs():
    ring = Ring(max_running_requests=1, chunked_prefill_size=16)
    first, second = (
        request(tokens(size, size), max_tokens=n, allowed_token_ids=(65,)) for size, n in ((32, 3), (8, 2))
    )
    async with ring.manager.generate(first, second):
        while ring.busy:  # a step takes a second, and its messages arrive at the end of it
            ring.step_scheduler()
            ring.now += 1
            ring.step_detokenizer()
            ring.step_manager()
    assert ring.runner.steps == [[16], [16], [1], [1], [8], [1]]
    assert timing(ring, "request_prefill_time") == (2, 1 + 0)
    assert timing(ring, "request_queue_time") == (2, 1 + 5)
    assert timing(ring, "time_to_first_token") == (2, 2 + 5)
    assert timing(ring, "inter_token_latency") == (3, 3)
    assert timing(ring, "e2e_request_latency") == (2, 4 + 6)


def test_the_waits_between_tokens_fill_the_buckets_that_the_library_would():
    labels, bounds = {"engine": "0"}, [0.25, 1, 4]
    own = TokenMetrics(labels, bounds)
    theirs = Histogram("vllm:inter_token_latency_seconds", "", labels, buckets=bounds, registry=None)
    for seconds, count in (0, 1), (0.25, 1), (0.5, 1), (3, 3), (9, 2):
        own.waited(seconds, count)
        for _ in range(count):
            theirs.labels(**labels).observe(seconds / count)
    (_, histogram), (expected,) = own.collect(), theirs.collect()
    assert histogram.samples == [sample for sample in expected.samples if not sample.name.endswith("_created")]


async def test_the_counters_agree_with_usage_and_leave_probes_out(ring, client):
    body = {"prompt": [list(tokens(40)), list(tokens(5, 1))], "n": 3, "max_tokens": 4, "ignore_eos": True}
    usages = [(await whole(client, **body | more))["usage"] for more in ({}, {}, {"max_tokens": 0, "echo": True})]
    assert (await client.get("/health_generate")).status == 200
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    now = await metrics(client)
    for name, count in ("prompt_tokens", 135), ("prefix_cache_queries", 135), ("generation_tokens", 48):
        assert now[f"vllm:{name}_total"].value == count
    assert now["vllm:prefix_cache_hits_total"].value == cached >= 64
    assert [sum(usage[f"{side}_tokens"] for usage in usages) for side in ("prompt", "completion")] == [135, 48]
    assert value(ring, "vllm:request_success_total", finished_reason="length") == 18
    assert timing(ring, "time_to_first_token")[0] + timing(ring, "inter_token_latency")[0] == 48


async def test_an_abort_counts_each_choice_that_had_not_finished(ring):
    async with ring.manager.generate(request(tokens(3), n=3, max_tokens=9)):
        ring.step(2)
        ring.manager.abort(None)
    assert value(ring, "vllm:request_success_total", finished_reason="abort") == 3
    assert timing(ring, "e2e_request_latency")[0] == 0


async def test_the_backlog_is_what_streams_have_not_read_and_the_load_shows_the_queue():
    ring = Ring(max_running_requests=2)
    ring.steps_per_turn = 0
    long = request(tokens(3), max_tokens=99, allowed_token_ids=(65,))
    async with ring.serve() as client:
        async with ring.manager.generate(long) as streamed, ring.manager.generate(long, request(tokens(50))):
            ring.step()
            await anext(updates := streamed.updates())
            ring.step(7)
            assert (await metrics(client))["samebit:stream_backlog_tokens"].value == 7
            [load] = await (await client.get("/get_load")).json()
            assert (load["num_reqs"], load["num_tokens"]) == (3, 2 * 16 + 50)
            await anext(updates)
            assert (await metrics(client))["samebit:stream_backlog_tokens"].value == 0
            ring.step()
        assert (await metrics(client))["samebit:stream_backlog_tokens"].value == 0


@pytest.mark.parametrize(
    ("route", "body", "id_of"),
    [
        (COMPLETIONS, {"prompt": "Sea", "max_tokens": 2}, lambda reply: reply["id"]),
        (CHAT, {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}, lambda reply: reply["id"]),
        (TOKENS, {"token_ids": [1], "sampling_params": {"max_tokens": 2}}, lambda reply: reply["request_id"]),
        (GENERATE, {"text": "Sea", "sampling_params": {"max_new_tokens": 2}}, lambda reply: reply["meta_info"]["id"]),
    ],
)
async def test_each_route_logs_one_line_with_the_ids_that_its_client_sees(client, lines, route, body, id_of):
    response = await client.post(route, json=body)
    reply = await response.json()
    for polled in "/health", "/metrics", "/v1/models":
        await client.get(polled)
    [line] = lines()
    assert (line["id"], line["response_id"]) == (response.headers["X-Request-Id"], id_of(reply))
    assert (line["path"], line["status"], sum(line["choices"].values())) == (route, 200, 1)
    assert line["completion_tokens"] > 0 and line["weight_version"] == "default"


async def test_errors_are_counted_and_logged_by_cause_even_after_a_200(lines):
    ring = Ring(client_timeout=0.5, max_body_bytes=1000)
    ring.checked = False
    endless = {"prompt": "Sea", "n": 16, "max_tokens": 8000, "ignore_eos": True, "logprobs": 20, "stream": True}
    async with ring.serve() as client:
        await client.post(COMPLETIONS, json={"prompt": "Sea", "top_p": 7})
        await client.post(COMPLETIONS, json={"prompt": "a" * 1000})
        await client.get("/nowhere")
        await client.post("/flush_cache", headers={"Origin": "https://example.com"})
        ring.runner.script(1, [65, NAN])
        assert "error" in (await events(client, prompt="Sea", seed=1))[-1]
        for count, leaves in (6, True), (7, False):
            reader, writer = await open_request(client.port, COMPLETIONS, json.dumps(endless).encode())
            await reader.readuntil(b"data: ")
            if leaves:
                writer.transport.abort()
            await until(lambda count=count: len(lines()) == count)
            writer.close()
        await ring.load_limit.drain(0)
        await client.post(COMPLETIONS, json={"prompt": "Sea"})
        assert (await client.get("/ready")).status == 503 and (await metrics(client))["samebit:ready"].value == 0
    causes = ["invalid", "too_large", "not_found", "denied", "internal", "disconnected", "slow_client", "unavailable"]
    assert [line["cause"] for line in lines()] == causes
    assert [value(ring, "samebit:request_errors_total", cause=cause) for cause in [*causes, "overloaded"]] == [
        1
    ] * 8 + [0]
    assert lines()[5]["choices"] == {"unfinished": 16}


@pytest.mark.parametrize("form", ["text", "json"])
async def test_in_a_real_log_a_clients_text_stays_text(tmp_path, form):
    nasty = 'a" status=200\nsamebit: forged \x1b[2J\u2028'
    with launch(save(tiny_llama(), tmp_path), "--log-format", form, "--served-model-name", nasty) as server:
        async with server.client() as client:
            body = {"prompt": "Sea", "rid": nasty, "max_tokens": 1, "odd": 1}
            for given, kept in ("gateway-7", True), ("two words", False):
                response = await client.post(COMPLETIONS, json=body, headers={"X-Request-Id": given})
                assert (response.status, response.headers["X-Request-Id"] == given) == (200, kept)
            assert (await metrics(client))["vllm:generation_tokens_total"].labels["model_name"] == nasty
        server.process.terminate()
        await asyncio.to_thread(server.process.wait, 30)
        *_, warning, first, second = logged = server.log.read_text().splitlines()
    assert "'odd'" in warning and first.isprintable() and second.isprintable()
    if form == "json":
        assert [json.loads(line)["level"] for line in logged] == ["warning", "info", "info"]
        assert (json.loads(first)["id"], json.loads(first)["response_id"]) == ("gateway-7", nasty)
    else:
        assert first.startswith('samebit: request id="gateway-7" path="/v1/completions" status=200 ')


def test_a_log_that_nobody_reads_holds_nothing_up_and_says_what_it_dropped():
    script = """if True:
        import logging, time
        from samebit.processes.log import log_to_stderr
        from samebit.config.settings import Settings
        handler, log = log_to_stderr(Settings(model_path=""), in_background=True), logging.getLogger("samebit")
        def until_taken():
            while not handler._lines.empty():
                time.sleep(0.01)
        log.info("x" * 2**21)  # more than a pipe holds, so the writer is stuck before the rest come
        until_taken()
        for number in range(10007):
            log.info(number)
        print(flush=True)
        until_taken()
        log.info("next")
        log.info("last")
        handler.close()
    """
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert select.select([process.stdout], [], [], 60)[0] or process.kill()
        _, *kept = process.stderr.read().decode().splitlines()
    assert kept == [f"samebit: {line}" for line in [*range(10000), "next dropped_before=7", "last"]]
