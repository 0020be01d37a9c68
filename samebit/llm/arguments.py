"""vLLM's engine arguments, and what they come to in samebit's settings."""

import os
from dataclasses import KW_ONLY, dataclass
from typing import Any

import msgspec

from samebit.base.generation import LogprobsMode
from samebit.base.nulls import without_nulls
from samebit.config.settings import DTYPE_ALIASES, Settings
from samebit.protocol.weight_versions import checked_version

_SETTING_OF = {
    "max_model_len": "context_length",
    "max_num_seqs": "max_running_requests",
    "max_num_batched_tokens": "chunked_prefill_size",
    "gpu_memory_utilization": "mem_fraction_static",
    "enforce_eager": "disable_cuda_graph",
    "tensor_parallel_size": "tp_size",
    **{
        name: name
        for name in (
            "load_format",
            "chat_template",
            "device",
            "kernels",
            "threads",
            "max_total_tokens",
            "max_logprobs",
            "disable_speculation",
            "trust_remote_code",
            "watchdog_timeout",
        )
    },
}
_NEUTRAL = {
    **dict.fromkeys(["pipeline_parallel_size", "data_parallel_size"], 1),
    **dict.fromkeys(["tokenizer_mode", "kv_cache_dtype"], "auto"),
    **dict.fromkeys(["skip_tokenizer_init", "enable_lora", "quantization", "download_dir"], False),
    "revision": "main",
}
_MODES: dict[str, LogprobsMode] = {"raw_logprobs": "raw", "processed_logprobs": "processed"}
_MODES |= {"raw": "raw", "tempered": "tempered", "processed": "processed"}
_DTYPES = {name: name for name in ("auto", "bfloat16", "float16", "float32")} | DTYPE_ALIASES


@dataclass
class AsyncEngineArgs:
    """The engine's arguments, under vLLM's names.

    `LLM` takes the same arguments. None leaves a value to the model and the machine.
    """

    model: str | os.PathLike[str]
    _: KW_ONLY
    dtype: Any = "auto"
    load_format: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float | None = None
    enforce_eager: bool | None = None
    tensor_parallel_size: int = 1
    enable_prefix_caching: bool | None = None
    seed: int | None = None  # for the requests that have none: they get theirs from it, in the order of the calls
    logprobs_mode: str = "raw_logprobs"  # for the requests that set none
    generation_config: str = "vllm"  # "auto": a call without SamplingParams takes the model's
    chat_template: str | os.PathLike[str] | None = None
    # As the launch_server flags of these names.
    device: str = "auto"
    kernels: str = "auto"
    threads: int | None = None
    max_total_tokens: int | None = None
    max_logprobs: int | None = None
    disable_speculation: bool = False
    trust_remote_code: bool = False
    watchdog_timeout: float | None = None
    weight_version: str | int = "default"
    # Refused unless they ask for nothing.
    tokenizer: str | None = None
    pipeline_parallel_size: int = 1
    quantization: str | None = None
    revision: str | None = None
    data_parallel_size: int = 1
    tokenizer_mode: str = "auto"
    kv_cache_dtype: str = "auto"
    skip_tokenizer_init: bool = False
    enable_lora: bool = False
    download_dir: str | None = None
    # Accepted so that a script for vLLM runs as it is. None of them has a bearing on samebit.
    swap_space: float | None = None
    enable_chunked_prefill: bool | None = None
    distributed_executor_backend: str | None = None
    disable_custom_all_reduce: bool = False
    enable_sleep_mode: bool = False
    served_model_name: str | list[str] | None = None
    disable_log_stats: bool = False
    enable_log_requests: bool = False
    scheduling_policy: str = "priority"


def to_settings(arguments: AsyncEngineArgs) -> Settings:
    model = os.fspath(arguments.model)
    for name, value in (_NEUTRAL | {"tokenizer": model}).items():
        if getattr(arguments, name) not in (None, value):
            raise ValueError(f"{name}={getattr(arguments, name)!r} is not supported")
    settings = without_nulls({setting: getattr(arguments, name) for name, setting in _SETTING_OF.items()}) | {
        "model_path": model,
        "weight_version": checked_version(arguments.weight_version),
        "dtype": _one_of(_DTYPES, "dtype", str(arguments.dtype).removeprefix("torch.")),
        "disable_radix_cache": arguments.enable_prefix_caching is False,
        "sampling_defaults": _one_of(
            {"vllm": "openai", "auto": "model"}, "generation_config", arguments.generation_config
        ),
    }
    try:
        return msgspec.convert(msgspec.to_builtins(settings, enc_hook=_plain), Settings, strict=False)
    except msgspec.ValidationError as error:
        message = str(error)
        for name, setting in _SETTING_OF.items():
            message = message.replace(f"$.{setting}", name)
        raise ValueError(message) from None


def default_logprobs_mode(arguments: AsyncEngineArgs) -> LogprobsMode:
    mode: LogprobsMode = _one_of(_MODES, "logprobs_mode", arguments.logprobs_mode)
    return mode


def _one_of(meanings: dict[str, Any], name: str, value: str) -> Any:
    if value not in meanings:
        raise ValueError(f"{name} must be one of {', '.join(meanings)}, not {value!r}")
    return meanings[value]


def _plain(value: object) -> str:
    """A path, or a number of NumPy's, which the conversion then reads."""
    return str(value)
