"""vLLM's engine arguments, and what they come to in samebit's settings."""

import dataclasses
import functools
import logging
import os
import typing
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

import msgspec

from samebit.base.generation import LogprobsMode, WrittenLogprobsMode, logprobs_mode
from samebit.base.nulls import without_nulls
from samebit.base.spelling import nearest
from samebit.config.config_json import BadConfig, parse_object
from samebit.config.foreign_options import FOREIGN, notes_on
from samebit.config.lora_options import OTHER_NAMES, named_paths, target_modules
from samebit.config.settings import DTYPE_ALIASES, Settings
from samebit.protocol.weight_versions import checked_version

_SETTING_OF = {
    "max_model_len": "context_length",
    "max_num_seqs": "max_running_requests",
    "max_num_batched_tokens": "chunked_prefill_size",
    "gpu_memory_utilization": "mem_fraction_static",
    "enforce_eager": "disable_cuda_graph",
    "tensor_parallel_size": "tp_size",
    "data_parallel_size": "dp_size",
    "tokenizer": "tokenizer_path",
    "hf_overrides": "json_model_override_args",
    **{
        name: name
        for name in (
            "revision",
            "load_format",
            "chat_template",
            "device",
            "kernels",
            "threads",
            "max_total_tokens",
            "max_mamba_cache_size",
            "max_logprobs",
            "disable_speculation",
            "enable_return_routed_experts",
            "return_sampling_mask",
            "max_lora_rank",
            "max_loras",
            "max_cpu_loras",
            "trust_remote_code",
            "watchdog_timeout",
        )
    },
}
# SGLang's names, which are the settings' own.
_ALIASES = {setting: name for name, setting in _SETTING_OF.items()} | {
    "random_seed": "seed",
    "dp": "data_parallel_size",
}
_ALIASES |= {other: name for name, others in OTHER_NAMES.items() for other in others}
_OWN = {"seed", "logprobs_mode", "enable_prefix_caching"}  # foreign to a launch line alone
_ROPE_ARGUMENTS = "rope_scaling", "rope_theta"  # older vLLM's way to override these keys
_MODES = {written: logprobs_mode(written) for written in typing.get_args(WrittenLogprobsMode)}
_DTYPES = {name: name for name in ("auto", "bfloat16", "float16", "float32")} | DTYPE_ALIASES
_Class = TypeVar("_Class", bound=type[Any])
_log = logging.getLogger(__name__)


def _with_foreign_arguments(cls: _Class) -> _Class:
    """Lets a dataclass take the arguments of vLLM and SGLang that are none of its fields."""
    initialize, fields = cls.__init__, {field.name for field in dataclasses.fields(cls)}

    @functools.wraps(initialize)
    def with_foreign(self: object, *positional: object, **given: Any) -> None:
        own: dict[str, Any] = {}
        for name, value in given.items():
            if (meant := _ALIASES.get(name, name)) in own:
                raise TypeError(f"{meant} is given twice, under two of its names")
            if meant in fields:
                own[meant] = value
            elif name in FOREIGN:
                _note({name: value})
            elif name not in _ROPE_ARGUMENTS:
                hint = f"; did you mean {close}?" if (close := nearest(name, fields)) else ""
                raise TypeError(f"samebit has no engine argument {name}{hint}")
        if rope := without_nulls({name: given.get(name) for name in _ROPE_ARGUMENTS}):
            own["hf_overrides"] = _overrides(own.get("hf_overrides")) | rope
        initialize(self, *positional, **own)

    cls.__init__ = with_foreign
    return cls


@_with_foreign_arguments
@dataclass
class AsyncEngineArgs:
    """The engine's arguments, under vLLM's names.

    `LLM` takes the same arguments. None leaves a value to the model and the machine.
    """

    model: str | os.PathLike[str]
    _: KW_ONLY
    tokenizer: str | os.PathLike[str] | None = None
    revision: str | None = None
    hf_overrides: dict[str, Any] | str | None = None  # keys that replace config.json's
    dtype: Any = "auto"
    load_format: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float | None = None
    enforce_eager: bool | None = None
    tensor_parallel_size: int = 1
    data_parallel_size: int = 1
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
    max_mamba_cache_size: int | None = None
    max_logprobs: int | None = None
    disable_speculation: bool = False
    enable_return_routed_experts: bool = False
    return_sampling_mask: bool = False
    trust_remote_code: bool = False
    enable_lora: bool = False
    lora_paths: Mapping[str, Any] | Sequence[Any] | None = None
    lora_target_modules: Sequence[str] | None = None
    max_lora_rank: int | None = None
    max_loras: int | None = None
    max_cpu_loras: int | None = None
    watchdog_timeout: float | None = None
    weight_version: str | int = "default"
    # Refused unless they ask for nothing.
    pipeline_parallel_size: int = 1
    quantization: str | None = None
    tokenizer_mode: str = "auto"
    kv_cache_dtype: str = "auto"
    skip_tokenizer_init: bool = False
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
    foreign = [field for field in dataclasses.fields(arguments) if field.name in FOREIGN.keys() - _OWN]
    _note({one.name: value for one in foreign if (value := getattr(arguments, one.name)) != one.default})
    settings = without_nulls({setting: getattr(arguments, name) for name, setting in _SETTING_OF.items()}) | {
        "model_path": os.fspath(arguments.model),
        "json_model_override_args": _overrides(arguments.hf_overrides),
        "weight_version": checked_version(arguments.weight_version),
        "dtype": _one_of(_DTYPES, "dtype", str(arguments.dtype).removeprefix("torch.")),
        "disable_radix_cache": arguments.enable_prefix_caching is False,
        "enable_lora": arguments.enable_lora or bool(arguments.lora_paths),
        "lora_paths": named_paths(arguments.lora_paths or ()),
        "lora_target_modules": target_modules(arguments.lora_target_modules or ()),
        "sampling_defaults": _one_of(
            {"vllm": "openai", "auto": "model"}, "generation_config", arguments.generation_config
        ),
    }
    if arguments.max_model_len == -1:  # vLLM's word for the longest there is
        del settings["context_length"]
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


def _note(foreign: dict[str, Any]) -> None:
    for note in notes_on((name, f"{name}={value!r}", value) for name, value in without_nulls(foreign).items()):
        _log.warning("%s", note)


def _overrides(given: object) -> dict[str, Any]:
    if not isinstance(given, dict | str | None):
        raise ValueError(f"hf_overrides must be a dict of config.json's keys, not a {type(given).__name__}")
    try:
        return parse_object(given) if isinstance(given, str) else given or {}
    except BadConfig as error:
        raise ValueError(f"hf_overrides {error}") from None


def _one_of(meanings: dict[str, Any], name: str, value: str) -> Any:
    if value not in meanings:
        raise ValueError(f"{name} must be one of {', '.join(meanings)}, not {value!r}")
    return meanings[value]


def _plain(value: object) -> str:
    """A path, or a number of NumPy's, which the conversion then reads."""
    return str(value)
