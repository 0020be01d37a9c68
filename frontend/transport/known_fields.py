"""The request fields of OpenAI, vLLM and SGLang. A route honours those in its own struct; this decides the rest."""

from collections.abc import Sequence

HARMLESS = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    | {"session_id", "conversation_id", "routing_key", "routed_dp_rank", "custom_labels", "external_trace_header"}
    | {"stream_interval", "return_weight_versions", "watermarking"}
    | {"model", "rid", "request_id", "log_metrics", "no_logs", "spaces_between_special_tokens", "stream_reasoning"}
    | {"output_kind", "detokenize", "flat_logprobs", "skip_clone", "skip_reading_prefix_cache"}
    | {"output_text_buffer_length", "return_flat_raw_sampling_mask_b64", "return_flat_raw_top_logprobs_b64"}
)
"""They have no bearing on tokens or logprobs."""


def _fields(names: str, *neutral: object) -> dict[str, Sequence[object]]:
    return dict.fromkeys(names.split(), neutral)


NEUTRAL = {
    # Prompts and chat
    **_fields("prompt text messages input_ids token_ids prompt_token_ids prompt_embeds input_embeds chat_template"),
    **_fields("truncate_prompt_tokens add_special_tokens add_generation_prompt reasoning_effort verbosity"),
    **_fields("enable_thinking truncation_side thinking task max_thinking_tokens moderation token_offsets"),
    **_fields("reasoning_ended reasoning_parser_kwargs parse_context"),
    **_fields("require_reasoning ebnf_full_assistant", False),
    **_fields("image_data audio_data video_data", [], [[]], [None]),
    **_fields("content_parts multi_modal_data images", [], {}),
    **_fields("tools functions documents", []),
    **_fields("chat_template_kwargs mm_processor_kwargs features", {}),
    **_fields("tool_choice function_call", "none"),
    **_fields("parallel_tool_calls separate_reasoning include_reasoning", True),
    **_fields("audio web_search_options thinking_token_budget"),
    **_fields("modalities", ["text"]),
    **_fields("suffix", ""),
    # Media, and models of other kinds
    **_fields("media_io_kwargs images_config video_config doc_split_options", {}),
    **_fields("max_dynamic_patch min_dynamic_patch image_max_dynamic_patch video_max_dynamic_patch return_mm_kwargs"),
    **_fields("mm_hashes mm_routing_labels mm_content_hashes encode_media_fragment"),
    **_fields("mm_payload", "tensors"),
    **_fields("use_audio_in_video return_prompt_features", False),
    **_fields("positional_embed_overrides decision_layout multi_item_delimiter_indices token_indices_to_pool"),
    **_fields("bidir_prefix_len", -1),
    # What vLLM's and SGLang's processes tell each other
    **_fields("kv_transfer_params ec_transfer_params kv_hints", {}),
    **_fields("bootstrap_host bootstrap_port bootstrap_room bootstrap_pair_key decode_tp_size disagg_prefill_dp_rank"),
    **_fields("lora_id http_worker_ipc received_time num_items_assigned encoder_urls encoder_handoff"),
    **_fields("need_wait_for_mm_inputs is_normalized", False),
    **_fields("stop_str_max_len stop_regex_max_len", 0),
    **_fields("stop_strs stop_regex_strs", []),
    # Sampling
    **_fields("watermark repetition_detection trace_decode_token_ids"),
    **_fields("beam_width", 1),
    **_fields("max_tokens max_new_tokens max_completion_tokens seed sampling_seed allowed_token_ids"),
    **_fields("n best_of temperature top_p repetition_penalty length_penalty prompt_logprobs_temperature", 1),
    **_fields("min_tokens min_new_tokens min_p frequency_penalty presence_penalty priority", 0),
    **_fields("top_k", 0, -1),
    **_fields("stop stop_token_ids stop_regex bad_words logits_processors resume_token_ids", []),
    **_fields("ignore_eos include_stop_str_in_output no_stop_trim use_beam_search continue_final_message", False),
    **_fields("skip_special_tokens stop_in_reasoning", True),
    **_fields("sampling_params logit_bias custom_params extra_args vllm_xargs", {}),
    **_fields("extra_body", {}),  # the SDK's argument, whose contents belong at the top level
    **_fields("custom_logit_processor lora_path cache_salt extra_key session_params"),
    # Structured output
    **_fields("json_schema regex ebnf structural_tag guided_json guided_regex guided_choice guided_grammar"),
    **_fields("schema guided_decoding guided_whitespace_pattern"),
    **_fields("structured_outputs", {}),
    **_fields("response_format", {}, {"type": "text"}),
    **_fields("disable_additional_properties", False),
    # What comes back
    **_fields("logprobs prompt_logprobs logprobs_mode sampling_logprobs_mode prompt_sampling_mask"),
    **_fields("prompt_logprob_token_ids prompt_logprob_start token_ids_logprob_rows"),
    **_fields("top_logprobs top_logprobs_num", 0),
    **_fields("logprob_start_len", -1),
    **_fields("routed_experts_prompt_start routed_experts_start_len", 0),
    **_fields("token_ids_logprob logprob_token_ids", []),
    **_fields("stream echo return_logprob return_text_in_logprobs return_token_ids return_prompt_token_ids", False),
    **_fields("return_tokens_as_token_ids return_token_strs return_hidden_states return_routed_experts", False),
    **_fields("return_bytes return_entropy background return_message_token_ids", False),
    **_fields("return_sampling_mask return_flat_raw_sampling_mask return_indexer_topk return_meta_info", False),
    **_fields("return_flat_raw_top_logprobs return_flat_raw_output_top_logprobs", False),
    **_fields("return_cached_tokens_details return_spec_tokens_details return_token_offsets return_prompt_text", False),
    **_fields("return_input_ids_in_sglext return_output_ids_in_sglext include_internal_content", False),
    **_fields("stream_options", {}),
    **_fields("output_mode", "tokens"),
}
"""A route that does not honour one of these refuses it, unless it has one of these values, which ask for nothing."""
