"""Small random models against transformers, and model folders in the forms that people have them."""

import json
import re
import shutil
import socket
import tracemalloc

import pytest
import torch

from samebit.base.errors import FatalError
from samebit.config.settings import Settings
from samebit.engine import prepare_model
from samebit.scheduler.devices import cpu
from samebit.tokenizer_manager.chat_template import Conversation
from samebit.tokenizer_manager.tokenizer_files import load_tokenizer

from support.families import tiny_model
from support.folders import TOKENS, edit_json, edit_tensors, scores
from support.models import (
    FILE,
    errors,
    load,
    reference_logprobs,
    run,
    save,
    tiny_gpt2,
    tiny_llama,
    tiny_mistral,
    tiny_qwen2,
    tiny_qwen3,
)
from support.toy_tokenizers import EOS

STRETCH = {"factor": 4.0, "original_max_position_embeddings": 64}
ROPES = [
    {"rope_type": "linear", "factor": 2.0},
    {"rope_type": "dynamic", "factor": 2.0},
    {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCH},
    {"rope_type": "yarn", **STRETCH},
    {"rope_type": "yarn", "beta_fast": 8.0, "beta_slow": 2.0, "truncate": False, "attention_factor": 1.2, **STRETCH},
    {"rope_type": "yarn", "mscale": 2.0, "mscale_all_dim": 0.5, **STRETCH},
]


@pytest.fixture
def folder(tmp_path):
    return save(tiny_llama(), tmp_path / "a model")


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (tiny_llama, {"tie_word_embeddings": True, "num_key_value_heads": 6}),
        (tiny_llama, {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}),
        *((tiny_llama, {"rope_parameters": rope | {"rope_theta": 500.0}}) for rope in ROPES),
        (tiny_mistral, {}),
        (tiny_mistral, {"sliding_window": None}),
        (tiny_qwen2, {"tie_word_embeddings": True, "sliding_window": 9}),  # which use_sliding_window leaves off
        (tiny_qwen2, {"num_attention_heads": 7, "num_key_value_heads": 1, "head_dim": 128}),  # as in Qwen2.5-7B
        (tiny_qwen2, {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
        (tiny_qwen3, {"tie_word_embeddings": True}),
        (tiny_qwen3, {"num_attention_heads": 8, "attention_bias": True, "rope_parameters": ROPES[3]}),
        (tiny_gpt2, {"n_inner": 50, "tie_word_embeddings": False}),
    ],
)
def test_float32_matches_transformers(tmp_path, make, options):
    model = make(**options)
    assert errors(scores(save(model, tmp_path)), reference_logprobs(model, TOKENS)).max() < 1e-4


def test_logits_are_computed_in_slices_and_only_for_rows_that_need_them(folder, monkeypatch):
    expected = scores(folder)
    monkeypatch.setattr(cpu, "_LOGITS_BYTES", 40 * 4 * prepare_model(Settings(model_path=str(folder))).vocab_size)
    scheduler, sizes = load(folder, disable_radix_cache=True), []
    model = scheduler._runner.shard._model
    monkeypatch.setattr(model, "logits", lambda rows, real=model.logits: sizes.append(len(rows)) or real(rows))
    assert run(scheduler, TOKENS, prompt_logprobs=3)[0] == expected
    run(scheduler, TOKENS, prompt_logprobs=None, max_tokens=1)
    assert sizes == [40, 40, 40, 29, 1]


def test_loading_holds_few_tensors_at_a_time(tmp_path):
    """tracemalloc sees NumPy's memory, and not the kernels'. benchmarks/loading.py measures both."""
    save(tiny_model("granitemoe", num_hidden_layers=20, intermediate_size=1000), tmp_path)
    tracemalloc.start()
    try:
        load(tmp_path, max_total_tokens=64)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 0.3 * (tmp_path / FILE).stat().st_size


