"""How a server is configured. launch_server has one flag per field."""

from typing import Annotated, Any, Literal

import msgspec

from samebit.base.generation import LogprobsMode
from samebit.config.limits import Limits

Role = Literal["tokenizer-manager", "scheduler", "detokenizer"]
ReplicaMode = Literal["mixed", "prefill", "decode"]
DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_CallParser = Literal[
    "auto", "hermes", "llama3", "mistral", "deepseekv3", "deepseekv31", "granite", "phi4_mini_json",
    "qwen3_coder", "glm45", "glm47", "olmo3", "harmony", "none",
]  # fmt: skip
_Count = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]


class Settings(Limits, frozen=True, kw_only=True):
    """All of a server's settings. None means "derive it from the model and the machine"."""

    model_path: str
    revision: str | None = None
    tokenizer_path: str | None = None
    json_model_override_args: dict[str, Any] = msgspec.field(default_factory=dict)  # over config.json
    served_model_name: str | None = None
    weight_version: str = "default"
    host: str = "127.0.0.1"
    port: int = 30000
    role: Role | Literal["all", "replica"] = "all"
    disaggregation_mode: ReplicaMode = "mixed"
    ring_listen: str | None = None
    ring_next: str | None = None
    log_level: Literal["info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    kernels: str = "auto"
    threads: Annotated[int, msgspec.Meta(gt=0, le=1024)] | None = None
    tp_size: Annotated[int, msgspec.Meta(gt=0, le=64)] = 1
    dp_size: Annotated[int, msgspec.Meta(gt=0, le=256)] = 1
    context_length: _Count | None = None
    max_total_tokens: _Count | None = None
    max_mamba_cache_size: _Count | None = None
    mem_fraction_static: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.9
    max_running_requests: _Count = 256
    chunked_prefill_size: _Count | None = None
    disable_radix_cache: bool = False
    disable_speculation: bool = False
    disable_cuda_graph: bool = False
    disable_overlap_schedule: bool = False
    sampling_defaults: Literal["openai", "model"] = "openai"
    chat_template: str | None = None  # a file, or the template itself
    tool_call_parser: _CallParser = "auto"
    reasoning_parser: Literal["auto", "think", "harmony", "none"] = "auto"
    stop_in_reasoning: bool = True
    incremental_streaming_output: bool = False
    logprobs_mode: LogprobsMode | None = None  # for requests that set none. None leaves it to the route
    return_sampling_mask: bool = False
    enable_return_routed_experts: bool = False
    enable_lora: bool = False
    lora_paths: dict[str, str] = msgspec.field(default_factory=dict)  # by name: the adapters to load at the start
    lora_target_modules: tuple[str, ...] = ()  # all, if there are none
    max_lora_rank: Annotated[int, msgspec.Meta(gt=0, le=1024)] | None = None
    max_loras: Annotated[int, msgspec.Meta(gt=0, le=1024)] = 8  # slots on the device
    max_cpu_loras: _Count = 256  # names in use
    load_lora_inplace: bool = False  # for the loads that do not say
    default_adapter: str | None = None  # of `lora_paths`, for requests that name none. Set if model_path is an adapter
    enable_memory_saver: bool = False  # only reported, since memory can always be released
    trust_remote_code: bool = False
    max_queued_requests: int = 4096
    max_queued_bytes: int = 256 << 20
    client_timeout: float = 300  # seconds, like the next four
    drain_timeout: float = 25
    weight_update_timeout: float = 300
    peer_timeout: float = 10
    watchdog_timeout: Annotated[float, msgspec.Meta(ge=1)] = 60

    @property
    def ranks_on_host(self) -> int:
        """The processes that share its cores and its memory."""
        return self.tp_size * self.dp_size

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model_path
