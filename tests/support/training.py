"""Rollouts from a real scheduler, and the ways in which trainers batch them."""

import copy
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForImageTextToText

from samebit.training import sequence_logprobs, token_logprobs
from samebit.training.autograd import device

from support.families import tiny_config
from support.models import randomised, run

_QWENS_TOWER = {"depth": 1, "num_heads": 2, "out_hidden_size": 48, "num_position_embeddings": 4, "patch_size": 2}
TOWERS = {
    "gemma3": {"num_hidden_layers": 1, "num_attention_heads": 2},
    "qwen3_5": _QWENS_TOWER,
    "qwen3_5_moe": _QWENS_TOWER,
}


class Rollout(NamedTuple):
    tokens: list[int]  # of the prompt and the output
    logprobs: list[float]  # of all but the first


def multimodal(wrapper):
    """Its family's tiny model, beside a vision tower."""
    vision = {"hidden_size": 16, "intermediate_size": 16} | TOWERS[wrapper]
    config = AutoConfig.for_model(
        wrapper, text_config=copy.deepcopy(tiny_config(f"{wrapper}_text")), vision_config=vision
    )
    return randomised(config, AutoModelForImageTextToText, experts_implementation="eager")


def roll_out(scheduler, prompt, temperature=1.0, max_tokens=6):
    """The prompt's logprobs come from a prefill, and the output's from decoding."""
    tempered = {"temperature": temperature, "logprobs_mode": "tempered", "prompt_logprobs_temperature": temperature}
    scores, drawn = run(scheduler, prompt, max_tokens=max_tokens, **tempered)
    return Rollout([*prompt, *(one.token for one in drawn)], [one.logprob for one in scores[1:] + drawn])


def padded(sequences, side="right"):
    ids = pad_sequence([torch.tensor(one) for one in sequences], True, -100, side)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}


def packed(sequences):
    positions = [position for one in sequences for position in range(len(one))]
    ids = [token for one in sequences for token in one]
    return {"input_ids": torch.tensor([ids]), "position_ids": torch.tensor([positions])}


def padded_on_both_sides(sequences):
    """Prompts and outputs are each padded by themselves, here even so that a gap is between them."""
    prompts, outputs = padded([one[:1] for one in sequences], "left"), padded([one[1:] for one in sequences], "left")
    batch = {key: torch.nn.functional.pad(torch.cat([prompts[key], outputs[key]], 1), (2, 3)) for key in prompts}
    return batch | {"position_ids": (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)}


def trainer_logprobs(policy, batch, temperature=1.0, fused=False):
    """Of each sequence's tokens but its first, all in one row."""
    batch = {key: value.to(next(policy.parameters()).device) for key, value in batch.items()}
    ids = batch["input_ids"]
    real = batch.get("attention_mask", torch.ones_like(ids)).bool()
    predicted = batch.get("position_ids", real.cumsum(1) - 1)[real] > 0
    if fused:
        logprobs, _ = sequence_logprobs(policy, **batch, temperature=temperature)
        return torch.nn.functional.pad(logprobs, (1, 0))[real][predicted]
    return token_logprobs(policy(**batch).logits[real][:-1], ids[real][1:], temperature)[predicted[1:]]


def sampled_logprobs(rollouts):
    return [logprob for rollout in rollouts for logprob in rollout.logprobs]


def check_each_step(policy, server, update, prompts, steps):
    """`update` returns a server with the policy's weights as they are then."""
    optimizer, seen = torch.optim.AdamW(policy.parameters(), 1e-3, fused=True), set()
    for step in range(steps + 1):
        rollouts = [roll_out(server, prompt, 0.7, max_tokens=3) for prompt in prompts]
        logprobs = trainer_logprobs(policy, padded([one.tokens for one in rollouts]), 0.7, fused=step % 2)
        assert logprobs.tolist() == sampled_logprobs(rollouts)
        seen.add(tuple(logprobs.tolist()[: len(prompts[0]) - 1]))
        if step < steps:
            logprobs.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            server = update()
    assert len(seen) == steps + 1


def gradient_of(policy, batch, fused=False):
    """Of a loss in which each token has a weight of its own."""
    policy.zero_grad()
    logprobs = trainer_logprobs(policy, batch, 0.8, fused)
    (logprobs * torch.arange(len(logprobs), device=logprobs.device).cos()).sum().backward()
    return torch.cat([parameter.grad.flatten() for parameter in policy.parameters() if parameter.requires_grad])


def cosine(a, b):
    """In float64, a piece at a time, since a real model's whole gradient would take gigabytes."""
    pieces = (torch.stack(pair).double() for pair in zip(a.split(2**16), b.split(2**16), strict=True))
    products = sum(piece @ piece.T for piece in pieces)
    return (products[0, 1] / products.diagonal().prod().sqrt()).item()


def use_triton(monkeypatch):
    """Returns the device for a policy. Without a GPU, the CPU's tensors then go to Triton's interpreter."""
    monkeypatch.setattr(device, "_open_cpu", lambda dtype, threads: device._open_triton(torch.device("cpu"), dtype))
    return "cuda" if torch.cuda.is_available() else "cpu"
