"""Routing and experts on each build: against float64, against linear layers, and at the edges."""

import numpy as np
import pytest
import torch

from samebit.kernels.cpu.backend import CpuKernels
from samebit.kernels.interface import Routing

from support import reference
from support.models import BUILDS

each_build = pytest.mark.parametrize("build", BUILDS)
each_dtype = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
GROUPED = Routing(3, "sigmoid", scale=2.5, groups=4, top_groups=2)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def bits(array):
    return array.view(np.uint32).tolist()


@each_build
@pytest.mark.parametrize(
    "routing", [Routing(8), Routing(2, normalised=False), Routing(20, "sigmoid"), GROUPED], ids=str
)
def test_routes_match_the_reference(build, routing):
    logits = 2 * torch.randn(37, 20)
    for bias in None, torch.randn(20) - 2:
        routes = CpuKernels(build, "float32", 2).route(logits.numpy(), routing, bias)
        experts, weights = reference.route(logits, routing, bias)
        assert routes.experts.tolist() == experts.tolist()
        np.testing.assert_allclose(routes.weights, weights, rtol=2e-6)


@each_build
@pytest.mark.parametrize(
    ("routing", "logits", "expected"),
    [
        (Routing(3), [0, 1, 0, 1, 2, 1, 0, 1], [1, 3, 4]),
        (Routing(2), [0] * 8, [0, 1]),
        (GROUPED, [0, 0, 2, 1, 1, 2, 2, 1], [2, 3, 5]),
        (GROUPED, [9, -9, 1, 1, 0, 0, 2, 2], [2, 6, 7]),  # the best expert is not in one of the best groups
        (Routing(2, "sigmoid"), [np.nan, 1, np.nan, -np.inf], [1, 3]),
        (GROUPED, [np.nan] * 8, [0, 1, 2]),
    ],
)
def test_a_tie_goes_to_the_lower_expert_or_group_and_nan_comes_last(build, routing, logits, expected):
    assert CpuKernels(build, "float32", 1).route(np.float32([logits]), routing).experts.tolist() == [expected]


@each_build
def test_a_logit_that_spoils_the_softmax_spoils_its_own_row_alone(build):
    kernels, logits = CpuKernels(build, "float32", 1), torch.randn(4, 6).numpy()
    expected = kernels.route(logits, Routing(2)).weights
    logits[0, 4], logits[1, 5], logits[2] = np.nan, np.inf, -np.inf
    routes = kernels.route(logits, Routing(2))
    assert routes.experts[:3].tolist() == [[0, 1]] * 3
    assert np.isnan(routes.weights[:3]).all()
    assert bits(routes.weights[3]) == bits(expected[3])


@each_build
@each_dtype
def test_experts_match_the_reference(build, dtype):
    kernels, bias, residual = CpuKernels(build, dtype, 2), torch.randn(5, 70), torch.randn(9, 35)
    weight, x = torch.randn(5, 70, 33).bfloat16().float() / 4, torch.randn(18, 33).bfloat16().float()
    layer = kernels.experts(weight.flatten(0, 1), bias.flatten(), "gated_silu", 70, 5)
    routes = kernels.route(torch.randn(9, 5).numpy(), Routing(2))
    same = weight, bias, "gated_silu", torch.from_numpy(routes.experts)
    np.testing.assert_allclose(layer.expand(x[:9].numpy(), routes), reference.expand(x[:9], *same), atol=2e-5)
    expected = reference.combine(x, *same, torch.from_numpy(routes.weights), residual)
    np.testing.assert_allclose(layer.combine(x.numpy(), routes, residual.numpy()), expected, atol=2e-5)


