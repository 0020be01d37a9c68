"""The branches that only a GPU takes, with a stand-in for it. This shows what they ask of torch, and no more."""

import contextlib
import gc
from unittest.mock import Mock

import ml_dtypes
import numpy as np
import pytest
import torch
from bundle import run

from samebit.kernels.gpu import graphs, transfer
from samebit.kernels.gpu.backend import TritonKernels
from samebit.kernels.interface import Factors, LowRankShape

from support.pretend_card import CUDA, PretendCard

UP, DOWN = ("pinned", "card"), ("card", "pinned")
OLD, NEW = np.arange(96).reshape(2, 8, 6).astype(ml_dtypes.bfloat16)


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(transfer, "_PIECE", 20)
    monkeypatch.setattr(torch.cuda, "current_stream", Mock())
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: Mock(multi_processor_count=1))
    with PretendCard() as card:
        yield card


@pytest.fixture
def kernels(card):
    return TritonKernels(CUDA, "bfloat16")


@pytest.mark.parametrize("activation", ["none", "gated_silu"])
def test_new_weights_go_through_pinned_memory(card, kernels, activation):
    layer = kernels.linear(OLD, OLD[:, 0], activation)
    kernels.write_weight(layer, 0, NEW)
    kernels.write_bias(layer, 0, NEW[:, 0])
    assert card.copies == {UP}
    assert sorted(layer.weight.tolist()) == NEW.tolist()


def test_a_received_tensor_leaves_the_card_through_pinned_memory(card):
    target = torch.zeros(50)
    transfer.download_into(target, torch.arange(50.0, device=CUDA))
    assert (card.copies, target.tolist()) == ({DOWN}, list(range(50)))


@pytest.mark.parametrize("kind", ["linear", "experts", "per_head"])
def test_released_weights_leave_the_card_and_can_be_written_meanwhile(card, kernels, kind):
    layer = getattr(kernels, kind)(OLD, *{"linear": (), "experts": (None, "none", 4, 2), "per_head": (2,)}[kind])
    kernels.move_weight(layer, to_host=True)
    assert card.place_of(layer.weight) == "pinned"
    kernels.write_weight(layer, 4, NEW[4:])
    kernels.move_weight(layer, to_host=False)
    assert (card.place_of(layer.weight), card.copies) == ("card", {UP, DOWN})
    assert layer.weight.tolist() == OLD[:4].tolist() + NEW[4:].tolist()


def test_adapters_pages_and_a_steps_inputs_go_through_pinned_memory(card, kernels):
    kernels.low_rank(LowRankShape("linear", 6, (8,)), 2, 4).load(1, [Factors(OLD[:3], NEW[:, :3], 1.0)])
    assert kernels.adapter_rows([0, 1]).words().is_cuda
    pool, contents = kernels.attention(1, 1, 1, 2, 3), np.arange(256, dtype=np.uint8).reshape(2, 128) // 4
    pool.write([2, 0], contents)
    assert kernels.download([pool.read([2, 0])])()[:, 0].tolist() == contents.tolist()
    assert card.copies == {UP, DOWN}


def test_no_garbage_is_collected_during_a_capture(monkeypatch):
    collecting = []
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", Mock())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Mock())
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: contextlib.nullcontext())
    graphs._Capture()(lambda: collecting.append(gc.isenabled()) or torch.zeros(1))
    assert [*collecting, gc.isenabled()] == [True, False, True]


@pytest.mark.parametrize(("stage", "workers"), [("kernels", 8), ("exactness", 4), ("memory", 0)])
def test_a_stage_of_the_bundle_has_no_more_workers_than_fit_the_card(monkeypatch, stage, workers):
    monkeypatch.setattr(run, "free_on_card", lambda: 79 * 2**30)
    assert f"--numprocesses={workers}" in run.arguments_of(stage, Mock(interpreter=False, workers=8))
