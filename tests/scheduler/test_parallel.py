"""Tensor parallelism. Every comparison is `==`, against one rank."""

import asyncio
import os
import signal

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file
from shapes import TINY, write_shape

from samebit import LLM, SamplingParams
from samebit.base.errors import FatalError
from samebit.base.generation import GenerationParams
from samebit.config.settings import Settings
from samebit.engine import prepare_model
from samebit.parallel.shares import head_shares
from samebit.protocol.messages import Failed, Generate
from samebit.scheduler.devices.cpu import Cpu
from samebit.scheduler.runner import shard
from samebit.scheduler.runner.rank_sync import OutOfStep
from samebit.scheduler.runner.shard import NoRoom
from samebit.scheduler.updates.staging import Staging
from samebit.weights.checkpoint import FolderCheckpoint
from samebit.weights.names import plain_name

from support.client import PROBES, answers, ending, until_metric, whole
from support.families import tiny_model
from support.link import linked
from support.models import FILE, PASSAGE, SMOL, load, run, save, tiny_llama, tiny_qwen2, tiny_qwen3, trained
from support.ranks import on_ranks
from support.requests import tokens
from support.server import children_of, launch, watching
from support.toy_tokenizers import VOCAB_SIZE

RANKS = r"samebit\.\S+?(\w+\.process|rank_process \d)"


@given(st.integers(1, 9), st.integers(1, 9), st.data())
def test_each_query_has_one_rank_which_has_its_keys_in_whole_groups(kv_heads, group, data):
    shares = head_shares(kv_heads * group, kv_heads, data.draw(st.integers(1, kv_heads * group)))
    assert [query for share in shares for query in share.queries] == list(range(kv_heads * group))
    for queries, kv in shares:
        own_group = len(queries) // len(kv)
        assert own_group and [query // group for query in queries] == [head for head in kv for _ in range(own_group)]


def rollout(scheduler):
    at_the_cuts = [VOCAB_SIZE * part // 6 + side for part in range(1, 6) for side in (-1, 0)]  # of the embedding
    return run(scheduler, [*tokens(30), *at_the_cuts], max_tokens=5, prompt_logprobs=3, logprobs=3)


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (lambda: tiny_llama(attention_bias=True, mlp_bias=True), [3, 6]),
        (lambda: tiny_qwen2(tie_word_embeddings=True), [5]),
        (tiny_qwen3, [3]),
        (lambda: tiny_model("olmo2"), [5]),
    ],
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_more_ranks_than_kv_heads_before_and_after_an_update(tmp_path, make, sizes, dtype):
    old = save(make(), tmp_path / "old")
    new = trained(old, tmp_path / "new", seed=1)
    tensors = {plain_name(name): tensor for name, tensor in load_file(new / FILE).items()}
    alone = [load(folder, dtype=dtype) for folder in (old, new)]
    expected = [(rollout(one), one.control.state.system_fingerprint) for one in alone]
    assert all(first != second for first, second in zip(*expected, strict=True))

    def work(scheduler, runner, _):
        before = rollout(scheduler), scheduler.control.state.system_fingerprint
        (staging := Staging(runner.layout)).add(tensors.items())
        scheduler.control._write_weights(staging)
        return [before, (rollout(scheduler), str(runner.fingerprinter.fingerprint()))]

    for size in sizes:
        assert on_ranks(size, old, work, dtype=dtype, chunked_prefill_size=16) == [expected] * size


def test_ranks_that_read_different_weights_do_not_serve(tmp_path, monkeypatch):
    old = save(tiny_llama(), tmp_path / "old")
    folders = [old, trained(old, tmp_path / "new", seed=1)]
    monkeypatch.setattr(shard, "_open_checkpoint", lambda *arguments: FolderCheckpoint(folders[arguments[-1]]))
    with pytest.raises(FatalError, match="the ranks have read different weights"):
        on_ranks(2, old, None)


def test_a_rank_holds_only_its_share_and_the_fullest_sizes_the_pool(tmp_path, monkeypatch):
    folder = save(tiny_llama(num_key_value_heads=3), tmp_path)
    monkeypatch.setattr(Cpu, "kv_bytes", lambda *_: (640 * 160, 10**9))

    def work(scheduler, runner, rank):
        [table] = runner.shard.parameters.cut("embed_tokens.weight", load_file(folder / FILE)["lm_head.weight"], rank)
        return (
            runner.shard.pools.token_bytes("float32").full,
            runner.info.kv_pages,
            round(len(table) / runner.vocab_size, 1),
        )

    assert on_ranks(2, folder, work, max_total_tokens=None) == [(320, 10, 0.5), (640, 10, 0.5)]


def test_a_pool_that_fits_on_just_some_ranks_is_refused_on_all(tmp_path):
    def no_room(*pages):
        raise MemoryError

    def work(scheduler, runner, rank):
        runner.release_pool()
        with pytest.MonkeyPatch.context() as patch, pytest.raises(NoRoom):
            if rank == 1:
                patch.setattr(runner.shard.pools, "allocate", no_room)
            runner.restore_pool()
        runner.restore_pool()
        return rollout(scheduler)

    folder = save(tiny_llama(), tmp_path)
    assert on_ranks(2, folder, work) == [rollout(load(folder))] * 2


def test_a_fault_among_the_ranks_ends_the_scheduler_and_one_in_sampling_only_its_request(tmp_path, monkeypatch, caplog):
    scheduler = load(save(tiny_llama(), tmp_path))
    scheduler._runner.lead([lambda orders: None])
    outside = GenerationParams(logprobs=0, listed_tokens=(10**6,))
    assert any(isinstance(one, Failed) for one in scheduler.step([Generate(1, ((1, 2),), outside, seeds=(0,))]))
    monkeypatch.setattr(scheduler._runner.shard._model, "embed", lambda *_: 1 / 0)
    with pytest.raises(OutOfStep):
        rollout(scheduler)


def test_more_ranks_than_heads_are_refused(tmp_path):
    with pytest.raises(FatalError, match="--tp-size 7 is more than the model's 6 attention heads"):
        prepare_model(Settings(model_path=str(save(tiny_llama(), tmp_path)), tp_size=7))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tiny_llama(max_position_embeddings=100000), tmp_path_factory.mktemp("model"))


