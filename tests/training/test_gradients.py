"""Each operation's backward pass against torch's autograd of a plain formula in float64."""

import itertools
import math

import numpy as np
import pytest
import torch

from samebit.kernels.interface import Routing
from samebit.training import attach, sequence_logprobs, token_logprobs
from samebit.training.autograd import attention
from samebit.training.autograd.device import open_device
from samebit.training.autograd.kernels import AutogradKernels
from samebit.weights.parameters import AttentionLayer

from support.models import tiny_llama
from support.training import padded

DEVICE = open_device(torch.device("cpu"), "float32")
KERNELS = AutogradKernels(DEVICE)


def tanh_gelu(x):
    return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def gated(function):
    return lambda x: function(x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :])


ACTIVATIONS = {
    "none": lambda x: x,
    "gelu": tanh_gelu,
    "exact_gelu": lambda x: x / 2 * (1 + torch.erf(x / math.sqrt(2))),
    "sigmoid": lambda x: 1 / (1 + torch.exp(-x)),
    "gated_silu": gated(lambda g, u: g / (1 + torch.exp(-g)) * u),
    "gated_gelu": gated(lambda g, u: tanh_gelu(g) * u),
    "gated_clamped_silu": gated(lambda g, u: (h := g.clip(max=7)) / (1 + torch.exp(-1.702 * h)) * (u.clip(-7, 7) + 1)),
}


def check(ours, plain, *shapes):
    """The results and all gradients agree, for random inputs of these shapes."""
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    found, expected = ours(*inputs), plain(*wide)
    weights = torch.randn(expected.shape)
    with torch.autocast("cpu"):  # which must not reach the backward pass
        found.backward(weights)
    expected.backward(weights.double())
    for a, b in [(found, expected), *((a.grad, b.grad) for a, b in zip(inputs, wide, strict=True))]:
        assert b.abs().max() > 0
        torch.testing.assert_close(a.double(), b, rtol=0, atol=2e-5 * b.abs().max().item())


def parts(*tensors):
    return lambda: list(tensors)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_matmul_of_two_parts_with_its_bias_and_activation(activation):
    check(
        lambda x, a, b, c, d: KERNELS.linear(parts(a, b.T), parts(c, d), activation)(x),
        lambda x, a, b, c, d: ACTIVATIONS[activation](torch.cat([x @ a.T + c, x @ b + d], 1)),
        *[(9, 37), (11, 37), (37, 23), (11,), (23,)],
    )


def test_a_matmul_with_a_residual():
    check(lambda x, w, r: KERNELS.linear(parts(w))(x, r), lambda x, w, r: x @ w.T + r, (9, 37), (11, 37), (9, 11))


def test_an_embedding_with_repeated_ids():
    ids = torch.tensor([3, 0, 3, 3, 9], dtype=torch.int32)
    check(lambda table: KERNELS.linear(parts(table)).look_up(ids), lambda table: table[ids], (10, 21))


def rms(x):
    return x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt()


def test_the_norms():
    check(lambda x, w: KERNELS.rms_norm(parts(w), 0.1)(x), lambda x, w: rms(x) * w, (5, 21), (21,))
    check(
        lambda x, w: KERNELS.rms_norm(parts(w), 0.1, first=4)(x),
        lambda x, w: torch.cat([x[:, :4], rms(x[:, 4:10]) * w[0], rms(x[:, 10:16]) * w[1], x[:, 16:]], 1),
        *[(5, 21), (2, 6)],
    )
    check(
        lambda x, w, b: KERNELS.layer_norm(parts(w), parts(b), 0.1)(x),
        lambda x, w, b: rms(x - x.mean(-1, keepdim=True)) * w + b,
        *[(5, 21), (21,), (21,)],
    )


def test_the_row_wise_operations():
    check(lambda x: KERNELS.scale(x, 0.3), lambda x: x * 0.3, (5, 21))
    check(lambda x: KERNELS.clip(x, 0.5), lambda x: x.clip(-0.5, 0.5), (5, 21))
    check(lambda x: KERNELS.soft_cap(x, 1.5), lambda x: (x / 1.5).tanh() * 1.5, (5, 21))
    check(lambda x: KERNELS.columns(x, [range(7, 9), range(1, 2)]), lambda x: x[:, [7, 8, 1]], (5, 21))
    check(KERNELS.multiply, lambda x, factors: x * factors, (5, 21), (5, 1))


