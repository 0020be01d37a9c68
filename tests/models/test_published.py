"""Published weights of the newer families. They take 6 GB to download, so only `make test-models` runs these."""

import gc

import pytest
import torch
from transformers import AutoModelForCausalLM, TokenizersBackend

from samebit import LLM, SamplingParams
from samebit.config.settings import Settings
from samebit.engine import prepare_model

from support.models import PASSAGE, errors, load, reference_logprobs, run

pytestmark = [pytest.mark.slow, pytest.mark.published]
INSTRUCT = ["ibm-granite/granite-3.1-1b-a400m-instruct", "allenai/OLMo-2-0425-1B-Instruct"]
each_model = pytest.mark.parametrize("name", [*INSTRUCT, "EleutherAI/pythia-160m"])


@pytest.fixture(autouse=True)
def one_model_at_a_time():
    yield
    gc.collect()


def folder_and_passage(name):
    folder = prepare_model(Settings(model_path=name)).folder
    return folder, TokenizersBackend.from_pretrained(folder).encode(PASSAGE)


@each_model
def test_float32_matches_transformers(name):
    folder, tokens = folder_and_passage(name)
    exact = reference_logprobs(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), tokens)
    gc.collect()
    worst = errors(run(load(folder, dtype="float32"), tokens, prompt_logprobs=20)[0], exact).max()
    print(f"\n{name}: {len(tokens)} tokens, largest error {worst:.1e}")
    assert worst < 5e-3


@each_model
def test_rescoring_gives_the_rollouts_bits(name):
    folder, tokens = folder_and_passage(name)
    scheduler = load(folder, disable_radix_cache=True, chunked_prefill_size=37)
    prompt, output = run(scheduler, tokens[:50], max_tokens=24, prompt_logprobs=3, logprobs=3)
    assert len(output) == 24
    assert run(scheduler, [result.token for result in prompt + output], prompt_logprobs=3)[0] == prompt + output


@pytest.mark.parametrize("name", INSTRUCT)
def test_it_chats(name):
    answers = {"What is the capital of France? Answer in one sentence.": "Paris", "What is 17 + 25?": "42"}
    with LLM(name, max_model_len=512) as llm:
        chats = [[{"role": "user", "content": question}] for question in answers]
        replies = [one.outputs[0] for one in llm.chat(chats, SamplingParams(temperature=0, max_tokens=100))]
    print(f"\n{name}: {[reply.text for reply in replies]}")
    for reply, answer in zip(replies, answers.values(), strict=True):
        assert answer in reply.text and reply.finish_reason == "stop"