async def served(model, *flags, probes=PROBES):
    with launch(model, *flags) as server:
        async with server.client() as client:
            return await answers(client, probes)


async def test_real_ranks_follow_a_trainer_and_end_together_when_one_dies(folder, tmp_path):
    new = trained(folder, tmp_path / "new", seed=1)
    async with linked(folder, "--tp-size", 2) as (server, client, link):
        assert "ranks: 2" in server.ready_line and (await (await client.get("/server_info")).json())["tp_size"] == 2
        first = await answers(client)

        terms = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2}
        assert (
            "room for this server's 2 ranks"
            in await (await client.post("/init_weights_update_group", json=terms)).text()
        )
        await link.join("group", world_size=3)
        await whole(client, "/release_memory_occupation")
        await link.push(new, weight_version="default")
        await whole(client, "/resume_memory_occupation")
        assert await answers(client) == await served(new) != first
        await whole(client, "/update_weights_from_disk", model_path=str(folder), weight_version="default")
        assert await answers(client) == first

        endings = asyncio.gather(*(ending(client, stream=stream) for stream in (True, False)))
        await until_metric(client, "vllm:num_requests_running", 2)
        with watching(processes := children_of(server.process.pid, RANKS)) as all_ended:
            assert listening_addresses(processes.values()) == {"127.0.0.1"}
            os.kill(processes["rank_process 1"], signal.SIGKILL)
            assert await endings == ["the rank 1 process was killed by signal 9 (Killed)"] * 2
            assert server.process.wait(30) == 1 and all_ended(30) and len(processes) == 3


def listening_addresses(pids):
    sockets = (one for pid in pids for one in psutil.Process(pid).net_connections("tcp"))
    return {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN}


@pytest.mark.slow
async def test_the_watchdog_catches_a_rank_that_hangs(folder):
    with (
        launch(folder, "--tp-size", 2, "--watchdog-timeout", 5) as server,
        watching(processes := children_of(server.process.pid, RANKS)) as all_ended,
    ):
        os.kill(processes["rank_process 1"], signal.SIGSTOP)
        async with server.client() as client:
            assert "made no progress in 5 s" in await ending(client, stream=True)
        assert server.process.wait(30) == 1 and all_ended(30)


@pytest.mark.slow
def test_the_python_engine(folder):
    outputs = []
    for size in 1, 2:
        with LLM(folder, tensor_parallel_size=size) as llm:
            assert ("rank_process 1" in children_of(os.getpid(), RANKS)) == (size == 2)
            outputs += [llm.generate("Sea", SamplingParams(seed=1, logprobs=2))[0].outputs]
    assert outputs[0] == outputs[1]


@pytest.mark.slow
async def test_the_real_model_on_one_two_and_three_ranks():
    common = {"seed": 7, "logprobs": 5, "echo": True, "ignore_eos": True, "max_tokens": 16}
    probes = [common | {"prompt": PASSAGE[:400]}, common | {"prompt": PASSAGE[:90], "n": 3, "top_p": 0.9}]
    one, two, three = [await served(SMOL, "--tp-size", size, probes=probes) for size in (1, 2, 3)]
    assert one == two == three and len(one[0][0]["logprobs"]["token_logprobs"]) > 100


@pytest.mark.triton
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="it needs a second GPU")
async def test_the_triton_kernels_with_their_overlap_and_recorded_passes(tmp_path):
    flags = "--kernels", "triton", "--load-format", "dummy", "--context-length", 64, "--max-running-requests", 4
    shape = write_shape("Qwen3-0.6B", tmp_path, **TINY | {"num_attention_heads": 4, "num_key_value_heads": 2})
    probes = [{"prompt": list(range(300, 320)), "n": 2, "max_tokens": 4, "seed": 1, "logprobs": 2, "echo": True}]
    assert await served(shape, *flags, "--tp-size", 2, probes=probes) == await served(shape, *flags, probes=probes)
