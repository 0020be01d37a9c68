"""Launch lines and engine arguments that were written for vLLM or SGLang."""

import json
import shlex
from pathlib import Path

import pytest

from samebit import LLM, AsyncEngineArgs
from samebit.cli.flags import parse_flags
from samebit.config.settings import Settings
from samebit.llm.arguments import to_settings

from support.folders import TOKENS, scores
from support.models import save, tiny_llama
from support.toy_tokenizers import TOY

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LORA_SIZES = {"max_loras": 2, "max_cpu_loras": 3}


def parsed(line):
    return parse_flags(shlex.split(line))[0]


@pytest.mark.parametrize(
    ("line", "arguments", "settings"),
    [
        ("--max-model-len 32K", {"max_model_len": 32768}, {"context_length": 32768}),
        ("--max_model_len=8k", {"context_length": 8000}, {"context_length": 8000}),
        ("--max-model-len -1", {"max_model_len": -1}, {}),
        ("-tp 2 --max-num-seqs 9", {"tp_size": 2, "max_num_seqs": 9}, {"tp_size": 2, "max_running_requests": 9}),
        ("--gpu-memory-utilization 0.5", {"mem_fraction_static": 0.5}, {"mem_fraction_static": 0.5}),
        ("--max-num-batched-tokens 99", {"max_num_batched_tokens": 99}, {"chunked_prefill_size": 99}),
        ("--enforce-eager", {"enforce_eager": True}, {"disable_cuda_graph": True}),
        ("--no-enable-prefix-caching", {"enable_prefix_caching": False}, {"disable_radix_cache": True}),
        ("--enable-lora --lora-target-modules all", {"enable_lora": True}, {"enable_lora": True}),
        ("--enable-lora false --max-lora-rank 8", {"max_lora_rank": 8, "lora_modules": None}, {"max_lora_rank": 8}),
        ("--max-loras 2 --max-host-loras 3", {"max_loras_per_batch": 2, "max_cpu_loras": 3}, LORA_SIZES),
        ("--max-device-loras 2 --max-loaded-loras 3", {"max_loras": 2, "max_loaded_loras": 3}, LORA_SIZES),
        ("--lora-target-modules q,k v", {"lora_target_modules": [*"qkv"]}, {"lora_target_modules": (*"qkv",)}),
        *(
            (line, arguments, {"enable_lora": True, "lora_paths": {"a": "x=y", "lab/b": "lab/b"}})
            for line, arguments in [
                ("--lora-paths a=x=y lab/b", {"lora_paths": ["a=x=y", Path("lab/b")]}),
                (
                    """--lora-modules '{"name": "a", "path": "x=y", "base_model_name": "m"}' --lora-modules lab/b""",
                    {"lora_paths": {"a": Path("x=y"), "lab/b": "lab/b"}},
                ),
                (
                    """--lora-paths '{"lora_name": "a", "lora_path": "x=y", "pinned": true}' lab/b""",
                    {"lora_modules": [{"lora_name": "a", "lora_path": "x=y"}, "lab/b"]},
                ),
            ]
        ),
        ("--generation-config auto", {"generation_config": "auto"}, {"sampling_defaults": "model"}),
        (
            "--tokenizer a_b --revision v2",
            {"tokenizer": "a_b", "revision": "v2"},
            {"tokenizer_path": "a_b", "revision": "v2"},
        ),
        *(
            (line, arguments, {"json_model_override_args": {"rope_scaling": YARN, "rope_theta": 500}})
            for both in [{"rope_scaling": YARN, "rope_theta": 500}]
            for line, arguments in [
                (f"--json-model-override-args '{json.dumps(both)}'", {"json_model_override_args": json.dumps(both)}),
                (f"--hf-overrides '{json.dumps(both)}'", {"hf_overrides": both}),
                (f"--rope-scaling '{json.dumps(YARN)}' --rope-theta 500", both),
            ]
        ),
    ],
)
def test_an_alias_sets_our_setting(caplog, line, arguments, settings):
    expected = Settings(model_path="lab/my_model", **settings)
    assert parsed(f"lab/my_model {line}") == to_settings(AsyncEngineArgs("lab/my_model", **arguments)) == expected
    assert not caplog.messages


@pytest.mark.parametrize(
    ("written", "mode"), [("raw_logprobs", "raw"), ("processed_logprobs", "processed"), ("tempered", "tempered")]
)
def test_the_logprobs_mode_has_vllms_spellings(written, mode):
    expected = Settings(model_path="m", logprobs_mode=mode, return_sampling_mask=True)
    assert parsed(f"m --logprobs-mode {written} --return-sampling-mask") == expected


