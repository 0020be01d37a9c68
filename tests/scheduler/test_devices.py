"""Choosing a device, sizing its pool, and the check before it serves. torch's CUDA calls are scripted here."""

import math
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from samebit import AsyncEngineArgs
from samebit.base.errors import FatalError
from samebit.cli.flags import parse_flags
from samebit.config.settings import Settings
from samebit.engine import prepare_model
from samebit.kernels.cpu import backend, golden
from samebit.llm.arguments import to_settings
from samebit.scheduler.devices import gpu, open_device
from samebit.scheduler.devices.cpu import Cpu

from support.models import load, save, tiny_llama

GIB = 2**30


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tiny_llama(max_position_embeddings=10000).half(), tmp_path_factory.mktemp("model"))


@pytest.fixture
def opened(folder):
    def open_with(**flags):
        settings = Settings(model_path=str(folder), **flags)
        return open_device(settings, prepare_model(settings))

    return open_with


@pytest.fixture
def card(monkeypatch):
    """An 80 GiB card, with 16 in weights."""
    card = SimpleNamespace(capability=(9, 0), free=63 * GIB, peak=30 * GIB)
    monkeypatch.setattr("samebit.scheduler.devices._driver_sees_a_gpu", lambda: True)
    monkeypatch.setattr(gpu, "INTERPRETED", False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for name, function in {
        "is_available": lambda: True,
        "get_device_capability": lambda: card.capability,
        "get_device_name": lambda: "Tesla T4",
        "synchronize": lambda: None,
        "memory_reserved": lambda: 16 * GIB,
        "reset_peak_memory_stats": lambda: setattr(card, "peak", 16 * GIB),
        "max_memory_reserved": lambda: card.peak,
        "mem_get_info": lambda: (card.free, 80 * GIB),
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)
    monkeypatch.setattr(gpu, "triton", Mock())
    card.step = lambda: setattr(card, "peak", max(card.peak, 18 * GIB))
    return card


def test_without_a_gpu_auto_is_the_cpu(opened):
    device = opened()
    assert (device.name, device.dtype, device.prefill_budget, device.queues) == ("cpu", "float32", 512, False)


def test_the_cpu_serves_only_on_kernels_that_give_the_golden_bits(opened, monkeypatch):
    probe = golden.probe
    monkeypatch.setattr(golden, "probe", lambda kernels: probe(kernels) if kernels.name == "portable" else "")
    assert opened().kernels.name == "portable"


def test_with_a_gpu_auto_is_the_gpu_unless_a_flag_says_otherwise(opened, card):
    device = opened()
    assert (device.name, device.kernels.name, device.dtype, device.prefill_budget) == (
        "cuda",
        "triton",
        "float16",
        4096,
    )
    assert opened(chunked_prefill_size=2**31 - 1).prefill_budget == 10000
    assert opened(device="cpu").name == opened(kernels="portable").name == "cpu"


def test_a_gpu_that_cannot_serve_is_an_error_if_it_was_asked_for_and_otherwise_a_warning(opened, card, caplog):
    card.capability = 7, 5
    with pytest.raises(FatalError, match=r"need compute capability 8\.0, which the Tesla T4 lacks"):
        opened(device="cuda")
    assert opened().name == "cpu"
    assert "serving on the CPU, because the GPU kernels need compute capability" in caplog.text


def test_each_rank_takes_a_gpu_of_its_own_and_none_falls_back_to_the_cpu(folder, card, monkeypatch):
    settings, names, taken = Settings(model_path=str(folder), tp_size=2), ["H100"], []
    config = prepare_model(settings)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(names))
    monkeypatch.setattr(torch.cuda, "get_device_name", names.__getitem__)
    monkeypatch.setattr(torch.cuda, "set_device", taken.append)
    for names[:], message in (["H100"], "needs as many GPUs, and torch finds 1"), (["H100", "A100"], "of one kind"):
        with pytest.raises(FatalError, match=message):
            open_device(settings, config, rank=1)
    names[:] = ["H100", "H100", "A100"]
    assert (open_device(settings, config, rank=1).name, taken) == ("cuda", [1])


def test_the_driver_that_cuda_13_needs_is_named(opened, card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(FatalError, match="driver 580 or later"):
        opened(device="cuda")
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.raises(FatalError, match=r"that it can use$"):
        opened(device="cuda")


def test_a_missing_compiler_is_named_before_the_weights_load(opened, card):
    gpu.triton.runtime.driver.active.get_current_target.side_effect = RuntimeError("Failed to find C compiler.")
    with pytest.raises(FatalError, match=r"needs a C compiler.*\(Failed to find C compiler"):
        opened(device="cuda")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"device": "cuda"}, "is not a CUDA build|finds no GPU"),
        ({"kernels": "triton"}, "is not a CUDA build|finds no GPU"),
        ({"device": "cpu", "kernels": "triton"}, "set TRITON_INTERPRET=1"),
        ({"device": "cuda", "kernels": "portable"}, "--device cuda runs --kernels triton"),
        ({"dtype": "float16"}, "float16 needs a GPU"),
    ],
)
def test_what_cannot_run_is_refused(opened, monkeypatch, flags, message):
    monkeypatch.setattr(gpu, "INTERPRETED", False)
    with pytest.raises(FatalError, match=message):
        opened(**flags)


def test_the_pool_gets_its_share_but_leaves_room_for_the_largest_step(opened, card):
    assert opened(mem_fraction_static=0.5).kv_bytes(card.step) == (24 * GIB, 60 * GIB)
    assert opened(mem_fraction_static=1).kv_bytes(card.step) == (60 * GIB, 60 * GIB)
    with pytest.raises(FatalError, match=r"0\.1 leaves no KV pool: the weights take 0\.20"):
        opened(mem_fraction_static=0.1).kv_bytes(card.step)
    card.free = 2 * GIB
    with pytest.raises(FatalError, match=r"2\.0 GiB left beside the weights, and a step needs 3\.0"):
        opened().kv_bytes(card.step)


@pytest.mark.parametrize(
    ("factor", "message"),
    [(lambda rows: 1 + 1e-6 * (rows > 700), "steps give different bits"), (lambda rows: math.nan, "logits are NaN")],
)
def test_a_device_whose_bits_depend_on_the_batch_or_are_nan_does_not_serve(folder, monkeypatch, factor, message):
    attend = backend._Attention.__call__
    monkeypatch.setattr("samebit.scheduler.devices.cpu.checked_build", lambda wanted, _: wanted)  # a GPU has none
    monkeypatch.setattr(Cpu, "queues", True)
    load(folder)
    monkeypatch.setattr(backend._Attention, "__call__", lambda *args: attend(*args) * factor(len(args[2])))
    with pytest.raises(FatalError, match=message):
        load(folder)


def test_the_peers_spellings_reach_the_settings(capsys):
    flags = "--model m --device cuda --dtype half --mem-fraction-static 0.5 --disable-cuda-graph"
    arguments = AsyncEngineArgs("m", device="cuda", dtype=torch.half, gpu_memory_utilization=0.5, enforce_eager=True)
    expected = Settings(
        model_path="m", device="cuda", dtype="float16", mem_fraction_static=0.5, disable_cuda_graph=True
    )
    assert parse_flags(flags.split())[0] == to_settings(arguments) == expected
    for share in "0", "90", "nan", "most":
        with pytest.raises(SystemExit):
            parse_flags(["--model", "m", "--mem-fraction-static", share])
        assert f"from 0.01 to 1, not '{share}'" in capsys.readouterr().err
