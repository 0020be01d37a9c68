"""The names that `samebit` exports."""

import asyncio
import functools
import inspect
import io

import numpy as np
import pytest
from tqdm import tqdm

import samebit
from samebit import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    CompletionOutput,
    Logprob,
    RequestOutput,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
    TextPrompt,
    TokensPrompt,
)

from .cases import ONLY_X, SAMPLING, VLLM_SAMPLING
from .client import MESSAGES, PROMPT, PROMPT_IDS
from .model import CONTEXT, NORM, TEMPLATE, WIDTH, X
from .shapes import Values, check

ARGUMENTS = {
    "dtype": "float32",
    "load_format": "safetensors",
    "max_model_len": 128,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,
    "gpu_memory_utilization": 0.5,
    "enforce_eager": True,
    "tensor_parallel_size": 1,
    "enable_prefix_caching": False,
    "seed": 0,
    "logprobs_mode": "processed_logprobs",
    "generation_config": "auto",
    "chat_template": "!" + TEMPLATE,
    "device": "cpu",
    "kernels": "portable",
    "threads": 1,
    "max_total_tokens": 1024,
    "max_logprobs": 5,
    "disable_speculation": True,
    "trust_remote_code": False,
    "watchdog_timeout": 100.0,
    "weight_version": 7,
    "tokenizer": None,
    "pipeline_parallel_size": 1,
    "quantization": None,
    "revision": "main",
    "data_parallel_size": 1,
    "tokenizer_mode": "auto",
    "kv_cache_dtype": "auto",
    "skip_tokenizer_init": False,
    "enable_lora": False,
    "download_dir": None,
    "swap_space": 4,
    "enable_chunked_prefill": True,
    "distributed_executor_backend": "mp",
    "disable_custom_all_reduce": True,
    "enable_sleep_mode": True,
    "served_model_name": "name",
    "disable_log_stats": True,
    "enable_log_requests": True,
    "scheduling_policy": "fcfs",
}
FOUR_X = SamplingParams(max_tokens=4, **ONLY_X)
POSITION = Values({"logprob": float, "rank": int, "decoded_token": str})
ONES = np.ones(WIDTH, np.float32)


@pytest.fixture(scope="module")
def llm(release_model):
    with LLM(model=release_model, **ARGUMENTS) as llm:
        yield llm
    llm.close()
    with pytest.raises(RuntimeError):
        llm.generate(PROMPT)


@pytest.fixture(scope="module")
def engine(release_model):
    arguments = AsyncEngineArgs(str(release_model), device="cpu", threads=1)
    with AsyncLLM.from_engine_args(engine_args=arguments) as engine:
        yield engine
        engine.shutdown()
        with pytest.raises(RuntimeError):
            asyncio.run(engine.check_health())
        engine.close()


def test_exports():
    names = {"LLM", "AsyncEngineArgs", "AsyncLLM", "CompletionOutput", "Logprob", "RequestOutput", "RequestOutputKind"}
    assert set(samebit.__all__) >= names | {"SamplingParams", "StructuredOutputsParams", "TextPrompt", "TokensPrompt"}
    assert [RequestOutputKind(value).name for value in range(3)] == ["CUMULATIVE", "DELTA", "FINAL_ONLY"]
    assert TextPrompt.__annotations__.keys() >= {"prompt", "cache_salt"}
    assert TokensPrompt.__annotations__.keys() >= {"prompt_token_ids", "cache_salt"}


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (LLM, "model"),
        (LLM.generate, "self prompts sampling_params"),
        (LLM.chat, "self messages sampling_params use_tqdm lora_request chat_template"),
        (LLM.score, "self prompts"),
        (AsyncLLM, "engine_args"),
        (AsyncLLM.from_engine_args, "engine_args"),
        (AsyncLLM.generate, "self prompt sampling_params request_id"),
        (AsyncLLM.abort, "self request_id"),
        *((kind.update_weights, "self named_tensors weight_version") for kind in (LLM, AsyncLLM)),
        *((kind.sleep, "self level") for kind in (LLM, AsyncLLM)),
        *((kind.wake_up, "self tags") for kind in (LLM, AsyncLLM)),
        (AsyncEngineArgs, "model"),
        (Logprob, "logprob rank decoded_token"),
    ],
)
def test_these_arguments_go_by_position_or_by_name(function, names):
    by_name = {name: name for name in names.split()}
    assert inspect.signature(function).bind(*by_name).arguments == by_name
    assert inspect.signature(function).bind(**by_name).arguments == by_name