@each_build
@each_dtype
@pytest.mark.parametrize(
    ("rows", "top_k", "favour"),
    [
        (0, 2, [0, 0, 0, 0]),
        (1, 3, [0, 0, 0, 0]),
        (30, 2, [-99, 0, 0, 0]),
        (30, 2, [0, 0, -99, 0]),
        (113, 1, [0, 0, 99, 0]),
    ],
    ids=["no rows", "one row", "none for the first", "none for one in the middle", "all for one"],
)
def test_a_pair_has_the_bits_of_a_linear_layer_with_its_experts_matrix(build, dtype, rows, top_k, favour):
    kernels, weight, bias = CpuKernels(build, dtype, 3), torch.randn(4, 70, 1101), torch.randn(4, 70)
    layer = kernels.experts(weight.flatten(0, 1), bias.flatten(), "gated_silu", 70, 4)
    routes = kernels.route((torch.randn(rows, 4) + torch.tensor(favour)).numpy(), Routing(top_k))
    x, expected = torch.randn(rows, 1101).numpy(), np.zeros((rows, top_k, 35), np.float32)
    for expert in range(4):
        row, slot = np.nonzero(routes.experts == expert)
        expected[row, slot] = kernels.linear(weight[expert], bias[expert], "gated_silu")(x[row])
    assert bits(layer.expand(x, routes)) == bits(expected.reshape(-1, 35))
    combined = sum(routes.weights[:, slot, None] * expected[:, slot] for slot in range(top_k))
    assert bits(layer.combine(x.repeat(top_k, axis=0), routes)) == bits(combined)


@each_build
@each_dtype
def test_rows_written_across_experts_give_the_bits_of_a_layer_made_with_them(build, dtype):
    kernels, x = CpuKernels(build, dtype, 2), torch.randn(2, 33).numpy()
    weight, bias = torch.randn(126, 33), torch.randn(126)
    layer, routes = kernels.experts(weight, bias, "gated_silu", 42, 3), kernels.route(x[:, :3].copy(), Routing(3))
    weight[30:101] += 1
    bias[30:101] += 1
    kernels.write_weight(layer, 30, weight[30:101])
    kernels.write_bias(layer, 30, bias[30:101])
    assert bits(layer.expand(x, routes)) == bits(kernels.experts(weight, bias, "gated_silu", 42, 3).expand(x, routes))


def test_bad_routings_and_shapes_are_refused():
    kernels, x = CpuKernels("auto", "float32", 1), np.ones((1, 8), np.float32)
    layer, routes = kernels.experts(torch.ones(16, 8), None, "none", 2, 8), kernels.route(x, Routing(2))
    for message, call in [
        ("top_k is out of range", lambda: kernels.route(x, Routing(0))),
        ("top_k is out of range", lambda: kernels.route(x, Routing(9))),
        ("top_k is out of range", lambda: kernels.route(x, Routing(5, groups=2))),
        ("top_groups is out of range", lambda: kernels.route(x, Routing(1, groups=2, top_groups=3))),
        ("top_groups is out of range", lambda: kernels.route(x, Routing(1, groups=0))),
        ("equal groups of two or more", lambda: kernels.route(x, Routing(1, groups=3))),
        ("equal groups of two or more", lambda: kernels.route(x, Routing(1, groups=8))),
        ("softmax or sigmoid", lambda: kernels.route(x, Routing(1, "tanh"))),
        ("bias does not match", lambda: kernels.route(x, Routing(1), x[0, :7])),
        ("as many rows for each", lambda: kernels.experts(torch.ones(7, 8), None, "none", 2, 3)),
        ("two halves", lambda: kernels.experts(torch.ones(6, 8), None, "gated_silu", 3, 2)),
        ("do not fit", lambda: kernels.write_weight(layer, 16, x)),
        ("another number of experts", lambda: layer.expand(x, kernels.route(x[:, :4], Routing(2)))),
        ("x does not match", lambda: layer.expand(x.repeat(2, axis=0), routes)),
        ("x does not match", lambda: layer.combine(x, routes)),
        ("residual does not match", lambda: layer.combine(x.repeat(2, axis=0), routes, x)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
