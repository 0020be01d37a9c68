"""A tiny Llama whose weights come from a hash, so that they are the same everywhere.

Its logits lie close to 0, so a `logit_bias` decides what it writes. Ids 0 to 255 are the bytes themselves.
"""

import hashlib
import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

BOS, EOS = 256, 257
X, Y, Z = b"XYZ"
WIDTH, VOCABULARY, CONTEXT = 16, 1024, 32768  # `samebit bench` draws ids from 1000 on
NORM = "model.norm.weight"
TEMPLATE = (
    "{{ note }}{{ reasoning_effort }}{% for document in documents or [] %}{{ document.text }}{% endfor %}"
    "{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}"
    "{% for message in messages %}{{ message.role }}:{{ message.reasoning_content }}{{ message.tool_call_id }}"
    "{{ message.content }}{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %};{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def write_model(folder):
    folder.mkdir()
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": CONTEXT,
        "tie_word_embeddings": True,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<bos>", "eos_token": "<eos>"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1}))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer | {"chat_template": TEMPLATE}))
    _tokenizer().save(str(folder / "tokenizer.json"))
    save_file(_weights(), folder / "model.safetensors")
    return folder


def _weights():
    matrices = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    rows = {f"model.layers.0.{name}.weight": WIDTH for name in matrices} | {"model.embed_tokens.weight": VOCABULARY}
    norms = [NORM, "model.layers.0.input_layernorm.weight", "model.layers.0.post_attention_layernorm.weight"]
    weights = {name: np.ones(WIDTH, np.float32) for name in norms}
    for name, count in rows.items():
        noise = np.frombuffer(hashlib.shake_256(name.encode()).digest(count * WIDTH), np.int8)
        weights[name] = noise.reshape(count, WIDTH).astype(np.float32) / 4096
    return weights


def _tokenizer():
    visible, spare = [*range(33, 127), *range(161, 173), *range(174, 256)], iter(range(256, 512))
    tokenizer = Tokenizer(models.BPE({chr(byte if byte in visible else next(spare)): byte for byte in range(256)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<bos>", "<eos>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", BOS)])
    return tokenizer
