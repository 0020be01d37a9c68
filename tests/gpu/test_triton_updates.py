"""What a trainer needs of a server on a GPU: its weights by NCCL, and its sampling masks."""

import pytest
import torch

from samebit.training import attach, sequence_logprobs, token_logprobs

from support.client import answers, whole
from support.link import linked
from support.models import load, run, save, tiny_llama, trained
from support.training import use_triton

pytestmark = pytest.mark.triton


@pytest.mark.gpu
async def test_weights_come_by_nccl_also_while_memory_is_released(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    old = save(tiny_llama().bfloat16(), tmp_path / "old")
    new = trained(old, tmp_path / "new", 1)
    async with linked(old, "--device", "cuda", "--max-total-tokens", 2048) as (_, client, link):
        on_old = await answers(client)
        await link.join("group", backend="nccl")
        await link.push(new, weight_version="default")
        on_new = await answers(client)
        await whole(client, "/release_memory_occupation")
        await link.push(old, weight_version="default")
        await whole(client, "/resume_memory_occupation")
        assert await answers(client) == on_old != on_new
        await whole(client, "/update_weights_from_disk", model_path=str(new), weight_version="default")
        assert await answers(client) == on_new


def test_the_trainer_gives_the_sampled_logprobs_under_their_masks(tmp_path, monkeypatch):
    policy, prompt = tiny_llama(num_hidden_layers=1), [5, 9, 2]
    small = {"context_length": 16, "max_running_requests": 1, "chunked_prefill_size": 16}
    server = load(save(policy, tmp_path), dtype="bfloat16", kernels="triton", **small)
    _, drawn = run(server, prompt, max_tokens=2, temperature=0.8, top_p=0.9, return_sampling_mask=True)
    sampled, masks = [[one.support.logprob for one in drawn]], [one.support.tokens.tolist() for one in drawn]

    attach(policy.to(device := use_triton(monkeypatch)), "bfloat16")
    ids = torch.tensor([prompt + [one.token for one in drawn]], device=device)
    logits = policy(ids).logits[:, -3:-1]
    assert token_logprobs(logits, ids[:, -2:], 0.8, masks).tolist() == sampled
    assert token_logprobs(logits, ids[:, -2:], 0.8).tolist() != sampled
    assert sequence_logprobs(policy, ids, temperature=0.8, logits_to_keep=2, sampling_mask=masks)[0].tolist() == sampled
