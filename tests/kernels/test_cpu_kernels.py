"""Each build's kernels against the reference on awkward sizes, and against themselves for equal bits."""

import numpy as np
import pytest
import torch

from samebit.base.errors import FatalError
from samebit.base.generation import GenerationParams
from samebit.kernels.cpu import backend
from samebit.kernels.cpu.backend import CpuKernels
from samebit.kernels.interface import PAGE_SIZE, Draw, Score, Span

from support import reference
from support.models import BUILDS

each_build = pytest.mark.parametrize("build", BUILDS)
each_dtype = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
each_head_shape = pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "window"),
    [
        *((9, 3, 64, None), (2, 2, 6, None), (7, 1, 80, None), (8, 2, 128, None), (5, 1, 100, None)),
        *((2, 2, 6, 1), (2, 2, 6, 2), (1, 1, 16, 5), (2, 1, 16, 16), (8, 2, 128, 37)),
    ],
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def exact_in_bfloat16(*shape):
    return torch.randn(shape).bfloat16().float()


def bits(array):
    return array.view(np.uint32).tolist()


@each_build
@each_dtype
@pytest.mark.parametrize("activation", ["none", "gelu", "gated_silu"])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (33, 77), (64, 64), (130, 259)])
def test_linear_matches_the_reference(build, dtype, activation, inputs, outputs):
    weight = exact_in_bfloat16(outputs * (2 if activation == "gated_silu" else 1), inputs) / 4
    bias = torch.randn(len(weight))
    linear = CpuKernels(build, dtype, 2).linear(weight, bias, activation)
    for rows in *range(1, 14), 50:
        x, residual = exact_in_bfloat16(rows, inputs), torch.randn(rows, outputs)
        expected = reference.linear(x, weight, bias, activation, residual)
        np.testing.assert_allclose(linear(x.numpy(), residual.numpy()), expected, atol=5e-5, rtol=1e-5)


@each_build
@each_dtype
@pytest.mark.parametrize("activation", ["none", "gated_silu"])
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(build, dtype, activation):
    weight, x = torch.randn(150, 1101), torch.randn(211, 1101).numpy()
    one = CpuKernels(build, dtype, 1).linear(weight, None, activation)
    alone = np.concatenate([one(row[None]) for row in x])
    for threads in 1, 2, 5:
        linear = CpuKernels(build, dtype, threads).linear(weight, None, activation)
        for rows in *range(1, 14), 211:
            assert bits(linear(x[-rows:])) == bits(alone[-rows:])


@each_build
@each_dtype
def test_look_up_returns_the_weights_rows(build, dtype):
    weight, tokens = exact_in_bfloat16(77, 33), np.array([76, 0, 5, 64, 5], np.int32)
    assert bits(CpuKernels(build, dtype, 2).linear(weight).look_up(tokens)) == bits(weight.numpy()[tokens])


@each_build
@each_dtype
@pytest.mark.parametrize("activation", ["none", "gated_silu"])
@pytest.mark.parametrize("rows", [slice(0, 1), slice(60, 141), slice(149, 150), slice(0, 150)])
def test_written_rows_give_the_bits_of_a_layer_made_with_them(build, dtype, activation, rows):
    kernels, x = CpuKernels(build, dtype, 2), torch.randn(3, 33).numpy()
    weight, bias = torch.randn(150, 33), torch.randn(150)
    linear = kernels.linear(weight, bias, activation)
    weight[rows] += 1
    bias[rows] += 1
    kernels.write_weight(linear, rows.start, weight[rows])
    kernels.write_bias(linear, rows.start, bias[rows])
    assert bits(linear(x)) == bits(kernels.linear(weight, bias, activation)(x))


