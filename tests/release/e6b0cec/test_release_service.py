"""The other routes, keys, errors and metrics."""

import contextlib
import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from .cases import ONLY_X
from .client import (
    API_KEY,
    CHAT,
    COMPLETIONS,
    GENERATE,
    MESSAGES,
    PROMPT,
    PROMPT_IDS,
    ROUTES,
    TOKENS,
    body_for,
    environment,
    events_of,
    wait_until,
)
from .model import CONTEXT, NORM, TEMPLATE, WIDTH
from .shapes import check

ENDLESS = {"max_tokens": CONTEXT - 100, "ignore_eos": True}
OK = {"status": "ok", "message": str}
PROBES = ["/live", "/health", "/ready", "/health_generate"]


def outcome(version, success=True):
    return {"success": success, "message": str, "weight_version": version, "num_paused_requests": int}


def error(status, kind, param=None):
    return {"error": {"message": str, "type": kind, "param": param, "code": status}}


@pytest.fixture
def trained(plain):
    """The plain server, which is put back as it was."""
    yield plain
    plain.post("/update_weights_from_disk", {"model_path": "model", "weight_version": "default"})
    plain.post("/resume_memory_occupation")
    plain.post("/continue_generation")


@contextlib.contextmanager
def running(server, route=COMPLETIONS, **fields):
    """Yields the later events of a request that has begun, and would go on for long."""
    with server.open("POST", route, body_for(route, ENDLESS, stream=True, **fields)) as response:
        events = events_of(response)
        next(events)
        yield events


def was_aborted(events):
    return list(events)[-1]["choices"][0]["finish_reason"] == "abort"


def test_probes_need_no_key(plain, roles):
    assert [plain.get(route, key=None) for route in PROBES] == [""] * 4
    assert [role.get(route, key=None) for role in roles for route in PROBES[:3]] == [""] * 9


@pytest.mark.parametrize("server", ["plain", "tuned"])
def test_keys(request, server):
    server = request.getfixturevalue(server)
    check(server.get("/v1/models", key=None, status=401), error(401, "AuthenticationError"))
    check(server.post("/flush_cache", key=API_KEY, status=403), error(403, "PermissionDeniedError"))
    with server.open("GET", "/v1/models", key="wrong") as response:
        assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")


def test_the_api_key_opens_all_but_the_admin_routes(plain):
    for route in ROUTES:
        plain.post(route, body_for(route, {}), key=API_KEY)
    plain.post("/tokenize", {"prompt": PROMPT}, key=API_KEY)
    plain.post("/detokenize", {"tokens": PROMPT_IDS}, key=API_KEY)
    for name in "model_info", "server_info":
        plain.get(f"/{name}", key=API_KEY)
        plain.get(f"/get_{name}", key=API_KEY)
    for route in "/tokenizer_info", "/v1/models", "/get_weight_version", "/v1/loads", "/get_load":
        plain.get(route, key=API_KEY)


def test_errors(plain):
    for route in ROUTES:
        check(plain.post(route, body_for(route, {"top_p": 0}), status=400), error(400, "BadRequestError", "top_p"))
    bodies = {route: body_for(route, {}) for route in (COMPLETIONS, CHAT, TOKENS)}
    for route, body in (bodies | {"/tokenize": {"prompt": PROMPT}, "/detokenize": {"tokens": []}}).items():
        check(plain.post(route, body | {"model": "other"}, status=404), error(404, "NotFoundError", "model"))
    check(plain.get("/no/such/route", status=404), error(404, "NotFoundError"))


def test_request_ids(plain):
    with plain.open("GET", "/v1/models", headers={"X-Request-Id": "mine"}) as response:
        assert response.headers["X-Request-Id"] == "mine"
    with plain.open("GET", "/v1/models") as response:
        assert response.headers["X-Request-Id"]


def test_tokenize(plain):
    one = {"tokens": tuple(PROMPT_IDS), "count": 4, "token_strs": None, "max_model_len": CONTEXT}
    check(plain.post("/tokenize", {"prompt": PROMPT, "model": "model"}), one)
    reply = plain.post("/tokenize", {"prompt": ["a", "bc"], "add_special_tokens": False, "return_token_strs": True})
    check(reply, {"tokens": ((97,), (98, 99)), "count": (1, 2), "token_strs": (("a",), ("b", "c"))})
    reply = plain.post("/tokenize", {"messages": MESSAGES, "return_token_strs": True})
    check(reply, {"token_strs": tuple("user:sea;assistant:")})


