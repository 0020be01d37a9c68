"""Options of vLLM and SGLang that samebit has no setting for. A launch line and `LLM(...)` take the same ones."""

from collections.abc import Iterable
from typing import NamedTuple

WAYS_TO_SEND_WEIGHTS = (
    "Use samebit.integrations.trl.use_samebit with TRL, or samebit.training.send_weights with any torch trainer, "
    "or give /update_weights the weight_dir of a saved checkpoint"
)


class Foreign(NamedTuple):
    """An option that is accepted with a note, unless it asks for something that samebit does not do."""

    reason: str
    accepted: tuple[str, ...] | None = None  # as values are spelled in lower case; None for any

    def accepts(self, value: object) -> bool:
        return self.accepted is None or str(value).lower() in self.accepted


def _all(names: str, reason: str, *accepted: str) -> dict[str, Foreign]:
    return dict.fromkeys(names.split(), Foreign(reason, accepted or None))


FOREIGN = {
    **_all(
        """enable_deterministic_inference enable_auto_tool_choice enable_prefix_caching enable_chunked_prefill
        enable_mixed_chunk enable_metrics enable_cache_report enable_prompt_tokens_details enable_priority_scheduling
        enable_request_id_headers enable_sleep_mode enable_memory_saver enable_weights_cpu_backup async_scheduling
        enable_scale_out""",
        "it is always on",
    ),
    **_all("enable_reasoning", "thoughts are parsed if the chat template has them, or with --reasoning-parser"),
    **_all("scheduling_policy schedule_policy", "a request's priority always counts, lower first"),
    **_all("seed random_seed", "a request without a seed gets a random one, which its reply reports"),
    **_all(
        """disable_log_stats disable_log_requests enable_log_requests log_requests log_level_http uvicorn_log_level
        disable_uvicorn_access_log decode_log_interval show_time_cost use_tqdm_on_load""",
        "--log-level decides what is logged",
    ),
    **_all(
        """model_impl attention_backend sampling_backend grammar_backend guided_decoding_backend compilation_config
        enable_torch_compile disable_cascade_attn cuda_graph_max_bs cuda_graph_bs max_seq_len_to_capture
        skip_server_warmup chat_template_content_format""",
        "samebit has one way to do this",
    ),
    **_all(
        "block_size page_size swap_space schedule_conservativeness max_prefill_tokens num_scheduler_steps",
        "samebit sizes its pages and its steps itself",
    ),
    **_all(
        "distributed_executor_backend disable_custom_all_reduce enable_p2p_check dist_init_addr nccl_port",
        "samebit starts and joins its ranks itself",
    ),
    **_all("limit_mm_per_prompt mm_processor_cache_gb disable_mm_preprocessor_cache", "samebit takes only text"),
    **_all(
        "lora_backend lora_eviction_policy max_lora_chunk_size enable_lora_overlap_loading fully_sharded_loras",
        "samebit has one way to run adapters",
    ),
    **_all("lora_dtype", "adapters have the model's dtype", "auto"),
    **_all("load_balance_method", "replicas are chosen by their cached prefixes and their load"),
    **_all("disaggregation_transfer_backend disaggregation_bootstrap_port", "pages travel by --ring-listen"),
    **_all("pipeline_parallel_size pp_size pp nnodes", "a model is split only by --tp-size, on one host", "1"),
    **_all("node_rank base_gpu_id", "choose the GPUs with CUDA_VISIBLE_DEVICES", "0"),
    **_all("ep_size ep enable_expert_parallel", "samebit has no models with experts", "1", "false"),
    **_all("quantization", "samebit does not quantize", "false", "none"),
    **_all("kv_cache_dtype", "the KV pool has the model's dtype", "auto"),
    **_all("cpu_offload_gb", "the weights stay on the device", "0", "0.0"),
    **_all("task runner", "samebit only generates and scores", "auto", "generate"),
    **_all("tokenizer_mode config_format", "samebit reads transformers' files", "auto", "hf"),
    **_all("skip_tokenizer_init", "the tokenizer is always loaded, and a prompt may still be token ids", "false"),
    **_all("tokenizer_revision", "--revision covers the model's tokenizer, and another can be a folder", "main"),
    **_all("download_dir", "HF_HUB_CACHE says where downloads go", "false"),
    **_all("override_generation_config preferred_sampling_params", "send sampling fields with each request", "{}"),
    **_all("speculative_config speculative_algorithm", "samebit guesses from repeats, with no draft model", "none"),
    **_all("weight_transfer_config", f"samebit has none of vLLM's transfer back ends. {WAYS_TO_SEND_WEIGHTS}", "none"),
    **_all("worker_extension_cls", "samebit has its own calls for updating weights", ""),
}


def notes_on(given: Iterable[tuple[str, str, object]]) -> list[str]:
    """For each option's name, its spelling in a message, and its value. Raises ValueError for one that is refused."""
    notes = []
    for name, spelled, value in given:
        if not FOREIGN[name].accepts(value):
            raise ValueError(f"{spelled} is not supported: {FOREIGN[name].reason}")
        notes.append(f"{spelled} has no effect: {FOREIGN[name].reason}")
    return notes
