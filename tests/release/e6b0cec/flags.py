"""Each setting, with a value that is not its default wherever a CPU can serve one at little cost."""

LIMITS = {
    "max_body_bytes": 5000,
    "max_json_depth": 12,
    "max_prompts": 2,
    "max_text_length": 100,
    "max_choices": 3,
    "max_logprobs": 5,
    "max_response_entries": 1000,
    "max_stop_strings": 2,
    "max_stop_length": 6,
    "max_list_items": 3,
    "max_grammar_bytes": 500,
}
SETTINGS = LIMITS | {
    "model_path": "model",
    "served_model_name": "tuned",
    "weight_version": "step-7",
    "load_format": "dummy",
    "context_length": 512,
    "trust_remote_code": False,  # True makes the server import torch
    "device": "cpu",
    "dtype": "bfloat16",
    "kernels": "portable",
    "threads": 1,
    "tp_size": 1,
    "max_total_tokens": 1024,
    "mem_fraction_static": 0.5,
    "max_running_requests": 1,
    "chunked_prefill_size": 16,
    "disable_radix_cache": True,
    "disable_speculation": True,
    "disable_cuda_graph": True,
    "disable_overlap_schedule": True,
    "sampling_defaults": "model",
    "chat_template": "{{ messages[0].content }}<think>",
    "tool_call_parser": "hermes",
    "reasoning_parser": "think",
    "incremental_streaming_output": True,
    "host": "127.0.0.1",
    "port": 0,
    "log_level": "info",
    "log_format": "json",
    "max_queued_requests": 1,
    "max_queued_bytes": 100000,
    "client_timeout": 100.5,
    "drain_timeout": 1.5,
    "weight_update_timeout": 101.5,
    "watchdog_timeout": 102.5,
    "peer_timeout": 103.5,
}


def flag(setting):
    return "--" + setting.replace("_", "-")


def flags_for(settings):
    given = {flag(name): value for name, value in settings.items() if value is not False}
    return [name if value is True else f"{name}={value}" for name, value in given.items()]