def test_detokenize(plain):
    check(plain.post("/detokenize", {"tokens": PROMPT_IDS, "model": "model"}), {"prompt": "<bos>sea", "text": "sea"})
    for skip, text in (True, "sea"), (False, "<bos>sea"):
        reply = plain.post("/detokenize", {"tokens": [PROMPT_IDS], "skip_special_tokens": skip})
        check(reply, {"prompt": (text,), "text": (text,)})


def test_facts(plain):
    tokens = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": None, "unk_token": None}
    check(plain.get("/tokenizer_info"), tokens | {"chat_template": TEMPLATE})
    card = {"id": "model", "object": "model", "created": int, "owned_by": "samebit", "root": "model", "parent": None}
    check(plain.get("/v1/models"), {"object": "list", "data": (card | {"max_model_len": CONTEXT},)})
    check(plain.get("/get_weight_version"), {"weight_version": "default"})
    model = {"model_path": "model", "served_model_name": "model", "tokenizer_path": "model", "is_generation": True}
    model |= {"weight_version": "default", "model_type": "llama", "architectures": ("LlamaForCausalLM",)}
    for route in "/model_info", "/get_model_info":
        check(plain.get(route), model)


def test_loads(plain):
    load = {"dp_rank": 0, "num_running_reqs": 1, "num_waiting_reqs": 0, "num_used_tokens": int}
    load |= {"num_waiting_tokens": 0, "max_total_num_tokens": int, "token_usage": float}
    with running(plain):
        plain.wait_for_choices(1)
        check(plain.get("/v1/loads"), {"loads": (load,)})
        check(plain.get("/get_load"), (load | {"num_reqs": 1, "num_tokens": int},))
    plain.wait_for_choices(0)


@pytest.mark.parametrize("body", [{"rid": "r"}, {"rid": ["other", "r"]}, {"abort_all": True}])
def test_abort(plain, body):
    with running(plain, rid="r") as events:
        assert plain.post("/abort_request", body) == ""
        assert was_aborted(events)


def test_abort_on_generate(plain):
    with running(plain, GENERATE, rid="r") as events:
        plain.post("/abort_request", {"rid": "r"})
        check(list(events)[-1]["meta_info"]["finish_reason"], {"type": "abort", "message": str})


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_flush_cache(plain, method):
    def cached():
        return plain.post(GENERATE, body_for(GENERATE, {}, text="salt " * 20))["meta_info"]["cached_tokens"]

    cached()
    assert cached() > 0
    with running(plain):
        plain.call(method, "/flush_cache", status=400)
    assert plain.call(method, "/flush_cache?timeout=60").startswith("Cache flushed.")
    assert cached() == 0


@pytest.mark.parametrize("body", [None, {"mode": "abort"}])
def test_a_pause_aborts(trained, body):
    with running(trained) as events:
        check(trained.post("/pause_generation", body), OK)
        assert was_aborted(events)


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_an_update_during_a_pause(trained, mode):
    with running(trained) as events:
        check(trained.post("/pause_generation", {"mode": mode}), OK)
        check(trained.get("/server_info"), {"paused": mode})
        update = {"model_path": "model", "weight_version": 3, "load_format": "safetensors", "flush_cache": False}
        check(trained.post("/update_weights_from_disk", update), outcome("3") | {"num_paused_requests": 1})
        check(trained.post("/continue_generation"), OK)
        choices = (event["choices"][0] for event in events)
        latest = next(choice for choice in choices if choice["weight_version"] == "3")["weight_versions"][-1]
        assert (latest["version"], latest.get("stale_kv", False)) == ("3", mode == "in_place")


def test_updates_from_disk(trained):
    with running(trained) as events:
        reply = trained.post("/update_weights_from_disk", {"model_path": "model", "abort_all_requests": True})
        assert was_aborted(events)
    version = reply["weight_version"]
    assert version.startswith("update-")
    check(trained.get("/get_weight_version"), {"weight_version": version})
    check(trained.post("/update_weights_from_disk", {"model_path": "./missing"}, status=400), outcome(version, False))
    check(trained.post("/update_weights_from_tensor", {}, status=400), outcome(version, False))


