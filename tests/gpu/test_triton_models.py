"""Whole models on the Triton kernels, with their overlap, padding and recorded forward passes."""

import gc

import pytest
import torch
from shapes import OTHER_SHAPES, SHAPES, write_shape

from samebit.base.generation import GenerationParams
from samebit.kernels.gpu.transfer import _Parcel
from samebit.protocol.messages import Generate

from support.families import tiny_model
from support.gpu import ON_GPU, Waits
from support.models import (
    errors,
    load,
    reference_logprobs,
    run,
    save,
    tiny_gpt2,
    tiny_llama,
    tiny_mistral,
    tiny_qwen2,
    tiny_qwen3,
)

pytestmark = pytest.mark.triton
TOKENS = torch.randint(256, (60,), generator=torch.Generator().manual_seed(0)).tolist()
SMALL = {"kernels": "triton", "context_length": 64, "max_running_requests": 4}


@pytest.mark.parametrize("make", [tiny_llama, tiny_gpt2, tiny_mistral, tiny_qwen2, tiny_qwen3])
def test_float32_matches_transformers_over_several_pages(tmp_path, make):
    model = make()
    results, _ = run(load(save(model, tmp_path), dtype="float32", **SMALL), TOKENS)
    assert errors(results, reference_logprobs(model, TOKENS)).max() < 1e-4


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_no_further_off_than_transformers_own(tmp_path, dtype):
    model = tiny_qwen3().to(getattr(torch, dtype))
    scheduler = load(save(model, tmp_path), **SMALL)
    assert scheduler._runner.device.dtype == dtype
    rounded, exact = reference_logprobs(model, TOKENS), reference_logprobs(model.float(), TOKENS)
    theirs = (rounded - exact)[range(len(exact)), TOKENS[1:]].abs().mean()
    assert errors(run(scheduler, TOKENS)[0], exact).mean() <= theirs


def test_a_step_makes_one_upload_and_never_waits_for_the_device(tmp_path, monkeypatch):
    folder = save(tiny_model("glm4_moe"), tmp_path)  # a dense layer, and one with experts
    scheduler = load(folder, chunked_prefill_size=20, enable_return_routed_experts=True, **SMALL)
    runner, uploads, waits, send = scheduler._runner, [], Waits(), _Parcel.send

    def submit(queries, forward, real=runner.submit):
        uploads.append(set())
        if ON_GPU:
            torch.cuda.set_sync_debug_mode("error")
        try:
            with waits if not ON_GPU else torch.no_grad():
                return real(queries, forward)
        finally:
            if ON_GPU:
                torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(runner, "submit", submit)
    monkeypatch.setattr(_Parcel, "send", lambda parcel: uploads[-1].add(parcel) or send(parcel))
    params = GenerationParams(n=2, max_tokens=3, logprobs=1, presence_penalty=1, allowed_token_ids=(1, 2, 3))
    scheduler.step([Generate(0, (tuple(TOKENS[:27]),), params, seeds=(0, 1))])
    while not scheduler.idle:
        scheduler.step([])
    assert ([len(parcels) for parcels in uploads], waits.seen) == ([1] * 6 + [0], [])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES | OTHER_SHAPES)
def test_a_real_shape_rescores_its_own_samples_in_a_pool_of_the_default_size(tmp_path, shape):
    folder = write_shape(shape, tmp_path, **{} if shape in SHAPES else {"num_hidden_layers": 2})
    scheduler = load(folder, load_format="dummy", max_total_tokens=None, disable_radix_cache=True)
    scheduler.kv_manager.pool.free.reverse()  # the last pages first
    prompt, output = run(scheduler, list(range(1000, 6000)), max_tokens=200, prompt_logprobs=5, logprobs=5)
    assert run(scheduler, [result.token for result in prompt + output], prompt_logprobs=5)[0] == prompt + output


@pytest.fixture(autouse=True)
def memory_for_the_servers():
    yield
    gc.collect()
    torch.cuda.empty_cache()
