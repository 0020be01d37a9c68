"""The fused logprob and sampling kernels."""

import math

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from samebit.base.generation import PAIR, GenerationParams, TokenResult
from samebit.kernels.cpu.backend import CpuKernels
from samebit.kernels.interface import Draw, Score
from samebit.protocol.messages import Generate
from samebit.scheduler.sampling.sampler import Sampler, SamplingRules
from samebit.tokenizer_manager.seeds import choice_seeds

from support import reference
from support.arithmetic.draw import context_hash as specified_hash
from support.gpu import TritonSampler
from support.models import BUILDS

PROMPT, OUTPUT = (1, 2, 3), [3, 4, 4, 9]
SETTINGS = [
    {},
    {"temperature": 0.6},
    {"temperature": 1.7, "top_k": 9},
    {"top_p": 0.8},
    {"min_p": 0.05},
    {"temperature": 1.3, "min_p": 0.001, "top_k": 30, "top_p": 0.9},
    {"repetition_penalty": 1.6, "frequency_penalty": 0.4, "presence_penalty": -0.7, "logit_bias": ((4, 2.5), (7, -3))},
]


@pytest.fixture(params=[*BUILDS, pytest.param("triton", marks=pytest.mark.triton)])
def kernels(request):
    return TritonSampler() if request.param == "triton" else CpuKernels(request.param, "float32", 2)


def random_logits(size, spread=2.0):
    return spread * torch.randn(1, size, generator=torch.Generator().manual_seed(size))


def new_sampler(params, size):
    return Sampler(SamplingRules(Generate(0, (PROMPT,), params, ()), size), PROMPT)


def draw_after_output(params, size):
    """Part of the output comes before the first draw, as for a forked choice, and part after it."""
    sampler = new_sampler(params, size)
    for part in OUTPUT[:2], OUTPUT[2:]:
        for token in part:
            sampler.accept(token)
        [draw] = sampler.draws(0, [0])
    return draw


def goodness_of_fit(observed, expected):
    """The p-value of Pearson's test. SciPy is too large for the GPU bundle."""
    statistic = ((observed - expected) ** 2 / expected).sum()
    return torch.special.gammaincc(*torch.tensor([len(observed) - 1, statistic]) / 2).item()


def sample_one(kernels, logits, seed=0, **params):
    [result] = kernels.sample(np.array([logits], np.float32), [Draw(0, GenerationParams(**params), seed, 0)])
    return result


