"""A scheduler on real kernels takes a new checkpoint whole, or keeps the old one whole."""

import itertools
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from samebit.protocol.commands import ReleaseMemory, ResumeMemory, UpdateFromDisk
from samebit.weights.checkpoint import FolderCheckpoint

from support.families import tiny_model
from support.models import (
    BUILDS,
    FILE,
    carry_out,
    load,
    run,
    save,
    tiny_gpt2,
    tiny_llama,
    tiny_qwen2,
    tiny_qwen3,
    trained,
)
from support.requests import tokens


def sample(scheduler):
    return run(scheduler, tokens(18), max_tokens=2, prompt_logprobs=2)


TINY = {
    "llama": lambda: tiny_llama(attention_bias=True, mlp_bias=True, num_hidden_layers=1),
    "qwen2": lambda: tiny_qwen2(tie_word_embeddings=True, num_hidden_layers=1),
    "qwen3": lambda: tiny_qwen3(num_hidden_layers=1),
    "gpt2": lambda: tiny_gpt2(n_layer=1),
    "gpt_oss": lambda: tiny_model("gpt_oss", num_hidden_layers=1),
}


@pytest.mark.parametrize(
    "family, kernels, dtype",
    [
        *itertools.product(["llama", "gpt_oss"], BUILDS, ["bfloat16", "float32"]),
        pytest.param("llama", "triton", "bfloat16", marks=pytest.mark.triton),
        *(pytest.param(name, "triton", "float16", marks=pytest.mark.triton) for name in TINY),
    ],
)
def test_every_tensor_reaches_its_place(tmp_path, monkeypatch, family, kernels, dtype):
    monkeypatch.setattr("samebit.weights.served._WRITTEN_AT_ONCE", 1000)
    old = save(TINY[family](), tmp_path / "old")
    new = trained(old, tmp_path / "new", 1)
    settings = {"kernels": kernels, "dtype": dtype, "max_running_requests": 1, "chunked_prefill_size": 32}
    scheduler, expected = load(old, **settings, context_length=32), sample(load(new, **settings, context_length=32))
    assert (before := sample(scheduler)) != expected
    assert carry_out(scheduler, UpdateFromDisk(str(new))).ok
    assert sample(scheduler) == expected
    for action in ReleaseMemory(), UpdateFromDisk(str(old)), ResumeMemory():
        assert carry_out(scheduler, action).ok
    assert sample(scheduler) == before


def edit_tensors(change):
    def spoil(folder):
        tensors = load_file(folder / FILE)
        change(tensors)
        save_file(tensors, folder / FILE)

    return spoil


def edit_config(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))


LAST = "model.norm.weight"  # so that all the others have been read by then


@pytest.mark.parametrize(
    "spoil, cause",
    [
        (lambda folder: (folder / FILE).unlink(), f"has no {FILE}"),
        (lambda folder: (folder / FILE).write_bytes((folder / FILE).read_bytes()[:-9]), "is cut off in"),
        (edit_tensors(lambda tensors: tensors.pop(LAST)), "has no tensor norm.weight"),
        (edit_tensors(lambda tensors: tensors.update({LAST: torch.ones(3)})), f"{LAST} in .* has shape"),
        (edit_tensors(lambda tensors: tensors[LAST][-1:].fill_(torch.nan)), "norm.weight holds a NaN"),
        (
            edit_tensors(lambda tensors: tensors.update({"lm_head.bias": torch.ones(3)})),
            "bias in .* is not part of the model",
        ),
        (
            edit_tensors(lambda t: t.update({"lm_head.weight": -t["model.embed_tokens.weight"]})),
            "lm_head.weight differs",
        ),
        (edit_config, "describes another model: its norm_epsilon"),
    ],
)
def test_a_bad_checkpoint_leaves_the_old_weights_whole(tmp_path, spoil, cause):
    old = save(tiny_llama(tie_word_embeddings=True), tmp_path / "old")
    scheduler = load(old)
    before = sample(scheduler)
    spoil(trained(old, tmp_path / "new", 1))
    done = carry_out(scheduler, UpdateFromDisk(str(tmp_path / "new"), "1"))
    assert not done.ok and done.state.weight_version == "default" and re.search(cause, done.message)
    scheduler.kv_manager.cache.flush()
    assert sample(scheduler) == before


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda path, other: other.replace(path), "changed while it was read"),
        (lambda path, other: shutil.copy(other, path), "changed while it was read"),
        (lambda path, other: path.write_bytes(b""), "cannot read"),
    ],
)
def test_a_checkpoint_that_changes_while_it_is_read_is_refused(tmp_path, monkeypatch, change, cause):
    old = save(tiny_llama(), tmp_path / "old")
    new, newer, scheduler = trained(old, tmp_path / "new", 1), trained(old, tmp_path / "newer", 2), load(old)
    take, calls = FolderCheckpoint.take, itertools.count()

    def take_and_change(*arguments):
        if next(calls) == 3:
            change(new / FILE, newer / FILE)
        return take(*arguments)

    monkeypatch.setattr(FolderCheckpoint, "take", take_and_change)
    done = carry_out(scheduler, UpdateFromDisk(str(new)))
    assert not done.ok and cause in done.message


def test_another_trained_length_is_the_same_model(tmp_path):
    scheduler = load(save(tiny_llama(), tmp_path / "old"))
    assert carry_out(scheduler, UpdateFromDisk(str(save(tiny_llama(max_position_embeddings=77), tmp_path / "new")))).ok


def test_a_folder_of_sharded_weights_alone_will_do(tmp_path):
    scheduler, model = load(save(tiny_llama(), tmp_path / "old")), tiny_llama()
    model.model.norm.weight.data += 1
    new = save(model, tmp_path / "step 1", max_shard_size="100KB")
    expected = sample(load(new))
    (new / "config.json").unlink()
    assert carry_out(scheduler, UpdateFromDisk(str(new))).ok
    assert sample(scheduler) == expected
