"""The request that samples one saved choice again. A response has its seed, but the rest must be saved beside it."""

from dataclasses import dataclass
from typing import Any

from samebit.base.generation import RESUME_FIELD
from samebit.base.nulls import without_nulls
from samebit.tokenizer_manager.seeds import choice_seeds

_Json = dict[str, Any]
_MOST_CHOICES = 2**20
# These say how the answer was to come, and from where. They have no bearing on its tokens.
_DELIVERY = {"model", "stream", "stream_options", "rid", "request_id", "priority", "best_of", "echo"}
_DELIVERY |= {"logprobs", "top_logprobs", "prompt_logprobs", "max_completion_tokens", "extra_body"}
_DELIVERY |= {"prompt_sampling_mask"}  # which the server takes only with the prompt's logprobs
_DELIVERY |= {"lora_path"}  # like `model`, it is set for the server that checks
_DELIVERY |= {RESUME_FIELD}  # which may be a whole batch's, so it is set for the one choice


class NotReplayable(Exception):
    """A record lacks something. The message completes "tokens ..."."""


class WrongSeed(Exception):
    """A choice's seed is none of those that its request's seed gives."""


@dataclass(frozen=True)
class Resampling:
    """A request for one choice, which ends where the saved tokens do."""

    route: str
    body: _Json


def resampling(
    request: object, number: int, seed: object, prompt: list[int], resumed: list[int], length: int, is_later_turn: bool
) -> Resampling:
    """For the `length` tokens of choice `number` that follow `prompt` and the output that it `resumed` from.

    `request` is the saved body of any route.
    """
    sampling, length = sampling_in(request, number), len(resumed) + length
    given = {RESUME_FIELD: resumed} if resumed else {}
    request = _as_sent(request)
    if "messages" in request:
        if is_later_turn:
            raise NotReplayable("of a later turn than their `request`'s messages; save its `sampling_params` instead")
        return Resampling("/v1/chat/completions", _openai(sampling, seed, length) | given | {"return_token_ids": True})
    if "prompt" in request:
        return Resampling(
            "/v1/completions", _openai(sampling, seed, length) | given | {"prompt": prompt, "return_token_ids": True}
        )
    if "token_ids" in request:
        return Resampling(
            "/inference/v1/generate", {"token_ids": prompt, "sampling_params": _openai(sampling, seed, length) | given}
        )
    own = _one_choice(sampling, seed, length, "sampling_seed", "min_new_tokens", "max_new_tokens")
    return Resampling("/generate", {"input_ids": prompt, "sampling_params": own} | given)


def sampling_in(request: object, number: int) -> _Json:
    """The part of a request that has the sampling fields of choice `number`."""
    if not isinstance(request, dict):
        raise NotReplayable("saved without their `request`, or in a plain record its `sampling_params`")
    fields = _as_sent(request)
    if "messages" in fields or "prompt" in fields:
        return fields
    if fields.keys().isdisjoint({"token_ids", "text", "input_ids"}):
        raise NotReplayable("whose `request` is not the body of a route")
    sampling = fields.get("sampling_params") or {}
    return {
        **(sampling[_prompt_of(sampling, number)] if isinstance(sampling, list) else sampling)
    }  # one for each prompt


def request_in(record: _Json) -> object:
    """Of a plain record, whose `sampling_params` are in vLLM's words or in SGLang's."""
    if not isinstance(sampling := record.get("sampling_params"), dict):
        return record.get("request")
    prompt_name = "input_ids" if is_sglangs(sampling) else "token_ids"
    if record.get("seed") is not None:  # theirs may be that of a group, whose `n` was not kept
        sampling = sampling | {"seed" if prompt_name == "token_ids" else "sampling_seed": None}
    return {prompt_name: [], "sampling_params": sampling}


def names_in(request: object, number: int) -> _Json:
    """The `model` and the `lora_path` that choice `number` was asked of."""
    fields = _as_sent(request)
    if isinstance(names := fields.get("lora_path"), list):  # one for each prompt of a batch
        sampling = fields.get("sampling_params") or {}
        names = names[_prompt_of(sampling if isinstance(sampling, list) else [sampling] * len(names), number)]
    return {"model": fields.get("model"), "lora_path": names}


def resumed_in(request: object, number: int) -> Any:
    """The output so far that choice `number` was given."""
    fields = _as_sent(request)
    sampling = fields.get("sampling_params") or fields
    samplings = sampling if isinstance(sampling, list) else [sampling]
    given = fields.get(RESUME_FIELD) or samplings[0].get(RESUME_FIELD) or []
    if not (given and isinstance(given[0], list)):
        return given
    return given[_prompt_of(samplings if isinstance(sampling, list) else samplings * len(given), number)]


def is_sglangs(sampling: _Json) -> bool:
    return not sampling.keys().isdisjoint({"max_new_tokens", "min_new_tokens", "sampling_seed", "no_stop_trim"})


def _as_sent(request: object) -> _Json:
    """It may have been saved as the arguments of OpenAI's SDK."""
    return request | (request.get("extra_body") or {}) if isinstance(request, dict) else {}


def _prompt_of(samplings: list[_Json], number: int) -> int:
    for prompt, sampling in enumerate(samplings):
        if (number := number - (sampling.get("n") or 1)) < 0:
            return prompt
    raise NotReplayable("whose `request` has fewer choices than its response")


def _openai(fields: _Json, seed: object, length: int) -> _Json:
    kept = {name: value for name, value in fields.items() if name not in _DELIVERY}
    return _one_choice(kept, seed, length, "seed", "min_tokens", "max_tokens")


def _one_choice(fields: _Json, seed: object, length: int, seed_name: str, least_name: str, most_name: str) -> _Json:
    fields = without_nulls(fields)
    asked = fields.get(seed_name, -1)
    if (
        seed is not None
        and asked != -1
        and seed not in choice_seeds(int(asked), min(int(fields.get("n", 1)), _MOST_CHOICES))
    ):
        raise WrongSeed(f"a choice has the seed {seed}, which does not come from its request's {asked}")
    if seed is None and fields.get("n", 1) == 1:  # with more, the request's seed is only that of the first choice
        seed = fields.get(seed_name)
    if seed in (None, -1):
        if fields.get("temperature") != 0:
            raise NotReplayable("saved without their choice's `seed`")
        seed = 0  # a greedy choice has no use for one
    return fields | {"n": 1, seed_name: seed, least_name: min(fields.get(least_name, 0), length), most_name: length}
