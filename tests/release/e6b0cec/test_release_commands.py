"""`launch_server` and `samebit bench`."""

import json
import shlex
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from .client import API_KEY, CHAT, COMPLETIONS, GENERATE, PROMPT, body_for, run
from .flags import LIMITS, SETTINGS, flag
from .model import CONTEXT
from .shapes import check

# A flag may be repeated, and each of its values is checked.
OTHER_VALUES = {
    "--model": ["./missing"],
    "--load-format": ["auto", "safetensors", "dummy"],
    "--device": ["cuda", "auto", "cpu"],
    "--dtype": ["float16", "half", "float", "bfloat16", "float32", "auto"],
    "--kernels": ["triton", "avx512-bf16", "avx512", "avx2", "portable", "auto"],
    "--tp-size": [64],
    "--tensor-parallel-size": [2],
    "--tp": [1],
    "--chunked-prefill-size": [-1],
    "--sampling-defaults": ["openai", "model"],
    "--tool-call-parser": ["auto", "hermes", "llama3", "none", "qwen", "qwen25", "llama3_json"],
    "--reasoning-parser": ["auto", "think", "none", "qwen3", "deepseek_r1", "deepseek-r1"],
    "--log-level": ["info", "warning", "error", "INFO"],
    "--log-format": ["json", "text"],
    "--ring-listen": ["localhost:1", "[::1]:1", "tcp://127.0.0.1:1"],
    "--ring-next": ["127.0.0.1:2"],
    "--role": ["all", "tokenizer_manager", "tokenizer-manager", "scheduler", "detokenizer"],
    "--port": [0],
}


def test_every_spelling_and_value_of_a_flag_is_accepted(tmp_path):
    """The status is 2 for a bad flag, and 1 if the server gets as far as to look for its model."""
    flags = [word for name, values in OTHER_VALUES.items() for value in values for word in (name, value)]
    result = run("launch_server", *flags, "--trust-remote-code", cwd=tmp_path)
    assert result.returncode == 1 and "./missing" in result.stderr, result.stderr
    for bad in ["--no-such-flag"], ["--device", "no-such-device"]:
        assert run("launch_server", *bad, *flags, cwd=tmp_path).returncode == 2


@pytest.mark.parametrize("route", ["/server_info", "/get_server_info"])
def test_flags_become_settings(plain, tuned, route):
    state = {"paused": None, "released": False, "page_size": int, "dp_size": 1, "version": str}
    state |= {"internal_states": ({"num_running_reqs": int, "num_waiting_reqs": int},)}
    ring = {"role": "tokenizer-manager", "ring_listen": str, "ring_next": str}
    check(tuned.get(route), SETTINGS | state | ring | {"max_total_num_tokens": 1024})
    defaults = {"host": "127.0.0.1", "role": "all", "dtype": "float32", "context_length": CONTEXT, "tp_size": 1}
    defaults |= {"load_format": "auto", "log_level": "info", "log_format": "text", "sampling_defaults": "openai"}
    check(plain.get(route), defaults | state | {"kernels": str, "chunked_prefill_size": int})


def test_flags_take_effect(tuned):
    check(tuned.get("/v1/models"), {"data": ({"id": "tuned", "max_model_len": 512},)})
    assert bytes(tuned.post(CHAT, body_for(CHAT, {}))["prompt_token_ids"]) == b"sea<think>"
    first, second = (tuned.post(GENERATE, body_for(GENERATE, {"seed": seed}, text="sea " * 20)) for seed in (1, 2))
    assert first["output_ids"] == second["output_ids"]  # generation_config.json has a top_k of 1
    check(second["meta_info"], {"cached_tokens": 0, "weight_version": "step-7"})


TOO_MUCH = {
    "max_body_bytes": {"user": "u" * 5000},
    "max_json_depth": {"metadata": json.loads("[" * 20 + "]" * 20)},
    "max_prompts": {"prompt": [PROMPT] * 3},
    "max_text_length": {"prompt": "s" * 101},
    "max_choices": {"n": 4},
    "max_logprobs": {"logprobs": 6},
    "max_response_entries": {"max_tokens": 400, "logprobs": 5},
    "max_stop_strings": {"stop": ["a", "b", "c"]},
    "max_stop_length": {"stop": "s" * 7},
    "max_list_items": {"stop_token_ids": [1, 2, 3, 4]},
    "max_grammar_bytes": {"regex": "s" * 501},
}


@pytest.mark.parametrize("limit", LIMITS)
def test_limits(tuned, limit):
    status = 413 if limit == "max_body_bytes" else 400
    reply = tuned.post(COMPLETIONS, body_for(COMPLETIONS, TOO_MUCH[limit]), status=status)
    assert flag(limit) in reply["error"]["message"]


def bench(folder, *arguments):
    result = run("samebit", "bench", *arguments, "--highest-id", 1023, "--json", folder / "figures.json", cwd=folder)
    return result, json.loads((folder / "figures.json").read_text())


def test_bench_runs_each_workload(plain, tmp_path):
    workloads = ["single", "chat", "rollout", "score"]
    chosen = [f"--workload={name}" for name in workloads]
    result, figures = bench(tmp_path, f"{plain.url}/v1", *chosen, "--runs", 1, "--api-key", API_KEY)
    assert result.returncode == 0, result
    times = {"median": float, "p99": float}
    row = {"server": plain.url.removeprefix("http://"), "tokens_per_second": float, "runs": (float,)}
    check(figures, tuple(row | {"workload": name, "first_token_ms": times} for name in workloads))
    check(figures[0], {"between_tokens_ms": times})
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["workload", *workloads]


def test_bench_launches_a_server_and_compares(plain, release_model, tmp_path):
    flags = shlex.join(["--model-path", str(release_model), "--device", "cpu", "--threads", "1"])
    servers = [f"peer={plain.url.removeprefix('http://')}", f"broken={plain.url}/no/such/route"]
    result, figures = bench(tmp_path, *servers, "--launch", flags, "--workload=single", "--api-key", API_KEY)
    assert result.returncode == 0, result
    first, peer = {"server": "samebit", "runs": (float,) * 3}, {"server": "peer", "ratio": float}
    check(figures, (first, peer, {"server": "broken", "workload": "single", "error": str}))
    assert figures[1]["ratio"] == pytest.approx(figures[0]["tokens_per_second"] / figures[1]["tokens_per_second"])


def test_bench_fails_if_its_first_server_does(plain, tmp_path):
    result, figures = bench(tmp_path, f"{plain.url}/v1/completions", "--api-key", "wrong")
    assert result.returncode == 1
    assert {row["workload"] for row in figures if "401" in row["error"]} >= {"single", "chat", "rollout", "score"}


class LossyPeer(BaseHTTPRequestHandler):
    """Each of its choices lacks one logprob."""

    def do_GET(self):
        self.answer({"data": [{"id": "peer"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        choice = {"finish_reason": "length", "logprobs": {"token_logprobs": [-1.0] * (body["max_tokens"] - 1)}}
        self.answer({"choices": [choice] * body["n"], "usage": {"completion_tokens": body["n"] * body["max_tokens"]}})

    def answer(self, reply):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


def test_bench_counts_lost_logprobs(tmp_path):
    with HTTPServer(("127.0.0.1", 0), LossyPeer) as peer:
        threading.Thread(target=peer.serve_forever, args=[0.01], daemon=True).start()
        _, figures = bench(tmp_path, f"127.0.0.1:{peer.server_port}", "--workload", "rollout", "--runs", 1)
        peer.shutdown()
    check(figures, ({"lost_logprobs": 32},))
