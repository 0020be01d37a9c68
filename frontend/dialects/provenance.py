"""What every dialect says of where a choice's numbers came from, so that a saved response can be verified."""

from samebit.base.generation import GenerationParams
from samebit.frontend.transport.responses import Json
from samebit.tokenizer_manager.stream import Choice


def provenance(choice: Choice) -> Json:
    """What holds for all its chunks. Each has its own weight versions beside this."""
    params = choice.params
    fields: Json = {} if choice.adapter is None else {"lora_path": choice.adapter}
    is_described = params.logprobs is not None or params.return_entropy
    if params.max_tokens == 0:
        fields |= _of_scores(params)
    elif params.return_sampling_mask or (is_described and params.logprobs_mode != "raw"):
        fields |= {"logprobs_mode": params.logprobs_mode, "temperature": params.temperature}
    if params.prompt_logprobs is not None and params.prompt_logprobs_temperature != 1:
        fields["prompt_logprobs_temperature"] = params.prompt_logprobs_temperature
    return fields


def _of_scores(params: GenerationParams) -> Json:
    """Where nothing is sampled, the prompt's logprobs are all there are, and the sampling fields have no bearing."""
    temperature = params.prompt_logprobs_temperature
    mode = "processed" if any(params.prompt_supports) else "raw" if temperature == 1 else "tempered"
    is_named = params.prompt_logprobs is not None and (mode, params.logprobs_mode) != ("raw", "raw")
    return {"logprobs_mode": mode, "temperature": temperature} if is_named else {}
