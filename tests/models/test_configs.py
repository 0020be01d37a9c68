"""config.json as people edit it, and its overrides."""

import json
import math
import random
import shutil

import pytest
import transformers

from samebit.base.errors import FatalError
from samebit.config.settings import Settings
from samebit.engine import prepare_model
from samebit.models import family_of
from samebit.models.config import model_config_of
from samebit.multihost.identity import difference, identity_of
from samebit.protocol.commands import UpdateFromDisk

from support.folders import TOKENS, edit_json, edit_tensors, scores
from support.models import carry_out, errors, load, reference_logprobs, run, save, tiny_gpt2, tiny_llama, trained

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 64}
PLAIN = {"rope_type": "default", "rope_theta": 1e6}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return save(tiny_llama(num_hidden_layers=1, rope_parameters=dict(PLAIN)), tmp_path_factory.mktemp("clean"))


@pytest.fixture
def folder(clean, tmp_path):
    return shutil.copytree(clean, tmp_path / "edited")


def config_of(folder, overrides=None, **settings):
    return prepare_model(Settings(model_path=str(folder), json_model_override_args=overrides or {}, **settings))


def gap_to_transformers(results, folder):
    return errors(results, reference_logprobs(transformers.AutoModelForCausalLM.from_pretrained(folder), TOKENS)).max()


def test_a_pasted_or_overriding_block_keeps_the_models_theta(clean, folder):
    edit_json(folder / "config.json", rope_parameters=PLAIN | YARN)
    expected = scores(folder)
    assert gap_to_transformers(expected, folder) < 1e-4 and expected != scores(clean)
    edit_json(folder / "config.json", rope_parameters=PLAIN, rope_scaling=YARN)
    assert scores(folder) == expected
    for block in "rope_scaling", "rope_parameters":
        assert scores(clean, json_model_override_args={block: YARN}) == expected


def test_a_block_pasted_above_its_null_counts(folder):
    text = (folder / "config.json").read_text().strip()[1:-1]
    (folder / "config.json").write_text(f'{{"rope_scaling": {json.dumps(YARN)}, {text}, "rope_scaling": null}}')
    assert family_of(config_of(folder)).rope.factor == 4
    (folder / "config.json").write_text(f'{{"max_position_embeddings": 1024, {text}}}')
    with pytest.raises(FatalError, match="sets max_position_embeddings twice, to 1024 and to 256"):
        config_of(folder)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_an_override_wins_over_every_home_in_the_file(folder, key):
    llama3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 2.0}
    edit_json(folder / "config.json", **{"rope_parameters": None, key: llama3 | {"rope_theta": 5e5}, ORIGINAL: 32})
    for overrides, expected in [
        ({"rope_scaling": YARN}, ("yarn", 5e5, 4, 64)),
        ({"rope_scaling": None}, ("default", 5e5, 1, 32)),
        ({"rope_parameters": PLAIN}, ("default", 1e6, 1, 32)),
        ({"rope_theta": 700}, ("llama3", 700, 8, 32)),
    ]:
        rope = family_of(config_of(folder, overrides)).rope
        assert (rope.rope_type, rope.rope_theta, rope.factor, getattr(rope, ORIGINAL)) == expected
    assert config_of(folder, {"torch_dtype": "bfloat16"}).dtype == "bfloat16"


def test_attn_factor_multiplies_yarns_scale(folder):
    edit_json(folder / "config.json", rope_scaling=YARN | {"attn_factor": 0.8})
    results = scores(folder)
    scale = {"attention_factor": 0.8 * (1 + 0.1 * math.log(4))}
    edit_json(folder / "config.json", rope_scaling=None, rope_parameters=PLAIN | YARN | scale)
    assert gap_to_transformers(results, folder) < 1e-4


def test_the_original_length_at_the_top_wins_as_in_transformers(folder):
    edit_json(folder / "config.json", rope_parameters=PLAIN | YARN, **{ORIGINAL: 16})
    assert gap_to_transformers(scores(folder), folder) < 1e-4


@pytest.mark.parametrize("key", ["hidden_size", "num_attention_heads", "max_position_embeddings", "rms_norm_eps"])
def test_a_number_in_quotes_is_read_and_named(folder, caplog, key):
    expected, value = config_of(folder), json.loads((folder / "config.json").read_text())[key]
    edit_json(folder / "config.json", **{key: str(value)})
    assert config_of(folder) == expected and f"has {key} in quotes" in caplog.text
    edit_json(folder / "config.json", **{key: "32k"})
    with pytest.raises(FatalError, match=f"sets {key} to '32k'"):
        config_of(folder)


