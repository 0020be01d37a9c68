"""What a trainer needs of a server on a GPU: its weights by NCCL, and the card's memory."""

import pytest
import torch
from shapes import write_shape

from samebit.protocol.commands import ReleaseMemory, ResumeMemory

from support.client import answers, whole
from support.link import linked
from support.models import carry_out, load, run, save, tiny_llama, trained
from support.requests import tokens

pytestmark = pytest.mark.gpu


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
