"""An update from Python: how the sender rounds its tensors, and the memory that carries them."""

import contextlib
import os

import numpy as np
import pytest
import torch

from samebit.base.errors import InvalidRequest
from samebit.llm.weights import SharedTensors
from samebit.scheduler.updates.shared import stage_tensors
from samebit.weights.digest import tensor_hash

from support.models import load, save, tiny_llama

NAME = "layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def layout(tmp_path_factory):
    return load(save(tiny_llama(), tmp_path_factory.mktemp("model")), dtype="bfloat16").control._updater._layout


def staged(layout, name, tensor):
    with contextlib.closing(SharedTensors(layout.dtype, None)) as shared:
        shared.add(name, tensor)
        with shared.offered() as update:
            return stage_tensors(update, layout)


def memory_files():
    paths = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
    return sum("memfd:samebit" in path for path in paths)


@pytest.mark.parametrize("given_as", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
@pytest.mark.parametrize("name", [NAME, "norm.weight"])
def test_the_sender_rounds_as_the_server_would(layout, monkeypatch, name, dtype, given_as):
    monkeypatch.setattr("samebit.llm.weights._PIECE", 1000)
    values = np.random.default_rng(0).normal(size=layout.shapes[name][::-1])
    # Two ties, a value that becomes a tie in float32, denormals, and the sign of zero.
    values.flat[:6] = 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-40, 1e-39, -3 * 2.0**-134, -0.0
    values = values.astype(dtype)
    staging = staged(layout, name, given_as(values.T))
    assert staging.hasher.hashes() == {name: tensor_hash(np.ascontiguousarray(values.T), "bfloat16")}
    assert staging.tensors[name].dtype.name == ("bfloat16" if (name, dtype) == (NAME, "float32") else dtype)


@pytest.mark.parametrize("given_as", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("bits", [0x7F7FFFFF, 0xFF800000, 0x7F800001, 0xFFFFFFFF])
def test_rounding_hides_no_overflow_and_no_nan(layout, bits, given_as):
    values = np.zeros(layout.shapes[NAME], np.uint32)
    values[-1, -1] = bits
    with pytest.raises(InvalidRequest, match=f"{NAME} holds a NaN"):
        staged(layout, NAME, given_as(values.view(np.float32)))


def test_the_memory_goes_with_its_last_holder(layout):
    before = memory_files()
    staging = staged(layout, NAME, torch.ones(layout.shapes[NAME]))
    assert (staging.tensors[NAME] == 1).all() and memory_files() == before + 1
    del staging
    assert memory_files() == before


def test_an_update_whose_sender_has_gone_is_refused(layout):
    with contextlib.closing(SharedTensors("bfloat16", None)) as shared:
        shared.add(NAME, torch.ones(layout.shapes[NAME]))
        with shared.offered() as update:
            pass
    with pytest.raises(InvalidRequest, match="from their sender"):
        stage_tensors(update, layout)