@pytest.mark.parametrize("size", [1, 5, 50257])
@pytest.mark.parametrize("temperature", [1.0, 0.25])
def test_scores_match_the_reference(kernels, size, temperature):
    logits = random_logits(size, 4) - 100
    expected = (logits[0].double() / temperature).log_softmax(-1)
    [result] = kernels.score(logits.numpy(), [Score(0, size - 1, 20, temperature, listed=(size // 2, 0))])
    assert (result.token, result.logprob) == (size - 1, pytest.approx(expected[-1].item(), abs=1e-5))
    assert result.rank == (expected >= expected[-1]).sum()
    assert [token for token, _ in result.alternatives] == expected.topk(min(size, 20)).indices.tolist()
    assert [token for token, _ in result.listed] == [size // 2, 0]
    for token, value in result.alternatives + result.listed:
        assert value == pytest.approx(expected[token].item(), abs=1e-5)


@pytest.mark.parametrize("size", [1, 7, 8, 9, 43, 3001])
def test_a_mask_leaves_just_its_tokens(kernels, size):
    allowed = np.random.default_rng(size).random(size) < 0.5
    allowed[-1] = True
    logits, params = random_logits(size), GenerationParams(logprobs=size, logprobs_mode="processed")
    [result] = kernels.sample(logits.numpy(), [Draw(0, params, 0, 0, allowed=np.packbits(allowed, bitorder="little"))])
    expected = logits[0].masked_fill(torch.tensor(~allowed), -math.inf).log_softmax(-1)
    np.testing.assert_allclose([value for _, value in sorted(result.alternatives)], expected, atol=1e-5)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize(("size", "spread"), [(43, 2), (3001, 0.01), (3001, 3)])
def test_the_processed_distribution_matches_a_full_sort(kernels, settings, size, spread):
    logits, params = random_logits(size, spread), GenerationParams(logprobs=size, logprobs_mode="processed", **settings)
    [result] = kernels.sample(logits.numpy(), [draw_after_output(params, size)])
    expected = reference.processed_logprobs(logits[0], params, PROMPT, OUTPUT)
    np.testing.assert_allclose([value for _, value in sorted(result.alternatives)], expected, atol=1e-5)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("varying", ["seed", "context"])
@pytest.mark.parametrize(
    "kernels",
    [
        BUILDS[0],  # the others give its bits
        pytest.param("triton", marks=pytest.mark.gpu),  # for the interpreter, the next test carries the result over
    ],
    indirect=True,
)
def test_draws_fit_their_distribution(kernels, settings, varying):
    size, count = 203, 40000
    logits, params = random_logits(size), GenerationParams(**settings)
    base = draw_after_output(params, size)
    keys = [(i, 0) if varying == "seed" else (0, i) for i in range(count)]
    results = kernels.sample(logits.numpy(), [Draw(0, params, *key, base.bias, base.history) for key in keys])
    observed = np.bincount([result.token for result in results], minlength=size)
    expected = count * reference.processed_logprobs(logits[0], params, PROMPT, OUTPUT).exp().numpy()
    assert not observed[expected == 0].any()
    bins = np.where(expected < 10, size, np.arange(size))  # rare tokens count together
    observed, expected = np.bincount(bins, observed), np.bincount(bins, expected)
    assert goodness_of_fit(observed[expected > 0], expected[expected > 0]) > 1e-3


@pytest.mark.triton
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_triton_draws_the_tokens_that_the_cpu_draws(settings):
    logits, params = random_logits(4203).numpy(), GenerationParams(**settings)
    base = draw_after_output(params, 4203)
    draws = [Draw(0, params, 3**i, 7**i, base.bias, base.history) for i in range(12)]
    assert TritonSampler().sample(logits, draws) == CpuKernels("auto", "float32", 1).sample(logits, draws)


@pytest.mark.parametrize("mode", ["raw", "tempered"])
def test_a_draw_reports_what_scoring_does_among_any_other_queries(kernels, mode, monkeypatch):
    monkeypatch.setattr("samebit.kernels.gpu.sampling.queries.DRAWS_AT_ONCE", 2)
    logits = torch.cat([random_logits(4203), random_logits(4203).flip(1)]).numpy()
    params = GenerationParams(temperature=0.7, top_k=9, logprobs=3, logprobs_mode=mode, listed_tokens=(4202, 0))
    others = [GenerationParams(), GenerationParams(min_p=0.1, logprobs=7, logprobs_mode="processed")]
    draws = [Draw(seed % 2, own, seed, 0) for seed, own in enumerate([*others, params, *others])]
    results = kernels.sample(logits, draws)
    assert results == [kernels.sample(logits, [draw])[0] for draw in draws]
    query = Score(0, results[2].token, 3, 0.7 if mode == "tempered" else 1, (4202, 0))
    assert kernels.score(logits, [Score(1, 5, 11), query])[1] == results[2]


@pytest.mark.parametrize("size", [43, 4203])
def test_each_draw_rescores_under_its_sampling_mask_among_other_queries(kernels, size, monkeypatch):
    monkeypatch.setattr("samebit.kernels.gpu.sampling.queries.DRAWS_AT_ONCE", 2)
    logits = torch.cat([random_logits(size), random_logits(size).flip(1)])
    cuts = {"top_p": 0.9, "top_k": 40}, {"temperature": 1.3, "top_p": 0.99}, {"min_p": 0.01}, {"temperature": 0}
    asked = {"logprobs": 1, "return_sampling_mask": True, "return_entropy": True, "return_support_logprobs": True}
    draws = [
        Draw(at % 2, GenerationParams(**asked, **cut, logprobs_mode="processed"), at, 0) for at, cut in enumerate(cuts)
    ]
    plain = Draw(0, GenerationParams(), 0, 0)
    other, *results, raw = kernels.sample(
        logits.numpy(),
        [plain, *draws, replace(draws[0], params=GenerationParams(**cuts[0], return_sampling_mask=True))],
    )
    assert other.support is None
    assert raw == TokenResult(results[0].token, support=replace(results[0].support, packed_logprobs=b""))

    queries = [Score(0, 0, 0)]
    for draw, result in zip(draws, results, strict=True):
        params = draw.params if draw.params.temperature else GenerationParams(top_k=1)
        expected = reference.processed_logprobs(logits[draw.row], params, (), [])
        tokens, logprobs = result.support.tokens.tolist(), result.support.logprobs.tolist()
        assert tokens == expected.isfinite().nonzero()[:, 0].tolist()
        np.testing.assert_allclose(logprobs, expected[tokens], atol=1e-5)
        assert result.logprob == result.support.logprob == logprobs[tokens.index(result.token)]
        queries.append(Score(draw.row, result.token, 1, draw.params.temperature or 1, (), True, np.int32(tokens[::-1])))
    unmasked, *rescored = kernels.score(logits.numpy(), queries)
    assert rescored == [replace(result, support=None) for result in results]
    assert [unmasked] == kernels.score(logits.numpy(), queries[:1])


@pytest.mark.parametrize(("size", "spread"), [(1, 1), (43, 40), (50257, 0.1), (50257, 4)])
def test_entropy_matches_the_reference(kernels, size, spread):
    logits = random_logits(size, spread)
    logits[0, 1::3] = -math.inf
    [result] = kernels.score(logits.numpy(), [Score(0, 0, 0, 0.7, entropy=True)])
    expected = torch.distributions.Categorical(logits=logits[0].double() / 0.7).entropy().item()
    assert result.entropy == pytest.approx(expected, abs=1e-5)


def test_equal_values_far_apart_are_cut_by_id(kernels):
    logits = np.zeros(9000)
    logits[[8999, 5000]], logits[[8500, 4100, 4090, 17]] = 2, 1
    result = sample_one(kernels, logits, top_k=5, logprobs=6, logprobs_mode="processed")
    assert [token for token, _ in result.alternatives] == [5000, 8999, 17, 4090, 4100, 0]
    assert result.alternatives[-1][1] == -math.inf


@pytest.mark.parametrize("seed", range(4))
def test_top_k_and_top_p_cut_rows_full_of_ties_as_a_sort_does(kernels, seed):
    generator = np.random.default_rng(seed)
    logits = np.float32(generator.integers(-(4**seed), 4**seed, 2500) * 10.0 ** (1 - 2 * seed))
    logits[generator.random(2500) < 0.1] = -math.inf
    for cut in {"top_k": 2}, {"top_k": 1234}, {"top_k": 2499}, {"top_p": 0.3007}, {"top_k": 701, "top_p": 0.7007}:
        params = GenerationParams(logprobs=2500, logprobs_mode="processed", **cut)
        [result] = kernels.sample(logits[None], [Draw(0, params, 0, 0)])
        expected = reference.processed_logprobs(torch.tensor(logits), params, (), [])
        np.testing.assert_allclose([value for _, value in sorted(result.alternatives)], expected, atol=1e-5)


def test_a_mask_that_leaves_nothing_fails_the_draw(kernels):
    draws = [Draw(0, GenerationParams(logprobs=1), 0, 0, allowed=np.uint8([bits])) for bits in (0, 4)]
    assert [result and result.token for result in kernels.sample(random_logits(5).numpy(), draws)] == [None, 2]


def test_a_long_tail_of_rare_tokens_gets_its_share():
    from scipy import stats

    logits = np.zeros((1, 49152), np.float32)
    logits[0, 0] = math.log(49151)  # half of the mass
    draws = [Draw(0, GenerationParams(), seed, 0) for seed in range(8000)]
    tokens = np.array([result.token for result in CpuKernels("auto", "float32", 2).sample(logits, draws)])
    assert stats.binomtest(int((tokens == 0).sum()), len(tokens)).pvalue > 1e-3
    assert stats.kstest(tokens[tokens > 0] / 49152, "uniform").pvalue > 1e-3


def test_a_draws_context_is_hashed_as_specified():
    assert draw_after_output(GenerationParams(), 10).context_hash == specified_hash([*PROMPT, *OUTPUT])


def test_successive_draws_and_sibling_choices_are_independent():
    kernels, logits = CpuKernels("auto", "float32", 1), np.zeros((1, 8), np.float32)
    sampler, tokens = new_sampler(GenerationParams(), 8), []
    for _ in range(6000):
        tokens.append([result.token for result in kernels.sample(logits, sampler.draws(0, choice_seeds(41, 2)))])
        sampler.accept(tokens[-1][0])
    first, second = np.array(tokens).T
    for pairs in 8 * first[:-1:2] + first[1::2], 8 * first + second:
        assert goodness_of_fit(np.bincount(pairs, minlength=64), len(pairs) / 64) > 1e-3


@pytest.mark.parametrize(("mode", "expected"), [("raw", -0.2231), ("tempered", -0.0308), ("processed", 0)])
def test_each_mode_reports_its_own_distribution(kernels, mode, expected):
    result = sample_one(kernels, np.log([0.8, 0.2]), temperature=0.4, top_p=0.7, logprobs=0, logprobs_mode=mode)
    assert (result.token, result.logprob) == (0, pytest.approx(expected, abs=1e-4))


def test_ties_go_to_the_lowest_id(kernels):
    logits = [0.0] * 21 + [3.0] * 30
    assert sample_one(kernels, logits, temperature=0).token == 21
    assert {sample_one(kernels, logits, seed, top_k=3).token for seed in range(15)} == {21, 22, 23}
    assert {sample_one(kernels, logits, seed, top_p=1e-30).token for seed in range(8)} == {21}
    assert [token for token, _ in sample_one(kernels, logits, logprobs=3).alternatives] == [21, 22, 23]
    results = kernels.score(np.array([logits], np.float32), [Score(0, token, 0) for token in (21, 22, 50, 0, 20)])
    assert [result.rank for result in results] == [1, 2, 30, 31, 51]


def test_top_k_reaches_tokens_far_below_the_best(kernels):
    result = sample_one(kernels, [0, -50, -70, -60], top_k=3, logprobs=4, logprobs_mode="processed")
    assert result.alternatives == ((0, 0), (1, -50), (3, -60), (2, -math.inf))


@pytest.mark.parametrize("temperature", [0, 1e-38, 1e-45])
def test_a_vanishing_temperature_is_greedy(kernels, temperature):
    result = sample_one(kernels, [1, 30, -5], temperature=temperature, top_p=0.5, logprobs=1, logprobs_mode="processed")
    assert result == TokenResult(1, 0, 1, PAIR.pack(1, 0))


def test_more_alternatives_change_nothing(kernels):
    logits = random_logits(999)[0].tolist()
    result = sample_one(kernels, logits, logprobs=999)
    assert result.alternatives[result.rank - 1] == (result.token, result.logprob)
    for count in 0, 1, 20:
        fewer = replace(result, packed_alternatives=result.packed_alternatives[: count * PAIR.size])
        assert sample_one(kernels, logits, logprobs=count) == fewer
    assert sample_one(kernels, logits) == TokenResult(result.token)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_row_that_is_not_finite_fails_alone(kernels, bad):
    logits = random_logits(37).repeat(2, 1).numpy()
    draws, scores = [Draw(row, GenerationParams(), 0, 0) for row in (0, 1)], [Score(row, 0, 1) for row in (0, 1)]
    drawn, scored = kernels.sample(logits, draws)[1], kernels.score(logits, scores)[1]
    logits[0, 36] = bad
    assert kernels.sample(logits, draws) == [None, drawn]
    assert kernels.score(logits, scores) == [None, scored]
    assert kernels.score(logits, [Score(0, 0, 1, support=np.int32([0, 1]))]) == [None]


def test_neighbouring_seeds_share_no_choice_and_all_fit_a_double():
    seeds = [seed for request in (0, 41, 42, -2, 2**63 - 1) for seed in choice_seeds(request, 50)]
    assert len(set(seeds)) == len(seeds)
    assert all(0 <= seed < 2**53 for seed in seeds)
    assert choice_seeds(0, 1) == (0,)
