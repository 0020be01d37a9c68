"""Weights in 12 bits against the same weights in 16, for equal bits."""

import ml_dtypes
import numpy as np
import pytest

from samebit.kernels.cpu.backend import CpuKernels
from samebit.kernels.interface import Routing

from support.models import BUILDS

pytestmark = pytest.mark.parametrize("build", BUILDS)
SHAPE = 140, 1100


def normal(rng):
    return rng.standard_normal(SHAPE, np.float32)


# From no group that needs an extra vector, through as many as a strip has room for, to all.
KINDS = {
    "zeros": lambda rng: np.zeros(SHAPE, np.float32),
    "narrow": lambda rng: rng.uniform(1, 2, SHAPE) * rng.choice([-1, 1], SHAPE),
    "trained": normal,
    "a few zeros": lambda rng: normal(rng) * (rng.random(SHAPE) > 3e-4),
    "each row on a scale of its own": lambda rng: normal(rng) * 2.0 ** rng.integers(-60, 40, (SHAPE[0], 1)),
    "one outlier in each row": lambda rng: normal(rng) + 1e6 * np.eye(*SHAPE),
    "all scales": lambda rng: normal(rng) * 2.0 ** rng.integers(-60, 40, SHAPE),
}


def both(build):
    return CpuKernels(build, "bfloat16", 2), CpuKernels(build, "bfloat16", 2, compressed=False)


def assert_same(layers, rng, outputs):
    found, expected = (layer.look_up(np.arange(outputs, dtype=np.int32)) for layer in layers)
    assert found.tobytes() == expected.tobytes()
    for rows in 1, 3, 4, 12, 13, 130:  # one pass, two over a strip's halves, several tiles, and several bands
        x = rng.standard_normal((rows, SHAPE[1]), np.float32)
        assert layers[0](x).tobytes() == layers[1](x).tobytes()


@pytest.mark.parametrize("kind", KINDS)
def test_any_weights_keep_their_bits(build, kind):
    rng = np.random.default_rng(0)
    weight = KINDS[kind](rng)
    assert_same([kernels.linear(weight) for kernels in both(build)], rng, SHAPE[0])


def test_every_bfloat16_value_is_kept_beside_any_others(build):
    words = np.random.default_rng(0).permutation(2**16).astype(np.uint16)
    for order in words, np.sort(words):
        weight, ids = order.view(ml_dtypes.bfloat16).reshape(64, -1), np.arange(64, dtype=np.int32)
        found, expected = (kernels.linear(weight).look_up(ids) for kernels in both(build))
        assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize("activation", ["none", "gated_silu"])
def test_rows_of_any_kind_replace_rows_of_any_other(build, activation):
    rng, pair = np.random.default_rng(1), both(build)
    layers = [kernels.linear(KINDS["zeros"](rng), None, activation) for kernels in pair]
    for turn, kind in enumerate([*KINDS, *reversed(KINDS)]):
        first, end = (0, SHAPE[0]) if turn % 3 == 2 else sorted(rng.choice(SHAPE[0] + 1, 2, replace=False))
        weight = KINDS[kind](rng)[first:end]
        for kernels, layer in zip(pair, layers, strict=True):
            kernels.write_weight(layer, int(first), weight)
        assert_same(layers, rng, SHAPE[0] // 2)


def test_experts_keep_their_bits(build):
    rng = np.random.default_rng(2)
    weight = np.concatenate([kind(rng) for kind in KINDS.values()])
    x, logits = (rng.standard_normal((40, size), np.float32) for size in (SHAPE[1], len(KINDS)))
    found, expected = (
        kernels.experts(weight, None, "none", SHAPE[0], len(KINDS)).expand(x, kernels.route(logits, Routing(2)))
        for kernels in both(build)
    )
    assert found.tobytes() == expected.tobytes()


def test_a_row_with_more_groups_than_can_be_numbered(build):
    weight = np.float32([[1, 0] * (2**17 + 16)])  # each group would need an extra
    assert both(build)[0].linear(weight).look_up(np.int32([0])).tobytes() == weight.tobytes()