@pytest.mark.parametrize(
    ("turned", "window", "cap", "has_sinks"),
    [(0, None, None, False), (8, None, None, False), (4, 5, None, False), (8, None, 2, False), (8, 11, None, True)],
)
def test_attention(monkeypatch, turned, window, cap, has_sinks):
    monkeypatch.setattr(attention, "_QUERIES_AT_ONCE", 16)
    lengths, frequencies = [3, 45, 1, 40, 9], np.float32([1, 0.3, 0.1, 0.01][: turned // 2])
    positions = torch.cat([torch.arange(length) for length in lengths])

    def ours(qkv, sinks=None):
        rope = KERNELS.rope(frequencies, 1.1) if turned else None
        vector = None if sinks is None else KERNELS.vector(parts(sinks))
        layer = AttentionLayer(0, 4, 2, 8, 0.4, rope, window, cap, vector)
        return attention.SequenceAttention(DEVICE, lengths, positions.int())(layer, qkv)

    def turn(head):
        turns = 1.1 * torch.exp(1j * positions[:, None].double() * torch.tensor(frequencies))
        pairs = torch.complex(head[:, : turned // 2], head[:, turned // 2 : turned]) * turns
        return torch.cat([pairs.real, pairs.imag, head[:, turned:]], 1)

    def plain(qkv, sinks=None):
        heads, behind = qkv.split(8, 1), torch.arange(len(qkv))[:, None] - torch.arange(len(qkv))
        seen, results = (behind >= 0) & (behind <= positions[:, None]) & (behind < (window or math.inf)), []
        for head in range(4):
            scores = 0.4 * turn(heads[head]) @ turn(heads[4 + head // 2]).T
            masses = (cap * (scores / cap).tanh() if cap else scores).exp() * seen
            total = masses.sum(1, keepdim=True) + (0 if sinks is None else sinks[head].exp())
            results.append(masses / total @ heads[6 + head // 2])
        return torch.cat(results, 1)

    check(ours, plain, (sum(lengths), 64), *[(4,)] * has_sinks)


@pytest.mark.parametrize(
    "routing", [Routing(2), Routing(3, normalised=False), Routing(2, "sigmoid", scale=2.5)], ids=str
)
@pytest.mark.parametrize("biased", [False, True])
def test_experts_of_which_one_gets_no_rows(routing, biased):
    avoided = torch.tensor([0, 0, 0, -50, 0])

    def ours(x, logits, up, down, *biases):
        routes = KERNELS.route(logits + avoided, routing)
        up_bias, down_bias = (parts(*bias) for bias in biases) if biased else (None, None)
        inner = KERNELS.experts(parts(*up.flatten(0, 1)), up_bias, "gated_silu", 14, 5).expand(x, routes)
        return KERNELS.experts(parts(*down), down_bias, "none", 12, 5).combine(inner, routes, x)

    def plain(x, logits, up, down, *biases):
        scores = (logits + avoided).softmax(1) if routing.scores == "softmax" else (logits + avoided).sigmoid()
        scores = scores * (scores >= scores.topk(routing.top_k).values[:, -1:])
        weights = routing.scale * scores / (scores.sum(1, keepdim=True) if routing.normalised else 1)
        y = x
        for expert in range(5):
            up_bias, down_bias = (bias[expert] for bias in biases) if biased else (0, 0)
            inner = ACTIVATIONS["gated_silu"](x @ up[expert].flatten(0, 1).T + up_bias)
            y = y + weights[:, expert, None] * (inner @ down[expert].T + down_bias)
        return y

    check(ours, plain, (9, 12), (9, 5), (5, 2, 7, 12), (5, 12, 7), *([(5, 14), (5, 12)] if biased else []))


@pytest.mark.parametrize("temperature", [1, 0.6])
def test_logprobs(temperature):
    ids = torch.tensor([[0, 49, 7], [7, 7, 20]])
    check(
        lambda logits: token_logprobs(logits[:, :-1], ids, temperature),
        lambda logits: (logits[:, :-1] / temperature).log_softmax(-1).gather(-1, ids[..., None])[..., 0],
        (2, 4, 50),
    )


def test_the_fused_call_over_several_chunks_with_its_entropy():
    batch = padded([[at * length % 199 for at in range(length)] for length in (250, 30, 180)], "left")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    theirs, ours = tiny_llama().double(), attach(tiny_llama(), "float32")
    distribution = torch.distributions.Categorical(logits=theirs(**batch).logits[:, :-1] / 0.6)
    expected = distribution.log_prob(ids[:, 1:]) * mask[:, :-1], distribution.entropy() * mask[:, :-1]
    found, weights = sequence_logprobs(ours, **batch, temperature=0.6), torch.randn(2, *ids[:, 1:].shape)
    for results in found, expected:
        (torch.stack(results) * weights).sum().backward()
    gradients = ([parameter.grad for parameter in policy.parameters()] for policy in (ours, theirs))
    for a, b in itertools.chain(zip(found, expected, strict=True), zip(*gradients, strict=True)):
        torch.testing.assert_close(a.double(), b, rtol=0, atol=1e-3 * b.abs().max().item())
