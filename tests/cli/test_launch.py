"""launch_server and its three processes, as an operator and the openai client meet them."""

import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import aiohttp
import openai
import pytest

from support.client import events, until, until_metric, whole
from support.models import GPT2, save, tiny_llama
from support.server import LAUNCH, children_of, free_ports, launch, watching


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tiny_llama(max_position_embeddings=100000), tmp_path_factory.mktemp("it's a model"))


def failure(*flags):
    """The one line with which launch_server refuses to start."""
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run([*LAUNCH, *map(str, flags)], capture_output=True, text=True, timeout=120, env=offline)
    assert result.returncode in (1, 2) and result.stdout == ""
    [line] = result.stderr.splitlines()
    assert line.startswith("samebit: error: ")
    return line


@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of OpenAI's own completions route
def test_the_openai_client_and_the_ready_lines_example():
    script = [Path(sys.executable).parent / "launch_server"]
    with launch(GPT2, "--served-model-name", "gpt's 2", "--context-length", 64, command=script) as server:
        assert set(children_of(server.process.pid)) == {"scheduler", "detokenizer"}
        for pid in server.process.pid, *children_of(server.process.pid).values():
            assert "libtorch" not in Path(f"/proc/{pid}/maps").read_text()
        example = subprocess.run(server.ready_line.partition("Try: ")[2], shell=True, capture_output=True, check=True)
        assert json.loads(example.stdout)["usage"]["completion_tokens"] > 0

        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            [model] = client.models.list()
            assert (model.id, model.max_model_len) == ("gpt's 2", 64)
            request = {"model": model.id, "prompt": "1, 2, 3,", "max_tokens": 4, "temperature": 0, "logprobs": 2}
            [choice] = client.completions.create(**request).choices
            parts = [event.choices[0] for event in client.completions.create(**request, stream=True)]
            assert "".join(part.text for part in parts) == choice.text == " 4, 5,"
            assert [value for part in parts for value in part.logprobs.token_logprobs] == choice.logprobs.token_logprobs
            with pytest.raises(openai.BadRequestError, match="context length of 64"):
                client.completions.create(**request | {"max_tokens": 64})


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_frees_its_choices_and_pages(folder, stream):
    with launch(folder) as server:
        async with server.client() as client:
            ask = events if stream else whole
            asking = asyncio.create_task(ask(client, prompt="Sea", n=8, max_tokens=99000, ignore_eos=True))
            await until_metric(client, "vllm:num_requests_running", 8)
            asking.cancel()
            async with asyncio.timeout(20):  # running to the end would take minutes
                await until_metric(client, "vllm:kv_cache_usage_perc", 0)


def test_ctrl_c_while_waiting_for_the_hub():
    with socket.create_server(("127.0.0.1", 0)) as hub:
        env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HUB_OFFLINE": "0"}
        hub.settimeout(60)
        command = [*LAUNCH, "--model-path", "lab/tiny", "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, env=env) as process, hub.accept()[0]:
            process.send_signal(signal.SIGINT)
            assert (process.wait(30), process.stderr.read()) == (-signal.SIGINT, b"")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 0), (signal.SIGTERM, 0), (signal.SIGKILL, -9)])
async def test_while_it_starts_health_is_503_and_a_signal_leaves_no_socket(
    folder, tmp_path, tmp_path_factory, number, status
):
    (tmp_path / "transformers.py").write_text("import time\nprint('importing', flush=True)\ntime.sleep(100)")
    [port] = free_ports(1)
    command = [*LAUNCH, "--model-path", folder, "--port", str(port)]
    env = os.environ | {"PYTHONPATH": str(tmp_path), "TMPDIR": str(temporary := tmp_path_factory.mktemp("t"))}
    process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE, env=env)
    assert await process.stdout.readline() == b"importing\n"
    async with aiohttp.request("GET", f"http://127.0.0.1:{port}/health") as response:
        assert response.status == 503
    [private] = temporary.glob("samebit-*")
    assert private.stat().st_mode & 0o777 == 0o700
    await until(lambda: (private / "detokenizer").exists())
    with watching(children_of(process.pid)) as all_ended:
        process.send_signal(number)
        assert await asyncio.wait_for(process.wait(), 30) == status
        assert all_ended(30) and not private.exists()


async def test_more_connections_than_the_soft_limit_and_malformed_http(folder):
    with launch(folder, command=["sh", "-c", 'ulimit -Sn 64 && exec "$@"', "sh", *LAUNCH]) as server:
        address = ("127.0.0.1", server.port)
        connections = [await asyncio.open_connection(*address) for _ in range(100)]
        for reader, writer in connections:
            writer.write(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")
        for reader, writer in connections:
            writer.write(b"GET /health HTTP/1.1\r\nnot a header\r\n\r\n")
            assert b" 400 " in await reader.readline()
            writer.close()


def test_a_long_temporary_path_and_dummy_weights(folder, tmp_path):
    deep = tmp_path / ("long" * 30)
    deep.mkdir()
    with launch(
        folder, "--load-format", "dummy", "--dtype", "bfloat16", env=os.environ | {"TMPDIR": str(deep)}
    ) as server:
        assert "bfloat16" in server.ready_line


def test_a_port_in_use(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} is in use" in failure("--model-path", folder, "--port", port)


@pytest.mark.parametrize("name", ["nobody/no-such-model", "./no/such/folder", "not a name"])
def test_a_wrong_model_name(name):
    line = failure("--model-path", name, "--port", 0)
    assert name in line and "is not a folder" in line


def test_an_unsupported_architecture(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["BertForMaskedLM"]}')
    assert "BertForMaskedLM is not supported" in failure("--model-path", tmp_path, "--port", 0)


@pytest.mark.slow
def test_ranks_that_cannot_meet_say_why(folder):
    command, env = [*LAUNCH, "--model-path", folder, "--port", "0", "--tp-size", "2"], {"GLOO_SOCKET_IFNAME": "nowhere"}
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ | env)
    assert result.returncode == 1 and re.search(
        "^samebit: error: rank . failed: .*nowhere", result.stderr, re.MULTILINE
    )


def test_a_checkpoint_that_fails_in_the_scheduler(tmp_path):
    (save(tiny_llama(), tmp_path) / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert "cannot read" in failure("--model-path", tmp_path, "--port", 0)


@pytest.mark.parametrize("flags", ["--threads 0", "--port 70000", "--dtype int4", "--kernels sse", "--dp-size 0"])
def test_a_bad_flag(folder, flags):
    assert flags.split()[0] in failure("--model-path", folder, "--port", 0, *flags.split())


def test_no_thread_of_the_first_process_has_a_heap_of_its_own(folder):
    """glibc would not give back the free end of one, which grows to 64 MiB."""
    size = 1 << 26
    with launch(folder, command=LAUNCH) as server:
        maps = Path(f"/proc/{server.process.pid}/maps").read_text()
    # Such a heap is an aligned mapping, of which the unused part cannot be read.
    pairs = re.findall(r"^(\w+)-(\w+) rw-p .*\n\2-(\w+) ---p ", maps, re.MULTILINE)
    assert not [
        start for start, _, end in pairs if int(start, 16) % size == 0 and int(end, 16) >= int(start, 16) + size
    ]
