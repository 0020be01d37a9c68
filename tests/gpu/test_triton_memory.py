"""What a server takes of the card's memory, and what it gives back. Some of these need the card to themselves."""

import gc
import weakref

import pytest
import torch
from shapes import OTHER_SHAPES, SHAPES, TINY, write_shape

from samebit.base.generation import GenerationParams
from samebit.kernels.gpu.sampling import queries
from samebit.kernels.interface import Draw
from samebit.protocol.commands import ReleaseMemory, ResumeMemory
from samebit.scheduler.runner.interface import Forward, LogitQueries
from samebit.scheduler.runner.padding import filler

from support.gpu import TritonSampler
from support.models import carry_out, load, run
from support.requests import tokens

pytestmark = pytest.mark.triton


def test_nothing_holds_a_released_pool_after_a_pass_with_adapters(tmp_path):
    small = {"context_length": 16, "chunked_prefill_size": 16, "max_running_requests": 1, "disable_cuda_graph": True}
    folder = write_shape("Qwen3-0.6B", tmp_path, **TINY | {"num_hidden_layers": 1})
    runner = load(folder, load_format="dummy", kernels="triton", enable_lora=True, **small)._runner
    [pool] = map(weakref.ref, runner.shard.pools.of_kind.values())
    runner.submit(LogitQueries(), Forward([], [filler(1)], wanted=[]))
    runner.release_pool()
    gc.collect()
    assert pool() is None


def test_the_logprobs_of_whole_masks_take_no_more_at_once_than_start_up_sets_aside(monkeypatch):
    sizes, download, logits = [], queries.download, torch.randn(1, 320)
    monkeypatch.setattr(queries, "DRAWS_AT_ONCE", 70)
    monkeypatch.setattr(queries, "download", lambda words: sizes.append(len(words)) or download(words))
    params = GenerationParams(return_sampling_mask=True, return_support_logprobs=True, top_p=0.9)
    draws = [Draw(0, params, seed, 0) for seed in range(5)]
    together = TritonSampler().sample(logits, draws)
    assert sum(sizes) > 5 * 320 and max(sizes) <= 70 * 320 // 32
    assert together == [TritonSampler().sample(logits, [draw])[0] for draw in draws]


@pytest.mark.gpu
def test_releasing_memory_empties_the_card_and_resuming_changes_no_bit(tmp_path):
    torch.cuda.empty_cache()
    empty = torch.cuda.memory_reserved()
    scheduler = load(write_shape("Qwen3-0.6B", tmp_path), load_format="dummy", device="cuda")
    expected = run(scheduler, tokens(40), max_tokens=5)
    assert carry_out(scheduler, ReleaseMemory(weights=False)).ok
    assert torch.cuda.memory_reserved() - empty > 1.1e9  # the weights
    assert carry_out(scheduler, ReleaseMemory()).ok
    assert torch.cuda.memory_reserved() - empty < 0.1e9
    assert carry_out(scheduler, ResumeMemory()).ok
    assert run(scheduler, tokens(40), max_tokens=5) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES | OTHER_SHAPES)
def test_a_real_shape_rescores_its_own_samples_in_a_pool_of_the_default_size(tmp_path, shape):
    folder = write_shape(shape, tmp_path, **{} if shape in SHAPES else {"num_hidden_layers": 2})
    scheduler = load(folder, load_format="dummy", max_total_tokens=None, disable_radix_cache=True)
    scheduler.kv_manager.pool.free.reverse()  # the last pages first
    prompt, output = run(scheduler, list(range(1000, 6000)), max_tokens=200, prompt_logprobs=5, logprobs=5)
    assert run(scheduler, [result.token for result in prompt + output], prompt_logprobs=5)[0] == prompt + output