def test_shards_follow_the_index_and_a_missing_one_fails(folder, tmp_path):
    sharded = save(tiny_llama(), tmp_path / "sharded", max_shard_size="100KB")
    shards = sorted(sharded.glob("*.safetensors"))
    assert len(shards) > 2
    (sharded / "model-00009-of-00009.safetensors").write_text("left over from another run")
    assert scores(sharded) == scores(folder)
    shards[1].unlink()
    with pytest.raises(FatalError, match=f"has no {shards[1].name}"):
        load(sharded)


def test_tied_embeddings_are_the_same_under_either_name_or_both(tmp_path):
    expected = scores(save(tiny_llama(tie_word_embeddings=True), tmp_path))
    edit_tensors(tmp_path, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    assert scores(tmp_path) == expected
    edit_tensors(tmp_path, lambda tensors: {name: t for name, t in tensors.items() if "embed_tokens" not in name})
    assert scores(tmp_path) == expected


def test_a_base_model_with_a_tied_head_serves_like_the_whole(tmp_path):
    model = tiny_gpt2()
    assert scores(save(model.transformer, tmp_path / "base")) == scores(save(model, tmp_path / "whole"))


@pytest.mark.parametrize("architectures", [None, "LlamaForCausalLM", ["LLaMAForCausalLM"]])
def test_other_spellings_of_the_architecture(folder, architectures):
    edit_json(folder / "config.json", architectures=architectures)
    assert prepare_model(Settings(model_path=str(folder))).architecture == "llama"


@pytest.mark.parametrize(("dtype", "name"), [(torch.int8, "I8"), (torch.float8_e4m3fn, "float8_e4m3fn")])
def test_quantized_tensors_are_refused(folder, dtype, name):
    edit_tensors(folder, lambda tensors: tensors | {"lm_head.weight": tensors["lm_head.weight"].to(dtype)})
    with pytest.raises(FatalError, match=f"lm_head.weight in .* is {name}"):
        load(folder)


def test_a_cached_model_starts_when_the_hub_does_not_answer(folder, tmp_path, monkeypatch):
    repository, commit = tmp_path / "cache" / "models--lab--tiny", "c" * 40
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("samebit.config.hub._TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert scores("lab/tiny") == scores(folder)
        (repository / "snapshots" / commit / "model.safetensors").unlink()
        with pytest.raises(FatalError, match="nor a model that could be found"):
            load("lab/tiny")


def test_older_spellings_of_rope_give_the_same_bits(folder):
    plain, config = scores(folder), folder / "config.json"
    edit_json(config, rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0})
    expected = scores(folder)
    assert expected != plain
    for key in "type", "rope_type":
        edit_json(config, rope_parameters=None, rope_theta=500, rope_scaling={key: "linear", "factor": 2})
        assert scores(folder) == expected


@pytest.mark.parametrize(
    ("make", "written", "windows"),
    [
        (tiny_mistral, {}, (4096, 4096)),
        (tiny_mistral, {"sliding_window": None}, ()),
        (tiny_qwen2, {"use_sliding_window": False, "sliding_window": 32768, "max_window_layers": 0}, ()),
        (tiny_qwen3, {"use_sliding_window": True, "max_window_layers": 1}, (None, 4096)),
        (
            tiny_qwen3,
            {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]},
            (4096, None),
        ),
    ],
)
def test_sliding_windows_as_configs_spell_them(tmp_path, make, written, windows):
    path = save(make(), tmp_path) / "config.json"
    others = {
        name: value for name, value in json.loads(path.read_text()).items() if not re.search("window|layer_types", name)
    }
    path.write_text(json.dumps(others | written))
    assert tuple(prepare_model(Settings(model_path=str(tmp_path))).details.get("windows", ())) == windows


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_folder_saved_on_windows_under_home(folder, monkeypatch, encoding):
    expected = scores(folder)
    (folder / "chat_template.jinja").write_text("Sea\n{{ messages[0].content }}")
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    monkeypatch.setenv("HOME", str(folder.parent))
    assert scores("~/a model/") == expected
    tokenizer = load_tokenizer(str(folder))
    prompt = tokenizer.chat_template.render(Conversation(messages=[{"role": "user", "content": "€"}]))
    assert (prompt, tokenizer.encode("Sea", False, False).tokens, tokenizer.eos_token_id) == ("Sea\n€", (256,), EOS)


