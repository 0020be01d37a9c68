"""Routing and experts on Triton: against the reference, and against themselves for equal bits."""

import itertools

import pytest
import torch

from samebit.kernels.interface import Routing

from support import reference
from support.gpu import DEVICE, DTYPES, Waits, assert_close, bits, exact_in_any_dtype, triton_kernels

pytestmark = pytest.mark.triton
ROUTINGS = [
    (5, Routing(2)),
    (1, Routing(1)),
    (128, Routing(8, normalised=False)),
    (60, Routing(6, "sigmoid", scale=2.5, groups=6, top_groups=2)),
    (12, Routing(4, groups=3, top_groups=1)),
]
each_routing = pytest.mark.parametrize(("size", "routing"), ROUTINGS)


def route(logits, routing, bias=None):
    return triton_kernels("bfloat16").route(logits.to(DEVICE), routing, None if bias is None else bias.to(DEVICE))


@each_routing
@pytest.mark.parametrize("biased", [False, True])
def test_routes_match_the_reference_where_experts_and_groups_tie_too(size, routing, biased):
    logits = torch.cat([torch.randn(10, size), torch.randint(2, (10, size)), torch.zeros(1, size)])
    bias = torch.randint(2, (size,)) / 4 if biased else None
    routes, (experts, weights) = route(logits, routing, bias), reference.route(logits, routing, bias)
    assert routes.experts.dtype == torch.int32 and routes.experts.tolist() == experts.tolist()
    assert_close(routes.weights, weights, "float32")
    assert bits(route(logits[9:10], routing, bias).weights) == bits(routes.weights[9:10])


@each_routing
@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_logits_that_are_not_finite_still_choose_distinct_experts(size, routing):
    logits = torch.tensor([[torch.nan], [-torch.inf], [torch.inf], [0]]).repeat(1, size)
    logits[3, -1] = torch.nan
    routes = route(logits, routing)
    assert all(row == sorted(set(row) & set(range(size))) for row in routes.experts.tolist())
    assert routes.weights[[0, 3]].isnan().any(1).all()


def test_pairs_are_grouped_by_expert_across_blocks():
    routes = route(torch.randn(700, 7), Routing(3))
    experts = routes.experts.flatten().cpu()
    assert routes.pairs.tolist() == experts.argsort(stable=True).tolist()
    assert routes.bounds.tolist() == [0, *experts.bincount().cumsum(0).tolist()]


class Case:
    """Five experts. Each row has the second, none has the fourth, and the others have what chance gives them."""

    def __init__(self, dtype, rows, top_k, inputs, columns, activation, make=exact_in_any_dtype):
        self.kernels, self.activation, self.routing = triton_kernels(dtype), activation, Routing(top_k)
        self.weight, self.bias = make(5, columns, inputs) / 16, torch.randn(5, columns)
        self.logits = torch.randn(rows, 5) + torch.tensor([0, 9, 0, -9, 0])
        self.x, self.pairs = make(rows, inputs), make(rows, top_k, inputs)
        self.residual = torch.randn(rows, columns // (2 if activation.startswith("gated") else 1))

    def layer(self, columns=slice(None)):
        weight, bias = self.weight[:, columns].flatten(0, 1), self.bias[:, columns].flatten()
        return self.kernels.experts(weight, bias, self.activation, self.weight.shape[1], 5)

    def run(self, layer, rows=slice(None), outputs=slice(None)):
        given = self.logits, self.x, self.pairs, self.residual[:, outputs]
        logits, x, pairs, residual = (tensor[rows].to(DEVICE) for tensor in given)
        with Waits() as waits:
            routes = self.kernels.route(logits, self.routing)
            expanded, combined = layer.expand(x, routes), layer.combine(pairs.flatten(0, 1), routes, residual)
        assert waits.seen == []
        return expanded.unflatten(0, routes.experts.shape), combined


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "top_k", "inputs", "columns", "activation"),
    [(0, 2, 8, 4, "none"), (129, 1, 1, 1, "none"), (67, 3, 33, 77, "none"), (3, 2, 70, 134, "gated_clamped_silu")],
)
def test_experts_match_the_reference(dtype, rows, top_k, inputs, columns, activation):
    case = Case(dtype, rows, top_k, inputs, columns, activation)
    experts, weights = reference.route(case.logits, case.routing)
    layer = case.weight, case.bias, activation, experts
    expanded, combined = case.run(case.layer())
    assert_close(expanded.flatten(0, 1), reference.expand(case.x, *layer), dtype, atol=2e-5)
    expected = reference.combine(case.pairs.flatten(0, 1), *layer, weights, case.residual)
    assert_close(combined, expected, "float32", atol=2e-5)


