"""A plain record, or a sample as TRL, slime or verl keeps it, as the fields of its choices."""

import itertools
from collections.abc import Iterator
from typing import Any

import msgspec

from samebit.base.generation import logprobs_mode
from samebit.cli.verify import sampling_masks
from samebit.cli.verify.choice import NAMES
from samebit.cli.verify.claims import BadRecord
from samebit.cli.verify.replay import is_sglangs, request_in

_Json = dict[str, Any]
_PROMPT = ("prompt_ids", "prompt_token_ids", "input_ids", "prompts")
_OUTPUT = ("output_ids", "output_token_ids", "completion_ids", "response_ids", "token_ids", "responses")
_LOGPROBS = ("logprobs", "output_logprobs", "rollout_log_probs", "response_logprobs", "completion_logprobs")
_LOGPROBS_OF_TRL = ("sampling_per_token_logps", "old_log_probs")
_LOSS_MASKS = ("loss_mask", "env_mask", "tool_mask", "response_mask", "completion_mask")
_EXTRAS = ("temperature", "logprobs_mode", "weight_version", "weight_versions", "system_fingerprint", "seed")
_OF_VERL = ("responses", "response_mask", "response_logprobs")
_PLURALS = {"response_lengths": "response_length", "loss_masks": "loss_mask"}  # in slime's batches
_SHAPES = [(_PROMPT, _OUTPUT, _LOGPROBS), (("tokens",), ("response_length", "response_lengths"), _LOGPROBS)]
_MAY_BE_PADDED = "the record's prompt begins with a repeated id, which may be padding, and it has no attention_mask"


def is_sample(record: _Json) -> bool:
    return any(all(_spelling(record, spellings) for spellings in shape) for shape in _SHAPES)


def choices(record: _Json) -> Iterator[_Json]:
    """A batch has a list for each field, with an entry for each row."""
    name = _spelling(record, (*_OUTPUT, "tokens", "input_ids"))
    ids = record[name] if name else None
    if not (isinstance(ids, list) and ids and isinstance(ids[0], list)):
        yield _of_sample(record)
        return
    columns = {key: one for key, one in record.items() if isinstance(one, list)}
    for key in _PROMPT + _LOGPROBS + _LOSS_MASKS:
        if key in columns and len(columns[key]) != len(ids):
            raise BadRecord(f"it is a batch with {len(columns[key])} rows of {key} and {len(ids)} of {name}")
    columns = {_PLURALS.get(key, key): column for key, column in columns.items() if len(column) == len(ids)}
    for row in range(len(ids)):
        yield _of_sample(record | {key: column[row] for key, column in columns.items()})


def _of_sample(record: _Json) -> _Json:
    masks = sampling_masks.by_offsets(record, "rollout_top_p_token_ids", "rollout_top_p_token_offsets")
    masks = masks or sampling_masks.by_lengths(record, "sampling_mask", "sampling_mask_counts")
    masks = masks or record.get("sampling_mask") or None
    fields = _provenance(record, has_masks=masks is not None)
    prompt, output, is_one_sequence = _ids(record)
    # In verl's batches, which have an output of their own, old_log_probs are the trainer's and not the rollout's.
    name = _spelling(record, _LOGPROBS + (_LOGPROBS_OF_TRL if is_one_sequence else _LOGPROBS_OF_TRL[:1]))
    if name is None and output and not fields["request"]:  # one that says how it was sampled can still be replayed
        raise _lacking(_LOGPROBS)
    lists = {"logprobs": record[name] if name else None if output else [], "sampling_mask": masks}
    for key, values in lists.items():
        if is_one_sequence and isinstance(values, list) and len(values) == len(prompt) + len(output):
            lists[key] = values[len(prompt) :]
    loss_masks = [_over_output(record, name, prompt, output) for name in _LOSS_MASKS if record.get(name) is not None]
    real_prompt, real_output = _attended(record, prompt, output)
    if real_output is not None:
        if not all(real_output[: sum(real_output)]):
            raise BadRecord("its attention_mask has padding inside its output")
        if not all(real_output):
            lists = {key: _cut(values, len(output), sum(real_output)) for key, values in lists.items()}
            loss_masks, output = [mask[: sum(real_output)] for mask in loss_masks], output[: sum(real_output)]
    if real_prompt is not None:
        prompt = list(itertools.compress(prompt, real_prompt))
    elif len(prompt) > 1 and prompt[0] == prompt[1]:
        fields["doubts"] = [_MAY_BE_PADDED]
    loss_mask = list(map(all, zip(*loss_masks, strict=True))) if loss_masks else None
    return fields | lists | {"prompt_ids": prompt, "output_ids": output, "loss_mask": loss_mask}


