"""How a server is configured. launch_server has one flag per field."""

from typing import Literal

import msgspec


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """None means "derive it from the model and the machine"."""

    model_path: str
    served_model_name: str | None = None
    host: str = "127.0.0.1"
    port: int = 30000
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    kernels: str = "auto"
    threads: int | None = None
    context_length: int | None = None
    max_total_tokens: int | None = None
    max_running_requests: int = 256
    chunked_prefill_size: int = 512
    disable_radix_cache: bool = False
    sampling_defaults: Literal["openai", "model"] = "openai"
