"""Each build's kernels against the reference on awkward sizes, and against themselves for equal bits."""

import itertools
from typing import get_args

import ml_dtypes
import numpy as np
import pytest
import torch

from samebit.base.errors import FatalError
from samebit.base.generation import GenerationParams
from samebit.kernels.cpu import backend
from samebit.kernels.cpu.backend import CpuKernels
from samebit.kernels.interface import PAGE_SIZE, Activation, Draw, Score, Span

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
@pytest.mark.parametrize("activation", get_args(Activation))
def test_an_activation_matches_the_reference_and_has_the_bits_of_the_fused_one(build, activation):
    kernels, weight, x = CpuKernels(build, "bfloat16", 2), torch.randn(74, 20), torch.randn(19, 20).numpy()
    sums = kernels.linear(weight)(x)
    found = kernels.activate(sums, activation)
    assert bits(found) == bits(kernels.linear(weight, None, activation)(x))
    np.testing.assert_allclose(found, reference.activate(torch.from_numpy(sums), activation), rtol=2e-6, atol=2e-6)


@each_build
def test_the_soft_cap_matches_the_reference(build):
    x = torch.randn(9, 37) * torch.logspace(-3, 3, 37)
    found = CpuKernels(build, "float32", 2).soft_cap(x.numpy(), 30)
    np.testing.assert_allclose(found, reference.soft_cap(x, 30), rtol=5e-7)


@each_build
def test_float32_weights_are_packed_as_if_they_had_been_rounded_first(build):
    """For every bfloat16 value, the floats on and beside the middle between it and the next."""
    words = np.arange(2**16, dtype=np.uint32)[:, None] << 16 | np.uint32([0, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    kernels, weight, ids = CpuKernels(build, "bfloat16", 2), words.view(np.float32).reshape(64, -1), np.int32(range(64))
    with np.errstate(invalid="ignore"):
        rounded = weight.astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(kernels.linear(weight).look_up(ids), kernels.linear(rounded).look_up(ids))


def test_a_vector_is_written_in_place_and_is_no_view_of_its_source():
    kernels, source = CpuKernels("auto", "bfloat16", 1), np.float32([1, 2, 3, 1 + 2**-20])
    vector = kernels.vector(source)
    held = vector()
    kernels.write_weight(vector, 1, np.array([5, 6], ml_dtypes.bfloat16))
    assert (held.tolist(), source[1]) == ([1, 5, 6, 1 + 2**-20], 2)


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
    x, weight = torch.randn(5, 88), torch.randn(3, 22)
    for first in 0, 9, 22:
        norm = CpuKernels(build, "float32", 2).rms_norm(weight, 1e-2, first)
        np.testing.assert_allclose(norm(x.numpy()), reference.rms_norm(x, weight, 1e-2, first), atol=2e-6)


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

    def run(self, parts, stored=0, **options):
        spans = [Span([0] * len(qkv), start, table, stored) for qkv, start, table in parts]
        batch, qkv = self.kernels.batch(spans, (), [self.attention]), np.concatenate([qkv for qkv, _, _ in parts])
        rotations = self.kernels.rope(self.frequencies, 1.0)(batch.positions)
        return self.attention(1, qkv, batch, 0.2, rotations, self.window, **options)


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
@pytest.mark.parametrize(("rotated", "cap", "sinks"), [(6, None, None), (20, 1.5, None), (20, None, [-2, 0, 3, 90])])
def test_narrow_rotations_a_cap_and_sinks_match_the_reference(build, rotated, cap, sinks):
    case, sinks = AttentionCase(build, "float32", 2, 4, 2, 20, 37), sinks and torch.tensor(sinks).float()
    qkv, case.frequencies = torch.randn(case.LENGTH, case.width), case.frequencies[: rotated // 2]
    expected = reference.attention(qkv, 4, 2, case.frequencies, 0.2, torch.float32, 37, cap, sinks)
    found = case.run([(qkv.numpy(), 0, case.tables[0])], soft_cap=cap, sinks=sinks)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@each_build
@each_dtype
@pytest.mark.parametrize("window", [1, 16, 21])
def test_a_sliding_pool_needs_no_page_behind_the_window(build, dtype, window):
    kernels, qkv = CpuKernels(build, dtype, 2), torch.randn(83, 64).numpy()
    full, sliding = kernels.attention(1, 2, 1, 16, 6), kernels.attention(1, 2, 1, 16, 7, sliding=True)
    whole = kernels.batch([Span([0] * 83, 0, range(6), window_pages=[0] * 6)], (), [full, sliding])
    expected = full(0, qkv.copy(), whole, 0.2, None, window)
    sliding(0, np.full_like(qkv, np.nan), whole, 0.2, None, window)  # which leaves page 0 full of NaN
    for start, end in itertools.pairwise([0, 31, 32, 36, 37, 47, 48, 70, 83]):
        table = [0 if (page + 1) * PAGE_SIZE <= start + 1 - window else 6 - page for page in range(6)]
        batch = kernels.batch([Span([0] * (end - start), start, [99], window_pages=table)], (), [sliding])
        assert bits(sliding(0, qkv[start:end], batch, 0.2, None, window)) == bits(expected[start:end])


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
    first_page, fourth_page = (kernels.batch([Span([0], 0, [page])], (), [attention]) for page in (0, 3))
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
        ("outside its pages", lambda: kernels.batch([Span([0], PAGE_SIZE, [0])], (), [attention])),
        ("outside the pool", lambda: attention(0, qkv, fourth_page, 1.0)),
        ("no such layer", lambda: attention(1, qkv, first_page, 1.0)),
        ("outside the pool", lambda: attention.copy_page(0, -1)),
        ("outside the vocabulary", lambda: kernels.score(x, [Score(0, 8, 0)])),
        ("outside the vocabulary", lambda: kernels.score(x, [Score(0, 0, 0, listed=(8,))])),
        ("window must be positive", lambda: attention(0, qkv, first_page, 1.0, None, 0)),
        ("rotations do not match", lambda: attention(0, qkv, first_page, 1.0, x)),
        ("rotations do not match", lambda: attention(0, qkv, first_page, 1.0, x[:, :1])),
        ("cap must be positive", lambda: attention(0, qkv, first_page, 1.0, soft_cap=0)),
        ("sinks do not match", lambda: attention(0, qkv, first_page, 1.0, sinks=x[0])),
        ("cap must be positive", lambda: kernels.soft_cap(x, -1)),
        ("limit must be positive", lambda: kernels.clip(x, -1)),
        ("two halves", lambda: kernels.activate(x[:, :7], "gated_gelu")),
        ("factors do not match", lambda: kernels.multiply(x, x.T)),
        ("outside x", lambda: kernels.columns(x, [range(4, 9)])),
        ("do not fit", lambda: kernels.write_weight(kernels.vector(x[0]), 1, x[0])),
        ("x does not match", lambda: kernels.rms_norm(x[0], 1e-2, 1)(x)),
        ("outside the vocabulary", lambda: kernels.logprobs(x, np.int32([8]), 1)),
        ("tokens do not match", lambda: kernels.logprobs(x, np.int32([0, 0]), 1)),
        ("temperature is out of range", lambda: kernels.logprobs(x, np.int32([0]), 0)),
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
