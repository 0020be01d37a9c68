"""Whole models on the Triton kernels, with their overlap, padding and recorded forward passes."""

import pytest
import torch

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
from support.transport import prefix_ends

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


@pytest.mark.parametrize(
    "family", ["qwen3_5_text", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("gpt_oss", "deepseek_v3"))]
)
def test_a_prefix_goes_from_one_replica_to_another(tmp_path, family):
    """A recurrent state beside pages, sliding pages, and latents."""
    folder, prompt = save(tiny_model(family, num_hidden_layers=2), tmp_path), tuple(TOKENS[:34])
    small = SMALL | {"context_length": 48, "chunked_prefill_size": 48, "disable_cuda_graph": not ON_GPU}
    source, receiver = (load(folder, dtype="bfloat16", **small) for _ in range(2))
    expected = run(source, prompt, max_tokens=1)
    giving, taking = prefix_ends(source, receiver)
    assert taking.fetch(giving, prompt) == 32
    assert run(receiver, prompt, max_tokens=1) == expected