def test_the_default_group_and_the_backend_of_gpus(plain):
    assert "weight_update_group" in plain.post("/destroy_weights_update_group", status=400)["message"]
    join = {"master_address": "127.0.0.1", "master_port": int(plain.url.rpartition(":")[2]), "backend": "nccl"}
    reply = plain.post("/init_weights_update_group", join | {"rank_offset": 1, "world_size": 2}, status=400)
    assert "CPU" in reply["message"]


def test_an_update_from_a_trainers_group(trained):
    group = {"group_name": "policy"}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-P", Path(__file__).with_name("trainer.py"), "policy", listener.fileno(), WIDTH]
        options = {"pass_fds": [listener.fileno()], "stdin": subprocess.PIPE, "env": environment()}
        with subprocess.Popen([*map(str, command)], **options) as trainer:
            try:
                join = {"master_address": "127.0.0.1", "master_port": listener.getsockname()[1], "rank_offset": 1}
                join |= {"world_size": 2, "backend": "gloo", "pp_rank": 0}
                check(trained.post("/init_weights_update_group", group | join), outcome("default"))
                check(trained.post("/begin_weight_update"), outcome("default"))
                bucket = {"names": [NORM], "dtypes": ["torch.float32"], "shapes": [[WIDTH]], "weight_version": "next"}
                bucket |= {"load_format": "auto", "flush_cache": True, "abort_all_requests": True}
                with running(trained) as events:
                    check(trained.post("/update_weights_from_distributed", group | bucket), outcome("default"))
                    assert was_aborted(events)
                check(trained.post("/end_weight_update", {"weight_version": "next"}), outcome("next"))
                check(trained.post("/destroy_weights_update_group", group), outcome("next"))
            finally:
                trainer.kill()


@pytest.mark.parametrize(
    ("body", "released"),
    [(None, True), ({"tags": ["kv_cache", "weights", "cuda_graph"]}, True), ({"tags": ["cuda_graph"]}, False)],
)
def test_memory_occupation(trained, body, released):
    check(trained.post("/release_memory_occupation", body), OK)
    check(trained.get("/server_info"), {"released": released})
    assert value_of(trained, "samebit:paused") == released
    check(trained.post("/resume_memory_occupation", body), OK)
    check(trained.get("/server_info"), {"released": False})
    assert trained.post(GENERATE, body_for(GENERATE, ONLY_X))["text"] == "XXXX"


@pytest.mark.parametrize("route", ROUTES)
def test_priorities_and_a_full_queue(tuned, route):
    """This server runs one request at a time and lets one more wait. Its log has the order in which they end."""
    priorities = {f"{route}:later": 0, f"{route}:sooner": 1 if route == GENERATE else -1}
    with contextlib.ExitStack() as stack:
        tuned.post("/pause_generation", {"mode": "retract"})
        stack.callback(tuned.post, "/continue_generation")
        responses = []
        for name, priority in priorities.items():
            body = body_for(route, ONLY_X | {"max_tokens": 100}, priority=priority, stream=True)
            responses.append(stack.enter_context(tuned.open("POST", route, body, headers={"X-Request-Id": name})))
        tuned.wait_for_choices(2)
        with tuned.open("POST", route, body) as refused:
            check(json.load(refused), error(429, "RateLimitError"))
            assert refused.status == 429 and int(refused.headers["Retry-After"]) > 0
        tuned.post("/continue_generation")
        for response in responses:
            response.read()

    def logged():
        lines = [json.loads(line) for line in tuned.log.read_text().split("\n")[:-1] if f'"{route}:' in line]
        return len(lines) == 2 and lines

    line = {"time": str, "level": "info", "message": "request", "path": route, "status": 200, "seconds": float}
    line |= {"first_token_seconds": float, "response_id": str, "prompt_tokens": int, "cached_tokens": 0}
    line |= {"completion_tokens": 100, "choices": {"length": 1}, "weight_version": "step-7"}
    check(wait_until(logged), tuple(line | {"id": name} for name in reversed(priorities)))


