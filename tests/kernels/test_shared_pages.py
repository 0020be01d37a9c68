"""Attention for sequences that share pages, against each of them alone."""

import random

import numpy as np
import pytest

from samebit.base.integers import ceil_div
from samebit.kernels.cpu.backend import CpuKernels
from samebit.kernels.interface import PAGE_SIZE, Span

from support.models import BUILDS

PAGES = 400


def family(rng, free):
    """Spans of which each goes on from some pages of an earlier one. Most are siblings that decode."""
    spans = []
    for _ in range(rng.randint(2, 14)):
        parent = rng.choice(spans) if spans else Span([], 0, [])
        whole = parent.start // PAGE_SIZE
        shared = rng.choice([whole, min(whole, 9), min(whole, 9), rng.randint(0, whole)])
        start = shared * PAGE_SIZE + rng.choice([0, rng.randrange(40), rng.randrange(40)] if spans else [200])
        rows = rng.choice([1, 1, 1, 2, 5, 19])
        own = [free.pop() for _ in range(ceil_div(start + rows, PAGE_SIZE) - shared)]
        spans.append(Span([0] * rows, start, [*parent.pages[:shared], *own]))
    # One that runs a cached position again shares even the page that it is in.
    spans.append(Span([0], 8 * PAGE_SIZE - 1, spans[0].pages[:8], stored=8 * PAGE_SIZE))
    rng.shuffle(spans)
    return spans


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "window"),
    [(9, 3, 64, None), (2, 2, 6, None), (7, 1, 20, None), (4, 1, 16, 1), (3, 1, 16, 21), (2, 2, 40, 150)],
)
def test_a_query_has_the_same_bits_whoever_shares_its_pages(build, dtype, heads, kv_heads, head_size, window):
    noise, width = np.random.default_rng(0), (heads + 2 * kv_heads) * head_size
    for seed in range(6):
        kernels, rng = CpuKernels(build, dtype, threads=1 + seed % 3), random.Random(seed)
        pool = kernels.attention(1, heads, kv_heads, head_size, PAGES)

        def attend(spans, qkv, kernels=kernels, pool=pool):
            return pool(0, qkv.copy(), kernels.batch(spans, (), [pool]), 0.2, None, window)

        free = rng.sample(range(PAGES), PAGES)
        spans = family(rng, free) + family(rng, free)
        for page in {page for span in spans for page in span.pages}:
            attend([Span([0] * PAGE_SIZE, 0, [page])], noise.standard_normal((PAGE_SIZE, width), np.float32))
        parts = [noise.standard_normal((len(span.tokens), width), np.float32) for span in spans]
        parts[0][-1] = np.nan  # which must reach no other
        together = attend(spans, np.concatenate(parts))
        alone = np.concatenate([attend([span], part) for span, part in zip(spans, parts, strict=True)])
        assert np.isnan(together).any(axis=1).sum() == 1
        np.testing.assert_array_equal(together, alone)