@each_build
@pytest.mark.parametrize("size", [1, 7, 64, 579])
def test_norms_match_the_reference_and_ignore_the_batch(build, size):
    kernels = CpuKernels(build, "float32", 2)
    x, weight, bias = 3 + torch.randn(21, size), torch.randn(size), torch.randn(size)
    functional = torch.nn.functional
    for norm, expected in [
        (kernels.rms_norm(weight, 1e-2), functional.rms_norm(x, [size], weight, 1e-2)),
        (kernels.layer_norm(weight, bias, 1e-2), functional.layer_norm(x, [size], weight, bias, 1e-2)),
    ]:
        np.testing.assert_allclose(norm(x.numpy()), expected, atol=2e-5)
        assert bits(norm(x.numpy()[20:])) == bits(norm(x.numpy())[20:])


@each_build
def test_a_norm_by_heads_leaves_the_rest_of_the_row(build):
    x, weight = torch.randn(5, 4, 22), torch.randn(3, 22)
    expected = torch.cat([torch.nn.functional.rms_norm(x[:, :3], [22], eps=1e-2) * weight, x[:, 3:]], dim=1)
    norm = CpuKernels(build, "float32", 2).rms_norm(weight, 1e-2)
    np.testing.assert_allclose(norm(x.flatten(1).numpy()), expected.flatten(1), atol=2e-6)


