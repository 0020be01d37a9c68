"""The fingerprint of real checkpoints: what changes it, and what must not."""

import json
import shutil
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from blake3 import blake3
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from samebit.config.rope_config import Rope
from samebit.config.settings import Settings
from samebit.engine import prepare_model
from samebit.protocol.commands import Tensor, UpdateFromDisk, UpdateFromTensors
from samebit.protocol.fingerprint import Fingerprint
from samebit.scheduler.runner.fingerprint import config_digest, device_kind
from samebit.scheduler.runner.survey import fingerprint_of
from samebit.weights import digest
from samebit.weights.names import plain_name

from support.models import BUILDS, FILE, carry_out, load, run, save, tiny_gpt2, tiny_llama, tiny_qwen3, trained
from support.requests import tokens
from support.scripted import CONFIG

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
MATRIX = "model.layers.0.mlp.up_proj.weight"


def surveyed(folder, **settings):
    settings = Settings(model_path=str(folder), threads=1, **settings)
    return fingerprint_of(prepare_model(settings), settings)


def served(scheduler):
    return Fingerprint.parse(scheduler.control.state.system_fingerprint)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tiny_llama(num_hidden_layers=1), tmp_path_factory.mktemp("model"))


@pytest.fixture
def copy(folder, tmp_path):
    def copy(tensors, **config):
        target = shutil.copytree(folder, tmp_path / str(len(list(tmp_path.iterdir()))))
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, target / FILE)
        (target / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
        return target

    return copy


def flipped(tensor, bit, at=-1):
    changed = tensor.clone()
    changed.view(-1).view(torch.int32)[at] ^= 1 << bit
    return changed


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_digest_is_the_one_that_the_manual_defines(folder, dtype):
    lines = []
    for name, tensor in load_file(folder / FILE).items():
        held = tensor.to(getattr(torch, dtype) if tensor.ndim == 2 else torch.float32)
        hashed = blake3(held.view(torch.uint8).numpy().tobytes()).hexdigest()
        lines.append(f"{plain_name(name)} {'x'.join(map(str, tensor.shape))} {hashed}\n")
    assert surveyed(folder, dtype=dtype).weights_digest == blake3("".join(sorted(lines)).encode()).hexdigest()[:32]


def test_one_file_shards_and_pickles_are_alike(folder, tmp_path):
    shards = save(tiny_llama(num_hidden_layers=1), tmp_path / "shards", max_shard_size="100KB")
    assert len(list(shards.glob("*.safetensors"))) > 2
    pickled = shutil.copytree(folder, tmp_path / "pickled", ignore=shutil.ignore_patterns(FILE))
    tensors = {f"module.{name}": tensor for name, tensor in reversed(load_file(folder / FILE).items())}
    torch.save(tensors, pickled / "pytorch_model.bin")
    assert surveyed(shards) == surveyed(pickled) == surveyed(folder)


@pytest.mark.parametrize("make", [tiny_gpt2, tiny_qwen3])
def test_a_server_has_the_surveyed_one_on_any_build_and_after_an_update(make, tmp_path):
    old = save(make(), tmp_path / "old")
    new = trained(old, tmp_path / "new", seed=1)
    for build in BUILDS[0], "portable":
        scheduler = load(old, dtype="bfloat16", kernels=build, context_length=100, served_model_name="other")
        assert served(scheduler) == surveyed(old, dtype="bfloat16")
        assert carry_out(scheduler, UpdateFromDisk(str(new))).ok
        assert served(scheduler) == surveyed(new, dtype="bfloat16") != surveyed(old, dtype="bfloat16")


def test_it_follows_a_partial_update_and_no_refused_one(folder, copy):
    def update(name, tensor):
        sent = Tensor(name, "float64", tuple(tensor.shape), tensor.double().numpy().tobytes())
        return carry_out(scheduler, UpdateFromTensors("", (sent,))).ok

    scheduler, tensors = load(folder, dtype="bfloat16"), load_file(folder / FILE)
    first = served(scheduler)
    assert not update(MATRIX, tensors[MATRIX] / 0) and served(scheduler) == first
    assert update(MATRIX, tensors[MATRIX] * 3)
    assert served(scheduler) == surveyed(copy(tensors | {MATRIX: tensors[MATRIX] * 3}), dtype="bfloat16") != first
    assert update(MATRIX, tensors[MATRIX]) and served(scheduler) == first


def test_one_bit_of_any_tensor_or_two_tensors_swapped_changes_it(folder, copy):
    tensors = load_file(folder / FILE)
    gate = MATRIX.replace("up_proj", "gate_proj")
    changes = [{}, {MATRIX: tensors[gate], gate: tensors[MATRIX]}]
    changes += [{name: flipped(tensor, 0)} for name, tensor in tensors.items()]
    assert len({surveyed(copy(tensors | change)).weights_digest for change in changes}) == len(changes)


def test_it_changes_just_where_the_served_bits_do(folder, copy):
    """In bfloat16 a matrix loses its low bits, and a norm keeps them."""
    tensors = {name: tensor.bfloat16().float() for name, tensor in load_file(folder / FILE).items()}

    def outcome(change):
        scheduler = load(copy(tensors | change), dtype="bfloat16")
        return served(scheduler), run(scheduler, tokens(40))

    first = outcome({})
    assert outcome({name: tensor.bfloat16() for name, tensor in tensors.items()}) == first
    assert outcome({MATRIX: flipped(tensors[MATRIX], 14)}) == first
    for change in {MATRIX: flipped(tensors[MATRIX], 16)}, {NORM: flipped(tensors[NORM], 14)}:
        fingerprint, bits = outcome(change)
        assert fingerprint.differences(first[0]) == ["other weights"] and bits != first[1]


def test_the_head_counts_as_what_it_is_however_it_is_stored(folder, copy):
    tensors = load_file(folder / FILE)
    same = tensors | {HEAD: tensors[EMBEDDING]}
    alike = [copy(same), copy(same, tie_word_embeddings=True)]
    alike += [
        copy({name: tensor for name, tensor in same.items() if name != absent}, tie_word_embeddings=True)
        for absent in (HEAD, EMBEDDING)
    ]
    [tied] = {surveyed(one) for one in alike}
    assert surveyed(copy(tensors, tie_word_embeddings=True)) == surveyed(folder) != tied  # two that differ stay apart

    doubled = tensors[EMBEDDING] * 2
    update = UpdateFromTensors("", (Tensor(EMBEDDING, "float32", tuple(doubled.shape), doubled.numpy().tobytes()),))
    for start, head in (alike[0], tensors[EMBEDDING]), (alike[1], doubled):
        assert carry_out(scheduler := load(start), update).ok
        assert served(scheduler) == surveyed(copy(tensors | {EMBEDDING: doubled, HEAD: head}))


@pytest.mark.parametrize(
    "overrides, changes",
    [
        ({"max_position_embeddings": 128, "eos_token_id": 3, "hidden_act": "swish"}, False),
        ({"rope_theta": 10000, "architectures": ["FSDPLlamaForCausalLM"]}, False),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, False),
        ({"rope_theta": 10001}, True),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, True),
        ({"rms_norm_eps": 1e-3}, True),
        ({"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 10}, True),
    ],
)
def test_the_config_counts_as_far_as_it_decides_logits(folder, overrides, changes):
    plain, changed = load(folder), load(folder, json_model_override_args=overrides)
    assert served(changed).differences(served(plain)) == ["another config"] * changes
    assert (run(changed, tokens(20)) != run(plain, tokens(20))) == changes


def test_a_configs_digest_stays_from_release_to_release():
    rope = Rope(rope_type="yarn", original_max_position_embeddings=64, factor=2.0)
    details = {"rope": rope.details(), "windows": [4, None]}
    assert config_digest(replace(CONFIG, architecture="llama", details=details)) == "0006d169e5194a6c"


@pytest.mark.parametrize("stored", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_tensor_is_hashed_alike_in_any_pieces(monkeypatch, stored):
    tensor = np.random.default_rng(0).normal(size=(5, 7)).astype(stored)
    monkeypatch.setattr(digest, "_ROUNDED_AT_ONCE", 8)
    for dtype in "float32", "float16", "bfloat16":
        assert digest.tensor_hash(tensor, dtype) == blake3(tensor.astype("f4").astype(dtype).tobytes()).hexdigest()


def test_each_kind_of_card_is_a_device_of_its_own_that_can_be_read_back():
    cards = "NVIDIA A100-SXM4-80GB", "NVIDIA H100 80GB HBM3", ""
    kinds = [device_kind(SimpleNamespace(name="triton"), card) for card in cards]
    assert [kind.partition("+triton")[0] for kind in kinds] == [
        "NVIDIA_A100_SXM4_80GB",
        "NVIDIA_H100_80GB_HBM3",
        "interpreter",
    ]
    assert blake3().hexdigest()[:8] not in kinds[0]  # it found the kernels' source
    fingerprint = Fingerprint(12, kinds[0], "float16", "a" * 16, "b" * 32)
    assert Fingerprint.parse(str(fingerprint)) == fingerprint
