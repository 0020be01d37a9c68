"""A route's saved response, as the fields of its choices."""

from typing import Any

from samebit.cli.verify import sampling_masks
from samebit.cli.verify.claims import LACKS_ITS_START, BadRecord

_Json = dict[str, Any]
_ASK_FOR_IDS = "ask with return_token_ids (on /generate, return_prompt_token_ids)"
_PROVENANCE = ("temperature", "prompt_logprobs_temperature", "weight_version", "weight_versions", "seed", "lora_path")
_OF_SERVER = ("system_fingerprint", "model")


def of_choice(choice: _Json, response: _Json) -> _Json:
    """On the OpenAI routes and the token route."""
    prompt, output = choice.get("prompt_token_ids") or response.get("prompt_token_ids"), choice.get("token_ids")
    _check_whole(response.get("object") != "chat.completion.chunk", choice.get("finish_reason"))
    start = (choice.get("token_bounds") or [0])[0]
    if prompt is None or output is None:
        raise BadRecord(LACKS_ITS_START if start else f"it has no token ids; {_ASK_FOR_IDS}")
    listed = choice.get("logprobs")
    of_prompt: list[float | None] = []
    logprobs = listed and (
        listed["token_logprobs"] if "token_logprobs" in listed else [entry["logprob"] for entry in listed["content"]]
    )
    if logprobs and len(logprobs) == len(prompt) + len(output):  # echo
        of_prompt, logprobs = logprobs[: len(prompt)], logprobs[len(prompt) :]
    elif scored := choice.get("prompt_logprobs") or response.get("prompt_logprobs"):
        if len(scored) != len(prompt):
            raise BadRecord(f"it has {len(scored)} prompt_logprobs for {len(prompt)} prompt ids")
        of_prompt = [entry and entry[str(token)]["logprob"] for token, entry in zip(prompt, scored, strict=True)]
    masks = choice.get("sampling_mask")
    # samebit's own responses name their mode unless it is raw. vLLM gives masks only with processed logprobs.
    mode = choice.get("logprobs_mode") or ("raw" if "token_bounds" in choice else "processed" if masks else None)
    return (
        _numbers(prompt, output, logprobs, of_prompt)
        | {"sampling_mask": masks, "logprobs_mode": mode, "start": start}
        | {name: choice.get(name) for name in _PROVENANCE}
        | {name: response.get(name) for name in _OF_SERVER}
    )


def of_generate(reply: _Json) -> _Json:
    meta: _Json = reply["meta_info"]
    inputs, outputs = meta.get("input_token_logprobs") or [], meta.get("output_token_logprobs") or []
    output = reply["output_ids"] if "output_ids" in reply else [token for _, token, *_ in outputs]
    _check_whole(len(output) == meta.get("completion_tokens", len(output)), meta.get("finish_reason"))
    prompt = reply.get("prompt_token_ids") or [token for _, token, *_ in inputs]
    if not prompt or len(prompt) != meta.get("prompt_tokens", len(prompt)):
        raise BadRecord(f"it lacks the prompt's token ids; {_ASK_FOR_IDS}")
    for entries, tokens in (inputs, prompt[len(prompt) - len(inputs) :]), (outputs, output):
        if entries and [token for _, token, *_ in entries] != tokens:
            raise BadRecord("its logprobs are for other tokens than its ids")
    logprobs = [logprob for logprob, *_ in outputs] if "output_token_logprobs" in meta else None
    slimes = sampling_masks.by_offsets(meta, "top_p_token_ids", "top_p_token_offsets")
    unnamed = "raw" if "output_token_logprobs_bounds" in meta else "processed" if slimes else None
    return (
        _numbers(prompt, output, logprobs, [logprob for logprob, *_ in inputs])
        | {"sampling_mask": slimes, "logprobs_mode": meta.get("logprobs_mode") or unnamed}
        | sampling_masks.of_sglang(meta, output)
        | {"start": max(0, (meta.get("output_token_logprobs_bounds") or [0, 0])[1] - len(output))}
        | {name: meta.get(name) for name in _PROVENANCE + _OF_SERVER}
    )


def _numbers(prompt: list[int], output: list[int], logprobs: object, of_prompt: object) -> _Json:
    """A server sampled all of a response's tokens, so here a null logprob is a loss and not a mask."""
    ids = {"prompt_ids": prompt, "output_ids": output, "loss_mask": [True] * len(output)}
    return ids | {"logprobs": logprobs, "prompt_logprobs": of_prompt}


def _check_whole(looks_whole: bool, finish_reason: object) -> None:
    if not (looks_whole and finish_reason):
        raise BadRecord("it is one event of a stream; join a stream's events into one record first")
