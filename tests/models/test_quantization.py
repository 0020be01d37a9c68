"""Block FP8 and MXFP4 checkpoints are the models that transformers widens them to. Other kinds are refused."""

import contextlib
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations import finegrained_fp8, mxfp4

from samebit.base.errors import FatalError
from samebit.protocol.commands import UpdateFromDisk
from samebit.weights.checkpoint import FolderCheckpoint
from samebit.weights.quantization import Quantization
from samebit.weights.spellings import Spellings

from support.families import tiny_model
from support.folders import as_pickles, edit_json, edit_tensors
from support.models import FILE, carry_out, load, save, tiny_llama
from support.updates import send

FP8 = {"quant_method": "fp8", "weight_block_size": [16, 32]}
MXFP4 = {"quant_method": "mxfp4"}
FUSED = "model.layers.0.mlp.experts.gate_up_proj"
UP = "model.layers.0.mlp.up_proj"


def random_fp8(*shape):
    """Every value but the two NaNs, and a scale for each block."""
    codes = torch.randint(127, shape, dtype=torch.uint8) + 128 * torch.randint(2, shape, dtype=torch.uint8)
    grid = *shape[:-2], -(-shape[-2] // 16), -(-shape[-1] // 32)
    return codes.view(torch.float8_e4m3fn), torch.rand(grid) / 500


def widened_fp8(values, scales, dtype):
    """transformers widens only whole blocks, so ragged ones are filled up for it."""
    rows, columns = values.shape[-2:]
    whole = torch.nn.functional.pad(values.float(), (0, -columns % 32, 0, -rows % 16))
    return finegrained_fp8.Fp8Dequantize(None)._dequantize_one(whole, scales, dtype)[..., :rows, :columns].contiguous()


def assert_reads_as(folder, tensors, spellings, quantization, expected):
    save_file(tensors, folder / FILE)
    with contextlib.closing(FolderCheckpoint(folder, spellings, quantization)) as checkpoint:
        for name, view in spellings.views(FUSED, expected).items():
            taken = checkpoint.take(name, *view.shape)
            assert taken.dtype == quantization.dtype
            assert np.array_equal(taken.view(np.uint8), view.contiguous().view(torch.uint8)), name
        checkpoint.finish()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("scale_type", [torch.float32, torch.bfloat16, torch.uint8, torch.float8_e8m0fnu])
@pytest.mark.parametrize("shape", [(3, 32, 64), (3, 40, 70)])
def test_fp8_experts_have_transformers_bits(tmp_path, dtype, scale_type, shape):
    values, scales = random_fp8(*shape)
    scales = torch.randint(100, 130, scales.shape).byte() if scale_type == torch.uint8 else scales.to(scale_type)
    tensors, expected = (
        {FUSED: values, f"{FUSED}_scale_inv": scales},
        widened_fp8(values, scales, getattr(torch, dtype)),
    )
    assert_reads_as(tmp_path, tensors, Spellings(experts=3), Quantization(FP8, dtype), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_mxfp4_experts_have_transformers_bits(tmp_path, dtype):
    """Every byte meets every scale but the one that stands for NaN."""
    blocks = torch.arange(256, dtype=torch.uint8).repeat(5 * 102).reshape(5, 102, 16, 16)
    scales = (torch.arange(510)[:, None] + torch.arange(16)).remainder(255).byte().reshape(5, 102, 16)
    expected = mxfp4.convert_moe_packed_tensors(blocks, scales, dtype=getattr(torch, dtype))
    tensors = {f"{FUSED}_blocks": blocks, f"{FUSED}_scales": scales}
    spellings = Spellings(experts=5, transposed=True, interleaved=True)
    assert_reads_as(tmp_path, tensors, spellings, Quantization(MXFP4, dtype), expected)


@pytest.mark.parametrize(
    ("blocks", "scales", "message"),
    [
        ((2, 4, 3, 16), None, "_blocks in .* is quantized, but the checkpoint has no .*_scales"),
        ((2, 4, 3, 16), (2, 4, 6), r"_scales in .* MXFP4 implies .* \[2, 4, 3\]"),
        ((2, 4, 3, 8), (2, 4, 3), r"_blocks in .* MXFP4 implies .* \[2, 4, 3, 16\]"),
        ((2, 4, 48), (2, 4, 3), "_blocks in .* MXFP4 has"),
        ((1, 4, 3, 16), (1, 4, 3), "_blocks in .* all 2 experts"),
    ],
)
def test_bad_mxfp4_is_named(tmp_path, blocks, scales, message):
    shapes = {f"{FUSED}_blocks": blocks, f"{FUSED}_scales": scales}
    save_file({name: torch.zeros(shape).byte() for name, shape in shapes.items() if shape}, tmp_path / FILE)
    with pytest.raises(FatalError, match=FUSED + message):
        FolderCheckpoint(tmp_path, Spellings(experts=2), Quantization(MXFP4))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save(tiny_llama(num_hidden_layers=1).bfloat16(), tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def quantized(plain, tmp_path_factory):
    """A model with ragged blocks, and the fingerprint of its widened checkpoint."""
    narrow, wide = (
        shutil.copytree(plain, tmp_path_factory.mktemp(name), dirs_exist_ok=True) for name in ("fp8", "wide")
    )
    pairs = {name: random_fp8(*one.shape) for name, one in load_file(plain / FILE).items() if "_proj" in name}
    stored = {
        name + end: one for name, pair in pairs.items() for end, one in zip(("", "_scale_inv"), pair, strict=True)
    }
    edit_tensors(narrow, lambda tensors: tensors | stored)
    edit_json(narrow / "config.json", quantization_config=FP8)
    edit_tensors(wide, lambda old: old | {name: widened_fp8(*pair, torch.bfloat16) for name, pair in pairs.items()})
    return narrow, load(wide).control.state.system_fingerprint


@pytest.fixture
def folder(quantized, tmp_path):
    return shutil.copytree(quantized[0], tmp_path / "fp8")


def test_fp8_has_the_fingerprint_of_the_widened_checkpoint(plain, quantized):
    narrow, expected = quantized
    scheduler = load(narrow)
    assert (
        scheduler.control.state.system_fingerprint
        == expected
        != carry_out(scheduler, UpdateFromDisk(str(plain))).state.system_fingerprint
    )
    assert carry_out(load(plain), UpdateFromDisk(str(narrow))).state.system_fingerprint == expected


def test_mxfp4_has_the_fingerprint_of_the_widened_checkpoint(tmp_path):
    model = tiny_model("gpt_oss", hidden_size=96, intermediate_size=32).bfloat16()
    stored = {}
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 3:
            shape = len(tensor), tensor.shape[2], tensor.shape[1] // 32
            blocks, scales = torch.randint(256, (*shape, 16)).byte(), torch.randint(118, 124, shape).byte()
            tensor.copy_(mxfp4.convert_moe_packed_tensors(blocks, scales))
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        else:
            stored[name] = tensor
    expected = load(save(model, tmp_path)).control.state.system_fingerprint
    save_file(stored, tmp_path / FILE)
    edit_json(tmp_path / "config.json", quantization_config=MXFP4, dtype=None)
    assert load(tmp_path).control.state.system_fingerprint == expected


@pytest.mark.slow
def test_fp8_in_pickles_with_its_scales_in_other_files(folder, quantized):
    assert load(as_pickles(folder, shards=2)).control.state.system_fingerprint == quantized[1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_scale_inv": None}, f"weight in .* is quantized, but the checkpoint has no {UP}.weight_scale_inv"),
        ({"weight_scale_inv": torch.tensor(1.0)}, r"weight_scale_inv in .* FP8 in blocks of \[16, 32\] implies"),
        ({"weight_scale_inv": torch.ones(100, 1)}, r"weight_scale_inv in .* shape \[100, 1\], .* shape \[7, 3\]"),
        ({"weight_scale_inv": None, "weight_scale": torch.ones(1)}, "weight in .* each tensor or channel"),
        ({"weight": torch.ones(100, 72)}, "weight_scale_inv in .* belongs to a quantized tensor"),
        ({"weight": torch.ones(100, 72).to(torch.float8_e5m2)}, "weight in .* is F8_E5M2"),
        ({"weight": torch.ones(3600, 1).byte(), "weight.absmax": torch.ones(1)}, "weight in .* is uint8"),
        ({"input_scale": torch.ones(1)}, "input_scale in .* belongs to a quantized tensor"),
        ({"weight": None, "weight_scale_inv": None, "qweight": torch.ones(9, 100).int()}, "qweight; it belongs to a"),
        ({"weight": None, "weight_scale_inv": None, "weight_packed": torch.ones(9).int()}, "weight_packed; it belongs"),
    ],
)
def test_other_quantizations_are_refused_by_name(folder, changes, message):
    changes = {f"{UP}.{name}": tensor for name, tensor in changes.items()}
    edit_tensors(folder, lambda tensors: {name: one for name, one in (tensors | changes).items() if one is not None})
    with pytest.raises(FatalError, match=f"{UP}.{message}"):
        load(folder)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (FP8 | {"weight_block_size": None}, "weight_block_size to None.* each tensor or channel is not supported"),
        (FP8 | {"weight_block_size": [16, 0]}, "must be two sizes"),
        (None, "is float8_e4m3fn.* whose quantization_config says so"),
    ],
)
def test_fp8_needs_its_blocks_in_the_config(folder, config, message):
    edit_json(folder / "config.json", quantization_config=config)
    with pytest.raises(FatalError, match=message):
        load(folder)


def test_a_trainer_may_not_send_quantized_tensors(folder):
    scheduler, tensors = load(folder), load_file(folder / FILE)
    tensors[f"{FUSED}_blocks"] = torch.zeros(1, 1, 1, 16).byte()
    for name in f"{UP}.weight", f"{UP}.weight_scale_inv", f"{FUSED}_blocks":
        done = send(scheduler, {name: tensors[name]})
        assert not done.ok and re.search(f"{name}.* quantized", done.message)