REFUSED = [
    ({"rope_scaling": {"factor": 4.0}}, "factor to 4.0, which is not supported with rope_type 'default'"),
    ({"rope_scaling": {"type": "linear"}}, "no 'factor'"),
    ({"rope_scaling": {"type": "dynamic", "alpha": 1000}}, "alpha"),
    ({"rope_scaling": YARN | {"type": "linear"}}, "rope_scaling.rope_type to 'yarn' and rope_scaling.type to 'linear'"),
    ({"rope_scaling": YARN | {"extrapolation_factor": 0.5}}, "extrapolation_factor"),
    ({"rope_scaling": YARN | {"factor": 0}}, "factor to 0"),
    ({"rope_scaling": YARN | {"factor": math.nan}}, "factor to nan"),
    ({"rope_scaling": YARN | {"attn_factor": 2, "attention_factor": 2}}, "attention_factor and attn_factor"),
    ({"rope_scaling": "yarn"}, "rope_scaling to 'yarn'"),
    ({"rope_scaling": YARN, "rope_parameters": YARN | {"factor": 2}}, "rope_parameters.factor .* rope_scaling.factor"),
    ({"rope_theta": 500, "rope_parameters": PLAIN}, "rope_theta to 500 and rope_parameters.rope_theta"),
    ({"rope_parameters": {"full_attention": PLAIN}}, "full_attention"),
    ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ({"is_causal": False}, "is_causal"),
    ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
    ({"residual_multiplier": 0.22}, "residual_multiplier"),
    ({"rope_interleaved": True}, "rope_interleaved"),
    ({"model_type": "falcon"}, "model_type: the architecture falcon"),
    ({"model_type": "granite"}, "architectures to LlamaForCausalLM and model_type to granite"),
    ({"model_type": "qwen3"}, "architectures to LlamaForCausalLM and model_type to qwen3"),
    ({"tie_word_embeddings": "no"}, "tie_word_embeddings"),
    ({"eos_token_id": "</s>"}, "eos_token_id"),
]


@pytest.mark.parametrize(("changes", "message"), REFUSED, ids=[message[:30] for _, message in REFUSED])
def test_a_key_that_cannot_be_used_is_refused_by_name(folder, changes, message):
    with pytest.raises(FatalError, match=f"config.json, with its overrides, .*{message}"):
        config_of(folder, changes)
    edit_json(folder / "config.json", **changes)
    with pytest.raises(FatalError, match=f"config.json .*{message}"):
        config_of(folder)


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"sliding_window": 9}, "sets sliding_window, but"),
        ({"dual_chunk_attention_config": {"chunk_size": 9}}, "sets dual_chunk_attention_config, but"),
        ({"torch_dtype": "bfloat16"}, "dtype to float32 and torch_dtype to bfloat16"),
    ],
)
def test_a_key_that_transformers_passes_over_is_named(folder, caplog, changes, warning):
    expected = config_of(folder)
    assert not caplog.text
    edit_json(folder / "config.json", **changes)
    assert config_of(folder) == expected and warning in caplog.text


def test_a_misspelt_override_is_refused_and_an_idle_one_named(clean, caplog):
    with pytest.raises(FatalError, match=r"'rope_scalling'.*did you mean rope_scaling"):
        config_of(clean, {"rope_scalling": YARN})
    assert config_of(clean, {"use_cache": False}) == config_of(clean) and "use_cache has no effect" in caplog.text


def test_gpt2_takes_the_usual_names_of_its_keys(tmp_path):
    assert config_of(save(tiny_gpt2(), tmp_path), {"max_position_embeddings": 99}).max_positions == 99
    edit_json(tmp_path / "config.json", max_position_embeddings=99)
    with pytest.raises(FatalError, match="n_positions to 256 and max_position_embeddings to 99"):
        config_of(tmp_path)


def test_an_update_from_disk_gets_the_servers_overrides(clean, tmp_path):
    overrides = {"json_model_override_args": {"rope_scaling": YARN}}
    scheduler, new = load(clean, **overrides), trained(clean, tmp_path / "new", 1)
    assert carry_out(scheduler, UpdateFromDisk(str(new))).ok
    assert run(scheduler, TOKENS, prompt_logprobs=3)[0] == scores(new, **overrides)
    edit_json(new / "config.json", rope_parameters=PLAIN | YARN)
    assert carry_out(scheduler, UpdateFromDisk(str(new))).ok
    edit_json(new / "config.json", rope_parameters=PLAIN | {"rope_theta": 500})
    assert "describes another model" in carry_out(scheduler, UpdateFromDisk(str(new))).message


