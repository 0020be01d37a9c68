"""The kernels in plain float64 torch."""

import torch
import torch.nn.functional as F


def linear(x, weight, bias, activation, residual):
    y = F.linear(x.double(), weight.double(), bias.double())
    if activation == "gelu":
        y = F.gelu(y, approximate="tanh")
    elif activation == "gated_silu":
        gate, up = y.chunk(2, dim=-1)
        y = F.silu(gate) * up
    return y + residual


def rotate(x, frequencies):
    """x is [positions, heads, head_size]."""
    angles = (torch.arange(len(x))[:, None] * frequencies).double()[:, None]
    turned = torch.complex(*x.double().chunk(2, dim=-1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], dim=-1)


def attention(qkv, heads, kv_heads, frequencies, scale, cache_dtype, window):
    q, k, v = qkv.view(len(qkv), heads + 2 * kv_heads, -1).split([heads, kv_heads, kv_heads], dim=1)
    q, k, v = rotate(q, frequencies), rotate(k, frequencies).float().to(cache_dtype), v.to(cache_dtype)
    q, k, v = (part.double().transpose(0, 1) for part in (q, k, v))
    seen = torch.ones(len(qkv), len(qkv), dtype=torch.bool).tril().triu(1 - (window or len(qkv)))
    y = F.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)
    return y.transpose(0, 1).flatten(1)


def processed_logprobs(logits, params, prompt=(), output=()):
    """The distribution that a draw comes from, with a full sort."""
    logits = logits.double().clone()
    for token, bias in params.logit_bias:
        logits[token] += bias
    for token in {*prompt, *output}:
        logits[token] *= 1 / params.repetition_penalty if logits[token] > 0 else params.repetition_penalty
    for token in set(output):
        logits[token] -= params.frequency_penalty * output.count(token) + params.presence_penalty
    probabilities, order = (logits / params.temperature).softmax(-1).sort(descending=True, stable=True)
    probabilities[probabilities < params.min_p * probabilities[0]] = 0
    probabilities[params.top_k or len(logits) :] = 0
    probabilities /= probabilities.sum()
    if params.top_p < 1:
        probabilities[probabilities.cumsum(0) - probabilities >= params.top_p] = 0
    return (probabilities / probabilities.sum()).log()[order.argsort()]