def test_flags_without_effect_get_a_note_each_in_the_logs_format(capfd):
    flags = ["--enable-auto-tool-choice", "--enable-deterministic-inference", "--random-seed 7", "--pp-size 1"]
    assert parsed(f"{' '.join(flags)} --model m --log-format json") == Settings(model_path="m", log_format="json")
    notes = [json.loads(line)["message"] for line in capfd.readouterr().err.splitlines()]
    assert [note.partition(" has no effect: ")[0] for note in notes] == flags


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--max-model-length 9", "did you mean --max-model-len?"),
        ("--mem-fraction 0.5", "did you mean --mem-fraction-static?"),
        ("--zzz", "unrecognized arguments: --zzz (see"),
        ("-pp 2", "--pp-size 2 is not supported: a model is split"),
        ("--lora-dtype float16", "--lora-dtype float16 is not supported: adapters have"),
        ("--lora-paths a=x a=y", "two adapters have the name 'a'"),
        ("--lora-paths a=", "an adapter needs a name and a path"),
        ("""--lora-modules '{"name": "a"}'""", "an adapter needs a name and a path"),
        ("--lora-modules {a", "is not valid JSON"),
        ("--max-lora-rank 0", "from 1 to 1024"),
        ("--logprobs-mode processed_logits", "processed_logits is not supported: samebit returns logprobs"),
        ("--logprobs-mode cooked", "invalid choice: 'cooked'"),
        ("""--weight-transfer-config '{"backend": "nccl"}'""", "none of vLLM's transfer back ends. Use samebit"),
        ("--quantization fp8", "--quantization fp8 is not supported"),
        ("--hf-overrides {rope_theta:5}", "--hf-overrides: '{rope_theta:5}' is not valid JSON"),
        ("--hf-overrides []", "does not hold a JSON object"),
    ],
)
def test_any_other_flag_gets_one_line_to_act_on(capsys, line, message):
    with pytest.raises(SystemExit, match="2"):
        parsed(f"--model m {line}")
    [error] = capsys.readouterr().err.splitlines()
    assert message in error


def test_arguments_without_effect_get_a_note_each(caplog):
    given = {"model_impl": "vllm", "cpu_offload_gb": 0, "task": "generate", "enable_sleep_mode": True}
    assert to_settings(AsyncEngineArgs(model="m", speculative_config=None, **given)) == Settings(model_path="m")
    assert [note.partition("=")[0] for note in caplog.messages] == list(given)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"max_model_length": 9}, TypeError, "no engine argument max_model_length; did you mean max_model_len"),
        ({"tp_size": 2, "tensor_parallel_size": 2}, TypeError, "tensor_parallel_size is given twice"),
        ({"task": "embed"}, ValueError, "task='embed' is not supported"),
        ({"worker_extension_cls": "my.Worker"}, ValueError, "its own calls for updating weights"),
        ({"lora_dtype": "float16"}, ValueError, "the model's dtype"),
        ({"hf_overrides": lambda config: config}, ValueError, "hf_overrides must be a dict"),
    ],
)
def test_any_other_argument_is_refused_by_name(arguments, error, message):
    with pytest.raises(error, match=message):
        LLM("m", **arguments)


def test_an_engine_with_overrides_and_another_folders_tokenizer(tmp_path):
    model = tiny_llama(num_hidden_layers=1)
    model.save_pretrained(tmp_path / "weights")
    (base := save(model, tmp_path / "base")).joinpath("chat_template.jinja").write_text("{{ messages[0].content }}")
    expected = scores(base, json_model_override_args={"rope_scaling": YARN})
    with LLM(tmp_path / "weights", tokenizer=base, hf_overrides={"rope_scaling": YARN}, max_total_tokens=512) as llm:
        [scored] = llm.score(TOKENS, use_tqdm=False)
        [chat] = llm.chat([{"role": "user", "content": "Seaweed tea"}], use_tqdm=False)
        assert chat.prompt_token_ids == llm.get_tokenizer().encode("Seaweed tea") == TOY.encode("Seaweed tea").ids
    logprobs = [position[token].logprob for position, token in zip(scored.prompt_logprobs[1:], TOKENS[1:], strict=True)]
    assert logprobs == [result.logprob for result in expected[1:]]