@pytest.mark.parametrize("chosen", [0, 2, 4, None])
def test_all_rows_go_to_one_expert_and_the_others_are_not_read(chosen):
    """With none chosen, all five tie, and the first wins."""
    case, expert = Case("bfloat16", 130, 1, 9, 6, "none"), chosen or 0
    case.logits = torch.tensor([[float(one == chosen) for one in range(5)]] * 130)
    case.weight[torch.arange(5) != expert] = torch.nan
    assert route(case.logits, case.routing).bounds.tolist() == [0] * (expert + 1) + [130] * (5 - expert)
    expanded, combined = case.run(case.layer())
    weight, bias = case.weight[expert], case.bias[expert]
    assert_close(expanded[:, 0], case.x @ weight.T + bias, "float32", atol=2e-6)
    assert_close(combined, case.pairs[:, 0] @ weight.T + bias + case.residual, "float32", atol=2e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_pair_has_the_same_bits_beside_any_others_and_in_a_ranks_share(dtype):
    case = Case(dtype, 70, 2, 70, 40, "gated_silu", make=torch.randn)
    case.logits[0] = case.x[0] = case.pairs[0] = torch.nan
    together = case.run(case.layer())
    assert not together[1][1:].isnan().any()
    for rows in slice(69, 70), slice(30, 35):
        assert [*map(bits, case.run(case.layer(), rows))] == [bits(part[rows]) for part in together]
    share = case.run(case.layer([*range(7, 16), *range(27, 36)]), rows, slice(7, 16))
    assert [*map(bits, share)] == [bits(part[rows, ..., 7:16]) for part in together]


def test_experts_have_the_bits_of_activate_and_take_new_rows_across_their_bounds():
    case = Case("bfloat16", 4, 4, 9, 6, "gated_gelu")
    weight, bias, x = case.weight.flatten(0, 1), case.bias.flatten(), case.x.to(DEVICE)
    plain, routes = case.kernels.experts(weight, bias, "none", 6, 5), route(case.logits, case.routing)
    written = case.kernels.experts(0 * weight, 0 * bias, "gated_gelu", 6, 5)
    for first, end in itertools.pairwise([0, 4, 17, 30]):
        case.kernels.write_weight(written, first, weight[first:end].numpy())
        case.kernels.write_bias(written, first, bias[first:end].numpy())
    assert bits(written.expand(x, routes)) == bits(case.kernels.activate(plain.expand(x, routes), "gated_gelu"))


def test_what_does_not_match_the_experts_is_refused():
    case = Case("bfloat16", 3, 2, 8, 4, "none")
    layer, routes, x = case.layer(), route(case.logits, case.routing), case.x.to(DEVICE)
    for message, call in [
        ("top_k", lambda: route(case.logits, Routing(6))),
        ("top_k", lambda: route(x, Routing(3, groups=4))),
        ("groups", lambda: route(case.logits, Routing(1, groups=2))),
        ("bias", lambda: route(case.logits, Routing(1), x[0])),
        ("routes", lambda: layer.expand(x, route(x, case.routing))),
        ("routes", lambda: layer.combine(x, routes)),
        ("residual", lambda: layer.combine(x.repeat(2, 1), routes, x)),
        ("number of experts", lambda: case.kernels.experts(x, None, "none", 1, 2)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "top_k", "inputs", "columns"), [(128, 8, 2048, 1536), (32, 4, 2880, 5760)])
def test_experts_of_real_shapes_match_the_reference(count, top_k, inputs, columns):
    """Only aligned sizes get the binaries that serve, which load their tiles ahead."""
    weight = (torch.randn(count, columns, inputs, device=DEVICE) / inputs**0.5).bfloat16()
    bias, logits = torch.randn(count, columns, device=DEVICE), torch.randn(4096, count)
    layer = triton_kernels("bfloat16").experts(weight.flatten(0, 1), bias.flatten(), "gated_silu", columns, count)
    x, routes = torch.randn(4096, inputs, device=DEVICE).bfloat16(), route(logits, Routing(top_k))
    together = layer.expand(x, routes).unflatten(0, routes.experts.shape)
    expected = reference.expand(x[::1000], weight, bias, "gated_silu", routes.experts[::1000])
    assert_close(together[::1000].flatten(0, 1), expected.cpu(), "bfloat16", atol=1e-3)
    for rows in slice(77, 78), slice(3000, 3200):
        assert torch.equal(layer.expand(x[rows], route(logits[rows], Routing(top_k))), together[rows].flatten(0, 1))