LABELS = {"engine": "0", "model_name": "model"}
CAUSES = ["invalid", "denied", "not_found", "slow_client", "too_large", "overloaded", "disconnected", "internal"]
CAUSES += ["unavailable"]
METRICS = {
    "gauge": {
        "vllm:num_requests_waiting": [LABELS],
        "vllm:num_requests_running": [LABELS],
        "vllm:kv_cache_usage_perc": [LABELS],
        "vllm:cache_config_info": [{"engine": "0", "block_size": str, "num_gpu_blocks": str}],
        "sglang:num_queue_reqs": [LABELS],
        "sglang:num_running_reqs": [LABELS],
        "sglang:token_usage": [LABELS],
        "sglang:cache_config_info": [{"engine": "0", "page_size": str, "num_pages": str}],
        "samebit:ready": [LABELS],
        "samebit:paused": [LABELS],
        "samebit:open_requests": [LABELS],
        "samebit:stream_backlog_tokens": [LABELS],
        "samebit:arithmetic_info": [LABELS | {"version": str, "kernels": str, "dtype": "float32", "card": str}],
    },
    "counter": {
        "vllm:prompt_tokens_total": [LABELS],
        "vllm:generation_tokens_total": [LABELS],
        "vllm:prefix_cache_queries_total": [LABELS],
        "vllm:prefix_cache_hits_total": [LABELS],
        "vllm:num_preemptions_total": [LABELS],
        "vllm:spec_decode_num_draft_tokens_total": [LABELS],
        "vllm:spec_decode_num_accepted_tokens_total": [LABELS],
        "vllm:request_success_total": [LABELS | {"finished_reason": reason} for reason in ("stop", "length", "abort")],
        "samebit:request_errors_total": [LABELS | {"cause": cause} for cause in CAUSES],
    },
    "histogram": {
        f"vllm:{name}_seconds_{part}": [LABELS | labels]
        for name in (
            "request_queue_time",
            "request_prefill_time",
            "time_to_first_token",
            "inter_token_latency",
            "e2e_request_latency",
        )
        for part, labels in {"bucket": {"le": "+Inf"}, "count": {}, "sum": {}}.items()
    },
}


def series_of(server):
    families = text_string_to_metric_families(server.get("/metrics", key=None))
    return [(family.type, sample) for family in families for sample in family.samples]


def matching(series, name, labels):
    def has(sample, label, value):
        return label in sample.labels and value in (str, sample.labels[label])

    return [(kind, s.value) for kind, s in series if s.name == name and all(has(s, *pair) for pair in labels.items())]


def value_of(server, name):
    return sum(value for _, value in matching(series_of(server), name, {}))


def test_metrics_keep_their_names_types_and_labels(plain):
    series = series_of(plain)
    for kind, metrics in METRICS.items():
        for name, wanted in metrics.items():
            for labels in wanted:
                assert {found for found, _ in matching(series, name, labels)} == {kind}, (name, labels)


def test_metrics_keep_their_meaning(plain):
    plain.wait_for_choices(0)
    before = series_of(plain)
    plain.post(COMPLETIONS, body_for(COMPLETIONS, ONLY_X | {"n": 2}))
    plain.post(COMPLETIONS, {}, status=400)
    after = series_of(plain)
    for name, labels, rise in [
        ("vllm:prompt_tokens_total", {}, 4),
        ("vllm:prefix_cache_queries_total", {}, 4),
        ("vllm:generation_tokens_total", {}, 8),
        ("vllm:request_success_total", {"finished_reason": "length"}, 2),
        ("samebit:request_errors_total", {"cause": "invalid"}, 1),
        ("vllm:request_queue_time_seconds_count", {}, 1),
        ("vllm:request_prefill_time_seconds_count", {}, 1),
        ("vllm:time_to_first_token_seconds_count", {}, 2),
        ("vllm:inter_token_latency_seconds_count", {}, 6),
        ("vllm:e2e_request_latency_seconds_count", {}, 2),
    ]:
        old, new = (sum(value for _, value in matching(series, name, labels)) for series in (before, after))
        assert new - old == rise, name
    with running(plain):
        plain.wait_for_choices(1)
        for name in "samebit:ready", "samebit:open_requests", "vllm:num_requests_running", "sglang:num_running_reqs":
            assert value_of(plain, name) == 1, name
        for name in "vllm:kv_cache_usage_perc", "sglang:token_usage":
            assert 0 < value_of(plain, name) <= 1, name