def test_roles_agree_on_what_their_overrides_come_to(clean, folder):
    def identity(path, **given):
        settings = Settings(model_path=str(path), served_model_name="tiny", **given)
        return identity_of(settings, prepare_model(settings))

    edit_json(folder / "config.json", rope_scaling=YARN)
    own = identity(clean, json_model_override_args={"rope_scaling": YARN}, tokenizer_path=str(folder))
    assert difference(own, identity(folder, revision="main")) == ""
    assert "model's rope" in difference(own, identity(clean))
    assert "revision is v2" in difference(own, identity(folder, revision="v2"))


SCALINGS = [{}, {"rope_type": "linear", "factor": 2.0}, YARN, YARN | {"beta_fast": 8.0, "truncate": False}]
SCALINGS += [{"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 64}]


def written_otherwise(config, choose):
    """The same model, as another version of transformers or a person would write it. transformers reads each."""
    config, block = dict(config), dict(config["rope_parameters"])
    for key in "rope_theta", ORIGINAL:
        if key in block and (home := choose(["block", "top", "both"])) != "block":
            config[key] = block[key] if home == "both" else block.pop(key)
    if block["rope_type"] == "default" and "rope_theta" not in block:
        block = choose([None, block])
    else:
        kind = block.pop("rope_type")
        block |= dict.fromkeys(choose([["type"], ["rope_type"], ["type", "rope_type"]]), kind)
    del config["rope_parameters"]
    config |= dict.fromkeys(choose([["rope_scaling"], ["rope_parameters"], ["rope_scaling", "rope_parameters"]]), block)
    dtype = config.pop("dtype")
    config |= dict.fromkeys(choose([["dtype"], ["torch_dtype"], ["dtype", "torch_dtype"]]), dtype)
    for key in "architectures", "hidden_act", "rms_norm_eps", "attention_bias", "mlp_bias", "layer_types":
        if choose([False, True]):
            config.pop(key, None)
    return config | choose([{}, {"pretraining_tp": 1, "_name_or_path": "/runs/7", "unsloth_version": "1"}])


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 100))])
def test_any_spelling_of_a_folder_is_the_model_that_transformers_loads(tmp_path, seed):
    choose = random.Random(seed).choice
    family, tied = choose(["llama", "mistral", "ministral", "qwen2", "qwen3"]), choose([False, True])
    options = {"rope_parameters": PLAIN | choose(SCALINGS), "tie_word_embeddings": tied, "num_hidden_layers": 1}
    if family != "llama" and choose([False, True]):
        options |= {"sliding_window": 37} | (
            {"use_sliding_window": True, "max_window_layers": 0} if "qwen" in family else {}
        )
    model = tiny_llama(family, **options)
    expected = scores(clean := save(model, tmp_path / "clean"))

    folder = save(model, tmp_path / "other", max_shard_size=choose(["50KB", "1GB", "1GB"]))
    config = written_otherwise(json.loads((clean / "config.json").read_text()), choose)
    (folder / "config.json").write_text(json.dumps(config))
    is_whole = (folder / "model.safetensors").exists()
    if is_whole:
        extra = choose([{}, {"v_head.summary.weight": model.lm_head.weight[:1].detach().clone()}])
        bare = choose(["", "model."]) if tied else ""
        edit_tensors(folder, lambda tensors: {name.removeprefix(bare): one for name, one in tensors.items()} | extra)
    assert scores(folder) == expected
    assert gap_to_transformers(expected, folder) < 1e-4

    # transformers reads none of these: a wrapper's names, and some keys moved from the file to the overrides.
    if is_whole:
        prefix = choose(["module.", "_orig_mod.", "base_model.model.", "pretrained_model."])
        edit_tensors(folder, lambda tensors: {prefix + name: one for name, one in tensors.items()})
    moved = {key: config.pop(key) for key in sorted(config) if key.startswith(("rope", "num_")) and choose([0, 1])}
    (folder / "config.json").write_text(json.dumps(config))
    assert scores(folder, json_model_override_args=moved) == expected


@pytest.mark.parametrize(
    ("extra", "key"),
    [
        ({"scale_emb": 12}, "scale_emb"),
        ({"rope_scaling": {"type": "default", "low_freq_factor": 2}}, "low_freq_factor"),
    ],
)
def test_a_leftover_that_transformers_ignores_is_named_in_a_warning(extra, key, caplog):
    sizes = ["vocab_size", "num_hidden_layers", "hidden_size", "intermediate_size"]
    clean = {"model_type": "llama", "num_attention_heads": 2} | dict.fromkeys(sizes, 8)
    assert model_config_of(clean | extra) == model_config_of(clean) and key in caplog.text
