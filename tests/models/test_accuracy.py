"""The real models against transformers in float32. Run with -s to see the figures."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from samebit.config.settings import Settings
from samebit.engine import prepare_model

from support.models import GPT2, PASSAGE, SMOL, errors, load, reference_logprobs, run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[SMOL, GPT2])
def case(request):
    """The model's folder, the passage's tokens, and transformers' logprobs in float32 and in bfloat16."""
    folder = prepare_model(Settings(model_path=request.param)).folder
    tokens = AutoTokenizer.from_pretrained(folder).encode(PASSAGE)
    models = (AutoModelForCausalLM.from_pretrained(folder, dtype=dtype) for dtype in (torch.float32, torch.bfloat16))
    return folder, tokens, *(reference_logprobs(model, tokens) for model in models)


def test_float32_logprobs_are_within_a_thousandth(case):
    folder, tokens, exact, _ = case
    results, _ = run(load(folder, dtype="float32"), tokens, prompt_logprobs=20)
    worst = errors(results, exact).max()
    print(f"\n{len(tokens)} tokens, largest error {worst:.1e}")
    assert worst < 1e-3


def test_bfloat16_is_no_further_off_than_transformers_own(case):
    folder, tokens, exact, rounded = case
    results, _ = run(load(folder, dtype="bfloat16"), tokens)
    ours = errors(results, exact).mean()
    theirs = (rounded - exact)[range(len(exact)), tokens[1:]].abs().mean()
    print(f"\nmean error {ours:.4f}, transformers' {theirs:.4f}")
    assert ours <= theirs