class AttentionCase:
    """Sequences in scattered pages that start out full of NaN, so that a stray read shows."""

    LENGTH, PAGES = 83, 12

    def __init__(self, build, dtype, threads, heads, kv_heads, head_size, window=None):
        self.window = window
        self.kernels = CpuKernels(build, dtype, threads)
        self.attention = self.kernels.attention(2, heads, kv_heads, head_size, self.PAGES)
        self.frequencies = 100.0 ** -torch.linspace(0, 1, head_size // 2)
        self.width = (heads + 2 * kv_heads) * head_size
        self.tables = [[7, 2, 11, 0, 4, 9], [1, 10, 3, 8, 6, 5]]
        self.run([(np.full((6 * PAGE_SIZE, self.width), np.nan, np.float32), 0, table) for table in self.tables])

    def run(self, parts, stored=0):
        batch = self.attention.batch([Span([0] * len(qkv), start, table, stored) for qkv, start, table in parts])
        rotations = self.kernels.rope(self.frequencies, 1.0)(batch.positions)
        return self.attention(1, np.concatenate([qkv for qkv, _, _ in parts]), batch, 0.2, rotations, self.window)


@each_build
@each_dtype
@each_head_shape
def test_attention_matches_the_reference(build, dtype, heads, kv_heads, head_size, window):
    case = AttentionCase(build, dtype, 2, heads, kv_heads, head_size, window)
    qkv = torch.randn(case.LENGTH, case.width)
    expected = reference.attention(qkv, heads, kv_heads, case.frequencies, 0.2, getattr(torch, dtype), window)
    # A rotated key that falls between two bfloat16 values may round either way.
    tolerance = 1e-5 if dtype == "float32" else 5e-3
    np.testing.assert_allclose(case.run([(qkv.numpy(), 0, case.tables[0])]), expected, atol=tolerance)


@each_build
@each_dtype
@each_head_shape
def test_attention_has_the_same_bits_in_any_chunks_beside_any_other(build, dtype, heads, kv_heads, head_size, window):
    case = AttentionCase(build, dtype, 1, heads, kv_heads, head_size, window)
    qkv, other = torch.randn(2, case.LENGTH, case.width).numpy()
    expected = case.run([(qkv, 0, case.tables[0])])
    for chunk in 1, 2, 7, 33:
        case = AttentionCase(build, dtype, 3, heads, kv_heads, head_size, window)
        for start in range(0, case.LENGTH, chunk):
            rows = slice(start, start + chunk)
            both = case.run([(other[rows], start, case.tables[0]), (qkv[rows], start, case.tables[1])])
            assert bits(both[len(both) // 2 :]) == bits(expected[rows])


@each_build
@each_dtype
def test_a_nan_does_not_reach_earlier_positions(build, dtype):
    case = AttentionCase(build, dtype, 1, 2, 2, 16)
    qkv = torch.randn(30, case.width).numpy()
    expected = case.run([(qkv, 0, case.tables[0])])
    qkv[21] = np.nan
    poisoned = case.run([(qkv, 0, case.tables[1])])
    assert bits(poisoned[:21]) == bits(expected[:21])
    assert np.isnan(poisoned[21:]).all()


@each_build
@each_dtype
def test_copied_pages_read_the_same_and_stored_positions_are_not_written(build, dtype):
    case = AttentionCase(build, dtype, 1, 4, 2, 16)
    qkv = torch.randn(40, case.width).numpy()
    expected = case.run([(qkv, 0, case.tables[0])])
    for source, target in zip(*case.tables, strict=True):
        case.attention.copy_page(source, target)
    qkv[31, 4 * 16 :] = np.nan  # its key and value
    assert bits(case.run([(qkv[31:], 31, case.tables[1])], stored=32)) == bits(expected[31:])


def listing(token):
    return np.int32([token]), np.float32([1])


def test_bad_shapes_and_indices_are_refused():
    kernels = CpuKernels("auto", "float32", 1)
    linear, attention = kernels.linear(torch.ones(4, 8)), kernels.attention(1, 1, 1, 2, 3)
    x, qkv = np.ones((1, 8), np.float32), np.ones((1, 6), np.float32)
    norm = kernels.rms_norm(torch.ones(2, 8), 1e-2)
    for message, call in [
        ("do not fit", lambda: kernels.write_weight(linear, 0, qkv)),
        ("do not fit", lambda: kernels.write_weight(linear, 4, x)),
        ("do not fit", lambda: kernels.write_weight(linear, -1, x)),
        ("do not fit", lambda: kernels.write_bias(linear, 1, torch.ones(4))),
        ("do not fit", lambda: kernels.write_weight(norm, 2, x)),
        ("do not fit", lambda: kernels.write_bias(norm, -1, x)),
        ("x does not match", lambda: linear(qkv)),
        ("residual does not match", lambda: linear(x, x)),
        ("outside the table", lambda: linear.look_up(np.array([4], np.int32))),
        ("outside its pages", lambda: attention.batch([Span([0], PAGE_SIZE, [0])])),
        ("outside the pool", lambda: attention(0, qkv, attention.batch([Span([0], 0, [3])]), 1.0)),
        ("no such layer", lambda: attention(1, qkv, attention.batch([Span([0], 0, [0])]), 1.0)),
        ("outside the pool", lambda: attention.copy_page(0, -1)),
        ("outside the vocabulary", lambda: kernels.score(x, [Score(0, 8, 0)])),
        ("outside the vocabulary", lambda: kernels.score(x, [Score(0, 0, 0, listed=(8,))])),
        ("window must be positive", lambda: attention(0, qkv, attention.batch([Span([0], 0, [0])]), 1.0, None, 0)),
        ("outside the vocabulary", lambda: kernels.sample(x, [Draw(0, GenerationParams(), 0, 0, listing(8))])),
        ("outside the vocabulary", lambda: kernels.sample(x, [Draw(0, GenerationParams(), 0, 0, None, listing(-1))])),
        ("outside the logits", lambda: kernels.score(x, [Score(1, 0, 0)])),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_dispatch_agrees_with_what_the_system_says_of_the_cpu():
    with open("/proc/cpuinfo") as file:
        flags = set(file.read().split())
    needs = {"avx512-bf16": "avx512_bf16", "avx512": "avx512vl", "avx2": "avx2", "neon-bf16": "bf16", "neon": "asimd"}
    order = ["avx512", "avx512-bf16", "avx2"] if "GenuineIntel" in flags else needs
    expected = [*(build for build in order if needs[build] in flags), "portable"]
    assert (backend.runnable_builds(), CpuKernels("auto", "float32", 1).name) == (expected, expected[0])


def test_a_build_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setattr("samebit.kernels._portable.cpu_features", list)
    with pytest.raises(FatalError, match=r"cannot run --kernels avx2; choose from auto, portable$"):
        backend.choose_build("avx2")
