"""A conversation's replies as a training sample: one sequence, with a mask for the tokens that the model drew."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from samebit.llm.outputs import RequestOutput

Sample = dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class _Turn:
    """What every kind of reply comes to."""

    prompt: list[int]
    output: list[int]
    logprobs: list[float] | None
    versions: list[dict[str, Any]]
    sampling_mask: list[list[int]] | None
    fingerprint: str | None
    settings: Sample  # of which a sample has one set


def training_sample(replies: Iterable[Any]) -> Sample:
    """One conversation's replies, in order, as a dict whose JSON is a line for `samebit verify`.

    A reply is a response's JSON, the openai SDK's object or a RequestOutput. One with several choices comes as a pair,
    with the index of the choice that was continued. A resumed reply comes right after the one that was cut.
    Raises ValueError if the replies make no single sequence.
    """
    runs = _runs(replies)
    if not runs:
        raise ValueError("there are no replies")
    if len(runs) > 1:
        raise ValueError(
            f"{_break(runs[0][-1], runs[1][0], len(runs[0]))}; training_samples gives a sample for each unbroken part"
        )
    return _sample(runs[0])


def training_samples(replies: Iterable[Any]) -> list[Sample]:
    """As `training_sample`, but a reply that does not go on from the one before it begins another sample."""
    return [*map(_sample, _runs(replies))]


def _runs(replies: Iterable[Any]) -> list[list[_Turn]]:
    if isinstance(replies, Mapping | RequestOutput) or hasattr(replies, "model_dump"):
        raise ValueError("replies must be a list, even of one reply")
    runs: list[list[_Turn]] = []
    turn = None
    for number, reply in enumerate(replies):
        try:
            turn = _following(turn, _turn(*reply) if isinstance(reply, tuple) else _turn(reply, None))
        except ValueError as error:
            raise ValueError(f"replies[{number}] {error}") from None
        if not runs or _break(runs[-1][-1], turn, number):
            runs.append([])
        runs[-1].append(turn)
    return runs


def _following(before: _Turn | None, turn: _Turn) -> _Turn:
    """A resumed turn, as one whose prompt ends in the output that it was given."""
    if not (turn.versions and (given := turn.versions[0]["start"])):
        return turn
    prompt = before.prompt + before.output if before else []
    if prompt[: len(turn.prompt)] != turn.prompt or len(prompt) != len(turn.prompt) + given:
        raise ValueError(f"goes on after {given} output tokens, which the replies before it do not have")
    return replace(turn, prompt=prompt, versions=_moved(turn.versions, -given))


def _moved(versions: list[dict[str, Any]], by: int) -> list[dict[str, Any]]:
    return [part | {"start": part["start"] + by, "end": part["end"] + by} for part in versions]


def _break(before: _Turn, turn: _Turn, number: int) -> str | None:
    """Why the two cannot be in one sample."""
    if turn.prompt[: len(before.prompt) + len(before.output)] != before.prompt + before.output:
        return (
            f"the prompt of replies[{number}] does not begin with the previous prompt and output: "
            "the template rewrote history, or a message went back without its token_ids"
        )
    if turn.settings != before.settings:
        return f"replies[{number}] has {turn.settings}, and the one before it {before.settings}"
    return None


def _sample(turns: list[_Turn]) -> Sample:
    first, last = turns[0], turns[-1]
    completion = (last.prompt + last.output)[len(first.prompt) :]
    logprobs: list[float | None] = [None] * len(completion)
    masks: list[list[int] | None] = [None] * len(completion)
    versions = []
    for turn in turns:
        start = len(turn.prompt) - len(first.prompt)
        drawn = slice(start, start + len(turn.output))
        logprobs[drawn] = turn.logprobs or []
        if turn.sampling_mask is not None:
            masks[drawn] = [*map(list, turn.sampling_mask)]
        versions += _moved(turn.versions, start)
    sample = {
        "prompt_ids": list(first.prompt),
        "completion_ids": completion,
        "loss_mask": [int(logprob is not None) for logprob in logprobs],
        "logprobs": logprobs,
        "weight_versions": versions,
    }
    if any(turn.sampling_mask is not None for turn in turns):
        sample["sampling_mask"] = masks
    if first.fingerprint and all(turn.fingerprint == first.fingerprint for turn in turns):
        sample["system_fingerprint"] = first.fingerprint
    return sample | first.settings


def _turn(reply: Any, index: int | None) -> _Turn:
    reply = reply.model_dump() if hasattr(reply, "model_dump") else reply
    if isinstance(reply, RequestOutput):
        turn = _of_output(reply, index)
    elif isinstance(reply, Mapping) and reply.get("choices"):
        turn = _of_response(reply, index)
    else:
        raise ValueError("is neither a response with choices nor a RequestOutput")
    if turn.logprobs is None:
        raise ValueError("has no logprobs; ask for them")
    if not len(turn.output) == len(turn.logprobs) == sum(part["end"] - part["start"] for part in turn.versions):
        raise ValueError("lacks a logprob and a weight version for each of its output's tokens")
    return turn


def _of_output(reply: RequestOutput, index: int | None) -> _Turn:
    choice = _chosen({choice.index: choice for choice in reply.outputs}, index)
    if not choice.finished():
        raise ValueError("has not finished")
    # At each position, the chosen token comes first.
    logprobs = choice.logprobs and [next(iter(position.values())).logprob for position in choice.logprobs]
    return _Turn(
        prompt=reply.prompt_token_ids,
        output=choice.token_ids,
        logprobs=logprobs,
        versions=choice.weight_versions,
        sampling_mask=choice.sampling_mask.token_ids if choice.sampling_mask else None,
        fingerprint=choice.system_fingerprint,
        settings=_settings(choice.logprobs_mode, choice.temperature, choice.lora_path),
    )


def _of_response(reply: Mapping[str, Any], index: int | None) -> _Turn:
    choice = _chosen({choice["index"]: choice for choice in reply["choices"]}, index)
    if "delta" in choice:
        raise ValueError("is one event of a stream; join a stream's events first")
    if choice.get("token_ids") is None and choice.get("message", {}).get("token_ids") is not None:
        raise ValueError("is a stream as the openai SDK joined it, without its weight versions; do not stream it")
    if choice.get("token_ids") is None or reply.get("prompt_token_ids") is None:
        raise ValueError("has no token ids; ask /v1/chat/completions with return_token_ids")
    listed = choice.get("logprobs")
    return _Turn(
        prompt=reply["prompt_token_ids"],
        output=choice["token_ids"],
        logprobs=listed and [entry["logprob"] for entry in listed["content"]],
        versions=choice.get("weight_versions", []),
        sampling_mask=choice.get("sampling_mask"),
        fingerprint=reply.get("system_fingerprint"),
        settings=_settings(choice.get("logprobs_mode", "raw"), choice.get("temperature"), choice.get("lora_path")),
    )


def _chosen(choices: dict[int, Any], index: int | None) -> Any:
    if index is None and len(choices) == 1:
        [index] = choices
    if index is None or index not in choices:
        raise ValueError(
            f"has {len(choices)} choices; pass (reply, index) with the index of the one that was continued"
        )
    return choices[index]


def _settings(logprobs_mode: str, temperature: float | None, lora_path: str | None) -> Sample:
    """Raw logprobs do not depend on the temperature."""
    tempered = {} if logprobs_mode == "raw" else {"temperature": temperature}
    return {"logprobs_mode": logprobs_mode} | tempered | ({"lora_path": lora_path} if lora_path else {})
