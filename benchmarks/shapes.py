"""The shapes that the benchmarks and tests use: some that `samebit bench` names, and further ones."""

from pathlib import Path
from typing import Any

from samebit.cli.bench import shapes as named
from samebit.config.model_config import ModelConfig

_COMMON = {"dtype": "bfloat16", "head_dim": 128, "num_key_value_heads": 8}
SHAPES = {name: named.SHAPES[name] for name in ("Qwen3-0.6B", "Llama-3.1-8B")}
# Between them, these launch the kernels that the two above do not. The tests use a few layers of each.
OTHER_SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3-30B-A3B": _COMMON
    | {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 768, "norm_topk_prob": True},
    "gpt-oss-20b": _COMMON
    | {"model_type": "gpt_oss", "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880}
    | {"num_attention_heads": 64, "head_dim": 64, "num_local_experts": 32, "num_experts_per_tok": 4},
    "GLM-4.5-Air": _COMMON
    | {"model_type": "glm4_moe", "vocab_size": 151552, "hidden_size": 4096, "intermediate_size": 10944}
    | {"num_attention_heads": 96, "attention_bias": True, "partial_rotary_factor": 0.5}
    | {"n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408},
    "Gemma-2-9B": _COMMON
    | {"model_type": "gemma2", "vocab_size": 256000, "hidden_size": 3584, "intermediate_size": 14336}
    | {"num_attention_heads": 16, "head_dim": 256, "sliding_window": 4096},
    "Gemma-3-4B": _COMMON
    | {"model_type": "gemma3_text", "vocab_size": 262208, "hidden_size": 2560, "intermediate_size": 10240}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 1024}
    | {"sliding_window_pattern": 2},  # six, in the whole model
}
HYBRID_SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": _COMMON
    | {"model_type": "qwen3_5_text", "vocab_size": 248320, "num_hidden_layers": 24, "hidden_size": 1024}
    | {"intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 16, "max_position_embeddings": 262144}
    | {"rope_theta": 1e7, "tie_word_embeddings": True},
}
# Changes to a real shape that make it small enough for the interpreter.
TINY = {"vocab_size": 1100, "num_hidden_layers": 2, "hidden_size": 48, "intermediate_size": 60, "head_dim": 16}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def matrices(config: ModelConfig) -> dict[str, tuple[int, int]]:
    """Outputs and inputs."""
    hidden, attended = config.hidden_size, config.heads * config.head_size
    return {
        "qkv": (attended + 2 * config.kv_heads * config.head_size, hidden),
        "out": (hidden, attended),
        "gate_up": (2 * config.mlp_size, hidden),
        "down": (hidden, config.mlp_size),
        "head": (config.vocab_size, hidden),
    }


def write_shape(name: str, folder: Path, **overrides: Any) -> Path:
    """A folder for `--load-format dummy`."""
    return named.write_model((SHAPES | OTHER_SHAPES | HYBRID_SHAPES)[name] | overrides, folder)
