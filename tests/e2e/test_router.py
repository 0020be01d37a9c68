"""Replicas behind the real sglang-router, started with the flags in docs/scaling.md."""

import asyncio
import contextlib
import os
import re
import signal
import sys
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from samebit.frontend.dialects import sglang
from samebit.frontend.dialects.openai import ChatBody
from samebit.frontend.routes import completions

from support.client import CHAT, COMPLETIONS, GENERATE, metrics, until_metric, until_status, whole
from support.load import bits, routed_requests, spread, under_load
from support.models import save, tiny_llama
from support.scripted import TEMPLATE
from support.server import children_of, free_ports, launch, running

pytestmark = pytest.mark.slow
PAGE = (Path(__file__).parents[2] / "docs/scaling.md").read_text()


@contextlib.asynccontextmanager
async def routing(urls, *more):
    flags = re.search(r"launch_router (.*?)--worker-urls", PAGE, re.DOTALL)[1].replace("\\", "").split()
    port, for_metrics = free_ports(2)
    command = [sys.executable, "-m", "sglang_router.launch_router", *flags, *more, "--worker-urls", *urls]
    # It would look for a tokenizer on the Hub, of which it has no need.
    env = os.environ | {"HF_ENDPOINT": urls[0]}
    with running([*command, "--port", port, "--prometheus-port", for_metrics], env=env) as router:
        router.url = f"http://127.0.0.1:{port}"
        async with router.client() as client:
            await until_status(client, "/readiness", 200, f'"healthy_workers":{len(urls)}')
            yield client


async def test_two_replicas_give_the_bits_of_one_and_sigterm_to_one_loses_no_request(tmp_path):
    folder, requests = save(tiny_llama(), tmp_path), routed_requests("tiny")
    flags = "--served-model-name", "tiny", "--chat-template", TEMPLATE, "--threads", 1, "--drain-timeout", 600
    with launch(folder, *flags) as first, launch(folder, *flags) as second:
        async with first.client() as one, second.client() as other, routing([first.url, second.url]) as router:
            expected = [await bits(one, *request) for request in requests]
            workers = (await (await router.get("/workers")).json())["workers"]
            assert [worker["model_id"] for worker in workers] == ["tiny"] * 2

            await whole(one, "/pause_generation")
            waiting = asyncio.create_task(whole(one, prompt=[1, 2, 3]))
            await until_metric(one, "vllm:num_requests_waiting", 1)
            loads = (await (await router.get("/get_loads")).json())["workers"]
            assert {load["worker"]: load["load"] for load in loads} == {first.url: 3, second.url: 0}
            await asyncio.gather(whole(one, "/continue_generation"), waiting)

            await spread(router, [one, other], requests)
            for _ in range(30):  # more than would open the circuit breaker
                assert (await router.post(COMPLETIONS, json=requests[0][1] | {"max_tokens": 9999})).status == 400

            async with under_load(router, requests, expected) as more:
                await more(100)
                # Stopped, it is sure to have requests open, and to stay long enough to turn others away.
                os.kill(scheduler := children_of(second.process.pid)["scheduler"], signal.SIGSTOP)
                async with asyncio.timeout(60):
                    while not (await metrics(other))["samebit:open_requests"].value:  # noqa: ASYNC110
                        await asyncio.sleep(0.01)
                second.process.terminate()
                async with under_load(router, requests, expected) as more_still:
                    await more_still(100)
                os.kill(scheduler, signal.SIGCONT)
                assert await asyncio.to_thread(second.process.wait, 60) == 0
                await more(100)
        logged = second.log.read_text()
        assert "status=200" in logged and "ignoring" not in logged + first.log.read_text()
        print(logged.count("status=503"), "were turned away and sent again")


async def test_the_docs_name_each_field_that_the_router_drops():
    received = []

    async def worker(http):
        received.append(await http.json() if http.can_read_body else None)
        return web.json_response(
            {"served_model_name": "m", "model_path": "m"}, status=404 if "/m/" in http.path else 200
        )

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", worker)
    async with TestServer(app) as server, routing([f"http://127.0.0.1:{server.port}"]) as router:
        for route, base, structs in [
            (COMPLETIONS, {"prompt": "a", "model": "m"}, {None: completions._Body}),
            (CHAT, {name: VALUES[name] for name in ("messages", "tools")} | {"logprobs": True}, {None: ChatBody}),
            (GENERATE, {"text": "a"}, {None: sglang.GenerateBody, "sampling_params": sglang._Sampling}),
        ]:
            dropped = set()
            for inside, struct in structs.items():
                for name in set(struct.__struct_fields__) - set(base):
                    field = {name: VALUES[name]}
                    received.clear()
                    response = await router.post(
                        route, json=base | {"stream": True} | ({inside: field} if inside else field)
                    )
                    assert response.status == 200, (name, await response.text())
                    [body] = filter(None, received)
                    body["max_tokens"] = body.get("max_tokens", body.get("max_completion_tokens"))  # which it renames
                    dropped |= lost(field, body[inside] if inside else body)
            assert dropped == set(re.findall(r"`(\w+)`", re.search(rf"^\| `{route}` \|(.*)", PAGE, re.MULTILINE)[1]))


def lost(sent, received):
    within = (
        lost(value, received[name]) for name, value in sent.items() if name in received and isinstance(value, dict)
    )
    return {name for name in sent if received.get(name) is None}.union(*within)


VALUES = {
    name: value
    for names, value in [
        ("n best_of seed sampling_seed top_k min_tokens min_new_tokens priority logprobs prompt_logprobs", 1),
        ("top_logprobs top_logprobs_num logprob_start_len max_tokens max_completion_tokens max_new_tokens", 1),
        ("routed_experts_prompt_start routed_experts_start_len", 1),
        ("temperature top_p min_p repetition_penalty frequency_penalty presence_penalty", 0.5),
        ("prompt_logprobs_temperature", 0.5),
        ("ignore_eos include_stop_str_in_output skip_special_tokens stream echo no_stop_trim add_special_tokens", True),
        ("return_token_ids return_tokens_as_token_ids return_logprob return_text_in_logprobs", True),
        ("return_prompt_token_ids parallel_tool_calls separate_reasoning add_generation_prompt", True),
        ("continue_final_message enable_thinking stop_in_reasoning return_routed_experts", True),
        ("model cache_salt request_id rid regex ebnf json_schema guided_json guided_regex guided_grammar", "m"),
        ("lora_path", "m"),
        ("stop bad_words guided_choice", ["a"]),
        ("stop_token_ids allowed_token_ids input_ids token_ids_logprob resume_token_ids", [1]),
        ("truncate_prompt_tokens", 1),
        ("truncation_side", "left"),
        ("return_message_token_ids", True),
        ("return_entropy return_sampling_mask return_flat_raw_sampling_mask return_flat_raw_sampling_mask_b64", True),
        ("prompt_sampling_mask token_ids_logprob_rows", [[1]]),
        ("sampling_logprobs_mode", "support"),
        ("custom_params", {"return_top_p_token_ids": True}),
        ("logit_bias", {"5": 1}),
        ("structured_outputs", {"regex": "a"}),
        ("logprobs_mode", "raw"),
        ("stream_options", {"include_usage": True, "continuous_usage_stats": True}),
        ("response_format", {"type": "json_object"}),
        ("messages documents", [{"role": "user", "content": "a"}]),
        ("tools", [{"type": "function", "function": {"name": "f", "parameters": {}}}]),
        ("tool_choice", "auto"),
        ("reasoning_effort", "low"),
        ("chat_template_kwargs sampling_params", {"n": 1}),
    ]
    for name in names.split()
}