def _provenance(record: _Json, has_masks: bool) -> _Json:
    fields: _Json = {name: record.get(name) for name in _EXTRAS + NAMES} | {"request": request_in(record)}
    sampling = record["sampling_params"] if isinstance(record.get("sampling_params"), dict) else {}
    mode = fields["logprobs_mode"] or sampling.get("logprobs_mode")
    mode = mode or ("processed" if has_masks else "tempered" if is_sglangs(sampling) else None)
    fields["logprobs_mode"] = logprobs_mode(mode) if isinstance(mode, str) else mode
    if fields["logprobs_mode"] == "tempered" and fields["temperature"] is None:
        fields["temperature"] = sampling.get("temperature")
    versions = record.get("weight_versions")
    if isinstance(versions, list) and not any(isinstance(version, dict) for version in versions):  # slime's
        fields |= {"weight_versions": None, "turn_versions": [version for version in versions if version is not None]}
    return fields


def _ids(record: _Json) -> tuple[list[int], list[int], bool]:
    """The prompt, the output, and whether the record has them only as one sequence."""
    prompt_name, output_name = _spelling(record, _PROMPT), _spelling(record, _OUTPUT)
    if not output_name and record.get("tokens") is not None and record.get("response_length") is not None:  # slime's
        tokens, length = _read(record, "tokens", list[int]), _read(record, "response_length", int)
        if not 0 <= length <= len(tokens):
            raise BadRecord(f"it has a response_length of {length} and {len(tokens)} tokens")
        return tokens[: len(tokens) - length], tokens[len(tokens) - length :], True
    if not output_name and prompt_name == "input_ids" and (mask_name := _spelling(record, _LOSS_MASKS)):  # TRL's
        tokens, mask = _read(record, "input_ids", list[int]), _flags(record, mask_name)
        if len(mask) != len(tokens):
            raise BadRecord(f"its {mask_name} has {len(mask)} entries for {len(tokens)} input_ids")
        start = [*mask, True].index(True)
        return tokens[:start], tokens[start:], True
    if not (prompt_name and output_name):
        raise _lacking(_OUTPUT if prompt_name else _PROMPT)
    prompt, output = _read(record, prompt_name, list[int]), _read(record, output_name, list[int])
    # Elsewhere input_ids is the prompt, which may well end as the output does.
    if prompt_name == "input_ids" and _spelling(record, _OF_VERL) and output and prompt[-len(output) :] == output:
        prompt = prompt[: -len(output)]
    return prompt, output, False


def _attended(record: _Json, prompt: list[int], output: list[int]) -> tuple[list[bool] | None, list[bool] | None]:
    """Which tokens of the prompt and of the output are not padding, as far as the record says."""
    if record.get("attention_mask") is not None:
        mask = _flags(record, "attention_mask")
        if len(mask) not in (len(prompt), len(prompt) + len(output)):
            raise BadRecord(f"its attention_mask has {len(mask)} entries for {len(prompt)} + {len(output)} ids")
        return mask[: len(prompt)], mask[len(prompt) :] or None
    # TRL's marks padding. A prompt_mask of all zeros is a loss mask.
    if record.get("prompt_mask") is not None and (mask := _flags(record, "prompt_mask"))[-1:] == [True]:
        if len(mask) != len(prompt):
            raise BadRecord(f"its prompt_mask has {len(mask)} entries for {len(prompt)} prompt ids")
        return mask, None
    return None, None


def _over_output(record: _Json, name: str, prompt: list[int], output: list[int]) -> list[bool]:
    """A loss mask may cover the prompt too."""
    mask = _flags(record, name)
    if len(mask) not in (len(output), len(prompt) + len(output)):
        raise BadRecord(f"its {name} has {len(mask)} entries for {len(output)} output ids")
    return mask[len(mask) - len(output) :]


def _cut(values: object, padded: int, length: int) -> object:
    return values[:length] if isinstance(values, list) and len(values) == padded else values


def _flags(record: _Json, name: str) -> list[bool]:
    return list(map(bool, _read(record, name, list[bool | float])))


def _read(record: _Json, name: str, kind: Any) -> Any:
    try:
        return msgspec.convert(record[name], kind, strict=False)
    except msgspec.ValidationError as error:
        raise BadRecord(f"in its {name}: {error}") from None


def _spelling(record: _Json, spellings: tuple[str, ...]) -> str | None:
    return next((name for name in spellings if record.get(name) is not None), None)


def _lacking(spellings: tuple[str, ...]) -> BadRecord:
    return BadRecord(f"it is no response, and has none of {', '.join(spellings)}")