def test_parameters_keep_their_attributes_and_defaults():
    check(AsyncEngineArgs("model", **ARGUMENTS), ARGUMENTS | {"model": "model"})
    defaults = {"n": 1, "max_tokens": 16, "min_tokens": 0, "temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0}
    defaults |= {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0, "ignore_eos": False}
    defaults |= {"include_stop_str_in_output": False, "skip_special_tokens": True, "prompt_logprobs_temperature": 1}
    defaults |= {"detokenize": True, "spaces_between_special_tokens": True, "output_kind": RequestOutputKind.CUMULATIVE}
    defaults |= dict.fromkeys(["seed", "logit_bias", "allowed_token_ids", "bad_words", "structured_outputs", "stop"])
    defaults |= dict.fromkeys(["stop_token_ids", "prompt_logprobs", "logprobs", "logprobs_mode", "extra_args"])
    check(SamplingParams(), defaults)
    assert SamplingParams(**defaults) == SamplingParams()
    formats = dict.fromkeys(["json", "regex", "choice", "grammar", "json_object", "whitespace_pattern"])
    check(StructuredOutputsParams(), formats | {"disable_any_whitespace": False})
    clone = FOUR_X.clone()
    assert clone == FOUR_X and clone.logit_bias is not FOUR_X.logit_bias
    clone.max_tokens = 5
    assert clone != FOUR_X


def test_a_program_can_make_outputs():
    check(Logprob(-1.0), {"logprob": -1, "rank": None, "decoded_token": None})
    assert not CompletionOutput(index=0, seed=1).finished()
    choice = {"index": 0, "text": "X", "token_ids": [X], "cumulative_logprob": -1.0, "logprobs": None, "seed": 1}
    choice |= {"finish_reason": "stop", "stop_reason": X, "weight_version": "1", "weight_versions": []}
    output = {"request_id": "1", "prompt": None, "prompt_token_ids": [X], "prompt_logprobs": None, "finished": True}
    output |= {"num_cached_tokens": 0, "metrics": None}
    assert RequestOutput(outputs=[CompletionOutput(**choice)], **output).outputs[0].finished()


def test_generate(llm):
    params = SamplingParams(n=2, max_tokens=4, logprobs=1, prompt_logprobs=1, logprobs_mode="raw", **ONLY_X)
    [output] = llm.generate(PROMPT, params, use_tqdm=False, lora_request=None, priority=[1])
    choice = {"text": "XXXX", "token_ids": (X,) * 4, "logprobs": (POSITION,) * 4, "cumulative_logprob": float}
    choice |= {"finish_reason": "length", "stop_reason": None, "seed": int, "weight_version": llm.weight_version}
    choice |= {"weight_versions": ({"version": llm.weight_version, "start": 0, "end": 4},)}
    prompt = {"prompt": PROMPT, "prompt_token_ids": tuple(PROMPT_IDS), "prompt_logprobs": (None, *[POSITION] * 3)}
    check(output, prompt | {"request_id": str, "finished": True, "num_cached_tokens": 0, "metrics": None})
    check(output.outputs, (choice | {"index": 0}, choice | {"index": 1}))
    first = output.outputs[0]
    check([output, first, first.logprobs[0][X]], (RequestOutput, CompletionOutput, Logprob))
    assert first.finished() and next(iter(first.logprobs[0])) == X
    assert first.cumulative_logprob == pytest.approx(sum(position[X].logprob for position in first.logprobs))


@pytest.mark.parametrize("case", SAMPLING | VLLM_SAMPLING)
def test_sampling_params(llm, case):
    fields, text = (SAMPLING | VLLM_SAMPLING)[case]
    if "structured_outputs" in fields:
        fields = fields | {"structured_outputs": StructuredOutputsParams(**fields["structured_outputs"])}
    assert llm.generate(PROMPT, SamplingParams(**{"max_tokens": 4} | fields))[0].outputs[0].text == text


def test_prompts_and_batches(llm):
    prompts = [PROMPT, PROMPT_IDS, np.array(PROMPT_IDS), TextPrompt(prompt=PROMPT, cache_salt="salt")]
    prompts.append(TokensPrompt(prompt_token_ids=PROMPT_IDS, cache_salt="salt"))
    for prompt in prompts:
        check(llm.generate(prompt, FOUR_X), ({"prompt_token_ids": tuple(PROMPT_IDS)},))
    each = [SamplingParams(max_tokens=count, detokenize=False, **ONLY_X) for count in range(5)]
    outputs = llm.generate(prompts, each, use_tqdm=functools.partial(tqdm, file=(bar := io.StringIO())))
    check(outputs, tuple({"outputs": ({"token_ids": (X,) * count, "text": ""},)} for count in range(5)))
    assert "5/5" in bar.getvalue()


def test_chat(llm):
    def prompt(**options):
        [output] = llm.chat(MESSAGES, FOUR_X, use_tqdm=False, lora_request=None, **options)
        assert output.outputs[0].text == "XXXX"
        return output.prompt

    assert prompt(chat_template_content_format="string") == "!user:sea;assistant:"
    assert prompt(chat_template="{{ messages[0].content }}", chat_template_content_format="auto") == "sea"
    assert prompt(continue_final_message=True, chat_template_kwargs={"note": "?"}) == "!?user:sea"
    tools = [{"type": "function", "function": {"name": "tide"}}]
    assert prompt(add_generation_prompt=False, tools=tools) == "!(tide)user:sea;"
    assert len(llm.chat([MESSAGES, MESSAGES])) == 2


@pytest.mark.parametrize(("mode", "temperature"), [("raw", 1.0), ("tempered", 0.5)])
def test_a_seed_replays_and_a_score_repeats(llm, mode, temperature):
    params = SamplingParams(seed=1, temperature=0.5, logprobs=0, logprobs_mode=mode)
    choice, again = (output.outputs[0] for output in llm.generate([PROMPT, PROMPT], params))
    assert choice == again
    [scored] = llm.score(PROMPT_IDS + choice.token_ids, temperature=temperature, use_tqdm=False)
    assert scored.prompt_logprobs[4:] == choice.logprobs
    assert len(llm.score(PROMPT, top_logprobs=3)[0].prompt_logprobs[1]) in (3, 4)


def test_engine_arguments_take_effect(llm):
    assert llm.get_default_sampling_params() == SamplingParams(top_k=1)
    assert llm.get_tokenizer().encode(PROMPT) == PROMPT_IDS
    [output] = llm.generate(PROMPT, SamplingParams(max_tokens=None, temperature=0, logprobs=0, **ONLY_X))
    check(output.outputs[0], {"token_ids": (X,) * 124, "cumulative_logprob": 0})  # processed, and greedy
    assert [llm.generate("sea " * 20, FOUR_X)[0].num_cached_tokens for _ in range(2)] == [0, 0]
    with pytest.raises(ValueError, match="logprobs"):
        llm.generate(PROMPT, SamplingParams(logprobs=6))


def test_a_trainers_methods(llm):
    import torch

    def score():
        return llm.score(PROMPT)[0].prompt_logprobs

    before = score()
    assert llm.weight_version == "7" and llm.reset_prefix_cache() is True
    llm.sleep()
    with pytest.raises(RuntimeError):
        score()
    assert llm.update_weights([(NORM, 2 * torch.ones(WIDTH))]).startswith("update-")
    llm.wake_up()
    assert score() != before
    with pytest.raises(ValueError, match="no_such_tensor"):
        llm.update_weights({"no_such_tensor": ONES})
    llm.sleep(level=2)
    llm.wake_up(tags=["weights"])
    assert llm.update_weights({NORM: ONES}, weight_version=7) == "7"
    llm.wake_up(tags=["kv_cache"])
    assert score() == before


@pytest.mark.parametrize("kind", ["CUMULATIVE", "DELTA", "FINAL_ONLY"])
async def test_async_generate(engine, kind):
    params = SamplingParams(max_tokens=100, output_kind=RequestOutputKind[kind], **ONLY_X)
    outputs = [output async for output in engine.generate(PROMPT, params, "r", lora_request=None, priority=1)]
    check(outputs, [{"request_id": "r", "prompt": PROMPT}])
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    texts = [output.outputs[0].text for output in outputs]
    assert (texts[-1] if kind == "CUMULATIVE" else "".join(texts)) == "X" * 100
    assert kind != "FINAL_ONLY" or len(outputs) == 1


@pytest.mark.parametrize("request_id", ["r", ["other", "r"]])
async def test_async_abort(engine, request_id):
    outputs = engine.generate(PROMPT, SamplingParams(max_tokens=CONTEXT - 100, ignore_eos=True), "r")
    await anext(outputs)
    assert await engine.reset_prefix_cache() is False
    await engine.abort(request_id)
    assert [output async for output in outputs][-1].outputs[0].finish_reason == "abort"


async def test_a_trainers_async_methods(engine):
    await engine.check_health()
    assert engine.get_tokenizer().encode(PROMPT) == PROMPT_IDS
    assert engine.weight_version == "default" and await engine.reset_prefix_cache() is True
    await engine.sleep(level=1)
    waiting = asyncio.ensure_future(anext(engine.generate(PROMPT, SamplingParams(max_tokens=1), "r")))
    assert await engine.update_weights({NORM: ONES}, weight_version="next") == engine.weight_version == "next"
    assert not waiting.done()
    await engine.wake_up(tags=["weights", "kv_cache"])
    assert (await waiting).outputs[0].weight_version == "next"
