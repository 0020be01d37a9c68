"""The commands and the routes, as a user's program reaches them."""

import contextlib
import http.client
import json
import os
import subprocess
import sysconfig
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from .model import BOS

SCRIPTS = Path(sysconfig.get_path("scripts"))
API_KEY, ADMIN_KEY = "user-key", "admin-key"
COMPLETIONS, CHAT, TOKENS, GENERATE = "/v1/completions", "/v1/chat/completions", "/inference/v1/generate", "/generate"
ROUTES = [COMPLETIONS, CHAT, TOKENS, GENERATE]
PROMPT, PROMPT_IDS = "sea", [BOS, *b"sea"]
MESSAGES, CHAT_IDS = [{"role": "user", "content": "sea"}], [*b"user:sea;assistant:"]
_SGLANG_NAMES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "seed": "sampling_seed"}
_SGLANG_NAMES |= {"include_stop_str_in_output": "no_stop_trim"}


def body_for(route, sampling, **others):
    """One request in the route's dialect. `sampling` has vLLM's names."""
    sampling = {"max_tokens": 4} | sampling
    renamed = {_SGLANG_NAMES.get(name, name): value for name, value in sampling.items()}
    return {
        COMPLETIONS: {"prompt": PROMPT, "return_token_ids": True, **sampling},
        CHAT: {"messages": MESSAGES, "return_token_ids": True, **sampling},
        TOKENS: {"token_ids": PROMPT_IDS, "return_token_ids": True, "output_mode": "text", "sampling_params": sampling},
        GENERATE: {"text": PROMPT, "return_prompt_token_ids": True, "sampling_params": renamed},
    }[route] | others


def scored_body_for(route, sampling, alternatives=0, **others):
    """The same, with the output's logprobs."""
    if route == GENERATE:
        return body_for(route, sampling, return_logprob=True, top_logprobs_num=alternatives, **others)
    asked = {"logprobs": True, "top_logprobs": alternatives} if route == CHAT else {"logprobs": alternatives}
    return body_for(route, sampling | asked, **others)


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    url: str = ""

    def wait_until_ready(self):
        line = self.process.stdout.readline()
        assert line.startswith("samebit is ready at http://127.0.0.1:"), self.log.read_text()
        self.url = line.split()[4]
        return self

    @contextlib.contextmanager
    def open(self, method, route, body=None, key=ADMIN_KEY, headers=None):
        headers = ({"Authorization": f"Bearer {key}"} if key else {}) | (headers or {})
        with contextlib.closing(http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=120)) as link:
            link.request(method, route, None if body is None else json.dumps(body), headers)
            with link.getresponse() as response:
                yield response

    def call(self, method, route, body=None, status=200, **options):
        """The reply's JSON, or else its text."""
        with self.open(method, route, body, **options) as response:
            text = response.read().decode()
        assert response.status == status, f"{route} answered {response.status}: {text}"
        return json.loads(text) if response.headers.get_content_type() == "application/json" else text

    def get(self, route, **options):
        return self.call("GET", route, **options)

    def post(self, route, body=None, **options):
        return self.call("POST", route, body, **options)

    def stream(self, route, body):
        with self.open("POST", route, body | {"stream": True}) as response:
            return list(events_of(response))

    def wait_for_choices(self, count):
        wait_until(lambda: self.get("/get_load")[0]["num_reqs"] == count)


def events_of(response):
    assert (response.status, response.headers.get_content_type()) == (200, "text/event-stream")
    for line in filter(bytes.strip, response):
        if line == b"data: [DONE]\n":
            return
        yield json.loads(line.removeprefix(b"data: "))
    raise AssertionError("the stream ended without [DONE]")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("SAMEBIT_")}
    return inherited | {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"} | variables


def run(command, *arguments, cwd=None, stdin=None, **variables):
    words = [SCRIPTS / command, *map(str, arguments)]
    return subprocess.run(words, cwd=cwd, stdin=stdin, env=environment(**variables), capture_output=True, text=True)


@contextlib.contextmanager
def started(words, cwd, **variables):
    """A server that may not be ready yet."""
    with tempfile.NamedTemporaryFile() as log:
        options = {"cwd": cwd, "env": environment(**variables), "stdout": subprocess.PIPE, "stderr": log, "text": True}
        with subprocess.Popen([*map(str, words)], **options) as process:
            try:
                yield Server(process, Path(log.name))
            finally:
                process.kill()


def started_plainly(model):
    """With its keys from the environment, and few flags."""
    words = [SCRIPTS / "launch_server", "--model-path", model.name, "--port", 0, "--device", "cpu", "--threads", 1]
    return started(words, model.parent, SAMEBIT_API_KEY=API_KEY, SAMEBIT_ADMIN_API_KEY=ADMIN_KEY)
