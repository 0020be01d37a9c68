"""The Triton kernels that take each row by itself, and the tensors that a trainer gives to layers."""

from typing import get_args

import pytest
import torch

from samebit.kernels.interface import Activation, Score

from support import reference
from support.gpu import DEVICE, Waits, assert_close, bits, triton_kernels

pytestmark = pytest.mark.triton


@pytest.mark.parametrize("activation", get_args(Activation))
def test_activate_is_right_and_gives_the_bits_and_the_dtype_of_a_matmuls_own_activation(activation):
    weight, bias, x = torch.randn(154, 9), torch.randn(154), 3 * torch.randn(30, 9, device=DEVICE)
    for kernels in map(triton_kernels, ["bfloat16", "float32"]):
        fused = kernels.linear(weight, bias, activation)(x)
        apart = kernels.activate(sums := kernels.linear(weight, bias)(x), activation)
        assert (apart.dtype, bits(apart)) == (fused.dtype, bits(fused))
    assert_close(apart, reference.activate(sums.cpu(), activation), "float32", atol=1e-5)


def test_an_activation_keeps_a_nan():
    x = torch.tensor([[torch.nan, 1], [1, torch.nan]], device=DEVICE)
    for activation in get_args(Activation):
        assert triton_kernels("float32").activate(x, activation).isnan().any(1).all()


def test_a_soft_cap_is_right_near_zero_and_far_out():
    x = torch.cat([torch.logspace(-20, 20, 200), torch.linspace(0, 200, 2000), torch.tensor([torch.inf])])
    x = torch.stack([x, -x])
    assert_close(triton_kernels("bfloat16").soft_cap(x.to(DEVICE), 30), reference.soft_cap(x, 30), "float32")


def test_plain_operations_work_in_float32():
    kernels, x, factors = triton_kernels("bfloat16"), torch.randn(3, 7).bfloat16(), torch.randn(3, 1)
    sent, wide = x.to(DEVICE), x.float()
    assert bits(kernels.scale(sent, 0.1)) == bits(wide * torch.tensor(0.1))
    assert bits(kernels.multiply(sent, factors.to(DEVICE))) == bits(wide * factors)
    assert bits(kernels.multiply(sent, sent)) == bits(wide * wide)
    assert bits(kernels.clip(sent, 0.3)) == bits(wide.clamp(-0.3, 0.3))
    assert bits(kernels.columns(sent, [range(5, 7), range(1)])) == bits(x[:, [5, 6, 0]])
    assert kernels.download([sent, -sent])().tolist() == torch.stack([x, -x], dim=1).tolist()


@pytest.mark.parametrize(("first", "shape"), [(0, (3, 22)), (0, (30,)), (30, (17,)), (5, (2, 22)), (66, (22,))])
def test_a_norm_of_a_slice_leaves_the_rest_of_the_row(first, shape):
    x, weight = torch.randn(19, 88), torch.randn(shape)
    expected = reference.rms_norm(x, weight, 1e-2, first)
    assert_close(triton_kernels("bfloat16").rms_norm(weight, 1e-2, first)(x.to(DEVICE)), expected, "float32", atol=2e-6)


def test_only_a_norm_for_a_matmul_is_rounded():
    kernels, x, weight = triton_kernels("bfloat16"), torch.randn(3, 20, device=DEVICE), torch.randn(20)
    exact = kernels.rms_norm(weight, 1e-2, for_matmul=False)(x)
    assert bits(kernels.rms_norm(weight, 1e-2)(x)) == bits(exact.bfloat16()) != bits(exact)


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_logprobs_are_those_of_scores_and_wait_for_nothing(temperature):
    logits, tokens = 5 * torch.randn(5, 700), [699, 0, 3, 4, 5]
    logits[2, 9], logits[3, 4] = torch.nan, -torch.inf
    logits, sent = logits.to(DEVICE), torch.tensor(tokens, dtype=torch.int32, device=DEVICE)
    scores = [Score(row, token, 0, temperature) for row, token in enumerate(tokens)]
    results, _ = triton_kernels("float32", 700).query(scores, [])(logits).wait()
    with Waits() as waits:
        logprobs = triton_kernels("float32").logprobs(logits, sent, temperature)
    assert [None if value.isnan() else value.item() for value in logprobs] == [r and r.logprob for r in results]
    assert waits.seen == []


@pytest.mark.parametrize("given", [torch.bfloat16, torch.float32, torch.float64])
def test_layers_take_parameters_and_keep_none_of_their_memory(given):
    kernels, x = triton_kernels("bfloat16"), torch.randn(2, 6, device=DEVICE)
    weight, bias = (torch.randn(shape, dtype=given, device=DEVICE, requires_grad=True) for shape in [(6, 6), 6])

    def made(weight, bias):
        linears = [kernels.linear(weight, bias), kernels.linear(weight.T, bias, "gated_silu")]
        return [*linears, kernels.layer_norm(bias, bias, 1.0), kernels.rms_norm(bias, 1.0), kernels.vector(bias)]

    def results(layers):
        return [bits(layer(x)) for layer in layers[:-1]] + bits(layers[-1]())

    expected = results(made(*(tensor.detach().double().cpu().numpy() for tensor in (weight, bias))))
    layers, written = made(weight, bias), made(0 * weight, 0 * bias)
    for layer, values in zip(written, [weight, weight.T, bias, bias, bias], strict=True):
        kernels.write_weight(layer, 0, values)
    for layer in written[:3]:
        kernels.write_bias(layer, 0, bias)
    weight.detach().zero_(), bias.detach().zero_()
    assert results(layers) == results(written) == expected
    assert not layers[-1]().requires_grad