def test_eos_ids_and_sampling_defaults_come_from_the_generation_config(folder):
    edit_json(folder / "config.json", eos_token_id=None)
    edit_json(folder / "generation_config.json", eos_token_id=[47, 43], temperature=0.6, top_k=None)
    config = prepare_model(Settings(model_path=str(folder)))
    assert (config.eos_token_ids, config.sampling_defaults) == ((43, 47), {})
    assert prepare_model(Settings(model_path=str(folder), sampling_defaults="model")).sampling_defaults == {
        "temperature": 0.6
    }


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
@pytest.mark.parametrize(("stored", "served"), [("bfloat16", "bfloat16"), ("float16", "float32"), (None, "float32")])
def test_dtype_auto_never_rounds_the_checkpoint(folder, key, stored, served):
    edit_json(folder / "config.json", **{"dtype": None, key: stored})
    assert load(folder)._runner.device.dtype == served


def test_dummy_weights_need_no_checkpoint_and_repeat(folder):
    (folder / "model.safetensors").unlink()
    assert scores(folder, load_format="dummy") == scores(folder, load_format="dummy")
    with pytest.raises(FatalError, match=r"has no model\.safetensors"):
        load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "the architecture MambaForCausalLM is not supported"),
        ({"hidden_act": "relu"}, "hidden_act to 'relu'"),
        ({"rope_scaling": {"type": "longrope"}}, "rope_type to 'longrope'"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"hidden_size": None}, "has no 'hidden_size'"),
        ({"num_attention_heads": 0}, "makes no sense"),
        ({"num_key_value_heads": 4}, "whole groups"),
        ({"num_hidden_layers": 3}, "has no tensor layers.2.input_layernorm.weight"),
        ({"num_hidden_layers": 1}, "model.layers.1.* is not part of the model"),
        (
            {"intermediate_size": 99},
            r"gate_proj.weight in .* has shape \[100, 72\], but config.json implies \[99, 72\]",
        ),
    ],
)
def test_a_config_that_cannot_be_served_as_it_is_names_the_cause(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(FatalError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("name", "kept", "message"),
    [
        ("model.safetensors", -100, r"model.safetensors: it is cut off in model.norm.weight, after \d+ of \d+ bytes"),
        ("model.safetensors", 5000, "model.safetensors: it is cut off in lm_head.weight, after 5000 of"),
        ("model.safetensors", 100, "cannot read .*model.safetensors"),
        ("config.json", -100, "config.json is not valid JSON"),
    ],
)
def test_a_truncated_file_is_named_with_the_tensor_that_it_ends_in(folder, name, kept, message):
    (folder / name).write_bytes((folder / name).read_bytes()[:kept])
    with pytest.raises(FatalError, match=message):
        load(folder)


@pytest.mark.parametrize("make", [tiny_llama, tiny_gpt2])
def test_a_folder_without_a_tokenizer_is_refused(tmp_path, make):
    make().save_pretrained(tmp_path)
    with pytest.raises(FatalError, match="tokenizer"):
        load_tokenizer(str(tmp_path))


def test_limits_beyond_the_model_or_the_machine_are_refused(folder, monkeypatch):
    with pytest.raises(FatalError, match="257 is more than the model's 256 positions"):
        load(folder, context_length=257)
    monkeypatch.setattr(cpu, "free_memory", lambda: 64000)
    with pytest.raises(FatalError, match="100 tokens would fit"):
        load(folder)
