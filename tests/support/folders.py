"""Edits to a model's folder, and the scores that show whether it is still the same model."""

import json

import safetensors.torch
import torch

from support.models import load, run

TOKENS = torch.randint(256, (150,), generator=torch.Generator().manual_seed(0)).tolist()


def scores(folder, **settings):
    return run(load(folder, **settings), TOKENS, prompt_logprobs=3)[0]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    tensors = {name: t.clone() for name, t in safetensors.torch.load_file(folder / "model.safetensors").items()}
    safetensors.torch.save_file(edit(tensors), folder / "model.safetensors")


def as_pickles(folder, shards=1, nest=lambda tensors: tensors, **options):
    """Stores the weights as transformers 4 did without `safe_serialization`."""
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    (folder / "model.safetensors").unlink()
    files = (
        [f"pytorch_model-{n + 1:05}-of-{shards:05}.bin" for n in range(shards)] if shards > 1 else ["pytorch_model.bin"]
    )
    homes = {name: files[number % shards] for number, name in enumerate(sorted(tensors))}
    for file in files:
        torch.save(nest({name: tensors[name] for name in homes if homes[name] == file}), folder / file, **options)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    return folder
