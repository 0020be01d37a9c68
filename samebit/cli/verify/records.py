"""A saved record, in any of the shapes that people keep, as claims that a server can check."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec

from samebit.cli.verify import responses, samples, traces
from samebit.cli.verify.choice import Choice, Part
from samebit.cli.verify.claims import BadRecord, Claim, Entry, Masked, Rollout, Unchecked
from samebit.cli.verify.origin import Origin
from samebit.cli.verify.replay import NotReplayable, WrongSeed, resampling
from samebit.cli.verify.resumed import with_resumed

_Json = dict[str, Any]
_NEUTRAL = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
_MAY_BE_PENALISED = "the record has `processed` logprobs and no request, which may have had a penalty or a logit_bias"
_NO_LOGPROB = "that are not masked and have no logprob"
_NO_TEMPERATURE = "the record does not name the temperature of its logprobs, so --temperature was taken"


def claims_of(record: Any, replay: bool = False) -> list[Entry]:
    try:
        choices = (with_resumed(Choice.of(fields), number) for number, fields in enumerate(_choices(record)))
        return [entry for number, choice in enumerate(choices) for entry in _claims(number, choice, replay)]
    except (BadRecord, WrongSeed, msgspec.ValidationError) as error:
        raise BadRecord(str(error)) from None
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError, RecursionError) as error:
        raise BadRecord(f"it is not shaped like a response ({type(error).__name__}: {error})") from None


def _choices(record: Any) -> Iterator[_Json]:
    if isinstance(record, list) and record:  # a batch on /generate, or a group of samples
        for reply in record:
            yield from _choices(reply)
    elif not isinstance(record, dict):
        raise BadRecord("it is not a JSON object")
    elif samples.is_sample(record):
        yield from samples.choices(record)  # first, since its other keys are the user's own and may have any name
    elif record.get("error"):
        raise BadRecord("it is an error, not a rollout")
    elif "choices" in record:
        yield from (responses.of_choice(choice, record) for choice in record["choices"])
    elif "meta_info" in record:
        yield responses.of_generate(record)
    elif isinstance(record.get("response"), dict | list):  # in a wrapper of the user's, or of OpenAI's batches
        request = _body(record.get("request"))
        yield from (
            choice | {"request": choice.get("request") or request} for choice in _choices(_body(record["response"]))
        )
    elif "nodes" in record or "traces" in record:
        yield from traces.choices(record)
    elif isinstance(record.get("tokens"), dict):  # one turn of verifiers'
        yield from samples.choices(record | {"tokens": None} | record["tokens"])
    else:
        yield from samples.choices(record)


def _body(message: Any) -> Any:
    return message.get("body", message) if isinstance(message, dict) else message


def _claims(number: int, choice: Choice, replay: bool) -> Iterator[Entry]:
    if choice.logprobs is None and choice.sampling_logprobs is None and not replay:
        if not choice.prompt_logprobs:
            raise BadRecord("it has no logprobs; only --replay can check its tokens")
        if choice.output_ids:
            yield Unchecked(sum(choice.sampled()), _NO_LOGPROB)
    parts = choice.parts(number)
    yield Masked(choice.sampled().count(False))
    yield from _of_prompt(number, choice, parts[0].origin)
    if replay:
        yield from _rollouts(number, choice, parts)
    if choice.logprobs is not None:
        yield from _of_output(number, choice, parts, "output", choice.logprobs, choice.logprobs_mode)
    if choice.sampling_logprobs is not None:
        yield from _of_output(number, choice, parts, "sampling", choice.sampling_logprobs, "processed")


def _of_prompt(number: int, choice: Choice, origin: Origin) -> Iterator[Claim]:
    prompt, temperature = choice.prompt_ids, choice.prompt_logprobs_temperature
    # The prompt has none at its start, and none at all if it was aborted early.
    scores: list[float | None] = [score for score in choice.prompt_logprobs if score is not None]
    if scores:
        if None in choice.prompt_logprobs[1:] or len(scores) >= len(prompt):
            raise BadRecord("its prompt logprobs do not line up with its prompt")
        claim = Claim(number, "prompt", len(prompt) - len(scores), prompt, _numbers(scores), temperature, origin)
        if masks := choice.prompt_masks(number):
            yield replace(claim, sampling_mask=[*[None] * len(scores), *masks][-len(scores) :])
        else:
            # With no output, `processed` tells of masks. Earlier releases only repeated the request's mode there.
            yield replace(claim, tentative=choice.logprobs_mode == "processed" and not choice.output_ids)


def _of_output(
    number: int, choice: Choice, parts: list[Part], name: str, logprobs: list[float | None], mode: str | None
) -> Iterator[Claim | Unchecked]:
    sampled, sampling = choice.sampled(), choice.sampling(number)
    logprobs = _numbers([logprob if counts else None for logprob, counts in zip(logprobs, sampled, strict=True)])
    known = len(logprobs) - logprobs.count(None)
    if known < sum(sampled):
        yield Unchecked(sum(sampled) - known, _NO_LOGPROB)
    if known and mode == "processed" and sampling and _changes_values(sampling):
        yield Unchecked(known, "whose `processed` logprobs include a penalty or a logit_bias")
        return
    temperature = 1.0 if mode == "raw" else choice.temperature
    if temperature is None and mode == "processed" and sampling and "temperature" in sampling:
        temperature = msgspec.convert(sampling["temperature"], float | None, strict=False)
    doubts = choice.doubts + ((_NO_TEMPERATURE,) if temperature is None else ())
    for start, end, origin in parts:
        if not (claimed := [at for at in range(start, end) if logprobs[at] is not None]):
            continue
        start, end = claimed[0], claimed[-1] + 1
        tokens = choice.prompt_ids + choice.output_ids[:end]
        claim = Claim(number, name, start, tokens, logprobs[start:end], temperature, origin, doubts=doubts)
        if mode == "processed":
            masks = choice.sampling_mask and [
                _ids(choice.sampling_mask[at]) if sampled[at] else None for at in range(start, end)
            ]
            unknown = (_MAY_BE_PENALISED,) if sampling is None else ()
            claim = replace(claim, sampling_mask=masks, tentative=not masks, doubts=doubts + unknown)
        yield replace(claim, decimals=choice.decimals)


def _changes_values(sampling: _Json) -> bool:
    """Whether it did more to the logits than mask some of them."""
    penalised = any(sampling.get(name) not in (None, neutral) for name, neutral in _NEUTRAL.items())
    return penalised or bool(sampling.get("logit_bias"))


def _ids(mask: list[int] | None) -> list[int] | None:
    """Trainers pad a sampling mask with -1, and leave it empty where nothing was masked."""
    return [token for token in mask or () if token != -1] or None


def _rollouts(number: int, choice: Choice, parts: list[Part]) -> Iterator[Rollout | Unchecked]:
    """Each turn up to its first update."""
    turns = choice.turns()
    seeds = choice.seed if isinstance(choice.seed, list) else [choice.seed, *[None] * len(turns)][: len(turns)]
    if len(seeds) != len(turns):
        raise BadRecord(f"it has {len(seeds)} seeds for {len(turns)} runs of tokens that are not masked")
    for (start, end), seed in zip(turns, seeds, strict=True):
        part = next(part for part in parts if part.start <= start < part.end)
        before, output = choice.output_ids[:start], choice.output_ids[start : min(end, part.end)]
        prompt, resumed = (choice.prompt_ids, before) if choice.start else (choice.prompt_ids + before, [])
        try:
            is_later_turn = len(prompt) > len(choice.prompt_ids)
            request = resampling(choice.request, number, seed, prompt, resumed, len(output), is_later_turn)
            yield Rollout(number, start, prompt, output, request, part.origin)
        except NotReplayable as lack:
            yield Unchecked(len(output), str(lack), by_replay=True)
        if part.end < end:
            yield Unchecked(end - part.end, "that came after a weight update", by_replay=True)


def _numbers(logprobs: list[float | None]) -> list[float | None]:
    if any(logprob is not None and (math.isnan(logprob) or logprob == math.inf) for logprob in logprobs):
        raise BadRecord("one of its logprobs is NaN or infinity")
    return logprobs
