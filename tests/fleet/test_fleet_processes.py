"""Real replicas of a tiny recurrent model, which are killed, frozen and cut off in the middle of their work."""

import asyncio
import itertools
import json
import os
import shutil
import signal

import psutil
import pytest
from safetensors.torch import load_file

from samebit import LLM, SamplingParams
from samebit.base.errors import FatalError
from samebit.cli.flags import parse_flags
from samebit.fleet.local import _gpus_of

from support.adapters import peft_adapter
from support.client import COMPLETIONS, PROBES, answers, fold, metrics, until, until_metric, until_status, whole
from support.families import tiny_model
from support.fleet import Lan, Servers, series, until_serving
from support.link import Link
from support.models import BUILDS, FILE, save, trained
from support.network import needs_root
from support.requests import tokens
from support.server import children_of, launch
from support.trainer import trainer_process

PROCESSES = r"samebit\.(\w+)\.process|rank_process (\d)"
TIMEOUTS = "--peer-timeout", 3, "--watchdog-timeout", 3
_LONG = {"seed": 3, "logprobs": 2, "max_tokens": 250, "ignore_eos": True}
KINDS = [
    _LONG | {"n": 3, "frequency_penalty": 0.3, "repetition_penalty": 1.1},
    _LONG | {"n": 2, "regex": "[a-z€]{200,240}", "ignore_eos": False},
    _LONG | {"allowed_token_ids": [97, 98], "stop": ["abbab"], "min_tokens": 200},
    _LONG | {"model": "tuned", "echo": True},
]
DECODING = [kind | {"prompt": tokens(40, seed)} for seed, kind in enumerate(KINDS * 2)]
PREFILLING = [
    kind | {"prompt": tokens(700, 9 + seed), "max_tokens": 20, "min_tokens": 0} for seed, kind in enumerate(KINDS)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save(model := tiny_model("qwen3_5_text", max_position_embeddings=2048), tmp_path_factory.mktemp("model"))
    peft_adapter(model, folder / "tuned", 0)
    return folder


@pytest.fixture(scope="module")
def flags(folder):
    sizes = "--threads", 1, "--max-total-tokens", 8192, "--chunked-prefill-size", 8
    return *sizes, "--served-model-name", "base", "--lora-paths", f"tuned={folder / 'tuned'}"


@pytest.fixture(scope="module")
def calm(folder, flags):
    """One server's answers: to the load, to the probes, and to the probes with the weights of `folder`/new."""

    async def ask(server):
        async with server.client() as client:
            load, probes = await answers(client, DECODING + PREFILLING), await answers(client)
            await whole(client, "/update_weights_from_disk", model_path=str(new), weight_version="new")
            return load, probes, await answers(client)

    new = trained(folder, folder.with_name("new"), seed=1)
    with launch(folder, *flags) as server:
        return asyncio.run(ask(server))


async def under_load(client, strike, salts=itertools.count()):  # noqa: B008
    """Strikes while choices decode and prompts are prefilled, and returns all answers. Half of them are streamed."""
    events, asking = {}, []

    def has_any_ended():
        return any(task.done() for task in asking)

    async def ask(number, body):
        body = body | {"cache_salt": salt}
        if number % 2 == number // 4 % 2:
            return (await whole(client, **body))["choices"]
        async with client.post(COMPLETIONS, json=body | {"stream": True}) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    events.setdefault(number, []).append(event := json.loads(line[6:]))
                    assert "error" not in event, event
        return fold(events[number])

    while True:
        salt = str(next(salts))
        events.clear()
        asking = [asyncio.create_task(ask(*one)) for one in enumerate(DECODING)]
        while len(events) < len(DECODING) // 2 and not has_any_ended():  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        asking += [asyncio.create_task(ask(*one)) for one in enumerate(PREFILLING, start=len(DECODING))]
        await until_metric(client, "samebit:open_requests", len(asking), give_up=has_any_ended)
        if is_in_time := not has_any_ended() and len(events) == len(DECODING) // 2:
            moved = (await metrics(client))["samebit:moved_choices_total"].value
            await strike()
        choices = await asyncio.wait_for(asyncio.gather(*asking), 300)
        if is_in_time:  # otherwise this process was held up, and it tries again
            assert (await metrics(client))["samebit:moved_choices_total"].value > moved
            return choices


def signalling(pid, number):
    async def strike():
        os.kill(pid, number)

    return strike


def processes_of(replica):
    found = children_of(replica.process.pid, PROCESSES)
    return {role or f"rank {rank}": pid for (role, rank), pid in found.items()} | {"parent": replica.process.pid}


async def test_local_replicas_are_started_again_and_get_a_trainers_weights_from_each_other(folder, flags, calm):
    load, _, updated = calm
    with launch(folder, *flags, "--dp-size", 2) as server:
        async with server.client() as client, trainer_process() as trainer:
            assert "replicas: 2" in server.ready_line
            first = children_of(server.process.pid)["scheduler"]
            assert await under_load(client, signalling(first, signal.SIGKILL)) == load
            await (link := Link(client, trainer)).join("group")
            await link.push(folder.with_name("new"), weight_version="new")
            await until_serving(client, 2)
            schedulers = [
                one for one in psutil.Process(server.process.pid).children() if "scheduler" in one.cmdline()[-1]
            ]
            min(schedulers, key=psutil.Process.create_time).kill()  # the one that was in the group
            await until_metric(client, "samebit:replica_losses_total", 2)
            assert await answers(client) == updated
        assert server.log.read_text().count("starts again in 0.5 s, after this: the scheduler process was killed") == 2


@pytest.mark.slow
async def test_each_process_of_a_replica_is_killed_or_frozen_and_every_request_keeps_its_bits(folder, flags, calm):
    victims = [*itertools.product(["parent", "scheduler", "detokenizer", "rank 1"], [signal.SIGKILL, signal.SIGSTOP])]
    with Servers(folder, *flags, *TIMEOUTS) as servers:
        async with servers.manager().client() as client:
            servers.replica()
            for victim, number in [*victims, ("parent", signal.SIGTERM)]:
                replica = servers.replica("--tp-size", 1 + (victim == "rank 1"))
                await until_serving(client, 2)
                assert await under_load(client, signalling(processes_of(replica)[victim], number)) == calm[0], victim
                if (victim, number) == ("parent", signal.SIGSTOP):  # it joins again by itself
                    replica.process.send_signal(signal.SIGCONT)
                    await until_serving(client, 2)
                    replica.process.terminate()
                status = await asyncio.to_thread(replica.process.wait, 60)
                assert status == (1 if victim != "parent" else -9 * (number == signal.SIGKILL))
            assert (await metrics(client))["samebit:replica_losses_total"].value == len(victims)


async def test_replicas_join_in_any_order_and_outlive_their_manager(folder, flags, calm, tmp_path):
    _, probes, updated = calm
    with Servers(folder, *flags, "--peer-timeout", 600) as servers:
        first, stranger = servers.replica(), servers.replica("--served-model-name", "other")
        async with (
            first.client() as probe,
            stranger.client() as strangers,
            (manager := servers.manager()).client() as client,
        ):
            await until_status(strangers, "/ready", 503, "refuses a replica whose model is other and not base")
            await until_status(probe, "/ready", 200)
            assert await answers(client) == probes
            new = shutil.copytree(folder.with_name("new"), tmp_path / "new")
            await whole(client, "/update_weights_from_disk", model_path=str(new), weight_version="new")

            first.process.kill()
            await until_status(client, "/ready", 503, "was the last, and its connection has closed")
            second = servers.replica()  # which has only the folder to go by
            await until_serving(client, 1)
            assert await answers(client) == updated

            (new / FILE).unlink()
            async with second.client() as seconds:
                await until_status(seconds, "/ready", 200)
                manager.process.kill()
                await until_status(seconds, "/ready", 503, "no word from a tokenizer manager")  # long before a timeout
            servers.replica()  # which has only the second
            servers.manager()
            await until_serving(client, 2)
            second.process.terminate()
            assert await asyncio.to_thread(second.process.wait, 60) == 0
            assert await answers(client) == updated


@pytest.mark.slow
@needs_root
async def test_prefill_and_decode_on_hosts_that_differ_give_the_bits_of_one_server(folder, flags, calm):
    async def transferred():
        seen = await metrics(client)
        return seen["samebit:transferred_tokens_total"].value, seen["samebit:transfer_failures_total"].value

    async def load(salt):
        return await answers(client, [body | {"cache_salt": salt} for body in DECODING + PREFILLING])

    async def cut(replica):
        lan.set_wire(replica, "down")

    with Lan(folder, *flags, *TIMEOUTS) as lan:
        prefill = lan.replica("--disaggregation-mode", "prefill", "--tp-size", 2, "--chunked-prefill-size", 32)
        decode = lan.replica("--disaggregation-mode", "decode", "--kernels", BUILDS[-2])
        async with lan.manager().client() as client:
            await until_serving(client, 2)
            assert await load("calm") == calm[0]
            assert await transferred() == (8 * 32 + 4 * 688, 0)
            assert (await series(client, "samebit:replica_generation_tokens_total"))[str(prefill.port)] == 0

            for side in prefill, decode:
                assert await under_load(client, lambda: cut(side)) == calm[0]  # noqa: B023
                lan.set_wire(side, "up")
                await until_serving(client, 2)

            lan.block(decode, prefill)
            tokens, failures = await transferred()
            assert await load("lost") == calm[0]
            assert (after := await transferred())[0] == tokens and after[1] > failures
            assert await under_load(client, signalling(prefill.process.pid, signal.SIGKILL)) == calm[0]


def test_the_python_engine_has_replicas_too(folder):
    prompts, params = [probe["prompt"] for probe in PROBES] * 2, SamplingParams(seed=1, logprobs=1, ignore_eos=True)
    outputs = []
    for size in 1, 2:
        with LLM(folder, data_parallel_size=size, threads=1, max_total_tokens=1024, enable_lora=True) as llm:
            llm.update_weights({name: 2 * one for name, one in load_file(folder / FILE).items()})
            llm.load_lora_adapter("tuned", folder / "tuned")
            outputs.append([(one.outputs, llm.system_fingerprint) for one in llm.generate(prompts, params)])
            replicas = llm._engine.manager.fleet and llm._engine.manager.fleet.members.replicas
    assert outputs[0] == outputs[1] and [replica.output_tokens for replica in replicas] == [32, 32]


def test_a_replica_that_cannot_start_ends_the_server(folder):
    with pytest.raises(FatalError, match="float16 needs a GPU"):
        LLM(folder, data_parallel_size=2, dtype="float16")


def test_each_local_replica_sees_its_own_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,GPU-a,GPU-b")
    assert [_gpus_of(number, 2) for number in range(3)] == ["4,5", "GPU-a,GPU-b", ""]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert _gpus_of(1, 2) == "2,3"


REPLICA = "--role replica --ring-listen localhost:1 --ring-next localhost:2"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--role tokenizer-manager", "needs --ring-listen"),
        ("--role tokenizer-manager --ring-listen 0.0.0.0:1", "off loopback, the roles need a shared secret"),
        ("--role replica --ring-next localhost:1", "--role replica needs --ring-listen and --ring-next"),
        (f"{REPLICA} --dp-size 2", "--dp-size is for one host"),
        ("--disaggregation-mode prefill", "needs --role replica"),
        (f"{REPLICA} --disaggregation-mode decode --disable-radix-cache", "needs the prefix cache"),
    ],
)
def test_flags_that_make_no_fleet(capsys, flags, message):
    with pytest.raises(SystemExit):
        parse_flags(["--model", "m", *flags.split()])
    assert message in capsys.readouterr().err


async def test_a_replica_with_another_secret_says_what_to_check_and_the_manager_that_it_has_none(folder, flags):
    with Servers(folder, *flags, "--peer-timeout", 1) as servers:
        replica = servers.replica("--ring-secret", "another secret altogether")
        async with servers.manager().client() as client:
            await until(lambda: "check --ring-next and the secret" in replica.log.read_text())
            await until_status(client, "/ready", 503, "no replica is serving: none has joined yet")
            assert (await metrics(client))["samebit:replicas"].value == 0
