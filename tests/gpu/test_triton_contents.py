"""Reading and writing whole pages and slots of the Triton pools, against the CPU's."""

import numpy as np
import pytest
import torch

from samebit.kernels.cpu.backend import CpuKernels
from samebit.kernels.interface import PAGE_SIZE, DeltaShape, Span

from support.gpu import DEVICE, exact_in_any_dtype, triton_kernels

pytestmark = pytest.mark.triton
SHAPE = DeltaShape(key_heads=2, value_heads=4, key_size=6, value_size=10, taps=3)


def attention(kernels, given):
    pool = kernels.attention(2, 2, 2, 20, 4)
    batch = kernels.batch([Span([0] * 2 * PAGE_SIZE, 0, [3, 1])], [], [pool])
    for layer in range(2):
        pool(layer, given(2 * PAGE_SIZE, 6 * 20), batch, 1.0)
    return pool


def latent_attention(kernels, given):
    pool, rows = kernels.latent_attention(2, 1, 6, 22, 4), 2 * PAGE_SIZE
    batch = kernels.batch([Span([0] * rows, 0, [3, 1])], [], [pool])
    unturned = kernels.rope(np.zeros(3, np.float32), 1.0)(batch.positions)
    for layer in range(2):
        pool(layer, given(rows, 6), given(rows, 22), given(rows, 28), batch, 1.0, unturned)
    return pool


def delta_net(kernels, given):
    pool = kernels.delta_net(2, SHAPE, 4)
    batch = kernels.batch([Span([0] * 3, 0, [], saves=[(2, 3), (3, 1)])], [], [pool])
    for layer in range(2):
        pool(layer, given(3, SHAPE.channels + 8), batch, given(3 * SHAPE.channels), given(4), given(4))
    return pool


@pytest.mark.parametrize("filled", [attention, latent_attention, delta_net])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_both_back_ends_have_one_layout_and_write_what_they_read(filled, dtype):
    torch.manual_seed(0)
    on_cpu = filled(CpuKernels("auto", dtype, 1), lambda *shape: exact_in_any_dtype(*shape).numpy())
    torch.manual_seed(0)
    on_triton = filled(triton_kernels(dtype), lambda *shape: exact_in_any_dtype(*shape).to(DEVICE))
    expected, got = on_cpu.read([3, 1]), on_triton.read([3, 1]).cpu().numpy()
    if filled is delta_net:  # whose sums are in another order
        np.testing.assert_allclose(got.view(np.float32), expected.view(np.float32), atol=1e-4)
    else:
        np.testing.assert_array_equal(got, expected)

    for pool, own in (on_cpu, expected), (on_triton, got):
        other = own ^ 0x5A  # not noise, since a slot's value heads have to agree on their key head's inputs
        pool.write([2, 0], other)
        np.testing.assert_array_equal(torch.as_tensor(pool.read([2, 0, 3, 1])).cpu(), np.concatenate([other, own]))
        with pytest.raises(ValueError, match="outside the pool"):
            pool.read([4])
        with pytest.raises(ValueError, match="outside the pool"):
            pool.write([0, -1], other)
        with pytest.raises(ValueError, match="do not match"):
            pool.write([0], other)
